"""The matrix-vector kernels' form with integer dot products, and how its x is rounded to 8 bits.

Each workgroup rounds x for itself, after any RMS norm, as long as all of them together spend less
on that than a dispatch costs. Otherwise x is prerounded by a dispatch of its own.
"""

from collections.abc import Sequence

from lapilli.base.integers import aligned, ceil_div, power_of_two
from lapilli.engine.dtypes import INT32
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops.linear.tiling import Tiling
from lapilli.ops.overrides import Overridable
from lapilli.ops.quantized.code_books import shared_bytes
from lapilli.ops.quantized.formats import GROUP

ROUND_ROWS = Kernel("quantized/round_rows")
_FEATURES = {"integer_dot", "subgroup_arithmetic", "subgroup_shuffle"}
_DEFINES = {"INTEGER_DOTS": "1"}
_RUN, _GROUP_SIZE, _PREROUNDED_GROUP_SIZE = 16, 256, 128
# A lane takes two runs that lie so far apart, and these formats then give it neighbouring bytes.
# Any gap is right for any format. The others keep both halves of a group together.
_RUN_GAPS = {"q2_k": 2, "q3_k": 2, "q4_k": 2, "q5_k": 2, "q6_k": 4, "q8_0": 2, "q8_f32": 2}
# An element takes about 8 instructions, so 4,096 lanes at 2 GHz round this many in 4 microseconds.
# That is about what a dispatch and its barrier take.
_MOST_ROUNDED = 2**22
_MOST_SHARED_BYTES = 2**15  # with more, too few workgroups fit a compute unit
_REDUCTION_BYTES = 5 * 2**10  # at most, for the subgroups' sums and squares


@Overridable
def tilings(
    b: Builder,
    kernel: Kernel,
    formats: Sequence[str],
    *,
    m: int,
    k: int,
    n: int,
    segments: int = 1,
) -> list[Tiling]:
    """Return the tilings, the default first, for m rows of x and n outputs in all for each.

    A sum runs over `segments` rows of k weights. There are no tilings if the device lacks
    something, or if a weight is not quantised.
    """
    target = b.target
    is_offered = target.features >= _FEATURES and target.limits.invocations >= _GROUP_SIZE
    if not (is_offered and 8 <= target.lanes <= 64 and all(formats)):
        return []
    rows, length, gap = power_of_two(m), segments * k, _RUN_GAPS.get(formats[0], 1)
    plane = aligned(length // GROUP, 8) + 4
    constants = {"ROWS": rows, "RUN_WORDS": 4, "LANES": target.lanes, "PLANE": plane}
    constants["RUN_GAP"] = 1 if k % (GROUP * gap) else gap

    def tiling(name: str, team: int, size: int, **more: int) -> Tiling:
        form = (kernel, rows, 4 * size // team, size, {**constants, "TEAM": team, **more})
        return Tiling(
            name, *form, _DEFINES, target.lanes, split_at=k, terms_per_addition=_RUN * team
        )

    least_team = max(32, target.lanes)
    prerounded = tiling("matvec-prerounded", least_team, _PREROUNDED_GROUP_SIZE, PREROUNDED=True)
    free = target.limits.shared_bytes - _REDUCTION_BYTES - sum(map(shared_bytes, set(formats)))
    if 48 * rows * plane > min(free, _MOST_SHARED_BYTES):
        return [prerounded]
    teams = dict.fromkeys((least_team, 64))
    rounding = [tiling(f"matvec-integer-{team}", team, _GROUP_SIZE) for team in teams]
    # Larger teams make more workgroups, which helps where some compute units would get none.
    if ceil_div(n, rounding[0].columns) < target.compute_units and length >= 64 * GROUP:
        rounding.reverse()
    if rows * length * ceil_div(n, rounding[0].columns) > _MOST_ROUNDED:
        return [prerounded, *rounding]
    return [*rounding, prerounded]


def is_prerounded(tiling: Tiling) -> bool:
    return "PREROUNDED" in tiling.constants


def declare(b: Builder, tiling: Tiling) -> None:
    """Declare the rounding of x, if this tiling is one of the above."""
    if "INTEGER_DOTS" in tiling.defines:
        b.declare(integer_dots=8)


def preround(
    b: Builder, tiling: Tiling, x: Layout, weight: Layout | None = None, eps: float | None = None
) -> Layout:
    """Round x, or with `eps` its RMS norm, for a tiling. x and `weight` must move in vec4s."""
    *outer, k = x.shape
    rounded = b.temporary((*outer, 12 * tiling.constants["PLANE"]), INT32)
    constants = {name: tiling.constants[name] for name in ("LANES", "RUN_GAP", "PLANE")}
    b.dispatch(
        ROUND_ROWS,
        x.shape[-2] * ceil_div(k, _RUN * _GROUP_SIZE),
        {"x": x, "y": rounded, "weight": weight},
        {"k": k, "x_row": x.strides[-2], "eps": eps or 0.0},
        {**constants, "GROUP_SIZE": _GROUP_SIZE, "NORMED": eps is not None},
        subgroup_size=tiling.subgroup_size,
    )
    return rounded

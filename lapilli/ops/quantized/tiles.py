"""The kernels that multiply by a quantised weight, and which suits a target and a product best."""

from collections.abc import Mapping
from dataclasses import replace

from lapilli.base.integers import ceil_div, power_of_two
from lapilli.engine.dtypes import FLOAT16, INT32
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder, moves_in, moves_in_quads
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops.elementwise import strided
from lapilli.ops.linear import cooperative, tiles
from lapilli.ops.linear.tiling import Product, Tiling, in_tiles
from lapilli.ops.overrides import Overridable
from lapilli.ops.quantized.code_books import shared_bytes
from lapilli.ops.quantized.formats import GROUP, kernel_settings

MATVEC = Kernel("quantized/matvec")
TO_BYTES, INTEGER_DOTS = Kernel("quantized/to_bytes"), Kernel("quantized/integer_dots")
_MOST_ROWS = 2  # of x, that an invocation's registers hold beside four of the weight


@Overridable
def candidates(b: Builder, product: Product, format: str) -> list[Tiling]:
    """The default first."""
    shared = _in_shared_memory(b, product, format)
    on_matrix_units = [tiling for tiling in shared if tiling.kernel is cooperative.COOPERATIVE]
    found = [*on_matrix_units, *_by_integers(b, product), *shared[len(on_matrix_units) :]]
    if tiles.has_few_rows(product):
        found = [*few_rows(b, product.m, product.k), shared[-1]]
    return [for_formats(b, tiling, format) for tiling in found]


def for_formats(b: Builder, tiling: Tiling, *formats: str) -> Tiling:
    """Specialise a tiling for its weights' formats. A weight that is not quantised has none."""
    constants, defines = kernel_settings(b.target, *formats)
    return replace(
        tiling, constants={**tiling.constants, **constants}, defines={**tiling.defines, **defines}
    )


@Overridable
def few_rows(b: Builder, m: int, k: int) -> list[Tiling]:
    """The forms of `dots.glsl`. An invocation takes about four turns."""
    defines = {"SUBGROUP_ARITHMETIC": "1"} if "subgroup_arithmetic" in b.target.features else {}
    found = []
    for words in (2, 4):
        team = min(max(power_of_two(k // (8 * words)) // 4, 32), b.group_size())
        constants = {"ROWS": min(m, _MOST_ROWS), "TEAM": team, "RUN_WORDS": words}
        name = f"matvec-{8 * words}"
        found.append(
            Tiling(
                name,
                MATVEC,
                constants["ROWS"],
                4,
                team,
                constants,
                defines,
                convert_left=left_in_quads,
            )
        )
    return found


def in_quads(b: Builder, x: Layout) -> Layout:
    return x if moves_in_quads(x) else strided.padded(b, x, x.shape[-1], x.dtype)


def left_in_quads(b: Builder, tiling: Tiling, product: Product) -> Layout:
    return in_quads(b, product.left)


def _in_shared_memory(b: Builder, product: Product, format: str) -> list[Tiling]:
    """Those that a float16 weight would get, but unpacking each piece as they stage it."""
    dense = Layout((1, 1, product.n, product.k), (0, 0, 0, 1), 0, FLOAT16)
    return [
        replace(
            tiling,
            constants={**tiling.constants, "RUN_WORDS": 2 if on_units else 1},
            defines={"QUANTIZED": "1"},
            convert_left=_in_float16 if on_units else tiling.convert_left,
            run=_on_matrix_units if on_units else in_tiles,
        )
        for tiling in tiles.in_shared_memory(b, replace(product, right=dense), shared_bytes(format))
        for on_units in [tiling.kernel is cooperative.COOPERATIVE]
    ]


def _in_float16(b: Builder, tiling: Tiling, product: Product) -> Layout:
    b.declare(matrix_units=FLOAT16.name, rounded=FLOAT16.name)
    return cooperative.in_vec8s(b, product.left, FLOAT16, keep=False)


def _on_matrix_units(b: Builder, tiling: Tiling, product: Product, push: Mapping[str, int]) -> None:
    along = {"A_ALONG_K": moves_in(cooperative.VEC8, product.left), "B_ALONG_K": True}
    constants = {**tiling.constants, **along, "RAGGED": False}
    in_tiles(b, replace(tiling, constants=constants), product, push)


def _by_integers(b: Builder, product: Product) -> list[Tiling]:
    offered = "integer_dot" in b.target.features and b.target.limits.invocations >= 256
    if not (offered and product.round_inputs):
        return []
    return [Tiling("integer-64x64", INTEGER_DOTS, 64, 64, 256, convert_left=_in_bytes)]


def _in_bytes(b: Builder, tiling: Tiling, product: Product) -> Layout:
    b.declare(integer_dots=8)
    x, groups, size = product.left, product.k // GROUP, b.group_size(64)
    rounded, count = b.temporary((1, 1, x.shape[2], 12 * groups), INT32), x.shape[2] * groups
    own = {"count": count, "groups": groups, "x_row": x.strides[2], "x_step": x.strides[3]}
    b.dispatch(TO_BYTES, ceil_div(count, size), {"x": x, "y": rounded}, own, {"GROUP_SIZE": size})
    return rounded

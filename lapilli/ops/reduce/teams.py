"""Dividing rows among teams of invocations: the host's side of `teams.glsl`.

A row kernel sees each operand as a grid of rows, `[lines, columns, ..., width]`, with any strides.
The first operand has the whole grid. Another may have one line or one column, which all then share.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from lapilli.base.integers import ceil_div, power_of_two
from lapilli.engine.layout import Layout, collapse
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.recipe import Scalar
from lapilli.engine.lowering.target import Target
from lapilli.ops import bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.overrides import Overridable

Views = Mapping[str, Layout | None]
Push = Mapping[str, int | float | Scalar]

# Quads that one invocation takes in a pass. The error bounds count on short sums.
LONGEST_LOOP = bounds.LONGEST_CHAIN // 4
HELD = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # few sizes, so that widths share pipelines
_LONGEST_LONE_ROW = 2**20  # an invocation that works alone also merges its row's segments alone
MEASURE, APPLY = 1, 2  # as in segments.glsl


@dataclass(frozen=True)
class Teams:
    """Teams of `size` invocations, each of which takes `segment` elements of a row."""

    size: int
    group_size: int
    width: int
    segment: int
    held: int = 0  # quads that each invocation keeps in registers; 0 reads the row twice
    reduction: str = "shared"  # or "subgroup" where a team is one, or "subgroups"
    defines: tuple[str, ...] = ()  # further switches of the kernel

    @property
    def segments(self) -> int:
        return max(1, ceil_div(self.width, self.segment))

    @property
    def iterations(self) -> int:
        """How many quads of a segment fall to each invocation."""
        return max(1, ceil_div(min(self.segment, self.width), 4 * self.size))


@Overridable
def enough(b: Builder, teams: Teams, /) -> int:
    """How many such teams keep the device busy."""
    return 1024 * b.target.compute_units // teams.size


def grid(b: Builder, x: Layout, axes: Sequence[int]) -> Layout:
    """`x` as `[lines, columns, width]`, with rows over `axes`. Copied if its strides demand it."""
    moved = x.move_last(*axes)
    kept = x.ndim - len(axes)
    (outer,) = collapse([moved._replace(shape=moved.shape[:kept], strides=moved.strides[:kept])])
    columns = outer.shape[-1] if outer.shape else 1
    return strided.reshaped(b, moved, outer.size // columns, columns, math.prod(moved.shape[kept:]))


def choose(b: Builder, x: Layout, *, hold: bool = False, key: str | None = "row") -> Teams:
    """Teams that reduce the rows of a grid.

    `hold` says that the kernel can use `HELD`. `key` names the choices, and without one the tuner
    is offered none.
    """
    kinds = _kinds(b, x)
    teams = of_kind(b, b.choose(f"{key}-team", kinds) if key else kinds[0], x.shape[-1])
    if hold and teams.iterations <= most_held(b, teams):
        return replace(teams, held=next(held for held in HELD if held >= teams.iterations))
    fewest = ceil_div(teams.iterations, LONGEST_LOOP)
    segments = max(fewest, min(useful_segments(b, teams, x), math.isqrt(teams.width)))
    if key and segments > fewest and b.choose(f"{key}-segments", ["many", "few"]) == "few":
        segments = fewest
    return replace(teams, segment=4 * teams.size * ceil_div(teams.iterations, segments))


@Overridable
def useful_segments(b: Builder, teams: Teams, x: Layout, /) -> int:
    """Enough to fill the device, as long as each repays its merge."""
    return min(ceil_div(enough(b, teams), x.shape[0] * x.shape[1]), teams.iterations // 4)


@Overridable
def for_sums(b: Builder, teams: Teams, /, *views: Layout | None, run: int = 0) -> Teams:
    """The teams for a kernel that only adds these rows up, so that any member may take any element.

    `run` is the length of the runs that `EACH_TERM` is used on, if the kernel uses it.
    """
    return teams


@Overridable
def spreads(b: Builder) -> tuple[list[str], int]:
    """Whether an invocation best takes one quad or a strip of them, and the team for strips."""
    return ["quads", "strips"], 32


def spread(b: Builder, width: int, iterations: int | None = None) -> Teams:
    """Teams for rows that need no reduction, each invocation taking up to `iterations` quads."""
    quads, (kinds, strip_team) = ceil_div(width, 4), spreads(b)
    if iterations is None:
        iterations = 32 if quads > 1 and b.choose("spread", kinds) == "strips" else 1
        group_size = b.group_size()
    else:
        group_size = largest_team(b.target)
    if iterations == 1:
        size = min(power_of_two(quads), group_size)
    else:
        size = 1 if quads < 32 else strip_team
    return Teams(size, group_size, width, 4 * size * iterations)


def dispatch(
    b: Builder,
    kernel: Kernel,
    teams: Teams,
    views: Views,
    push: Push | None = None,
    constants: Mapping[str, int] | None = None,
    *,
    rounds: int = 1,
    flops: float = 0.0,
) -> None:
    """Run a row kernel on views of one grid. Each team does `rounds` tasks."""
    constants = {
        "GROUP_SIZE": teams.group_size,
        "TEAM": teams.size,
        "TEAM_IS_SUBGROUP": teams.reduction == "subgroup",
        "HELD": teams.held,
        **(constants or {}),
    }
    defines = {} if teams.reduction == "shared" else {"SUBGROUP_ARITHMETIC": "1"}
    defines |= dict.fromkeys(teams.defines, "1")
    lanes = teams.size if teams.reduction == "subgroup" else 0
    present = {name: view for name, view in views.items() if view}
    rows = math.prod(next(iter(present.values())).shape[:2])
    per_group = rounds * teams.group_size // teams.size
    for first_column, piece in pieces(b, present):
        lines, columns = next(iter(piece.values())).shape[:2]
        tasks = lines * columns * teams.segments
        known = {
            "tasks": tasks,
            "rows": lines * columns,
            "columns": columns,
            "width": teams.width,
            "segment": teams.segment,
            "segments": teams.segments,
            "rounds": rounds,
            "first_column": first_column,
        }
        for name, view in piece.items():
            steps = view.broadcast_to(view.shape).strides
            known |= {f"{name}_step{axis}": step for axis, step in enumerate(steps)}
            known[f"{name}_step"] = view.strides[-1]
        declared = {name: value for name, value in known.items() if name in kernel.interface.push}
        groups = ceil_div(tasks, per_group)
        none_idle = teams.size == teams.group_size or tasks % per_group == 0
        constants["FILLED"] = none_idle and 0 < 4 * teams.held * teams.size == teams.width
        values, share = {**declared, **(push or {})}, flops * lines * columns / rows
        b.dispatch(
            kernel,
            groups,
            piece,
            values,
            constants,
            defines=defines,
            flops=share,
            subgroup_size=lanes,
        )


def measure_and_apply(
    b: Builder,
    kernel: Kernel,
    teams: Teams,
    inputs: Views,
    outputs: Views,
    push: Push | None = None,
    constants: Mapping[str, int] | None = None,
    *,
    rounds: int = 1,
) -> None:
    """Run a kernel of `segments.glsl`: once on whole rows, or in its two phases."""
    if teams.segments == 1:
        dispatch(b, kernel, teams, {**inputs, **outputs}, push, constants, rounds=rounds)
        return
    lines, columns = next(filter(None, inputs.values())).shape[:2]
    views = {**inputs, "partials": b.temporary((lines, columns, 2 * teams.segments))}
    for phase, bound in ((MEASURE, views), (APPLY, {**views, **outputs})):
        dispatch(b, kernel, teams, bound, push, {**(constants or {}), "PHASE": phase})


def pieces(
    b: Builder, views: Mapping[str, Layout], first_column: int = 0
) -> Iterator[tuple[int, Mapping[str, Layout]]]:
    """Parts of a grid in which one binding reaches each view, each with its first column."""
    large = next((view for view in views.values() if not b.fits(view)), None)
    reach = [abs(large.strides[axis]) * (large.shape[axis] - 1) for axis in (0, 1)] if large else []
    if large is None or not _divisible(b, large):
        yield first_column, views  # the builder refuses a view that is still too large
        return
    axis = reach.index(max(reach))
    half = large.shape[axis] // 2
    for start, length in ((0, half), (half, large.shape[axis] - half)):
        parts = {
            name: view.narrow(axis, start, length) if view.shape[axis] > 1 else view
            for name, view in views.items()
        }
        yield from pieces(b, parts, first_column + axis * start)


def _divisible(b: Builder, view: Layout) -> bool:
    """Whether halving the grid ends in a reasonable number of pieces that fit."""
    low, high = view.narrow(0, 0, 1).narrow(1, 0, 1).byte_span
    limits = b.target.limits
    room = limits.storage_range - limits.offset_alignment
    return "buffer_offsets" in b.target.features and high - low <= room


def is_interleaved(x: Layout) -> bool:
    """Whether neighbours in memory belong to neighbouring rows, as in a sum over axis 0."""
    return x.shape[1] >= 16 and abs(x.strides[1]) < abs(x.strides[-1])


def _kinds(b: Builder, x: Layout) -> list[str]:
    """The kinds of team that can take these rows, the best guess first."""
    width, target = x.shape[-1], b.target
    possible = {
        "invocation": width <= _LONGEST_LONE_ROW,
        "subgroup": width > 4 and target.lanes > 1 and "subgroup_arithmetic" in target.features,
        "workgroup": width > 4,
    }
    return [kind for kind in ranked_kinds(b, x) if possible[kind]]


@Overridable
def ranked_kinds(b: Builder, x: Layout) -> list[str]:
    if is_interleaved(x) or x.shape[-1] <= 16:
        return ["invocation", "subgroup", "workgroup"]
    if 2 * b.target.lanes <= x.shape[-1] <= 16 * b.target.lanes:
        return ["subgroup", "workgroup", "invocation"]
    return ["workgroup", "subgroup", "invocation"]


@Overridable
def of_kind(b: Builder, kind: str, width: int) -> Teams:
    whole = max(width, 4)
    if kind == "invocation":
        return Teams(1, 64, width, whole)
    if kind == "subgroup":
        return Teams(b.target.lanes, 128, width, whole, reduction="subgroup")
    size = min(max(power_of_two(ceil_div(width, 16)), 4), largest_team(b.target))
    if size >= 32 and "subgroup_arithmetic" in b.target.features:
        return Teams(size, size, width, whole, reduction="subgroups")
    return Teams(size, max(size, 64), width, whole)


def largest_team(target: Target) -> int:
    return 256 if target.limits.invocations >= 256 else 128


@Overridable
def most_held(b: Builder, teams: Teams, /) -> int:
    return 8

"""How a software driver wants the elementwise and row kernels sized.

It pays for each invocation's index arithmetic, and for each load of what a row has in common, so it
wants few invocations that each do much.
"""

from dataclasses import replace

from lapilli.base.integers import ceil_div
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.ops.elementwise import strided
from lapilli.ops.norm import backward, norms
from lapilli.ops.norm.rows import Grid, Rows, worth_holding
from lapilli.ops.pool import pooling
from lapilli.ops.reduce import cumsum, teams
from lapilli.ops.reduce.teams import Teams
from lapilli.ops.software.lanes import address_lanes, is_addressable
from lapilli.ops.sort import sorting

_MOST_ROWS_PER_TEAM = 16


@strided.group_shape.on_processors
def _group_shape(b: Builder) -> tuple[int, int]:
    """Starting a subgroup costs more than a quad's work."""
    return b.target.limits.subgroup_size, 32


@teams.enough.on_processors
def _enough(b: Builder, workers: Teams) -> int:
    return 32 * workers.group_size // workers.size


@teams.useful_segments.on_processors
def _useful_segments(b: Builder, workers: Teams, x: Layout) -> int:
    if workers.size == 1 and teams.is_interleaved(x):
        return workers.iterations // 16  # so that the next rows find their lines in cache
    filling = ceil_div(teams.enough(b, workers), x.shape[0] * x.shape[1])
    return min(filling, workers.iterations // 64)


@teams.for_sums.on_processors
def _through_addresses(b: Builder, workers: Teams, *views: Layout | None, run: int = 0) -> Teams:
    lanes = address_lanes(b.target)
    whole = workers.reduction == "subgroup" and workers.segments == 1 and not workers.held
    plain = all(is_addressable(view) for view in views if view)
    if not (whole and plain and 0 < 16 * lanes <= workers.width) or run % (4 * lanes):
        return workers
    return replace(workers, defines=("ADDRESSES",))


@teams.spreads.on_processors
def _spreads(b: Builder) -> tuple[list[str], int]:
    return ["strips", "quads"], 8


@teams.ranked_kinds.on_processors
def _ranked_kinds(b: Builder, x: Layout) -> list[str]:
    if teams.is_interleaved(x) or x.shape[-1] <= 32:
        return ["invocation", "subgroup", "workgroup"]
    return ["subgroup", "invocation", "workgroup"]


@teams.of_kind.on_processors
def _of_kind(b: Builder, kind: str, width: int) -> Teams:
    usual = teams.of_kind.usual(b, kind, width)
    size = {"invocation": 8, "subgroup": usual.size}.get(kind, usual.group_size)
    return replace(usual, group_size=size)


@teams.most_held.on_processors
def _most_held(b: Builder, workers: Teams) -> int:
    """It spills registers to its stack, which is still far cheaper than a load."""
    return teams.HELD[-1] if workers.reduction == "subgroup" else teams.most_held.usual(b, workers)


@worth_holding.on_processors
def _worth_holding(b: Builder, rows: Rows, weighted: bool) -> bool:
    """Holding several channels means loading weights with each quad, dearer than a second pass."""
    return not (weighted and rows.channels > 1 and rows.inner >= 32)


@norms.rows_per_team.on_processors
def _rows_per_team(b: Builder, grid: Grid, rows: Rows) -> int:
    if not (grid.teams.held and grid.same_weights):
        return 1
    return max(1, min(_MOST_ROWS_PER_TEAM, rows.samples // teams.enough(b, grid.teams)))


@backward.useful_partitions.on_processors
def _useful_partitions(b: Builder, workers: Teams, samples: int, columns: int) -> float:
    """A deep walk down the columns misses the caches."""
    usual = backward.useful_partitions.usual(b, workers, samples, columns)
    return max(usual, samples / 32) if workers.iterations == 1 else usual


@pooling.whole_window_ways.on_processors
def _whole_window_ways(b: Builder) -> list[str]:
    """Strips save the divisions that find each output."""
    return ["strips", "outputs"]


@pooling.longest_lone_window.on_processors
def _longest_lone_window(b: Builder) -> int:
    return teams.LONGEST_LOOP


@cumsum.team_kinds.on_processors
def _scan_kinds(b: Builder, x: Layout) -> list[str]:
    return ["invocation", "workgroup"]


@sorting.ways.on_processors
def _sorting_ways(b: Builder, width: int) -> tuple[list[str], int]:
    """A barrier switches coroutines, and shared memory is gathered like any other."""
    return ["registers", "shared"], 64

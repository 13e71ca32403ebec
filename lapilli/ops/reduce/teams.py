"""Dividing rows among teams of invocations: the host's side of `teams.glsl`.

A row kernel sees each operand as a grid of rows, `[lines, columns, ..., width]`, with any strides.
The first operand has the whole grid. Another may have one line or one column, which all then share.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from lapilli.engine.bindings.device import Device
from lapilli.engine.layout import Layout, collapse
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.recipe import Scalar
from lapilli.ops import bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.linear.tiles import address_lanes

Views = Mapping[str, Layout | None]
Push = Mapping[str, int | float | Scalar]

# Quads that one invocation takes in a pass. lavapipe stops a shader's loops after 65,535
# iterations in all, and the error bounds count on short sums.
LONGEST_LOOP = bounds.LONGEST_CHAIN // 4
_HELD = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # few sizes, so that widths share pipelines
_LONGEST_LONE_ROW = 2**20  # an invocation that works alone also merges its row's segments alone
_MEASURE, _APPLY = 1, 2  # as in segments.glsl


@dataclass(frozen=True)
class Teams:
    """Teams of `size` invocations, each of which takes `segment` elements of a row."""

    size: int
    group_size: int
    width: int
    segment: int
    held: int = 0  # quads that each invocation keeps in registers; 0 reads the row twice
    reduction: str = "shared"  # or "subgroup" where a team is one, or "subgroups"
    addressed: bool = False  # the kernel is built with ADDRESSES

    @property
    def segments(self) -> int:
        return max(1, ceil_div(self.width, self.segment))

    @property
    def iterations(self) -> int:
        """How many quads of a segment fall to each invocation."""
        return max(1, ceil_div(min(self.segment, self.width), 4 * self.size))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def enough(device: Device, teams: Teams) -> int:
    """How many such teams keep a large device busy."""
    return 32 * teams.group_size // teams.size if device.is_software else 2**16 // teams.size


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
    kinds = _kinds(b.device, x)
    teams = _of_kind(b, b.choose(f"{key}-team", kinds) if key else kinds[0], x.shape[-1])
    if hold and teams.iterations <= _most_held(b.device, teams):
        return replace(teams, held=next(held for held in _HELD if held >= teams.iterations))
    fewest = ceil_div(teams.iterations, LONGEST_LOOP)
    worthwhile = teams.iterations // (64 if b.device.is_software else 4)
    wanted = ceil_div(enough(b.device, teams), x.shape[0] * x.shape[1])
    if b.device.is_software and teams.size == 1 and _interleaved(x):
        wanted = worthwhile = (
            teams.iterations // 16
        )  # so that the next rows find their lines in cache
    segments = max(fewest, min(wanted, worthwhile, math.isqrt(teams.width)))
    if key and segments > fewest and b.choose(f"{key}-segments", ["many", "few"]) == "few":
        segments = fewest
    return replace(teams, segment=4 * teams.size * ceil_div(teams.iterations, segments))


def addressing(b: Builder, teams: Teams, *views: Layout | None, run: int = 0) -> Teams:
    """The teams, reading these rows through their addresses if they can.

    `run` is the length of the runs that `EACH_TERM` is used on, if the kernel uses it.
    """
    lanes = address_lanes(b.device)
    whole = teams.reduction == "subgroup" and teams.segments == 1 and not teams.held
    plain = all(strided.is_addressable(view) for view in views if view)
    if not (whole and plain and 0 < 16 * lanes <= teams.width) or run % (4 * lanes):
        return teams
    return replace(teams, addressed=True)


def spread(b: Builder, width: int, iterations: int | None = None) -> Teams:
    """Teams for rows that need no reduction, each invocation taking up to `iterations` quads.

    A GPU wants an invocation for each quad. A software driver wants few, since it pays for each
    one's index arithmetic and for each load of what the row has in common.
    """
    quads = ceil_div(width, 4)
    if iterations is None:
        kinds = ["strips", "quads"] if b.device.is_software else ["quads", "strips"]
        iterations = 32 if quads > 1 and b.choose("spread", kinds) == "strips" else 1
        group_size = b.group_size()
    else:
        group_size = largest_team(b.device)
    if iterations == 1:
        size = min(power_of_two(quads), group_size)
    else:
        size = 1 if quads < 32 else 8 if b.device.is_software else 32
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
    defines |= {"ADDRESSES": "1"} if teams.addressed else {}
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
        b.dispatch(kernel, groups, piece, values, constants, defines=defines, flops=share)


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
    for phase, bound in ((_MEASURE, views), (_APPLY, {**views, **outputs})):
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
    limits = b.device.limits
    room = limits.storage_range - limits.offset_alignment
    return "buffer_offsets" in b.device.features and high - low <= room


def _interleaved(x: Layout) -> bool:
    """Whether neighbours in memory belong to neighbouring rows, as in a sum over axis 0."""
    return x.shape[1] >= 16 and abs(x.strides[1]) < abs(x.strides[-1])


def _kinds(device: Device, x: Layout) -> list[str]:
    """The kinds of team that can take these rows, the best guess first."""
    width = x.shape[-1]
    least, most = device.limits.subgroup_sizes
    possible = {
        "invocation": width <= _LONGEST_LONE_ROW,
        "subgroup": width > 4 and least == most > 1 and "subgroup_arithmetic" in device.features,
        "workgroup": width > 4,
    }
    if _interleaved(x) or width <= (32 if device.is_software else 16):
        order = ["invocation", "subgroup", "workgroup"]
    elif device.is_software:
        order = ["subgroup", "invocation", "workgroup"]
    elif 2 * most <= width <= 16 * most:
        order = ["subgroup", "workgroup", "invocation"]
    else:
        order = ["workgroup", "subgroup", "invocation"]
    return [kind for kind in order if possible[kind]]


def _of_kind(b: Builder, kind: str, width: int) -> Teams:
    device, whole = b.device, max(width, 4)
    if kind == "invocation":
        return Teams(1, 8 if device.is_software else 64, width, whole)
    if kind == "subgroup":
        size = device.limits.subgroup_sizes[0]
        return Teams(size, size if device.is_software else 128, width, whole, reduction="subgroup")
    size = min(max(power_of_two(ceil_div(width, 16)), 4), largest_team(device))
    if size >= 32 and "subgroup_arithmetic" in device.features:
        return Teams(size, size, width, whole, reduction="subgroups")
    return Teams(size, max(size, 64), width, whole)


def largest_team(device: Device) -> int:
    return 256 if device.limits.invocations >= 256 else 128


def _most_held(device: Device, teams: Teams) -> int:
    """A software driver spills registers to its stack, which is still far cheaper than a load."""
    return _HELD[-1] if device.is_software and teams.reduction == "subgroup" else 8

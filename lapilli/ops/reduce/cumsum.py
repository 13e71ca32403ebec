"""Running sums along an axis."""

from dataclasses import replace

import numpy as np

from lapilli.base.errors import LimitError
from lapilli.base.integers import ceil_div, power_of_two
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import BOOL, FLOAT32, FLOATS, INT32, Array
from lapilli.engine.layout import Layout, Spec, resolve_axis
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.reports import fault_code
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.overrides import Overridable
from lapilli.ops.reduce import teams
from lapilli.ops.reduce.reductions import WIDEN_ADVICE, may_overflow

_KERNEL = Kernel("cumsum", "reduce/cumsum.comp")
_MOST_STEPS = 128  # of a team along a segment of a row that has several
_LONGEST_PATH = 1024  # a term meets two segments at each of at most four levels


def cumsum(x: Matrix, axis: int | None = None, *, exclusive: bool = False) -> Matrix:
    """Return the running sums along an axis, or of the flattened `x`.

    With `exclusive`, each sum leaves out its own element. Integers and bools give int32, and if a
    sum does not fit, the result raises when it is read.
    """
    if axis is None:
        x, axis = arguments.matrix(x, "cumsum").reshape(x.size), 0
    attributes = {
        "axis": arguments.integer(axis, "cumsum", "axis"),
        "exclusive": arguments.flag(exclusive, "cumsum", "exclusive"),
    }
    return apply(CUMSUM, (x,), attributes)[0]


def _running_sums(x: Array, axis: int, exclusive: bool) -> Array:
    sums = np.cumsum(x, axis)
    if exclusive:
        sums = np.roll(sums, 1, axis)
        np.moveaxis(sums, axis, 0)[:1] = 0
    return sums


def _infer(x: Spec, *, axis: int, exclusive: bool) -> Spec:
    resolve_axis(axis, x.ndim, "cumsum")
    return Spec(x.shape, INT32) if x.dtype == BOOL else x


def _reference(x: Array, *, axis: int, exclusive: bool) -> Expected:
    if x.dtype not in FLOATS:
        return Expected(_running_sums(x.astype(np.int64), axis, exclusive).astype(INT32))
    x = bounds.wide(x)
    magnitude = _running_sums(np.abs(x), axis, exclusive)
    additions = min(x.shape[axis], _LONGEST_PATH) + 8
    return Expected(_running_sums(x, axis, exclusive), additions * UNIT * magnitude)


def _lower(b: Builder, x: Layout, y: Layout, *, axis: int, exclusive: bool) -> None:
    fault = b.fault().view(1, 1, 4) if may_overflow(x, x.shape[axis]) else None
    scan(b, strided.rows_along(b, x, axis), strided.rows_along(b, y, axis), exclusive, fault=fault)


def _overflow(_: int, length: int) -> LimitError:
    return LimitError(
        f"cumsum: a running sum of {length:,} elements does not fit int32; {WIDEN_ADVICE}"
    )


def scan(
    b: Builder,
    x: Layout,
    y: Layout,
    exclusive: bool,
    key: str | None = "scan",
    fault: Layout | None = None,
) -> None:
    """A long row takes its segments' totals, scans those, and starts each segment from them."""
    workers, carry = _teams(b, x, key), None
    if workers.segments > 1:
        shape = (*x.shape[:2], workers.segments)
        totals, carry = (b.temporary(shape, FLOAT32 if x.dtype in FLOATS else INT32) for _ in "ab")
        teams.dispatch(b, _KERNEL, workers, {"x": x, "totals": totals})
        scan(b, totals, carry, True, None)
    views = {"x": x, "carry": carry, "y": y, "fault": fault}
    push = {"fault_code": fault_code(b.name)} if fault else None
    teams.dispatch(b, _KERNEL, workers, views, push, {"EXCLUSIVE": exclusive})


def _teams(b: Builder, x: Layout, key: str | None) -> teams.Teams:
    width, kinds = x.shape[-1], team_kinds(b, x)
    if (b.choose(key, kinds) if key else kinds[0]) == "invocation":
        workers = teams.of_kind(b, "invocation", width)
    else:
        size = min(max(power_of_two(ceil_div(width, 4)), 32), teams.largest_team(b.target))
        workers = teams.Teams(size, size, width, width)
    filling = ceil_div(teams.enough(b, workers), x.shape[0] * x.shape[1])
    if workers.iterations <= (4 * _MOST_STEPS if filling == 1 else 4):
        return workers
    steps = min(max(workers.iterations // filling, 4 if workers.size > 1 else 16), _MOST_STEPS)
    return replace(workers, segment=4 * workers.size * steps)


@Overridable
def team_kinds(b: Builder, x: Layout) -> list[str]:
    alone = teams.is_interleaved(x) or x.shape[-1] <= 32
    return ["invocation", "workgroup"] if alone else ["workgroup", "invocation"]


_BOUND = "(min(n, 1024) + 8) * 2^-24 times the sum of the terms' magnitudes, on an axis of n"
CUMSUM = register(Contract("cumsum", _infer, _reference, _BOUND), _lower, fault=_overflow)

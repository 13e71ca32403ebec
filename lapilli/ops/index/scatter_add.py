"""`scatter_add` and `bincount`: sums by index, in an order that is the same on every run.

No kernel uses float atomics. Each entry of the result collects its own values. Where there are few
entries or few indices, it looks at every index. Otherwise the indices are sorted first.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lapilli.base.errors import CaptureError, DTypeError, OutOfRangeError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply, diversion
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.core import caller
from lapilli.engine.dtypes import BOOL, FLOAT32, FLOATS, INT32, Array, DType
from lapilli.engine.layout import Layout, Shape, Spec, resolve_axis
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.reports import fault_code
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.index.entries import LOCATE
from lapilli.ops.index.gather import check_indices, index_matrix
from lapilli.ops.reduce import teams
from lapilli.ops.sort.sorting import SORTS

MATCHING_SUMS = Kernel("index/matching_sums")
RUN_STARTS, RUN_SUMS = Kernel("index/run_starts"), Kernel("index/run_sums")
_FEW = 16  # with so few entries or indices, to compare each pair costs less than to sort
_CHUNK = 64  # the indices that one invocation compares with its entry
_LEVEL_BITS = 5  # a block of the tree in run_sums.comp holds 2^5 of the level below
_LONGEST_PATH = 1024  # no value meets more additions on its way into a sum


def scatter_add(
    x: Matrix, indices: Matrix | ArrayLike, values: Matrix | Array, axis: int = 0
) -> Matrix:
    """A copy of `x` with `values` added at `indices` along an axis. Repeated indices all count.

    If `values` has the shape of `take(x, indices, axis)`, each index names a whole entry of the
    axis, as in PyTorch's `index_add`. If `indices` has the rank of `x` and the shape of `values`,
    each index places one element, as in `take_along_axis` and PyTorch's `scatter_add`. Nothing
    broadcasts, so both readings fit only a vector `x`, for which they agree.

    Indices are treated as in `take`. Floats are summed in float32, with the same bits on every
    run, and integers wrap as in `x + y`. The result has the type of `x`.

    >>> ops.scatter_add(table, engine.matrix([3, 0, 3]), rows)  # rows is [3, width]
    """
    axis = arguments.axis(axis, arguments.matrix(x, "scatter_add").ndim, "scatter_add")
    indices = index_matrix(indices, x, axis, "scatter_add")
    values = arguments.matrix(
        arguments.on_device("scatter_add", x, values)[1], "scatter_add", "values"
    )
    attributes = {"axis": axis, "wrap": True}
    if indices.shape == values.shape and indices.ndim == x.ndim:
        # As in PyTorch, the indices may cover only the start of the other axes.
        corner = tuple(slice(None if i == axis else n) for i, n in enumerate(indices.shape))
        if x[corner].shape != x.shape and _by_element(x[corner].shape, indices.shape, axis):
            result = x.copy()
            result[corner] = apply(SCATTER_ADD, (x[corner], indices, values), attributes)[0]
            return result
    return apply(SCATTER_ADD, (x, indices, values), attributes)[0]


def bincount(
    x: Matrix,
    weights: Matrix | Array | None = None,
    minlength: int = 0,
    *,
    length: int | None = None,
) -> Matrix:
    """Count each value from 0 up in the int32 vector `x`, or sum its `weights`.

    Counts are int32, and sums are float32. By default the result has a bin for every value up to
    the greatest, and at least `minlength` bins, so the call must wait for the device. With `length`
    it has exactly that many bins, and the call does not wait. Under capture, `minlength` is taken
    as the length if `length` is not given. A value that has no bin raises an `IndexError` when the
    result is read.

    >>> ops.bincount(labels, length=10)
    """
    x, weights = arguments.on_device("bincount", arguments.matrix(x, "bincount"), weights)
    minlength = arguments.integer(minlength, "bincount", "minlength", 0)
    if length is None:
        _infer_bincount(x.layout.spec, None, length=1)
        length = _length_for(x, minlength)
    elif arguments.integer(length, "bincount", "length", 0) < minlength:
        raise ShapeError(f"bincount: length is {length}, which is less than minlength {minlength}")
    return apply(BINCOUNT, (x, weights), {"length": int(length)})[0]


def _length_for(x: Matrix, minlength: int) -> int:
    if not x.size or (minlength and diversion.is_recording):
        return minlength
    if diversion.is_recording:
        raise CaptureError(
            f"{caller()}: bincount cannot be captured without `length`, since its size would "
            "depend on the values, and a captured program has fixed shapes"
        )
    least, greatest = x.min(), x.max()
    if int(least) < 0:
        raise OutOfRangeError(f"bincount: x must not be negative, but holds {int(least)}")
    return max(int(greatest) + 1, minlength)


def _by_element(x: Shape, indices: Shape, axis: int) -> bool:
    """Whether `indices` has a row along the axis for each of x's rows."""
    return len(indices) == len(x) and all(i == axis or n == x[i] for i, n in enumerate(indices))


def _infer(x: Spec, indices: Spec, values: Spec, *, axis: int, wrap: bool) -> Spec:
    op = "scatter_add"
    arguments.require(op, x=x, indices=indices, values=values)
    axis = resolve_axis(axis, x.ndim, op)
    check_indices(op, indices, x.shape[axis])
    if x.dtype == BOOL or (x.dtype == INT32 and values.dtype in FLOATS):
        raise DTypeError(f"{op}: x is {x}, which cannot hold sums of {values}; use astype")
    taken = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if values.shape != taken and not (
        values.shape == indices.shape and _by_element(x.shape, indices.shape, axis)
    ):
        raise ShapeError(
            f"{op}: values has shape {list(values.shape)}, but must be {list(taken)} to add whole "
            f"entries to x {list(x.shape)} along axis {axis}. To add single elements, indices "
            f"{list(indices.shape)} must have the shape of values and the rank of x, and be no "
            "larger than x on its other axes"
        )
    return x


def _infer_bincount(x: Spec, weights: Spec | None, *, length: int) -> Spec:
    if x.ndim != 1:
        raise ShapeError(f"bincount: x has shape {list(x.shape)}, but must be a vector; use ravel")
    if x.dtype != INT32:
        raise DTypeError(f"bincount: x is {x}, but must be int32; use astype")
    check_indices("bincount", x, length)
    arguments.shaped("bincount", x.shape, "that of x", weights=weights)
    return Spec(length, INT32 if weights is None else FLOAT32)


def _grid_shapes(x: Shape, indices: Shape, values: Shape, axis: int) -> tuple[Shape, Shape, Shape]:
    """The three as `[lines, entries or count, width]`. Shared indices have one line and column."""
    axis %= len(x)
    lines, width = math.prod(x[:axis]), math.prod(x[axis + 1 :])
    if indices == values and len(indices) == len(x):
        each = (lines, indices[axis], width)
        return (lines, x[axis], width), each, each
    count = math.prod(indices)
    return (lines, x[axis], width), (1, count, 1), (lines, count, width)


def _reference(x: Array, indices: Array, values: Array, *, axis: int, wrap: bool) -> Expected:
    shapes = _grid_shapes(x.shape, indices.shape, values.shape, axis)
    start, positions, terms = map(np.reshape, (x, indices.astype(np.int64), values), shapes)
    lines, entries, width = start.shape
    positions = np.where(positions < 0, positions + entries * wrap, positions)
    positions = np.where((positions >= 0) & (positions < entries), positions, entries)
    places = (np.arange(lines)[:, None, None], positions, np.arange(width))

    def summed(start: Array, terms: Array) -> Array:
        sums = np.pad(start, [(0, 0), (0, 1), (0, 0)])  # bad indices go to a spare entry
        np.add.at(sums, places, terms)
        return sums[:, :entries].reshape(x.shape)

    if x.dtype == INT32:
        return Expected(summed(start.astype(np.int64), terms.astype(np.int64)).astype(INT32))
    start, terms = bounds.wide(start), bounds.wide(terms)
    magnitude = summed(*(np.nan_to_num(np.abs(part), posinf=0) for part in (start, terms)))
    additions = np.minimum(summed(np.zeros(start.shape), np.ones(terms.shape)), _LONGEST_PATH)
    error = (additions + 2) * UNIT * magnitude
    return Expected(
        summed(start, terms), np.where(magnitude > np.finfo(FLOAT32).max, np.inf, error)
    )


def _reference_bincount(x: Array, weights: Array | None, *, length: int) -> Expected:
    bins = np.zeros(length, INT32 if weights is None else FLOAT32)
    return _reference(bins, x, np.ones_like(x) if weights is None else weights, axis=0, wrap=False)


def _sample_indices(indices: Spec, entries: int) -> Array:
    """Draw indices that make both long runs and short ones."""
    draws = np.random.default_rng(0).random(indices.shape)
    return np.asarray(draws**4 * entries).astype(INT32)


class _Grids(NamedTuple):
    """The operands as `[lines, positions, width]`. An absent x is zeros, and values ones."""

    x: Layout | None
    indices: Layout
    values: Layout | None
    y: Layout


def _lower(
    b: Builder, x: Layout, indices: Layout, values: Layout, y: Layout, *, axis: int, wrap: bool
) -> None:
    if not values.size:
        strided.copy(b, x, y)
        return
    shapes = _grid_shapes(x.shape, indices.shape, values.shape, axis)
    x, indices, values = (
        strided.reshaped(b, view, *shape)
        for view, shape in zip((x, indices, values), shapes, strict=True)
    )
    _add(b, _Grids(x, indices, values, y.view(*x.shape)), wrap)


def _lower_bincount(
    b: Builder, x: Layout, weights: Layout | None, y: Layout, *, length: int
) -> None:
    if not x.size:
        strided.zero(b, y)
        return
    shape = (1, x.size, 1)
    grids = _Grids(None, x.view(*shape), weights and weights.view(*shape), y.view(1, length, 1))
    _add(b, grids, wrap=False)


def _add(b: Builder, grids: _Grids, wrap: bool) -> None:
    (lines, entries, _), count = grids.y.shape, grids.indices.shape[1]
    if _fits(b, grids) or lines == count == 1:
        (_add_matching if min(entries, count) <= _FEW else _add_sorted)(b, grids, wrap)
    elif lines > 1:
        for half in _halves(lines):
            parts: list[Any] = [
                view.narrow(0, *half) if view and view.shape[0] > 1 else view for view in grids
            ]
            _add(b, _Grids(*parts), wrap)
    else:
        x, halfway = grids.x, b.temporary(grids.y.shape, _sum_type(grids.y))
        for half, y in zip(_halves(count), (halfway, grids.y), strict=True):
            values = grids.values and grids.values.narrow(1, *half)
            _add(b, _Grids(x, grids.indices.narrow(1, *half), values, y), wrap)
            x = y


def _fits(b: Builder, grids: _Grids) -> bool:
    """Whether the values fit one binding, and the sort's pairs of 8 bytes half of one."""
    return (
        all(b.fits(view) for view in (grids.indices, grids.values) if view)
        and 16 * grids.indices.size <= b.target.limits.storage_range
    )


def _halves(length: int) -> list[tuple[int, int]]:
    return [(0, length // 2), (length // 2, length - length // 2)]


def _sum_type(y: Layout) -> DType:
    return FLOAT32 if y.dtype in FLOATS else INT32


def _shared(view: Layout | None) -> Layout | None:
    """View an operand so that all columns of the grid share it."""
    return view and view.select((slice(None), None))


def _spread(b: Builder, y: Layout) -> teams.Teams:
    return teams.spread(b, y.shape[2], iterations=1)


def _add_matching(b: Builder, grids: _Grids, wrap: bool) -> None:
    """Compare every index with every entry. A long list gives sums of chunks, which are merged."""
    x, values, y = grids.x, grids.values, grids.y
    indices: Layout | None = grids.indices
    count, fault = grids.indices.shape[1], b.fault().view(1, 1, 4)
    while True:
        (lines, entries, width), chunks = y.shape, ceil_div(count, _CHUNK)
        is_last = chunks == 1
        sums = y if is_last else b.temporary((lines, chunks * entries, width), _sum_type(y))
        views = {"y": sums, "x": x if is_last else None, "values": _shared(values)}
        views |= {"indices": _shared(indices), "fault": indices and fault}
        push = {"count": count, "chunks": chunks, "entries": entries, "entry_step": 1}
        push["fault_code"] = fault_code(b.name)
        constants = {"EACH": bool(indices and indices.shape[2] > 1), "WRAPS": wrap}
        teams.dispatch(b, MATCHING_SUMS, _spread(b, sums), views, push, constants)
        if is_last:
            return
        # The chunks are now the values of one entry, whose row holds all the entries.
        y = y.view(lines, 1, entries * width)
        x = x and strided.reshaped(b, x, *y.shape)
        indices, values, count = None, sums.view(lines, chunks, entries * width), chunks


def _sorted(b: Builder, indices: Layout, entries: int, wrap: bool) -> tuple[Layout, Layout]:
    """Return the entries that the indices name in order, bad ones first, and their positions."""
    named, in_order, positions = (b.temporary(indices.shape, INT32) for _ in range(3))
    flat, size = strided.reshaped(b, indices, indices.size), b.group_size()
    push = {"count": flat.size, "indices_step": flat.strides[0], "entries": entries}
    push |= {"entry_step": 1, "fault_code": fault_code(b.name)}
    buffers = {"indices": flat, "places": named, "fault": b.fault()}
    constants = {"GROUP_SIZE": size, "WRAPS": wrap}
    b.dispatch(LOCATE, ceil_div(flat.size, size), buffers, push, constants)
    SORTS["topk"].lower(b, named, in_order, positions, axis=1, descending=False)
    return in_order, positions


def _add_sorted(b: Builder, grids: _Grids, wrap: bool) -> None:
    """Sort the indices, sum the blocks of each level that lie within one run, and then the runs."""
    x, indices, values, y = grids
    (lines, entries, width), count = y.shape, indices.shape[1]
    in_order, positions = _sorted(b, indices, entries, wrap)
    starts = b.temporary((indices.shape[0], entries + 1, indices.shape[2]), INT32)
    searched = {"starts": starts, "sorted": _shared(in_order)}
    teams.dispatch(b, RUN_STARTS, _spread(b, starts), searched, {"count": count})

    def add_runs(views: teams.Views, levels: int, *, of_blocks: bool) -> None:
        views = {**views, "values": _shared(values), "order": _shared(positions)}
        constants = {"EACH": indices.shape[2] > 1, "BLOCKS": of_blocks}
        push = {"count": count, "levels": levels}
        teams.dispatch(b, RUN_SUMS, _spread(b, y), views, push, constants)

    # The levels lie from the highest down. Each starts at twice the size of the one above it.
    sizes = [count >> shift for shift in range(_LEVEL_BITS, 32 + _LEVEL_BITS, _LEVEL_BITS)]
    levels = sum(size > 1 for size in sizes)
    blocks = None
    if levels:
        tree = b.temporary((lines, 2 * sizes[1] + sizes[0], width), _sum_type(y))
        for level in range(levels):
            sums = tree.narrow(1, 2 * sizes[level + 1], sizes[level])
            add_runs(
                {"y": sums, "runs": _shared(in_order), "blocks": blocks}, level, of_blocks=True
            )
            blocks = _shared(tree)
    add_runs({"y": y, "x": x, "runs": _shared(starts), "blocks": blocks}, levels, of_blocks=False)


_BOUND = "(min(n, 1024) + 2) * 2^-24 times the sum of the magnitudes, for n values at an index"
SCATTER_ADD = register(
    Contract("scatter_add", _infer, _reference, _BOUND),
    _lower,
    sample=lambda x, indices, values, axis, wrap: {1: _sample_indices(indices, x.shape[axis])},
)
BINCOUNT = register(
    Contract("bincount", _infer_bincount, _reference_bincount, _BOUND),
    _lower_bincount,
    sample=lambda x, weights, length: {0: _sample_indices(x, length)},
)

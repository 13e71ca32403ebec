"""Ops that pick entries by index. A bad index gives zeros, and an error when those are read."""

import math
from typing import Any

import numpy as np

from lapilli.base.errors import DTypeError, OutOfRangeError, ShapeError
from lapilli.engine.call import apply
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import INT32, Array
from lapilli.engine.layout import Layout, Spec, resolve_axis
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.reports import fault_code
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.reduce import teams

KERNEL = Kernel("gather", "index/gather.comp")


def embedding(indices: Matrix, table: Matrix) -> Matrix:
    """The rows of `table` `[entries, width]` that int32 `indices` of any shape name.

    An index that is negative or past the table raises an `IndexError` when the result, or anything
    computed from it, is read.

    >>> ops.embedding(engine.matrix([[3, 0]]), table)  # [1, 2, width]
    """
    result: Matrix = apply(EMBEDDING, (indices, table))[0]
    return result


def gather(x: Matrix, indices: Matrix, axis: int = 0) -> Matrix:
    """NumPy's `take`: the axis gives way to the axes of `indices`. Negative indices wrap."""
    attributes = {"axis": arguments.integer(axis, "gather", "axis")}
    result: Matrix = apply(GATHER, (x, indices), attributes)[0]
    return result


def gather_elements(x: Matrix, indices: Matrix, axis: int = 0) -> Matrix:
    """PyTorch's `gather`: one element of `x` for each index. Negative indices wrap."""
    attributes = {"axis": arguments.integer(axis, "gather_elements", "axis")}
    result: Matrix = apply(GATHER_ELEMENTS, (x, indices), attributes)[0]
    return result


def _check_indices(op: str, indices: Spec, entries: int) -> None:
    if indices.dtype != INT32:
        raise DTypeError(f"{op}: indices is {indices}, but must be int32; use astype")
    if indices.size and not entries:
        raise OutOfRangeError(f"{op}: every index is out of range for 0 entries")


def _infer_embedding(indices: Spec, table: Spec) -> Spec:
    arguments.require("embedding", indices=indices, table=table)
    if table.ndim != 2 or not table.shape[1]:
        raise ShapeError(
            f"embedding: table has shape {list(table.shape)}, but must be [entries, width] with a "
            "width of at least 1; the arguments are (indices, table)"
        )
    _check_indices("embedding", indices, table.shape[0])
    return Spec((*indices.shape, table.shape[1]), table.dtype)


def _infer_gather(x: Spec, indices: Spec, *, axis: int) -> Spec:
    arguments.require("gather", x=x, indices=indices)
    axis = resolve_axis(axis, x.ndim, "gather")
    _check_indices("gather", indices, x.shape[axis])
    return Spec((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


def _infer_elements(x: Spec, indices: Spec, *, axis: int) -> Spec:
    arguments.require("gather_elements", x=x, indices=indices)
    axis = resolve_axis(axis, x.ndim, "gather_elements")
    others = (other for other in range(x.ndim) if other != axis)
    if indices.ndim != x.ndim or any(indices.shape[other] > x.shape[other] for other in others):
        raise ShapeError(
            f"gather_elements: indices {list(indices.shape)} must have the rank of x "
            f"{list(x.shape)}, and be no larger except along axis {axis}"
        )
    _check_indices("gather_elements", indices, x.shape[axis])
    return Spec(indices.shape, x.dtype)


def _picked(pick: Any, x: Array, indices: Array, axis: int, wrap: bool) -> Expected:
    """`pick` from `x` with an entry of zeros at its end, to which every bad index points."""
    entries = x.shape[axis]
    wide = indices.astype(np.int64)
    wide = np.where(wide < 0, wide + entries * wrap, wide)
    zeros = np.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
    places = np.where((wide >= 0) & (wide < entries), wide, entries)
    return Expected(bounds.wide(pick(np.concatenate([x, zeros], axis), places, axis)))


def _reference_elements(x: Array, indices: Array, *, axis: int) -> Expected:
    axis %= x.ndim
    used = tuple(slice(None if other == axis else n) for other, n in enumerate(indices.shape))
    return _picked(np.take_along_axis, x[used], indices, axis, wrap=True)


def _lower_gather(
    b: Builder, x: Layout, indices: Layout, y: Layout, *, axis: int, wrap: bool = True
) -> None:
    x = _around(b, x, axis)
    shape = (x.shape[0], indices.size, x.shape[2])
    indices = strided.reshaped(b, indices, 1, indices.size, 1)
    _look_up(b, x, indices, y.view(*shape), wrap=wrap)


def _lower_elements(b: Builder, x: Layout, indices: Layout, y: Layout, *, axis: int) -> None:
    for other, size in enumerate(indices.shape):
        if other != axis % x.ndim:
            x = x.narrow(other, 0, size)
    _look_up(b, _around(b, x, axis), _around(b, indices, axis), _around(b, y, axis), wrap=True)


def _around(b: Builder, view: Layout, axis: int) -> Layout:
    """The view as `[before the axis, the axis, after it]`."""
    axis %= view.ndim
    before, after = math.prod(view.shape[:axis]), math.prod(view.shape[axis + 1 :])
    return strided.reshaped(b, view, before, view.shape[axis], after)


def _look_up(b: Builder, x: Layout, indices: Layout, y: Layout, *, wrap: bool) -> None:
    lines, entries, width = x.shape
    workers = teams.spread(b, width)
    fault = b.fault().view(1, 1, 4)
    for first, count in _entry_ranges(b, x.narrow(0, 0, 1), 0):
        table = x.narrow(1, first, count).view(lines, 1, count, width)  # shared by all columns
        push = {
            "entries": entries,
            "first_entry": first,
            "bound_entries": count,
            "entry_step": x.strides[1],
            "wrap": entries * wrap,
            "fault_code": fault_code(b.name),
        }
        views = {"y": y, "x": table, "indices": indices, "fault": fault}
        teams.dispatch(b, KERNEL, workers, views, push, {"EACH": indices.shape[2] > 1})


def _entry_ranges(b: Builder, table: Layout, first: int) -> list[tuple[int, int]]:
    """The first entry and the length of each part of a table that one binding can reach."""
    count, half = table.shape[1], table.shape[1] // 2
    if b.fits(table) or not b.fits(table.narrow(1, count - 1, 1)):
        return [(first, count)]
    low, high = table.narrow(1, 0, half), table.narrow(1, half, count - half)
    return _entry_ranges(b, low, first) + _entry_ranges(b, high, first + half)


EMBEDDING = register(
    Contract(
        "embedding",
        _infer_embedding,
        lambda indices, table: _picked(np.take, table, indices, 0, wrap=False),
    ),
    lambda b, indices, table, y: _lower_gather(b, table, indices, y, axis=0, wrap=False),
)
GATHER = register(
    Contract(
        "gather",
        _infer_gather,
        lambda x, indices, axis: _picked(np.take, x, indices, axis % x.ndim, wrap=True),
    ),
    _lower_gather,
)
GATHER_ELEMENTS = register(
    Contract("gather_elements", _infer_elements, _reference_elements), _lower_elements
)

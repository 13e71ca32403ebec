"""Ops that pick entries by index. A bad index gives zeros, and an error when those are read."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lapilli.base.errors import DTypeError, OutOfRangeError, ShapeError
from lapilli.engine import dtypes
from lapilli.engine.call import apply
from lapilli.engine.contract import BAD_INDEX, REGISTRY, Contract, Expected, Op, register
from lapilli.engine.dtypes import INT32, Array
from lapilli.engine.layout import Layout, Spec, broadcast_shapes, resolve_axis
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.engine.runtime.reports import fault_code
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.reduce import teams
from lapilli.ops.shape.views import broadcast_to

KERNEL = Kernel("gather", "index/gather.comp")


def embedding(indices: Matrix, table: Matrix | QuantizedMatrix) -> Matrix:
    """The rows of `table` `[entries, width]` that int32 `indices` of any shape name.

    An index that is negative or past the table raises an `IndexError` when the result, or anything
    computed from it, is read. A quantised table gives float32.

    >>> ops.embedding(engine.matrix([[3, 0]]), table)  # [1, 2, width]
    """
    if isinstance(table, QuantizedMatrix):  # its family builds on this one
        attributes = {"format": table.format, "width": table.shape[1]}
        op, inputs = REGISTRY["quantized_embedding"], (indices, table.words)
    else:
        op, inputs, attributes = EMBEDDING, (indices, table), {}
    return apply(op, inputs, attributes)[0]


def take(x: Matrix, indices: Matrix | ArrayLike, axis: int | None = None) -> Matrix:
    """Gather the entries that `indices` name along an axis, or from the flattened `x`.

    In the result, the axes of `indices` replace that axis. Negative indices count from the end. If
    `indices` is a Matrix, one that is out of range raises an `IndexError` when the result is read.
    """
    return _gathered(GATHER, "take", x, indices, axis)


def take_along_axis(x: Matrix, indices: Matrix | ArrayLike, axis: int | None = -1) -> Matrix:
    """Gather one element for each index along an axis, like PyTorch's `gather`.

    The other axes of `x` and `indices` broadcast.

    >>> ops.take_along_axis(x, ops.argsort(x))
    """
    return _gathered(GATHER_ELEMENTS, "take_along_axis", x, indices, axis)


def one_hot(indices: Matrix, num_classes: int, dtype: DTypeLike = "int32") -> Matrix:
    """Add a last axis of `num_classes` elements, with a one at each index and zeros elsewhere.

    An index that is out of range raises as in `embedding`.
    """
    attributes = {
        "classes": arguments.integer(num_classes, "one_hot", "num_classes", 1),
        "dtype": dtypes.resolve(dtype, "one_hot").name,
    }
    return apply(ONE_HOT, (indices,), attributes)[0]


def index_matrix(indices: Any, x: Matrix, axis: int, op: str) -> Matrix:
    """Indices into an axis of `x`, on its device. Those from the host are checked here."""
    if isinstance(indices, Matrix):
        return indices
    array, length = dtypes.as_array(indices, op), x.shape[axis]
    if array.size and array.dtype.kind not in "iu":
        raise DTypeError(f"{op}: indices must be integers, not {array.dtype}")
    for index in map(int, (array.min(), array.max()) if array.size else ()):
        if not -length <= index < length:
            raise OutOfRangeError(
                f"{op}: {index} is out of range for axis {axis} of {list(x.shape)}"
            )
    uploaded: Matrix = x.engine.matrix(array, INT32)
    return uploaded


def _gathered(op: Op, name: str, x: Matrix, given: Any, axis: int | None) -> Matrix:
    if axis is None:
        x, axis = arguments.matrix(x, name).reshape(x.size), 0
    axis = arguments.axis(axis, arguments.matrix(x, name).ndim, name)
    indices = index_matrix(given, x, axis, name)
    check_indices(name, indices.layout.spec, x.shape[axis])
    if op is GATHER_ELEMENTS:
        both = f"{name} (x {list(x.shape)}, indices {list(indices.shape)})"
        if indices.ndim != x.ndim:
            raise ShapeError(f"{both}: the indices must have the rank of x")
        shape = broadcast_shapes(
            [(*m.shape[:axis], *m.shape[axis + 1 :]) for m in (x, indices)], both
        )
        x, indices = (
            m if m.shape == wanted else broadcast_to(m, wanted)
            for m in (x, indices)
            for wanted in [(*shape[:axis], m.shape[axis], *shape[axis:])]
        )
    return apply(op, (x, indices), {"axis": axis})[0]


def check_indices(op: str, indices: Spec, entries: int) -> None:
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
    check_indices("embedding", indices, table.shape[0])
    return Spec((*indices.shape, table.shape[1]), table.dtype)


def _infer_gather(x: Spec, indices: Spec, *, axis: int) -> Spec:
    arguments.require("gather", x=x, indices=indices)
    axis = resolve_axis(axis, x.ndim, "gather")
    check_indices("gather", indices, x.shape[axis])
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
    check_indices("gather_elements", indices, x.shape[axis])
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
    x = strided.around(b, x, axis)
    shape = (x.shape[0], indices.size, x.shape[2])
    indices = strided.reshaped(b, indices, 1, indices.size, 1)
    _look_up(b, x, indices, y.view(*shape), wrap=wrap)


def _lower_elements(b: Builder, x: Layout, indices: Layout, y: Layout, *, axis: int) -> None:
    for other, size in enumerate(indices.shape):
        if other != axis % x.ndim:
            x = x.narrow(other, 0, size)
    _look_up(b, *(strided.around(b, view, axis) for view in (x, indices, y)), wrap=True)


def _infer_one_hot(indices: Spec, *, classes: int, dtype: str) -> Spec:
    check_indices("one_hot", indices, classes)
    return Spec((*indices.shape, classes), dtype)


def _lower_one_hot(b: Builder, indices: Layout, y: Layout, *, classes: int, dtype: str) -> None:
    views = {
        "y": y.view(1, indices.size, classes),
        "indices": strided.reshaped(b, indices, 1, indices.size, 1),
        "fault": b.fault().view(1, 1, 4),
    }
    push = {"entries": classes, "first_entry": 0, "bound_entries": classes, "entry_step": 1}
    push |= {"wrap": 0, "fault_code": fault_code(b.name)}
    teams.dispatch(b, KERNEL, teams.spread(b, classes), views, push)


def _look_up(b: Builder, x: Layout, indices: Layout, y: Layout, *, wrap: bool) -> None:
    lines, entries, width = x.shape
    workers = teams.spread(b, width)
    fault = b.fault().view(1, 1, 4)
    for first, count in entry_ranges(b, x.narrow(0, 0, 1), 0):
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


def entry_ranges(b: Builder, table: Layout, first: int) -> list[tuple[int, int]]:
    """The first entry and the length of each part of a table that one binding can reach."""
    count, half = table.shape[1], table.shape[1] // 2
    if b.fits(table) or not b.fits(table.narrow(1, count - 1, 1)):
        return [(first, count)]
    low, high = table.narrow(1, 0, half), table.narrow(1, half, count - half)
    return entry_ranges(b, low, first) + entry_ranges(b, high, first + half)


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
    fault=BAD_INDEX.replace("{op}", "take"),
)
GATHER_ELEMENTS = register(
    Contract("gather_elements", _infer_elements, _reference_elements),
    _lower_elements,
    fault=BAD_INDEX.replace("{op}", "take_along_axis"),
)
ONE_HOT = register(
    Contract(
        "one_hot",
        _infer_one_hot,
        lambda indices, classes, dtype: Expected(indices[..., None] == np.arange(classes)),
    ),
    _lower_one_hot,
)

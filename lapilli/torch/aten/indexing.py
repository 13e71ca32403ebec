"""Reading and writing by index."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.engine.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT32_RANGE
from lapilli.frontend import values
from lapilli.frontend.graph import Call
from lapilli.frontend.scattering import scatter_along, scatter_rows
from lapilli.frontend.values import cast
from lapilli.torch.aten.rules import maps

Indices = Sequence[Matrix | None]
_REDUCTIONS = {"sum": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _non_negative(indices: Matrix, call: Call) -> Matrix:
    """Our ops count a negative index from the end, where these must refuse it."""
    call.require(indices < 0, lp.OutOfRangeError, "an index is negative")
    return indices


@maps("embedding", weights=[0])
def embedding(table: Matrix, indices: Matrix, *for_gradients: Any) -> Matrix:
    return ops.embedding(indices, table)


@maps("index_select", along=True)
def index_select(x: Matrix, axis: int, indices: Matrix, *, call: Call) -> Matrix:
    return ops.take(x, _non_negative(indices, call), axis)


@maps("gather", along=True)
def gather(x: Matrix, axis: int, indices: Matrix, *, call: Call, sparse_grad: bool = False) -> Any:
    return values.gather_elements(x, _non_negative(indices, call), axis)


def _index_types(node: Node) -> list[Any]:
    return [index.meta["val"].dtype for index in node.args[1] if index is not None]


def _has_mask(node: Node) -> bool:
    return torch.bool in _index_types(node)


def _has_bytes(node: Node) -> str | None:
    return "with a uint8 mask" if torch.uint8 in _index_types(node) else None


def _key(indices: Indices) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@maps("index.Tensor _unsafe_index", has_dynamic_size=_has_mask, refuses=_has_bytes)
def index(x: Matrix, indices: Indices) -> Matrix:
    return x[_key(indices)]


@maps(
    "index_put _unsafe_index_put",
    has_dynamic_size=lambda node: _has_mask(node) and any(node.args[3:]),
    refuses=_has_bytes,
    overflows=True,
    indices=[1],
)
def index_put(x: Matrix, indices: Indices, updates: Matrix, accumulate: bool) -> Matrix:
    if not accumulate:
        result = x.copy()
        result[_key(indices)] = updates
        return result
    # The axes that follow all the indices stay whole, as the rows of a table.
    named = sum(1 if i is None or i.dtype != BOOL else i.ndim for i in indices)
    outer, inner = x.shape[:named], x.shape[named:]
    rows = x.engine.arange(math.prod(outer)).reshape(outer)[_key(indices)]
    shape = (*rows.shape, *inner)
    updates = ops.broadcast_to(
        updates.reshape(updates.shape[-len(shape) :] if shape else ()), shape
    )
    return scatter_rows(x.reshape(math.prod(outer), *inner), rows, updates, "add").reshape(x.shape)


@maps("scatter", along=True)
def scatter(
    x: Matrix, axis: int, indices: Matrix, source: Any, *, reduce: str = "none", call: Call
) -> Matrix:
    if not indices.size:
        return x
    if isinstance(source, Matrix):
        updates = source[tuple(map(slice, indices.shape))]
    else:
        updates = ops.broadcast_to(call.engine.full((), source, x.dtype), indices.shape)
    reduction = _REDUCTIONS.get(reduce, reduce)
    return scatter_along(x, _non_negative(indices, call), updates, axis, reduction)


@maps("scatter_add", along=True, overflows=True, indices=[2])
def scatter_add(x: Matrix, axis: int, indices: Matrix, source: Matrix, *, call: Call) -> Matrix:
    return scatter(x, axis, indices, source, reduce="add", call=call)


@maps("scatter_reduce", along=True, overflows=True, indices=[2])
def scatter_reduce(
    x: Matrix,
    axis: int,
    indices: Matrix,
    source: Matrix,
    reduce: str,
    *,
    include_self: bool = True,
    call: Call,
) -> Matrix:
    if include_self:
        return scatter(x, axis, indices, source, reduce=reduce, call=call)
    # An element that is written to starts from the reduction's identity.
    low, high = (-math.inf, math.inf) if x.dtype in FLOATS else (INT32_RANGE[0], INT32_RANGE[-1])
    low, high = (0, 1) if x.dtype == BOOL else (low, high)
    start = {"prod": 1, "amax": low, "amin": high}.get(reduce, 0)
    cleared = scatter(x, axis, indices, start, call=call)
    if reduce != "mean":
        return scatter(cleared, axis, indices, source, reduce=reduce, call=call)
    sums = scatter(cleared, axis, indices, source, reduce="add", call=call)
    counts = ops.maximum(
        scatter(ops.zeros_like(x, INT32), axis, indices, 1, reduce="add", call=call), 1
    )
    return sums / counts if x.dtype in FLOATS else sums // counts


@maps("masked_scatter")
def masked_scatter(x: Matrix, mask: Matrix, source: Matrix) -> Matrix:
    mask = ops.broadcast_to(mask, (x * mask).shape)
    positions = ops.where(mask, ops.cumsum(mask, exclusive=True).reshape(mask.shape), 0)
    return ops.where(mask, ops.take(source, positions), x) if source.size else x


@maps("searchsorted")
def search(
    ends: Matrix, x: Any, *, right: bool = False, side: str = "", sorter: Any = None, **_: Any
) -> Matrix:
    """Search by bisection, in which NaN is the greatest value."""
    ends = ends if sorter is None else ops.take_along_axis(ends, sorter, -1)
    x = x if isinstance(x, Matrix) else ends.engine.full((), x)
    count, counts = ends.shape[-1], ops.zeros_like(x, INT32)
    for step in (2**bit for bit in reversed(range(count.bit_length()))):
        positions = ops.minimum(counts + step, count) - 1
        end = (
            ops.take(ends, positions)
            if ends.ndim == 1
            else ops.take_along_axis(ends, positions, -1)
        )
        before = end > x if right or side == "right" else end >= x
        counts = ops.where(before, counts, positions + 1)
    return counts


@maps("bucketize")
def bucketize(x: Any, ends: Matrix, **options: Any) -> Matrix:
    return search(ends, x, **options)


@maps("nonzero", has_dynamic_size=lambda node: True)
def nonzero(x: Matrix) -> Matrix:
    if not x.ndim:
        return x.engine.zeros((int(bool(x)), 0), INT32)  # type: ignore[no-any-return]
    return ops.stack(ops.nonzero(x), 1)


@maps("masked_select", has_dynamic_size=lambda node: True)
def masked_select(x: Matrix, mask: Matrix) -> Matrix:
    shape = (x * mask).shape
    return ops.broadcast_to(x, shape)[ops.broadcast_to(mask, shape)]


def _has_gradient(node: Node) -> str | None:
    return "with a gradient" if any(user.args[1] for user in node.users) else None


@maps("_embedding_bag _embedding_bag_forward_only", weights=[0], refuses=_has_gradient)
def embedding_bag(
    table: Matrix,
    indices: Matrix,
    offsets: Matrix,
    scale_gradient: bool,
    mode: int,
    sparse: bool,
    weights: Matrix | None,
    has_end: bool,
    padding: int,
) -> tuple[Matrix, None, None, None]:
    """`mode` is the sum, the mean or the maximum."""
    engine, bags = table.engine, len(offsets) - has_end
    starts = scatter_rows(
        engine.zeros(len(indices) + 1, INT32), offsets, ops.ones_like(offsets), "add"
    )
    bag_of = ops.where(indices == padding, bags, ops.cumsum(starts)[:-1] - 1)  # one more is dropped
    rows = cast(ops.embedding(indices, table), FLOAT32)
    rows = rows if weights is None else rows * weights[:, None]
    start = engine.full((bags + 1, table.shape[1]), -math.inf if mode == 2 else 0.0)
    joined = scatter_rows(start, bag_of, rows, "max" if mode == 2 else "add")[:bags]
    counts = scatter_rows(engine.zeros(bags + 1), bag_of, engine.ones(len(bag_of)), "add")[
        :bags, None
    ]
    return ops.where(counts > 0, joined / counts if mode == 1 else joined, 0), None, None, None

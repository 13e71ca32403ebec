"""The gradients of reading and writing by index or by mask."""

import math
from collections.abc import Sequence

from lapilli import ops
from lapilli.engine.call import apply
from lapilli.engine.matrix import Matrix
from lapilli.ops.differentiation import Backward, Gradients, broadcast_zeros, gradient
from lapilli.ops.index.entries import pick, scatter
from lapilli.ops.index.scatter_add import SCATTER_ADD


@gradient("embedding")
def _embedding(call: Backward) -> Gradients:
    indices, table = call.inputs
    operands = (broadcast_zeros(table.shape, call.grad), indices, call.grad)
    return None, apply(SCATTER_ADD, operands, {"axis": 0, "wrap": False})[0]


@gradient("gather", "gather_elements")
def _gather(call: Backward, *, axis: int) -> Gradients:
    x, indices = call.inputs
    return (ops.scatter_add(broadcast_zeros(x.shape, call.grad), indices, call.grad, axis),)


@gradient("scatter_add")
def _scatter_add(call: Backward, *, axis: int, wrap: bool) -> Gradients:
    x, indices, values = call.inputs
    take = ops.take_along_axis if indices.ndim == values.ndim == x.ndim else ops.take
    return call.grad, None, take(call.grad, indices, axis) if call.needs[2] else None


@gradient("bincount")
def _bincount(call: Backward, *, length: int) -> Gradients:
    return None, ops.embedding(call.inputs[0], call.grad[:, None])[:, 0]


def _numbered(shape: Sequence[int], like: Matrix) -> Matrix:
    """An int32 matrix that holds each element's position in its flat form."""
    return ops.arange(math.prod(shape), engine=like.engine).reshape(shape)


@gradient("index")
def _index(call: Backward) -> Gradients:
    x, *indices = call.inputs
    indexed, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    # Picking the entries' numbers checks each index against its own axis.
    entries = pick(_numbered(indexed, x), indices)
    zeros = broadcast_zeros((math.prod(indexed), *rest), call.grad)
    return (ops.scatter_add(zeros, entries, call.grad).reshape(x.shape),)


@gradient("scatter")
def _scatter(call: Backward) -> Gradients:
    """Of the writes to one entry the last stays, and so only that one gets a gradient."""
    x, _, *indices = call.inputs
    of_x = of_value = None
    if call.needs[0]:
        of_x = call.grad.copy()
        scatter(of_x, ops.zeros((), of_x.dtype, engine=x.engine), indices)
    if call.needs[1]:
        picked, rest = pick(call.grad, indices), x.ndim - len(indices)
        writes = _numbered(picked.shape[: picked.ndim - rest], x)
        last_writes = ops.zeros(x.shape[: len(indices)], "int32", engine=x.engine)
        scatter(last_writes, writes, indices)
        stays = pick(last_writes, indices) == writes
        of_value = ops.where(stays[(..., *[None] * rest)], picked, 0)
    return of_x, of_value


@gradient("masked_assign")
def _masked_assign(call: Backward) -> Gradients:
    mask = call.inputs[2]
    return (
        ops.where(mask, 0, call.grad) if call.needs[0] else None,
        ops.where(mask, call.grad, 0) if call.needs[1] else None,
    )

"""Views, joins and padding. No rule writes to an operand, so a copy can be its original."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Node

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.frontend.graph import Call
from lapilli.frontend.values import along
from lapilli.torch import tensors
from lapilli.torch.aten.indexing import search
from lapilli.torch.aten.rules import Sizes, maps

maps("view.default _unsafe_view reshape _reshape_copy view_copy.default", rearranges=True)(
    ops.reshape
)
maps("permute permute_copy", rearranges=True)(ops.transpose)
maps("transpose.int", rearranges=True, along=True)(ops.swapaxes)
maps("unsqueeze", rearranges=True)(ops.expand_dims)
maps("t", rearranges=True)(ops.transpose)
maps("repeat")(ops.tile)
maps("tril")(ops.tril)
maps("triu")(ops.triu)
maps("sym_size.int", rearranges=True, reads_shape=True)(lambda x, axis: x.shape[axis])
maps("sym_numel", rearranges=True, reads_shape=True)(lambda x: x.size)


@maps("alias detach clone lift_fresh lift_fresh_copy", rearranges=True)
def same(x: Matrix) -> Matrix:
    return x


@maps("expand", rearranges=True)
def expand(x: Matrix, shape: Sizes, *, implicit: bool = False) -> Matrix:
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    return ops.broadcast_to(x, [m if n == -1 else n for n, m in zip(shape, padded, strict=True)])


@maps("prims::broadcast_in_dim", rearranges=True)
def broadcast_in(x: Matrix, shape: Sizes, axes: Sizes) -> Matrix:
    return ops.broadcast_to(
        ops.expand_dims(x, [a for a in range(len(shape)) if a not in axes]), shape
    )


@maps("squeeze", rearranges=True, along=True)
def squeeze(x: Matrix, axes: Sizes | int | None = None) -> Matrix:
    named = range(x.ndim) if axes is None else np.ravel(axes) % x.ndim
    return x.reshape([n for axis, n in enumerate(x.shape) if n != 1 or axis not in named])


@maps("flip prims::rev", rearranges=True, along=True)
def flip(x: Matrix, axes: Sizes) -> Matrix:
    return ops.flip(x, axes) if axes else x


@maps("select.int", rearranges=True)
def select(x: Matrix, axis: int, index: int) -> Matrix:
    return along(x, axis, index)


@maps("slice.Tensor", rearranges=True)
def slice_of(x: Matrix, axis: int, start: int | None, end: int | None, step: int) -> Matrix:
    return along(x, axis, slice(start, end, step))


@maps("split_with_sizes", rearranges=True)
def split(x: Matrix, lengths: Sizes, axis: int) -> list[Matrix]:
    ends = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return [along(x, axis, slice(*pair)) for pair in ends]


@maps("diagonal.default", rearranges=True)
def diagonal(x: Matrix, offset: int, first: int, second: int) -> Matrix:
    square = ops.moveaxis(x, (first, second), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    side = min(square.shape[-2:])
    return square[..., :side, :side].reshape(*square.shape[:-2], side * side)[..., :: side + 1]


@maps("unfold", rearranges=True, along=True)
def unfold(x: Matrix, axis: int, size: int, step: int, *, call: Call) -> Matrix:
    if not call.node.inputs[0].traced.ndim:
        return x[:size]
    axis, engine = axis % x.ndim, x.engine
    starts = engine.arange(0, x.shape[axis] - size + 1, step)
    return ops.moveaxis(ops.take(x, starts[:, None] + engine.arange(size), axis), axis + 1, -1)


@maps("slice_scatter")
def slice_scatter(x: Matrix, source: Matrix, *where: Any) -> Matrix:
    slice_of(result := x.copy(), *where).assign(source)
    return result


@maps("select_scatter")
def select_scatter(x: Matrix, source: Matrix, *where: Any) -> Matrix:
    select(result := x.copy(), *where).assign(source)
    return result


def _scattered(x: Matrix, source: Matrix, view: Callable[[Matrix], Matrix]) -> Matrix:
    result = x.flatten()
    result[view(x.engine.arange(x.size).reshape(x.shape))] = source
    return result.reshape(x.shape)


@maps("diagonal_scatter")
def diagonal_scatter(x: Matrix, source: Matrix, *where: int) -> Matrix:
    return _scattered(x, source, lambda indices: diagonal(indices, *where))


def _has_gaps(node: Node) -> str | None:
    """The device has no more of a tensor's storage than its elements."""
    x = node.args[0].meta["val"]
    return None if is_non_overlapping_and_dense_or_false(x) else "of a view with gaps or repeats"


def _reaches_outside(node: Node) -> str | None:
    x, view = node.args[0].meta["val"], node.args[node.target._schema.name.count("_scatter") + 1 :]
    numbers = [x.numel(), x.storage_offset(), *view[0], *view[1], *filter(None, view[2:])]
    if all(isinstance(number, int) for number in numbers):
        start = 0 if view[2:] in ((), (None,)) else view[2] - x.storage_offset()
        last = start + sum((n - 1) * step for n, step in zip(*view[:2], strict=True))
        if math.prod(view[0]) and not 0 <= start <= last < x.numel():
            return "that reaches outside its tensor"
    return _has_gaps(node)


@maps("sym_stride.int", rearranges=True, refuses=_has_gaps)
def stride(x: Matrix, axis: int, *, call: Call) -> int:
    return tensors.strides_for(x.shape, tensors.memory_order(call.node.inputs[0].traced))[axis]


@maps("as_strided", rearranges=True, refuses=_reaches_outside)
def as_strided(x: Matrix, shape: Sizes, strides: Sizes, offset: Any, *, call: Call) -> Matrix:
    like = call.node.inputs[0].traced
    if offset is not None and not isinstance(like.storage_offset(), int):
        raise lp.UnsupportedError("its tensor starts at an offset that changes from call to call")
    flat = ops.transpose(x, tensors.memory_order(like) or range(x.ndim)).reshape(-1)
    start = call.engine.full((), 0 if offset is None else offset - like.storage_offset())
    steps = (call.engine.arange(size) * step for size, step in zip(shape, strides, strict=True))
    return ops.take(flat, functools.reduce(lambda sofar, new: sofar[..., None] + new, steps, start))


@maps("as_strided_scatter", refuses=_reaches_outside)
def as_strided_scatter(x: Matrix, source: Matrix, *where: Any, call: Call) -> Matrix:
    return _scattered(x, source, lambda indices: as_strided(indices, *where, call=call))


@maps("cat")
def concatenate(parts: Sequence[Matrix], axis: int) -> Matrix:
    """An empty vector may stand among parts of any rank."""
    return ops.concat([part for part in parts if part.shape != (0,)] or parts, axis)


@maps("roll", rearranges=True)
def roll(x: Matrix, shifts: Sizes, axes: Sizes) -> Matrix:
    return ops.roll(x, shifts, axes) if axes else ops.roll(x, shifts[0])


@maps("repeat_interleave.Tensor", has_dynamic_size=lambda node: True)
def repeat_indices(counts: Matrix, *, output_size: int | None = None, call: Call) -> Matrix:
    """Return each index as many times as its count says."""
    call.require(counts < 0, lp.ArgumentError, "a count is negative")
    total = max(int(counts.sum()), 0)
    if output_size not in (None, total):
        raise lp.ShapeError(f"output_size is {output_size}, but the counts add up to {total}")
    return search(ops.cumsum(counts), call.engine.arange(total), right=True)


@maps("constant_pad_nd")
def pad(x: Matrix, amounts: Sizes, value: float) -> Matrix:
    """The last axis comes first, and a negative amount crops."""
    pairs = [(0, 0)] * (x.ndim - len(amounts) // 2) + [
        *zip(amounts[-2::-2], amounts[::-2], strict=True)
    ]
    if any(amount > 0 for amount in amounts):
        fill = np.asarray(value).astype(x.dtype).item()
        x = ops.pad(x, [(max(a, 0), max(b, 0)) for a, b in pairs], constant_values=fill)
    return x[tuple(slice(max(-a, 0), b if b < 0 else None) for a, b in pairs)]

"""Attention's backward pass in smaller ops. It holds the scores, and serves second derivatives."""

import math

from lapilli import ops
from lapilli.engine.dtypes import BOOL
from lapilli.engine.matrix import Matrix
from lapilli.ops.attention.lowering import aligned_lengths
from lapilli.ops.differentiation import widened


def backward(
    grad: Matrix,
    output: Matrix,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    mask: Matrix | None,
    lengths: Matrix | None,
    sinks: Matrix | None,
    *,
    causal: bool,
    scale: float | None,
    window: int | None = None,
) -> tuple[Matrix | None, ...]:
    """Return the gradients of q, k, v, the mask and the sinks, each in its operand's shape."""
    *leading, queries, _ = grad.shape
    keys, engine = k.shape[-2], q.engine
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    grad, all_q = widened(grad), widened(q)
    all_k, all_v = (_for_each_head(widened(x), grad) for x in (k, v))

    columns = engine.arange(keys)
    ends: Matrix | int = keys
    if lengths is not None:
        shape = aligned_lengths(lengths.shape, len(leading))
        ends = ops.clip(lengths, 0, keys).reshape(*shape, 1, 1)
        all_k, all_v = (ops.where(columns[:, None] < ends, x, 0) for x in (all_k, all_v))
    distance = engine.arange(queries)[:, None] + ends - queries - columns
    visible = columns < ends
    if causal:
        visible = visible & (distance >= 0)
    if window is not None:
        visible = visible & (ops.abs(distance) < window)

    scores = all_q @ ops.swapaxes(all_k, -1, -2) * scale
    if mask is not None and mask.dtype == BOOL:
        visible = visible & mask
    elif mask is not None:
        visible, scores = visible & (mask != -math.inf), scores + mask
    scores = ops.broadcast_to(ops.where(visible, scores, -math.inf), (*leading, queries, keys))
    is_empty = ops.all(scores == -math.inf, -1, keepdims=True)
    if sinks is not None:
        column = widened(sinks).reshape((-1, 1, 1) if leading else (1, 1))
        scores = ops.concatenate([scores, ops.broadcast_to(column, is_empty.shape)], -1)
    weights = ops.softmax(ops.where(is_empty, 0, scores), -1)
    weights = ops.where(is_empty, 0, weights)
    probabilities = weights[..., :keys]

    dprobabilities = ops.where(visible, grad @ ops.swapaxes(all_v, -1, -2), 0)
    delta = (grad * output).sum(-1, keepdims=True)
    dscores = probabilities * (dprobabilities - delta)
    dproducts = dscores * scale
    dsinks = None
    if sinks is not None:
        dsinks = _summed(-(weights[..., keys:] * delta), column).reshape(-1).astype(sinks.dtype)
    return (
        _summed(dproducts @ all_k, q),
        _summed(_over_groups(ops.swapaxes(dproducts, -1, -2) @ all_q, k), k),
        _summed(_over_groups(ops.swapaxes(probabilities, -1, -2) @ grad, v), v),
        None if mask is None or mask.dtype == BOOL else _summed(dscores, mask),
        dsinks,
    )


def _for_each_head(x: Matrix, grad: Matrix) -> Matrix:
    """Repeat grouped keys or values for each head of queries that shares them."""
    if x.ndim < 3 or x.shape[-3] in (1, grad.shape[-3]):
        return x
    return ops.repeat(x, grad.shape[-3] // x.shape[-3], axis=-3)


def _over_groups(gradient: Matrix, x: Matrix) -> Matrix:
    """Sum a gradient over the heads of queries that share each head of x."""
    if x.ndim < 3 or x.shape[-3] in (1, gradient.shape[-3]):
        return gradient
    *batch, heads, length, width = gradient.shape
    return gradient.reshape(*batch, x.shape[-3], heads // x.shape[-3], length, width).sum(-3)


def _summed(gradient: Matrix, x: Matrix) -> Matrix:
    """Sum a gradient over the axes along which x was broadcast, and give it x's type."""
    shape = (1,) * (gradient.ndim - x.ndim) + x.shape
    if axes := tuple(axis for axis, size in enumerate(shape) if size != gradient.shape[axis]):
        gradient = gradient.sum(axes)
    gradient = gradient.reshape(x.shape)
    return gradient if gradient.dtype == x.dtype else gradient.astype(x.dtype)

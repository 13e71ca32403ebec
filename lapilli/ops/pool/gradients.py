"""The gradient rules of pooling and of its backward ops."""

from functools import partial
from typing import Any

from lapilli import ops
from lapilli.engine.call import apply
from lapilli.engine.contract import Op
from lapilli.engine.layout import Shape
from lapilli.engine.matrix import Matrix
from lapilli.ops.differentiation import Backward, Gradients, gradient, widened
from lapilli.ops.pool.backward import avg_pool2d_backward, max_pool2d_backward, max_pool2d_indices
from lapilli.ops.pool.pooling import AVG_POOL, LONGEST_WINDOW, MAX_POOL, axes_of

_MANY_COVERS = 64  # windows over one element, beyond which a pass for each axis is quicker


@gradient(MAX_POOL)
def _max_pool(call: Backward, **geometry: Any) -> Gradients:
    (x,) = call.inputs
    if _goes_by_axis(x, geometry):
        return call.through(partial(_by_axis, MAX_POOL, geometry))
    indices = max_pool2d_indices(x, **geometry)
    return [max_pool2d_backward(call.grad, indices, size=x.shape[-2:], **geometry)]


@gradient(AVG_POOL)
def _avg_pool(call: Backward, **geometry: Any) -> Gradients:
    (x,) = call.inputs
    if _goes_by_axis(x, geometry):
        return call.through(partial(_by_axis, AVG_POOL, geometry))
    return [avg_pool2d_backward(call.grad, size=x.shape[-2:], **geometry)]


@gradient("max_pool2d_backward")
def _max_pool_backward(call: Backward, *, size: Shape, **geometry: Any) -> Gradients:
    """It takes the indices of `max_pool2d_indices`, which lie in their windows or are -1."""
    indices = call.inputs[1]
    chosen = ops.take_along_axis(ops.flatten(call.grad, -2), ops.flatten(indices, -2))
    return [ops.where(indices < 0, 0, chosen.reshape(indices.shape))]


@gradient("avg_pool2d_backward")
def _avg_pool_backward(call: Backward, *, size: Shape, **geometry: Any) -> Gradients:
    return apply(AVG_POOL, (call.grad,), geometry)


def _goes_by_axis(x: Matrix, geometry: dict[str, Any]) -> bool:
    down, across = axes_of(x.shape, **geometry)
    overlaps = down.covers(1) * across.covers(1) > _MANY_COVERS
    is_large = down.reads * across.reads > LONGEST_WINDOW
    return min(down.taps, across.taps) > 1 and (overlaps or is_large)


def _by_axis(op: Op, geometry: dict[str, Any], x: Matrix) -> Matrix:
    """Pool along the rows and then down the columns, in which order the first of equals wins."""
    y = widened(x)
    for axis in (1, 0):
        alone = {
            name: tuple(
                value if place % 2 == axis else neutral
                for place, value in enumerate(geometry[name])
            )
            for name, neutral in (
                ("kernel_size", 1),
                ("stride", 1),
                ("dilation", 1),
                ("padding", 0),
            )
        }
        (y,) = apply(op, (y,), geometry | alone)
    return y if y.dtype == x.dtype else y.astype(x.dtype)

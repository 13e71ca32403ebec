"""The gradient rules of convolution, of its transpose, and of its weight's gradient.

The three are the slopes of one sum of products, so each one's gradients are the other two.
"""

from functools import partial
from typing import Any

from lapilli import ops
from lapilli.engine.matrix import Matrix
from lapilli.ops.conv.backward import conv2d_weight_backward
from lapilli.ops.conv.lowering import Pair, Sides, window_reach
from lapilli.ops.differentiation import Backward, Gradients, gradient, widened
from lapilli.ops.linear.gradients import through_activation


@gradient("conv2d")
def _conv2d(
    call: Backward, *, activation: str | None, round_inputs: bool = False, **geometry: Any
) -> Gradients:
    x, weight, _ = call.inputs

    def backward(grad: Matrix) -> Gradients:
        return (
            _input_gradient(x, weight, grad, **geometry) if call.needs[0] else None,
            conv2d_weight_backward(x, grad, weight.shape[2:], **geometry)
            if call.needs[1]
            else None,
            _bias_gradient(grad) if call.needs[2] else None,
        )

    product = partial(ops.conv2d, round_inputs=round_inputs, **geometry)
    return through_activation(call, activation, product, backward)


@gradient("conv_transpose2d")
def _conv_transpose2d(call: Backward, *, padding: Sides, **geometry: Any) -> Gradients:
    x, weight, _ = call.inputs
    dx = dweight = None
    # A negative padding added outputs that only the bias reaches.
    grad, geometry["padding"] = _cropped(call.grad, padding)
    if grad.size and call.needs[0]:
        dx = ops.conv2d(grad, weight, **geometry)
    if grad.size and call.needs[1]:
        dweight = conv2d_weight_backward(grad, x, weight.shape[2:], **geometry)
    return dx, dweight, _bias_gradient(call.grad) if call.needs[2] else None


@gradient("conv2d_weight_backward")
def _weight_backward(call: Backward, *, window: Pair, **geometry: Any) -> Gradients:
    x, grad = call.inputs
    return (
        _input_gradient(x, call.grad, widened(grad), **geometry) if call.needs[0] else None,
        ops.conv2d(widened(x), call.grad, **geometry) if call.needs[1] else None,
    )


def _bias_gradient(grad: Matrix) -> Matrix:
    """The pixels are summed first, since they are neighbours in memory."""
    return widened(grad).sum((2, 3)).sum(0)


def _cropped(x: Matrix, padding: Sides) -> tuple[Matrix, Sides]:
    """Cut off what the negative sides of a padding say, and return the other sides."""
    top, left, bottom, right = (max(-side, 0) for side in padding)
    return x[:, :, top : -bottom or None, left : -right or None], tuple(max(s, 0) for s in padding)


def _input_gradient(
    x: Matrix,
    weight: Matrix,
    grad: Matrix,
    *,
    stride: Pair,
    padding: Sides,
    dilation: Pair,
    groups: int,
) -> Matrix:
    reach = window_reach(weight.shape, dilation)
    if stride == (1, 1):  # As a plain convolution it has the depthwise and Winograd's kernels.
        sides = tuple(size - 1 - side for size, side in zip(reach * 2, padding, strict=True))
        grad, sides = _cropped(grad, sides)
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        filters = by_group.reshape(x.shape[1], -1, *weight.shape[2:])[:, :, ::-1, ::-1]
        return ops.conv2d(grad, filters, padding=sides, dilation=dilation, groups=groups)
    bottom, right = (
        (grad.shape[2 + axis] - 1) * stride[axis] + reach[axis] - padding[axis] - x.shape[2 + axis]
        for axis in (0, 1)
    )
    sides = (*padding[:2], bottom, right)
    return ops.conv_transpose2d(
        grad, weight, stride=stride, padding=sides, dilation=dilation, groups=groups
    )

"""The gradients of reductions and running sums."""

import math
from collections.abc import Callable

from lapilli import ops
from lapilli.engine.matrix import Matrix
from lapilli.ops.differentiation import Backward, Gradients, gradient, widened
from lapilli.ops.reduce.reductions import Axes, reduced_axes, reduced_shape


def _axes(x: Matrix, axis: Axes) -> tuple[int, ...]:
    return reduced_axes("grad", x.shape, axis)


def _count(x: Matrix, axis: Axes) -> int:
    """The number of elements of `x` that go into each element of the result."""
    return math.prod(x.shape[item] for item in _axes(x, axis))


def _aligned(reduced: Matrix, x: Matrix, axis: Axes) -> Matrix:
    """View a reduction's result, or its gradient, so that it broadcasts against the input `x`."""
    return reduced.reshape(reduced_shape(x.shape, _axes(x, axis), keepdims=True))


def _along_rows(function: Callable[[Matrix], Matrix], x: Matrix, axis: Axes) -> Matrix:
    """Apply a function of the last axis to `x`, with all reduced axes merged into that one."""
    axes = _axes(x, axis)
    last = range(x.ndim - len(axes), x.ndim)
    moved = ops.moveaxis(widened(x), axes, last)
    rows = moved.reshape(*moved.shape[: last.start], _count(x, axis))
    return ops.moveaxis(function(rows).reshape(moved.shape), last, axes)


@gradient("sum")
def _sum(call: Backward, *, axis: Axes, keepdims: bool) -> Gradients:
    return (_aligned(call.grad, call.inputs[0], axis),)


@gradient("mean")
def _mean(call: Backward, *, axis: Axes, keepdims: bool) -> Gradients:
    x = call.inputs[0]
    return (_aligned(call.grad, x, axis) / float(_count(x, axis)),)


@gradient("max", "min")
def _extreme(call: Backward, *, axis: Axes, keepdims: bool) -> Gradients:
    """Elements that tie share the gradient evenly, as in PyTorch's `amax`."""
    x = call.inputs[0]
    chosen = x == _aligned(call.result, x, axis)
    ties = ops.sum(chosen, axis, keepdims=True)
    return (_aligned(widened(call.grad), x, axis) / ties * chosen,)


def _products_of_others(rows: Matrix) -> Matrix:
    """For each element, the product of the others in its row.

    It is its partner times the product of the other pairs. Nothing is divided, so zeros, and a
    whole product that underflows, need no special care.
    """
    *batch, length = rows.shape
    if length <= 1:
        return ops.ones_like(rows)
    if length % 2:
        rows = ops.pad(rows, [(0, 0)] * len(batch) + [(0, 1)], constant_values=1)
    pairs = rows.reshape(*batch, rows.shape[-1] // 2, 2)
    other_pairs = _products_of_others(pairs[..., 0] * pairs[..., 1])
    return (other_pairs[..., None] * pairs[..., ::-1]).reshape(rows.shape)[..., :length]


@gradient("prod")
def _prod(call: Backward, *, axis: Axes, keepdims: bool) -> Gradients:
    x = call.inputs[0]
    return (_aligned(call.grad, x, axis) * _along_rows(_products_of_others, x, axis),)


def _deviations(call: Backward, axis: Axes, ddof: float) -> Matrix:
    """Each element's distance from the mean, over the variance's divisor."""
    x = widened(call.inputs[0])
    for _ in range(2):  # far from zero, the second pass takes out the first mean's rounding
        x = x - ops.mean(x, axis, keepdims=True)
    return x / max(_count(x, axis) - ddof, 0.0)


@gradient("var")
def _var(call: Backward, *, axis: Axes, keepdims: bool, ddof: float) -> Gradients:
    scale = 2 * widened(call.grad)
    return (_aligned(scale, call.inputs[0], axis) * _deviations(call, axis, ddof),)


@gradient("std")
def _std(call: Backward, *, axis: Axes, keepdims: bool, ddof: float) -> Gradients:
    """Where all elements are equal the gradient is zero, as in PyTorch."""
    scale = ops.where(call.result == 0, 0, widened(call.grad) / call.result)
    return (_aligned(scale, call.inputs[0], axis) * _deviations(call, axis, ddof),)


@gradient("logsumexp")
def _logsumexp(call: Backward, *, axis: Axes, keepdims: bool) -> Gradients:
    """The gradient is a softmax. As exp(x - result), it would lose its digits for a large x."""
    x = call.inputs[0]
    if not x.size:
        return ()
    result, weights = _aligned(call.result, x, axis), _along_rows(ops.softmax, x, axis)
    # Beside an infinity a softmax is NaN throughout, but the finite elements have no weight.
    weights = ops.where(ops.isinf(result) & (x < result), 0, weights)
    return (_aligned(call.grad, x, axis) * weights,)


@gradient("cross_entropy")
def _class_losses(call: Backward, *, axis: int, ignore_index: int) -> Gradients:
    logits, target = call.inputs
    # Reading the losses hands their report of a bad class on to the gradient.
    scale = ops.where(ops.isnan(call.result), call.result, call.grad)
    target, scale = (_aligned(per_row, logits, (axis,)) for per_row in (target, scale))
    classes = ops.arange(logits.shape[axis], engine=logits.engine)
    classes = classes.reshape(-1, *[1] * (logits.ndim - 1 - axis % logits.ndim))
    # Logits may be huge, so each step lets go of the one before it.
    errors = -ops.softmax(widened(logits), axis)
    errors = errors + (classes == target)
    errors = errors * -scale
    return (ops.where(target == ignore_index, 0, errors),)


@gradient("cumsum")
def _cumsum(call: Backward, *, axis: int, exclusive: bool) -> Gradients:
    backwards = ops.cumsum(ops.flip(call.grad, axis), axis, exclusive=exclusive)
    return (ops.flip(backwards, axis),)

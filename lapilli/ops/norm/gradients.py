"""The gradient rules of softmax and the norms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from lapilli import ops
from lapilli.engine.call import apply
from lapilli.engine.matrix import Matrix
from lapilli.ops.differentiation import Backward, Gradients, gradient, widened
from lapilli.ops.norm.backward import BACKWARDS, with_mean
from lapilli.ops.norm.norms import NORMS
from lapilli.ops.norm.rows import Rows, rows_of


@gradient("softmax")
def _softmax(call: Backward, *, axis: int) -> Gradients:
    y, grad = widened(call.result), call.grad
    along = axis if y.ndim else None
    return [y * (grad - (grad * y).sum(along, keepdims=True))]


@gradient("log_softmax")
def _log_softmax(call: Backward, *, axis: int) -> Gradients:
    y, grad = widened(call.result), widened(call.grad)
    along = axis if y.ndim else None
    return [grad - ops.exp(y) * grad.sum(along, keepdims=True)]


@gradient("normalize")
def _normalize(call: Backward, *, p: int, axis: int, eps: float) -> Gradients:
    x, grad = widened(call.inputs[0]), call.grad
    total = (x * x if p == 2 else abs(x)).sum(axis, keepdims=True)
    # A row of zeros goes round the root, whose infinite slope would spoil a second derivative.
    length = (
        ops.where(total == 0, 0, ops.sqrt(ops.where(total == 0, 1, total))) if p == 2 else total
    )
    divisor = ops.maximum(length, eps)
    y = x / divisor
    along_y = ops.where(length >= eps, (grad * y).sum(axis, keepdims=True), 0)
    return [(grad - (y if p == 2 else ops.sign(x)) * along_y) / divisor]


@gradient("batch_norm")
def _batch_norm(call: Backward, *, eps: float) -> Gradients:
    """In training the statistics are functions of x, and their gradients go on to it."""
    (x, mean, variance, weight, _), needs = call.inputs, call.needs
    rstd = ops.rsqrt(widened(variance) + eps)
    scale = rstd if weight is None else rstd * weight
    dx = call.grad * scale.reshape(-1, *[1] * (x.ndim - 2))
    if not (x.size and any(needs[1:])):
        return [dx]
    # InstanceNorm's parameters have the same sums, which it finds in one pass. For those it reads
    # only its weight's type, so rstd stands in for one.
    shape = (*x.shape[:2], -1)
    _, dweight, dbias = ops.instance_norm_backward(
        x.reshape(shape),
        rstd,
        call.grad.reshape(shape),
        *(ops.broadcast_to(statistic, x.shape[:2]) for statistic in (widened(mean), rstd)),
        output_mask=(False, needs[2] or needs[3], needs[1] or needs[4]),
    )
    dmean = None if dbias is None else -scale * dbias
    dvariance = None if dweight is None else -0.5 * rstd * scale * dweight
    return dx, dmean, dvariance, dweight, dbias


def _row_norm(norm: str, call: Backward, *, eps: float, **axes: int) -> Gradients:
    """The rule of the norm of this name, with or without its statistics."""
    x, weight = call.inputs[:2]
    statistics = call.outputs[1:]
    if not statistics:
        statistics = apply(NORMS[f"{norm}_with_stats"], call.inputs, {"eps": eps, **axes})[1:]
    gradients: list[Matrix | None] = [None]
    if call.grads[0] is not None:
        inputs, attributes = (x, weight, call.grad, *statistics), {"output_mask": call.needs}
        gradients = list(apply(BACKWARDS[f"{norm}_backward"], inputs, {**axes, **attributes}))
    if call.needs[0] and any(grad is not None for grad in call.grads[1:]):
        dx = _through_statistics(rows_of(norm, x.shape, **axes), call)
        gradients[0] = dx if gradients[0] is None else dx + gradients[0]
    return gradients


def _through_statistics(rows: Rows, call: Backward) -> Matrix:
    """Return the part of x's gradient that comes from those of the mean and the rstd."""
    x, shape = call.inputs[0], (rows.samples, rows.groups, 1)
    mean, rstd, dmean, drstd = (
        0.0 if statistic is None else statistic.reshape(shape)
        for results in (call.outputs, call.grads)
        for statistic in (results[1] if rows.centred else None, results[-1])
    )
    centred = widened(x).reshape(rows.samples, rows.groups, rows.width) - mean
    return ((dmean - centred * rstd * (drstd * rstd * rstd)) / rows.width).reshape(x.shape)


def _row_norm_backward(
    op: str, call: Backward, *, output_mask: Sequence[bool], **axes: int
) -> Gradients:
    """The rule of a norm's backward op, which second derivatives need."""

    def composition(*inputs: Matrix | None) -> tuple[Matrix | None, ...]:
        x, weight, grad, mean, rstd = with_mean(op, inputs)
        rows = rows_of(op, x.shape, **axes)
        shape = (rows.samples, rows.groups, rows.channels, rows.inner)
        grad, rstd = widened(grad).reshape(shape), rstd.reshape(*shape[:2], 1, 1)
        normal = widened(x).reshape(shape)
        normal = (normal if mean is None else normal - mean.reshape(rstd.shape)) * rstd
        scaled = grad if weight is None else grad * weight.reshape(*shape[1:3], 1)
        dx = scaled - normal * (scaled * normal).mean((2, 3), keepdims=True)
        if rows.centred:
            dx = dx - scaled.mean((2, 3), keepdims=True)
        results: tuple[Any, ...] = (dx * rstd, (grad * normal).sum((0, 3)), grad.sum((0, 3)))
        return tuple(
            None if output is None else result.reshape(output.shape).astype(output.dtype)
            for result, output in zip(results, call.outputs, strict=False)
        )

    return call.through(composition)


for _name, _op in NORMS.items():
    gradient(_op)(partial(_row_norm, _name.removesuffix("_with_stats")))
for _name, _op in BACKWARDS.items():
    gradient(_op)(partial(_row_norm_backward, _name))

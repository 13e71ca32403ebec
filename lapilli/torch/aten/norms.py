"""Norms and softmax, with their gradients. Statistics are computed only where they are used."""

import math
from collections.abc import Sequence
from typing import Any

from lapilli import Matrix, ops
from lapilli.engine.dtypes import FLOAT32
from lapilli.frontend.graph import Call
from lapilli.frontend.values import cast
from lapilli.torch.aten.gradients import gradients_of
from lapilli.torch.aten.rules import Sizes, maps

Optional = Matrix | None
Results = Sequence[Matrix | None]


@maps("_softmax", along=True)
def softmax(x: Matrix, axis: int, widens: bool, *, call: Call) -> Matrix:
    return ops.softmax(cast(x, call.dtype), axis)


@maps("_log_softmax", along=True)
def log_softmax(x: Matrix, axis: int, widens: bool, *, call: Call) -> Matrix:
    return ops.log_softmax(cast(x, call.dtype), axis)


def _empty_rows(x: Matrix, shape: Sizes) -> Results:
    """Return what PyTorch gives for rows of no elements."""
    return x, x.engine.zeros(shape), x.engine.full(shape, math.nan)


@maps("native_layer_norm")
def layer_norm(
    x: Matrix, shape: Sizes, weight: Optional, bias: Optional, eps: float, *, call: Call
) -> Results:
    options: dict[str, Any] = {"eps": eps, "begin_axis": -len(shape)}
    stats_shape = x.shape[: -len(shape)] + (1,) * len(shape)
    if not x.size:
        return _empty_rows(x, stats_shape)
    if not call.uses(1, 2):
        return ops.layer_norm(x, weight, bias, **options), None, None
    y, mean, rstd = ops.layer_norm_with_stats(x, weight, bias, **options)
    return y, mean.reshape(stats_shape), rstd.reshape(stats_shape)


@maps("native_layer_norm_backward")
def layer_norm_backward(
    grad: Matrix, x: Matrix, shape: Sizes, mean: Matrix, rstd: Matrix, weight: Optional, *rest: Any
) -> Results:
    statistics = (cast(each, FLOAT32).reshape(x.shape[: -len(shape)]) for each in (mean, rstd))
    return ops.layer_norm_backward(
        x, weight, grad, *statistics, begin_axis=-len(shape), output_mask=rest[-1]
    )


@maps("lapilli::rms_norm")
def rms_norm(x: Matrix, weight: Optional, axes: int, eps: float, *, call: Call) -> Results:
    if not call.uses(1):
        return ops.rms_norm(x, weight, eps=eps, begin_axis=-axes), None
    return ops.rms_norm_with_stats(x, weight, eps=eps, begin_axis=-axes)


@maps("lapilli::rms_norm_backward")
def rms_norm_backward(
    x: Matrix, weight: Optional, grad: Matrix, rstd: Matrix, axes: int, wanted: Sequence[bool]
) -> Results:
    return ops.rms_norm_backward(x, weight, grad, rstd, begin_axis=-axes, output_mask=wanted)


@maps("native_group_norm")
def group_norm(x: Matrix, weight: Optional, bias: Optional, *sizes: Any, call: Call) -> Results:
    *_, groups, eps = sizes
    if not x.size:
        return _empty_rows(x, (len(x), groups))
    if not call.uses(1, 2):
        return ops.group_norm(x, groups, weight, bias, eps=eps), None, None
    return ops.group_norm_with_stats(x, groups, weight, bias, eps=eps)


@maps("native_group_norm_backward")
def group_norm_backward(
    grad: Matrix, x: Matrix, mean: Matrix, rstd: Matrix, weight: Optional, *sizes: Any
) -> Results:
    *_, groups, wanted = sizes
    statistics = (cast(each, FLOAT32) for each in (mean, rstd))
    return ops.group_norm_backward(x, groups, weight, grad, *statistics, output_mask=wanted)


def _by_channel(x: Matrix) -> Matrix:
    """View a batch as one sample, in which each channel has all of its values."""
    return x.swapaxes(0, 1).reshape(1, x.shape[1], x.size // x.shape[1])


def _by_sample(y: Matrix, like: Matrix) -> Matrix:
    return y.reshape(like.swapaxes(0, 1).shape).swapaxes(0, 1)


@maps("_native_batch_norm_legit_no_training", weights=[1, 2, 3, 4])
def batch_norm(
    x: Matrix, weight: Optional, bias: Optional, mean: Matrix, var: Matrix, _: float, eps: float
) -> Results:
    y = ops.batch_norm(x, mean, var, weight, bias, eps=eps) if x.size else x
    return y, x.engine.zeros(0), x.engine.zeros(0)


@maps("_native_batch_norm_legit.no_stats")
def batch_norm_training(x: Matrix, weight: Optional, bias: Optional, *rest: Any) -> Results:
    y, mean, rstd = ops.instance_norm_with_stats(_by_channel(x), weight, bias, eps=rest[-1])
    return _by_sample(y, x), mean[0], rstd[0]


@maps("_native_batch_norm_legit_functional")
def batch_norm_updating(
    x: Matrix,
    weight: Optional,
    bias: Optional,
    mean: Matrix,
    var: Matrix,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    if not training:
        return *batch_norm(x, weight, bias, mean, var, momentum, eps), mean, var
    y, batch_mean, rstd = batch_norm_training(x, weight, bias, eps)
    assert batch_mean is not None
    batch_var = ops.var(cast(x, FLOAT32), [0, *range(2, x.ndim)], ddof=1)
    pairs = (mean, batch_mean), (var, batch_var)
    return y, batch_mean, rstd, *(old * (1 - momentum) + new * momentum for old, new in pairs)


@maps("native_batch_norm_backward")
def batch_norm_backward(grad: Matrix, x: Matrix, weight: Optional, *rest: Any) -> Results:
    stored_mean, stored_var, mean, rstd, training, eps, wanted = rest
    if training:
        statistics = (cast(each, FLOAT32)[None] for each in (mean, rstd))
        dx, dweight, dbias = ops.instance_norm_backward(
            _by_channel(x), weight, _by_channel(grad), *statistics, output_mask=wanted
        )
        return None if dx is None else _by_sample(dx, x), dweight, dbias

    def forward(x: Matrix, weight: Matrix, bias: Matrix) -> Matrix:
        return ops.batch_norm(x, stored_mean, stored_var, weight, bias, eps=eps)

    ones = x.engine.ones(x.shape[1])
    inputs = (x, ones if weight is None else cast(weight, FLOAT32), ops.zeros_like(ones))
    return gradients_of(forward, grad, *inputs, wanted=wanted)


@maps("_weight_norm_interface_backward")
def weight_norm_backward(grad: Matrix, v: Matrix, g: Matrix, norms: Matrix, axis: int) -> Results:
    def forward(v: Matrix, g: Matrix) -> Matrix:
        rows = ops.moveaxis(v, axis, 0)
        directions = ops.normalize(rows.reshape(len(rows), -1), eps=0).reshape(rows.shape)
        return ops.moveaxis(directions, 0, axis) * g

    return gradients_of(forward, grad, cast(v, FLOAT32), cast(g, FLOAT32))

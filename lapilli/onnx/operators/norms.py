"""The norms. Statistics are float32, whatever `stash_type` asks for."""

import math
from collections.abc import Sequence

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import FLOAT32
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import Data, apply, cast
from lapilli.onnx.operators.registry import Signature, operator

_STASH = ("stash_type",)


def over_rows(parameter: Matrix | None, x: Matrix, axis: int) -> Matrix | None:
    """A weight or a bias in the shape of x's axes from `axis` on, if all rows share it."""
    if parameter is None or parameter.ndim > x.ndim:
        return None
    shape = (1,) * (x.ndim - parameter.ndim) + parameter.shape
    pairs = zip(shape[axis:], x.shape[axis:], strict=True)
    if math.prod(shape[:axis]) != 1 or any(size not in (1, wanted) for size, wanted in pairs):
        return None
    return values.broadcast(parameter.reshape(shape[axis:]), x.shape[axis:])


def normalize(
    x: Matrix, weight: Matrix | None, bias: Matrix | None, axis: int, eps: float, *, centred: bool
) -> Matrix:
    """LayerNorm or RMSNorm. A weight or a bias that differs between rows is applied afterwards."""
    axis = values.axis_of(axis, x.ndim)
    row_weight = over_rows(weight, x, axis)
    weighted = weight is None or row_weight is not None
    row_bias = over_rows(bias, x, axis) if weighted and centred else None
    if centred:
        y = ops.layer_norm(x, row_weight, row_bias, eps=eps, begin_axis=axis)
    else:
        y = ops.rms_norm(x, row_weight, eps=eps, begin_axis=axis)
    if weight is not None and not weighted:
        y = y * weight
    return y if bias is None or row_bias is not None else y + bias


def _statistics_type(node: Signature) -> int:
    return int(node.attributes["stash_type"])


@operator("LayerNormalization", ignores=_STASH, result_type=_statistics_type)
def layer_norm(
    x: Matrix,
    weight: Matrix,
    bias: Matrix | None = None,
    *,
    axis: int,
    epsilon: float,
    outputs: Sequence[bool],
) -> Matrix | tuple[Matrix, ...]:
    y = normalize(x, weight, bias, axis, epsilon, centred=True)
    _check_shape_kept(x, y)
    if not any(outputs[1:]):
        return y
    _, mean, rstd = ops.layer_norm_with_stats(x, eps=epsilon, begin_axis=axis)
    shape = mean.shape + (1,) * (x.ndim - mean.ndim)
    return y, mean.reshape(shape), rstd.reshape(shape)


@operator("RMSNormalization", ignores=_STASH)
def rms_norm(x: Matrix, weight: Matrix, *, axis: int, epsilon: float) -> Matrix:
    y = normalize(x, weight, None, axis, epsilon, centred=False)
    _check_shape_kept(x, y)
    return y


def _check_shape_kept(x: Matrix, y: Matrix) -> None:
    if y.shape != x.shape:
        raise ShapeError(f"its scale and bias must broadcast to its input {list(x.shape)}")


@operator("GroupNormalization", ignores=_STASH)
def group_norm(
    x: Matrix, weight: Matrix, bias: Matrix, *, num_groups: int, epsilon: float, version: int
) -> Matrix:
    if version < 21:  # which had one scale and bias for each group, and not for each channel
        shape = (num_groups, x.shape[1] // num_groups)
        weight, bias = (
            values.broadcast(values.reshape(each, (num_groups, 1)), shape).reshape(-1)
            for each in (weight, bias)
        )
    return ops.group_norm(x, num_groups, weight, bias, eps=epsilon)


@operator("InstanceNormalization")
def instance_norm(x: Matrix, weight: Matrix, bias: Matrix, *, epsilon: float) -> Matrix:
    return ops.instance_norm(x, weight, bias, eps=epsilon)


def _check_batch_norm(node: Signature) -> str | None:
    if any(node.attributes["outputs"][1:]) and not node.attributes.get("training_mode"):
        return "with its statistics as outputs but no training_mode"
    return None


@operator("BatchNormalization", check=_check_batch_norm, choices={"spatial": (1,)})
def batch_norm(
    x: Matrix,
    weight: Matrix,
    bias: Matrix,
    mean: Matrix,
    variance: Matrix,
    *,
    epsilon: float,
    momentum: float,
    outputs: Sequence[bool],
    training_mode: int = 0,
    spatial: int = 1,
) -> Matrix | tuple[Matrix, ...]:
    if not training_mode:
        return ops.batch_norm(x, mean, variance, weight, bias, eps=epsilon)
    axes, wide = (0, *range(2, x.ndim)), cast(x, FLOAT32)
    centre = ops.mean(wide, axes, keepdims=True)
    spread, centre = ops.mean((wide - centre) ** 2, axes), centre.reshape(-1)
    return (
        ops.batch_norm(x, centre, spread, weight, bias, eps=epsilon),
        mean * momentum + centre * (1 - momentum),
        variance * momentum + spread * (1 - momentum),
    )


@operator("LpNormalization", choices={"p": (1, 2)})
def unit_norm(x: Matrix, *, axis: int, p: int) -> Data:
    x = cast(x, FLOAT32)
    total = ops.sum(x * x if p == 2 else apply("absolute", x), axis, keepdims=True)
    return ops.where(total == 0, 0, x / (ops.sqrt(total) if p == 2 else total))

"""The norms. Statistics are float32, whatever `stash_type` asks for."""

import math
from collections.abc import Sequence
from typing import Any

from onnx import TensorProto

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import FLOAT32, INT32
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import Data, apply, cast
from lapilli.onnx.operators.registry import Signature, contributed, operator, type_of_input

_STASH = ("stash_type",)


def over_rows(parameter: Matrix | None, x: Matrix, axis: int) -> Matrix | None:
    """Broadcast a weight or a bias to x's axes from `axis` on, or return None if rows differ."""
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
    """Apply LayerNorm or RMSNorm. A weight or a bias that differs by row is applied afterwards."""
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


@operator("SimplifiedLayerNormalization", result_type=type_of_input(0), ignores=("stash_type",))
def simplified_norm(
    x: Matrix, weight: Matrix, *, outputs: Sequence[bool], axis: int = -1, epsilon: float = 1e-5
) -> tuple[Matrix, Matrix | None]:
    rstd = None
    if any(outputs[1:]):
        rstd = ops.rms_norm_with_stats(x, eps=epsilon, begin_axis=axis)[1]
        rstd = rstd.reshape(rstd.shape + (1,) * (x.ndim - rstd.ndim))
    return rms_norm(x, weight, axis=axis, epsilon=epsilon), rstd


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
    batch_mean, batch_variance = ops.mean(wide, axes), ops.var(wide, axes)
    return (
        ops.batch_norm(x, batch_mean, batch_variance, weight, bias, eps=epsilon),
        mean * momentum + batch_mean * (1 - momentum),
        variance * momentum + batch_variance * (1 - momentum),
    )


@operator("LpNormalization", choices={"p": (1, 2)})
def unit_norm(x: Matrix, *, axis: int, p: int) -> Data:
    x = cast(x, FLOAT32)
    total = ops.sum(x * x if p == 2 else apply("absolute", x), axis, keepdims=True)
    return ops.where(total == 0, 0, x / (ops.sqrt(total) if p == 2 else total))


def _skip_types(node: Signature) -> tuple[int, ...]:
    return node.types[0], TensorProto.FLOAT, TensorProto.FLOAT, node.types[0]


def _no_statistics(node: Signature) -> str | None:
    return "with its statistics as outputs" if any(node.attributes["outputs"][1:3]) else None


_SKIP: dict[str, Any] = {"result_type": _skip_types, "check": _no_statistics}


@contributed("SkipLayerNormalization", **_SKIP)
def skip_layer_norm(
    x: Matrix,
    skip: Matrix,
    weight: Matrix,
    shift: Matrix | None = None,
    bias: Matrix | None = None,
    *,
    outputs: Sequence[bool],
    epsilon: float = 1e-12,
) -> tuple[Matrix | None, ...]:
    total = (x if bias is None else x + bias) + skip
    return ops.layer_norm(total, weight, shift, eps=epsilon), None, None, total


@contributed("SkipSimplifiedLayerNormalization", **_SKIP)
def skip_rms_norm(
    x: Matrix,
    skip: Matrix,
    weight: Matrix,
    bias: Matrix | None = None,
    *,
    outputs: Sequence[bool],
    epsilon: float = 1e-12,
) -> tuple[Matrix | None, ...]:
    total = (x if bias is None else x + bias) + skip
    return ops.rms_norm(total, weight, eps=epsilon), None, None, total


def _embedding_types(node: Signature) -> tuple[int, ...]:
    return node.types[2], TensorProto.INT32, node.types[2]


@contributed("EmbedLayerNormalization", result_type=_embedding_types, ignores=("mask_index_type",))
def embed(
    ids: Matrix,
    segments: Matrix | None = None,
    words: Any = None,
    position_table: Any = None,
    token_types: Matrix | None = None,
    weight: Matrix | None = None,
    shift: Matrix | None = None,
    mask: Matrix | None = None,
    positions: Matrix | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Matrix, Matrix, Matrix]:
    if positions is None:
        placed = position_table[: ids.shape[1]]
    else:
        placed = ops.embedding(positions, position_table)
    total = cast(ops.embedding(ids, words), FLOAT32) + placed
    if segments is not None and token_types is not None:
        total = total + ops.embedding(segments, token_types)
    return ops.layer_norm(total, weight, shift, eps=epsilon), mask_lengths(ids, mask), total


def mask_lengths(ids: Matrix, mask: Matrix | None) -> Matrix:
    lengths: Matrix = ids.engine.zeros(len(ids), INT32) if mask is None else ops.sum(mask == 1, 1)
    return lengths

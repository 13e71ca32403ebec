"""The operators that `patterns` puts in the place of what an exporter spelled out.

Shapes are not known when a pattern is matched, so each of these means what its parts meant for any
shapes, and takes the fused kernel where the shapes allow.
"""

import math
from collections.abc import Sequence

import numpy as np

from lapilli import ops
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.layout import broadcast_shapes
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import Data, apply
from lapilli.onnx.narrow import ROWS, Narrow, take
from lapilli.onnx.operators.activations import log_softmax, softmax
from lapilli.onnx.operators.block_quantized import BlockWeight, block_product
from lapilli.onnx.operators.norms import normalize
from lapilli.onnx.operators.products import gemm
from lapilli.onnx.operators.quantization import dequantize
from lapilli.onnx.operators.registry import Operator


def _norm(
    x: Matrix,
    weight: Matrix | None,
    bias: Matrix | None,
    *,
    axes: Sequence[int],
    eps: float,
    rank: int,
    centred: bool,
) -> Matrix:
    chosen = sorted(values.axes_of(axes, x.ndim))
    first = x.ndim - len(chosen)
    if chosen[0] == first and rank <= x.ndim:
        return normalize(x, weight, bias, first, eps, centred=centred)
    order = [axis for axis in range(x.ndim) if axis not in chosen] + chosen
    y = normalize(x.transpose(order), None, None, first, eps, centred=centred)
    y = _at_least(y.transpose(np.argsort(order).tolist()), rank)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _activation(x: Matrix, *, function: str, rank: int) -> Matrix:
    return _at_least(ops.gelu(x, "tanh") if function == "gelu_tanh" else apply(function, x), rank)


def _at_least(x: Matrix, rank: int) -> Matrix:
    """A constant of one element, such as [[[0.5]]], still broadcasts its rank."""
    return x.reshape((1,) * (rank - x.ndim) + x.shape)


def _attention(
    q: Matrix,
    k_transposed: Matrix,
    v: Matrix,
    added: Matrix | None,
    condition: Matrix | None,
    *factors: Array,
    powers: Sequence[int],
    fills_where: bool,
    fill: float,
    clears_nan: bool,
    axis: int,
    version: int,
) -> Matrix:
    """`softmax(where(condition, q @ kT * factors, fill) + added) @ v`."""
    if condition is not None:
        pair = (fill, 0.0) if fills_where else (0.0, fill)
        # The fill absorbs any score, so adding it is the same as putting it in the score's place.
        dropped = ops.where(condition, *pair)
        added = dropped if added is None else dropped + added
    scale = math.prod(f.astype(float) ** power for f, power in zip(factors, powers, strict=True))
    if _fits_kernel(q, k_transposed, v, added, np.asarray(scale), axis):
        k = values.move_axis(k_transposed, -1, -2)
        return ops.attention(q, k, v, added, scale=np.asarray(scale).item())
    scores = apply("multiply", q @ k_transposed, np.asarray(scale, FLOAT32))
    weights = softmax(scores if added is None else scores + added, axis=axis, version=version)
    return (ops.where(weights != weights, 0, weights) if clears_nan else weights) @ v


def _fits_kernel(
    q: Matrix, k_transposed: Matrix, v: Matrix, mask: Data | None, scale: Array, axis: int
) -> bool:
    operands = (q, k_transposed, v)
    if any(x.ndim != q.ndim or x.ndim < 2 or not x.size for x in operands):
        return False
    planes = broadcast_shapes([x.shape[:-2] for x in operands], "matmul")
    scores = (*planes, q.shape[-2], k_transposed.shape[-1])
    masked = scores if mask is None else broadcast_shapes([scores, mask.shape], "add")
    one_scale = scale.size == 1 and scale.ndim <= q.ndim and abs(scale.item()) < 1e38
    return one_scale and masked == scores and axis in (-1, q.ndim - 1)


def _log_softmax(x: Matrix, *, axis: int) -> Matrix:
    return log_softmax(x, axis=axis, version=13)


def _quantized_linear(
    a: Matrix,
    c: Matrix | None = None,
    *,
    packed: BlockWeight,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
) -> Matrix:
    y = block_product(a.T if trans_a else a, packed=packed)
    y = y if alpha == 1 else y * alpha
    if c is None or not beta:
        return y
    return y + values.broadcast(c if beta == 1 else values.cast(c, FLOAT32) * beta, y.shape)


def _quantized_lookup(
    table: Matrix | Narrow, indices: Matrix, scale: Matrix, zero: Matrix | None = None
) -> Matrix:
    return dequantize(take(table, indices), scale, zero)


NORM = Operator("a spelled-out norm", _norm)
ACTIVATION = Operator("a spelled-out activation", _activation)
ATTENTION = Operator("spelled-out attention", _attention, host=("factors",))
LOG_SOFTMAX = Operator("a spelled-out LogSoftmax", _log_softmax)
LINEAR = Operator("a product with a constant", gemm)
QUANTIZED_LINEAR = Operator("a product with a quantised constant", _quantized_linear)
QUANTIZED_LOOKUP = Operator(
    "a lookup in a quantised table", _quantized_lookup, narrow=lambda attributes: {0: ROWS}
)

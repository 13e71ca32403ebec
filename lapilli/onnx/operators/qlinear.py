"""The operators of ONNX Runtime's QOperator format, which take and give quantised activations.

Each operand comes with its scale and its zero point, and the last such pair is the result's.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import FLOAT32
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import cast
from lapilli.frontend.windows import fully_padded, pool
from lapilli.onnx.narrow import COLUMNS, ROWS, TRANSPOSED, Narrow, take
from lapilli.onnx.operators import activations, norms, registry
from lapilli.onnx.operators.convolution import AUTO_PADS, windows_over
from lapilli.onnx.operators.quantization import (
    dequantize,
    integer_product,
    less_zero,
    quantize,
    saturated,
)
from lapilli.onnx.operators.registry import Signature, type_of_input


def _check_bytes(node: Signature) -> str | None:
    is_byte = node.attributes["element"] in (TensorProto.INT8, TensorProto.UINT8)
    return None if is_byte else "of a type that is not int8 or uint8"


def _qlinear(name: str, **traits: Any) -> Callable[[registry.Definition], registry.Definition]:
    return registry.contributed(f"QLinear{name}", check=_check_bytes, **traits)


def _rounded_after_shift(steps: Matrix, zero: Matrix | None, element: int) -> Matrix:
    """These kernels add the zero point before they round, which decides where a tie goes."""
    return saturated(steps if zero is None else steps + zero, None, element)


def _add_or_multiply(
    adds: bool,
    a: Matrix,
    a_scale: Matrix,
    a_zero: Matrix | None = None,
    b: Any = None,
    b_scale: Any = None,
    b_zero: Matrix | None = None,
    scale: Any = None,
    zero: Matrix | None = None,
    *,
    element: int,
) -> Matrix:
    a, b = less_zero(a, a_zero), less_zero(b, b_zero)
    if adds:
        return _rounded_after_shift(a * (a_scale / scale) + b * (b_scale / scale), zero, element)
    return _rounded_after_shift(a * b * (a_scale * b_scale / scale), zero, element)


def _activation(
    function: Callable[[Matrix, float], Matrix],
    x: Matrix,
    x_scale: Matrix,
    x_zero: Matrix | None = None,
    scale: Any = None,
    zero: Matrix | None = None,
    *,
    element: int,
    alpha: float = 0.01,
) -> Matrix:
    return quantize(function(dequantize(x, x_scale, x_zero), alpha), scale, zero, element=element)


_qlinear("Add")(functools.partial(_add_or_multiply, True))
_qlinear("Mul")(functools.partial(_add_or_multiply, False))
_qlinear("Sigmoid")(functools.partial(_activation, lambda x, alpha: ops.sigmoid(x)))
_qlinear("LeakyRelu")(functools.partial(_activation, ops.leaky_relu))


@_qlinear("Softmax")
def softmax(
    x: Matrix,
    x_scale: Matrix,
    x_zero: Matrix | None = None,
    scale: Any = None,
    zero: Matrix | None = None,
    *,
    element: int,
    opset: int,
    axis: int = -1,
) -> Matrix:
    """ONNX Runtime multiplies by the whole part of 1 / scale, and does not divide by the scale."""
    y = activations.softmax(dequantize(x, x_scale, x_zero), axis=axis, version=opset)
    return saturated(y * ops.floor(1 / scale), zero, element)


@_qlinear("GlobalAveragePool")
def global_average_pool(
    x: Matrix,
    x_scale: Matrix,
    x_zero: Matrix,
    scale: Matrix,
    zero: Matrix,
    *,
    element: int,
    channels_last: int = 0,
) -> Matrix:
    axes = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    sums = values.reduce("sum", x - x_zero, axes, keepdims=True)
    count = float(math.prod(x.shape[axis] for axis in axes))
    return saturated(cast(sums, FLOAT32) * (x_scale / (scale * count)), zero, element)


@_qlinear("AveragePool", choices=AUTO_PADS)
def average_pool(
    x: Matrix,
    x_scale: Matrix,
    x_zero: Matrix | None = None,
    scale: Any = None,
    zero: Matrix | None = None,
    *,
    element: int,
    channels_last: int = 0,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    count_include_pad: int = 0,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    ceil_mode: int = 0,
) -> Matrix:
    """Unlike AveragePool, this counts what `ceil_mode` adds as padding."""
    image = dequantize(values.move_axis(x, -1, 1) if channels_last else x, x_scale, x_zero)
    windows = windows_over(image, kernel_shape, auto_pad, strides, None, pads)
    windows = fully_padded(windows, image, ceil_mode)
    means = pool("avg", image, windows, count_include_pad=bool(count_include_pad))
    y = _rounded_after_shift(means / scale, zero, element)
    return values.move_axis(y, 1, -1) if channels_last else y


@_qlinear("Concat", result_type=type_of_input(1))
def concat(scale: Matrix, zero: Matrix, *operands: Matrix, element: int, axis: int) -> Matrix:
    triples = zip(operands[::3], operands[1::3], operands[2::3], strict=True)
    y = ops.concat([dequantize(*triple) for triple in triples], axis)
    return quantize(y, scale, zero, element=element)


@_qlinear("Where", result_type=type_of_input(1))
def where(
    condition: Matrix,
    a: Matrix,
    a_scale: Matrix,
    a_zero: Matrix,
    b: Matrix,
    b_scale: Matrix,
    b_zero: Matrix,
    scale: Matrix,
    zero: Matrix,
    *,
    element: int,
) -> Matrix:
    y = ops.where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return quantize(y, scale, zero, element=element)


@registry.contributed(
    "QGemm",
    narrow=lambda attributes: {3: TRANSPOSED if attributes.get("trans_b") else COLUMNS},
    result_type=lambda node: node.types[8] if len(node.types) > 8 else TensorProto.FLOAT,
)
def gemm(
    a: Matrix,
    a_scale: Matrix,
    a_zero: Matrix,
    b: Matrix | Narrow,
    b_scale: Matrix,
    b_zero: Matrix,
    c: Matrix | None = None,
    scale: Matrix | None = None,
    zero: Matrix | None = None,
    *,
    element: int,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Matrix:
    """Without a scale and a zero point of its own, the result is float."""
    if a.ndim != 2 or len(b.shape) != 2 or (scale is None) != (zero is None):
        raise ShapeError("A and B must have rank 2, and y_scale and y_zero_point go together")
    right = b.T if trans_b and isinstance(b, Matrix) else b
    sums = integer_product(a.T if trans_a else a, right, a_zero, b_zero)
    sums = sums if c is None else sums + values.broadcast(c, sums.shape)
    factor = alpha * a_scale * b_scale
    return sums * factor if scale is None else saturated(sums * (factor / scale), zero, element)


@registry.contributed(
    "QEmbedLayerNormalization",
    narrow=lambda attributes: dict.fromkeys((2, 3, 4), ROWS),
    result_type=lambda node: (TensorProto.FLOAT, TensorProto.INT32),
    ignores=("mask_index_type",),
)
def embed(
    ids: Matrix,
    segments: Matrix | None = None,
    words: Any = None,
    position_table: Any = None,
    token_types: Any = None,
    weight: Any = None,
    shift: Any = None,
    mask: Matrix | None = None,
    *parameters: Any,
    epsilon: float = 1e-12,
) -> tuple[Matrix, Matrix]:
    """`parameters` has the scales of the five weights, and then their zero points."""
    for_words, for_positions, for_types, for_weight, for_shift = zip(
        parameters[:5], parameters[5:], strict=True
    )

    total = dequantize(take(words, ids), *for_words)
    total = total + dequantize(
        take(position_table, ids.engine.arange(ids.shape[1])), *for_positions
    )
    if segments is not None:
        total = total + dequantize(take(token_types, segments), *for_types)
    weight, shift = dequantize(weight, *for_weight), dequantize(shift, *for_shift)
    return ops.layer_norm(total, weight, shift, eps=epsilon), norms.mask_lengths(ids, mask)

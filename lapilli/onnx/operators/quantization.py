"""Quantised operators. Activations are int32 on the device, and weights stay in bytes or less."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import FLOAT32, INT32
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import Data, SameKind, apply, cast
from lapilli.onnx.elements import integer_range
from lapilli.onnx.narrow import COLUMNS, EXACT_TERMS, GROUP, Narrow
from lapilli.onnx.operators.convolution import AUTO_PADS, conv
from lapilli.onnx.operators.registry import Attributes, Signature, contributed, operator

_FLOAT8_MAX = 448.0
_FLOAT8_SPACINGS = np.ldexp(np.float32(1), np.arange(-9, 6))  # for exponents from -6 to 8


def _quantized_type(node: Signature) -> int:
    return int(node.attributes.get("output_dtype") or (*node.types, 0)[2] or TensorProto.UINT8)


def _real_type(node: Signature) -> int:
    return int(node.attributes.get("output_dtype") or node.types[1])


def _float(node: Signature) -> int:
    return int(TensorProto.FLOAT)


def columns_at(slot: int) -> Callable[[Attributes], dict[int, str]]:
    """Declare that an input is the right side of an integer product."""
    return lambda attributes: {slot: COLUMNS}


def _along(numbers: Any, x: Data, axis: int, block_size: int = 0) -> Any:
    """Broadcast scales or zero points: one for all, or one for each place or block on an axis."""
    if numbers.size == 1:
        return numbers.reshape(())
    axis = values.axis_of(axis, x.ndim)
    if not block_size:
        return numbers.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis))
    if numbers.shape != values.resized(x.shape, axis, ceil_div(x.shape[axis], block_size)):
        raise ShapeError(
            f"the scales or zero points {list(numbers.shape)} do not fit {list(x.shape)} in blocks "
            f"of {block_size} along axis {axis}"
        )
    return values.gather(numbers, values.arange(x.shape[axis]) // block_size, axis)


def _clamped(x: Data, low: float, high: float) -> Any:
    return apply("minimum", apply("maximum", x, low), high)


def saturated(x: SameKind, zero: Data | None, element: int) -> SameKind:
    """Round to the nearest integer, add the zero point, and clamp to the range of a type."""
    steps = apply("round", x)
    steps = steps if zero is None else apply("add", steps, cast(zero, FLOAT32))
    result: SameKind = cast(_clamped(steps, *map(float, integer_range(element))), INT32)
    return result


def _to_float8(x: Data, saturate: int) -> Any:
    """Round to the nearest float8e4m3fn, which has three bits after the leading one."""
    clamped = _clamped(x, -_FLOAT8_MAX, _FLOAT8_MAX)
    # Next to a power of two the logarithm may be one off, but both spacings round to that power.
    exponent = apply("floor", apply("log2", apply("maximum", apply("absolute", clamped), 2.0**-6)))
    row = _clamped(cast(apply("add", exponent, 6.0), INT32), 0, len(_FLOAT8_SPACINGS) - 1)
    spacing = values.gather(_FLOAT8_SPACINGS, row, 0)
    rounded = apply("multiply", apply("round", apply("divide", clamped, spacing)), spacing)
    if saturate:
        return rounded
    return apply("where", apply("greater", apply("absolute", x), _FLOAT8_MAX + 16), np.nan, rounded)


def _divided(x: Data, scale: Data) -> Any:
    return apply("divide", cast(x, FLOAT32), cast(scale, FLOAT32))


_TO_STEPS: dict[str, Any] = {
    "result_type": _quantized_type,
    "ignores": ("output_dtype", "precision"),
    "folds": True,
}


@contributed("QuantizeLinear", **_TO_STEPS)
@operator("QuantizeLinear", **_TO_STEPS)
def quantize(
    x: SameKind,
    scale: Data,
    zero: Data | None = None,
    *,
    element: int,
    axis: int = 1,
    block_size: int = 0,
    saturate: int = 1,
) -> SameKind:
    steps: SameKind = _divided(x, _along(scale, x, axis, block_size))
    zero = None if zero is None else _along(zero, x, axis, block_size)
    if element != TensorProto.FLOAT8E4M3FN:
        return saturated(steps, zero, element)
    rounded: SameKind = _to_float8(steps if zero is None else apply("add", steps, zero), saturate)
    return rounded


@contributed("DequantizeLinear", result_type=_real_type)
@operator("DequantizeLinear", result_type=_real_type, ignores=("output_dtype",))
def dequantize(
    x: Matrix, scale: Matrix, zero: Matrix | None = None, *, axis: int = 1, block_size: int = 0
) -> Matrix:
    steps = less_zero(x, None if zero is None else _along(zero, x, axis, block_size))
    y: Matrix = steps * _along(scale, x, axis, block_size)
    return y


@operator("DynamicQuantizeLinear")
def quantize_to_range(x: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    low, high = (ops.minimum(x.min(), 0), ops.maximum(x.max(), 0)) if x.size else [x.sum()] * 2
    scale = ops.where(high == low, 1, (high - low) / 255)
    zero = saturated(-low / scale, None, TensorProto.UINT8)
    return saturated(x / scale, zero, TensorProto.UINT8), scale, zero


def less_zero(x: Matrix, zero: Matrix | None) -> Matrix:
    return cast(x if zero is None else x - zero, FLOAT32)


def _for_rows(numbers: Matrix) -> Matrix:
    return numbers[:, None] if numbers.ndim == 1 and numbers.size > 1 else numbers


@operator("MatMulInteger", narrow=columns_at(1))
def integer_product(
    a: Matrix, b: Matrix | Narrow, a_zero: Matrix | None = None, b_zero: Matrix | None = None
) -> Matrix:
    """In float32, over so few terms at a time that no sum is rounded."""
    depth = b.shape[-2:][0]
    if not a.ndim or a.shape[-1] != depth:
        raise ShapeError(f"the shapes {list(a.shape)} and {list(b.shape)} do not multiply")
    x = less_zero(a, None if a_zero is None else _for_rows(a_zero))
    if isinstance(b, Matrix):
        return exact_product(x, less_zero(b, b_zero))
    rows = padded_rows(x.reshape(-1, depth), GROUP)
    parts = [
        ops.linear(rows[:, n * EXACT_TERMS :][:, :EXACT_TERMS], w) for n, w in enumerate(b.pieces)
    ]
    sums, shift = _total(parts), b.shift if b_zero is None else b.shift - b_zero.reshape(-1)
    if isinstance(shift, Matrix) or shift:
        sums = sums + rows.sum(1, keepdims=True).astype(INT32) * shift
    return sums.reshape(*a.shape[:-1], b.shape[1])


def exact_product(x: Matrix, y: Matrix) -> Matrix:
    """Multiply floats that hold differences of two bytes, and return the sums as int32."""
    step = EXACT_TERMS // 2
    runs = [slice(start, start + step) for start in range(0, x.shape[-1] or 1, step)]
    return _total([x[..., run] @ values.along(y, max(y.ndim - 2, 0), run) for run in runs])


def padded_rows(x: Matrix, multiple: int) -> Matrix:
    missing = -x.shape[-1] % multiple
    return ops.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x


def _total(parts: Sequence[Matrix]) -> Matrix:
    first, *others = (part.astype(INT32) for part in parts)
    return sum(others, first)


@operator("ConvInteger", choices=AUTO_PADS)
def integer_conv(
    x: Matrix,
    weight: Matrix,
    x_zero: Matrix | None = None,
    weight_zero: Matrix | None = None,
    **geometry: Any,
) -> Matrix:
    zero = None if weight_zero is None else _along(weight_zero, weight, 0)
    image, filters = less_zero(x, x_zero), less_zero(weight, zero)
    # Float16 holds these weights exactly, and keeps Winograd's algorithm away, which would round.
    filters, groups = filters.astype("float16"), geometry["group"]
    image = image.reshape(len(x), groups, -1, *x.shape[2:])
    step = max(EXACT_TERMS // 2 // max(int(np.prod(weight.shape[2:])), 1), 1)
    runs = [slice(start, start + step) for start in range(0, weight.shape[1], step)]
    parts = ((image[:, :, run].reshape(len(x), -1, *x.shape[2:]), filters[:, run]) for run in runs)
    return _total([conv(*part, **geometry) for part in parts])


@operator("QLinearConv", choices=AUTO_PADS)
def quantized_conv(
    x: Matrix,
    x_scale: Matrix,
    x_zero: Matrix,
    weight: Matrix,
    weight_scale: Matrix,
    weight_zero: Matrix,
    scale: Matrix,
    zero: Matrix,
    bias: Matrix | None = None,
    *,
    element: int,
    **geometry: Any,
) -> Matrix:
    sums = integer_conv(x, weight, x_zero, weight_zero, **geometry)
    sums = sums if bias is None else sums + _along(bias, sums, 1)
    steps: Matrix = sums * _along(x_scale * weight_scale / scale, sums, 1)
    return saturated(steps, zero, element)


@operator("QLinearMatMul", narrow=columns_at(3))
def quantized_product(
    a: Matrix,
    a_scale: Matrix,
    a_zero: Matrix,
    b: Matrix | Narrow,
    b_scale: Matrix,
    b_zero: Matrix,
    scale: Matrix,
    zero: Matrix,
    *,
    element: int,
) -> Matrix:
    factor = _divided(cast(_for_rows(a_scale), FLOAT32) * b_scale, _for_rows(scale))
    steps: Matrix = integer_product(a, b, a_zero, b_zero) * factor
    return saturated(steps, _for_rows(zero), element)


@contributed("MatMulIntegerToFloat", narrow=columns_at(1), result_type=_float)
def product_to_float(
    a: Matrix,
    b: Matrix | Narrow,
    a_scale: Matrix,
    b_scale: Matrix,
    a_zero: Matrix | None = None,
    b_zero: Matrix | None = None,
    bias: Matrix | None = None,
) -> Matrix:
    y = integer_product(a, b, a_zero, b_zero) * (_for_rows(a_scale) * b_scale)
    return y if bias is None else y + bias


@contributed("DynamicQuantizeMatMul", narrow=columns_at(1))
def dynamic_product(
    x: Matrix,
    b: Matrix | Narrow,
    b_scale: Matrix,
    b_zero: Matrix | None = None,
    bias: Matrix | None = None,
) -> Matrix:
    a, a_scale, a_zero = quantize_to_range(x)
    return product_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)

"""Quantised operators. Activations are int32 on the device, and weights stay in bytes or less."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import FLOAT32, INT32, Array
from lapilli.engine.engine import Engine
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.frontend import values
from lapilli.frontend.values import cast
from lapilli.onnx.elements import NUMPY_TYPES
from lapilli.onnx.narrow import COLUMNS, EXACT_TERMS, GROUP, Narrow, in_blocks, padded
from lapilli.onnx.operators.convolution import conv
from lapilli.onnx.operators.registry import Attributes, contributed, operator
from lapilli.onnx.operators.windows import AUTO_PADS


def _quantized_type(attributes: Attributes, types: Sequence[int]) -> int:
    return int(attributes.get("output_dtype") or (*types, 0)[2] or TensorProto.UINT8)


def _real_type(attributes: Attributes, types: Sequence[int]) -> int:
    return int(attributes.get("output_dtype") or types[1])


def _float(attributes: Attributes, types: Sequence[int]) -> int:
    return int(TensorProto.FLOAT)


def _along(numbers: Matrix, x: Matrix, axis: int, block_size: int = 0) -> Matrix:
    """Scales or zero points, one for all or for each place or block on an axis, to broadcast."""
    if numbers.size == 1:
        return numbers.reshape(())
    axis = values.axis_of(axis, x.ndim)
    if block_size:
        return values.along(ops.repeat(numbers, block_size, axis), axis, slice(x.shape[axis]))
    return numbers.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis))


def _stored(x: Matrix, zero: Matrix | None, element: int) -> Matrix:
    limits = np.iinfo(NUMPY_TYPES[element])
    steps = ops.round(x) if zero is None else ops.round(x) + zero
    return ops.clip(steps, float(limits.min), float(limits.max)).astype(INT32)


def _divided(x: Matrix, scale: Matrix) -> Matrix:
    return cast(x, FLOAT32) / cast(scale, FLOAT32)


_TO_STEPS: dict[str, Any] = {
    "result_type": _quantized_type,
    "ignores": ("saturate", "output_dtype", "precision"),
}


@contributed("QuantizeLinear", **_TO_STEPS)
@operator("QuantizeLinear", **_TO_STEPS)
def quantize(
    x: Matrix,
    scale: Matrix,
    zero: Matrix | None = None,
    *,
    element: int,
    axis: int = 1,
    block_size: int = 0,
) -> Matrix:
    zero = None if zero is None else _along(zero, x, axis, block_size)
    return _stored(_divided(x, _along(scale, x, axis, block_size)), zero, element)


@contributed("DequantizeLinear", result_type=_real_type)
@operator("DequantizeLinear", result_type=_real_type, ignores=("output_dtype",))
def dequantize(
    x: Matrix, scale: Matrix, zero: Matrix | None = None, *, axis: int = 1, block_size: int = 0
) -> Matrix:
    steps = x if zero is None else x - _along(zero, x, axis, block_size)
    return cast(steps, FLOAT32) * _along(scale, x, axis, block_size)


@operator("DynamicQuantizeLinear")
def quantize_to_range(x: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    low, high = (ops.minimum(x.min(), 0), ops.maximum(x.max(), 0)) if x.size else [x.sum()] * 2
    scale = ops.where(high == low, 1, (high - low) / 255)
    zero = _stored(-low / scale, None, TensorProto.UINT8)
    return _stored(x / scale, zero, TensorProto.UINT8), scale, zero


def _less(x: Matrix, zero: Matrix | None) -> Matrix:
    return cast(x if zero is None else x - zero, FLOAT32)


def _for_rows(numbers: Matrix) -> Matrix:
    return numbers[:, None] if numbers.ndim == 1 and numbers.size > 1 else numbers


@operator("MatMulInteger", narrow={1: COLUMNS})
def integer_product(
    a: Matrix, b: Matrix | Narrow, a_zero: Matrix | None = None, b_zero: Matrix | None = None
) -> Matrix:
    """In float32, over so few terms at a time that no sum is rounded."""
    depth = b.shape[-2:][0]
    if not a.ndim or a.shape[-1] != depth:
        raise ShapeError(f"the shapes {list(a.shape)} and {list(b.shape)} do not multiply")
    x = _less(a, None if a_zero is None else _for_rows(a_zero))
    if isinstance(b, Matrix):
        y, step = _less(b, b_zero), EXACT_TERMS // 2
        runs = [slice(start, start + step) for start in range(0, depth or 1, step)]
        return _total([x[..., run] @ values.along(y, max(y.ndim - 2, 0), run) for run in runs])
    rows = _widened(x.reshape(-1, depth), GROUP)
    parts = [
        ops.linear(rows[:, n * EXACT_TERMS :][:, :EXACT_TERMS], w) for n, w in enumerate(b.pieces)
    ]
    sums, shift = _total(parts), b.shift if b_zero is None else b.shift - b_zero.reshape(-1)
    if isinstance(shift, Matrix) or shift:
        sums = sums + rows.sum(1, keepdims=True).astype(INT32) * shift
    return sums.reshape(*a.shape[:-1], b.shape[1])


def _widened(x: Matrix, multiple: int) -> Matrix:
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
    image, filters = _less(x, x_zero), _less(weight, zero)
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
    return _stored(sums * _along(x_scale * weight_scale / scale, sums, 1), zero, element)


@operator("QLinearMatMul", narrow={3: COLUMNS})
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
    return _stored(integer_product(a, b, a_zero, b_zero) * factor, _for_rows(zero), element)


@contributed("MatMulIntegerToFloat", narrow={1: COLUMNS}, result_type=_float)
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


@contributed("DynamicQuantizeMatMul", narrow={1: COLUMNS})
def dynamic_product(
    x: Matrix,
    b: Matrix | Narrow,
    b_scale: Matrix,
    b_zero: Matrix | None = None,
    bias: Matrix | None = None,
) -> Matrix:
    a, a_scale, a_zero = quantize_to_range(x)
    return product_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


class _Blocks(NamedTuple):
    weight: QuantizedMatrix
    factors: Matrix  # of each output, which bring its scales into float16's range
    offsets: Matrix | None  # what each block's zero point takes from its weights
    bias: Matrix | None
    depth: int
    block_size: int


def _fields(data: Array, bits: int) -> Array:
    fields = data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
    return np.asarray(fields.reshape(*data.shape[:-1], -1), np.int16)


def _pack_blocks(
    weight: Array,
    scales: Array,
    zeros: Array | None = None,
    order: None = None,
    bias: Array | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
) -> Callable[[Engine], _Blocks]:
    count, centre = ceil_div(k, block_size), 2 ** (bits - 1)
    quants = _fields(weight.reshape(n, count, -1), bits).reshape(n, count, block_size) - centre
    quants, scales = padded(quants.astype(np.int8)), scales.reshape(n, count).astype(np.float32)
    factors = np.ldexp(np.float32(1), np.frexp(np.abs(scales).max(1))[1] - 8)
    halves, offsets = (scales / factors[:, None]).astype(np.float16), None
    if zeros is not None:
        points = (
            _fields(zeros.reshape(n, -1), bits)[:, :count] if zeros.dtype == np.uint8 else zeros
        )
        offsets = (centre - points.reshape(n, count).astype(np.float32)) * halves

    def upload(engine: Engine) -> _Blocks:
        each = halves.repeat(quants.shape[2] // GROUP, 1)
        blocks = in_blocks(engine, quants.reshape(n, -1), each, max(bits, 4))
        moved = engine.matrix(offsets) if offsets is not None and offsets.any() else None
        added = None if bias is None else engine.matrix(bias)
        return _Blocks(blocks, engine.matrix(factors), moved, added, k, block_size)

    return upload


def _check_blocks(
    attributes: Attributes, types: Sequence[int], constants: Sequence[Array | None]
) -> str | None:
    return "with g_idx" if any(types[4:5]) else None


@contributed(
    "MatMulNBits",
    packs=_pack_blocks,
    check=_check_blocks,
    choices={"bits": (2, 4, 8)},
    ignores=("accuracy_level",),
    note="Its scales are rounded to float16's 11 bits",
)
def block_product(x: Matrix, *, packed: _Blocks) -> Matrix:
    if x.shape[-1:] != (packed.depth,):
        raise ShapeError(f"its input {list(x.shape)} must end in K, which is {packed.depth}")
    rows = _widened(cast(x, FLOAT32).reshape(-1, packed.depth), packed.block_size)
    blocks = rows.reshape(len(rows), rows.shape[1] // packed.block_size, packed.block_size)
    y = ops.linear(
        _widened(blocks, GROUP).reshape(len(rows), packed.weight.shape[1]), packed.weight
    )
    y = y if packed.offsets is None else y + ops.linear(blocks.sum(2), packed.offsets)
    y = y * packed.factors if packed.bias is None else y * packed.factors + packed.bias
    return y.reshape(*x.shape[:-1], len(packed.factors))

"""Products and lookups whose weights have a scale for each block, and whose inputs are floats."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.engine import Engine
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.frontend import values
from lapilli.frontend.values import cast
from lapilli.onnx.elements import FOUR_BITS
from lapilli.onnx.narrow import (
    FLAT,
    GROUP,
    ROWS,
    Narrow,
    bit_fields,
    centred,
    in_blocks,
    padded,
    take,
)
from lapilli.onnx.operators.quantization import padded_rows
from lapilli.onnx.operators.registry import Attributes, Signature, contributed, type_of_input

# What the sixteen codes of bitsandbytes stand for, by `quant_type`: FP4, and then NF4.
_FP4_SIZES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_BNB4_LEVELS = (
    np.array([*_FP4_SIZES, *-_FP4_SIZES], np.float32),
    np.array(
        [
            *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036),
            *(0.0, 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684),
            1.0,
        ],
        np.float32,
    ),
)


class BlockWeight(NamedTuple):
    """The weight of a product, in the form that the engine's kernels unpack in registers."""

    quants: QuantizedMatrix  # each block is padded to whole groups
    offsets: Matrix | None  # what each block's zero point adds to its weights
    bias: Matrix | None
    depth: int
    block_size: int


def pack_blocks(
    quants: Array,
    scales: Array,
    zeros: Array | int,
    bias: Array | None = None,
    *,
    bits: int,
    block_size: int,
) -> Callable[[Engine], BlockWeight]:
    """Prepare quants `[out, in]`, with scales and zero points `[out, blocks]`, for an engine."""

    def upload(engine: Engine) -> BlockWeight:
        signed, centre = centred(quants, bits)
        blocks = padded(padded(signed, block_size).reshape(*scales.shape, block_size))
        singles = scales.astype(np.float32)
        each_group = singles.repeat(blocks.shape[2] // GROUP, 1)
        offsets = (centre - np.asarray(zeros, np.float32)) * singles
        return BlockWeight(
            in_blocks(engine, blocks.reshape(len(quants), -1), each_group, max(bits, 4)),
            engine.matrix(offsets) if offsets.any() else None,
            None if bias is None else engine.matrix(bias.astype(np.float32)),
            quants.shape[1],
            block_size,
        )

    return upload


def pack_dequantized(
    *operands: Any, bits: int, depth_axis: int, axis: int = 1, block_size: int = 0
) -> Callable[[Engine], BlockWeight] | None:
    """Prepare the operands of a DequantizeLinear for a product that sums over `depth_axis`.

    The result is None unless the scales are the same throughout each block along that axis.
    """
    quants, scales, zeros = (*operands, np.zeros(operands[1].shape))[:3]
    depth, outputs = quants.shape[depth_axis], quants.shape[1 - depth_axis]
    along_depth = axis in (depth_axis, depth_axis - 2)
    if zeros.size != scales.size or not -2 <= axis < 2:
        return None
    if scales.size == 1 or (not block_size and not along_depth and scales.shape == (outputs,)):
        block_size = depth
        scales, zeros = (np.broadcast_to(a.reshape(-1, 1), (outputs, 1)) for a in (scales, zeros))
    elif block_size >= GROUP // 2 and along_depth and zeros.shape == scales.shape:
        scales, zeros = (scales, zeros) if depth_axis else (scales.T, zeros.T)
    else:
        return None
    if scales.shape != (outputs, ceil_div(depth, block_size)):
        return None
    rows = quants if depth_axis else quants.T
    return pack_blocks(rows, scales, zeros, bits=bits, block_size=min(block_size, depth))


def _pack_n_bits(
    weight: Array,
    scales: Array,
    zeros: Array | None = None,
    g_idx: None = None,
    bias: Array | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Callable[[Engine], BlockWeight]:
    if min(k, n, block_size) < 1:
        raise ValueError(f"K {k}, N {n} and block_size {block_size} must be positive")
    count = ceil_div(k, block_size)
    quants = bit_fields(weight.reshape(n, -1), bits).reshape(n, count * block_size)[:, :k]
    if zeros is not None and zeros.dtype == np.uint8:
        zeros = bit_fields(zeros.reshape(n, -1), bits)[:, :count]
    points = 2 ** (bits - 1) if zeros is None else zeros.reshape(n, count)
    return pack_blocks(
        quants, scales.reshape(n, count), points, bias, bits=bits, block_size=block_size
    )


def _check_n_bits(node: Signature) -> str | None:
    return "with g_idx" if any(node.types[4:5]) else None


@contributed(
    "MatMulNBits",
    packs=_pack_n_bits,
    check=_check_n_bits,
    choices={"bits": (2, 4, 8), "weight_prepacked": (0,)},
    ignores=("accuracy_level",),
    note="Activations are never rounded, whatever `accuracy_level` allows.",
)
def block_product(x: Matrix, *, packed: BlockWeight) -> Matrix:
    _check_depth(x, packed.depth)
    outputs, width = packed.quants.shape
    rows = padded_rows(cast(x, FLOAT32).reshape(-1, packed.depth), packed.block_size)
    blocks = rows.reshape(len(rows), rows.shape[1] // packed.block_size, packed.block_size)
    y = ops.linear(padded_rows(blocks, GROUP).reshape(len(rows), width), packed.quants, packed.bias)
    if packed.offsets is not None:
        y = y + ops.linear(blocks.sum(2), packed.offsets)
    return y.reshape(*x.shape[:-1], outputs)


def _check_depth(x: Matrix, depth: int) -> None:
    if x.shape[-1:] != (depth,):
        raise ShapeError(f"its input {list(x.shape)} must end in {depth}, as its weight requires")


class _Bnb4Weight(NamedTuple):
    codes: Narrow  # `[blocks, block_size]`, where a block may run on into the next row
    levels: Matrix
    scales: Matrix
    shape: tuple[int, int]
    transposed: bool


def _pack_bnb4(
    weight: Array,
    scales: Array,
    *,
    k: int,
    n: int,
    block_size: int,
    quant_type: int,
    trans_b: int = 1,
) -> Callable[[Engine], _Bnb4Weight]:
    if min(k, n, block_size) < 1 or weight.size != ceil_div(k * n, 2):
        raise ValueError(f"{weight.size} bytes for K {k}, N {n} and block_size {block_size}")
    high_first = bit_fields(weight.reshape(-1, 1), 4)[:, ::-1].reshape(-1)
    codes = padded(high_first[: k * n], block_size).reshape(scales.size, block_size)
    return lambda engine: _Bnb4Weight(
        Narrow.of(engine, codes, FLAT, bits=4),
        engine.matrix(_BNB4_LEVELS[quant_type]),
        engine.matrix(scales.astype(np.float32).reshape(-1, 1)),
        (n, k),
        bool(trans_b),
    )


@contributed(
    "MatMulBnb4",
    packs=_pack_bnb4,
    choices={"quant_type": (0, 1)},
    ignores=("training_mode",),
    note="Each run unpacks the weight.",
)
def bnb4_product(x: Matrix, *, packed: _Bnb4Weight) -> Matrix:
    (n, k), blocks = packed.shape, ops.take(packed.levels, packed.codes.widened()) * packed.scales
    weight = blocks.reshape(-1)[: n * k].reshape(n, k)
    weight = weight if packed.transposed else weight.T
    _check_depth(x, weight.shape[1])
    return ops.linear(cast(x, FLOAT32), weight)


def _check_table(node: Signature) -> str | None:
    if node.types[0] not in (*FOUR_BITS, TensorProto.UINT8):
        return "of a table that is not int4, uint4 or uint8"
    return None


def _table_form(attributes: Attributes) -> dict[int, str]:
    by_rows = attributes.get("gather_axis", 0) == 0
    return {0: ROWS} if by_rows else {}


@contributed(
    "GatherBlockQuantized",
    narrow=_table_form,
    check=_check_table,
    choices={"bits": (2, 4, 8)},
    result_type=type_of_input(2),
)
def block_lookup(
    table: Matrix | Narrow,
    indices: Matrix,
    scales: Matrix,
    zeros: Matrix | None = None,
    *,
    input_elements: Sequence[int],
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Matrix:
    """A table of uint8 packs `bits` bits to a weight along its last axis, as do its zero points."""
    rank, in_bytes = len(table.shape), input_elements[0] == TensorProto.UINT8
    gathered, blocked = values.axis_of(gather_axis, rank), values.axis_of(quantize_axis, rank)
    if in_bytes and (gathered, blocked) != (0, rank - 1):
        raise ShapeError(
            "a table of uint8 is gathered along its first axis, and blocked on its last"
        )
    length = table.shape[blocked] * (8 // bits if in_bytes else 1)
    if scales.shape != values.resized(table.shape, blocked, ceil_div(length, block_size)):
        raise ShapeError(
            f"the scales {list(scales.shape)} do not fit {list(table.shape)} in blocks of "
            f"{block_size} along axis {blocked}"
        )

    def spread_over_blocks(numbers: Matrix, unpack: bool = False) -> Matrix:
        """Repeat each block's scale or zero point for every weight that is looked up in it."""
        if gathered == blocked:
            places = ops.where(indices < 0, indices + length, indices)
            return ops.take(numbers, places // block_size, gathered)
        picked = ops.take(numbers, indices, gathered)
        axis = blocked if blocked < gathered else blocked + indices.ndim - 1
        picked = _fields(picked, bits) if unpack else picked
        return values.gather(picked, values.arange(length) // block_size, axis)

    quants = take(table, indices, gathered)
    centre: Matrix | int = 2 ** (bits - 1) if in_bytes else 0
    centre = centre if zeros is None else spread_over_blocks(zeros, unpack=in_bytes)
    steps = (_fields(quants, bits) if in_bytes else quants) - centre
    return cast(steps, FLOAT32) * spread_over_blocks(scales)


def _fields(data: Matrix, bits: int) -> Matrix:
    """This is `bit_fields` on the device."""
    fields = [data // 2**shift % 2**bits for shift in range(0, 8, bits)]
    return ops.stack(fields, -1).reshape(*data.shape[:-1], data.shape[-1] * len(fields))

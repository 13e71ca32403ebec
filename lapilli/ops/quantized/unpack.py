"""Ops that give a quantised weight's values: all of them, or the rows that indices name."""

import numpy as np
from numpy.typing import DTypeLike

from lapilli.base.errors import ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine import dtypes
from lapilli.engine.call import apply
from lapilli.engine.contract import BAD_INDEX, UNIT, Contract, Expected, register
from lapilli.engine.dtypes import INT32, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder, moves_in_quads
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.engine.runtime.reports import fault_code
from lapilli.ops import arguments
from lapilli.ops.elementwise import strided
from lapilli.ops.index.gather import check_indices, entry_ranges
from lapilli.ops.overrides import Overridable
from lapilli.ops.quantized import formats
from lapilli.ops.quantized.formats import FORMATS

KERNEL = Kernel("quantized/unpack")


def dequantize(weight: QuantizedMatrix, dtype: DTypeLike) -> Matrix:
    attributes = {"format": weight.format, "width": weight.shape[1]}
    attributes["dtype"] = dtypes.resolve(dtype, "dequantize").name
    return apply(DEQUANTIZE, (weight.words,), attributes)[0]


def weight_spec(op: str, words: Spec, format: str, width: int) -> Spec:
    """Return the spec of the float matrix that a quantised weight's words stand for."""
    shape = (*words.shape[:1], width)
    if words != Spec((shape[0], formats.checked(format, shape, op).words(width)), INT32):
        raise ShapeError(f"{op}: {words} does not hold rows of {width} weights in {format}")
    return Spec(shape)


def sample_weight(words: Spec, *, format: str, width: int, **others: object) -> Array:
    """Return weights as small as a real model's, so that many scales are subnormal."""
    return FORMATS[format].laid_out(FORMATS[format].random_blocks(words.shape[0], width, 0.02))


def aligned(b: Builder, words: Layout) -> Layout:
    """Return the weight with rows that start at multiples of 16 bytes, copying it if need be."""
    if moves_in_quads(words):
        return words
    return strided.padded(b, words, words.shape[-1], INT32)


def _infer_dequantize(words: Spec, *, format: str, width: int, dtype: str) -> Spec:
    result = Spec(weight_spec("dequantize", words, format, width).shape, dtype)
    arguments.floating("dequantize", dtype=result)
    return result


def _infer_embedding(indices: Spec, table: Spec, *, format: str, width: int) -> Spec:
    arguments.require("embedding", indices=indices)
    check_indices("embedding", indices, weight_spec("embedding", table, format, width).shape[0])
    return Spec((*indices.shape, width))


def _reference_dequantize(words: Array, *, format: str, width: int, dtype: str = "") -> Expected:
    value, magnitude = FORMATS[format].values(words, width)
    return Expected(value, 2 * UNIT * magnitude)


def _reference_embedding(indices: Array, table: Array, *, format: str, width: int) -> Expected:
    good = (indices >= 0) & (indices < len(table))
    rows = _reference_dequantize(
        table[np.where(good, indices, 0).ravel()], format=format, width=width
    )
    shape = (*indices.shape, width)
    return Expected(*(np.where(good[..., None], np.reshape(part, shape), 0) for part in rows))


@Overridable
def runs(b: Builder) -> tuple[int, int]:
    """Return the words of quants in a run, and how many runs an invocation decodes."""
    return 1, 1


def unpack(
    b: Builder, table: Layout, y: Layout, format: str, indices: Layout | None = None
) -> None:
    """Decode a weight's rows, all or those that `indices` names, into a contiguous `y`."""
    width, (words, iterations), size = y.shape[-1], runs(b), b.group_size()
    constants, defines = formats.kernel_settings(b.target, format)
    constants |= {"GROUP_SIZE": size, "RUN_WORDS": words, "ITERATIONS": iterations}
    table, y, fault = aligned(b, table), y.view(y.size // width, width), indices and b.fault()
    for first, count in entry_ranges(b, (table if indices else y).select(None), 0):
        rows, part = y if indices else y.narrow(0, first, count), table.narrow(0, first, count)
        push = {"rows": rows.shape[0], "width": width, "table_row": table.strides[0]}
        push |= {"entries": table.shape[0], "first_entry": first if indices else 0}
        push |= {"bound_entries": count, "fault_code": fault_code(b.name)}
        push["indices_step"] = indices.strides[0] if indices else 0
        groups = ceil_div(rows.shape[0] * ceil_div(width, 4 * words * iterations), size)
        buffers = {"table": part, "indices": indices, "y": rows, "fault": fault}
        b.dispatch(KERNEL, groups, buffers, push, constants, defines=defines)


_BOUND = "2 * 2^-24 of each weight's scaled quant and offset"
DEQUANTIZE = register(
    Contract("dequantize", _infer_dequantize, _reference_dequantize, _BOUND),
    lambda b, words, y, format, **others: unpack(b, words, y, format),
    sample=lambda words, **attributes: {0: sample_weight(words, **attributes)},
)
EMBEDDING = register(
    Contract("quantized_embedding", _infer_embedding, _reference_embedding, _BOUND),
    lambda b, indices, table, y, format, width: unpack(
        b, table, y, format, strided.reshaped(b, indices, indices.size)
    ),
    fault=BAD_INDEX.replace("{op}", "embedding"),
    sample=lambda indices, table, **attributes: {1: sample_weight(table, **attributes)},
)

"""Making a `QuantizedMatrix`: from GGUF's blocks, or from values. Both prepare it on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lapilli.base.errors import ArgumentError, DTypeError, LimitError, ShapeError
from lapilli.engine import dtypes
from lapilli.engine.dtypes import Array
from lapilli.engine.engine import Engine, engine_or_default
from lapilli.engine.layout import as_shape
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.ops.quantized import formats

QUANTIZABLE = ("q4_0", "q8_0")
_GROUPS_AT_ONCE = 2**13


def from_blocks(
    engine: Engine, blocks: Any, name: Any, shape: Sequence[int], host_memory: bool = False
) -> QuantizedMatrix:
    """`name` may also be a member of the `gguf` package's `GGMLQuantizationType`."""
    sizes, name = as_shape(shape, "quantized"), str(getattr(name, "name", name)).lower()
    layout, needed = formats.checked(name, sizes, "quantized"), formats.block_bytes(name, sizes)
    raw = isinstance(blocks, bytes | bytearray | memoryview)
    data = np.frombuffer(blocks, np.uint8) if raw else dtypes.as_array(blocks, "quantized")
    if data.dtype != np.uint8:
        raise DTypeError(f"quantized: the blocks must be uint8, not {data.dtype}")
    if data.size != needed:
        raise ShapeError(f"quantized: {name}{list(sizes)} has {needed} bytes, but got {data.size}")
    words = layout.laid_out(np.ascontiguousarray(data).reshape(sizes[0], -1, layout.nbytes))
    return QuantizedMatrix(engine.matrix(words, host_memory=host_memory), name, sizes[1])


def quantize(
    weight: Matrix | ArrayLike,
    format: str,
    *,
    engine: Engine | None = None,
    host_memory: bool = False,
) -> QuantizedMatrix:
    """A weight `[out, in]` in "q4_0" or "q8_0", rounded on the host just as llama.cpp rounds it.

    Other formats are only read: llama-quantize searches for their blocks, at the lowest sizes with
    statistics of a model's activations.

    >>> ops.linear(x, lp.quantize(weight, "q4_0"))
    """
    target = weight.engine if engine is None and isinstance(weight, Matrix) else engine
    target, name = engine_or_default(target, "quantize"), str(format).lower()
    if name not in QUANTIZABLE:
        raise ArgumentError(
            f"quantize: makes {' and '.join(QUANTIZABLE)}, not {format!r}; make other formats "
            "with llama-quantize, and load the file or give its blocks to engine.quantized"
        )
    values = dtypes.as_array(weight, "quantize")
    layout = formats.checked(name, values.shape, "quantize")
    groups = values.reshape(-1, formats.GROUP)
    blocks = np.empty((len(groups), layout.nbytes), np.uint8)
    for start in range(0, len(groups), _GROUPS_AT_ONCE):
        part = slice(start, start + _GROUPS_AT_ONCE)
        with np.errstate(all="ignore"):
            _round(groups[part].astype(np.float32), name, blocks[part])
    return from_blocks(target, blocks, name, values.shape, host_memory)


def _round(groups: Array, name: str, blocks: Array) -> None:
    """Round groups of 32 weights into the bytes of `blocks`."""
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1)
    scales = peaks / np.float32(-8) if name == "q4_0" else np.abs(peaks) / np.float32(127)
    stored = scales.astype(np.float16)
    if not np.isfinite(stored).all():
        peak = peaks[~np.isfinite(stored)][0]
        raise LimitError(f"quantize: the weight holds {peak}, which {name} cannot")
    scaled = groups * np.nan_to_num(1 / scales, posinf=0, neginf=0)
    structs = blocks.view(formats.FORMATS[name].struct)[:, 0]
    structs["d"] = stored
    if name == "q4_0":
        quants = np.minimum(scaled + np.float32(8.5), 15).astype(np.uint8)
        structs["qs"] = quants[:, :16] | (quants[:, 16:] << 4)
    else:  # halves go away from zero
        structs["qs"] = (scaled + np.copysign(0.5, scaled, dtype=np.float64)).astype(np.int8)

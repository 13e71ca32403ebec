"""Integer weights in the engine's block formats, so that they stay narrow on the device."""

import math
from dataclasses import dataclass

import numpy as np

from lapilli import ops
from lapilli.engine.dtypes import INT32, Array
from lapilli.engine.engine import Engine
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix

GROUP = 32  # weights to a block
EXACT_TERMS = 512  # products of two bytes that float32 adds without rounding
FLAT, ROWS, COLUMNS = "flat", "rows", "columns"
_FLAT_WIDTH = 1024


def padded(array: Array, multiple: int = GROUP, fill: int = 0) -> Array:
    sides = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)]
    return np.pad(array, sides, constant_values=fill)


def in_blocks(engine: Engine, quants: Array, scales: Array | float, bits: int) -> QuantizedMatrix:
    """Signed quants `[rows, width]` as Q8_0 or Q4_0, with a scale for each group."""
    groups = quants.astype(np.int8).reshape(len(quants), -1, GROUP)
    if bits == 4:
        groups = groups[..., :16] + 8 | groups[..., 16:] + 8 << 4
    halves = np.broadcast_to(scales, groups.shape[:2]).astype(np.float16)[..., None]
    blocks = np.concatenate([halves.view(np.uint8), groups.view(np.uint8)], -1)
    return engine.quantized(blocks, f"q{bits}_0", quants.shape)


@dataclass(frozen=True)
class Narrow:
    """A weight of bytes. The device has no such type, so it is in Q8_0 with scales of 1.

    As ROWS its one piece is a table to look up in. As COLUMNS it is transposed, and in pieces whose
    products are exact.
    """

    pieces: list[QuantizedMatrix]
    shape: tuple[int, ...]
    shift: int  # what is to be added to each value
    is_flat: bool

    @staticmethod
    def of(engine: Engine, array: Array, form: str) -> "Narrow":
        shift = 128 * (array.dtype == np.uint8)
        signed = (array ^ np.uint8(128)).view(np.int8) if shift else array
        if form == FLAT:
            signed = padded(signed.reshape(-1), _FLAT_WIDTH).reshape(-1, _FLAT_WIDTH)
        rows = padded(signed.T if form == COLUMNS else signed)
        cuts = range(EXACT_TERMS, rows.shape[1], EXACT_TERMS) if form == COLUMNS else ()
        return Narrow(
            [in_blocks(engine, p, 1, 8) for p in np.split(rows, cuts, 1)],
            array.shape,
            shift,
            form == FLAT,
        )

    def widened(self) -> Matrix:
        """Of a FLAT one. A captured program holds this only while it needs it."""
        flat = self.pieces[0].dequantize().reshape(-1)[: math.prod(self.shape)]
        return self._whole(flat.reshape(self.shape))

    def rows(self, indices: Matrix) -> Matrix:
        places = ops.where(indices < 0, indices + self.shape[0], indices)
        return self._whole(ops.embedding(places, self.pieces[0])[..., : self.shape[1]])

    def _whole(self, numbers: Matrix) -> Matrix:
        return (numbers + self.shift if self.shift else numbers).astype(INT32)

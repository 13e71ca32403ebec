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
FLAT, ROWS, COLUMNS, TRANSPOSED = "flat", "rows", "columns", "transposed"
_FLAT_WIDTH = 1024


def padded(array: Array, multiple: int = GROUP, fill: int = 0) -> Array:
    sides = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)]
    return np.pad(array, sides, constant_values=fill)


def bit_fields(data: Array, bits: int) -> Array:
    """Unpack the bytes along the last axis into fields of `bits` bits, the lowest first."""
    fields = (data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return np.asarray(fields.reshape(*data.shape[:-1], -1), np.uint8)


def centred(quants: Array, bits: int) -> tuple[Array, int]:
    """Return the quants as int8 around zero, and the number that was subtracted from each."""
    if quants.dtype == np.int8:
        return quants, 0
    centre = 2 ** (bits - 1)
    return (quants - np.uint8(centre)).view(np.int8), centre


def in_blocks(engine: Engine, quants: Array, scales: Array | float, bits: int) -> QuantizedMatrix:
    """Upload signed quants `[rows, width]` of 4 or 8 bits, with a scale for each group of 32.

    The scales are stored in float16 only if that loses nothing.
    """
    groups: Array = quants.astype(np.int8).reshape(len(quants), -1, GROUP).view(np.uint8)
    if bits == 4:
        nibbles = groups + np.uint8(8)
        groups = nibbles[..., :16] | (nibbles[..., 16:] << 4)
    singles = np.full(groups.shape[:2], scales, np.float32)
    with np.errstate(over="ignore"):
        halves = singles.astype(np.float16)
    # A device may flush a subnormal float16 to zero.
    normal = (singles == 0) | (np.abs(singles) >= np.finfo(np.float16).tiny)
    stored, suffix = (halves, "0") if (normal & (halves == singles)).all() else (singles, "f32")
    blocks = np.concatenate([stored[..., None].view(np.uint8), groups], -1)
    return engine.quantized(blocks, f"q{bits}_{suffix}", quants.shape)


@dataclass(frozen=True)
class Narrow:
    """A weight of 4-bit or 8-bit integers, held in a block format with scales of 1.

    Its form says how it is used. FLAT is widened to int32 whenever it is needed. ROWS is a table to
    look up in. COLUMNS is the right side of a product, in pieces so short that their sums are
    exact. TRANSPOSED is the same for a weight that the model stores as `[out, in]`.
    """

    pieces: list[QuantizedMatrix]
    shape: tuple[int, ...]
    shift: int  # what is to be added to each value
    is_flat: bool

    @staticmethod
    def of(engine: Engine, array: Array, form: str, bits: int = 8) -> "Narrow":
        if form == TRANSPOSED:
            return Narrow.of(engine, array.T, COLUMNS, bits)
        signed, shift = centred(array, bits)
        if form == FLAT:
            signed = padded(signed.reshape(-1), _FLAT_WIDTH).reshape(-1, _FLAT_WIDTH)
        rows = padded(signed.T if form == COLUMNS else signed)
        cuts = range(EXACT_TERMS, rows.shape[1], EXACT_TERMS) if form == COLUMNS else ()
        return Narrow(
            [in_blocks(engine, piece, 1, bits) for piece in np.split(rows, cuts, 1)],
            array.shape,
            shift,
            form == FLAT,
        )

    def widened(self) -> Matrix:
        """Return a FLAT weight as int32. A captured program holds that only while it needs it."""
        flat = self.pieces[0].dequantize().reshape(-1)[: math.prod(self.shape)]
        return self._whole(flat.reshape(self.shape))

    def rows(self, indices: Matrix) -> Matrix:
        places = ops.where(indices < 0, indices + self.shape[0], indices)
        return self._whole(ops.embedding(places, self.pieces[0])[..., : self.shape[1]])

    def _whole(self, numbers: Matrix) -> Matrix:
        return (numbers + self.shift if self.shift else numbers).astype(INT32)


def take(table: Matrix | Narrow, indices: Matrix, axis: int = 0) -> Matrix:
    """This is `ops.take` for a table that may be narrow, in which case `axis` is its first."""
    return table.rows(indices) if isinstance(table, Narrow) else ops.take(table, indices, axis)

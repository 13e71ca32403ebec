"""The block formats: how a row of them lies on the device, and what its bytes mean.

A block's fields are not aligned, so a row is stored as planes: one field of all its blocks, then
the next. That takes no more room, and lets `blocks.glsl` load 16 bytes at a time.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from lapilli.base.errors import ArgumentError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import Array

GROUP = 32  # weights; each format's block has one such group, or eight
_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])


class Parts(NamedTuple):
    """A weight is `scale * quant + offset`. The last two have one value for each run of quants."""

    quants: Array
    scales: Array
    offsets: Array


class Format(NamedTuple):
    code: int  # as in blocks.glsl
    weights: int  # in a block
    nbytes: int
    planes: tuple[tuple[int, int], ...]  # the bytes of a block that make up each
    scales: tuple[int, ...]  # where a block's scales begin
    parts: Callable[[Array], Parts]  # of blocks [..., nbytes]
    scale_type: str = "float16"

    def words(self, width: int) -> int:
        """The length of a row on the device."""
        return 4 * ceil_div(width // self.weights * self.nbytes, 16)

    def laid_out(self, blocks: Array) -> Array:
        """Blocks `[rows, count, nbytes]` as the device's words."""
        rows, count, _ = blocks.shape
        words = np.zeros((rows, self.words(count * self.weights)), np.int32)
        for field, plane in self._in_planes(words, count):
            # As one opaque element each, NumPy moves a whole field at a time.
            kind = f"V{field.stop - field.start}"
            plane.view(kind)[...] = blocks[..., field].view(kind)[..., 0]
        return words

    def blocks(self, words: Array, width: int) -> Array:
        """The inverse of `laid_out`."""
        count = width // self.weights
        blocks = np.empty((len(words), count, self.nbytes), np.uint8)
        for field, plane in self._in_planes(np.ascontiguousarray(words), count):
            blocks[..., field] = plane.reshape(blocks[..., field].shape)
        return blocks

    def values(self, words: Array, width: int) -> tuple[Array, Array]:
        """The weights in float64, and the magnitudes of the two terms of each, added."""
        quants, scales, offsets = self.parts(self.blocks(words, width))
        runs = quants.reshape(*scales.shape, self.weights // scales.shape[-1]) * scales[..., None]
        value, magnitude = runs + offsets[..., None], np.abs(runs) + np.abs(offsets)[..., None]
        return value.reshape(len(words), width), magnitude.reshape(len(words), width)

    def pieces(self, words: Array, width: int) -> Iterator[tuple[Array, Array]]:
        """`values`, of so few rows at a time that a large weight's fit in memory."""
        for part in np.array_split(words, 1 + len(words) * width // 2**22):
            yield self.values(part, width)

    def random_blocks(self, rows: int, width: int, deviation: float = 1.0) -> Array:
        """Seeded blocks with any bits, but for scales that give weights of about that size."""
        random = np.random.default_rng(self.code)
        shape = (rows, width // self.weights)
        blocks = np.frombuffer(random.bytes(shape[0] * shape[1] * self.nbytes), np.uint8)
        blocks = blocks.reshape(*shape, self.nbytes).copy()

        def scale(size: float) -> None:
            for at in self.scales:
                drawn = (
                    size
                    * random.uniform(0.5, 1.5, (*shape, 1))
                    * random.choice([-1, 1], (*shape, 1))
                )
                stored = drawn.astype(self.scale_type).view(np.uint8)
                blocks[..., at : at + stored.shape[-1]] = stored

        scale(1.0)
        scale(deviation / self.values(self.laid_out(blocks[:4]), width)[0].std())
        return blocks

    def _in_planes(self, words: Array, count: int) -> Iterator[tuple[slice, Array]]:
        start = 0
        for low, high in self.planes:
            yield slice(low, high), words.view(np.uint8)[:, start : start + count * (high - low)]
            start += count * (high - low)


def _half(blocks: Array, at: int) -> Array:
    return np.asarray(blocks[..., at : at + 2].copy().view(np.float16), np.float64)


def _single(blocks: Array) -> Array:
    return np.asarray(blocks[..., :4].copy().view(np.float32), np.float64)


def _fields(data: Array, bits: int, run: int) -> Array:
    """In each `run` bytes, the lowest bits of all come first, then the next bits."""
    runs = data.reshape(*data.shape[:-1], data.shape[-1] // run, 1, run)
    fields = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & 2**bits - 1
    return np.asarray(fields, np.int16).reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def _centred(quants: Array, scales: Array, centre: int) -> Parts:
    return Parts(quants, scales, -centre * scales)


def _five_bits(blocks: Array, at: int) -> Array:
    low, high = _fields(blocks[..., at + 4 :], 4, 16), _fields(blocks[..., at : at + 4], 1, 1)
    return np.asarray(low + 16 * high)


def _q2_k(b: Array) -> Parts:
    scales, offsets = _half(b, 80) * (b[..., :16] & 15), -_half(b, 82) * (b[..., :16] >> 4)
    return Parts(_fields(b[..., 16:80], 2, 32), scales, offsets)


def _q3_k(b: Array) -> Parts:
    steps = _fields(b[..., 96:104], 4, 8) + 16 * _fields(b[..., 104:108], 2, 4) - 32
    quants = _fields(b[..., 32:96], 2, 32) + 4 * _fields(b[..., :32], 1, 32)
    return _centred(quants, _half(b, 108) * steps, 4)


def _six_bit_scales(b: Array, quants: Array) -> Parts:
    def steps(own: Array, shared: Array) -> Array:
        return np.concatenate([own & 63, shared | own >> 6 << 4], -1)

    scales, mins = steps(b[..., 4:8], b[..., 12:16] & 15), steps(b[..., 8:12], b[..., 12:16] >> 4)
    return Parts(quants, _half(b, 0) * scales, -_half(b, 2) * mins)


def _q5_k(b: Array) -> Parts:
    return _six_bit_scales(b, _fields(b[..., 48:], 4, 32) + 16 * _fields(b[..., 16:48], 1, 32))


def _q6_k(b: Array) -> Parts:
    quants = _fields(b[..., :128], 4, 64) + 16 * _fields(b[..., 128:192], 2, 32)
    return _centred(quants, _half(b, 208) * b[..., 192:208].view(np.int8), 32)


def _iq4_xs(b: Array) -> Parts:
    steps = _fields(b[..., 4:8], 4, 1) + 16 * _fields(b[..., 2:4], 2, 1) - 32
    return _centred(_LEVELS[_fields(b[..., 8:], 4, 16)], _half(b, 0) * steps, 0)


def _q4_0(b: Array) -> Parts:
    return _centred(_fields(b[..., 2:], 4, 16), _half(b, 0), 8)


def _q4_1(b: Array) -> Parts:
    return Parts(_fields(b[..., 4:], 4, 16), _half(b, 0), _half(b, 2))


def _q5_0(b: Array) -> Parts:
    return _centred(_five_bits(b, 2), _half(b, 0), 16)


def _q5_1(b: Array) -> Parts:
    return Parts(_five_bits(b, 4), _half(b, 0), _half(b, 2))


def _q8_0(b: Array) -> Parts:
    return _centred(b[..., 2:].view(np.int8), _half(b, 0), 0)


def _q4_k(b: Array) -> Parts:
    return _six_bit_scales(b, _fields(b[..., 16:], 4, 32))


def _iq4_nl(b: Array) -> Parts:
    return _centred(_LEVELS[_fields(b[..., 2:], 4, 16)], _half(b, 0), 0)


def _q4_f32(b: Array) -> Parts:
    return _centred(_fields(b[..., 4:], 4, 16), _single(b), 8)


def _q8_f32(b: Array) -> Parts:
    return _centred(b[..., 4:].view(np.int8), _single(b), 0)


GGUF_FORMATS = {
    "q4_0": Format(1, 32, 18, ((2, 18), (0, 2)), (0,), _q4_0),
    "q4_1": Format(2, 32, 20, ((4, 20), (0, 4)), (0, 2), _q4_1),
    "q5_0": Format(3, 32, 22, ((6, 22), (2, 6), (0, 2)), (0,), _q5_0),
    "q5_1": Format(4, 32, 24, ((8, 24), (4, 8), (0, 4)), (0, 2), _q5_1),
    "q8_0": Format(5, 32, 34, ((2, 34), (0, 2)), (0,), _q8_0),
    "iq4_nl": Format(6, 32, 18, ((2, 18), (0, 2)), (0,), _iq4_nl),
    "q2_k": Format(7, 256, 84, ((16, 80), (0, 16), (80, 84)), (80, 82), _q2_k),
    "q3_k": Format(8, 256, 110, ((0, 96), (96, 108), (108, 110)), (108,), _q3_k),
    "q4_k": Format(9, 256, 144, ((0, 144),), (0, 2), _q4_k),
    "q5_k": Format(10, 256, 176, ((0, 176),), (0, 2), _q5_k),
    "q6_k": Format(11, 256, 210, ((0, 208), (208, 210)), (208,), _q6_k),
    "iq4_xs": Format(12, 256, 136, ((8, 136), (0, 8)), (0,), _iq4_xs),
}
FORMATS = {
    **GGUF_FORMATS,
    # These are Q4_0 and Q8_0 with a float32 scale, as ONNX models have.
    "q4_f32": Format(13, 32, 20, ((4, 20), (0, 4)), (0,), _q4_f32, "float32"),
    "q8_f32": Format(14, 32, 36, ((4, 36), (0, 4)), (0,), _q8_f32, "float32"),
}


def checked(name: str, shape: tuple[int, ...], op: str) -> Format:
    """The format of that name, if it can hold a weight of this shape."""
    if name not in FORMATS:
        raise ArgumentError(
            f"{op}: {name!r} is no block format here; they are {', '.join(FORMATS)}"
        )
    if len(shape) != 2 or min(shape) < 1 or shape[1] % FORMATS[name].weights:
        raise ShapeError(
            f"{op}: a weight in {name} is [out, in], where in is a multiple of "
            f"{FORMATS[name].weights}; got {list(shape)}"
        )
    return FORMATS[name]


def block_bytes(name: str, shape: tuple[int, ...]) -> int:
    return shape[0] * shape[1] // FORMATS[name].weights * FORMATS[name].nbytes

"""ggml's block formats: each one's fields, what they mean, and how a row lies on the device.

A block's fields are not aligned, so a row is stored as planes: some fields of all its blocks, then
the next fields. That takes no more room, and lets `blocks.glsl` load 16 bytes at a time. The
decoders here are the ops' float64 reference. Fields have the names of ggml's structs.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lapilli.base.errors import ArgumentError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import Array
from lapilli.engine.lowering.target import Target
from lapilli.ops.quantized.code_books import grid, shared_bytes

GROUP = 32  # weights; each format's block has one such group, or eight
_IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_MXFP4_LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_HALF, _FLOAT = "(1,)f2", "(1,)f4"  # with an axis, along which they broadcast over a block


class Decoded(NamedTuple):
    """A weight is `scale * quant + offset`. The last two have one value for each run of quants."""

    quants: Array
    scales: Array
    offsets: Array


Decoder = Callable[[Array], Decoded]  # takes an array of a format's structs


class Format(NamedTuple):
    """A block format. `blocks` are bytes as GGUF stores them, and `words` as the device does."""

    code: int  # as in blocks.glsl
    weights: int  # in a block
    struct: np.dtype[np.void]
    planes: Sequence[str]  # each names one field, or several neighbours
    decode: Decoder
    # Stores a scale in each struct, for a format whose scales are not floating fields.
    store_scales: Callable[[Array, Array], None] | None = None

    @property
    def nbytes(self) -> int:
        return self.struct.itemsize

    def words(self, width: int) -> int:
        """Return the length on the device of a row of `width` weights."""
        return 4 * ceil_div(width // self.weights * self.nbytes, 16)

    def laid_out(self, blocks: Array) -> Array:
        """Rearrange blocks `[rows, count, nbytes]` into the device's words."""
        rows, count, _ = blocks.shape
        words = np.zeros((rows, self.words(count * self.weights)), np.int32)
        for span, plane in self._planes_of(words, count):
            # As one opaque element each, NumPy moves a whole field at a time.
            opaque = f"V{span.stop - span.start}"
            plane.view(opaque)[...] = blocks[..., span].view(opaque)[..., 0]
        return words

    def blocks(self, words: Array, width: int) -> Array:
        """Undo `laid_out`."""
        count = width // self.weights
        blocks = np.empty((len(words), count, self.nbytes), np.uint8)
        for span, plane in self._planes_of(np.ascontiguousarray(words), count):
            blocks[..., span] = plane.reshape(blocks[..., span].shape)
        return blocks

    def values(self, words: Array, width: int) -> tuple[Array, Array]:
        """Return the weights in float64, and `|scale * quant| + |offset|` for each."""
        quants, scales, offsets = self.decode(self.blocks(words, width).view(self.struct)[..., 0])
        runs = quants.reshape(*scales.shape, self.weights // scales.shape[-1]) * scales[..., None]
        value, magnitude = runs + offsets[..., None], np.abs(runs) + np.abs(offsets)[..., None]
        return value.reshape(len(words), width), magnitude.reshape(len(words), width)

    def pieces(self, words: Array, width: int) -> Iterator[tuple[Array, Array]]:
        """Yield `values` for a few rows at a time, so that a large weight's fit in memory."""
        for part in np.array_split(words, 1 + len(words) * width // 2**22):
            yield self.values(part, width)

    def random_blocks(self, rows: int, width: int, deviation: float = 1.0) -> Array:
        """Return seeded blocks of random bits, whose weights have about this standard deviation."""
        random = np.random.default_rng(self.code)
        shape = (rows, width // self.weights, 1)
        blocks = np.frombuffer(random.bytes(shape[0] * shape[1] * self.nbytes), np.uint8)
        blocks = blocks.reshape(*shape[:2], self.nbytes).copy()
        structs = blocks.view(self.struct)[..., 0]

        def draw(size: float) -> Array:
            return np.asarray(
                size * random.uniform(0.5, 1.5, shape) * random.choice([-1, 1], shape)
            )

        def draw_scales(size: float) -> None:
            if self.store_scales:
                self.store_scales(structs, draw(size))
            for name in self.struct.names or ():
                if self.struct[name].base.kind == "f":
                    structs[name] = draw(size)

        draw_scales(1.0)
        draw_scales(deviation / self.values(self.laid_out(blocks[:4]), width)[0].std())
        return blocks

    def _planes_of(self, words: Array, count: int) -> Iterator[tuple[slice, Array]]:
        """Yield the bytes of a block that each plane holds, and that plane of all the rows."""
        start, fields = 0, self.struct.fields
        assert fields is not None
        for names in map(str.split, self.planes):
            offset, size = fields[names[0]][1], sum(self.struct[name].itemsize for name in names)
            yield (
                slice(offset, offset + size),
                words.view(np.uint8)[:, start : start + count * size],
            )
            start += count * size


FORMATS: dict[str, Format] = {}


def _format(
    code: int,
    weights: int,
    planes: Sequence[str],
    store_scales: Callable[[Array, Array], None] | None = None,
    **fields: str,
) -> Callable[[Decoder], Decoder]:
    """Declare the format that a decoder is named for. `fields` are dtypes, in GGUF's order."""

    def declare(decode: Decoder) -> Decoder:
        struct = np.dtype(list(fields.items()))
        name = decode.__name__.removeprefix("_")
        FORMATS[name] = Format(code, weights, struct, planes, decode, store_scales)
        return decode

    return declare


def _wide(field: Array) -> Array:
    return np.asarray(field, np.float64)


def _bit_fields(data: Array, bits: int, run: int) -> Array:
    """Split bytes into fields. In each `run` bytes the lowest bits of all come first, and so on."""
    runs = data.reshape(*data.shape[:-1], data.shape[-1] // run, 1, run)
    fields = (runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]) & (2**bits - 1)
    return np.asarray(fields, np.int16).reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def _centred(quants: Array, scales: Array, zero_point: int = 0) -> Decoded:
    return Decoded(quants, scales, -zero_point * scales)


@_format(1, 32, ["qs", "d"], d=_HALF, qs="16u1")
def _q4_0(block: Array) -> Decoded:
    return _centred(_bit_fields(block["qs"], 4, 16), _wide(block["d"]), 8)


@_format(2, 32, ["qs", "d m"], d=_HALF, m=_HALF, qs="16u1")
def _q4_1(block: Array) -> Decoded:
    return Decoded(_bit_fields(block["qs"], 4, 16), _wide(block["d"]), _wide(block["m"]))


def _q5_quants(block: Array) -> Array:
    return np.asarray(_bit_fields(block["qs"], 4, 16) + 16 * _bit_fields(block["qh"], 1, 1))


@_format(3, 32, ["qs", "qh", "d"], d=_HALF, qh="4u1", qs="16u1")
def _q5_0(block: Array) -> Decoded:
    return _centred(_q5_quants(block), _wide(block["d"]), 16)


@_format(4, 32, ["qs", "qh", "d m"], d=_HALF, m=_HALF, qh="4u1", qs="16u1")
def _q5_1(block: Array) -> Decoded:
    return Decoded(_q5_quants(block), _wide(block["d"]), _wide(block["m"]))


@_format(5, 32, ["qs", "d"], d=_HALF, qs="32i1")
def _q8_0(block: Array) -> Decoded:
    return _centred(block["qs"], _wide(block["d"]))


@_format(6, 32, ["qs", "d"], d=_HALF, qs="16u1")
def _iq4_nl(block: Array) -> Decoded:
    return _centred(_IQ4_LEVELS[_bit_fields(block["qs"], 4, 16)], _wide(block["d"]))


@_format(7, 256, ["qs", "scales", "d dmin"], scales="16u1", qs="64u1", d=_HALF, dmin=_HALF)
def _q2_k(block: Array) -> Decoded:
    scales = _wide(block["d"]) * (block["scales"] & 15)
    minima = _wide(block["dmin"]) * (block["scales"] >> 4)
    return Decoded(_bit_fields(block["qs"], 2, 32), scales, -minima)


@_format(8, 256, ["hmask qs", "scales", "d"], hmask="32u1", qs="64u1", scales="12u1", d=_HALF)
def _q3_k(block: Array) -> Decoded:
    low, high = np.split(block["scales"], [8], -1)
    scales = _bit_fields(low, 4, 8) + 16 * _bit_fields(high, 2, 4) - 32
    quants = _bit_fields(block["qs"], 2, 32) + 4 * _bit_fields(block["hmask"], 1, 32)
    return _centred(quants, _wide(block["d"]) * scales, 4)


def _with_six_bit_scales(block: Array, quants: Array) -> Decoded:
    """The last four groups' scales and minima have their high bits above the first four's."""
    first_scales, first_minima, nibbles = np.split(block["scales"], 3, -1)
    scales = np.concatenate([first_scales & 63, (nibbles & 15) | (first_scales >> 6 << 4)], -1)
    minima = np.concatenate([first_minima & 63, (nibbles >> 4) | (first_minima >> 6 << 4)], -1)
    return Decoded(quants, _wide(block["d"]) * scales, -_wide(block["dmin"]) * minima)


@_format(9, 256, ["d dmin scales qs"], d=_HALF, dmin=_HALF, scales="12u1", qs="128u1")
def _q4_k(block: Array) -> Decoded:
    return _with_six_bit_scales(block, _bit_fields(block["qs"], 4, 32))


@_format(
    10, 256, ["d dmin scales qh qs"], d=_HALF, dmin=_HALF, scales="12u1", qh="32u1", qs="128u1"
)
def _q5_k(block: Array) -> Decoded:
    quants = _bit_fields(block["qs"], 4, 32) + 16 * _bit_fields(block["qh"], 1, 32)
    return _with_six_bit_scales(block, quants)


@_format(11, 256, ["ql qh scales", "d"], ql="128u1", qh="64u1", scales="16i1", d=_HALF)
def _q6_k(block: Array) -> Decoded:
    quants = _bit_fields(block["ql"], 4, 64) + 16 * _bit_fields(block["qh"], 2, 32)
    return _centred(quants, _wide(block["d"]) * block["scales"], 32)


@_format(
    12, 256, ["qs", "d scales_h scales_l"], d=_HALF, scales_h="2u1", scales_l="4u1", qs="128u1"
)
def _iq4_xs(block: Array) -> Decoded:
    scales = _bit_fields(block["scales_l"], 4, 1) + 16 * _bit_fields(block["scales_h"], 2, 1) - 32
    return _centred(_IQ4_LEVELS[_bit_fields(block["qs"], 4, 16)], _wide(block["d"]) * scales)


def _store_exponent(block: Array, scales: Array) -> None:
    block["e"] = np.round(np.log2(np.abs(scales))) + 127


@_format(15, 32, ["qs", "e"], _store_exponent, e="(1,)u1", qs="16u1")
def _mxfp4(block: Array) -> Decoded:
    return _centred(_MXFP4_LEVELS[_bit_fields(block["qs"], 4, 16)], 2 ** (_wide(block["e"]) - 127))


def _fields_of_words(words: Array, bits: int) -> Array:
    """Return the four lowest fields of each word, in order, along the last axis."""
    fields = (words[..., None] >> (bits * np.arange(4))) & (2**bits - 1)
    return np.asarray(fields).reshape(*words.shape[:-1], 4 * words.shape[-1])


def _iq1(indices: Array, moves_down: Array, scales: Array) -> Decoded:
    """Each entry's 8 weights are moved up or down by an eighth."""
    quants = grid("iq1_s")[indices] + np.where(moves_down, -0.125, 0.125)[..., None]
    return _centred(quants, scales)


@_format(16, 256, ["qs", "qh", "d"], d=_HALF, qs="32u1", qh="8u2")
def _iq1_s(block: Array) -> Decoded:
    qh = block["qh"]
    indices = block["qs"] + 256 * _fields_of_words(qh, 3)
    return _iq1(indices, (qh >> 15).repeat(4, -1), _wide(block["d"]) * (2 * ((qh >> 12) & 7) + 1))


def _store_d_in_nibbles(block: Array, scales: Array) -> None:
    nibbles = _fields_of_words(scales.astype(np.float16).view(np.uint16), 4)
    block["scales"] = (block["scales"] & 0x0FFF) | (nibbles << 12)


@_format(17, 256, ["qs", "qh", "scales"], _store_d_in_nibbles, qs="32u1", qh="16u1", scales="4u2")
def _iq1_m(block: Array) -> Decoded:
    qh, scales = _bit_fields(block["qh"], 4, 1), block["scales"]
    d = ((scales >> 12) << (4 * np.arange(4))).sum(-1, keepdims=True).astype(np.uint16)
    steps = 2 * _fields_of_words(scales, 3) + 1
    return _iq1(block["qs"] + 256 * (qh & 7), qh >> 3, _wide(d.view(np.float16)) * steps)


def _signed_entries(name: str, indices: Array, signs: Array, scales: Array) -> Decoded:
    """Look up magnitudes in a format's code book. `signs` has a byte for each 8 of them."""
    negative = _bit_fields(signs.astype(np.uint8), 1, 1)
    return _centred(grid(name)[indices].reshape(negative.shape) * (1 - 2 * negative), scales)


def _with_parity(signs: Array) -> Array:
    """Add the eighth sign to each seven, which makes the number of minuses even."""
    parity = sum(signs >> bit for bit in range(7)) & 1
    return np.asarray(signs | (parity << 7))


def _iq2_scales(block: Array, nibbles: Array) -> Array:
    return np.asarray(_wide(block["d"]) * (nibbles + 0.5) / 4)


@_format(18, 256, ["qs", "d"], d=_HALF, qs="(8,2)u4")
def _iq2_xxs(block: Array) -> Decoded:
    indices, signs_and_scale = np.moveaxis(block["qs"], -1, 0)
    signs = _with_parity(_fields_of_words(signs_and_scale, 7))
    scales = _iq2_scales(block, signs_and_scale >> 28)
    return _signed_entries("iq2_xxs", _fields_of_words(indices, 8), signs, scales)


@_format(19, 256, ["qs", "scales", "d"], d=_HALF, qs="32u2", scales="8u1")
def _iq2_xs(block: Array) -> Decoded:
    scales = _iq2_scales(block, _bit_fields(block["scales"], 4, 1))
    return _signed_entries("iq2_xs", block["qs"] & 511, _with_parity(block["qs"] >> 9), scales)


@_format(
    20,
    256,
    ["qs", "signs", "qh", "scales", "d"],
    d=_HALF,
    qs="32u1",
    signs="32u1",
    qh="8u1",
    scales="8u1",
)
def _iq2_s(block: Array) -> Decoded:
    indices = block["qs"] + 256 * _bit_fields(block["qh"], 2, 1)
    scales = _iq2_scales(block, _bit_fields(block["scales"], 4, 1))
    return _signed_entries("iq2_s", indices, block["signs"], scales)


@_format(21, 256, ["qs", "scales_and_signs", "d"], d=_HALF, qs="64u1", scales_and_signs="8u4")
def _iq3_xxs(block: Array) -> Decoded:
    signs = _with_parity(_fields_of_words(block["scales_and_signs"], 7))
    scales = _wide(block["d"]) * ((block["scales_and_signs"] >> 28) + 0.5) / 2
    return _signed_entries("iq3_xxs", block["qs"], signs, scales)


@_format(
    22,
    256,
    ["qs", "signs", "qh", "scales", "d"],
    d=_HALF,
    qs="64u1",
    qh="8u1",
    signs="32u1",
    scales="4u1",
)
def _iq3_s(block: Array) -> Decoded:
    indices = block["qs"] + 256 * _bit_fields(block["qh"], 1, 1)
    scales = _wide(block["d"]) * (2 * _bit_fields(block["scales"], 4, 1) + 1)
    return _signed_entries("iq3_s", indices, block["signs"], scales)


GGUF_FORMATS = dict(FORMATS)
# The last two are Q4_0 and Q8_0 with a float32 scale, as ONNX models have.
FORMATS["q4_f32"] = Format(13, 32, np.dtype([("d", _FLOAT), ("qs", "16u1")]), ["qs", "d"], _q4_0)
FORMATS["q8_f32"] = Format(14, 32, np.dtype([("d", _FLOAT), ("qs", "32i1")]), ["qs", "d"], _q8_0)


def kernel_settings(target: Target, *names: str) -> tuple[dict[str, int], dict[str, str]]:
    """Return the constants and the defines with which `blocks.glsl` decodes a kernel's weights.

    Each weight has a format's name, which is empty if it is not quantised.
    """
    codes = (FORMATS[name].code if name else 0 for name in names)
    constants = dict(zip(("FORMAT", "FORMAT1", "FORMAT2"), codes, strict=False))
    if not any(map(shared_bytes, names)):
        return constants, {}
    return constants | {"SELECTS_ENTRIES": target.processor is not None}, {"CODE_BOOKS": "1"}


def checked(name: str, shape: tuple[int, ...], op: str) -> Format:
    """Return the format of that name, if it can hold a weight of this shape."""
    if name not in FORMATS:
        raise ArgumentError(
            f"{op}: {name!r} is no block format here; they are {', '.join(FORMATS)}"
        )
    if len(shape) != 2 or min(shape) < 1 or shape[1] % FORMATS[name].weights:
        raise ShapeError(
            f"{op}: a weight in {name} is [out, in], where in is a multiple of "
            f"{FORMATS[name].weights}; got {list(shape)}"
            + "; reshape a stack of experts to [experts * out, in]"
            * (len(shape) == 3)
        )
    return FORMATS[name]


def block_bytes(name: str, shape: tuple[int, ...]) -> int:
    return shape[0] * shape[1] // FORMATS[name].weights * FORMATS[name].nbytes

"""GGUF files: their metadata, and where each tensor lies. Every count and extent is checked.

The `gguf` package's reader makes an array of each string, and takes seconds over a vocabulary.
"""

import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from lapilli.base.errors import FormatError, UnsupportedError
from lapilli.base.integers import aligned
from lapilli.io.stored import Extent
from lapilli.ops.quantized.formats import GGUF_FORMATS

# By ggml's numbers. Those that Lapilli cannot read are here to be refused by name.
_NAMES = (
    "float32 float16 q4_0 q4_1 ? ? q5_0 q5_1 q8_0 q8_1 q2_k q3_k q4_k q5_k q6_k q8_k iq2_xxs "
    "iq2_xs iq3_xxs iq1_s iq4_nl iq3_s iq2_s iq4_xs i8 i16 i32 i64 f64 iq1_m bfloat16 ? ? ? "
    "tq1_0 tq2_0 ? ? ? mxfp4 nvfp4 q1_0 q2_0 float8_e4m3fn"
)
_TYPES = dict(enumerate(_NAMES.split()))
_FLOATS = ("float32", "float16", "bfloat16", "float8_e4m3fn")
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MOST_HEADER_BYTES, _MOST_ITEMS, _DEEPEST = 2**27, 2**21, 4
_SHORT_TEXT_BYTES = 64
_FOREIGN = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, as PyTorch saves",
    b"<": "a web page, so the download went wrong",
    **dict.fromkeys((b"lmgg", b"fmgg", b"tjgg"), "in GGML's format from before GGUF"),
}


class Contents(NamedTuple):
    metadata: dict[str, Any]  # an array of numbers is a NumPy array, and any other a list
    extents: dict[str, Extent]


def read_header(path: Path, file: BinaryIO) -> Contents:
    opening = file.read(32)
    if not opening.startswith(b"GGUF"):
        raise _not_gguf(path, opening)
    return _Reader(path, file).contents()


def _not_gguf(path: Path, opening: bytes) -> FormatError:
    if b"GGUF".startswith(opening):
        return FormatError(f"{path} is cut short: it has only {len(opening)} bytes")
    kind = next((kind for start, kind in _FOREIGN.items() if opening.startswith(start)), None)
    if opening[8:10] == b'{"':
        kind = "a safetensors file; give the folder that holds it and its config.json"
    found = f"it is {kind}" if kind else f"it starts with {opening[:8]!r}"
    return FormatError(f"{path} is not a GGUF file: {found}")


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._items = path, file, 0
        self._size, self._at = file.seek(0, os.SEEK_END), file.seek(4)

    def contents(self) -> Contents:
        version = self._number("I")
        if version not in (2, 3):
            swapped = version in (2 << 24, 3 << 24)
            found = "big-endian" if swapped else f"damaged, or of GGUF's version {version}"
            raise FormatError(f"{self._path} is {found}; Lapilli reads little-endian 2 and 3")
        tensor_count, key_count = self._count(), self._count()
        metadata = self._named(
            [(self._text(), self._value(self._number("I"))) for _ in range(key_count)]
        )
        entries = self._named([(self._text(), self._entry()) for _ in range(tensor_count)])
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
            raise self._damaged(f"its alignment is {alignment!r:.40}")
        start = aligned(self._at, alignment)
        tensors = {name: self._tensor(name, start, *entry) for name, entry in entries.items()}
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
            if tensor.offset != aligned(start, alignment):
                raise self._damaged(f"the tensor {name!r:.80} is not where the one before it ends")
            start = tensor.offset + tensor.nbytes
        if tensors and start > self._size:
            raise FormatError(f"{self._path} is cut short: it has {self._size} of {start} bytes")
        return Contents(metadata, tensors)

    def _entry(self) -> tuple[tuple[int, ...], int, int]:
        rank = self._number("I")
        if not 1 <= rank <= 4:
            raise self._damaged(f"a tensor has {rank} axes")
        sizes = [self._number("Q") for _ in range(rank)]
        return tuple(reversed(sizes)), self._number("I"), self._number("Q")

    def _tensor(
        self, name: str, start: int, shape: tuple[int, ...], code: int, offset: int
    ) -> Extent:
        kind = _TYPES.get(code, "?")
        if kind == "?":
            raise self._damaged(f"the tensor {name!r:.80} has the unknown type {code}")
        if kind not in GGUF_FORMATS and kind not in _FLOATS:
            known = ", ".join(name.upper() for name in (*GGUF_FORMATS, *_FLOATS))
            raise UnsupportedError(
                f"{self._path}: {name!r:.80} is stored as {kind.upper()}; Lapilli reads {known}"
            )
        if 0 in shape or (kind in GGUF_FORMATS and shape[-1] % GGUF_FORMATS[kind].weights):
            raise self._damaged(f"the tensor {name!r:.80} in {kind} has the shape {list(shape)}")
        return Extent(kind, shape, start + offset)

    def _value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY or depth >= _DEEPEST:
            raise self._damaged(f"a value has the type {kind}")
        kind = self._number("I")
        if kind in _NUMBERS:
            dtype = np.dtype(f"<{_NUMBERS[kind]}")
            return np.frombuffer(self._take(self._number("Q") * dtype.itemsize), dtype)
        count = self._count()
        if kind == _STRING:
            return self._texts(count)
        return [self._value(kind, depth + 1) for _ in range(count)]

    def _texts(self, count: int) -> list[str]:
        """A vocabulary is most of a header, so its short strings skip the checks of `_take`.

        If the file ends among them, whatever is read next says so.
        """
        texts, read = [], self._file.read
        for _ in range(count):
            size = int.from_bytes(read(8), "little")
            if size <= _SHORT_TEXT_BYTES:
                texts.append(read(size).decode(errors="replace"))
            else:
                self._at = self._file.tell()
                texts.append(self._take(size).decode(errors="replace"))
        self._at = self._file.tell()
        return texts

    def _text(self) -> str:
        return self._take(_LENGTH.unpack(self._take(8))[0]).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _count(self) -> int:
        count: int = self._number("Q")
        self._items += count
        if self._items > _MOST_ITEMS:
            raise self._damaged(f"it claims {count} entries")
        return count

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > _MOST_HEADER_BYTES:
            raise self._damaged(f"a value at byte {start} claims {size} bytes")
        piece = self._file.read(size)
        if len(piece) < size:
            raise FormatError(
                f"{self._path} is cut short or damaged: its header goes on past its "
                f"{self._size} bytes"
            )
        return piece

    def _named(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(named := dict(pairs)) < len(pairs):
            raise self._damaged("two of its keys or tensors have one name")
        return named

    def _damaged(self, how: str) -> FormatError:
        return FormatError(f"{self._path} is damaged: {how}")

"""A tensor in a file, of which only the type and shape are known until it is read."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lapilli.base.errors import FormatError, UnsupportedError
from lapilli.engine.dtypes import Array
from lapilli.ops.quantized.formats import FORMATS

FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")
_COMPARED_BYTES = 2**20


def byte_size(type: str, shape: Sequence[int]) -> int:
    """The bytes of a tensor in a block format, or in one of NumPy's types."""
    if type in FORMATS:
        return math.prod(shape) // FORMATS[type].weights * FORMATS[type].nbytes
    return math.prod(shape) * np.dtype(type).itemsize


def random_blocks(format: str, rows: int, width: int) -> Array:
    """The bytes of a random weight whose products keep the size of their inputs."""
    return FORMATS[format].random_blocks(rows, width, width**-0.5)


class Extent(NamedTuple):
    """What a file's header says of a tensor."""

    type: str  # a block format, or the name of a NumPy type
    shape: tuple[int, ...]  # the outermost axis first, as in NumPy
    offset: int  # from the start of the file

    @property
    def nbytes(self) -> int:
        return byte_size(self.type, self.shape)


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor that is read on demand. Its methods give other such tensors, and read nothing."""

    name: str  # in its file, however it has been renamed since
    type: str  # a block format, or the name of a NumPy type
    shape: tuple[int, ...]
    read_rows: Callable[[int, int], Array]  # from a start to an end, along the first axis

    @property
    def nbytes(self) -> int:
        return byte_size(self.type, self.shape)

    @property
    def is_quantized(self) -> bool:
        return self.type in FORMATS

    def read(self) -> Array:
        """Its values, or for a block format a row of bytes for each row."""
        return self.read_rows(0, self.shape[0] if self.shape else 1)

    def read_floats(self) -> Array:
        if self.type not in FLOAT_TYPES:
            raise UnsupportedError(f"{self.name} is stored as {self.type}; expected floats")
        return self.read().astype(np.float32, copy=False)

    def rows(self, start: int, count: int) -> "StoredTensor":
        return replace(
            self,
            shape=(count, *self.shape[1:]),
            read_rows=lambda first, end: self.read_rows(start + first, start + end),
        )

    def reordered(self, order: Array) -> "StoredTensor":
        """The tensor whose row i is this one's row `order[i]`. It may be quantised."""

        def read_rows(start: int, end: int) -> Array:
            wanted = order[start:end]
            first = int(wanted.min())
            picked: Array = self.read_rows(first, int(wanted.max()) + 1)[wanted - first]
            return picked

        return replace(self, read_rows=read_rows)

    def mapped(
        self, function: Callable[[Array], Array], shape: tuple[int, ...] | None = None
    ) -> "StoredTensor":
        """The float32 tensor that `function` makes of this one's values, if need be in `shape`."""
        return StoredTensor(
            self.name,
            "float32",
            shape or self.shape,
            lambda start, end: function(self.read_floats())[start:end],
        )

    def equals(self, other: "StoredTensor") -> bool:
        """Whether both hold the same bytes. It reads only up to the first difference."""
        if (self.type, self.shape) != (other.type, other.shape) or not self.shape:
            return False
        count = self.shape[0]
        step = max(_COMPARED_BYTES * count // max(self.nbytes, 1), 1)
        spans = ((start, min(start + step, count)) for start in range(0, count, step))
        return self is other or all(
            self.read_rows(*span).tobytes() == other.read_rows(*span).tobytes() for span in spans
        )


def in_memory(name: str, values: Array) -> StoredTensor:
    return StoredTensor(name, values.dtype.name, values.shape, lambda start, end: values[start:end])


def concatenated(parts: Sequence[StoredTensor]) -> StoredTensor:
    """The rows of several unquantised tensors, one tensor after another."""
    first = parts[0]
    if any(part.shape != first.shape or not part.shape for part in parts):
        shapes = ", ".join(f"{part.name} {list(part.shape)}" for part in parts)
        raise FormatError(f"these tensors must have one shape: {shapes}")
    alike = all(part.type == first.type for part in parts)

    def read_rows(start: int, end: int) -> Array:
        return np.concatenate([p.read() if alike else p.read_floats() for p in parts])[start:end]

    shape = (first.shape[0] * len(parts), *first.shape[1:])
    return StoredTensor(first.name, first.type if alike else "float32", shape, read_rows)


class OpenFile:
    """A file that stays open for as long as one of its tensors can be read.

    So another file that is renamed over it goes unseen, and a write to it is an error. It is read
    and not mapped: a mapped file that is cut short ends the process, and its pages pile up.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.stream = path, path.open("rb")
        weakref.finalize(self, self.stream.close)
        self._lock, self._stamp = threading.Lock(), self._current_stamp()

    def tensor(self, name: str, extent: Extent) -> StoredTensor:
        type, shape, offset = extent
        row_bytes = extent.nbytes // max(shape[0], 1) if len(shape) > 1 else extent.nbytes

        def read_rows(start: int, end: int) -> Array:
            if len(shape) < 2:
                whole = self._read(offset, extent.nbytes)
                values = whole if type in FORMATS else whole.view(type).reshape(shape)
                return values[start:end] if shape and type not in FORMATS else values
            data = self._read(offset + start * row_bytes, (end - start) * row_bytes)
            if type in FORMATS:
                return data.reshape(end - start, *shape[1:-1], -1)
            return data.view(type).reshape(end - start, *shape[1:])

        return StoredTensor(name, type, shape, read_rows)

    def _read(self, offset: int, size: int) -> Array:
        data = np.empty(size, np.uint8)
        with self._lock:
            self.stream.seek(offset)
            count = self.stream.readinto(data.data)
        if count != size or self._current_stamp() != self._stamp:
            raise FormatError(f"{self.path} was written to while it loaded; load it again")
        return data

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns

"""The trace file's outer layer: a header, then checksummed frames that are only ever appended.

The header holds the length up to which the frames are whole. A writer that dies leaves that
length behind its last write, and a file that was cut is shorter than it, so the two can be told
apart. docs/trace-format.md has the layout.
"""

import hashlib
import io
import os
import shutil
import struct
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import IO

from lapilli.base.errors import FormatError
from lapilli.base.lru import Lru

MAGIC = b"\x89LPTRACE"
VERSION = 2  # the newest; a file says the oldest that can hold it
_HEADER = struct.Struct("<8sIIQ")  # magic, version, ending, committed length
_FRAME = struct.Struct("<4sQ")  # kind, size
_CHECKSUM = struct.Struct("<I")
_HEADER_BYTES = _HEADER.size + _CHECKSUM.size
_FRAME_BYTES = _FRAME.size + _CHECKSUM.size
_CHUNK = 2**20
_SPOOL_BYTES = 128 * 2**20
_REMEMBERED = 2**16
_loaded: "weakref.WeakSet[Container]" = weakref.WeakSet()  # those that hold a named file open


class Ending(IntEnum):
    UNFINISHED = 0  # the program is still running, or it died
    FINISHED = 1
    STOPPED = 2  # the program went on, but the recording could not


class FullError(Exception):
    """The next frame would take the file past its limit."""


@dataclass(frozen=True, eq=False, slots=True)
class Frame:
    """A frame of an open file. Other frames refer to it by its position."""

    container: "Container"
    kind: bytes
    position: int
    size: int
    checksum: int

    def read(self) -> bytes:
        data = self.container.read(self.position + _FRAME_BYTES, self.size)
        if zlib.crc32(data, _seed(self.kind, self.size)) != self.checksum:
            raise self.container.damaged(f"byte {self.position} on changed after it was opened")
        return data


class Container:
    """An open file of frames. It stays open while any of its frames is in use."""

    def __init__(self, file: IO[bytes], name: str, *, owned: bool = True) -> None:
        self.name = name
        self.length = _HEADER_BYTES
        self.version = 1
        self.limit: int | None = None
        self._file = file
        self._lock = threading.Lock()
        self._stored: Lru[bytes, Frame] = Lru(_REMEMBERED)
        if owned:
            self._own(file)

    @staticmethod
    def let_go_of(path: Path) -> None:
        """Have all that read from this file work on a copy. Windows cannot replace an open file."""
        with suppress(FileNotFoundError):
            status = path.stat()
            for container in list(_loaded):
                container.copy_if_reading(status)

    @staticmethod
    def scratch() -> "Container":
        """One without a name, which moves from memory to the temporary folder as it grows."""
        return Container(tempfile.SpooledTemporaryFile(_SPOOL_BYTES), "the recording")

    def append(self, kind: bytes, data: bytes | memoryview) -> Frame:
        size = len(data)
        if self.limit is not None and self.length + _FRAME_BYTES + size > self.limit:
            raise FullError
        frame = Frame(self, kind, self.length, size, zlib.crc32(data, _seed(kind, size)))
        self._write(self.length, _FRAME.pack(kind, size) + _CHECKSUM.pack(frame.checksum), data)
        self.length += _FRAME_BYTES + size
        return frame

    def store(self, kind: bytes, data: bytes | memoryview) -> Frame:
        """Append, unless an equal frame is there already."""
        key = kind + hashlib.sha256(data).digest()
        frame = self._stored.get(key)
        return frame or self._stored.put(key, self.append(kind, data))

    def commit(self, ending: Ending) -> None:
        """Make the frames so far a part of the file."""
        header = _HEADER.pack(MAGIC, self.version, ending, self.length)
        if ending == Ending.FINISHED:  # an interrupted append may have left a part of a frame
            self._file.truncate(self.length)
        self._write(0, header + _CHECKSUM.pack(zlib.crc32(header)))

    def rewind(self, length: int) -> None:
        """Drop what was appended past `length`. Nothing may be stored afterwards."""
        self.length = length
        self._file.truncate(length)

    def verify(self) -> Ending:
        """Check the header and every checksum of an existing file, a little at a time."""
        ending = self._read_header()
        if isinstance(self._file, io.BufferedReader):
            _loaded.add(self)
        for frame in self.frames():
            checksum, start = _seed(frame.kind, frame.size), frame.position + _FRAME_BYTES
            for done in range(0, frame.size, _CHUNK):
                chunk = self.read(start + done, min(_CHUNK, frame.size - done))
                checksum = zlib.crc32(chunk, checksum)
            if checksum != frame.checksum:
                raise self.damaged(f"the frame at byte {frame.position} fails its checksum")
        return ending

    def frames(self) -> Iterator[Frame]:
        position = _HEADER_BYTES
        while position < self.length:
            head = self.read(position, _FRAME_BYTES).ljust(_FRAME_BYTES, b"\0")
            kind, size = _FRAME.unpack_from(head)
            if position + _FRAME_BYTES + size > self.length:
                raise self.damaged(f"the frame at byte {position} runs past the end")
            yield Frame(self, kind, position, size, *_CHECKSUM.unpack_from(head, _FRAME.size))
            position += _FRAME_BYTES + size

    def read(self, position: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(position)
            return self._file.read(size)

    def damaged(self, how: str) -> FormatError:
        return FormatError(f"{self.name} is damaged: {how}")

    def _own(self, file: IO[bytes]) -> None:
        self._file = file
        weakref.finalize(self, file.close).atexit = False

    def copy_if_reading(self, status: os.stat_result) -> None:
        """Go on with a private copy if this container reads the file that has this status."""
        with self._lock:
            file = self._file
            if file.closed or not os.path.samestat(os.fstat(file.fileno()), status):
                return
            copy = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
            file.seek(0)
            shutil.copyfileobj(file, copy)
            self._own(copy)
            file.close()
            _loaded.discard(self)

    def _write(self, position: int, *pieces: bytes | memoryview) -> None:
        with self._lock:
            self._file.seek(position)
            for piece in pieces:
                rest = memoryview(piece)
                while rest:  # an unbuffered file may take less than it is given
                    rest = rest[self._file.write(rest) :]

    def _read_header(self) -> Ending:
        head = self.read(0, _HEADER_BYTES)
        if not head:
            raise FormatError(f"{self.name} is empty: it was cut short, or is not a Lapilli trace")
        if not MAGIC.startswith(head[: len(MAGIC)]):
            raise FormatError(f"{self.name} is not a Lapilli trace: it starts with {head[:8]!r}")
        if len(head) < _HEADER_BYTES:
            raise FormatError(f"{self.name} is cut short: it ends inside its header")
        _, version, ending, self.length = _HEADER.unpack_from(head)
        if _CHECKSUM.pack(zlib.crc32(head[: _HEADER.size])) != head[_HEADER.size :]:
            raise self.damaged("its header fails its checksum")
        if version > VERSION:
            raise FormatError(
                f"{self.name} is from a newer Lapilli: its format is version {version}, and this "
                f"release reads up to {VERSION}; upgrade Lapilli"
            )
        if version < 1 or ending > max(Ending) or self.length < _HEADER_BYTES:
            raise self.damaged("its header makes no sense")
        size = self._file.seek(0, os.SEEK_END)
        if size < self.length:
            raise FormatError(f"{self.name} is cut short: it has {size} of {self.length} bytes")
        if size > self.length and ending == Ending.FINISHED:
            raise self.damaged(f"{size - self.length} bytes follow its end")
        return Ending(ending)


def _seed(kind: bytes, size: int) -> int:
    return zlib.crc32(_FRAME.pack(kind, size))

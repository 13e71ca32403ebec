"""Files that appear whole or not at all, and a cache folder made of them."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_DIGEST_BYTES = hashlib.sha256().digest_size


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, and take its place only if the block ends well."""
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        with path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()
    partial = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:12]}.part")
    try:
        try:
            file = partial.open("w+b")
        except OSError as error:
            raise type(error)(error.errno, error.strerror, str(path)) from None
        with file:
            with suppress(OSError):  # a private file stays private
                shutil.copymode(target, partial)
            yield file
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


class BlobCache:
    """Checksummed files that many processes may share. Any failure is a miss, never an error."""

    def __init__(self, folder: Path, capacity: int = 2048) -> None:
        self._folder = folder
        self._capacity = capacity

    def get(self, key: str) -> bytes | None:
        try:
            entry = (self._folder / key).read_bytes()
        except OSError:
            return None
        digest, data = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        return data if hashlib.sha256(data).digest() == digest else None

    def put(self, key: str, data: bytes) -> None:
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(self._folder / key) as file:
                file.write(hashlib.sha256(data).digest() + data)
            self._evict()

    def _evict(self) -> None:
        entries = list(self._folder.iterdir())
        if len(entries) > self._capacity:
            entries.sort(key=lambda entry: entry.stat().st_mtime)
            for entry in entries[: len(entries) - self._capacity]:
                entry.unlink(missing_ok=True)

"""Values stored as changes to an earlier array, so that a cache costs only its new rows."""

import struct
from dataclasses import dataclass

import numpy as np

from lapilli.trace.format.container import Container, Frame

PATCH = b"PTCH"
VERSION = 2  # of the format, which a file has only once it holds a patch
_HEAD = struct.Struct("<QI")  # the earlier array's position, and the number of runs
_LEAST_BYTES = 4096
_GAP = 16  # bytes; runs that are nearer than this are cheaper as one


@dataclass(frozen=True, eq=False, slots=True)
class Patched:
    """It stands wherever a frame of values does."""

    frame: Frame
    base: "Frame | Patched"
    size: int

    def chain(self) -> tuple[Frame, list["Patched"]]:
        """The whole array that it goes back to, and the patches since, the oldest first."""
        link: Frame | Patched = self
        patches = []
        while isinstance(link, Patched):
            patches.append(link)
            link = link.base
        return link, patches[::-1]

    def read(self) -> bytes:
        whole, patches = self.chain()
        data = bytearray(whole.read())
        for patch in patches:
            changes = patch.frame.read()
            runs = runs_of(changes, self.size)
            at = _HEAD.size + 8 * len(runs)
            for start, length in runs:
                data[start : start + length] = changes[at : at + length]
                at += length
        return bytes(data)


Values = Frame | Patched


def frame_of(values: Values) -> Frame:
    return values.frame if isinstance(values, Patched) else values


def base_position(changes: bytes) -> int:
    if len(changes) < _HEAD.size:
        raise ValueError("a patch has no head")
    return int(_HEAD.unpack_from(changes)[0])


def runs_of(changes: bytes, size: int) -> list[list[int]]:
    """The start and the length of each run, if they fit an array of `size` bytes."""
    count = _HEAD.unpack_from(changes)[1]
    runs = np.frombuffer(changes, "<u4", 2 * count, _HEAD.size).reshape(count, 2).astype(np.int64)
    if (runs.sum(1) > size).any() or _HEAD.size + 8 * count + runs[:, 1].sum() != len(changes):
        raise ValueError("a patch does not fit its array")
    return list(runs.tolist())


def stored_after(base: Values, data: memoryview) -> Values | None:
    """`data` as a patch beside `base`, or None if that saves little."""
    if base.size != len(data) or base.size < _LEAST_BYTES:
        return None
    changed = np.flatnonzero(np.frombuffer(base.read(), np.uint8) != np.frombuffer(data, np.uint8))
    if not changed.size:
        return base
    if changed.size > base.size // 4:
        return None
    cuts = np.flatnonzero(np.diff(changed) > _GAP)
    starts, ends = changed[np.r_[0, cuts + 1]], changed[np.r_[cuts, -1]] + 1
    if 8 * len(starts) + (ends - starts).sum() > base.size // 2:
        return None
    runs = np.stack([starts, ends - starts], 1).astype("<u4").tobytes()
    pieces = [data[start:end] for start, end in zip(starts, ends, strict=True)]
    changes = b"".join([_HEAD.pack(0, len(starts)), runs, *pieces])
    return Patched(
        append(frame_of(base).container, frame_of(base).position, changes), base, base.size
    )


def append(container: Container, base: int, changes: bytes) -> Frame:
    container.version = max(container.version, VERSION)
    return container.store(PATCH, struct.pack("<Q", base) + changes[8:])

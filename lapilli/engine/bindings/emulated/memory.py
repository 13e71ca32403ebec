"""The memory that invocations have in common, buffers and shared variables, and pointers to it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from lapilli.engine.bindings.emulated import atomics, races
from lapilli.engine.bindings.emulated.lanes import Lanes, MemoryName
from lapilli.engine.bindings.emulated.poison import DEFAULT_POISON
from lapilli.engine.bindings.emulated.races import (
    ATOMIC,
    ATOMIC_STORE,
    ELEMENT_STORE,
    READ,
    VERBS,
    WRITE,
    Access,
    AccessLog,
)
from lapilli.engine.bindings.emulated.spirv import UnknownInstructionError
from lapilli.engine.bindings.emulated.traffic import BANK_ROW, Traffic
from lapilli.engine.bindings.emulated.values import Array, Type, Value

# Every memory has this many bytes behind its end. An access that is out of range goes there, so
# that it harms nothing.
SPARE_BYTES = 32
_WORD = np.dtype(np.uint32)


class Memory(ABC):
    """The bytes behind one variable. `size` of them are in range for each invocation."""

    noun: str

    def __init__(self, lanes: Lanes, name: MemoryName) -> None:
        self.lanes, self.name = lanes, name
        self.size = 0
        self.logs: Sequence[AccessLog] = ()
        self.traffic: Traffic | None = None
        self.release()

    def release(self) -> None:
        self.data: Array = np.empty(0, np.uint8)

    def access(
        self, place: int, kind: str, by: Array, offsets: Array, nbytes: int, tag: int = 0
    ) -> Array:
        """Check, log and count an access by the lanes `by`, and give its addresses in `data`."""
        if offsets.max() + nbytes > self.size:
            return self._access_out_of_range(place, kind, by, offsets, nbytes, tag)
        lanes = self.lanes
        addresses = self._locate(place, kind, by, offsets, nbytes)
        if self.logs or self.traffic:
            site = (*lanes.calls, place)
            access = Access(kind, site, self.name, addresses, nbytes, by + lanes.first, tag)
            for log in self.logs:
                log.add(access)
            if self.traffic:
                self.traffic.count(lanes, access)
        return addresses

    def _access_out_of_range(
        self, place: int, kind: str, by: Array, offsets: Array, nbytes: int, tag: int
    ) -> Array:
        inside = offsets + nbytes <= self.size
        entry = inside.argmin()
        text = f"{VERBS[kind]} byte {offsets[entry]} of {{memory}}, which has {self.size}"
        self.lanes.flag(f"{self.noun} {kind} out of range", place, by[entry], text, self.name)
        addresses = np.full(len(offsets), len(self.data) - SPARE_BYTES)
        if inside.any():
            addresses[inside] = self.access(place, kind, by[inside], offsets[inside], nbytes, tag)
        return addresses

    @abstractmethod
    def _locate(self, place: int, kind: str, by: Array, offsets: Array, nbytes: int) -> Array:
        """Turn offsets that are in range into addresses in `data`."""


class BufferMemory(Memory):
    noun = "buffer"

    def bind(self, data: Array, start: int, size: int, *, writable: bool) -> None:
        self.data, self.size = data, size
        self._start, self._writable = start, writable

    def _locate(self, place: int, kind: str, by: Array, offsets: Array, nbytes: int) -> Array:
        if kind != READ and not self._writable:
            text = f"{VERBS[kind]} {{memory}}"
            self.lanes.flag("write to an input", place, by[0], text, self.name)
            return np.full(len(offsets), len(self.data) - SPARE_BYTES)
        return offsets + self._start

    def log_element_store(self, place: int, by: Array, offsets: Array, nbytes: int) -> None:
        """Only log it. The atomics that make the store are checked and counted by themselves."""
        site, addresses = (*self.lanes.calls, place), offsets + self._start
        access = Access(ELEMENT_STORE, site, self.name, addresses, nbytes, by + self.lanes.first)
        for log in self.logs:
            log.add(access)


class SharedMemory(Memory):
    """Each workgroup of a batch has its own copy, which starts at the first bank."""

    noun = "shared memory"

    def __init__(self, lanes: Lanes, name: MemoryName, type: Type, scopes: Sequence[int]) -> None:
        super().__init__(lanes, name)
        self.size, self._scopes = type.size, scopes
        self._pitch = type.size + -type.size % BANK_ROW
        self._unit = _narrowest_scalar(type)

    def release(self) -> None:
        super().release()
        self._written: Array = np.empty(0, bool)

    def start_batch(self) -> None:
        nbytes = self.lanes.workgroups * self._pitch + SPARE_BYTES
        self.data = np.full(nbytes, DEFAULT_POISON.byte, np.uint8)
        self._written = np.zeros(len(self.data) // self._unit, bool)
        self.logs = races.logs_for(self.lanes, self._scopes)

    def _locate(self, place: int, kind: str, by: Array, offsets: Array, nbytes: int) -> Array:
        addresses: Array = offsets + by // self.lanes.padded_size * self._pitch
        units = addresses // self._unit + np.arange(max(nbytes // self._unit, 1))[:, None]
        if kind in (READ, ATOMIC) and not (written := self._written[units]).all():
            entry = written.all(0).argmin()
            text = f"{VERBS[kind]} byte {offsets[entry]} of {{memory}}, which was never written"
            self.lanes.flag("read of unwritten shared memory", place, by[entry], text, self.name)
        if kind != READ:
            self._written[units] = True
        return addresses


def _narrowest_scalar(type: Type) -> int:
    return type.size if type.kind == "scalar" else min(map(_narrowest_scalar, type.parts))


class MemoryPointer:
    """A byte offset into one memory, for each invocation."""

    __slots__ = ("memory", "offset", "type")

    def __init__(self, memory: Memory, type: Type, offset: Array | None = None) -> None:
        self.memory, self.type = memory, type
        self.offset = np.zeros(1, np.int64) if offset is None else offset

    def chain(self, place: int, indices: Sequence[Array]) -> "MemoryPointer":
        type, offset = self.type, self.offset
        for index in indices:
            if type.kind == "struct":
                offset, type = offset + type.offsets[index[0]], type.parts[index[0]]
                continue
            if type.count and index.max() >= type.count:
                self._flag_index(place, index, type.count)
            offset, type = offset + index.astype(np.int64) * type.stride, type.element
        return MemoryPointer(self.memory, type, offset)

    def load(self, place: int) -> Value:
        type, memory = self.type, self.memory
        if type.kind in ("array", "struct"):
            return tuple(part.load(place) for part in self._parts())
        active = memory.lanes.active
        if len(self.offset) == 1 and not (memory.logs or memory.traffic):
            data, cells = self._cells(place, READ, active.lanes[:1], self.offset)
            return data[cells].astype(type.dtype, copy=False)
        data, cells = self._cells(place, READ, active.lanes, active.compress(self.offset))
        return active.expand(data[cells].astype(type.dtype, copy=False))

    def store(self, place: int, value: Value) -> None:
        if type(value) is tuple:
            for pointer, part in zip(self._parts(), value, strict=True):
                pointer.store(place, part)
            return
        active = self.memory.lanes.active
        data, cells = self._cells(place, WRITE, active.lanes, active.compress(self.offset))
        data[cells] = active.compress(value)

    def atomic(self, place: int, name: str, *operands: Array) -> Array:
        """Apply an atomic instruction, and give each lane the value that it found."""
        active = self.memory.lanes.active
        kind = ATOMIC_STORE if name == "AtomicStore" else ATOMIC
        data, cells = self._cells(place, kind, active.lanes, active.compress(self.offset))
        return active.expand(atomics.apply(name, data, cells, *map(active.compress, operands)))

    def log_element_store(self, place: int, mask: Array) -> None:
        """Log the byte or the half of a buffer's word that an atomic AND with `mask` clears."""
        memory, active = self.memory, self.memory.lanes.active
        if not isinstance(memory, BufferMemory) or mask.dtype != _WORD:
            return
        cleared, offsets = ~active.compress(mask), active.compress(self.offset)
        for nbytes in (1, 2):
            for start in range(0, _WORD.itemsize, nbytes):
                bits = (256**nbytes - 1) << (8 * start)
                stores = (cleared == bits) & (offsets < memory.size)
                if stores.any():
                    by = active.lanes[stores]
                    memory.log_element_store(place, by, offsets[stores] + start, nbytes)

    def blended(self, where: Array, other: "MemoryPointer | None") -> "MemoryPointer":
        """This buffer reference in the lanes that `where` marks, and the other in the rest."""
        if other is None:
            return self
        if other.memory is not self.memory:
            raise UnknownInstructionError("a buffer reference that differs in buffer between lanes")
        return MemoryPointer(self.memory, self.type, np.where(where, self.offset, other.offset))

    def _flag_index(self, place: int, index: Array, count: int) -> None:
        memory = self.memory
        stray = memory.lanes.active.on & (index >= count)
        if stray.any():
            lane = stray.argmax()
            text = f"takes element {index[lane % len(index)]} of {count} in {{memory}}"
            memory.lanes.flag(f"{memory.noun} index out of range", place, lane, text, memory.name)

    def _cells(self, place: int, kind: str, by: Array, offsets: Array) -> tuple[Array, Array]:
        """The memory as an array of this type's scalars, and the indices that the lanes reach."""
        type = self.type
        dtype = _WORD if type.dtype == bool else type.dtype
        cells = self.memory.access(place, kind, by, offsets, type.size) // dtype.itemsize
        if type.kind == "vector":
            cells = cells + np.arange(type.count)[:, None]
        return self.memory.data.view(dtype), cells

    def _parts(self) -> list["MemoryPointer"]:
        type = self.type
        return [
            MemoryPointer(self.memory, type.part(index), self.offset + type.offset(index))
            for index in range(type.count)
        ]

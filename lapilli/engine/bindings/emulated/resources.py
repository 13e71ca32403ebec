"""A kernel's buffers and shared variables, and the barriers that order the accesses to them."""

from collections.abc import Iterator

import numpy as np

from lapilli.engine.bindings.emulated import races
from lapilli.engine.bindings.emulated.lanes import Lanes, MemoryName
from lapilli.engine.bindings.emulated.memory import (
    BufferMemory,
    Memory,
    MemoryPointer,
    SharedMemory,
)
from lapilli.engine.bindings.emulated.races import READ, WHOLE_DISPATCH, Access, AccessLog
from lapilli.engine.bindings.emulated.spirv import UnknownInstructionError
from lapilli.engine.bindings.emulated.traffic import Traffic
from lapilli.engine.bindings.emulated.values import Array, Type
from lapilli.engine.bindings.protocol import BoundDispatch, Buffer

_SUBGROUP = 3  # a barrier's execution scope; the other one is the workgroup
_ORDERS_BUFFERS, _ORDERS_SHARED = 0x40, 0x100  # bits of a barrier's memory semantics
_ADDRESS_BITS = 40  # a buffer address has its offset in these, and above them its binding plus 1


class Resources:
    """`barrier_scopes` has the execution scope of each barrier in the module."""

    def __init__(self, lanes: Lanes, bindings: int, barrier_scopes: set[int]) -> None:
        self._lanes = lanes
        self._scopes = [self._lanes_in(scope) for scope in barrier_scopes]
        self.buffers = [BufferMemory(lanes, MemoryName(False, slot)) for slot in range(bindings)]
        self.shared: list[SharedMemory] = []
        self._buffer_logs: list[AccessLog] = []

    def add_shared(self, number: int, type: Type) -> SharedMemory:
        scopes = [*self._scopes, self._lanes.padded_size]
        self.shared.append(SharedMemory(self._lanes, MemoryName(True, number), type, scopes))
        return self.shared[-1]

    def bind(self, dispatch: BoundDispatch, traffic: Traffic | None) -> None:
        """Only a buffer that some binding writes can have a race, so only those get logs."""
        logs: dict[Buffer, list[AccessLog]] = {
            region.buffer: races.logs_for(self._lanes, [*self._scopes, WHOLE_DISPATCH])
            for region, writes in zip(dispatch.regions, dispatch.writes, strict=True)
            if writes
        }
        self._buffer_logs = [log for of_buffer in logs.values() for log in of_buffer]
        for slot, (buffer, start, size) in enumerate(dispatch.regions):
            self.buffers[slot].bind(buffer.native, start, size, writable=dispatch.writes[slot])
            self.buffers[slot].logs = logs.get(buffer, ())
        for memory in self._memories():
            memory.traffic = traffic

    def start_batch(self) -> None:
        for shared in self.shared:
            shared.start_batch()

    def finish_batch(self) -> None:
        for log, _ in self._logs():
            if log.scope != WHOLE_DISPATCH:
                log.finish()

    def finish_dispatch(self) -> None:
        for log in self._buffer_logs:
            log.finish()

    def release(self) -> None:
        self._buffer_logs = []
        for memory in self._memories():
            memory.release()
            memory.logs, memory.traffic = (), None

    def barrier(self, place: int, scope: int, semantics: int) -> None:
        """It puts earlier reads before later writes.

        It orders earlier writes only in the kinds of memory that its semantics name, or that a
        memory barrier before it has named.
        """
        size = self._lanes_in(scope)
        self._lanes.require_all(size, "divergent barrier", place)
        for log, bit in self._logs():
            if log.scope <= size and log.accesses:
                log.end_interval(_always if semantics & bit else _is_read_or_fenced)

    def memory_barrier(self, semantics: int) -> None:
        for log, bit in self._logs():
            if semantics & bit and log.scope != WHOLE_DISPATCH:
                for access in log.accesses:
                    access.fenced = True

    def addresses(self) -> bytes:
        """The address of each binding, for a kernel that reads through buffer references."""
        return (np.arange(1, len(self.buffers) + 1, dtype=np.uint64) << _ADDRESS_BITS).tobytes()

    def pointer_at(self, type: Type, address: Array) -> MemoryPointer:
        address = address.astype(np.int64)
        slots = (self._lanes.active.compress(address) >> _ADDRESS_BITS) - 1
        if (slots != slots[0]).any() or not 0 <= slots[0] < len(self.buffers):
            raise UnknownInstructionError("an address that is not within one of the bindings")
        return MemoryPointer(self.buffers[slots[0]], type.element, address % 2**_ADDRESS_BITS)

    def _lanes_in(self, scope: int) -> int:
        return self._lanes.subgroup_size if scope == _SUBGROUP else self._lanes.padded_size

    def _memories(self) -> list[Memory]:
        return [*self.buffers, *self.shared]

    def _logs(self) -> Iterator[tuple[AccessLog, int]]:
        """Each log, with the bit of a barrier's semantics that names its kind of memory."""
        for shared in self.shared:
            for log in shared.logs:
                yield log, _ORDERS_SHARED
        for log in self._buffer_logs:
            yield log, _ORDERS_BUFFERS


def _always(access: Access) -> bool:
    return True


def _is_read_or_fenced(access: Access) -> bool:
    return access.fenced or access.kind == READ

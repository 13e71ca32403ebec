"""Storages, and the pool that their buffers come from and return to."""

import heapq
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lapilli.base import settings
from lapilli.base.errors import OutOfMemoryError
from lapilli.base.integers import aligned
from lapilli.base.interrupts import Uninterrupted
from lapilli.engine.bindings.protocol import Binding, Region
from lapilli.engine.layout import Layout

_SMALLEST = 64
_WEIGHT_BYTES = 2**15
_IDLE_BYTES = 256 * 2**20
_IDLE_BUFFERS = 512
_HEADROOM = 0.9  # of the heap; the driver needs the rest
_SPARE = 0.75
_HOST = -(2**31)  # stands for a device's index in host memory, which all devices share
_identities = itertools.count()
# What each open pool holds, and on which device: the engines of a process share its budget.
_held: dict[int, tuple[int, int]] = {}


class Lease(NamedTuple):
    """A pooled buffer, as a whole region."""

    serial: int
    region: Region


@dataclass(frozen=True)
class MemoryUse:
    """Device memory in bytes. Repacked weights and scratch buffers count as live."""

    live_bytes: int
    peak_bytes: int
    pooled_bytes: int  # idle buffers that the engine keeps for reuse
    budget_bytes: int = 0  # the most that may be live
    host_bytes: int = 0  # of matrices in host memory, which none of the others count
    host_budget_bytes: int = 0


class Storage:
    """The memory behind a matrix and its views.

    One without a pool has no buffer: it is empty, or a tracer's while planning or capturing.
    """

    __slots__ = ("__weakref__", "id", "marks", "nbytes", "region", "repacks", "version")

    def __init__(self, nbytes: int, pool: "Pool | None" = None, *, idle: bool = False) -> None:
        self.id = next(_identities)
        self.nbytes = nbytes
        self.version = 0
        self.repacks: dict[Hashable, Any] | None = None  # see repacks.py
        self.marks: Sequence[Any] = ()  # see reports.py
        self.region: Region | None = None
        if pool is not None and nbytes:
            self.region = pool.lend(self, idle=idle)

    @property
    def is_tracer(self) -> bool:
        return self.region is None and self.nbytes > 0


class StorageView(NamedTuple):
    """A matrix apart from its engine."""

    storage: Storage
    layout: Layout


class Pool:
    """Buffers by size class.

    A returned buffer can go to the next op at once, since the queue orders their accesses. The
    host writes to it, or destroys it, only after the device has finished. The oldest free buffer
    is always taken first, so a repeated program gets the same buffers and Kompute's cache hits.

    A storage may die on any thread and inside any call. Its weak reference then appends itself to
    `_returns`, which runs no Python code: Python would drop an exception that a signal's handler
    raised there. Handlers run only at calls and at a loop's end, so a buffer changes hands in
    statements that have neither between them, and none is lost.
    """

    def __init__(self, binding: Binding, wait: Callable[[], None], *, host: bool = False) -> None:
        """With `host`, the buffers lie in host memory, which the device reads over its bus."""
        device = binding.device
        self._is_host, self._heap = host, _HOST if host else device.index
        self._lent: dict[weakref.ref[Storage], Lease] = {}
        self._returns: deque[weakref.ref[Storage]] = deque()
        self._binding = binding
        self._wait = wait
        self._largest = binding.device.largest_buffer
        self._id = next(_identities)
        has_host_heap = host and device.hardware.host_bytes  # some GPUs have one heap for all
        heap_bytes = device.hardware.host_bytes if has_host_heap else device.limits.memory_bytes
        self._available = int(heap_bytes * _HEADROOM)
        self._limit = (None if host else settings.megabytes("MEMORY_LIMIT")) or self._available
        self._free: dict[int, list[Lease]] = {}
        self._busy: set[int] = set()  # serials of free buffers that queued work may still use
        self._serials = itertools.count()
        self._live = self._peak = self._idle = self._idle_count = 0

    def use(self) -> MemoryUse:
        self._collect()
        return MemoryUse(self._live, self._peak, self._idle, self._budget())

    def lend(self, storage: Storage, *, idle: bool = False) -> Region:
        """Lend a buffer for as long as `storage` lives; with `idle`, one that no work uses."""
        if self._returns:
            self._collect()
        nbytes = storage.nbytes
        step = max(_SMALLEST, 1 << max(0, nbytes.bit_length() - 4))  # at most an eighth is wasted
        if idle and nbytes >= _WEIGHT_BYTES:  # an upload this large is likely to stay
            step //= 8
        size = min(aligned(nbytes, step), self._largest)
        while (lease := self._oldest_free(size, idle)) is None:
            self._grow(size)
        free = self._free[size]
        self._lent[weakref.ref(storage, self._returns.append)] = lease
        self._idle -= size
        self._idle_count -= 1
        self._live += size
        if self._live > self._peak:
            self._peak = self._live
        if lease is free[0]:
            heapq.heappop(free)
        else:
            free.remove(lease)
            heapq.heapify(free)
        return lease.region

    def can_spare(self, nbytes: int) -> bool:
        """Whether this much can be kept for speed alone, and still leave room to work in."""
        self._collect()
        return self._live + nbytes <= _SPARE * self._budget()

    def unclaimed(self) -> int:
        """Return the heap's bytes that are neither live here nor held by another engine."""
        self._collect()
        return self._available - self._held_by_others() - self._live

    def settle(self) -> None:
        """Note that the device has finished all that was queued."""
        self._collect()
        self._busy.clear()

    def close(self) -> None:
        _held.pop(self._id, None)

    def _collect(self) -> None:
        while self._returns:
            lease = self._lent[self._returns[0]]
            size = lease.region.size
            self._busy.add(lease.serial)
            free = self._free.setdefault(size, [])
            del self._lent[self._returns[0]], self._returns[0]
            self._live -= size
            self._idle += size
            self._idle_count += 1
            heapq.heappush(free, lease)

    def _oldest_free(self, size: int, idle: bool) -> Lease | None:
        free = self._free.get(size)
        if not free:
            return None
        if not (idle and free[0].serial in self._busy):
            return free[0]
        return min([lease for lease in free if lease.serial not in self._busy], default=None)

    def _grow(self, size: int) -> None:
        crowded = self._idle > max(_IDLE_BYTES, self._live) or self._idle_count > _IDLE_BUFFERS
        budget = self._budget()
        if crowded or self._live + self._idle + size > budget:
            self._trim()
        if self._live + size > budget:
            limited = budget == self._limit < self._available
            giver = "LAPILLI_MEMORY_LIMIT allows" if limited else "the device offers"
            giver = "host memory offers" if self._is_host else giver
            raise OutOfMemoryError(
                f"out of memory: {size} more bytes are needed, with {self._live} in use of the "
                f"{budget} that {giver} this engine; delete matrices, or use smaller batches"
            )
        try:
            self._allocate(size)
        except OutOfMemoryError:
            self._trim()
            self._allocate(size)

    def _budget(self) -> int:
        return min(self._limit, self._available - self._held_by_others())

    def _allocate(self, size: int) -> None:
        with Uninterrupted():
            buffer = self._binding.allocate(size, host=self._is_host)
            lease = Lease(next(self._serials), Region(buffer, 0, size))
            heapq.heappush(self._free.setdefault(size, []), lease)
            self._idle += size
            self._idle_count += 1
            _held[self._id] = (self._heap, self._live + self._idle)

    def _held_by_others(self) -> int:
        pools = _held.copy().items()
        return sum(size for pool, (heap, size) in pools if heap == self._heap and pool != self._id)

    def _trim(self) -> None:
        self._wait()
        with Uninterrupted():
            self.settle()
            buffers = [lease.region.buffer for free in self._free.values() for lease in free]
            self._free.clear()
            self._idle = self._idle_count = 0
            _held[self._id] = (self._heap, self._live)
            self._binding.free(buffers)

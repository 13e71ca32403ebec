"""Buffers carved out of a few large slabs of memory."""

import bisect
import functools
import itertools
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lapilli.base.errors import DeviceError, OutOfMemoryError
from lapilli.base.integers import aligned
from lapilli.engine.bindings.direct.context import Context
from lapilli.engine.bindings.loader import check, struct
from lapilli.engine.bindings.properties import extensions, heap_budgets
from lapilli.engine.bindings.protocol import Buffer, Bytes

_GRANULE = 256  # the largest nonCoherentAtomSize, so that no two buffers share an atom
DEVICE_LOCAL, HOST_VISIBLE, HOST_COHERENT, HOST_CACHED = 1, 2, 4, 8
_ORDINARY = 15  # types with other flags are protected, or uncached on the device for debugging
_HEADROOM = 0.9  # of a heap, before the next is used


class MemoryType(NamedTuple):
    number: int
    heap: int
    mapped: bool
    coherent: bool


@dataclass(eq=False)
class Slab:
    memory: Any
    size: int
    host: Bytes | None = field(repr=False)
    kind: MemoryType
    holes: list[tuple[int, int]]  # start and end, in order

    def carve(self, size: int, alignment: int) -> int | None:
        for index, (start, end) in enumerate(self.holes):
            offset = aligned(start, alignment)
            if offset + size <= end:
                rest = [(start, offset), (offset + size, end)]
                self.holes[index : index + 1] = [hole for hole in rest if hole[0] < hole[1]]
                return offset
        return None

    def give_back(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self.holes, (start, end))
        if first and self.holes[first - 1][1] == start:
            first -= 1
            start = self.holes[first][0]
        if last < len(self.holes) and self.holes[last][0] == end:
            end = self.holes[last][1]
            last += 1
        self.holes[first:last] = [(start, end)]


@dataclass(frozen=True)
class Allocation:
    """The `native` side of a direct buffer."""

    handle: Any
    slab: Slab
    offset: int
    size: int
    address: int  # 0 without the feature "buffer_addresses"


class Allocator:
    """Memory of the first type that has all the flags of one of `preferences`.

    With `spills`, a heap that is full gives way to the best type of another. An integrated GPU's
    own heap may be a few hundred MiB, and the host's is the same chips.
    """

    def __init__(
        self,
        context: Context,
        preferences: list[int],
        slab_bytes: int,
        *,
        trust_coherence: bool,
        spills: bool = False,
    ) -> None:
        self._context = context
        self._slab_bytes = slab_bytes
        self._slabs: list[Slab] = []
        self._budgets = heap_budgets(context.physical, extensions(context.physical))
        properties = context.ffi.new("VkPhysicalDeviceMemoryProperties*")
        context.lib.vkGetPhysicalDeviceMemoryProperties(context.physical, properties)
        probe, needs = self._create(_GRANULE)
        context.destroy(probe)
        by_heap: dict[int, MemoryType] = {}
        for wanted, number in itertools.product(preferences, range(properties.memoryTypeCount)):
            flags, heap = (t := properties.memoryTypes[number]).propertyFlags, t.heapIndex
            if (
                needs.memoryTypeBits >> number & 1
                and flags & wanted == wanted
                and flags <= _ORDINARY
            ):
                coherent = trust_coherence and bool(flags & HOST_COHERENT)
                kind = MemoryType(number, heap, bool(wanted & HOST_VISIBLE), coherent)
                by_heap.setdefault(heap, kind)
        if not by_heap:
            raise DeviceError("the device has no memory that storage buffers can use")
        self._types = list(by_heap.values())[: None if spills else 1]
        self.mapped = self._types[0].mapped

    def allocate(self, size: int) -> Buffer:
        context = self._context
        handle, needs = self._create(size)
        padded = aligned(needs.size, _GRANULE)
        try:
            slab, offset = self._find_room(padded, max(needs.alignment, _GRANULE))
        except OutOfMemoryError:
            context.destroy(handle)
            raise
        result = context.lib.vkBindBufferMemory(context.handle, handle, slab.memory, offset)
        address = self._address(handle) if context.addresses and result >= 0 else 0
        buffer = Buffer(size, Allocation(handle, slab, offset, padded, address))
        if result < 0:
            self.free(buffer)
        check(result, "bind a buffer's memory")
        return buffer

    def holds(self, buffer: Buffer) -> bool:
        return buffer.native.slab in self._slabs

    def free(self, buffer: Buffer) -> None:
        place: Allocation = buffer.native
        self._context.destroy(place.handle)
        place.slab.give_back(place.offset, place.offset + place.size)
        if place.slab.holes == [(0, place.slab.size)]:
            self._slabs.remove(place.slab)
            place.slab.host = None
            self._context.destroy(place.slab.memory)

    def forget(self) -> None:
        """Drop the views of mapped memory, which is about to go with its device."""
        for slab in self._slabs:
            slab.host = None

    def _create(self, size: int) -> tuple[Any, Any]:
        context, vk = self._context, self._context.vk
        usage = (
            vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        )
        if context.addresses:
            usage |= context.lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
        handle = context.create("Buffer", size=size, usage=usage)
        needs = context.ffi.new("VkMemoryRequirements*")
        context.lib.vkGetBufferMemoryRequirements(context.handle, handle, needs)
        return handle, needs

    @functools.cached_property
    def _address_query(self) -> Any:
        return self._context.instance.function("vkGetBufferDeviceAddressKHR")

    def _address(self, handle: Any) -> int:
        info = struct("VkBufferDeviceAddressInfo", buffer=handle)
        return int(self._address_query(self._context.handle, info))

    def _find_room(self, size: int, alignment: int) -> tuple[Slab, int]:
        for slab in self._slabs:
            offset = slab.carve(size, alignment)
            if offset is not None:
                return slab, offset
        try:
            slab = self._new_slab(size if size > self._slab_bytes // 4 else self._slab_bytes)
        except OutOfMemoryError:  # there may still be room for the buffer alone
            slab = self._new_slab(size)
        slab.carve(size, alignment)
        return slab, 0

    def _new_slab(self, size: int) -> Slab:
        for kind in self._types[:-1]:
            # Some drivers would not refuse, but swap.
            used = sum(slab.size for slab in self._slabs if slab.kind == kind)
            if used + size <= _HEADROOM * self._budgets[kind.heap][1]:
                with suppress(OutOfMemoryError):
                    return self._slab_of(kind, size)
        return self._slab_of(self._types[-1], size)

    def _slab_of(self, kind: MemoryType, size: int) -> Slab:
        context, ffi = self._context, self._context.ffi
        info = struct("VkMemoryAllocateInfo", allocationSize=size, memoryTypeIndex=kind.number)
        flags = struct(
            "VkMemoryAllocateFlagsInfo", flags=context.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT
        )
        if context.addresses:
            info.pNext = flags
        handle = ffi.new("VkDeviceMemory*")
        result = context.lib.vkAllocateMemory(context.handle, info, ffi.NULL, handle)
        check(result, f"allocate {size} bytes")
        memory = context.adopt("vkFreeMemory", handle[0])
        host = None
        if kind.mapped:
            pointer = ffi.new("void**")
            result = context.lib.vkMapMemory(context.handle, memory, 0, size, 0, pointer)
            if result < 0:
                context.destroy(memory)
            check(result, "map memory")
            host = np.frombuffer(ffi.buffer(pointer[0], size), np.uint8)
        self._slabs.append(Slab(memory, size, host, kind, [(0, size)]))
        return self._slabs[-1]


def is_mapped(buffer: Buffer) -> bool:
    return buffer.native.slab.host is not None


def write(context: Context, buffer: Buffer, offset: int, data: Bytes) -> None:
    slab, start = buffer.native.slab, buffer.native.offset + offset
    slab.host[start : start + data.size] = data
    _synchronize(context, "vkFlushMappedMemoryRanges", slab, start, data.size)


def read(context: Context, buffer: Buffer, offset: int, out: Bytes) -> None:
    slab, start = buffer.native.slab, buffer.native.offset + offset
    _synchronize(context, "vkInvalidateMappedMemoryRanges", slab, start, out.size)
    out[:] = slab.host[start : start + out.size]


def _synchronize(context: Context, function: str, slab: Slab, start: int, size: int) -> None:
    if not slab.kind.coherent:
        first = start // _GRANULE * _GRANULE
        length = aligned(start + size - first, _GRANULE)
        span = struct("VkMappedMemoryRange", memory=slab.memory, offset=first, size=length)
        check(getattr(context.lib, function)(context.handle, 1, span), "synchronize mapped memory")

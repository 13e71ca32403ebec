"""Buffers carved out of a few large allocations."""

import bisect
import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lapilli.base.errors import DeviceError, OutOfMemoryError
from lapilli.engine.bindings.direct.context import Context
from lapilli.engine.bindings.loader import check, struct
from lapilli.engine.bindings.protocol import Buffer, Bytes

_BLOCK_BYTES = 64 * 2**20
_GRANULE = 256  # the largest nonCoherentAtomSize, so that no two buffers share an atom
DEVICE_LOCAL, HOST_VISIBLE, HOST_COHERENT, HOST_CACHED = 1, 2, 4, 8


@dataclass(eq=False)
class Block:
    memory: Any
    size: int
    host: Bytes | None = field(repr=False)
    holes: list[tuple[int, int]] = field(default_factory=list)  # start and end, in order

    def carve(self, size: int, alignment: int) -> int | None:
        for index, (start, end) in enumerate(self.holes):
            offset = -(-start // alignment) * alignment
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
class Placement:
    """The `native` side of a direct buffer."""

    handle: Any
    block: Block
    offset: int
    size: int
    address: int  # 0 without the feature "buffer_addresses"


class Heap:
    """Memory of one type: the first that has all the flags of one of `preferences`."""

    def __init__(
        self, context: Context, preferences: list[int], *, trust_coherence: bool = True
    ) -> None:
        self._context = context
        self._blocks: list[Block] = []
        properties = context.ffi.new("VkPhysicalDeviceMemoryProperties*")
        context.lib.vkGetPhysicalDeviceMemoryProperties(context.physical, properties)
        probe, needs = self._create(_GRANULE)
        context.destroy(probe)
        types = {
            index: properties.memoryTypes[index].propertyFlags
            for index in range(properties.memoryTypeCount)
            if needs.memoryTypeBits >> index & 1
        }
        fitting = [(i, want) for want in preferences for i in types if types[i] & want == want]
        if not fitting:
            raise DeviceError("the device has no memory that storage buffers can use")
        self._type, wanted = fitting[0]
        self.mapped = bool(wanted & HOST_VISIBLE)
        self._coherent = trust_coherence and bool(types[self._type] & HOST_COHERENT)

    def allocate(self, size: int) -> Buffer:
        context = self._context
        handle, needs = self._create(size)
        padded = -(-needs.size // _GRANULE) * _GRANULE
        try:
            block, offset = self._find_room(padded, max(needs.alignment, _GRANULE))
        except OutOfMemoryError:
            context.destroy(handle)
            raise
        result = context.lib.vkBindBufferMemory(context.handle, handle, block.memory, offset)
        address = self._address(handle) if context.addresses and result >= 0 else 0
        buffer = Buffer(size, Placement(handle, block, offset, padded, address))
        if result < 0:
            self.free(buffer)
        check(result, "bind a buffer's memory")
        return buffer

    def free(self, buffer: Buffer) -> None:
        place: Placement = buffer.native
        self._context.destroy(place.handle)
        place.block.give_back(place.offset, place.offset + place.size)
        if place.block.holes == [(0, place.block.size)]:
            self._blocks.remove(place.block)
            place.block.host = None
            self._context.destroy(place.block.memory)

    def forget(self) -> None:
        """Drop the views of mapped memory, which is about to go with its device."""
        for block in self._blocks:
            block.host = None

    def write(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        start = buffer.native.offset + offset
        buffer.native.block.host[start : start + data.size] = data
        self._synchronize("vkFlushMappedMemoryRanges", buffer.native.block, start, data.size)

    def read(self, buffer: Buffer, offset: int, out: Bytes) -> None:
        start = buffer.native.offset + offset
        self._synchronize("vkInvalidateMappedMemoryRanges", buffer.native.block, start, out.size)
        out[:] = buffer.native.block.host[start : start + out.size]

    def _synchronize(self, function: str, block: Block, start: int, size: int) -> None:
        if not self._coherent:
            first = start // _GRANULE * _GRANULE
            length = -(-(start + size - first) // _GRANULE) * _GRANULE
            span = struct("VkMappedMemoryRange", memory=block.memory, offset=first, size=length)
            result = getattr(self._context.lib, function)(self._context.handle, 1, span)
            check(result, "synchronize mapped memory")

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

    def _find_room(self, size: int, alignment: int) -> tuple[Block, int]:
        for block in self._blocks:
            offset = block.carve(size, alignment)
            if offset is not None:
                return block, offset
        try:
            block = self._new_block(size if size > _BLOCK_BYTES // 4 else _BLOCK_BYTES)
        except OutOfMemoryError:  # there may still be room for the buffer alone
            block = self._new_block(size)
        block.carve(size, alignment)
        return block, 0

    def _new_block(self, size: int) -> Block:
        context, ffi = self._context, self._context.ffi
        info = struct("VkMemoryAllocateInfo", allocationSize=size, memoryTypeIndex=self._type)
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
        if self.mapped:
            pointer = ffi.new("void**")
            result = context.lib.vkMapMemory(context.handle, memory, 0, size, 0, pointer)
            if result < 0:
                context.destroy(memory)
            check(result, "map memory")
            host = np.frombuffer(ffi.buffer(pointer[0], size), np.uint8)
        self._blocks.append(Block(memory, size, host, [(0, size)]))
        return self._blocks[-1]

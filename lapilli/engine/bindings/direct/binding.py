"""The binding protocol on plain Vulkan: submissions, waits and transfers."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from lapilli.base.integers import aligned
from lapilli.base.interrupts import Uninterrupted
from lapilli.base.parallel import on_all_cores
from lapilli.engine.bindings.device import Device
from lapilli.engine.bindings.direct.batches import Batch, BatchWriter
from lapilli.engine.bindings.direct.context import Context
from lapilli.engine.bindings.direct.memory import (
    DEVICE_LOCAL,
    HOST_CACHED,
    HOST_COHERENT,
    HOST_VISIBLE,
    Allocator,
    is_mapped,
    read,
    write,
)
from lapilli.engine.bindings.direct.pipelines import Pipeline, Pipelines
from lapilli.engine.bindings.loader import check, exclusive, struct
from lapilli.engine.bindings.protocol import Buffer, Bytes, PipelineSource, Stages

_IN_FLIGHT = 4
_SLAB_BYTES, _HOST_SLAB_BYTES = 64 * 2**20, 2**16
_RING_BYTES = 32 * 2**20
_PIECE_BYTES = _RING_BYTES // 4
_WAIT_SLICE_NS = 50_000_000  # Python looks for Ctrl-C between slices


def _keeps_matrices_cached(device: Device) -> bool:
    """Whether matrices lie in memory that the host caches, where it reads them with no copy.

    An integrated GPU must snoop the processor's caches for such memory, which slows its every read
    of a weight (AMD's guide to Smart Access Memory). Apple's has one kind of memory for both.
    """
    return "unified_memory" in device.features and (device.is_software or device.vendor == "Apple")


class DirectBinding:
    name = "direct"
    runs_in_background = True

    def __init__(self, device: Device) -> None:
        self.submissions = 0
        self._context = context = Context(device)
        try:
            coherent = "coherent_memory" in device.features
            cached = HOST_VISIBLE | HOST_CACHED  # the host reads uncached memory very slowly
            wanted = [DEVICE_LOCAL, 0]  # Vulkan lists the types with the fewest flags first
            if _keeps_matrices_cached(device):
                wanted = [DEVICE_LOCAL | cached, DEVICE_LOCAL, cached, 0]
            spills = device.type == "integrated"
            self._memory = Allocator(
                context, wanted, _SLAB_BYTES, trust_coherence=coherent, spills=spills
            )
            wanted = [cached | HOST_COHERENT, cached, HOST_VISIBLE]
            self._staging = Allocator(context, wanted, _HOST_SLAB_BYTES, trust_coherence=coherent)
            self._pipelines = Pipelines(context)
            self._writer = BatchWriter(context, device)
        except BaseException:
            context.close()
            raise
        self.device = device.without([] if self._memory.mapped else ["unified_memory"])
        self.has_clock = "timestamps" in device.features
        self._ring: Buffer | None = None
        self._ring_used = 0
        self._fences: list[Any] = []
        self._running: deque[tuple[Any, Sequence[Batch]]] = deque()
        self._submit_info = struct("VkSubmitInfo")

    def allocate(self, size: int, *, host: bool = False) -> Buffer:
        return (self._staging if host else self._memory).allocate(size)

    def free(self, buffers: Sequence[Buffer]) -> None:
        self.wait()  # an upload's copy may still be running
        self._context.collect()
        for buffer in buffers:
            (self._staging if self._staging.holds(buffer) else self._memory).free(buffer)

    def upload(self, buffer: Buffer, data: Bytes) -> None:
        if is_mapped(buffer):
            write(self._context, buffer, 0, data)
            return
        for start in range(0, data.size, _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            ring, place = self._reserve(piece.size)
            write(self._context, ring, place, piece)
            with Uninterrupted():
                self.submit([self._writer.copy(ring, place, buffer, start, piece.size)])
            self._retire(keep=16 * _IN_FLIGHT)

    def download(self, buffer: Buffer, offset: int, size: int, after: int | None = None) -> Bytes:
        data = np.empty(size, np.uint8)
        if is_mapped(buffer):
            if after is None:
                self.wait()
            else:
                self._retire(keep=self.submissions - after)
            read(self._context, buffer, offset, data)
            return data
        for start in range(0, size, _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            ring, place = self._reserve(piece.size)
            with Uninterrupted():
                self.submit([self._writer.copy(buffer, offset + start, ring, place, piece.size)])
            self.wait()
            read(self._context, ring, place, piece)
        return data

    def pipeline(self, source: PipelineSource) -> Pipeline:
        with Uninterrupted():  # the driver's compiler takes long enough for a signal to land here
            return self._pipelines.build(source)

    def pipelines(self, sources: Sequence[PipelineSource]) -> dict[PipelineSource, Pipeline]:
        built = on_all_cores(self._pipelines.build, sources)
        with Uninterrupted():
            self._pipelines.save()  # a server or a notebook is often killed, and never closes
        return built

    def prepare(self, stages: Stages) -> Batch:
        return self._writer.dispatches(stages)

    def submit(self, batches: Sequence[Batch]) -> None:
        context, info = self._context, self._submit_info
        if not self._fences:
            self._fences.append(context.create("Fence"))
        handles = context.ffi.new("VkCommandBuffer[]", [batch.handle for batch in batches])
        info.commandBufferCount, info.pCommandBuffers = len(batches), handles
        check(context.lib.vkQueueSubmit(context.queue, 1, info, self._fences[-1]), "submit work")
        self._running.append((self._fences.pop(), batches))
        self.submissions += 1

    def throttle(self) -> None:
        self._retire(keep=_IN_FLIGHT)

    def wait(self) -> None:
        self._retire(keep=0)
        self._ring_used = 0

    def close(self) -> None:
        self._pipelines.save()
        self._memory.forget()
        self._staging.forget()
        with exclusive():
            self._context.close()

    def _retire(self, keep: int) -> None:
        context = self._context
        while len(self._running) > keep:
            fences = [fence for fence, _ in self._running][: len(self._running) - keep]
            result = context.lib.vkWaitForFences(
                context.handle, len(fences), fences, 1, _WAIT_SLICE_NS
            )
            check(result, "wait for the device")
            if result != context.vk.VK_TIMEOUT:
                self._recycle(len(fences))

    def _recycle(self, count: int) -> None:
        context = self._context
        for _ in range(count):
            fence, batches = self._running[0]
            for batch in batches:
                if batch.timings:
                    self._writer.read_timings(batch)
            self._running.popleft()
            check(context.lib.vkResetFences(context.handle, 1, [fence]), "reset a fence")
            self._fences.append(fence)

    def _reserve(self, size: int) -> tuple[Buffer, int]:
        """Room in the staging ring. When the ring wraps, its earlier copies must be over."""
        if self._ring is None:
            with Uninterrupted():
                self._ring = self._staging.allocate(_RING_BYTES)
        if self._ring_used + size > _RING_BYTES:
            self.wait()
        place = self._ring_used
        self._ring_used += aligned(size, 256)
        return self._ring, place

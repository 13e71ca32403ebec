"""Recording command buffers: dispatches with their barriers, and copies."""

import functools
import sys
from dataclasses import dataclass, field
from typing import Any

from lapilli.engine.bindings.device import Device
from lapilli.engine.bindings.direct.context import Context
from lapilli.engine.bindings.loader import check, struct
from lapilli.engine.bindings.protocol import (
    ADDRESSES_AT,
    ADDRESSES_END,
    BoundDispatch,
    Buffer,
    Stages,
    Timing,
)


@dataclass(eq=False)
class Batch:
    """A recorded command buffer, and what must live as long as it does."""

    handle: Any
    owned: list[Any]
    pipelines: list[Any] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    queries: Any = None


def _with_addresses(dispatch: BoundDispatch) -> bytes:
    starts = (region.buffer.native.address + region.offset for region in dispatch.regions)
    addresses = b"".join(start.to_bytes(8, sys.byteorder) for start in starts)
    return (dispatch.push.ljust(ADDRESSES_AT, b"\0") + addresses).ljust(ADDRESSES_END, b"\0")[
        :ADDRESSES_END
    ]


class BatchWriter:
    def __init__(self, context: Context, device: Device) -> None:
        self._context = context
        self._range = device.limits.storage_range
        self._timestamps = "timestamps" in device.features
        vk = context.vk
        self._pool = context.create("CommandPool", queueFamilyIndex=context.family)
        # A batch may be submitted again while it still runs.
        self._begin = struct(
            "VkCommandBufferBeginInfo", flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT
        )
        shader = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
        transfer = vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
        compute = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
        device_work = compute | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
        between = struct(
            "VkMemoryBarrier", srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT, dstAccessMask=shader
        )
        closing = struct(
            "VkMemoryBarrier",
            srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT,
            dstAccessMask=shader | transfer | vk.VK_ACCESS_HOST_READ_BIT,
        )
        self._between_stages = (compute, compute, between)
        # Each batch ends by making its writes visible to later batches and to the host.
        self._after_batch = (device_work, device_work | vk.VK_PIPELINE_STAGE_HOST_BIT, closing)

    def dispatches(self, stages: Stages) -> Batch:
        context, lib, vk = self._context, self._context.lib, self._context.vk
        dispatches = [dispatch for stage in stages for dispatch in stage]
        batch = self._open()
        batch.pipelines = [dispatch.pipeline for dispatch in dispatches]
        sets = iter(self._descriptor_sets(batch, dispatches))
        timed = (
            sum(dispatch.timing is not None for dispatch in dispatches) if self._timestamps else 0
        )
        if timed:
            kind = vk.VK_QUERY_TYPE_TIMESTAMP
            batch.queries = context.create("QueryPool", queryType=kind, queryCount=2 * timed)
            batch.owned.append(batch.queries)
            lib.vkCmdResetQueryPool(batch.handle, batch.queries, 0, 2 * timed)
        for index, stage in enumerate(stages):
            if index:
                self._barrier(batch, *self._between_stages)
            for dispatch in stage:
                self._dispatch(batch, dispatch, next(sets))
        return self._close(batch)

    def copy(self, source: Buffer, start: int, target: Buffer, place: int, size: int) -> Batch:
        batch = self._open()
        span = self._context.ffi.new("VkBufferCopy*", (start, place, size))
        handles = source.native.handle, target.native.handle
        self._context.lib.vkCmdCopyBuffer(batch.handle, *handles, 1, span)
        return self._close(batch)

    def read_timings(self, batch: Batch) -> None:
        context, vk = self._context, self._context.vk
        count = 2 * len(batch.timings)
        ticks = context.ffi.new("uint64_t[]", count)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        result = context.lib.vkGetQueryPoolResults(
            context.handle, batch.queries, 0, count, 8 * count, ticks, 8, flags
        )
        check(result, "read timestamps")
        period, wrap = context.properties.limits.timestampPeriod, 1 << context.timestamp_bits
        for index, timing in enumerate(batch.timings):
            start, end = ticks[2 * index] % wrap, ticks[2 * index + 1] % wrap
            timing.start = start if period == 1 else round(start * period)
            timing.end = timing.start + round((end - start) % wrap * period)

    def _dispatch(self, batch: Batch, dispatch: BoundDispatch, descriptors: Any) -> None:
        lib, vk, null = self._context.lib, self._context.vk, self._context.ffi.NULL
        handle, pipeline, push = batch.handle, dispatch.pipeline, dispatch.push
        point, after = vk.VK_PIPELINE_BIND_POINT_COMPUTE, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
        lib.vkCmdBindPipeline(handle, point, pipeline.handle)
        lib.vkCmdBindDescriptorSets(handle, point, pipeline.layout, 0, 1, [descriptors], 0, null)
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        if pipeline.takes_addresses:
            push = _with_addresses(dispatch)
        lib.vkCmdPushConstants(handle, pipeline.layout, stage, 0, len(push), push)
        if dispatch.timing is None or not self._timestamps:
            lib.vkCmdDispatch(handle, *dispatch.workgroups)
            return
        query = 2 * len(batch.timings)
        batch.timings.append(dispatch.timing)
        lib.vkCmdWriteTimestamp(handle, after, batch.queries, query)
        lib.vkCmdDispatch(handle, *dispatch.workgroups)
        lib.vkCmdWriteTimestamp(handle, after, batch.queries, query + 1)

    def _descriptor_sets(self, batch: Batch, dispatches: list[BoundDispatch]) -> Any:
        context, vk, ffi = self._context, self._context.vk, self._context.ffi
        kind = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        regions = [
            (region.buffer.native.handle, region.offset, min(region.size, self._range))
            for dispatch in dispatches
            for region in dispatch.regions
        ]
        sizes = ffi.new("VkDescriptorPoolSize*", (kind, len(regions)))
        count = len(dispatches)
        pool = context.create("DescriptorPool", maxSets=count, poolSizeCount=1, pPoolSizes=sizes)
        batch.owned.append(pool)
        layouts = ffi.new("VkDescriptorSetLayout[]", [c.pipeline.set_layout for c in dispatches])
        info = struct(
            "VkDescriptorSetAllocateInfo",
            descriptorPool=pool,
            descriptorSetCount=count,
            pSetLayouts=layouts,
        )
        sets = ffi.new("VkDescriptorSet[]", count)
        check(context.lib.vkAllocateDescriptorSets(context.handle, info, sets), "bind buffers")
        buffers = ffi.new("VkDescriptorBufferInfo[]", regions)
        tag, null = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, ffi.NULL
        writes, first = [], 0
        for descriptors, dispatch in zip(sets, dispatches, strict=True):
            slots = len(dispatch.regions)  # one write runs on through consecutive bindings
            writes.append((tag, null, descriptors, 0, 0, slots, kind, null, buffers + first))
            first += slots
        array = ffi.new("VkWriteDescriptorSet[]", writes)
        context.lib.vkUpdateDescriptorSets(context.handle, count, array, 0, null)
        return sets

    def _open(self) -> Batch:
        context = self._context
        context.collect()
        info = struct("VkCommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1)
        handle = context.ffi.new("VkCommandBuffer*")
        check(context.lib.vkAllocateCommandBuffers(context.handle, info, handle), "start a batch")
        batch = Batch(handle[0], [])
        context.when_collected(batch, functools.partial(self._release, handle, batch.owned))
        check(context.lib.vkBeginCommandBuffer(batch.handle, self._begin), "start a batch")
        return batch

    def _close(self, batch: Batch) -> Batch:
        self._barrier(batch, *self._after_batch)
        check(self._context.lib.vkEndCommandBuffer(batch.handle), "record a batch")
        return batch

    def _barrier(self, batch: Batch, before: int, after: int, barrier: Any) -> None:
        null = self._context.ffi.NULL
        self._context.lib.vkCmdPipelineBarrier(
            batch.handle, before, after, 0, 1, barrier, 0, null, 0, null
        )

    def _release(self, handle: Any, owned: list[Any]) -> None:
        self._context.lib.vkFreeCommandBuffers(self._context.handle, self._pool, 1, handle)
        for item in owned:
            self._context.destroy(item)

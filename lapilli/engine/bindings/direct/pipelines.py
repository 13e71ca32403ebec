"""Compute pipelines, and the driver's pipeline cache on disk."""

import functools
import itertools
import threading
from dataclasses import dataclass
from typing import Any

from lapilli.base import settings
from lapilli.base.files import BlobCache
from lapilli.engine.bindings.direct.context import Context
from lapilli.engine.bindings.loader import check, enumerate_all, string, struct
from lapilli.engine.bindings.protocol import ADDRESS_CAPABILITY, ADDRESSES_END, PipelineSource

_LARGEST_CACHE = 64 * 2**20
_OP_CAPABILITY = 2 << 16 | 17
_REQUIRE_FULL_SUBGROUPS = 0x2  # a stage flag that the `vulkan` package does not name


@dataclass(eq=False)
class Pipeline:
    handle: Any
    layout: Any
    set_layout: Any
    takes_addresses: bool


def _capabilities(spirv: bytes) -> set[int]:
    """They open a module, after its header."""
    words = memoryview(spirv).cast("I")
    pairs = zip(words[5::2], words[6::2], strict=False)
    return {name for _, name in itertools.takewhile(lambda pair: pair[0] == _OP_CAPABILITY, pairs)}


class Pipelines:
    """Several threads may call `build` at once. Vulkan synchronises their use of the cache."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._layouts: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._layouts_lock = threading.Lock()
        self._disk = BlobCache(settings.cache_dir() / "pipelines", capacity=16)
        properties = context.properties
        self._key = (
            f"{properties.vendorID:x}-{properties.deviceID:x}-{properties.driverVersion:x}-"
            f"{bytes(list(properties.pipelineCacheUUID)).hex()}"
        )
        stored = self._disk.get(self._key) or b""
        self._stored_bytes = len(stored)
        data = context.ffi.from_buffer(stored)
        self._cache = context.create(
            "PipelineCache", initialDataSize=len(stored), pInitialData=data
        )

    def build(self, source: PipelineSource, flags: int = 0) -> Pipeline:
        context, vk, ffi = self._context, self._context.vk, self._context.ffi
        addresses = context.addresses and ADDRESS_CAPABILITY in _capabilities(source.spirv)
        push_bytes = max(source.push_bytes, ADDRESSES_END if addresses else 0)
        with self._layouts_lock:
            layout, set_layout = self._layout(source.bindings, push_bytes)
        code = ffi.from_buffer("uint32_t[]", source.spirv)
        module = context.create("ShaderModule", codeSize=len(source.spirv), pCode=code)
        count = len(source.constants)
        entries = ffi.new("VkSpecializationMapEntry[]", [(i, 4 * i, 4) for i in range(count)])
        words = ffi.new("uint32_t[]", source.constants)
        constants = ffi.new("VkSpecializationInfo*", (count, entries, 4 * count, words))
        entry_point = ffi.new("char[]", b"main")
        stage = struct(
            "VkPipelineShaderStageCreateInfo",
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=entry_point,
            pSpecializationInfo=constants,
        )
        subgroup = struct(
            "VkPipelineShaderStageRequiredSubgroupSizeCreateInfo",
            requiredSubgroupSize=source.subgroup_size,
        )
        if source.subgroup_size:
            stage.pNext = subgroup if context.sizes_vary else ffi.NULL
            stage.flags = _REQUIRE_FULL_SUBGROUPS
        info = struct("VkComputePipelineCreateInfo", flags=flags, stage=stage[0], layout=layout)
        out = ffi.new("VkPipeline*")
        try:
            result = context.lib.vkCreateComputePipelines(
                context.handle, self._cache, 1, info, ffi.NULL, out
            )
        finally:
            context.destroy(module)
        check(result, "build a pipeline")
        pipeline = Pipeline(
            context.adopt("vkDestroyPipeline", out[0]), layout, set_layout, addresses
        )
        context.when_collected(pipeline, functools.partial(context.destroy, pipeline.handle))
        return pipeline

    def statistics(self, source: PipelineSource) -> dict[str, int]:
        """What the driver's compiler says of a shader. The context needs "statistics"."""
        context = self._context
        pipeline = self.build(source, context.vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR)
        entries = enumerate_all(
            context.instance.function("vkGetPipelineExecutableStatisticsKHR"),
            "VkPipelineExecutableStatisticKHR",
            context.handle,
            struct("VkPipelineExecutableInfoKHR", pipeline=pipeline.handle),
            typed=True,
        )
        return {string(entry.name): entry.value.u64 for entry in entries}

    def save(self) -> None:
        """Store the driver's cache if it grew. One that grew too large starts again."""
        context, ffi = self._context, self._context.ffi
        size = ffi.new("size_t*")
        read = functools.partial(context.lib.vkGetPipelineCacheData, context.handle, self._cache)
        if read(size, ffi.NULL) != 0 or size[0] <= self._stored_bytes:
            return
        data = ffi.new("char[]", size[0])
        if read(size, data) == 0:
            fits = size[0] <= _LARGEST_CACHE
            self._disk.put(self._key, bytes(ffi.buffer(data, size[0])) if fits else b"")
            self._stored_bytes = size[0]

    def _layout(self, bindings: int, push_bytes: int) -> tuple[Any, Any]:
        if (bindings, push_bytes) not in self._layouts:
            context, vk, ffi = self._context, self._context.vk, self._context.ffi
            kind, stage = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, vk.VK_SHADER_STAGE_COMPUTE_BIT
            slots = ffi.new(
                "VkDescriptorSetLayoutBinding[]", [(i, kind, 1, stage) for i in range(bindings)]
            )
            set_layout = context.create(
                "DescriptorSetLayout", bindingCount=bindings, pBindings=slots
            )
            sets = ffi.new("VkDescriptorSetLayout*", set_layout)
            push = ffi.new("VkPushConstantRange*", (stage, 0, push_bytes))
            layout = context.create(
                "PipelineLayout",
                setLayoutCount=1,
                pSetLayouts=sets,
                pushConstantRangeCount=1,
                pPushConstantRanges=push,
            )
            self._layouts[bindings, push_bytes] = (layout, set_layout)
        return self._layouts[bindings, push_bytes]

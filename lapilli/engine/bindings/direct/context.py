"""A logical device with its features enabled, and the lifetime of the objects made on it."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from lapilli.base.interrupts import Uninterrupted
from lapilli.engine.bindings.device import Device
from lapilli.engine.bindings.loader import Names, api, chain, check, instance, struct
from lapilli.engine.bindings.properties import compute_queue, extensions

# feature -> the extension that brings it, its structure, and the members to switch on
_REQUESTS = {
    "storage16": [("", "VkPhysicalDevice16BitStorageFeatures", ["storageBuffer16BitAccess"])],
    "float16": [
        (
            "VK_KHR_shader_float16_int8",
            "VkPhysicalDeviceShaderFloat16Int8Features",
            ["shaderFloat16"],
        )
    ],
    "subgroup_size_control": [
        (
            "VK_EXT_subgroup_size_control",
            "VkPhysicalDeviceSubgroupSizeControlFeatures",
            ["subgroupSizeControl", "computeFullSubgroups"],
        )
    ],
    "cooperative_matrix": [
        (
            "VK_KHR_cooperative_matrix",
            "VkPhysicalDeviceCooperativeMatrixFeaturesKHR",
            ["cooperativeMatrix"],
        ),
        (
            "VK_KHR_vulkan_memory_model",
            "VkPhysicalDeviceVulkanMemoryModelFeatures",
            ["vulkanMemoryModel", "vulkanMemoryModelDeviceScope"],
        ),
    ],
    "cooperative_bfloat16": [
        (
            "VK_KHR_shader_bfloat16",
            "VkPhysicalDeviceShaderBfloat16FeaturesKHR",
            ["shaderBFloat16Type", "shaderBFloat16CooperativeMatrix"],
        )
    ],
    "buffer_addresses": [
        (
            "VK_KHR_buffer_device_address",
            "VkPhysicalDeviceBufferDeviceAddressFeatures",
            ["bufferDeviceAddress"],
        )
    ],
    "integer_dot": [
        (
            "VK_KHR_shader_integer_dot_product",
            "VkPhysicalDeviceShaderIntegerDotProductFeatures",
            ["shaderIntegerDotProduct"],
        )
    ],
    "statistics": [
        (
            "VK_KHR_pipeline_executable_properties",
            "VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR",
            ["pipelineExecutableInfo"],
        )
    ],
}


class Context:
    def __init__(self, device: Device) -> None:
        self.vk = api()
        self.lib, self.ffi = self.vk.lib, self.vk.ffi
        self.objects: dict[int, tuple[str, Any]] = {}  # all that `create` made and is still there
        self._releases: dict[int, tuple[weakref.ref[Any], Callable[[], None]]] = {}
        self._garbage: deque[weakref.ref[Any]] = deque()
        self.sizes_vary = len(set(device.limits.subgroup_sizes)) > 1
        self.addresses = "buffer_addresses" in device.features
        self.instance = instance()
        self.physical = self.instance.physical_devices[device.index]
        self.family, self.timestamp_bits = compute_queue(self.physical)
        self.properties = self.ffi.new("VkPhysicalDeviceProperties*")
        self.lib.vkGetPhysicalDeviceProperties(self.physical, self.properties)
        self.handle = self._open(device.features)
        queue = self.ffi.new("VkQueue*")
        self.lib.vkGetDeviceQueue(self.handle, self.family, 0, queue)
        self.queue = queue[0]

    def _open(self, features: frozenset[str]) -> Any:
        requests = [request for name in features for request in _REQUESTS.get(name, [])]
        structs = [struct(kind, **dict.fromkeys(members, 1)) for _, kind, members in requests]
        core = struct("VkPhysicalDeviceFeatures2", features={"shaderInt64": "int64" in features})
        # A portability driver requires that its users acknowledge this extension.
        wanted = {name for name, _, _ in requests} | {"VK_KHR_portability_subset"}
        if "float16_denormals" in features:
            wanted.add("VK_KHR_shader_float_controls")
        names = Names(sorted(wanted & extensions(self.physical)))
        priority = self.ffi.new("float*", 1.0)
        queue = struct(
            "VkDeviceQueueCreateInfo",
            queueFamilyIndex=self.family,
            queueCount=1,
            pQueuePriorities=priority,
        )
        info = struct(
            "VkDeviceCreateInfo",
            pNext=chain(core, *structs),
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=names.count,
            ppEnabledExtensionNames=names.array,
        )
        handle = self.ffi.new("VkDevice*")
        result = self.lib.vkCreateDevice(self.physical, info, self.ffi.NULL, handle)
        check(result, "open the device")
        return handle[0]

    def create(self, kind: str, **fields: Any) -> Any:
        """Call vkCreate<kind> with a Vk<kind>CreateInfo of these fields."""
        info = struct(f"Vk{kind}CreateInfo", **fields)
        handle = self.ffi.new(f"Vk{kind}*")
        function = getattr(self.lib, f"vkCreate{kind}")
        with Uninterrupted():
            check(function(self.handle, info, self.ffi.NULL, handle), f"create a Vk{kind}")
            return self.adopt(f"vkDestroy{kind}", handle[0])

    def adopt(self, destructor: str, handle: Any) -> Any:
        self.objects[id(handle)] = (destructor, handle)
        return handle

    def destroy(self, handle: Any) -> None:
        destructor, _ = self.objects.pop(id(handle))
        getattr(self.lib, destructor)(self.handle, handle, self.ffi.NULL)

    def when_collected(self, owner: object, release: Callable[[], None]) -> None:
        """Have `collect` call `release` once `owner` is gone, which may happen on any thread."""
        # A callback in Python, as `weakref.finalize` has, would swallow a signal's exception.
        reference = weakref.ref(owner, self._garbage.append)
        self._releases[id(reference)] = (reference, release)

    def collect(self) -> None:
        if self._garbage:
            with Uninterrupted():
                while self._garbage:
                    _, release = self._releases.pop(id(self._garbage.popleft()), (None, None))
                    if release is not None:  # a signal may have cut `when_collected` short
                        release()

    def close(self) -> None:
        self.lib.vkDeviceWaitIdle(self.handle)  # a lost device fails here, and may be destroyed
        for _, handle in reversed(list(self.objects.values())):
            self.destroy(handle)
        self.lib.vkDestroyDevice(self.handle, self.ffi.NULL)

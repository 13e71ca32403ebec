"""Listing the Vulkan devices with their limits and features, and choosing one."""

import numbers
import warnings
from contextlib import closing
from typing import Any

from lapilli.base.errors import DeviceError, DTypeError
from lapilli.engine.bindings.device import VENDORS, Device, Limits
from lapilli.engine.bindings.loader import (
    INSTALL_ADVICE,
    Instance,
    api,
    chain,
    enumerate_all,
    exclusive,
    string,
    struct,
)
from lapilli.engine.bindings.protocol import ADDRESSES_END

_TYPES = ("other", "integrated", "discrete", "virtual", "cpu")  # by VkPhysicalDeviceType
_PREFERENCE = ("discrete", "integrated", "virtual", "other", "cpu")
_warned_of_software = False


def devices() -> list[Device]:
    """Every device with Vulkan 1.1 or later. Raises `DeviceError` without a loader or driver."""
    with exclusive(), closing(Instance()) as instance:
        handles = instance.physical_devices()
        found = [describe(instance, handle, index) for index, handle in enumerate(handles)]
    return [device for device in found if device is not None]


def choose(found: list[Device], wanted: int | str | Device | None) -> Device:
    """The device with an index or a part of a name; by default the most capable kind."""
    if not found:
        raise DeviceError(f"no device with Vulkan 1.1 was found; {INSTALL_ADVICE}")
    if isinstance(wanted, Device):
        wanted = wanted.index
    if isinstance(wanted, bool) or not isinstance(wanted, numbers.Integral | str | None):
        raise DTypeError(f"device must be an index or a part of a name, not {wanted!r}")
    text = "" if wanted is None else str(wanted).strip().lower()
    matches = [device for device in found if str(device.index) == text]
    # A short number is an index; a longer one, such as 4090, is a part of a name.
    if not matches and isinstance(wanted, str | None) and not (text.isdigit() and len(text) < 3):
        matches = [d for d in found if text in f"{d.vendor} {d.name} {d.driver}".lower()]
    if not matches:
        listing = "; ".join(f"{device.index}: {device.name}" for device in found)
        raise DeviceError(f"no device matches {wanted!r}; the devices are {listing}")
    device = min(matches, key=lambda device: _PREFERENCE.index(device.type))
    if wanted is None and device.is_software:
        _warn_of_software(device)
    return device


def _warn_of_software(device: Device) -> None:
    global _warned_of_software
    if not _warned_of_software:
        _warned_of_software = True
        warnings.warn(
            f"no GPU was found, so Lapilli runs on the software driver {device.name}, which is "
            "much slower; set LAPILLI_DEVICE to choose it without this warning",
            stacklevel=4,
        )


def extensions(handle: Any) -> set[str]:
    vk = api()
    function = vk.lib.vkEnumerateDeviceExtensionProperties
    entries = enumerate_all(function, "VkExtensionProperties", handle, vk.ffi.NULL)
    return {string(entry.extensionName) for entry in entries}


def compute_queue(handle: Any) -> tuple[int, int]:
    """The first queue family that computes, and the valid bits of its timestamps."""
    vk = api()
    function = vk.lib.vkGetPhysicalDeviceQueueFamilyProperties
    families = enumerate_all(function, "VkQueueFamilyProperties", handle)
    for index, family in enumerate(families):
        if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT:
            return index, family.timestampValidBits
    return -1, 0


def describe(instance: Instance, handle: Any, index: int) -> Device | None:
    """None for a device that cannot run compute shaders of Vulkan 1.1."""
    vk = api()
    basic = vk.ffi.new("VkPhysicalDeviceProperties*")
    vk.lib.vkGetPhysicalDeviceProperties(handle, basic)
    family, timestamp_bits = compute_queue(handle)
    if basic.apiVersion < vk.VK_MAKE_VERSION(1, 1, 0) or family < 0:
        return None
    offered = extensions(handle)
    identity = struct("VkPhysicalDeviceIDProperties")
    subgroup = struct("VkPhysicalDeviceSubgroupProperties")
    maintenance = struct("VkPhysicalDeviceMaintenance3Properties")
    driver = struct("VkPhysicalDeviceDriverProperties")
    control = struct("VkPhysicalDeviceSubgroupSizeControlProperties")
    optional = {"VK_KHR_driver_properties": driver, "VK_EXT_subgroup_size_control": control}
    asked = [identity, subgroup, maintenance, *(optional[n] for n in optional if n in offered)]
    vk.lib.vkGetPhysicalDeviceProperties2(
        handle, chain(struct("VkPhysicalDeviceProperties2"), *asked)
    )

    kind = _TYPES[basic.deviceType]
    features = _shader_features(handle, offered, subgroup, control)
    features |= {"buffer_offsets", "coherent_memory", "winograd"}
    if timestamp_bits:
        features.add("timestamps")
    if kind in ("cpu", "integrated"):
        features.add("unified_memory")
    modern = min(basic.apiVersion, instance.version) >= vk.VK_MAKE_VERSION(1, 2, 0)
    shapes = _matrix_shapes(instance, handle) if modern and "cooperative_matrix" in features else ()
    if VENDORS.get(basic.vendorID) == "Mesa" and subgroup.subgroupSize != 8:
        shapes = ()  # lavapipe 26.2 offers them at any width, and its compiler then crashes
    if kind == "cpu" and subgroup.subgroupSize > 8:
        features.discard("int64")  # with 16 lanes of 64 bits, lavapipe 26.2 overruns its own stack
    if not shapes:
        features.discard("cooperative_matrix")
    sizes = (control.minSubgroupSize, control.maxSubgroupSize)
    if not control.minSubgroupSize:  # without the extension only a software driver is predictable
        sizes = (subgroup.subgroupSize if kind == "cpu" else 1, subgroup.subgroupSize)
    native = basic.limits
    limits = Limits(
        workgroups=tuple(native.maxComputeWorkGroupCount),
        invocations=min(native.maxComputeWorkGroupInvocations, native.maxComputeWorkGroupSize[0]),
        shared_bytes=native.maxComputeSharedMemorySize,
        push_bytes=native.maxPushConstantsSize,
        storage_buffers=native.maxPerStageDescriptorStorageBuffers,
        storage_range=native.maxStorageBufferRange // 16 * 16,
        offset_alignment=max(16, native.minStorageBufferOffsetAlignment),
        allocations=native.maxMemoryAllocationCount,
        allocation_bytes=min(maintenance.maxMemoryAllocationSize, 2**32 - 1) // 16 * 16,
        memory_bytes=_memory_budget(handle, offered),
        subgroup_size=subgroup.subgroupSize,
        subgroup_sizes=sizes,
        cooperative_shapes=shapes,
    )
    driver_text = f"{string(driver.driverName)} {string(driver.driverInfo)}".strip()
    device = Device(
        index=index,
        name=string(basic.deviceName),
        vendor=VENDORS.get(basic.vendorID, f"0x{basic.vendorID:04x}"),
        type=kind,
        driver=driver_text or f"0x{basic.driverVersion:x}",
        limits=limits,
        features=frozenset(features),
        uuid=bytes(list(identity.deviceUUID)).hex(),
    )
    return device.without([] if _gains_by_addresses(device) else ["buffer_addresses"])


def _gains_by_addresses(device: Device) -> bool:
    """Only lavapipe does, and 22.3 still loads from an address lane by lane."""
    least, most = device.limits.subgroup_sizes
    fitting = least == most >= 4 and device.limits.push_bytes >= ADDRESSES_END
    return device.is_software and device.mesa >= 26 and fitting


def _shader_features(handle: Any, offered: set[str], subgroup: Any, control: Any) -> set[str]:
    vk = api()
    core = struct("VkPhysicalDeviceFeatures2")
    storage = struct("VkPhysicalDevice16BitStorageFeatures")
    half = struct("VkPhysicalDeviceShaderFloat16Int8Features")
    sizes = struct("VkPhysicalDeviceSubgroupSizeControlFeatures")
    matrix = struct("VkPhysicalDeviceCooperativeMatrixFeaturesKHR")
    model = struct("VkPhysicalDeviceVulkanMemoryModelFeatures")
    addresses = struct("VkPhysicalDeviceBufferDeviceAddressFeatures")
    optional = {
        "VK_KHR_buffer_device_address": addresses,
        "VK_KHR_shader_float16_int8": half,
        "VK_EXT_subgroup_size_control": sizes,
        "VK_KHR_cooperative_matrix": matrix,
        "VK_KHR_vulkan_memory_model": model,
    }
    asked = [optional[name] for name in optional if name in offered]
    vk.lib.vkGetPhysicalDeviceFeatures2(handle, chain(core, storage, *asked))
    compute = vk.VK_SHADER_STAGE_COMPUTE_BIT
    operations = subgroup.supportedOperations if subgroup.supportedStages & compute else 0
    present = {
        "subgroup_arithmetic": operations & vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT,
        "subgroup_shuffle": operations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT,
        "subgroup_size_control": sizes.subgroupSizeControl
        and sizes.computeFullSubgroups
        and control.requiredSubgroupSizeStages & compute,
        "storage16": storage.storageBuffer16BitAccess,
        "float16": half.shaderFloat16,
        "int64": core.features.shaderInt64,
        "buffer_addresses": addresses.bufferDeviceAddress,
        "cooperative_matrix": matrix.cooperativeMatrix
        and model.vulkanMemoryModel
        and model.vulkanMemoryModelDeviceScope,
    }
    return {name for name, has in present.items() if has}


def _matrix_shapes(instance: Instance, handle: Any) -> tuple[tuple[int, int, int], ...]:
    vk = api()
    function = instance.function("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    entries = enumerate_all(function, "VkCooperativeMatrixPropertiesKHR", handle, typed=True)
    shapes = {
        (entry.MSize, entry.NSize, entry.KSize)
        for entry in entries
        if entry.AType == entry.BType == vk.VK_COMPONENT_TYPE_FLOAT16_KHR
        and entry.CType == entry.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
        and entry.scope == vk.VK_SCOPE_SUBGROUP_KHR
    }
    return tuple(sorted(shapes, reverse=True))


def _memory_budget(handle: Any, offered: set[str]) -> int:
    """What this process may use of the largest device-local heap."""
    vk = api()
    memory = struct("VkPhysicalDeviceMemoryProperties2")
    budget = struct("VkPhysicalDeviceMemoryBudgetPropertiesEXT")
    asked = [budget] if "VK_EXT_memory_budget" in offered else []
    vk.lib.vkGetPhysicalDeviceMemoryProperties2(handle, chain(memory, *asked))
    heaps = memory.memoryProperties
    sizes = [
        int(budget.heapBudget[index] or heaps.memoryHeaps[index].size)
        for index in range(heaps.memoryHeapCount)
        if heaps.memoryHeaps[index].flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT
    ]
    return max(sizes, default=0)  # a compile-only device has no heap

"""Asking a driver for a device's limits and features. What it says is taken at its word here."""

from typing import Any

from lapilli.engine.bindings.device import VENDORS, Device, Hardware, Limits
from lapilli.engine.bindings.loader import api, chain, enumerate_all, instance, string, struct

_TYPES = ("other", "integrated", "discrete", "virtual", "cpu")  # by VkPhysicalDeviceType
_BFLOAT16_COMPONENT = 1000141000  # a VkComponentTypeKHR that the `vulkan` package does not name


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


def describe(index: int) -> Device | None:
    """None for a device that cannot run compute shaders of Vulkan 1.1."""
    vk, handle = api(), instance().physical_devices[index]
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
    dots = struct("VkPhysicalDeviceShaderIntegerDotProductProperties")
    amd = struct("VkPhysicalDeviceShaderCoreProperties2AMD")
    nvidia = struct("VkPhysicalDeviceShaderSMBuiltinsPropertiesNV")
    optional = {
        "VK_KHR_driver_properties": driver,
        "VK_EXT_subgroup_size_control": control,
        "VK_KHR_shader_integer_dot_product": dots,
        "VK_AMD_shader_core_properties2": amd,
        "VK_NV_shader_sm_builtins": nvidia,
    }
    asked = [identity, subgroup, maintenance, *(optional[n] for n in optional if n in offered)]
    vk.lib.vkGetPhysicalDeviceProperties2(
        handle, chain(struct("VkPhysicalDeviceProperties2"), *asked)
    )

    kind = _TYPES[basic.deviceType]
    features = _shader_features(handle, offered, subgroup, control)
    features |= {"buffer_offsets", "coherent_memory", "winograd"}
    if timestamp_bits:
        features.add("timestamps")
    # A software driver keeps it without any gain, so that the kernel's values can be checked.
    if not dots.integerDotProduct4x8BitPackedSignedAccelerated and kind != "cpu":
        features.discard("integer_dot")
    if kind in ("cpu", "integrated"):
        features.add("unified_memory")
    modern = min(basic.apiVersion, instance().version) >= vk.VK_MAKE_VERSION(1, 2, 0)
    shapes: tuple[tuple[int, int, int], ...] = ()
    if modern and "cooperative_matrix" in features:
        shapes = _matrix_shapes(handle, vk.VK_COMPONENT_TYPE_FLOAT16_KHR)
    if not shapes:
        features.discard("cooperative_matrix")
    elif shapes[0] not in _matrix_shapes(handle, _BFLOAT16_COMPONENT):
        features.discard("cooperative_bfloat16")
    sizes = (control.minSubgroupSize, control.maxSubgroupSize)
    if not control.minSubgroupSize:  # without the extension only a software driver is predictable
        sizes = (subgroup.subgroupSize if kind == "cpu" else 1, subgroup.subgroupSize)
    native, (local, host) = basic.limits, _largest_heaps(handle, offered)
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
        memory_bytes=local + host if kind == "integrated" else local,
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
        hardware=Hardware(
            driver_id=driver.driverID,
            compute_units=amd.activeComputeUnitCount or nvidia.shaderSMCount,
            mixed_dot=bool(dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
            portability="VK_KHR_portability_subset" in offered,
            local_bytes=local,
            host_bytes=host,
        ),
    )
    return device.without([])  # which drops the features whose prerequisites are missing


def _shader_features(handle: Any, offered: set[str], subgroup: Any, control: Any) -> set[str]:
    vk = api()
    core = struct("VkPhysicalDeviceFeatures2")
    storage = struct("VkPhysicalDevice16BitStorageFeatures")
    half = struct("VkPhysicalDeviceShaderFloat16Int8Features")
    sizes = struct("VkPhysicalDeviceSubgroupSizeControlFeatures")
    matrix = struct("VkPhysicalDeviceCooperativeMatrixFeaturesKHR")
    model = struct("VkPhysicalDeviceVulkanMemoryModelFeatures")
    addresses = struct("VkPhysicalDeviceBufferDeviceAddressFeatures")
    brain = struct("VkPhysicalDeviceShaderBfloat16FeaturesKHR")
    dots = struct("VkPhysicalDeviceShaderIntegerDotProductFeatures")
    optional = {
        "VK_KHR_shader_integer_dot_product": dots,
        "VK_KHR_shader_bfloat16": brain,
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
    # NVK and GCN have one size, and so offer no way to require it.
    one_size = control.minSubgroupSize == control.maxSubgroupSize
    known = one_size or control.requiredSubgroupSizeStages & compute
    present = {
        "subgroup_arithmetic": operations & vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT,
        "subgroup_shuffle": operations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT,
        "subgroup_size_control": sizes.subgroupSizeControl and sizes.computeFullSubgroups and known,
        "storage16": storage.storageBuffer16BitAccess,
        "float16": half.shaderFloat16,
        "int64": core.features.shaderInt64,
        "integer_dot": dots.shaderIntegerDotProduct,
        "buffer_addresses": addresses.bufferDeviceAddress,
        "cooperative_matrix": matrix.cooperativeMatrix
        and model.vulkanMemoryModel
        and model.vulkanMemoryModelDeviceScope,
        "cooperative_bfloat16": brain.multiview
        and brain.multiviewTessellationShader,  # see `struct`
    }
    return {name for name, has in present.items() if has}


def _matrix_shapes(handle: Any, operand_type: int) -> tuple[tuple[int, int, int], ...]:
    vk = api()
    function = instance().function("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    entries = enumerate_all(function, "VkCooperativeMatrixPropertiesKHR", handle, typed=True)
    shapes = {
        (entry.MSize, entry.NSize, entry.KSize)
        for entry in entries
        if entry.AType == entry.BType == operand_type
        and entry.CType == entry.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
        and entry.scope == vk.VK_SCOPE_SUBGROUP_KHR
    }
    return tuple(sorted(shapes, reverse=True))


def heap_budgets(handle: Any, offered: set[str]) -> list[tuple[bool, int]]:
    """For each heap, whether it is device-local, and what this process may use of it."""
    vk = api()
    memory = struct("VkPhysicalDeviceMemoryProperties2")
    budget = struct("VkPhysicalDeviceMemoryBudgetPropertiesEXT")
    asked = [budget] if "VK_EXT_memory_budget" in offered else []
    vk.lib.vkGetPhysicalDeviceMemoryProperties2(handle, chain(memory, *asked))
    heaps = memory.memoryProperties.memoryHeaps[0 : memory.memoryProperties.memoryHeapCount]
    return [
        (bool(heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT), int(allowed or heap.size))
        for heap, allowed in zip(heaps, budget.heapBudget, strict=False)
    ]


def _largest_heaps(handle: Any, offered: set[str]) -> tuple[int, int]:
    """The device's and the host's."""
    heaps = heap_budgets(handle, offered)
    local = max((size for is_local, size in heaps if is_local), default=0)
    return local, max((size for is_local, size in heaps if not is_local), default=0)

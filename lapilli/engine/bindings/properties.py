"""Asking a driver for a device's limits and features. What it says is taken at its word here."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from lapilli.engine.bindings.device import (
    FEATURES,
    VENDORS,
    Device,
    Hardware,
    Limits,
    disabled_features,
    with_prerequisites,
)
from lapilli.engine.bindings.loader import api, chain, enumerate_all, instance, string, struct
from lapilli.engine.bindings.verdicts import Verdicts

_TYPES = ("other", "integrated", "discrete", "virtual", "cpu")  # by VkPhysicalDeviceType
_BFLOAT16_COMPONENT = 1000141000  # a VkComponentTypeKHR that the `vulkan` package does not name
_GRAPHICS, _COMPUTE = 1, 2  # bits of VkQueueFlags
_SHAPES_QUERY = "matrix-shapes"  # its key among the verdicts
Shapes = tuple[tuple[int, int, int], ...]


def extensions(handle: Any) -> set[str]:
    vk = api()
    function = vk.lib.vkEnumerateDeviceExtensionProperties
    entries = enumerate_all(function, "VkExtensionProperties", handle, vk.ffi.NULL)
    return {string(entry.extensionName) for entry in entries}


def compute_queue(handle: Any) -> tuple[int, int]:
    """The queue family to compute on, and the valid bits of its timestamps."""
    vk = api()
    function = vk.lib.vkGetPhysicalDeviceQueueFamilyProperties
    families = enumerate_all(function, "VkQueueFamilyProperties", handle)
    index = best_family([family.queueFlags for family in families])
    return index, families[index].timestampValidBits if index >= 0 else 0


def best_family(flags: Sequence[int]) -> int:
    """The first family that computes and does not draw, else the first that computes, else -1.

    The desktop draws on the graphics queue. llama.cpp tried that queue on AMD's cards, and went
    back to a compute queue after complaints (its pull requests 20551 and 20599).
    """
    computing = [index for index, bits in enumerate(flags) if bits & _COMPUTE]
    return min(computing, key=lambda index: flags[index] & _GRAPHICS, default=-1)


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
    floats = struct("VkPhysicalDeviceFloatControlsProperties")
    optional = {
        "VK_KHR_driver_properties": driver,
        "VK_KHR_shader_float_controls": floats,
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
    driver_name = f"{string(driver.driverName)} {string(driver.driverInfo)}".strip()
    name, driver_name = string(basic.deviceName), driver_name or f"0x{basic.driverVersion:x}"
    verdicts = Verdicts(name, driver_name)
    # Some drivers crash when they are asked about matrix hardware, so what is off is not asked for.
    allowed = frozenset(FEATURES) - disabled_features()
    allowed = with_prerequisites(allowed - {f for f in allowed if verdicts.fatal(f)})
    features = _shader_features(handle, offered, subgroup, control, allowed)
    # Without independence, a module could keep float16's denormals only with float32's.
    independent = floats.denormBehaviorIndependence != vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE
    if floats.shaderDenormPreserveFloat16 and independent:
        features.add("float16_denormals")
    features |= {"buffer_offsets", "coherent_memory", "winograd"}
    if timestamp_bits:
        features.add("timestamps")
    # A software driver keeps it without any gain, so that the kernel's values can be checked.
    if not dots.integerDotProduct4x8BitPackedSignedAccelerated and kind != "cpu":
        features.discard("integer_dot")
    if kind in ("cpu", "integrated"):
        features.add("unified_memory")
    modern = min(basic.apiVersion, instance().version) >= vk.VK_MAKE_VERSION(1, 2, 0)
    shapes: Shapes = ()
    bfloat16_shapes: Shapes = ()
    if modern and "cooperative_matrix" in features:
        shapes, bfloat16_shapes = _matrix_shapes(handle, verdicts)
    if not shapes:
        features.discard("cooperative_matrix")
    elif shapes[0] not in bfloat16_shapes:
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
    device = Device(
        index=index,
        name=name,
        vendor=VENDORS.get(basic.vendorID, f"0x{basic.vendorID:04x}"),
        type=kind,
        driver=driver_name,
        limits=limits,
        features=frozenset(features),
        uuid=bytes(list(identity.deviceUUID)).hex(),
        hardware=Hardware(
            driver_id=driver.driverID,
            compute_units=amd.activeComputeUnitCount or nvidia.shaderSMCount,
            subgroups_per_unit=nvidia.shaderWarpsPerSM,
            mixed_dot=bool(dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
            portability="VK_KHR_portability_subset" in offered,
            local_bytes=local,
            host_bytes=host,
        ),
    )
    return device.without([])  # which drops the features whose prerequisites are missing


def _shader_features(
    handle: Any, offered: set[str], subgroup: Any, control: Any, allowed: frozenset[str]
) -> set[str]:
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
        "VK_KHR_shader_integer_dot_product": ("integer_dot", dots),
        "VK_KHR_shader_bfloat16": ("cooperative_bfloat16", brain),
        "VK_KHR_buffer_device_address": ("buffer_addresses", addresses),
        "VK_KHR_shader_float16_int8": ("float16", half),
        "VK_EXT_subgroup_size_control": ("subgroup_size_control", sizes),
        "VK_KHR_cooperative_matrix": ("cooperative_matrix", matrix),
        "VK_KHR_vulkan_memory_model": ("cooperative_matrix", model),
    }
    asked = [
        structure
        for extension, (feature, structure) in optional.items()
        if extension in offered and feature in allowed
    ]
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


def _matrix_shapes(handle: Any, verdicts: Verdicts) -> tuple[Shapes, Shapes]:
    """The shapes for float16 and for bfloat16. This query has crashed AMD's driver for Windows."""
    vk = api()
    function = instance().function("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    is_new = not verdicts.has_passed(_SHAPES_QUERY)
    guard = verdicts.risking("cooperative_matrix", "the query of the driver's matrix shapes")
    with guard if is_new else nullcontext():
        entries = enumerate_all(function, "VkCooperativeMatrixPropertiesKHR", handle, typed=True)
    if is_new:
        verdicts.store(_SHAPES_QUERY, None)

    def of_type(operand_type: int) -> Shapes:
        shapes = {
            (entry.MSize, entry.NSize, entry.KSize)
            for entry in entries
            if entry.AType == entry.BType == operand_type
            and entry.CType == entry.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
            and entry.scope == vk.VK_SCOPE_SUBGROUP_KHR
        }
        return tuple(sorted(shapes, reverse=True))

    return of_type(vk.VK_COMPONENT_TYPE_FLOAT16_KHR), of_type(_BFLOAT16_COMPONENT)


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

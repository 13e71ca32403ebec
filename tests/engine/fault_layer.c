// A Vulkan layer for the tests. It sits below both bindings, where it makes a device fail or pose
// as another kind, and counts the objects that exist. Python sets and reads the globals.
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vk_layer.h>
#include <vulkan/vulkan.h>

// Zero leaves the driver's own behaviour.
long device_type, storage_buffers, storage_range, allocations, heap_bytes;
long carve_out;         // the device-local heap has this many bytes, and a second heap is the host's
long incoherent;        // the host sees a copy of mapped memory, which only flushes and invalidations sync
long room_bytes;        // an allocation that would pass this total fails, as when others hold the rest
long lose_at;           // the nth submission from now loses its device
long interrupt_at;      // Ctrl-C arrives during the nth wait from now, which times out if it can
long failing_submits, failing_pipelines;  // how many of the next ones run out of memory
atomic_long objects, allocated_bytes, submissions, cache_bytes_given;
atomic_long instances, local_bytes;  // how many were ever made; what is allocated in the carve-out

#define KEY(handle) (*(void **)(handle))
#define MOST 4096
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct Owner {  // an instance or a device
    void *key;
    VkInstance instance;
    VkDevice device;
    PFN_vkVoidFunction next, DestroyInstance, GetPhysicalDeviceProperties, GetPhysicalDeviceMemoryProperties;
    int lost;
} owners[MOST];
static struct Memory { void *key; size_t size, local; char *real, *copy; } memories[MOST];

#define FINDER(name, Type, table)                                                                   \
    static struct Type *name(void *key, void *claim) {                                              \
        pthread_mutex_lock(&lock);                                                                  \
        struct Type *entry = table;                                                                 \
        while (entry->key != key) if (++entry == table + MOST) abort();                             \
        if (claim) *entry = (struct Type){.key = claim};                                            \
        pthread_mutex_unlock(&lock);                                                                \
        return entry;                                                                               \
    }
FINDER(find_owner, Owner, owners)
FINDER(find_memory, Memory, memories)
#define OWNER(handle) find_owner(KEY(handle), NULL)
#define NEXT(name, handle) ((PFN_vk##name)((PFN_vkGetDeviceProcAddr)OWNER(handle)->next)(OWNER(handle)->device, "vk" #name))
#define NEXT_OF_INSTANCE(name, handle) ((PFN_vk##name)OWNER(handle)->name)
#define ALLOCATOR const VkAllocationCallbacks *allocator
#define FIND_LINK(Type, tag)                                                                        \
    Type *link = (Type *)info->pNext;                                                               \
    while (link->sType != tag || link->function != VK_LAYER_LINK_INFO) link = (Type *)link->pNext;

static VkResult CreateInstance(const VkInstanceCreateInfo *info, ALLOCATOR, VkInstance *out) {
    FIND_LINK(VkLayerInstanceCreateInfo, VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO)
    PFN_vkGetInstanceProcAddr next = link->u.pLayerInfo->pfnNextGetInstanceProcAddr;
    link->u.pLayerInfo = link->u.pLayerInfo->pNext;
    VkResult result = ((PFN_vkCreateInstance)next(NULL, "vkCreateInstance"))(info, allocator, out);
    if (result < 0) return result;
    struct Owner *owner = find_owner(NULL, KEY(*out));
    owner->instance = *out, owner->next = (PFN_vkVoidFunction)next, objects++, instances++;
    // Asked any later, the loader would answer with the top of the chain.
    owner->DestroyInstance = next(*out, "vkDestroyInstance");
    owner->GetPhysicalDeviceProperties = next(*out, "vkGetPhysicalDeviceProperties");
    owner->GetPhysicalDeviceMemoryProperties = next(*out, "vkGetPhysicalDeviceMemoryProperties");
    return result;
}

static VkResult CreateDevice(VkPhysicalDevice physical, const VkDeviceCreateInfo *info, ALLOCATOR, VkDevice *out) {
    FIND_LINK(VkLayerDeviceCreateInfo, VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO)
    VkLayerDeviceLink *below = link->u.pLayerInfo;
    link->u.pLayerInfo = below->pNext;
    PFN_vkVoidFunction create = below->pfnNextGetInstanceProcAddr(OWNER(physical)->instance, "vkCreateDevice");
    VkResult result = ((PFN_vkCreateDevice)create)(physical, info, allocator, out);
    if (result < 0) return result;
    struct Owner *owner = find_owner(NULL, KEY(*out));
    owner->device = *out, owner->next = (PFN_vkVoidFunction)below->pfnNextGetDeviceProcAddr, objects++;
    return result;
}

#define OWNER_DESTROYER(Kind, next)                                                                 \
    static void Destroy##Kind(Vk##Kind handle, ALLOCATOR) {                                         \
        PFN_vkDestroy##Kind destroy = next(Destroy##Kind, handle);                                  \
        OWNER(handle)->key = NULL, objects--;                                                       \
        destroy(handle, allocator);                                                                 \
    }
OWNER_DESTROYER(Instance, NEXT_OF_INSTANCE)
OWNER_DESTROYER(Device, NEXT)

static void GetPhysicalDeviceProperties(VkPhysicalDevice physical, VkPhysicalDeviceProperties *out) {
    NEXT_OF_INSTANCE(GetPhysicalDeviceProperties, physical)(physical, out);
    if (device_type) out->deviceType = device_type;
    if (storage_buffers) out->limits.maxPerStageDescriptorStorageBuffers = storage_buffers;
    if (storage_range) out->limits.maxStorageBufferRange = storage_range;
    if (allocations) out->limits.maxMemoryAllocationCount = allocations;
}

static void GetPhysicalDeviceMemoryProperties(VkPhysicalDevice physical, VkPhysicalDeviceMemoryProperties *out) {
    NEXT_OF_INSTANCE(GetPhysicalDeviceMemoryProperties, physical)(physical, out);
    for (uint32_t i = 0; heap_bytes && i < out->memoryHeapCount; i++) out->memoryHeaps[i].size = heap_bytes;
    for (uint32_t i = 0; incoherent && i < out->memoryTypeCount; i++)
        out->memoryTypes[i].propertyFlags &= ~VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    if (!carve_out) return;
    out->memoryHeaps[1] = (VkMemoryHeap){out->memoryHeaps[0].size, 0};
    out->memoryTypes[1] = (VkMemoryType){out->memoryTypes[0].propertyFlags & ~VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 1};
    out->memoryHeaps[0].size = carve_out;
    out->memoryTypes[0].propertyFlags = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
    out->memoryHeapCount = out->memoryTypeCount = 2;
}

static void GetBufferMemoryRequirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements *out) {
    NEXT(GetBufferMemoryRequirements, device)(device, buffer, out);
    if (carve_out) out->memoryTypeBits = 3;
}

static void GetPhysicalDeviceMemoryProperties2(VkPhysicalDevice physical, VkPhysicalDeviceMemoryProperties2 *out) {
    GetPhysicalDeviceMemoryProperties(physical, &out->memoryProperties);  // and no budget
}

static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info, ALLOCATOR, VkDeviceMemory *out) {
    long total = allocated_bytes + info->allocationSize;
    if ((room_bytes && total > room_bytes) || (heap_bytes && total > heap_bytes)) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    long local = carve_out && info->memoryTypeIndex == 0 ? info->allocationSize : 0;
    if (local && local_bytes + local > carve_out) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    VkMemoryAllocateInfo real = *info;
    if (carve_out) real.memoryTypeIndex = 0;
    VkResult result = NEXT(AllocateMemory, device)(device, &real, allocator, out);
    if (result < 0) return result;
    struct Memory *memory = find_memory(NULL, *out);
    memory->size = info->allocationSize, memory->local = local, local_bytes += local;
    objects++;
    allocated_bytes += info->allocationSize;
    return result;
}

static void FreeMemory(VkDevice device, VkDeviceMemory handle, ALLOCATOR) {
    struct Memory *memory = find_memory(handle, NULL);
    objects--;
    allocated_bytes -= memory->size;
    local_bytes -= memory->local;
    free(memory->copy);
    memory->key = NULL;
    NEXT(FreeMemory, device)(device, handle, allocator);
}

static VkResult MapMemory(VkDevice device, VkDeviceMemory handle, VkDeviceSize offset, VkDeviceSize size, VkMemoryMapFlags flags, void **out) {
    VkResult result = NEXT(MapMemory, device)(device, handle, offset, size, flags, out);
    struct Memory *memory = find_memory(handle, NULL);
    if (result >= 0 && incoherent) memory->real = *out, *out = memory->copy = calloc(1, memory->size);
    return result;
}

#define SYNCHRONIZER(name, target, source)                                                          \
    static VkResult name(VkDevice device, uint32_t count, const VkMappedMemoryRange *ranges) {      \
        for (const VkMappedMemoryRange *range = ranges; range < ranges + count; range++) {          \
            struct Memory *memory = find_memory(range->memory, NULL);                               \
            if (memory->copy) memcpy(memory->target + range->offset, memory->source + range->offset, range->size); \
        }                                                                                           \
        return NEXT(name, device)(device, count, ranges);                                           \
    }
SYNCHRONIZER(FlushMappedMemoryRanges, real, copy)
SYNCHRONIZER(InvalidateMappedMemoryRanges, copy, real)

static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *infos, VkFence fence) {
    if (failing_submits && failing_submits--) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    if (lose_at && --lose_at == 0) OWNER(queue)->lost = 1;
    if (OWNER(queue)->lost) return VK_ERROR_DEVICE_LOST;
    submissions++;
    return NEXT(QueueSubmit, queue)(queue, count, infos, fence);
}

static VkResult WaitForFences(VkDevice device, uint32_t count, const VkFence *fences, VkBool32 all, uint64_t timeout) {
    if (OWNER(device)->lost) return VK_ERROR_DEVICE_LOST;
    if (interrupt_at && --interrupt_at == 0 && raise(SIGINT) == 0 && timeout <= 100000000) return VK_TIMEOUT;
    return NEXT(WaitForFences, device)(device, count, fences, all, timeout);
}

static VkResult CreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count, const VkComputePipelineCreateInfo *infos, ALLOCATOR, VkPipeline *out) {
    if (failing_pipelines && failing_pipelines--) return VK_ERROR_OUT_OF_HOST_MEMORY;
    VkResult result = NEXT(CreateComputePipelines, device)(device, cache, count, infos, allocator, out);
    if (result >= 0) objects += count;
    return result;
}

static VkResult CreatePipelineCache(VkDevice device, const VkPipelineCacheCreateInfo *info, ALLOCATOR, VkPipelineCache *out) {
    cache_bytes_given = info->initialDataSize;
    objects++;
    return NEXT(CreatePipelineCache, device)(device, info, allocator, out);
}

#define COUNTED(DO) DO(Buffer) DO(Fence) DO(CommandPool) DO(DescriptorPool) DO(QueryPool) DO(ShaderModule) DO(PipelineLayout) DO(DescriptorSetLayout)
#define CREATOR(Kind)                                                                               \
    static VkResult Create##Kind(VkDevice device, const Vk##Kind##CreateInfo *info, ALLOCATOR, Vk##Kind *out) { \
        VkResult result = NEXT(Create##Kind, device)(device, info, allocator, out);                 \
        objects += result >= 0;                                                                     \
        return result;                                                                              \
    }
#define DESTROYER(Kind)                                                                             \
    static void Destroy##Kind(VkDevice device, Vk##Kind handle, ALLOCATOR) {                        \
        objects -= handle != VK_NULL_HANDLE;                                                        \
        NEXT(Destroy##Kind, device)(device, handle, allocator);                                     \
    }
COUNTED(CREATOR) COUNTED(DESTROYER) DESTROYER(Pipeline) DESTROYER(PipelineCache)

#define OFFER(function) if (!strcmp(name, "vk" #function)) return (PFN_vkVoidFunction)function;
#define OFFER_BOTH(Kind) OFFER(Create##Kind) OFFER(Destroy##Kind)

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name) {
    OFFER(GetDeviceProcAddr) OFFER(DestroyDevice) OFFER(QueueSubmit) OFFER(WaitForFences)
    OFFER(AllocateMemory) OFFER(FreeMemory) OFFER(MapMemory) OFFER(GetBufferMemoryRequirements)
    OFFER(FlushMappedMemoryRanges) OFFER(InvalidateMappedMemoryRanges)
    OFFER(CreateComputePipelines) OFFER(DestroyPipeline) OFFER_BOTH(PipelineCache) COUNTED(OFFER_BOTH)
    return ((PFN_vkGetDeviceProcAddr)OWNER(device)->next)(device, name);
}

static PFN_vkVoidFunction GetInstanceProcAddr(VkInstance instance, const char *name) {
    OFFER(GetInstanceProcAddr) OFFER_BOTH(Instance) OFFER(CreateDevice) OFFER(GetPhysicalDeviceProperties)
    OFFER(GetPhysicalDeviceMemoryProperties) OFFER(GetPhysicalDeviceMemoryProperties2)
    return instance ? ((PFN_vkGetInstanceProcAddr)OWNER(instance)->next)(instance, name) : NULL;
}

VkResult vkNegotiateLoaderLayerInterfaceVersion(VkNegotiateLayerInterface *interface) {
    interface->loaderLayerInterfaceVersion = 2;
    interface->pfnGetInstanceProcAddr = GetInstanceProcAddr;
    interface->pfnGetDeviceProcAddr = GetDeviceProcAddr;
    return VK_SUCCESS;
}

"""The Vulkan loader, an instance, and result codes as errors."""

import ctypes
import functools
import itertools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lapilli.base.errors import DeviceError, OutOfMemoryError

_ADVICE = {
    "linux": "install the loader and your GPU's driver (Debian and Ubuntu: "
    "`apt install libvulkan1 mesa-vulkan-drivers`, which includes a software driver)",
    "win32": "install or update your GPU's driver, which brings Vulkan with it",
    "darwin": "install MoltenVK and the loader: `brew install molten-vk vulkan-loader`",
}
INSTALL_ADVICE = _ADVICE.get(sys.platform, _ADVICE["linux"])
_OUT_OF_MEMORY = {
    "VK_ERROR_OUT_OF_HOST_MEMORY",
    "VK_ERROR_OUT_OF_DEVICE_MEMORY",
    "VK_ERROR_OUT_OF_POOL_MEMORY",
    "VK_ERROR_TOO_MANY_OBJECTS",
    "VK_ERROR_FRAGMENTED_POOL",
    "VK_ERROR_MEMORY_MAP_FAILED",
}
_PORTABILITY = "VK_KHR_portability_enumeration"
FORKED = (
    "this process was forked after its parent had started Vulkan, and drivers do not survive a "
    "fork; start workers with multiprocessing's 'spawn' method"
)
_started_in: int | None = None
_lifetimes = threading.RLock()


@contextmanager
def exclusive() -> Iterator[None]:
    """Guards the making and destroying of instances and devices, which loads and unloads drivers.

    Older loaders and layers keep global tables that two threads must not change at once.
    """
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise DeviceError(FORKED)
    _started_in = os.getpid()
    with _lifetimes:
        yield


@functools.cache
def api() -> Any:
    """The `vulkan` package: `.lib` has the C functions, `.ffi` the types."""
    if sys.platform == "darwin":
        # dlopen does not search these folders, but finds a library that is already loaded.
        for folder in (os.environ.get("VULKAN_SDK", "/usr/local"), "/opt/homebrew"):
            with suppress(OSError):
                ctypes.CDLL(f"{folder}/lib/libvulkan.dylib", ctypes.RTLD_GLOBAL)
                break
    try:
        import vulkan
    except OSError as error:
        raise DeviceError(f"the Vulkan loader was not found; {INSTALL_ADVICE}") from error
    return vulkan


def check(result: int, action: str) -> None:
    """Raise the error that a failing VkResult stands for."""
    if result >= 0:
        return
    name = api().ffi.typeof("VkResult").elements.get(result, f"VkResult {result}")
    if name in _OUT_OF_MEMORY:
        raise OutOfMemoryError(f"out of memory: could not {action} ({name})")
    if name == "VK_ERROR_DEVICE_LOST":
        raise DeviceError(f"the device was lost: could not {action} ({name})")
    raise DeviceError(f"could not {action} ({name})")


def version() -> tuple[int, int, int]:
    """The loader's version."""
    vk = api()
    packed = vk.ffi.new("uint32_t*")
    try:
        check(vk.lib.vkEnumerateInstanceVersion(packed), "read the loader's version")
    except AttributeError:
        raise DeviceError(f"the Vulkan loader predates Vulkan 1.1; {INSTALL_ADVICE}") from None
    return packed[0] >> 22 & 0x7F, packed[0] >> 12 & 0x3FF, packed[0] & 0xFFF


@functools.cache
def _structure_types() -> dict[str, int]:
    names = api().ffi.typeof("VkStructureType").relements
    prefix = "VK_STRUCTURE_TYPE_"
    return {"vk" + name[len(prefix) :].replace("_", "").lower(): names[name] for name in names}


def struct(name: str, **fields: Any) -> Any:
    """A pointer to a new structure with its sType set. The caller keeps its pointees alive."""
    return api().ffi.new(f"{name}*", {"sType": _structure_types()[name.lower()], **fields})


def chain(*structs: Any) -> Any:
    """Link structures through pNext, and give the first."""
    for first, second in itertools.pairwise(structs):
        first.pNext = second
    return structs[0]


def string(characters: Any) -> str:
    return str(api().ffi.string(characters).decode(errors="replace"))


def enumerate_all(function: Any, element: str, *arguments: Any, typed: bool = False) -> Any:
    """The array that a count-then-fill Vulkan function gives."""
    ffi = api().ffi
    count = ffi.new("uint32_t*")
    check(function(*arguments, count, ffi.NULL) or 0, f"list each {element}")
    items = ffi.new(f"{element}[]", count[0])
    for item in items if typed else ():
        item.sType = _structure_types()[element.lower()]
    check(function(*arguments, count, items) or 0, f"list each {element}")
    return items


class Names:
    """A C array of strings, and the memory behind it."""

    def __init__(self, names: list[str]) -> None:
        ffi = api().ffi
        self._strings = [ffi.new("char[]", name.encode()) for name in names]
        self.count = len(names)
        self.array = ffi.new("char*[]", self._strings)


class Instance:
    """A VkInstance of version 1.1 or, where the loader has it, 1.2."""

    def __init__(self, *, portable: bool = True) -> None:
        vk = api()
        self.version = vk.VK_MAKE_VERSION(*min(version(), (1, 2, 0)))
        offered = enumerate_all(
            vk.lib.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", vk.ffi.NULL
        )
        # MoltenVK is listed only to an instance that asks for portability drivers.
        portable &= any(string(entry.extensionName) == _PORTABILITY for entry in offered)
        extensions = Names([_PORTABILITY] if portable else [])
        application = struct("VkApplicationInfo", apiVersion=self.version)
        info = struct(
            "VkInstanceCreateInfo",
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
            pApplicationInfo=application,
            enabledExtensionCount=extensions.count,
            ppEnabledExtensionNames=extensions.array,
        )
        handle = vk.ffi.new("VkInstance*")
        result = vk.lib.vkCreateInstance(info, vk.ffi.NULL, handle)
        if result == vk.VK_ERROR_INCOMPATIBLE_DRIVER:
            raise DeviceError(f"no Vulkan driver was found; {INSTALL_ADVICE}")
        check(result, "start Vulkan")
        self.handle = handle[0]

    def physical_devices(self) -> list[Any]:
        function = api().lib.vkEnumeratePhysicalDevices
        try:
            return list(enumerate_all(function, "VkPhysicalDevice", self.handle))
        except DeviceError as error:  # what the loader says when its drivers find no hardware
            raise DeviceError(f"no Vulkan device was found: {error}; {INSTALL_ADVICE}") from None

    def function(self, name: str) -> Any:
        """An extension's function."""
        vk = api()
        return vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(self.handle, name.encode()))

    def close(self) -> None:
        api().lib.vkDestroyInstance(self.handle, api().ffi.NULL)

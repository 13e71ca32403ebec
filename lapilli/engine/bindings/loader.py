"""The Vulkan loader, an instance, and result codes as errors."""

import functools
import importlib.util
import itertools
import os
import runpy
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from lapilli.base.errors import DeviceError, OutOfMemoryError

CONTAINER_ADVICE = (
    "in an NVIDIA container, `apt install libegl1 libxext6` and add graphics to "
    "NVIDIA_DRIVER_CAPABILITIES"
)
_ADVICE = {
    "linux": "install the loader and your GPU's driver (Debian and Ubuntu: "
    "`apt install libvulkan1 mesa-vulkan-drivers`, which includes a software driver); "
    + CONTAINER_ADVICE,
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
_instance: "Instance | None" = None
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
    if sys.platform == "darwin" and (library := _macos_loader()):
        _redirect_to(library)
    try:
        import vulkan
    except OSError as error:
        raise DeviceError(f"the Vulkan loader was not found; {INSTALL_ADVICE}") from error
    return vulkan


def _macos_loader() -> Path | None:
    """The SDK's or Homebrew's, in folders that dlopen does not search."""
    named = (os.environ.get(name) for name in ("VULKAN_SDK", "HOMEBREW_PREFIX"))
    prefixes = [*filter(None, named), "/opt/homebrew", "/usr/local"]
    return next(filter(Path.exists, (Path(p, "lib", "libvulkan.dylib") for p in prefixes)), None)


def _redirect_to(library: Path) -> None:
    """`vulkan` opens the loader by a bare name when it is imported. Hand it this file instead."""
    spec = None if "vulkan" in sys.modules else importlib.util.find_spec("vulkan")
    if spec is None or spec.origin is None:
        return
    ffi = runpy.run_path(str(Path(spec.origin).with_name("_vulkancache.py")))["ffi"]
    members = {name: getattr(ffi, name) for name in dir(ffi) if not name.startswith("_")}
    members["dlopen"] = lambda _: ffi.dlopen(str(library))
    declarations = sys.modules["vulkan._vulkancache"] = ModuleType("vulkan._vulkancache")
    vars(declarations)["ffi"] = SimpleNamespace(**members)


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


# Structures that the `vulkan` package lacks: the sType, and one of its own with the same layout.
_NEWER = {
    "VkPhysicalDeviceShaderBfloat16FeaturesKHR": (
        1000141000,
        "VkPhysicalDeviceMultiviewFeatures",
        {
            "shaderBFloat16Type": "multiview",
            "shaderBFloat16CooperativeMatrix": "multiviewTessellationShader",
        },
    )
}


def struct(name: str, **fields: Any) -> Any:
    """A pointer to a new structure with its sType set. The caller keeps its pointees alive."""
    if name in _NEWER:
        kind, alike, members = _NEWER[name]
        renamed = {members[member]: value for member, value in fields.items()}
        return api().ffi.new(f"{alike}*", {"sType": kind, **renamed})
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

    def __init__(self) -> None:
        vk = api()
        self.version = vk.VK_MAKE_VERSION(*min(version(), (1, 2, 0)))
        offered = enumerate_all(
            vk.lib.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", vk.ffi.NULL
        )
        # MoltenVK is listed only to an instance that asks for portability drivers.
        portable = any(string(entry.extensionName) == _PORTABILITY for entry in offered)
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
        try:
            function = vk.lib.vkEnumeratePhysicalDevices
            self.physical_devices = list(enumerate_all(function, "VkPhysicalDevice", self.handle))
        except DeviceError as error:  # what the loader says when its drivers find no hardware
            self.close()
            raise DeviceError(f"no Vulkan device was found: {error}; {INSTALL_ADVICE}") from None

    def function(self, name: str) -> Any:
        """An extension's function."""
        vk = api()
        return vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(self.handle, name.encode()))

    def close(self) -> None:
        api().lib.vkDestroyInstance(self.handle, api().ffi.NULL)


def instance() -> Instance:
    """The process's one instance, which is never destroyed.

    NVIDIA's Linux driver gives wrong subgroup ids once a process has made and destroyed about 11.
    """
    global _instance
    with exclusive():
        if _instance is None:
            _instance = Instance()
        return _instance

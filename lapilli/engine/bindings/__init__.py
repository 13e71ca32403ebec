"""The only code that imports `kp` or `vulkan`, and then only when a device is asked for."""

import importlib.util
from collections.abc import Callable

from lapilli.base import settings
from lapilli.base.errors import ArgumentError
from lapilli.engine.bindings.device import Device
from lapilli.engine.bindings.loader import exclusive
from lapilli.engine.bindings.protocol import Binding, PipelineSource

NAMES = ("kompute", "direct")


def choose_name(wanted: str | None) -> str:
    """The binding to use: the one asked for, else Kompute wherever it is installed."""
    if wanted is None and settings.text("BINDING"):
        return settings.choice("BINDING", NAMES)
    if wanted is None:
        return "kompute" if has_kompute() else "direct"
    if wanted not in NAMES:
        raise ArgumentError(f"binding is {wanted!r}; expected 'kompute' or 'direct'")
    return wanted


def has_kompute() -> bool:
    return importlib.util.find_spec("kp") is not None


def open_binding(
    name: str, device: Device, transfer_kernel: Callable[[], PipelineSource]
) -> Binding:
    """Open a device, using no more of its features than `device` lists."""
    with exclusive():
        if name == "kompute":
            from lapilli.engine.bindings.kompute import KomputeBinding

            return KomputeBinding(device, transfer_kernel())
        from lapilli.engine.bindings.direct import DirectBinding

        return DirectBinding(device)

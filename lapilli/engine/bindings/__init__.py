"""The only code that imports `kp` or `vulkan`, and then only when a device is asked for."""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

from lapilli.base import settings
from lapilli.base.errors import ArgumentError
from lapilli.engine.bindings.device import ADDRESSES_FROM_MESA, Device
from lapilli.engine.bindings.loader import exclusive
from lapilli.engine.bindings.protocol import Binding, PipelineSource

NAMES = ("kompute", "direct")  # those that reach a Vulkan driver
EMULATED = "emulated"


class Choice(NamedTuple):
    name: str
    reason: str


def asked_for(wanted: str | None) -> Choice | None:
    """The binding that an argument or the environment names, if either does."""
    if wanted is None:
        named = settings.text("BINDING") and settings.choice("BINDING", NAMES)
        return Choice(named, "LAPILLI_BINDING names it") if named else None
    if wanted == EMULATED:
        raise ArgumentError(
            "binding is 'emulated', which needs an emulated card as the device, such as "
            "'emulated:amd-rdna3'"
        )
    if wanted not in NAMES:
        raise ArgumentError(f"binding is {wanted!r}; expected 'kompute' or 'direct'")
    return Choice(wanted, "it was asked for")


def choose(device: Device, wanted: str | None) -> Choice:
    """The binding for a device. An emulated card has only one, which stands in for "direct"."""
    if not device.is_emulated:
        return asked_for(wanted) or default_for(device)
    if wanted not in (None, EMULATED, "direct"):
        raise ArgumentError(
            f"binding is {wanted!r}, and {device.name} has its own; leave the binding out"
        )
    return Choice(EMULATED, "the card is an emulated one")


def default_for(device: Device) -> Choice:
    """The direct binding wherever it can use something that Kompute cannot."""
    if not device.is_software:
        return Choice(
            "direct",
            "Kompute would wait for a GPU after every step, read from uncached memory and leave "
            "matrix hardware unused",
        )
    if device.mesa >= ADDRESSES_FROM_MESA:
        return Choice("direct", "Kompute cannot use this driver's buffer addresses")
    if not has_kompute():
        return Choice("direct", "Kompute is not installed")
    return Choice("kompute", "it is installed, and gives up nothing on this software driver")


def has_kompute() -> bool:
    return importlib.util.find_spec("kp") is not None


def open_binding(
    name: str, device: Device, transfer_kernel: Callable[[], PipelineSource]
) -> Binding:
    """Open a device, using no more of its features than `device` lists."""
    if name == EMULATED:
        from lapilli.engine.bindings.emulated.binding import EmulatedBinding

        return EmulatedBinding(device)
    with exclusive():
        if name == "kompute":
            from lapilli.engine.bindings.kompute import KomputeBinding

            return KomputeBinding(device, transfer_kernel())
        from lapilli.engine.bindings.direct import DirectBinding

        return DirectBinding(device)

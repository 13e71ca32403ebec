"""Listing the Vulkan devices, and choosing one."""

import numbers
import warnings
from pathlib import Path

from lapilli.base.errors import DeviceError, DTypeError
from lapilli.engine.bindings.device import Device
from lapilli.engine.bindings.emulated import cards
from lapilli.engine.bindings.loader import (
    CONTAINER_ADVICE,
    INSTALL_ADVICE,
    exclusive,
    instance,
)
from lapilli.engine.bindings.properties import describe

_PREFERENCE = ("discrete", "integrated", "virtual", "other", "cpu")
_NVIDIA_NODE = Path("/dev/nvidiactl")
_warned_of_software = False


def devices() -> list[Device]:
    """Every device with Vulkan 1.1 or later. Raises `DeviceError` without a loader or driver."""
    with exclusive():
        found = [describe(index) for index in range(len(instance().physical_devices))]
    return [device for device in found if device is not None]


def find(wanted: int | str | Device | None) -> Device:
    """The device that an `Engine` opens. For an emulated card, no Vulkan library is loaded."""
    if isinstance(wanted, Device) and wanted.is_emulated:
        return wanted
    if isinstance(wanted, str) and cards.is_emulated(wanted):
        return cards.named(wanted)
    found: list[Device] = []
    try:
        found = devices()
        return choose(found, wanted)
    except DeviceError as error:
        advice = cards.suggestion(wanted) or ("" if found else f". {cards.ADVICE}")
        error.args = (f"{error}{advice}",)
        raise


def choose(found: list[Device], wanted: int | str | Device | None) -> Device:
    """The device with an index or a part of a name; by default the most capable kind."""
    if not found:
        raise DeviceError(f"no device with Vulkan 1.1 was found; {INSTALL_ADVICE}")
    if isinstance(wanted, Device):
        return same_device(found, wanted)
    if isinstance(wanted, bool) or not isinstance(wanted, numbers.Integral | str | None):
        raise DTypeError(f"device must be an index or a part of a name, not {wanted!r}")
    text = "" if wanted is None else str(wanted).strip().lower()
    matches = [device for device in found if str(device.index) == text]
    # A short number is an index; a longer one, such as 4090, is a part of a name.
    if not matches and isinstance(wanted, str | None) and not (text.isdigit() and len(text) < 3):
        matches = [d for d in found if text in f"{d.vendor} {d.name} {d.driver}".lower()]
    if not matches:
        raise _no_match(repr(wanted), found)
    device = min(matches, key=lambda device: _PREFERENCE.index(device.type))
    if wanted is None and device.is_software:
        _warn_of_software(device)
    return device


def same_device(found: list[Device], wanted: Device) -> Device:
    """A device that was listed elsewhere, perhaps by a process whose drivers came in another order.

    Two drivers of one card may give it the same UUID, so the driver and then the index break ties.
    """
    matches = [
        d for d in found if (d.uuid == wanted.uuid if wanted.uuid else d.index == wanted.index)
    ]
    if not matches:
        raise _no_match(f"{wanted.name} (UUID {wanted.uuid or 'unknown'})", found)
    return min(matches, key=lambda d: (d.driver != wanted.driver, d.index != wanted.index))


def _no_match(wanted: str, found: list[Device]) -> DeviceError:
    listing = "; ".join(f"{device.index}: {device.name}" for device in found)
    return DeviceError(f"no device matches {wanted}; the devices are {listing}")


def _warn_of_software(device: Device) -> None:
    global _warned_of_software
    if not _warned_of_software:
        _warned_of_software = True
        hidden = f" (NVIDIA's is hidden: {CONTAINER_ADVICE})" if _NVIDIA_NODE.exists() else ""
        warnings.warn(
            f"no GPU was found{hidden}, so Lapilli runs on the software driver {device.name}, "
            "which is much slower; set LAPILLI_DEVICE to choose it without this warning",
            stacklevel=5,
        )

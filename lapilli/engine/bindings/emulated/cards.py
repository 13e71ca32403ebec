"""The cards that can be emulated, as their drivers describe them.

`scripts/cards describe` writes cards.json from Mesa's drivers. The drivers that cannot run there
are derived from those descriptions, with the lowest limits in Khronos's Vulkan-Profiles.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from lapilli.base.errors import DeviceError
from lapilli.engine.bindings.device import EMULATED_PREFIX, Device

DESCRIPTIONS = Path(__file__).with_name("cards.json")
_AMD_WINDOWS, _INTEL_WINDOWS, _MOLTENVK = 1, 5, 14  # values of VkDriverId


@functools.cache
def described(file: Path = DESCRIPTIONS) -> Mapping[str, Device]:
    """Each card by its short name, as `lapilli.devices()` would list the real one."""
    cards = msgspec.json.decode(file.read_bytes(), type=dict[str, Device])
    amd = with_driver(cards["amd-rdna3"], _AMD_WINDOWS, shared_bytes=2**15, push_bytes=128)
    intel = with_driver(
        cards["intel-arc-b"],
        _INTEL_WINDOWS,
        shared_bytes=2**15,
        storage_range=2**30,
        offset_alignment=64,
    )
    apple = with_driver(
        cards["intel-iris-xe"].without(["subgroup_size_control", "float16_denormals"]),
        _MOLTENVK,
        shared_bytes=2**15,
        subgroup_sizes=(4, 32),
    )
    return cards | {
        "amd-windows": replace(amd, name="AMD RDNA 3", driver="AMD's driver for Windows"),
        "intel-windows": replace(intel, name="Intel Arc B", driver="Intel's driver for Windows"),
        "apple": replace(apple, name="Apple M", vendor="Apple", driver="MoltenVK 1.3.0"),
    }


def with_driver(card: Device, driver_id: int, **limits: Any) -> Device:
    """The same card under another driver, which may have other limits."""
    return replace(
        card,
        driver="",
        limits=replace(card.limits, **limits),
        hardware=replace(card.hardware, driver_id=driver_id),
    )


def emulate(card: Device, name: str | None = None) -> Device:
    """The device that an `Engine` opens to emulate any card.

    It has no timestamps, because the interpreter's time says nothing about the card's.
    """
    name = EMULATED_PREFIX + (name or card.name).removeprefix(EMULATED_PREFIX)
    return replace(card.without(["timestamps"]), index=-1, name=name, uuid="")


def emulated_devices() -> list[Device]:
    return [emulate(card, name) for name, card in described().items()]


def is_emulated(wanted: object) -> bool:
    """Whether the `device` argument of an `Engine` asks for an emulated card."""
    if isinstance(wanted, Device):
        return wanted.is_emulated
    return isinstance(wanted, str) and wanted.partition(":")[0].strip().lower() == "emulated"


def named(wanted: str) -> Device:
    """The emulated card with a name such as "emulated:amd-rdna3"."""
    name = wanted.partition(":")[2].strip().lower()
    if name not in described():
        raise DeviceError(
            f"no emulated card matches {wanted!r}; write {EMULATED_PREFIX}NAME, where NAME is one "
            f"of {', '.join(described())}"
        )
    return emulate(described()[name], name)

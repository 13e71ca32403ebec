"""The cards that can be emulated, as their drivers describe them.

`scripts/cards describe` writes cards.json from Mesa's drivers. The drivers that cannot run there
are derived from those descriptions, with the lowest limits in Khronos's Vulkan-Profiles.
"""

import difflib
import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from lapilli.base.errors import DeviceError
from lapilli.engine.bindings.device import EMULATED_PREFIX, Device

DESCRIPTIONS = Path(__file__).with_name("cards.json")
ADVICE = (
    "An emulated card, such as emulated:amd-rdna3, checks kernels and needs no driver; "
    "`lapilli devices --emulated` lists them."
)
SUBGROUP_SIZES = tuple(2**power for power in range(8))  # those that Vulkan allows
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


def subgroup_sizes(card: Device) -> list[int]:
    least, most = card.limits.subgroup_sizes
    return [size for size in SUBGROUP_SIZES if least <= size <= most]


def may_run_partial_subgroups(card: Device) -> bool:
    """Whether the card's driver may run fewer lanes in a subgroup than gl_SubgroupSize says.

    Where a pipeline requires no size, Vulkan fixes gl_SubgroupSize at the size that the device
    reports, and lets a subgroup start with inactive lanes. Intel's drivers make use of that: they
    choose a width for each kernel. No other vendor's are known to.
    """
    return card.vendor == "Intel"


def with_subgroup_size(card: Device, size: int) -> Device:
    """The same emulated card, with a driver that runs `size` lanes where a kernel lets it."""
    name = card.name.removesuffix(f":{driver_subgroup_size(card)}")
    if not may_run_partial_subgroups(card):
        card = replace(card, limits=replace(card.limits, subgroup_size=size))
    return replace(card, name=f"{name}:{size}")


def driver_subgroup_size(card: Device) -> int:
    """How many lanes of a subgroup run where a kernel requires no size."""
    in_name = (size for size in subgroup_sizes(card) if card.name.endswith(f":{size}"))
    return next(in_name, card.limits.subgroup_size)


def emulated_devices() -> list[Device]:
    return [emulate(card, name) for name, card in described().items()]


def is_emulated(wanted: object) -> bool:
    """Whether the `device` argument of an `Engine` asks for an emulated card."""
    if isinstance(wanted, Device):
        return wanted.is_emulated
    return isinstance(wanted, str) and wanted.partition(":")[0].strip().lower() == "emulated"


def named(wanted: str) -> Device:
    """The emulated card with a name such as "emulated:amd-rdna3" or "emulated:intel-arc-a:8"."""
    name, has_size, size = map(str.strip, wanted.lower().partition(":")[2].partition(":"))
    if name not in described():
        raise DeviceError(
            f"no emulated card matches {wanted!r}; write {EMULATED_PREFIX}NAME, where NAME is one "
            f"of {', '.join(described())}{suggestion(wanted)}"
        )
    card = emulate(described()[name], name)
    if not has_size:
        return card
    sizes = list(map(str, subgroup_sizes(card)))
    if size not in sizes:
        raise DeviceError(
            f"{wanted!r} asks for subgroups of {size!r}, and {card.name} has {' or '.join(sizes)}"
        )
    return with_subgroup_size(card, int(size))


def suggestion(wanted: object) -> str:
    """A sentence to add to an error if `wanted` is close to an emulated card's name, else ""."""
    text = str(wanted).strip().lower()
    # The prefix is compared apart, since it alone would make any two names look alike.
    name = re.sub(r"^emu[a-z]*[^a-z]*|:\d+$", "", text)
    close = difflib.get_close_matches(name, described(), 1, 0.8)
    return f". Did you mean {EMULATED_PREFIX}{close[0]}?" if close else ""

"""`lapilli devices`."""

import argparse

from lapilli import DeviceError, devices
from lapilli.base.tables import table
from lapilli.cli.common import FINE, add_json_option, print_json, say
from lapilli.engine.bindings.device import Device, as_json
from lapilli.engine.bindings.emulated import cards

_OTHER_SIZES = "To run another subgroup size, add it to the name, as in emulated:intel-arc-a:8."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--emulated", action="store_true", help="list the emulated cards instead")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    try:
        found = cards.emulated_devices() if arguments.emulated else devices()
    except DeviceError:
        say(cards.ADVICE)
        raise
    if arguments.json:
        print_json([as_json(device) for device in found])
    elif arguments.emulated:
        print(f"{_emulated_table(found)}\n\n{_OTHER_SIZES}")
    else:
        print(f"{_table(found)}\n\n{cards.ADVICE}")
    return FINE


def _table(found: list[Device]) -> str:
    header = ("index", "name", "vendor", "type", "memory", "driver")
    rows = [
        (d.index, d.name, d.vendor, d.type, f"{d.limits.memory_bytes / 2**30:.1f} GiB", d.driver)
        for d in found
    ]
    return table(header, rows, right=(0, 4))


def _emulated_table(found: list[Device]) -> str:
    rows = [
        (
            card.name,
            card.type,
            card.limits.subgroup_size,
            ", ".join(str(n) for n in cards.subgroup_sizes(card) if n != card.limits.subgroup_size),
            f"{card.limits.shared_bytes // 1024} KiB",
            card.driver,
        )
        for card in found
    ]
    header = ("name", "type", "subgroup", "other sizes", "shared memory", "poses as driver")
    return table(header, rows, right=(2, 4))

"""`lapilli devices`."""

import argparse
import dataclasses
from typing import Any

from lapilli import Device, devices
from lapilli.base.tables import table
from lapilli.cli.common import FINE, add_json_option, print_json


def configure(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    found = devices()
    if arguments.json:
        print_json([as_json(device) for device in found])
        return FINE
    header = ("index", "name", "vendor", "type", "memory", "driver")
    rows = [
        (d.index, d.name, d.vendor, d.type, f"{d.limits.memory_bytes / 2**30:.1f} GiB", d.driver)
        for d in found
    ]
    print(table(header, rows, right=(0, 4)))
    return FINE


def as_json(device: Device) -> dict[str, Any]:
    return {**dataclasses.asdict(device), "features": sorted(device.features)}

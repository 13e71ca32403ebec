"""`lapilli devices`."""

import argparse

from lapilli import devices
from lapilli.base.tables import table
from lapilli.cli.common import FINE, add_json_option, print_json
from lapilli.engine.bindings.device import as_json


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

"""What the subcommands share. Results go to standard output, and all else to standard error."""

import argparse
import json
import re
import sys
from typing import Any

from lapilli import ArgumentError, Engine

FINE, FAULT, BAD_INPUT = 0, 1, 2


def add_engine_options(parser: argparse.ArgumentParser, *, several: bool = False) -> None:
    meaning = "an index or a part of a name from `lapilli devices`, or emulated:CARD"
    if several:
        meaning += "; a list such as 0,1 splits the layers"
        parser.add_argument("--device", action="extend", type=_device_list, help=meaning)
    else:
        parser.add_argument("--device", help=meaning)
    parser.add_argument("--binding", choices=("kompute", "direct"), help="how to reach Vulkan")


def _device_list(text: str) -> list[str]:
    """Split at commas, but not at those in brackets, which are a part of a device's name."""
    devices = [device.strip() for device in re.split(r",(?![^(]*\))", text)]
    if not all(devices):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty entry; expected a list like 0,1")
    return devices


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a machine-readable result")


def open_engine(arguments: argparse.Namespace) -> Engine:
    return Engine(arguments.device, arguments.binding)


def open_engine_to_time(arguments: argparse.Namespace) -> Engine:
    engine = open_engine(arguments)
    if engine.device.is_emulated:
        engine.close()
        raise ArgumentError(
            f"{arguments.command}: {engine.device.name} runs in an interpreter, whose time says "
            "nothing about the card's; name a real device with --device"
        )
    return engine


def say(message: str) -> None:
    print(message, file=sys.stderr)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))

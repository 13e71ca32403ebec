"""`lapilli profile`. The script runs in a Python of its own, whose engines save their counts."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from lapilli import ArgumentError, Device, DeviceError, devices
from lapilli.base.files import replacing
from lapilli.cli.common import add_json_option, say
from lapilli.cli.signals import SignalRelay
from lapilli.profiling import process, report, traps
from lapilli.profiling.counts import Profile

_KILLED_BY = 128  # plus the signal's number, as a shell reports it
_PYTHON_SUFFIXES = (".py", ".pyi", ".pyw")
# A report begins in one of these ways, as text or as JSON.
_REPORT_START = re.compile(rb'The script ran for \d|\{\s*"exit_status": \d+,\s*"seconds": ')


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--json] [-o FILE] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    add("-o", "--output", type=Path, metavar="FILE", help="write the report to this file")
    add("words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and all of its own arguments")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise ArgumentError("profile: name a script, as in `lapilli profile train.py`")
    if not arguments.is_module:
        Path(words[0]).stat()  # for its error
    if arguments.output and _must_be_kept(arguments.output):
        raise ArgumentError(
            f"profile: --output {arguments.output} exists and is no earlier report; name another "
            "file, or delete that one"
        )
    command = [sys.executable, "-m" if arguments.is_module else "--", *words]
    # The relay ends last, so that no signal comes between the script's end and the report.
    with SignalRelay() as relay, ExitStack() as stack:
        # A file that cannot be written is refused now, and not after a long run.
        output = arguments.output and stack.enter_context(replacing(arguments.output))
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="lapilli-profile-", ignore_cleanup_errors=True)
        )
        start = time.monotonic()
        keeps_stdout = bool(output) or not arguments.json
        status = _run_script(relay, command, folder, keeps_stdout=keeps_stdout)
        seconds, profile = time.monotonic() - start, process.load(Path(folder))
        if any(use.type == "cpu" for use in profile.devices):
            profile.advice[:0] = traps.of_devices(profile.devices, _devices())
        text = _json(profile, seconds, status) if arguments.json else report.text(profile, seconds)
        if output and _must_be_kept(arguments.output):
            say(f"\n{text}")
            raise ArgumentError(
                f"profile: --output {arguments.output} was written while the script ran, so it is "
                "kept, and the report is above"
            )
        if output:
            output.write(f"{text}\n".encode(errors="backslashreplace"))
        elif arguments.json:
            print(text)
        else:
            say(f"\n{text}")
    return status


def _must_be_kept(path: Path) -> bool:
    """A report may replace only an earlier report or an empty file, and never Python source."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(64)
    is_source = path.resolve().suffix.lower() in _PYTHON_SUFFIXES
    return is_source or not (start == b"" or _REPORT_START.match(start))


def _run_script(
    relay: SignalRelay, command: Sequence[str], folder: str, *, keeps_stdout: bool
) -> int:
    """Run the script to its end, and return its exit status."""
    environment, stdout = os.environ | {"LAPILLI_PROFILE": folder}, None if keeps_stdout else 2
    status = relay.run(
        lambda: subprocess.Popen(command, env=environment, stdout=stdout, close_fds=False)
    )
    return status if status >= 0 else _KILLED_BY - status


def _devices() -> list[Device]:
    try:
        return devices()
    except DeviceError:  # the script may have set up a driver for itself
        return []


def _json(profile: Profile, seconds: float, status: int) -> str:
    document = {"exit_status": status, "seconds": seconds, **msgspec.to_builtins(profile)}
    for entry, advice in zip(document["advice"], profile.advice, strict=True):
        entry["text"] = report.sentence(advice)
    return json.dumps(document | {"notes": report.notes(profile)}, indent=2, allow_nan=False)

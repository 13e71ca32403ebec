"""`lapilli doctor`: what works on this machine, and what to do about the rest."""

import argparse
import platform
import sys
from dataclasses import asdict

import numpy as np

from lapilli import __version__
from lapilli.base.tables import table
from lapilli.cli.common import FAULT, FINE, add_engine_options, add_json_option, print_json, say
from lapilli.conformance.doctor import FAULTS_FOLDER, Diagnosis, examine
from lapilli.engine.bindings.device import FEATURES, as_json
from lapilli.engine.bindings.emulated import cards


def configure(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser)
    add_json_option(parser)
    parser.add_argument(
        "--full",
        action="store_true",
        help=f"run every kernel's cases, and leave a trace of each failure in {FAULTS_FOLDER}/",
    )


def run(arguments: argparse.Namespace) -> int:
    report = examine(arguments.device, arguments.binding, _count if arguments.full else None)
    versions = {
        "lapilli": __version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "system": platform.platform(),
    }
    if arguments.json:
        device = report.device and as_json(report.device)
        print_json({"ok": report.ok, "versions": versions, **asdict(report), "device": device})
    else:
        print(", ".join(f"{name} {version}" for name, version in versions.items()))
        _print(report)
    return FINE if report.ok else FAULT


def _count(done: int, total: int) -> None:
    if not done:
        say(f"running {total} cases; this takes some minutes")
    if sys.stderr.isatty():
        print(f"{done}/{total}", end="\r", file=sys.stderr)


def _print(report: Diagnosis) -> None:
    rows = [(check.name, "ok" if check.ok else "FAILED", check.detail) for check in report.checks]
    print(f"\n{table(('check', 'result', ''), rows)}")
    if report.device is None:
        print(f"\n{cards.ADVICE}")
    if report.features:
        states = [
            (name, "off" if reason else "on", reason or FEATURES[name])
            for name, reason in report.features.items()
        ]
        print(f"\n{table(('feature', 'state', ''), states)}")
    if report.avoided:
        print(f"\n{table(('kernel avoided', 'because'), list(report.avoided.items()))}")
    for fault in report.first_use_faults:
        print(f"\nEarlier, {fault}")
    for failure in report.failures:
        print(f"\n{failure.case} [{failure.lowering or 'default'}]\n  {failure.fault}")
        if failure.trace:
            print(f"  trace: {failure.trace}")

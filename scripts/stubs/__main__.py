"""Lapilli on ten stub cards: real drivers that compile everything and execute nothing."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lapilli.engine.bindings.emulated.cards import DESCRIPTIONS, described
from scripts.stubs import drivers, ggml, targets, traffic

_COMPLAINT = re.compile(r"Validation (Error|Warning)|SYNC-HAZARD|VUID-")
_MATRIX_CARDS = ("amd-rdna3", "amd-rdna4", "nvidia-turing", "nvidia-ampere", "intel-arc-b")
_VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
    "VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "true",
}


def on_card(card: str, job: str) -> tuple[bool, str]:
    """Whether a job of `jobs.py` ended well and the layer had nothing to say, and its output."""
    arguments, environment = drivers.command(
        card, [sys.executable, "-m", "scripts.stubs.jobs", job]
    )
    own = {name: value for name, value in environment.items() if name != "LAPILLI_BINDING"}
    done = subprocess.run(arguments, env=own | _VALIDATION, capture_output=True, text=True)
    fine = done.returncode == 0 and not _COMPLAINT.search(done.stdout + done.stderr)
    return fine, done.stdout if fine else f"{done.stdout[-6000:]}{done.stderr[-3000:]}"


def report(cards: list[str], job: str) -> int:
    def one(card: str) -> bool:
        start = time.monotonic()
        fine, said = on_card(card, job)
        if job == "check" and card in _MATRIX_CARDS:
            kernels = ("product", "convolution", "attention", "product q4_k")
            lacking = [
                k for k in kernels if not targets.compiled(card, "lapilli", k).uses_matrix_hardware
            ]
            said += f"  no matrix instruction in: {', '.join(lacking)}\n" if lacking else ""
            fine = fine and not lacking
        print(
            f"{'PASSED' if fine else 'FAILED'} {card} in {time.monotonic() - start:.0f} s\n{said}"
        )
        return fine

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return 0 if all(list(threads.map(one, cards))) else 1


def compare(cards: Sequence[str], *, peers: bool) -> int:
    if peers:
        ggml.install()
    engines = ("lapilli", "ggml") if peers else ("lapilli",)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        print("\n\n".join(threads.map(lambda card: targets.comparison(card, engines), cards)))
    return 0


def describe(path: Path) -> int:
    lines = []
    for card in drivers.CARDS:
        fine, said = on_card(card, "describe")
        if not fine:
            sys.exit(f"cards: {card} did not describe itself:\n{said}")
        lines.append(f"{json.dumps(card)}: {said.strip()}")
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return 0


def count_traffic(cards: Sequence[str], only: str) -> int:
    if not any(only in name for name in traffic.WORK):
        sys.exit(f"cards: no work matches {only!r}; there is {'; '.join(traffic.WORK)}")
    for card in cards:
        for text in traffic.reports(card, only):
            print(text, flush=True)
    return 0


def emulated_name(text: str) -> str:
    if text not in described():
        raise argparse.ArgumentTypeError(f"the cards are {', '.join(described())}")
    return text


def card_name(text: str) -> str:
    if text not in drivers.CARDS:
        raise argparse.ArgumentTypeError(f"the cards are {', '.join(drivers.CARDS)}")
    return text


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/cards", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in (
        ("check", "build every default pipeline and run the models' host path, under validation"),
        ("stats", "print what the compiler says of each pipeline at a real model's sizes"),
    ):
        commands.add_parser(name, help=summary).add_argument("cards", nargs="*", type=card_name)
    command = commands.add_parser("targets", help="print the main kernels' occupancy and hot loops")
    command.add_argument("cards", nargs="*", type=card_name)
    command.add_argument("--peers", action="store_true", help="with llama.cpp's beside ours")
    command = commands.add_parser("traffic", help="count memory traffic and bank conflicts")
    command.add_argument("cards", nargs="*", type=emulated_name)
    command.add_argument("--only", default="", metavar="TEXT", help="a part of the work's name")
    command = commands.add_parser("describe", help="store each card's limits, for its emulation")
    command.add_argument("file", nargs="?", type=Path, default=DESCRIPTIONS)
    command = commands.add_parser("run", help="run a binary, such as .venv/bin/python, on a card")
    command.add_argument("card", type=card_name)
    command.add_argument("program")
    command.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()

    if given.command == "traffic":  # it runs on emulated cards, which need no driver
        return count_traffic(given.cards or targets.ONE_OF_EACH, given.only)
    drivers.install()
    if given.command == "describe":
        return describe(given.file)
    if given.command == "targets":
        return compare(given.cards or targets.ONE_OF_EACH, peers=given.peers)
    if given.command == "run":
        arguments, environment = drivers.command(given.card, [given.program, *given.arguments])
        os.execve(arguments[0], arguments, environment)
    return report(given.cards or list(drivers.CARDS), given.command)


if __name__ == "__main__":
    sys.exit(main())

"""`lapilli bench --card`: a table to paste into a report."""

import argparse
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lapilli import ArgumentError, Engine
from lapilli.bench import report
from lapilli.bench.card import llama_cpp
from lapilli.bench.card import run as card
from lapilli.bench.card.loads import Load
from lapilli.bench.card.peer import Peer
from lapilli.bench.card.trials import Trial
from lapilli.cli import common
from lapilli.models.loading import open_decoder

_HEADER = ("work", "type", "ms", "rate", "of its limit", "limit", "peer ms", "result")


def run(engine: Engine, arguments: argparse.Namespace) -> int:
    """What has been measured is printed, whatever ends the run."""
    deadline, peer = time.monotonic() + card.SECONDS, Peer.on_gpu()
    document = report.describe(engine)
    document.update(peer=peer and peer.name, rows=[], complete=False)
    path = arguments.gguf and arguments.gguf.expanduser()
    of_file = _file_trials(path) if path else {}
    limits = document["limits"] = card.measure_limits(engine, arguments.rounds)
    trials = report.matching([*of_file, *card.trials_for(engine, limits)], arguments.only)
    if of_file and of_file.keys().isdisjoint(trials):
        raise ArgumentError(f"bench: no row of {path.name} is among those named; add its name")
    try:
        if loads := [of_file[trial] for trial in trials if trial in of_file]:
            # It goes first, while we hold none of the card's memory.
            common.say(
                f"running {llama_cpp.PROGRAM}, if it is found, for up to {llama_cpp.SECONDS:.0f} s"
            )
            seconds, document["llama_cpp"] = llama_cpp.measure(path, loads)
            for index, load in enumerate(loads):
                trials[index] = replace(trials[index], llama_cpp_seconds=seconds.get(load))
        for result in card.measure_trials(engine, trials, limits, peer, arguments.rounds, deadline):
            document["rows"].append(result)
            common.say(f"[{len(document['rows'])}/{len(trials)}] {result['name']}")
        document["complete"] = True
    finally:
        if arguments.json:
            common.print_json(document)
        else:
            print(_text(document), flush=True)
    wrong = any(row["verdict"] == "WRONG" for row in document["rows"])
    return common.FAULT if wrong else common.FINE


def _file_trials(path: Path) -> dict[Trial, Load]:
    if not path.is_file():
        raise ArgumentError(f"bench: --gguf takes a GGUF file, and there is no file {path}")
    source = open_decoder(path)
    return {llama_cpp.file_trial(path, source, load): load for load in llama_cpp.loads_for(source)}


def _text(document: Mapping[str, Any]) -> str:
    rates = [f"{name} {_rate(rate, name)}" for name, rate in document["limits"].items() if rate]
    lines = [
        _HEADER,
        ("---",) * 2 + ("---:",) * 3 + ("---", "---:", "---"),
        *map(_cells, document["rows"]),
    ]
    parts = [
        f"{report.headline(document)}; Lapilli {document['lapilli']} on {document['system']}",
        f"Limits: {', '.join(rates)}. Peer: {document['peer'] or 'no PyTorch with a GPU'}.",
        f"The GGUF file's peer: {document['llama_cpp']}." if "llama_cpp" in document else "",
        "\n".join(f"| {' | '.join(cells)} |" for cells in lines),
        "" if document["complete"] else "The run was cut short.",
    ]
    return "\n\n".join(filter(None, parts))


def _rate(rate: float, limit: str) -> str:
    return f"{rate / 1e9:,.1f} {'GB/s' if limit == 'bandwidth' else 'GFLOP/s'}"


def _cells(row: Mapping[str, Any]) -> tuple[str, ...]:
    figures = ("", "", "")
    if seconds := row.get("seconds"):
        amount = row["bytes" if row["bound"] == "bandwidth" else "flops"]
        figures = (
            f"{seconds * 1e3:.3f}",
            _rate(amount / seconds, row["bound"]),
            f"{row['share_of_limit']:.0%}",
        )
    peer_seconds = row.get("pytorch_seconds", row.get("llama_cpp_seconds"))
    theirs = "" if peer_seconds is None else f"{peer_seconds * 1e3:.3f}"
    theirs = "failed" if "pytorch_error" in row else theirs
    return row["name"], row["dtype"], *figures, row["bound"], theirs, row["verdict"]

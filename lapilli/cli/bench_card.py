"""`lapilli bench --card`: a table to paste into a report."""

import argparse
import time
from collections.abc import Mapping
from typing import Any

from lapilli import Engine
from lapilli.bench import report
from lapilli.bench.card import run as card
from lapilli.bench.card.peer import Peer
from lapilli.cli import common

_HEADER = ("work", "type", "ms", "rate", "of its limit", "limit", "PyTorch ms", "result")


def run(engine: Engine, arguments: argparse.Namespace) -> int:
    """What has been measured is printed, whatever ends the run."""
    deadline, peer = time.monotonic() + card.SECONDS, Peer.on_gpu()
    document = report.describe(engine)
    document.update(peer=peer and peer.name, rows=[], complete=False)
    limits = document["limits"] = card.measure_limits(engine, arguments.rounds)
    trials = report.matching(card.trials_for(engine, limits), arguments.only)
    try:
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
    theirs = f"{row['pytorch_seconds'] * 1e3:.3f}" if "pytorch_seconds" in row else ""
    theirs = "failed" if "pytorch_error" in row else theirs
    return row["name"], row["dtype"], *figures, row["bound"], theirs, row["verdict"]

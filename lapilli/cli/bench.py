"""`lapilli bench`: ops against their baselines and the device's limits."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lapilli import ArgumentError
from lapilli.base.tables import table
from lapilli.bench import report, roofline
from lapilli.bench.memory import memory_rows
from lapilli.bench.rows import op_rows
from lapilli.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("only", nargs="*", metavar="ROW", help="a part of a row's name")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--models", action="store_true", help="time MiniLM and ResNet-18 too")
    kinds.add_argument(
        "--card",
        action="store_true",
        help="real sizes and whole models, checked, in five minutes at most",
    )
    kinds.add_argument("--memory", action="store_true", help="memory-bound ops, beside a copy")
    parser.add_argument(
        "--gguf",
        type=Path,
        metavar="FILE",
        help="with --card: time this model first, beside llama-bench if that is on the PATH",
    )
    parser.add_argument("--rounds", type=int, default=9, help="samples for each median (9)")
    parser.add_argument(
        "--gpu-defaults", action="store_true", help="use a GPU's kernels on any device"
    )
    common.add_engine_options(parser)
    common.add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.rounds < 1:
        raise ArgumentError(f"bench: --rounds must be at least 1, not {arguments.rounds}")
    if arguments.gguf and not arguments.card:
        raise ArgumentError("bench: --gguf needs --card")
    with common.open_engine_to_time(arguments) as engine:
        if arguments.gpu_defaults:
            report.pose_as_gpu(engine)
        common.say(f"measuring {engine.device} through {engine.binding}")
        if arguments.card:
            from lapilli.cli import bench_card

            return bench_card.run(engine, arguments)
        document = report.describe(engine) | {"gpu_defaults": arguments.gpu_defaults}
        every = memory_rows(engine) if arguments.memory else op_rows(engine)
        document |= report.measure_ops(engine, every, arguments.only, arguments.rounds)
        brief = arguments.only or arguments.memory
        document["figures"] = [] if brief else list(report.measure_overheads(engine))
        if arguments.models:
            from lapilli.bench.models import measure_models

            document["figures"] += measure_models(engine, arguments.rounds)
    if arguments.json:
        common.print_json(document)
    else:
        print(_text(document))
    return common.FINE


def _text(document: Mapping[str, Any]) -> str:
    letters = roofline.marks(document["rows"])
    header = ("", "row", "ms", "rate", "of its limit", "time / baseline", "baseline")
    rows = [(letters.get(row["name"], ""), *_cells(row)) for row in document["rows"]]
    figures = [(f["name"], f"{f['value']:.4g}", f["unit"]) for f in document["figures"]]
    parts = [
        report.headline(document),
        table(header, rows, right=(2, 3, 4, 5)),
        roofline.draw(document["limits"], document["rows"]),
        table(("figure", "value", ""), figures, right=(1,)) if figures else "",
    ]
    return "\n\n".join(filter(None, parts))


def _cells(row: Mapping[str, Any]) -> tuple[str, ...]:
    amount, unit = (
        (row["flops"], "GFLOP/s") if row["bound"] == "arithmetic" else (row["bytes"], "GB/s")
    )
    return (
        row["name"],
        f"{row['seconds'] * 1e3:.3f}",
        f"{amount / row['seconds'] / 1e9:.1f} {unit}",
        f"{row['share_of_limit']:.0%}",
        f"{row['time_over_baseline']:.3g}" if row["baseline"] else "",
        row["baseline"] or "",
    )

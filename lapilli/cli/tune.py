"""`lapilli tune`: time the lowerings of a model's ops or the standard ones, and keep the best."""

import argparse
import math
from typing import Any

from lapilli import ArgumentError
from lapilli.base.tables import table
from lapilli.bench.tuning import find_classes, tune_classes, works_of
from lapilli.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help="a text encoder's or classifier's name or folder, or an .onnx file"
    )
    parser.add_argument("--dtype", default="float32", choices=("float32", "float16", "bfloat16"))
    parser.add_argument("--budget", type=float, default=300, metavar="SECONDS", help="(300)")
    common.add_engine_options(parser)
    common.add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.budget > 0:
        raise ArgumentError(f"tune: --budget must be above 0 seconds, not {arguments.budget}")
    results: list[dict[str, Any]] = []
    with common.open_engine_to_time(arguments) as engine:
        common.say(f"tuning for {engine.device} through {engine.binding}")
        classes = find_classes(engine, works_of(engine, arguments.model, arguments.dtype))
        try:
            for calls, result in tune_classes(engine, classes, arguments.budget):
                timed = math.isfinite(result.default_seconds)  # not if the default was wrong
                results.append(
                    {
                        "shapes": str(calls),
                        "key": calls.key,
                        "calls": calls.count,
                        "choices": dict(result.choices),
                        "default_seconds": result.default_seconds if timed else None,
                        "seconds": result.seconds if timed else None,
                    }
                )
                common.say(f"[{len(results)}/{len(classes)}] {calls}")
        finally:  # after Ctrl-C too, since what was tuned is kept
            _print(results, len(classes), str(engine.core.planner.tuning.path), arguments.json)
    return common.FINE


def _print(results: list[dict[str, Any]], total: int, path: str, as_json: bool) -> None:
    timed = [result for result in results if result["seconds"]]
    before, after = (
        sum(r["calls"] * r[key] for r in timed) for key in ("default_seconds", "seconds")
    )
    gain = before / after if timed else 1.0
    if as_json:
        left = total - len(results)
        common.print_json({"file": path, "gain": gain, "not_tuned": left, "results": results})
        return
    cells = [
        (
            result["shapes"],
            ",".join(result["choices"].values()),
            f"{result['default_seconds'] * 1e3:.3f}",
            f"{result['seconds'] * 1e3:.3f}",
        )
        for result in timed
    ]
    print(table(("shapes", "lowering", "default ms", "tuned ms"), cells, right=(2, 3)))
    print(f"\n{len(results)} of {total} tuned: {gain:.2f} times as fast. Stored in {path}")

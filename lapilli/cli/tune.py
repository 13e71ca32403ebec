"""`lapilli tune`: time the lowerings of a model's ops or the standard ones, and keep the best."""

import argparse
import math
from functools import partial
from typing import Any

import numpy as np

from lapilli import ArgumentError, Engine
from lapilli.base.tables import table
from lapilli.bench import rows
from lapilli.bench.timing import Work
from lapilli.bench.tuning import find_targets, tune_targets
from lapilli.cli import common

_TEXT_BATCHES = ((1, 12), (8, 60), (32, 120))  # texts, and words in each
_OPEN_SIZES = (1, 64)  # for an ONNX input's dynamic axes: the first, and any other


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
    with common.open_engine(arguments) as engine:
        common.say(f"tuning for {engine.device} through {engine.binding}")
        targets = find_targets(engine, _works(engine, arguments.model, arguments.dtype))
        try:
            for target, result in tune_targets(engine, targets, arguments.budget):
                timed = math.isfinite(result.default_seconds)  # not if the default was wrong
                results.append(
                    {
                        "shapes": str(target),
                        "key": target.key,
                        "calls": target.calls,
                        "choices": dict(result.choices),
                        "default_seconds": result.default_seconds if timed else None,
                        "seconds": result.seconds if timed else None,
                    }
                )
                common.say(f"[{len(results)}/{len(targets)}] {target}")
        finally:  # after Ctrl-C too, since what was tuned is kept
            _print(results, len(targets), str(engine._planner.tuning.path), arguments.json)
    return common.FINE


def _works(engine: Engine, model: str | None, dtype: str) -> list[Work]:
    if model is None:
        return [row.work for row in rows.op_rows(engine)]
    if model.lower().endswith(".onnx"):
        return [_onnx_work(engine, model)]
    from lapilli.models import ImageClassifier, TextEncoder, files

    if files.ModelFiles(model).config("config.json").raw("architecture") is not None:  # timm's key
        net = ImageClassifier.from_pretrained(model, engine, dtype)
        shape = net.preprocess([]).shape[1:]
        return [partial(net, engine.zeros((images, *shape))) for images in (1, 8)]
    encoder = TextEncoder.from_pretrained(model, engine, dtype)
    return [partial(encoder.encode, ["word " * words] * texts) for texts, words in _TEXT_BATCHES]


def _onnx_work(engine: Engine, path: str) -> Work:
    from lapilli.onnx import InferenceSession

    session, feeds = InferenceSession(path, engine), {}
    for wanted in session.get_inputs():
        shape = [
            n if isinstance(n, int) else _OPEN_SIZES[i > 0] for i, n in enumerate(wanted.shape)
        ]
        name = wanted.type.removeprefix("tensor(").removesuffix(")")
        feeds[wanted.name] = np.ones(shape, "float32" if name == "float" else name)
    return partial(session.run, None, feeds)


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

"""Tuning all the calls that some work makes, the costliest first."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lapilli import Engine
from lapilli.bench import rows
from lapilli.bench.timing import Work
from lapilli.engine.core import Call
from lapilli.engine.lowering import tuner
from lapilli.engine.lowering.lower import lower
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.lowering.tuning import shape_class

_TEXT_BATCHES = ((1, 12), (8, 60), (32, 120))  # texts, and words in each
_OPEN_SIZES = (1, 64)  # for an ONNX input's dynamic axes: the first, and any other


@dataclass
class CallClass:
    """Calls that share a winner and have a choice of lowerings, and how many the work made."""

    key: str
    default: Recipe
    count: int = 0

    def __str__(self) -> str:
        shapes = ("x".join(map(str, view.shape)) for view in self.default.inputs[:2] if view)
        return " ".join([self.default.op.contract.name, *shapes])


class _Collector:
    def __init__(self) -> None:
        self.counts: Counter[Recipe] = Counter()

    def before(self, call: Call) -> None:
        self.counts[call.recipe] += 1

    def after(self, call: Call) -> None:
        pass

    def abandon(self, call: Call) -> None:
        pass

    def finish(self) -> None:
        pass


def find_classes(engine: Engine, works: Sequence[Work]) -> list[CallClass]:
    core, collector = engine.core, _Collector()
    with core.observed_by(collector):
        for work in works:
            work()
    engine.synchronize()
    classes: dict[str, CallClass] = {}
    for seen, count in collector.counts.items():
        default = lower(seen.op, core.runtime.target, seen.inputs, seen.attributes)
        if default.has_alternatives:
            key = shape_class(default)
            classes.setdefault(key, CallClass(key, default)).count += count

    def cost(calls: CallClass) -> float:
        return calls.count * sum(dispatch.cost for dispatch in calls.default.dispatches)

    return sorted(classes.values(), key=cost, reverse=True)


def tune_classes(
    engine: Engine, classes: Sequence[CallClass], budget: float
) -> Iterator[tuple[CallClass, tuner.Winner]]:
    """Tune until the seconds are spent. Each winner is stored at once, so stopping loses none."""
    core, deadline = engine.core, time.monotonic() + budget
    for calls in classes:
        if time.monotonic() >= deadline:
            return
        with core.using("tune"):
            winner = core.planner.tune(calls.default)
        yield calls, winner


def works_of(engine: Engine, model: str | None, dtype: str) -> list[Work]:
    """A model's runs at its usual sizes, or with no model the benchmark's rows."""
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

    session, feeds = InferenceSession(path, engine=engine), {}
    for wanted in session.get_inputs():
        shape = [
            n if isinstance(n, int) else _OPEN_SIZES[i > 0] for i, n in enumerate(wanted.shape)
        ]
        name = wanted.type.removeprefix("tensor(").removesuffix(")")
        feeds[wanted.name] = np.ones(shape, "float32" if name == "float" else name)
    return partial(session.run, None, feeds)

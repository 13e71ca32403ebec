"""The pretrained models that `lapilli bench --models` times. They are downloaded on first use."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from lapilli import Engine
from lapilli.bench import timing
from lapilli.bench.report import Figure, figure
from lapilli.models import ImageClassifier, TextEncoder

ENCODER, CLASSIFIER = "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"


def measure_models(engine: Engine, rounds: int) -> Iterable[Figure]:
    """From host array to host array: one batch, ten times that, and one batch while recording."""
    random = np.random.default_rng(0)
    encoder = TextEncoder.from_pretrained(ENCODER, engine)
    classifier = ImageClassifier.from_pretrained(CLASSIFIER, engine)
    ids = random.integers(1000, 20000, (80, 64))
    pixels = random.standard_normal((10, 3, 224, 224), np.float32)

    def embed(batches: int) -> object:
        return encoder._forward(ids[: 8 * batches], np.ones((8 * batches, 64), bool))

    def classify(batches: int) -> object:
        return classifier(engine.matrix(pixels[:batches])).numpy()

    def recorded(work: timing.Work) -> None:
        with engine.record(values="none"):
            work()

    for name, model in (("MiniLM-L6 8x64", embed), ("ResNet-18", classify)):
        once = partial(model, 1)
        works: dict[str, timing.Work] = {
            "once": once,
            "recorded": partial(recorded, once),
            "tenfold": partial(model, 10),
        }
        seconds = timing.interleaved(engine, works, rounds)
        with engine.record(values="none") as trace:
            once()
        yield figure(name, seconds["once"] * 1e3, "ms")
        yield figure(f"{name}, dispatches", sum(len(op.dispatches) for op in trace.ops), "")
        yield figure(f"{name}, 10 times the batch", seconds["tenfold"] / seconds["once"], "times")
        yield figure(f"{name}, recorded", seconds["recorded"] / seconds["once"], "times")

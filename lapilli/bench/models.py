"""The pretrained models that `lapilli bench --models` times. They are downloaded on first use."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from lapilli import Engine
from lapilli.bench import timing
from lapilli.bench.report import Figure, figure
from lapilli.graph.program import footprints
from lapilli.models import ImageClassifier, TextEncoder
from lapilli.trace.analysis.scopes import layer_of

ENCODER, CLASSIFIER = "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"


def measure_models(engine: Engine, rounds: int) -> Iterable[Figure]:
    """From host array to host array: one batch, ten times that, and one batch while recording."""
    random = np.random.default_rng(0)
    encoder = TextEncoder.from_pretrained(ENCODER, engine)
    classifier = ImageClassifier.from_pretrained(CLASSIFIER, engine)
    ids = random.integers(1000, 20000, (80, 64))
    pixels = random.standard_normal((10, 3, 224, 224), np.float32)

    def embed(batches: int) -> object:
        return encoder.encode_ids(ids[: 8 * batches], np.ones((8 * batches, 64), bool))

    def classify(batches: int) -> object:
        return classifier(engine.matrix(pixels[:batches])).numpy()

    yield from _measure(engine, "MiniLM-L6 8x64", embed, rounds)
    yield from _measure(engine, "ResNet-18", classify, rounds)


def _measure(
    engine: Engine, name: str, model: Callable[[int], object], rounds: int
) -> Iterable[Figure]:
    once = partial(model, 1)

    def recorded() -> None:
        with engine.record(values="none"):
            once()

    once()
    memory = footprints(engine)[-1]
    works: dict[str, timing.Work] = {"once": once, "recorded": recorded}
    seconds = timing.interleaved(engine, works | {"tenfold": partial(model, 10)}, rounds)
    with engine.record(values="none") as trace:
        once()
    layers = Counter(layer_of(op.scope) for op in trace.ops for _ in op.dispatches)
    yield figure(name, seconds["once"] * 1e3, "ms")
    yield figure(f"{name}, dispatches", layers.total(), "")
    yield figure(f"{name}, most dispatches in a layer", max(layers.values()), "")
    yield figure(
        f"{name}, memory over the activations live", memory.arena / memory.activations, "times"
    )
    yield figure(f"{name}, 10 times the batch", seconds["tenfold"] / seconds["once"], "times")
    yield figure(f"{name}, recorded", seconds["recorded"] / seconds["once"], "times")

"""ResNet-50 and BERT-base with seeded random weights, so that nothing is downloaded."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lapilli import Engine, Matrix, capture
from lapilli.bench.card.trials import Ready, Trial
from lapilli.models import bert, resnet
from lapilli.models.weights import Weights

TOKENS = 128
BERT_BASE = bert.Architecture(768, 3072, 12, 12, "gelu", 1e-12, 512, False, None)
_DTYPE = "float16"
_VOCABULARY = 30522
_RESNET_FLOPS = 8.18e9  # for an image of 224 x 224
_BERT_FLOPS = 12 * (24 * 768**2 + 4 * TOKENS * 768)  # for a token
_AGREEMENT = 0.02  # of the largest value, between two float16 runs by different kernels


class RandomWeights(Weights):
    """Scaled so that activations keep their size. `arrays` has each that has been read."""

    def __init__(self, engine: Engine, dtype: str = _DTYPE) -> None:
        self.engine, self.dtype, self._path = engine, np.dtype(dtype), Path("random")
        self.arrays: dict[str, NDArray[Any]] = {}
        self._random = np.random.default_rng(0)

    def read(self, name: str, shape: Sequence[int | None]) -> NDArray[Any]:
        sizes = [size or _free_size(name) for size in shape]
        drawn = self._random.standard_normal(sizes, np.float32)
        if len(sizes) > 1:
            array = (drawn / math.sqrt(math.prod(sizes[1:]))).astype(self.dtype)
        else:
            array = 0.05 * drawn + np.float32(name.endswith(("weight", "running_var")))
        self.arrays[name] = array
        return array


def _free_size(name: str) -> int:
    """What a checkpoint would say: the words in the vocabulary, or a convolution's filters."""
    if name.startswith("embeddings"):
        return _VOCABULARY
    stage = re.match(r"layer(\d)", name)
    widens = "conv3" in name or "downsample" in name
    return (256 if widens else 64) << int(stage[1]) - 1 if stage else 64


def network_trials(batch: int) -> Iterator[Trial]:
    yield Trial(
        f"ResNet-50, {batch} x 224x224", _DTYPE, batch * _RESNET_FLOPS, 0, partial(_resnet, batch)
    )
    yield Trial(
        f"BERT-base, {batch} x {TOKENS} tokens",
        _DTYPE,
        batch * TOKENS * _BERT_FLOPS,
        0,
        partial(_bert, batch),
    )


def _resnet(batch: int, engine: Engine) -> Ready:
    weights = RandomWeights(engine)
    network = resnet.ResNet(weights, resnet.ARCHITECTURES["resnet50"], 3, 1000)
    pixels = (
        np.random.default_rng(1).standard_normal((batch, 3, 224, 224), np.float32).astype(_DTYPE)
    )
    return _ready(
        network.forward, engine.matrix(pixels), lambda peer: peer.resnet(weights.arrays, pixels)
    )


def _bert(batch: int, engine: Engine) -> Ready:
    weights = RandomWeights(engine)
    network = bert.Bert(weights, BERT_BASE)
    ids = np.random.default_rng(1).integers(0, _VOCABULARY, (batch, TOKENS))
    return _ready(
        lambda ids: network(ids, ids >= 0, None),
        engine.matrix(ids),
        lambda peer: peer.bert(weights.arrays, ids, BERT_BASE),
    )


def _ready(
    forward: Callable[[Matrix], Matrix], x: Matrix, in_pytorch: Callable[[Any], Any]
) -> Ready:
    program = capture(forward)

    def is_right() -> bool:
        """Each op keeps its contract on one sample alone, and the timed batch agrees with that."""
        timed = program(x).numpy().astype(np.float32)
        with x.engine.record() as trace:
            alone = program(x[-1:]).numpy().astype(np.float32)
        agrees = np.abs(timed[-1:] - alone).max() <= _AGREEMENT * np.abs(alone).max()
        return bool(agrees and np.isfinite(timed).all() and trace.check().ok)

    return Ready(partial(program, x), is_right, in_pytorch)

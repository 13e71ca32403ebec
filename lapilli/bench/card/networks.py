"""ResNet-50 and BERT-base with seeded random weights, so that nothing is downloaded."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from lapilli import Engine, Matrix, capture, nn
from lapilli.bench.card.peer import Arrays
from lapilli.bench.card.trials import Ready, Trial
from lapilli.models.families import bert, resnet
from lapilli.nn.module import slots_of

TOKENS = 128
BERT_BASE = bert.BertConfig(
    vocab_size=30522,
    hidden_size=768,
    intermediate_size=3072,
    num_layers=12,
    num_heads=12,
    max_position_embeddings=512,
)
_RESNET_50 = resnet.ResNetConfig(resnet.BOTTLENECK, (3, 4, 6, 3))
_DTYPE = "float16"
_RESNET_FLOPS = 8.18e9  # for an image of 224 x 224
_BERT_FLOPS = 12 * (24 * 768**2 + 4 * TOKENS * 768)  # for a token
_AGREEMENT = 0.02  # of the largest value, between two float16 runs by different kernels


def fill_randomly(network: nn.Module, engine: Engine, dtype: str = _DTYPE) -> Arrays:
    """Give the network weights under which its activations keep their size, and return them."""
    random, arrays = np.random.default_rng(0), {}
    for name, slot in slots_of(network).items():
        if slot.is_optional:
            continue
        drawn = random.standard_normal(slot.shape, np.float32)
        if drawn.ndim > 1:
            arrays[name] = (drawn / math.sqrt(math.prod(slot.shape[1:]))).astype(dtype)
        else:
            arrays[name] = 0.05 * drawn + np.float32(name.endswith(("weight", "running_var")))
        slot.fill(engine.matrix(arrays[name]))
    network.eval()
    return arrays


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
    network = resnet.ResNet(_RESNET_50)
    arrays = fill_randomly(network, engine)
    pixels = (
        np.random.default_rng(1).standard_normal((batch, 3, 224, 224), np.float32).astype(_DTYPE)
    )
    return _ready(network, engine.matrix(pixels), lambda peer: peer.resnet(arrays, pixels))


def _bert(batch: int, engine: Engine) -> Ready:
    network = bert.Bert(BERT_BASE)
    arrays = fill_randomly(network, engine)
    ids = np.random.default_rng(1).integers(0, BERT_BASE.vocab_size, (batch, TOKENS))
    return _ready(
        lambda ids: network(ids, ids >= 0, None),
        engine.matrix(ids),
        lambda peer: peer.bert(arrays, ids, BERT_BASE),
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

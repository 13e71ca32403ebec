"""One token of a model of Llama-2-7B's shape, with random Q4_0 weights."""

import math
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lapilli import Engine
from lapilli.bench.card.trials import Ready, Trial
from lapilli.models.generation.architecture import Architecture, Rotary
from lapilli.models.generation.checkpoint import Checkpoint, Loader, Stored
from lapilli.models.generation.decoder import Decoder
from lapilli.models.generation.sampling import Sampling
from lapilli.models.generation.session import Session
from lapilli.models.generation.vocabulary import Vocabulary
from lapilli.ops.quantized.formats import FORMATS, block_bytes

LAYERS = 32
LLAMA_7B = Architecture("llama", 4096, 11008, 32, 32, 128, 32000, 4096, 1e-5, (), Rotary(1e4, 128))
_FORMAT, _CONTEXT = "q4_0", 128


def random_checkpoint(a: Architecture) -> Checkpoint:
    """Weights of one shape are drawn once, and each gets its own place on the device."""
    shapes: dict[str, tuple[int, ...]] = {"norm": (a.width,)}
    shapes |= dict.fromkeys(("embed_tokens", "lm_head"), (a.vocabulary, a.width))
    queries, keys = a.heads * a.head_width, a.key_heads * a.head_width
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (a.width,)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, a.width)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (a.hidden, a.width)),
        "self_attn.q_proj": (queries, a.width),
        "self_attn.o_proj": (a.width, queries),
        "mlp.down_proj": (a.width, a.hidden),
    }
    shapes |= {f"layers.{i}.{name}": layer[name] for i in range(len(a.windows)) for name in layer}

    @cache
    def blocks(rows: int, width: int) -> NDArray[Any]:
        return FORMATS[_FORMAT].random_blocks(rows, width, width**-0.5)

    def stored(shape: tuple[int, ...]) -> Stored:
        if len(shape) == 1:
            return Stored("float32", shape, 4 * shape[0], partial(np.ones, shape, np.float32))
        return Stored(_FORMAT, shape, block_bytes(_FORMAT, shape), partial(blocks, *shape))

    tensors = {f"{name}.weight": stored(shape) for name, shape in shapes.items()}
    return Checkpoint("random", a, tensors, partial(Vocabulary, "random", None, [], [], None, {}))


def decoder_trial(layers: int, shape: Architecture = LLAMA_7B) -> Trial:
    a = replace(shape, windows=(None,) * layers)
    read = [t for name, t in random_checkpoint(a).tensors.items() if "embed" not in name]
    flops, nbytes = sum(2.0 * math.prod(t.shape) for t in read), sum(t.nbytes for t in read)
    name = f"Llama-2-7B, a token{f', {layers} of its layers' * (layers != LAYERS)}"
    return Trial(name, _FORMAT, flops, nbytes, partial(_prepare, a))


def _session(a: Architecture, engine: Engine) -> Session:
    decoder = Decoder(Loader(random_checkpoint(a), engine, None, None), a, _CONTEXT)
    session = Session(decoder, 1, _CONTEXT, "float16")
    session.start([[1]])
    return session


def _prepare(a: Architecture, engine: Engine) -> Ready:
    method = Sampling().method(a.vocabulary, masks=False)

    def is_right() -> bool:
        """Every layer has the same kernels, so one is held to its contracts."""
        session = _session(replace(a, windows=(None,), vocabulary=256), engine)
        session.step(method)
        with engine.record() as trace:
            session.step(method)
        return bool(trace.check().ok)

    return Ready(partial(_session(a, engine).step, method), is_right, None)

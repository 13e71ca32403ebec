"""One token of a model of Llama-2-7B's shape, with random Q4_0 weights."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lapilli import Engine
from lapilli.bench.card.trials import Ready, Trial
from lapilli.generate.request import Event
from lapilli.models import TextGenerator
from lapilli.models.families.llama import LlamaConfig
from lapilli.models.loading import random_decoder

LAYERS = 32
LLAMA_7B = LlamaConfig(
    vocab_size=32000,
    hidden_size=4096,
    intermediate_size=11008,
    num_layers=LAYERS,
    num_heads=32,
    num_kv_heads=32,
    head_dim=128,
    max_context=4096,
)
FORMAT, _CONTEXT = "q4_0", 128


def decoder_trial(layers: int, shape: LlamaConfig = LLAMA_7B) -> Trial:
    config = replace(shape, num_layers=layers)
    tensors = random_decoder(config, FORMAT).tensors
    read = [tensor for name, tensor in tensors.items() if "embed" not in name]
    flops, nbytes = sum(2.0 * math.prod(t.shape) for t in read), sum(t.nbytes for t in read)
    name = f"Llama-2-7B, a token{f', {layers} of its layers' * (layers != LAYERS)}"
    return Trial(name, FORMAT, flops, nbytes, partial(_prepare, config))


def _stepper(config: LlamaConfig, engine: Engine) -> Callable[[], None]:
    """Make a function that generates one token, and starts again when the context is full."""
    model = TextGenerator(random_decoder(config, FORMAT), engine, context=_CONTEXT)
    request, scheduler = model.request([1], max_tokens=_CONTEXT), model.scheduler

    def check(event: Event) -> None:
        if event.error:
            raise event.error

    def step() -> None:
        if not scheduler.has_work:
            scheduler.submit([request], check)
        scheduler.step()

    return step


def _prepare(config: LlamaConfig, engine: Engine) -> Ready:
    def is_right() -> bool:
        """Every layer has the same kernels, so one is held to its contracts."""
        step = _stepper(replace(config, num_layers=1, vocab_size=256), engine)
        step()
        with engine.record() as trace:
            step()
        return bool(trace.check().ok)

    return Ready(_stepper(config, engine), is_right, None)

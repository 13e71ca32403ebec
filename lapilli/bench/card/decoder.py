"""One token of models of Llama-2-7B's and Qwen3.5-35B-A3B's shapes, with random Q4_0 weights."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lapilli import Engine
from lapilli.bench.card.trials import Ready, Trial
from lapilli.generate.request import Event
from lapilli.generate.specs import RecurrentState
from lapilli.models import TextGenerator
from lapilli.models.experts import ExpertsConfig, expert_weights
from lapilli.models.families.llama import Llama, LlamaConfig
from lapilli.models.families.qwen3_5 import DeltaNetConfig, Qwen35Config, Qwen35Moe
from lapilli.models.loading import DecoderSource, random_decoder
from lapilli.models.rope import Rope

LLAMA_7B = LlamaConfig(
    vocab_size=32000,
    hidden_size=4096,
    intermediate_size=11008,
    num_layers=32,
    num_heads=32,
    num_kv_heads=32,
    head_dim=128,
    max_context=4096,
)
LLAMA_8B = replace(
    LLAMA_7B, vocab_size=128256, intermediate_size=14336, num_kv_heads=8, max_context=131072
)
QWEN3_5_35B = Qwen35Config(
    vocab_size=248320,
    hidden_size=2048,
    intermediate_size=9 * 512,
    num_layers=40,
    num_heads=16,
    num_kv_heads=2,
    head_dim=256,
    max_context=262144,
    rope=Rope(64, 1e7),
    recurrent_layers=frozenset(layer for layer in range(40) if layer % 4 != 3),
    delta_net=DeltaNetConfig(
        num_key_heads=16,
        num_value_heads=32,
        key_head_dim=128,
        value_head_dim=128,
        conv_kernel_dim=4,
        has_tiled_output=True,  # as from GGUF
    ),
    experts=ExpertsConfig(
        hidden_size=2048,
        intermediate_size=512,
        num_experts=256,
        top_k=8,
        shared_intermediate_size=512,
    ),
)
FORMAT, _CONTEXT = "q4_0", 128
_SPARE_BYTES = 2**30  # for the cache, a step's work, and the model that is checked
_FEW_EXPERTS, _FEW_TOKENS = 16, 256


def in_q4_k_m(config: LlamaConfig) -> DecoderSource:
    """Mix Q4_K and Q6_K as llama.cpp's Q4_K_M does in the layers that get the most bits."""
    return random_decoder(config, "q4_k", in_q6_k=("v_proj", "down_proj", "lm_head"))


class Shape(NamedTuple):
    name: str
    config: LlamaConfig

    def source(self) -> DecoderSource:
        family = Qwen35Moe if isinstance(self.config, Qwen35Config) else Llama
        return random_decoder(self.config, FORMAT, family)

    def with_layers(self, count: int) -> "Shape":
        if count >= self.config.num_layers:
            return self
        return Shape(f"{self.name}, {count} of its layers", replace(self.config, num_layers=count))

    def smallest(self) -> "Shape":
        """A model with the same kernels: a layer of each kind, few experts and few tokens."""
        config = replace(self.config, num_layers=1, vocab_size=_FEW_TOKENS)
        if isinstance(config, Qwen35Config) and config.experts is not None:
            experts = replace(config.experts, num_experts=_FEW_EXPERTS)
            config = replace(config, num_layers=2, recurrent_layers=frozenset({0}), experts=experts)
        return Shape(f"{self.name}, cut to a layer of each kind and {_FEW_EXPERTS} experts", config)


LLAMA, QWEN = Shape("Llama-2-7B, a token", LLAMA_7B), Shape("Qwen3.5-35B-A3B, a token", QWEN3_5_35B)


def decoder_trials(engine: Engine) -> list[Trial]:
    """Each model is cut to the layers that fit. A software driver gets far less, to save time."""
    if engine.device.is_software:
        return [decoder_trial(LLAMA.with_layers(2)), decoder_trial(QWEN.smallest())]
    room = engine.memory().budget_bytes - _SPARE_BYTES
    return [decoder_trial(shape.with_layers(_layers_in(room, shape))) for shape in (LLAMA, QWEN)]


def _layers_in(room: int, shape: Shape) -> int:
    """The pool may round each weight up by a 64th, and a recurrent layer also keeps states."""
    one, two = (shape.with_layers(count).source().weight_bytes() for count in (1, 2))
    return max(1 + int((room / 1.05 - one) // (two - one)), 1)


def decoder_trial(shape: Shape) -> Trial:
    """A token reads its chosen experts and the other weights, and reads and writes each state."""
    source, experts = shape.source(), getattr(shape.config, "experts", None)
    shares = {name: 1.0 for name in source.tensors if "embed" not in name}
    if experts is not None:
        shares |= dict.fromkeys(expert_weights(source.decoder), experts.top_k / experts.num_experts)
    read = [(source.tensors[name], share) for name, share in shares.items()]
    flops = sum(2.0 * share * math.prod(tensor.shape) for tensor, share in read)
    nbytes = sum(int(share * tensor.nbytes) for tensor, share in read)
    for spec in source.decoder.cache_specs():
        if isinstance(spec, RecurrentState):
            nbytes += 2 * 4 * sum(map(math.prod, spec.shapes))
    return Trial(shape.name, FORMAT, flops, nbytes, partial(_prepare, shape))


def _stepper(shape: Shape, engine: Engine) -> Callable[[], None]:
    """Make a function that generates one token, and starts again when the context is full."""
    model = TextGenerator(shape.source(), engine, context=_CONTEXT, parallel=1)
    request, scheduler = model.request([1], max_tokens=_CONTEXT, speculate=False), model.scheduler

    def check(event: Event) -> None:
        if event.error:
            raise event.error

    def step() -> None:
        if not scheduler.has_work:
            scheduler.submit([request], check)
        scheduler.step()

    return step


def _prepare(shape: Shape, engine: Engine) -> Ready:
    def is_right() -> bool:
        step = _stepper(shape.smallest(), engine)
        step()
        with engine.record() as trace:
            step()  # on a card, this one was queued before the trace began
            step()
        return bool(trace.check().ok)

    return Ready(_stepper(shape, engine), is_right, None)

"""Decoders with random weights, in the shapes of Llama-2-7B, Qwen3.5-35B-A3B and Llama-3.1-8B."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lapilli import Engine
from lapilli.base.integers import ceil_div
from lapilli.bench.card.loads import BATCH, LONG, PROMPT, TOKEN, Load
from lapilli.bench.card.trials import Ready, Trial
from lapilli.models.experts import ExpertsConfig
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
FORMAT, MIXED = "q4_0", "q4_k_m"
_SPARE_BYTES = 2**30  # for the cache, a step's work, and the model that is checked
_FEW_EXPERTS, _FEW_TOKENS = 16, 256
_LOADS = (PROMPT, BATCH, LONG)
_PREFILL_SECONDS = 4.0  # that a long context may take to fill, at the card's float32 limit


def in_q4_k_m(config: LlamaConfig) -> DecoderSource:
    """Mix Q4_K and Q6_K as llama.cpp's Q4_K_M does in the layers that get the most bits."""
    return random_decoder(config, "q4_k", in_q6_k=("v_proj", "down_proj", "lm_head"))


class Shape(NamedTuple):
    name: str
    config: LlamaConfig
    format: str = FORMAT

    def source(self) -> DecoderSource:
        if self.format == MIXED:
            return in_q4_k_m(self.config)
        family = Qwen35Moe if isinstance(self.config, Qwen35Config) else Llama
        return random_decoder(self.config, self.format, family)

    def with_layers(self, count: int) -> "Shape":
        if count >= self.config.num_layers:
            return self
        config = replace(self.config, num_layers=count)
        return Shape(f"{self.name}, {count} of its layers", config, self.format)

    def narrowed(self) -> "Shape":
        """Two layers of a quarter of the width, whose prompt has a quick float64 reference."""
        config = self.config
        sizes = ("hidden_size", "intermediate_size", "num_heads", "num_kv_heads")
        quarters: dict[str, Any] = {name: ceil_div(getattr(config, name), 4) for name in sizes}
        config = replace(config, num_layers=2, vocab_size=_FEW_TOKENS, **quarters)
        return Shape(f"{self.name}, 2 layers of a quarter of its width", config, self.format)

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


def llama_8b_trials(engine: Engine, float32_limit: float) -> list[Trial]:
    """These are cut to the layers that fit, and whose long context the card fills in good time."""
    shapes = {load: Shape(f"Llama-3.1-8B, {load.name}", LLAMA_8B, MIXED) for load in _LOADS}
    if engine.device.is_software:
        return [decoder_trial(shape.narrowed(), load) for load, shape in shapes.items()]
    for_a_layer = LONG.setup_flops(shapes[LONG].with_layers(2).source())
    quick = int(_PREFILL_SECONDS * float32_limit / for_a_layer)
    layers = min(quick, _layers_in(engine.memory().budget_bytes - _SPARE_BYTES, shapes[LONG]))
    return [decoder_trial(s.with_layers(max(layers, 2)), load) for load, s in shapes.items()]


def _layers_in(room: int, shape: Shape) -> int:
    """The pool may round each weight up by a 64th, and a recurrent layer also keeps states."""
    one, two = (shape.with_layers(count).source().weight_bytes() for count in (1, 2))
    return max(1 + int((room / 1.05 - one) // (two - one)), 1)


def decoder_trial(shape: Shape, load: Load = TOKEN) -> Trial:
    source, prepare = shape.source(), partial(_prepare, shape, load)
    return Trial(shape.name, shape.format, *load.cost(source), prepare, load.setup_flops(source))


def _prepare(shape: Shape, load: Load, engine: Engine) -> Ready:
    def is_right() -> bool:
        is_narrow = shape.config.vocab_size <= _FEW_TOKENS
        small = shape.smallest() if load == TOKEN else shape if is_narrow else shape.narrowed()
        work = load.work(small.source(), engine)
        work()
        with engine.record() as trace:
            # On a card, the next step of generation was queued before the trace began.
            for _ in range(1 if load.is_prompt else 2):
                work()
        return bool(trace.check().ok)

    return Ready(load.work(shape.source(), engine), is_right, None)

"""Gemma 3's text model: four norms in a layer, and a window in five layers of six."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.generate.step import Step
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config
from lapilli.models.activations import read_activation
from lapilli.models.families.llama import (
    ATTENTION_PROJECTIONS,
    DecoderLayer,
    Llama,
    LlamaConfig,
    listed_sliding_layers,
    positive,
    with_window,
)
from lapilli.models.families.qwen import NormedAttention
from lapilli.models.rope import Rope, rope_from_transformers

_PATTERN = 6  # one layer in so many sees all tokens
_LAYERS_OF_27B = 62  # the one size whose scores are not scaled by head_dim; GGUF has no key for it


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(LlamaConfig):
    local_rope: Rope  # of the layers that have the window
    final_logit_softcapping: float | None = None

    def rope_of(self, layer: int) -> Rope:
        return self.local_rope if layer in self.sliding_layers else super().rope_of(layer)


class Gemma3Layer(DecoderLayer):
    def __init__(self, config: Gemma3Config, layer: int) -> None:
        super().__init__(config, NormedAttention(config, layer))
        self.pre_feedforward_layernorm = config.norm()
        self.post_feedforward_layernorm = config.norm()
        self.mlp.down_proj.round_inputs = False  # these inputs can pass float16's range

    def forward(self, x: Matrix, step: Step) -> Matrix:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), step))
        result: Matrix = x + self.post_feedforward_layernorm(
            self.mlp(self.pre_feedforward_layernorm(x))
        )
        return result


class Gemma3(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("gemma3_text", "gemma3")
    gguf_architectures: ClassVar[tuple[str, ...]] = ("gemma3",)
    tokenizer_class = "GemmaTokenizer"
    gguf_names: ClassVar[Mapping[str, str]] = {
        **Llama.gguf_names,
        r"\.post_attention_norm\.": ".post_attention_layernorm.",
        r"\.ffn_norm\.": ".pre_feedforward_layernorm.",
        r"\.post_ffw_norm\.": ".post_feedforward_layernorm.",
    }
    gguf_interleaves_rope = False
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }

    config: Gemma3Config

    def make_layer(self, layer: int) -> DecoderLayer:
        return Gemma3Layer(self.config, layer)

    def embed(self, tokens: Matrix, scale: float = 1.0) -> Matrix:
        return super().embed(tokens, scale * math.sqrt(self.config.hidden_size))

    def logits(self, hidden: Matrix) -> Matrix:
        logits, cap = super().logits(hidden), self.config.final_logit_softcapping
        with logits.engine.scope("lm_head"):
            return ops.tanh(logits / cap) * cap if cap else logits

    @classmethod
    def config_from_transformers(cls, settings: Config) -> Gemma3Config:
        settings = cls.with_defaults(settings)
        settings.refuse("attn_logit_softcapping", "use_bidirectional_attention")
        config = super().config_from_transformers(settings)
        layers = listed_sliding_layers(settings, config.num_layers)
        if layers is None:
            layers = _patterned(settings.count("sliding_window_pattern", _PATTERN), config)
        local = _rope_section(settings, "sliding_attention", "rope_local_base_freq", 1e4)
        config = replace(
            with_window(config, settings.count("sliding_window") if layers else 0, layers),
            attention_scale=positive(settings, "query_pre_attn_scalar", 256.0) ** -0.5,
        )
        return Gemma3Config(
            **vars(config),
            local_rope=rope_from_transformers(local, config.head_dim, config.max_context),
            final_logit_softcapping=_softcapping(settings),
        )

    @classmethod
    def rope_parameters(cls, settings: Config) -> Config:
        section = _rope_section(settings, "full_attention", "rope_theta", 1e6)
        return settings.section("rope_scaling").over(section)

    @classmethod
    def hidden_act(cls, settings: Config) -> str:
        return read_activation(settings, "hidden_activation", "gelu_pytorch_tanh")

    @classmethod
    def biases(cls, settings: Config) -> frozenset[str]:
        return ATTENTION_PROJECTIONS if settings.get("attention_bias", bool, False) else frozenset()

    @classmethod
    def config_from_gguf(cls, settings: Config, tensors: Checkpoint) -> Gemma3Config:
        config = replace(super().config_from_gguf(settings, tensors), hidden_act="gelu_new")
        if config.num_layers == _LAYERS_OF_27B:
            width = max(config.hidden_size // config.num_heads, 1)
            config = replace(config, attention_scale=width**-0.5)
        theta = settings.get("rope.freq_base_swa", float, 1e4)
        local = Rope(config.rope_of(0).dim, theta)
        return Gemma3Config(
            **vars(config),
            local_rope=local.checked(config.head_dim, settings.origin),
            final_logit_softcapping=_softcapping(settings),
        )

    @classmethod
    def with_gguf_window(cls, config: LlamaConfig, settings: Config) -> LlamaConfig:
        """The pattern is a period, or a flag for each layer."""
        key = "attention.sliding_window_pattern"
        if not isinstance(flags := settings.raw(key), list):
            layers = _patterned(settings.get(key, int, _PATTERN), config)
        elif len(flags) == config.num_layers:
            layers = frozenset(layer for layer, flag in enumerate(flags) if flag)
        else:
            raise lp.FormatError(
                f"{settings.origin}: {key} has {len(flags)} flags for {config.num_layers} layers"
            )
        return with_window(config, settings.get("attention.sliding_window", int, 0), layers)

    @classmethod
    def tensors_from_transformers(cls, tensors: Checkpoint, config: LlamaConfig) -> Checkpoint:
        """Gemma's norms scale by one more than their weights. GGUF's have that added already."""
        return tensors.transformed(r"norm\.weight$", lambda weight: weight.mapped(lambda w: w + 1))


def _patterned(period: int, config: LlamaConfig) -> frozenset[int]:
    """The layers with a window: all but the last of each period."""
    layers = range(config.num_layers)
    return frozenset(layer for layer in layers if period == 0 or (layer + 1) % period)


def _rope_section(settings: Config, layer_type: str, older_key: str, theta: float) -> Config:
    sections = settings.section("rope_parameters")
    sections.refuse_unknown("full_attention sliding_attention")
    older = Config({"rope_theta": settings.get(older_key, float, theta)}, settings.origin)
    return sections.section(layer_type).over(older)


def _softcapping(settings: Config) -> float | None:
    key = "final_logit_softcapping"
    return positive(settings, key) if settings.raw(key) else None

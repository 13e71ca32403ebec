"""Gemma 3's text model: four norms in a layer, and a window in five layers of six."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from lapilli import Matrix, ops
from lapilli.generate.step import Step
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config
from lapilli.models.activations import read_activation
from lapilli.models.families.llama import (
    ATTENTION_PROJECTIONS,
    Attention,
    DecoderLayer,
    Llama,
    LlamaConfig,
    gguf_sliding_layers,
    listed_sliding_layers,
    patterned_layers,
    positive,
    with_window,
)
from lapilli.models.families.qwen import NormedAttention
from lapilli.models.rope import Rope, rope_from_transformers

PATTERN = 6  # one layer in so many sees all tokens
_LAYERS_OF_1B = 26  # the largest size that is published without a vision tower
_LAYERS_OF_27B = 62  # the one size whose scores are not scaled by head_dim; GGUF has no key for it


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(LlamaConfig):
    final_logit_softcapping: float | None = None


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(GemmaConfig):
    local_rope: Rope  # of the layers that have the window

    def rope_of(self, layer: int) -> Rope:
        return self.local_rope if layer in self.sliding_layers else super().rope_of(layer)


class GemmaLayer(DecoderLayer):
    def __init__(self, config: GemmaConfig, self_attn: Attention) -> None:
        super().__init__(config, self_attn)
        self.pre_feedforward_layernorm = config.norm()
        self.post_feedforward_layernorm = config.norm()
        self.mlp.down_proj.round_inputs = False  # these inputs can pass float16's range

    def feed_forward(self, x: Matrix) -> Matrix:
        result: Matrix = self.mlp(self.pre_feedforward_layernorm(x))
        return result

    def forward(self, x: Matrix, step: Step) -> Matrix:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), step))
        result: Matrix = x + self.post_feedforward_layernorm(self.feed_forward(x))
        return result


class Gemma(Llama):
    """What Gemma 3 and Gemma 4 have in common."""

    gguf_names: ClassVar[Mapping[str, str]] = {
        **Llama.gguf_names,
        r"\.post_attention_norm\.": ".post_attention_layernorm.",
        r"\.ffn_norm\.": ".pre_feedforward_layernorm.",
        r"\.post_ffw_norm\.": ".post_feedforward_layernorm.",
    }
    gguf_interleaves_rope = False
    defaults: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    }

    config: GemmaConfig

    def embed(self, tokens: Matrix, scale: float = 1.0) -> Matrix:
        return super().embed(tokens, scale * math.sqrt(self.config.hidden_size))

    def logits(self, hidden: Matrix) -> Matrix:
        logits, cap = super().logits(hidden), self.config.final_logit_softcapping
        with logits.engine.scope("lm_head"):
            return ops.tanh(logits / cap) * cap if cap else logits

    @classmethod
    def hidden_act(cls, settings: Config) -> str:
        return read_activation(settings, "hidden_activation", "gelu_pytorch_tanh")

    @classmethod
    def biases(cls, settings: Config) -> frozenset[str]:
        return ATTENTION_PROJECTIONS if settings.get("attention_bias", bool, False) else frozenset()

    @classmethod
    def config_from_gguf(cls, settings: Config, tensors: Checkpoint) -> LlamaConfig:
        return replace(super().config_from_gguf(settings, tensors), hidden_act="gelu_new")

    @classmethod
    def with_gguf_window(cls, config: LlamaConfig, settings: Config) -> LlamaConfig:
        layers = gguf_sliding_layers(settings, config.num_layers, PATTERN)
        return with_window(config, settings.get("attention.sliding_window", int, 0), layers)


class Gemma3(Gemma):
    model_types: ClassVar[tuple[str, ...]] = ("gemma3_text", "gemma3")
    gguf_architectures: ClassVar[tuple[str, ...]] = ("gemma3",)
    tokenizer_class = "GemmaTokenizer"
    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma.defaults,
        "vocab_size": 262208,
        "num_hidden_layers": 26,
        "sliding_window": 4096,
    }

    def make_layer(self, layer: int) -> DecoderLayer:
        return GemmaLayer(self.config, NormedAttention(self.config, layer))

    @classmethod
    def config_from_transformers(cls, settings: Config) -> Gemma3Config:
        settings = cls.with_defaults(settings)
        settings.refuse("attn_logit_softcapping", "use_bidirectional_attention")
        config = super().config_from_transformers(settings)
        layers = listed_sliding_layers(settings, config.num_layers)
        if layers is None:
            period = settings.count("sliding_window_pattern", PATTERN)
            layers = patterned_layers(period, config.num_layers)
        local = _rope_section(settings, "sliding_attention", "rope_local_base_freq", 1e4)
        config = replace(
            with_window(config, settings.count("sliding_window") if layers else 0, layers),
            attention_scale=positive(settings, "query_pre_attn_scalar", 256.0) ** -0.5,
        )
        return Gemma3Config(
            **vars(config),
            local_rope=rope_from_transformers(local, config.head_dim, config.max_context),
            final_logit_softcapping=softcapping(settings),
        )

    @classmethod
    def rope_parameters(cls, settings: Config) -> Config:
        section = _rope_section(settings, "full_attention", "rope_theta", 1e6)
        return settings.section("rope_scaling").over(section)

    @classmethod
    def config_from_gguf(cls, settings: Config, tensors: Checkpoint) -> Gemma3Config:
        config = super().config_from_gguf(settings, tensors)
        if config.num_layers == _LAYERS_OF_27B:
            width = max(config.hidden_size // config.num_heads, 1)
            config = replace(config, attention_scale=width**-0.5)
        local = Rope(config.rope_of(0).dim, settings.get("rope.freq_base_swa", float, 1e4))
        return Gemma3Config(
            **vars(config),
            local_rope=local.checked(config.head_dim, settings.origin),
            final_logit_softcapping=softcapping(settings),
        )

    @classmethod
    def is_wrapped_in_transformers(cls, config: Any, has_text_config: bool | None) -> bool:
        return config.num_layers > _LAYERS_OF_1B if has_text_config is None else has_text_config

    @classmethod
    def tensors_from_transformers(cls, tensors: Checkpoint, config: LlamaConfig) -> Checkpoint:
        """Gemma 3's norms scale by one more than their weights. GGUF's have that added already."""
        return tensors.transformed(r"norm\.weight$", lambda weight: weight.mapped(lambda w: w + 1))


def _rope_section(settings: Config, layer_type: str, older_key: str, theta: float) -> Config:
    sections = settings.section("rope_parameters")
    sections.refuse_unknown("full_attention sliding_attention")
    older = Config({"rope_theta": settings.get(older_key, float, theta)}, settings.origin)
    return sections.section(layer_type).over(older)


def softcapping(settings: Config) -> float | None:
    key = "final_logit_softcapping"
    return positive(settings, key) if settings.raw(key) else None

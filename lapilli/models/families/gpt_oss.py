"""gpt-oss: attention with sinks, a window in every other layer, and clamped experts with biases."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lapilli import Matrix, nn
from lapilli.generate.step import Step
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config
from lapilli.models.expert_tensors import GGUF_NAMES, stack_experts
from lapilli.models.experts import ExpertsConfig, SparseMoeBlock
from lapilli.models.families.llama import (
    ATTENTION_PROJECTIONS,
    Attention,
    Llama,
    LlamaConfig,
    gguf_sliding_layers,
    listed_sliding_layers,
    patterned_layers,
    positive,
    with_window,
)
from lapilli.nn.parameters import parameter

_PATTERN = 2  # one layer in so many sees all tokens
_SWIGLU_LIMIT, _SWIGLU_ALPHA = 7.0, 1.702  # GGUF has no keys for these


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(LlamaConfig):
    experts: ExpertsConfig


class SinkAttention(Attention):
    """Each head's softmax has one more logit, which is learned and has no value."""

    sinks: Matrix

    def __init__(self, config: GptOssConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.sinks = parameter((config.num_heads,), np.zeros)

    def attend(self, q: Matrix, k: Matrix, v: Matrix, step: Step) -> Matrix:
        return step.attention(self.layer, q, k, v, self.scale, sinks=self.sinks)


class GptOssLayer(nn.Module):
    def __init__(self, config: GptOssConfig, layer: int) -> None:
        self.input_layernorm = config.norm()
        self.self_attn = SinkAttention(config, layer)
        self.post_attention_layernorm = config.norm()
        self.mlp = SparseMoeBlock(config.experts)

    def forward(self, x: Matrix, step: Step) -> Matrix:
        x = x + self.self_attn(self.input_layernorm(x), step)
        result: Matrix = self.mlp(self.post_attention_layernorm(x), residual=x)
        return result


class GptOss(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("gpt_oss",)
    gguf_architectures: ClassVar[tuple[str, ...]] = ("gpt-oss",)
    transformers_names: ClassVar[Mapping[str, str]] = {
        **Llama.transformers_names,
        r"\.mlp\.router\.": ".mlp.gate.",
    }
    gguf_names: ClassVar[Mapping[str, str]] = {
        **Llama.gguf_names,
        **GGUF_NAMES,
        r"\.post_attention_norm\.": ".post_attention_layernorm.",
        r"\.attn_sinks\.weight$": ".self_attn.sinks",
    }
    gguf_interleaves_rope = False
    gguf_truncates_yarn = False
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    }

    config: GptOssConfig

    def make_layer(self, layer: int) -> nn.Module:
        return GptOssLayer(self.config, layer)

    @classmethod
    def config_from_transformers(cls, settings: Config) -> GptOssConfig:
        config, settings = super().config_from_transformers(settings), cls.with_defaults(settings)
        sliding = listed_sliding_layers(settings, config.num_layers)
        if sliding is None:
            sliding = patterned_layers(_PATTERN, config.num_layers)
        experts = ExpertsConfig(
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_experts=settings.count("num_local_experts", settings.count("num_experts", 128)),
            top_k=settings.count("num_experts_per_tok", 4),
            bias=True,
            swiglu_limit=positive(settings, "swiglu_limit", _SWIGLU_LIMIT),
            swiglu_alpha=positive(settings, "swiglu_alpha", _SWIGLU_ALPHA),
        )
        config = with_window(config, settings.get("sliding_window", int, 0), sliding)
        return GptOssConfig(**vars(config), experts=experts)

    @classmethod
    def biases(cls, settings: Config) -> frozenset[str]:
        return ATTENTION_PROJECTIONS if settings.get("attention_bias", bool, True) else frozenset()

    @classmethod
    def config_from_gguf(cls, settings: Config, tensors: Checkpoint) -> GptOssConfig:
        config = super().config_from_gguf(settings, tensors)
        experts = ExpertsConfig.from_gguf(
            settings,
            config.hidden_size,
            settings.count("expert_feed_forward_length", config.intermediate_size),
            bias=True,
            swiglu_limit=_SWIGLU_LIMIT,
            swiglu_alpha=_SWIGLU_ALPHA,
        )
        return GptOssConfig(**vars(config), experts=experts)

    @classmethod
    def with_gguf_window(cls, config: LlamaConfig, settings: Config) -> LlamaConfig:
        sliding = gguf_sliding_layers(settings, config.num_layers, _PATTERN)
        return with_window(config, settings.get("attention.sliding_window", int, 0), sliding)

    @classmethod
    def tensors_from_transformers(cls, tensors: Checkpoint, config: GptOssConfig) -> Checkpoint:
        return stack_experts(tensors, config.experts, interleaved=True)

    @classmethod
    def tensors_from_gguf(cls, tensors: Checkpoint, config: GptOssConfig) -> Checkpoint:
        return stack_experts(super().tensors_from_gguf(tensors, config), config.experts)

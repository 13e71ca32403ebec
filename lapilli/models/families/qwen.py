"""Qwen2, which is Llama with biases on q, k and v, and Qwen3, which normalises q and k."""

from collections.abc import Mapping
from typing import Any, ClassVar

from lapilli import Matrix, nn
from lapilli.io.config import Config
from lapilli.models.families.llama import (
    ATTENTION_PROJECTIONS,
    Attention,
    DecoderLayer,
    Llama,
    LlamaConfig,
    listed_sliding_layers,
    with_window,
)


class NormedAttention(Attention):
    """Attention with an RMS norm of each head of the queries and of the keys."""

    def __init__(self, config: LlamaConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.q_norm, self.k_norm = config.norm(config.head_dim), config.norm(config.head_dim)

    def project(self, x: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        q, k, v = super().project(x)
        return self.q_norm(q), self.k_norm(k), v


class Qwen2(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2",)
    gguf_architectures: ClassVar[tuple[str, ...]] = ("qwen2",)
    tokenizer_class = "Qwen2Tokenizer"
    imposes_tokenizer_on: ClassVar[tuple[str, ...]] = ("qwen2",)
    gguf_interleaves_rope = False
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
    }

    @classmethod
    def config_from_transformers(cls, settings: Config) -> LlamaConfig:
        config, settings = super().config_from_transformers(settings), cls.with_defaults(settings)
        layers = listed_sliding_layers(settings, config.num_layers)
        if not settings.get("use_sliding_window", bool, False):
            return config
        if layers is None:
            first = max(settings.get("max_window_layers", int, 28), 0)
            layers = frozenset(range(first, config.num_layers))
        return with_window(config, settings.get("sliding_window", int, 0), layers)

    @classmethod
    def biases(cls, settings: Config) -> frozenset[str]:
        return ATTENTION_PROJECTIONS - {"o_proj"}

    @classmethod
    def with_gguf_window(cls, config: LlamaConfig, settings: Config) -> LlamaConfig:
        """GGUF has no key for which of Qwen's layers have the window."""
        if 0 < settings.get("attention.sliding_window", int, 0) < config.max_context:
            settings.refuse("attention.sliding_window")
        return config


class Qwen3(Qwen2):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)
    gguf_architectures: ClassVar[tuple[str, ...]] = ("qwen3",)
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "head_dim": 128}

    def make_layer(self, layer: int) -> nn.Module:
        return DecoderLayer(self.config, NormedAttention(self.config, layer))

    @classmethod
    def biases(cls, settings: Config) -> frozenset[str]:
        return ATTENTION_PROJECTIONS if settings.get("attention_bias", bool, False) else frozenset()

"""SmolLM3: Llama with no rotary positions in one layer of four."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from lapilli import Matrix
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config
from lapilli.models.families.llama import (
    Attention,
    DecoderLayer,
    Llama,
    LlamaConfig,
    listed_sliding_layers,
    with_window,
)
from lapilli.models.rope import Rope

_INTERVAL = 4


@dataclass(frozen=True, kw_only=True)
class SmolLM3Config(LlamaConfig):
    no_rope_layers: frozenset[int]

    def rope_of(self, layer: int) -> Rope:
        """A layer that does not rotate takes no factor from YaRN either."""
        return Rope(self.head_dim) if layer in self.no_rope_layers else super().rope_of(layer)


class NoRopeAttention(Attention):
    def rotate(self, q: Matrix, k: Matrix, positions: Matrix) -> tuple[Matrix, Matrix]:
        return q, k


class SmolLM3(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("smollm3",)
    gguf_architectures: ClassVar[tuple[str, ...]] = ("smollm3",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    config: SmolLM3Config

    def make_layer(self, layer: int) -> DecoderLayer:
        attention = NoRopeAttention if layer in self.config.no_rope_layers else Attention
        return DecoderLayer(self.config, attention(self.config, layer))

    @classmethod
    def config_from_transformers(cls, settings: Config) -> SmolLM3Config:
        config = super().config_from_transformers(settings)
        interval = settings.count("no_rope_layer_interval", _INTERVAL)
        no_rope = _no_rope_layers(settings, "no_rope_layers", interval, config.num_layers)
        sliding = listed_sliding_layers(settings, config.num_layers)
        if sliding is None:
            sliding = no_rope if settings.get("use_sliding_window", bool, False) else frozenset()
        config = with_window(config, settings.get("sliding_window", int, 0), sliding)
        return SmolLM3Config(**vars(config), no_rope_layers=no_rope)

    @classmethod
    def config_from_gguf(cls, settings: Config, tensors: Checkpoint) -> SmolLM3Config:
        config = super().config_from_gguf(settings, tensors)
        no_rope = _no_rope_layers(settings, "attention.rope_pattern", _INTERVAL, config.num_layers)
        return SmolLM3Config(**vars(config), no_rope_layers=no_rope)


def _no_rope_layers(settings: Config, key: str, interval: int, num_layers: int) -> frozenset[int]:
    """Both kinds of file may have a flag for each layer, which is true if the layer does rotate."""
    if settings.raw(key) is None:
        return frozenset(range(interval - 1, num_layers, interval))
    flags = settings.per_layer(key, num_layers)
    return frozenset(layer for layer, rotates in enumerate(flags) if not rotates)

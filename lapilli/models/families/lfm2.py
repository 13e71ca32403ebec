"""LFM2. Most layers have a gated short convolution, and the rest have Qwen3's attention.

Its modules other than `conv` are Llama's and Qwen3's, and have their names.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from lapilli import Matrix, nn
from lapilli.base.integers import aligned
from lapilli.generate.specs import CacheSpec, RecurrentState
from lapilli.generate.step import Step
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config
from lapilli.models.families.llama import (
    MLP,
    DecoderLayer,
    Llama,
    LlamaConfig,
    listed_layers,
    positive,
)
from lapilli.models.families.qwen import NormedAttention
from lapilli.models.recurrent import CausalConv1d, with_conv_axis


@dataclass(frozen=True, kw_only=True)
class Lfm2Config(LlamaConfig):
    conv_layers: frozenset[int]
    conv_kernel_size: int


class ShortConv(nn.Module):
    """`in_proj` gives a gate of the convolution's input, a gate of its result, and the input."""

    def __init__(self, config: Lfm2Config, layer: int) -> None:
        self.layer, size = layer, config.hidden_size
        self.in_proj = config.linear("in_proj", size, 3 * size)
        self.conv = CausalConv1d(size, config.conv_kernel_size, bias="conv" in config.biases)
        self.out_proj = config.linear("out_proj", size, size)
        self.cache_spec: CacheSpec = RecurrentState((self.conv.state_shape,))

    def forward(self, x: Matrix, step: Step) -> Matrix:
        b, c, x = self.in_proj(x).reshape(len(x), 3, -1).swapaxes(0, 1)
        result: Matrix = self.out_proj(c * self.conv(b * x, step, self.layer))
        return result


class ConvLayer(nn.Module):
    def __init__(self, config: Lfm2Config, layer: int) -> None:
        self.input_layernorm = config.norm()
        self.conv = ShortConv(config, layer)
        self.post_attention_layernorm = config.norm()
        self.mlp = MLP(config)

    def forward(self, x: Matrix, step: Step) -> Matrix:
        x = x + self.conv(self.input_layernorm(x), step)
        result: Matrix = x + self.mlp(self.post_attention_layernorm(x))
        return result


class Lfm2(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("lfm2",)
    gguf_architectures: ClassVar[tuple[str, ...]] = ("lfm2",)
    gguf_interleaves_rope = False
    transformers_names: ClassVar[Mapping[str, str]] = {
        **Llama.transformers_names,
        r"^embedding_norm\.": "norm.",
        r"\.operator_norm\.": ".input_layernorm.",
        r"\.(q|k)_layernorm\.": r".\1_norm.",
        r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
        r"\.feed_forward\.w3\.": ".mlp.up_proj.",
        r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    }
    gguf_names: ClassVar[Mapping[str, str]] = {
        **Llama.gguf_names,
        r"^token_embd_norm\.": "norm.",  # despite its name, it follows the last layer
        r"\.shortconv\.": ".conv.",
    }
    transformers_projections: ClassVar[Mapping[str, str]] = {
        "self_attn.o_proj": "self_attn.out_proj",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
    }
    gguf_projections: ClassVar[Mapping[str, str]] = {
        **Llama.gguf_projections,
        "conv.in_proj": "shortconv.in_proj",
        "conv.out_proj": "shortconv.out_proj",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "block_ffn_dim_multiplier": 1.0,
    }

    config: Lfm2Config

    def make_layer(self, layer: int) -> nn.Module:
        if layer in self.config.conv_layers:
            return ConvLayer(self.config, layer)
        return DecoderLayer(self.config, NormedAttention(self.config, layer))

    def cache_specs(self) -> list[CacheSpec]:
        return [
            (layer.conv if isinstance(layer, ConvLayer) else layer.self_attn).cache_spec
            for layer in self.layers
        ]

    @classmethod
    def config_from_transformers(cls, settings: Config) -> Lfm2Config:
        config, settings = super().config_from_transformers(settings), cls.with_defaults(settings)
        config = replace(
            config,
            intermediate_size=_intermediate_size(settings, config.intermediate_size),
            rms_norm_eps=positive(settings, "norm_eps", 1e-5),
            tie_word_embeddings=settings.get("tie_embedding", bool, config.tie_word_embeddings),
        )
        layers = listed_layers(settings, config.num_layers, "conv")
        if layers is None:
            every = range(config.num_layers)
            with_attention = settings.get("full_attn_idxs", list, list(every))
            layers = frozenset(layer for layer in every if layer not in with_attention)
        return Lfm2Config(
            **vars(config), conv_layers=layers, conv_kernel_size=settings.count("conv_L_cache", 3)
        )

    @classmethod
    def hidden_act(cls, settings: Config) -> str:
        return "silu"

    @classmethod
    def biases(cls, settings: Config) -> frozenset[str]:
        has_biases = settings.get("conv_bias", bool, False)
        return frozenset({"in_proj", "conv", "out_proj"} if has_biases else ())

    @classmethod
    def config_from_gguf(cls, settings: Config, tensors: Checkpoint) -> Lfm2Config:
        """A layer with no key heads has the convolution."""
        config = super().config_from_gguf(settings, tensors)
        kv_heads = settings.per_layer("attention.head_count_kv", config.num_layers)
        return Lfm2Config(
            **vars(config),
            conv_layers=frozenset(layer for layer, count in enumerate(kv_heads) if not count),
            conv_kernel_size=settings.count("shortconv.l_cache"),
        )

    @classmethod
    def tensors_from_gguf(cls, tensors: Checkpoint, config: LlamaConfig) -> Checkpoint:
        tensors = super().tensors_from_gguf(tensors, config)
        return tensors.transformed(r"\.conv\.conv\.weight$", with_conv_axis)


def _intermediate_size(settings: Config, stated: int) -> int:
    """The config states the width of an MLP without a gate, and how to derive the real one."""
    size = settings.count("block_ff_dim", stated)
    if not settings.get("block_auto_adjust_ff_dim", bool, True):
        return size
    size = 2 * size // 3
    if settings.raw("block_ffn_dim_multiplier") is None:
        return size
    size = int(positive(settings, "block_ffn_dim_multiplier") * size)
    return aligned(size, settings.count("block_multiple_of", 256))

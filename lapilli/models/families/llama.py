"""Llama and Mistral. Their close relatives reuse these modules."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

import lapilli as lp
from lapilli import Matrix, nn
from lapilli.generate.specs import CacheSpec, KeysAndValues
from lapilli.generate.step import Step
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config
from lapilli.io.stored import StoredTensor
from lapilli.models.activations import ACTIVATIONS, read_activation
from lapilli.models.decoder import Decoder, DecoderConfig
from lapilli.models.rope import (
    GGUF_FACTORS,
    Rope,
    RotaryEmbedding,
    rope_from_gguf,
    rope_from_transformers,
    rope_parameters,
    rotating_whole_heads,
)

ATTENTION_PROJECTIONS = frozenset({"q_proj", "k_proj", "v_proj", "o_proj"})
MLP_PROJECTIONS = frozenset({"gate_proj", "up_proj", "down_proj"})


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(DecoderConfig):
    rms_norm_eps: float = 1e-5
    rope: Rope | None = None  # None rotates whole heads, with no scaling
    hidden_act: str = "silu"
    attention_scale: float | None = None  # None is 1 / sqrt(head_dim)
    biases: frozenset[str] = frozenset()  # the names of the linear layers that have one
    sliding_window: int | None = None
    sliding_layers: frozenset[int] = frozenset()  # those that see only the window

    @property
    def default_context(self) -> int:
        if self.rope is None or self.rope.long_factors is None:
            return self.max_context
        return min(self.rope.original_context, self.max_context)

    def window_of(self, layer: int) -> int | None:
        return self.sliding_window if layer in self.sliding_layers else None

    def rope_of(self, layer: int) -> Rope:
        return self.rope or Rope(self.head_dim)

    def linear(self, name: str, in_features: int, out_features: int) -> nn.Linear:
        """Whoever loads weights of 16 bits or fewer has asked for that precision in products."""
        return nn.Linear(in_features, out_features, name in self.biases, round_inputs=True)

    def norm(self, width: int | None = None) -> nn.RMSNorm:
        return nn.RMSNorm(width or self.hidden_size, self.rms_norm_eps)


class Attention(nn.Module):
    """Grouped-query attention. The step writes and reads the cache, and applies the masks."""

    def __init__(self, config: LlamaConfig, layer: int) -> None:
        self.layer, self.head_dim, self.scale = layer, config.head_dim, config.attention_scale
        self.cache_spec: CacheSpec = KeysAndValues(
            config.num_kv_heads, config.head_dim, config.window_of(layer)
        )
        query_size = config.num_heads * config.head_dim
        key_size = config.num_kv_heads * config.head_dim
        self.q_proj = config.linear("q_proj", config.hidden_size, query_size)
        self.k_proj = config.linear("k_proj", config.hidden_size, key_size)
        self.v_proj = config.linear("v_proj", config.hidden_size, key_size)
        self.o_proj = config.linear("o_proj", query_size, config.hidden_size)
        rope = config.rope_of(layer)
        if rope.attention_factor != 1 and rope.dim == config.head_dim:
            # A factor on whole queries and keys is one on the scores, which costs no dispatch.
            self.scale = (self.scale or config.head_dim**-0.5) * rope.attention_factor**2
            rope = replace(rope, attention_factor=1.0)
        self.rotary_emb = RotaryEmbedding(rope, config.head_dim, config.context)

    def project(self, x: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """The queries, keys and values of x, each `[tokens, heads, head_dim]`."""
        heads = (len(x), -1, self.head_dim)
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        return q.reshape(heads), k.reshape(heads), v.reshape(heads)

    def rotate(self, q: Matrix, k: Matrix, positions: Matrix) -> tuple[Matrix, Matrix]:
        """Give queries and keys `[heads, tokens, head_dim]` their positions."""
        rotated: tuple[Matrix, Matrix] = self.rotary_emb(q, k, positions)
        return rotated

    def attend(self, q: Matrix, k: Matrix, v: Matrix, step: Step) -> Matrix:
        return step.attention(self.layer, q, k, v, self.scale)

    def forward(self, x: Matrix, step: Step) -> Matrix:
        q, k, v = (part.swapaxes(0, 1) for part in self.project(x))  # [heads, tokens, head_dim]
        q, k = self.rotate(q, k, step.positions)
        attended: Matrix = self.o_proj(self.attend(q, k, v, step))
        return attended


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        self.gate_proj = config.linear("gate_proj", config.hidden_size, config.intermediate_size)
        self.up_proj = config.linear("up_proj", config.hidden_size, config.intermediate_size)
        self.down_proj = config.linear("down_proj", config.intermediate_size, config.hidden_size)
        self.activation = ACTIVATIONS[config.hidden_act]

    def forward(self, x: Matrix) -> Matrix:
        result: Matrix = self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))
        return result


class DecoderLayer(nn.Module):
    def __init__(self, config: LlamaConfig, self_attn: Attention) -> None:
        self.input_layernorm = config.norm()
        self.self_attn = self_attn
        self.post_attention_layernorm = config.norm()
        self.mlp = MLP(config)

    def forward(self, x: Matrix, step: Step) -> Matrix:
        x = x + self.self_attn(self.input_layernorm(x), step)
        result: Matrix = x + self.mlp(self.post_attention_layernorm(x))
        return result


class Llama(Decoder):
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    gguf_architectures: ClassVar[tuple[str, ...]] = ("llama",)
    transformers_names: ClassVar[Mapping[str, str]] = {r"^model\.": ""}
    gguf_names: ClassVar[Mapping[str, str]] = {
        r"^token_embd\.": "embed_tokens.",
        r"^output_norm\.": "norm.",
        r"^output\.": "lm_head.",
        r"^blk\.": "layers.",
        r"\.attn_norm\.": ".input_layernorm.",
        r"\.attn_(q|k|v|qkv)\.": r".self_attn.\1_proj.",
        r"\.attn_(q|k)_norm\.": r".self_attn.\1_norm.",
        r"\.attn_output\.": ".self_attn.o_proj.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.ffn_(gate|up|down)\.": r".mlp.\1_proj.",
    }
    gguf_projections: ClassVar[Mapping[str, str]] = {
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
        "self_attn.o_proj": "attn_output",
        **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    }
    unused: ClassVar[tuple[str, ...]] = (r"\brotary_emb\.inv_freq$", GGUF_FACTORS)
    # What transformers' config class assumes where config.json is silent.
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048}
    # Whether llama.cpp's converter reorders q's and k's rows, so that neighbours rotate together.
    gguf_interleaves_rope: ClassVar[bool] = True
    # Whether YaRN's blend starts and ends at whole pairs, in a GGUF file that does not say.
    gguf_truncates_yarn: ClassVar[bool] = True

    config: LlamaConfig

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(map(self.make_layer, range(config.num_layers)))
        self.norm = config.norm()
        self.lm_head = config.linear("lm_head", config.hidden_size, config.vocab_size)

    def make_layer(self, layer: int) -> nn.Module:
        return DecoderLayer(self.config, Attention(self.config, layer))

    def cache_specs(self) -> list[CacheSpec]:
        return [layer.self_attn.cache_spec for layer in self.layers]

    def embed(self, tokens: Matrix, scale: float = 1.0) -> Matrix:
        x: Matrix = self.embed_tokens(tokens)
        with x.engine.scope("embed_tokens"):
            x = x if x.dtype == lp.float32 else x.astype(lp.float32)
            return x if scale == 1 else x * scale

    def logits(self, hidden: Matrix) -> Matrix:
        logits: Matrix = self.lm_head(self.norm(hidden))
        return logits

    @classmethod
    def config_from_transformers(cls, settings: Config) -> LlamaConfig:
        settings = cls.with_defaults(settings)
        hidden_size, num_heads = map(settings.count, ("hidden_size", "num_attention_heads"))
        head_dim = settings.count("head_dim", hidden_size // num_heads)
        max_context = settings.count("max_position_embeddings")
        rope = rope_from_transformers(cls.rope_parameters(settings), head_dim, max_context)
        config = LlamaConfig(
            vocab_size=settings.count("vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=settings.count("intermediate_size"),
            num_layers=settings.layer_count("num_hidden_layers"),
            num_heads=num_heads,
            num_kv_heads=settings.count("num_key_value_heads", num_heads),
            head_dim=head_dim,
            max_context=max(max_context, rope.stretched_context),
            tie_word_embeddings=settings.get("tie_word_embeddings", bool, False),
            rms_norm_eps=positive(settings, "rms_norm_eps", 1e-6),
            rope=rope,
            hidden_act=cls.hidden_act(settings),
            biases=cls.biases(settings),
        )
        return _checked(config, settings.origin)

    @classmethod
    def with_defaults(cls, settings: Config) -> Config:
        """A key that is null stays so: it turns off what is on by default, such as a window."""
        given = dict(settings.items())
        if given.get("rope_parameters") is None:  # but transformers fills this one in
            given.pop("rope_parameters", None)
        return Config({**cls.defaults, **given}, settings.origin)

    @classmethod
    def rope_parameters(cls, settings: Config) -> Config:
        return rotating_whole_heads(rope_parameters(settings))

    @classmethod
    def hidden_act(cls, settings: Config) -> str:
        return read_activation(settings, "hidden_act", "silu")

    @classmethod
    def biases(cls, settings: Config) -> frozenset[str]:
        attention = ATTENTION_PROJECTIONS if settings.get("attention_bias", bool, False) else ()
        mlp = MLP_PROJECTIONS if settings.get("mlp_bias", bool, False) else ()
        return frozenset({*attention, *mlp})

    @classmethod
    def config_from_gguf(cls, settings: Config, tensors: Checkpoint) -> LlamaConfig:
        if cls is Llama and settings.get("expert_count", int, 0):  # Mixtral has Llama's name
            raise lp.UnsupportedError(f"{settings.origin}: a mixture of experts is not supported")
        hidden_size, num_heads = map(settings.count, ("embedding_length", "attention.head_count"))
        head_dim = settings.count("attention.key_length", hidden_size // num_heads)
        if settings.count("attention.value_length", head_dim) != head_dim:
            settings.refuse("attention.value_length")
        max_context = settings.count("context_length")
        num_layers = settings.layer_count("block_count")
        expert_size = settings.get("expert_feed_forward_length", int, 0) or None
        rope = rope_from_gguf(
            settings, tensors, head_dim, max_context, truncates_yarn=cls.gguf_truncates_yarn
        )
        biases = {name.split(".")[-2] for name in tensors if name.endswith(".bias")}
        if "qkv_proj" in biases:
            biases |= {"q_proj", "k_proj", "v_proj"}
        config = LlamaConfig(
            vocab_size=tensors.require("embed_tokens.weight", 2).shape[0],
            hidden_size=hidden_size,
            intermediate_size=_largest(settings, "feed_forward_length", num_layers, expert_size),
            num_layers=num_layers,
            num_heads=num_heads,
            num_kv_heads=_largest(settings, "attention.head_count_kv", num_layers, num_heads),
            head_dim=head_dim,
            max_context=max(max_context, rope.stretched_context),
            tie_word_embeddings=True,
            rms_norm_eps=positive(settings, "attention.layer_norm_rms_epsilon"),
            rope=rope,
            biases=frozenset(biases),
        )
        if cls.gguf_interleaves_rope and config.rope_of(0).dim != head_dim:
            settings.refuse("rope.dimension_count")
        return cls.with_gguf_window(_checked(config, settings.origin), settings)

    @classmethod
    def with_gguf_window(cls, config: LlamaConfig, settings: Config) -> LlamaConfig:
        """A file that names a window means it for every layer, as Mistral and Phi-3 do."""
        return with_window(config, settings.get("attention.sliding_window", int, 0))

    @classmethod
    def tensors_from_gguf(cls, tensors: Checkpoint, config: Any) -> Checkpoint:
        tensors = split_qkv(tensors, config)
        if not cls.gguf_interleaves_rope:
            return tensors

        def in_halves(tensor: StoredTensor) -> StoredTensor:
            if not tensor.shape or tensor.shape[0] % config.head_dim:
                return tensor  # its shape is refused by name later
            rows = np.arange(tensor.shape[0]).reshape(-1, config.head_dim // 2, 2)
            return tensor.reordered(rows.swapaxes(1, 2).ravel())

        return tensors.transformed(r"\.[qk]_proj\.", in_halves)


class Mistral(Llama):
    """Llama with a sliding window. Its GGUF files have Llama's architecture."""

    model_types: ClassVar[tuple[str, ...]] = ("mistral", "ministral")
    imposes_tokenizer_on: ClassVar[tuple[str, ...]] = ("mistral", "ministral")
    takes_mistral_regex = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    @classmethod
    def config_from_transformers(cls, settings: Config) -> LlamaConfig:
        config, settings = super().config_from_transformers(settings), cls.with_defaults(settings)
        layers = listed_sliding_layers(settings, config.num_layers)
        return with_window(config, settings.get("sliding_window", int, 0), layers)

    @classmethod
    def biases(cls, settings: Config) -> frozenset[str]:
        return frozenset()


def with_window(
    config: LlamaConfig, window: int, layers: frozenset[int] | None = None
) -> LlamaConfig:
    """The config with a window, unless that is 0, in these layers or else in all."""
    if window <= 0:
        return config
    layers = frozenset(range(config.num_layers)) if layers is None else layers
    return replace(config, sliding_window=window, sliding_layers=layers)


def listed_sliding_layers(settings: Config, num_layers: int) -> frozenset[int] | None:
    return listed_layers(settings, num_layers, "sliding_attention")


def listed_layers(settings: Config, num_layers: int, layer_type: str) -> frozenset[int] | None:
    """The layers of one type in `layer_types`, or None if the config has no such list.

    All other layers must have full attention.
    """
    kinds = settings.get("layer_types", list, [])
    if not kinds:
        return None
    known = ("full_attention", layer_type)
    if len(kinds) != num_layers or any(kind not in known for kind in kinds):
        raise lp.UnsupportedError(
            f"{settings.origin}: the layer_types {kinds!r:.80} are not supported; expected "
            f"{num_layers} of {' or '.join(known)}"
        )
    return frozenset(layer for layer, kind in enumerate(kinds) if kind == layer_type)


def patterned_layers(period: int, num_layers: int) -> frozenset[int]:
    """The layers with a window: all but the last of each period."""
    return frozenset(layer for layer in range(num_layers) if period == 0 or (layer + 1) % period)


def gguf_sliding_layers(settings: Config, num_layers: int, period: int) -> frozenset[int]:
    """The layers with a window, by a flag for each, or by the file's period or else this one."""
    key = "attention.sliding_window_pattern"
    if not isinstance(settings.raw(key), list):
        return patterned_layers(settings.get(key, int, period), num_layers)
    flags = settings.per_layer(key, num_layers)
    return frozenset(layer for layer, has_window in enumerate(flags) if has_window)


def split_qkv(tensors: Checkpoint, config: LlamaConfig, layer: int | None = None) -> Checkpoint:
    """Some files hold the three projections as one. Split them in this layer, or else in all."""
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    return tensors.split("qkv_proj", parts, within="" if layer is None else f"layers.{layer}.")


def positive(settings: Config, key: str, default: float | None = None) -> float:
    value = settings.get(key, float, default)
    if not 0 < value < math.inf:
        raise lp.FormatError(f"{settings.origin}: {key!r} is {value}; expected a positive number")
    return value


def finite(settings: Config, key: str, default: float | None = None) -> float:
    if not math.isfinite(value := settings.get(key, float, default)):
        raise lp.FormatError(f"{settings.origin}: {key!r} is {value}; expected a finite number")
    return value


def _largest(settings: Config, key: str, num_layers: int, default: int | None = None) -> int:
    """GGUF may list a size for each layer. A family whose layers differ reads that list again."""
    largest = max(settings.per_layer(key, num_layers, default))
    return Config({key: largest}, settings.origin).count(key)


def _checked(config: LlamaConfig, origin: str) -> LlamaConfig:
    if config.num_heads % config.num_kv_heads:
        raise lp.FormatError(
            f"{origin}: {config.num_kv_heads} key heads do not divide {config.num_heads} heads"
        )
    return config

"""Qwen3.5, dense and with experts. Most layers are gated delta nets, and the rest gated attention.

Its rotary embedding has three axes for images. In a text they all hold the token's position, so it
is the ordinary one there.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

import lapilli as lp
from lapilli import Matrix, nn, ops
from lapilli.engine.dtypes import Array
from lapilli.generate.specs import CacheSpec, RecurrentState, delta_state
from lapilli.generate.step import Step
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config
from lapilli.io.stored import StoredTensor
from lapilli.models import expert_tensors
from lapilli.models.experts import ExpertsConfig, SparseMoeBlock
from lapilli.models.families.llama import MLP, Llama, LlamaConfig, listed_layers
from lapilli.models.families.qwen import NormedAttention, Qwen3
from lapilli.models.recurrent import CausalConv1d, with_conv_axis
from lapilli.models.rope import rope_parameters
from lapilli.nn.parameters import parameter

_ATTENTION_INTERVAL = 4  # by default, the last of so many layers has attention


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_dim: int
    # llama.cpp's converter deals the value heads out to the key heads in turn, where transformers
    # groups them. Loading undoes that in all rows, but cannot in out_proj's quantised columns.
    # It tells how the model is stored, so two configs that differ in it are of one model.
    has_tiled_output: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if self.num_value_heads % self.num_key_heads:
            raise lp.FormatError(
                f"the delta net's {self.num_key_heads} key heads do not divide its "
                f"{self.num_value_heads} value heads"
            )

    @property
    def value_size(self) -> int:
        return self.num_value_heads * self.value_head_dim

    @property
    def qkv_size(self) -> int:
        return 2 * self.num_key_heads * self.key_head_dim + self.value_size

    def tiled_places(self, head_size: int) -> Array:
        """For each element of the value heads in transformers' order, its place in GGUF's."""
        places = np.arange(self.num_value_heads * head_size)
        return places.reshape(-1, self.num_key_heads, head_size).swapaxes(0, 1).ravel()


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(LlamaConfig):
    delta_net: DeltaNetConfig
    recurrent_layers: frozenset[int]
    experts: ExpertsConfig | None = None


class GatedDeltaNet(nn.Module):
    def __init__(self, config: Qwen35Config, layer: int) -> None:
        self.layer, self.sizes = layer, config.delta_net
        sizes, hidden_size, heads = self.sizes, config.hidden_size, self.sizes.num_value_heads
        self.in_proj_qkv = config.linear("in_proj_qkv", hidden_size, sizes.qkv_size)
        self.in_proj_z = config.linear("in_proj_z", hidden_size, sizes.value_size)
        self.in_proj_b = config.linear("in_proj_b", hidden_size, heads)
        self.in_proj_a = config.linear("in_proj_a", hidden_size, heads)
        self.conv1d = CausalConv1d(sizes.qkv_size, sizes.conv_kernel_dim, activation="silu")
        self.A_log: Matrix = parameter((heads,), np.zeros)
        self.dt_bias: Matrix = parameter((heads,), np.ones)
        self.norm = config.norm(sizes.value_head_dim)
        self.out_proj = config.linear("out_proj", sizes.value_size, hidden_size)
        state_shape = delta_state(heads, sizes.value_head_dim, sizes.key_head_dim)
        self.cache_spec: CacheSpec = RecurrentState((self.conv1d.state_shape, state_shape))

    def forward(self, x: Matrix, step: Step) -> Matrix:
        qkv, z, b, a = self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)
        qkv = self.conv1d(qkv, step, self.layer)
        y = self.norm(step.gated_delta_rule(self.layer, qkv, a, b, self.A_log, self.dt_bias))
        # [tokens, key heads, value heads of each, value_head_dim]
        grouped = (len(x), self.sizes.num_key_heads, -1, self.sizes.value_head_dim)
        y, z = y.reshape(grouped), z.reshape(grouped)
        if self.sizes.has_tiled_output:
            y, z = y.swapaxes(1, 2), z.swapaxes(1, 2)
        result: Matrix = self.out_proj((y * ops.silu(z)).reshape(len(x), -1))
        return result


class GatedAttention(NormedAttention):
    """Each head of `q_proj` gives a query, and then a gate for that head's result."""

    def __init__(self, config: LlamaConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.q_proj = config.linear("q_proj", config.hidden_size, 2 * self.q_proj.out_features)

    def forward(self, x: Matrix, step: Step) -> Matrix:
        heads = (len(x), -1, self.head_dim)
        gated, k, v = (layer(x).reshape(heads) for layer in (self.q_proj, self.k_proj, self.v_proj))
        q, k, gate = self.q_norm(gated[:, 0::2]), self.k_norm(k), gated[:, 1::2]
        q, k = self.rotate(q.swapaxes(0, 1), k.swapaxes(0, 1), step.positions)
        y = step.attention(self.layer, q, k, v.swapaxes(0, 1), self.scale).reshape(heads)
        result: Matrix = self.o_proj((y * ops.sigmoid(gate)).reshape(len(x), -1))
        return result


class Qwen35Layer(nn.Module):
    def __init__(self, config: Qwen35Config, layer: int) -> None:
        is_recurrent = layer in config.recurrent_layers
        self.input_layernorm = config.norm()
        self.linear_attn = GatedDeltaNet(config, layer) if is_recurrent else None
        self.self_attn = None if is_recurrent else GatedAttention(config, layer)
        self.post_attention_layernorm = config.norm()
        self.mlp = MLP(config) if config.experts is None else SparseMoeBlock(config.experts)

    @property
    def mixer(self) -> GatedDeltaNet | GatedAttention:
        mixer = self.linear_attn or self.self_attn
        assert mixer is not None
        return mixer

    def forward(self, x: Matrix, step: Step) -> Matrix:
        x = x + self.mixer(self.input_layernorm(x), step)
        normed = self.post_attention_layernorm(x)
        result: Matrix = x + self.mlp(normed) if isinstance(self.mlp, MLP) else self.mlp(normed, x)
        return result


class Qwen35(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_text")
    gguf_architectures: ClassVar[tuple[str, ...]] = ("qwen35",)
    gguf_interleaves_rope = False
    gguf_names: ClassVar[Mapping[str, str]] = {
        r"\.attn_qkv_gate\.": ".linear_attn.in_proj_qkvz.",
        r"\.attn_gate\.": ".linear_attn.in_proj_z.",
        r"\.ssm_beta_alpha\.": ".linear_attn.in_proj_ba.",
        r"\.ssm_beta\.": ".linear_attn.in_proj_b.",
        r"\.ssm_alpha\.": ".linear_attn.in_proj_a.",
        r"\.ssm_a$": ".linear_attn.A_log",
        r"\.ssm_dt\.bias$": ".linear_attn.dt_bias",
        r"\.ssm_(conv1d|norm)\.": r".linear_attn.\1.",
        r"\.ssm_out\.": ".linear_attn.out_proj.",
        r"\.post_attention_norm\.": ".post_attention_layernorm.",
        **Llama.gguf_names,
    }
    gguf_projections: ClassVar[Mapping[str, str]] = {
        **Llama.gguf_projections,
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.out_proj": "ssm_out",
        **{f"mlp.shared_expert.{p}_proj": f"ffn_{p}_shexp" for p in ("gate", "up", "down")},
    }
    tokenizer_class = "Qwen3_5Tokenizer"
    imposes_tokenizer_on: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
    }

    config: Qwen35Config

    def make_layer(self, layer: int) -> nn.Module:
        return Qwen35Layer(self.config, layer)

    def cache_specs(self) -> list[CacheSpec]:
        return [layer.mixer.cache_spec for layer in self.layers]

    @classmethod
    def config_from_transformers(cls, settings: Config) -> Qwen35Config:
        config = super().config_from_transformers(settings)
        settings.choice("hidden_act", ("silu", "swish"), "the activation", "silu")
        layers = listed_layers(settings, config.num_layers, "linear_attention")
        return Qwen35Config(
            **vars(config),
            recurrent_layers=_by_interval(settings, config) if layers is None else layers,
            delta_net=DeltaNetConfig(
                num_key_heads=settings.count("linear_num_key_heads", 16),
                num_value_heads=settings.count("linear_num_value_heads", 32),
                key_head_dim=settings.count("linear_key_head_dim", 128),
                value_head_dim=settings.count("linear_value_head_dim", 128),
                conv_kernel_dim=settings.count("linear_conv_kernel_dim", 4),
            ),
        )

    @classmethod
    def rope_parameters(cls, settings: Config) -> Config:
        return rope_parameters(settings)

    @classmethod
    def biases(cls, settings: Config) -> frozenset[str]:
        return Qwen3.biases(settings)

    @classmethod
    def config_from_gguf(cls, settings: Config, tensors: Checkpoint) -> Qwen35Config:
        config = super().config_from_gguf(settings, tensors)
        settings.raw("rope.dimension_sections")  # the axes of images
        layers = _by_interval(settings, config)
        if settings.raw(key := "attention.recurrent_layers") is not None:
            flags = settings.per_layer(key, config.num_layers)
            layers = frozenset(layer for layer, flag in enumerate(flags) if flag)
        heads = settings.count("ssm.time_step_rank")
        return Qwen35Config(
            **vars(config),
            recurrent_layers=layers,
            delta_net=DeltaNetConfig(
                num_key_heads=settings.count("ssm.group_count"),
                num_value_heads=heads,
                key_head_dim=settings.count("ssm.state_size"),
                value_head_dim=max(settings.count("ssm.inner_size") // heads, 1),
                conv_kernel_dim=settings.count("ssm.conv_kernel"),
                has_tiled_output=True,
            ),
        )

    @classmethod
    def with_gguf_window(cls, config: LlamaConfig, settings: Config) -> LlamaConfig:
        """No layer has a window, so that key stays unread and is refused."""
        return config

    @classmethod
    def tensors_from_transformers(cls, tensors: Checkpoint, config: Qwen35Config) -> Checkpoint:
        """All norms but the delta net's scale by one more than their weights."""
        zero_centred = r"(?<!\.linear_attn\.)norm\.weight$"
        return tensors.transformed(zero_centred, lambda weight: weight.mapped(lambda w: w + 1))

    @classmethod
    def tensors_from_gguf(cls, tensors: Checkpoint, config: Qwen35Config) -> Checkpoint:
        sizes, heads = config.delta_net, config.delta_net.num_value_heads
        # `attn_qkv` is a delta net's one input, or else attention's three, fused on request.
        recurrent = "|".join(map(str, config.recurrent_layers))
        tensors = tensors.renamed(
            {rf"^(layers\.(?:{recurrent}))\.self_attn\.qkv_proj\.": r"\1.linear_attn.in_proj_qkv."}
        )
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        fused = {
            "qkv_proj": {"q_proj": 2 * queries, "k_proj": keys, "v_proj": keys},
            "in_proj_qkvz": {"in_proj_qkv": sizes.qkv_size, "in_proj_z": sizes.value_size},
            "in_proj_ba": {"in_proj_b": heads, "in_proj_a": heads},
        }
        for whole, parts in fused.items():
            tensors = tensors.split(whole, parts)
        tensors = _with_grouped_heads(tensors, sizes).transformed(r"\.A_log$", _as_logarithm)
        return tensors.transformed(r"\.conv1d\.weight$", with_conv_axis)

    @classmethod
    def adapter_columns(cls, path: str, config: Qwen35Config, *, is_gguf: bool) -> Array | None:
        sizes = config.delta_net
        if not path.endswith(".linear_attn.out_proj") or is_gguf == sizes.has_tiled_output:
            return None
        places = sizes.tiled_places(sizes.value_head_dim)
        return places if is_gguf else np.argsort(places)

    @classmethod
    def is_wrapped_in_transformers(cls, config: Any, has_text_config: bool | None) -> bool:
        """`AutoModelForCausalLM` takes the text model alone."""
        return False


class Qwen35Moe(Qwen35):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_moe", "qwen3_5_moe_text")
    gguf_architectures: ClassVar[tuple[str, ...]] = ("qwen35moe",)
    gguf_names: ClassVar[Mapping[str, str]] = {**Qwen35.gguf_names, **expert_tensors.GGUF_NAMES}
    defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen35.defaults,
        "num_key_value_heads": 2,
        "intermediate_size": 1,  # `with_experts` sets it
    }

    @classmethod
    def config_from_transformers(cls, settings: Config) -> Qwen35Config:
        config = super().config_from_transformers(settings)
        experts = ExpertsConfig(
            hidden_size=config.hidden_size,
            intermediate_size=settings.count("moe_intermediate_size", 512),
            num_experts=settings.count("num_experts", 256),
            top_k=settings.count("num_experts_per_tok", 8),
            shared_intermediate_size=settings.count("shared_expert_intermediate_size", 512),
        )
        return with_experts(config, experts)

    @classmethod
    def config_from_gguf(cls, settings: Config, tensors: Checkpoint) -> Qwen35Config:
        config = super().config_from_gguf(settings, tensors)
        experts = ExpertsConfig.from_gguf(
            settings,
            config.hidden_size,
            settings.count("expert_feed_forward_length"),
            shared_intermediate_size=settings.count("expert_shared_feed_forward_length"),
        )
        return with_experts(config, experts)

    @classmethod
    def tensors_from_transformers(cls, tensors: Checkpoint, config: Qwen35Config) -> Checkpoint:
        assert config.experts is not None
        tensors = super().tensors_from_transformers(tensors, config)
        return expert_tensors.stack_experts(tensors, config.experts)

    @classmethod
    def tensors_from_gguf(cls, tensors: Checkpoint, config: Qwen35Config) -> Checkpoint:
        assert config.experts is not None
        tensors = super().tensors_from_gguf(tensors, config)
        return expert_tensors.stack_experts(tensors, config.experts)


def with_experts(config: Qwen35Config, experts: ExpertsConfig) -> Qwen35Config:
    """`intermediate_size` becomes the width of all the experts that a token goes through.

    No tensor has that width. It is for the estimate of a step's memory, which reads this field.
    """
    width = experts.top_k * experts.intermediate_size + experts.shared_intermediate_size
    return replace(config, experts=experts, intermediate_size=width)


def _by_interval(settings: Config, config: LlamaConfig) -> frozenset[int]:
    """The recurrent layers of a model that does not list them."""
    interval = settings.count("full_attention_interval", _ATTENTION_INTERVAL)
    return frozenset(layer for layer in range(config.num_layers) if (layer + 1) % interval)


def _with_grouped_heads(tensors: Checkpoint, sizes: DeltaNetConfig) -> Checkpoint:
    """Put the rows that belong to value heads back in transformers' order."""

    def grouped(tensor: StoredTensor, rows: int, head_size: int) -> StoredTensor:
        if tensor.shape[:1] != (rows,):
            return tensor  # its shape is refused by name later
        first = rows - sizes.num_value_heads * head_size  # queries and keys come before
        return tensor.reordered(np.r_[:first, first + sizes.tiled_places(head_size)])

    layouts = {
        r"\.(in_proj_qkv|conv1d)\.": (sizes.qkv_size, sizes.value_head_dim),
        r"\.in_proj_z\.": (sizes.value_size, sizes.value_head_dim),
        r"\.(in_proj_[ab]\.|A_log$|dt_bias$)": (sizes.num_value_heads, 1),
    }
    for pattern, (rows, head_size) in layouts.items():
        tensors = tensors.transformed(pattern, partial(grouped, rows=rows, head_size=head_size))
    return tensors


def _as_logarithm(stored: StoredTensor) -> StoredTensor:
    """GGUF holds `-exp(A_log)`."""

    def logarithm(values: Array) -> Array:
        if (values > 0).any():
            raise lp.FormatError(f"{stored.name} holds {values.max():g}; none may be above 0")
        return np.asarray(np.log(np.maximum(-values, np.finfo(np.float32).tiny)))

    return stored.mapped(logarithm)

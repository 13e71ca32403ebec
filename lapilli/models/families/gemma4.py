"""Gemma 4's text model. Its layers with a window have narrower heads than those that see all.

The small sizes add an embedding for each layer, and their last layers attend to the keys of
earlier ones. The large sizes take some layers' values from their keys, and one has experts.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

import lapilli as lp
from lapilli import Matrix, nn, ops
from lapilli.base.integers import ceil_div
from lapilli.generate.specs import SharedKeysAndValues
from lapilli.generate.step import Step
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config
from lapilli.models import expert_tensors
from lapilli.models.activations import ACTIVATIONS
from lapilli.models.experts import Experts, ExpertsConfig, Router
from lapilli.models.families.gemma3 import PATTERN, Gemma, GemmaConfig, GemmaLayer, softcapping
from lapilli.models.families.llama import (
    Attention,
    LlamaConfig,
    listed_sliding_layers,
    patterned_layers,
    split_qkv,
    with_window,
)
from lapilli.models.families.qwen import NormedAttention
from lapilli.models.rope import Rope, rope_from_transformers, rotating_whole_heads
from lapilli.nn.parameters import buffer, parameter

_PER_LAYER_TABLE = "embed_tokens_per_layer"
_WEIGHTS_IN_A_PART = 2**28  # in float32, the largest allocation that Vulkan guarantees
_MOST_PARTS = 64  # published models need about 10, and a damaged config could ask for billions


class LayerShape(NamedTuple):
    """What differs from one layer to the next."""

    head_dim: int
    num_kv_heads: int
    intermediate_size: int
    rope: Rope
    has_v_proj: bool  # without one, the values are the keys before their norm


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(GemmaConfig):
    """Its own `head_dim` and `intermediate_size` are the largest of any layer."""

    shapes: tuple[LayerShape, ...]
    key_sources: Mapping[int, int]  # for each layer without keys, the layer whose keys it reads
    hidden_size_per_layer_input: int  # 0 if there are no per-layer embeddings
    vocab_size_per_layer_input: int
    experts: ExpertsConfig | None

    def of_layer(self, layer: int) -> "Gemma4Config":
        head_dim, num_kv_heads, intermediate_size, rope, _ = self.shapes[layer]
        return replace(
            self,
            head_dim=head_dim,
            num_kv_heads=num_kv_heads,
            intermediate_size=intermediate_size,
            rope=rope,
        )

    @property
    def per_layer_width(self) -> int:
        return self.num_layers * self.hidden_size_per_layer_input

    @property
    def per_layer_parts(self) -> list[range]:
        """The rows in each part of the per-layer table, which is too large for one buffer.

        No part has more weights than the main embedding, which the device must hold anyway.
        """
        weights = min(_WEIGHTS_IN_A_PART, self.vocab_size * self.hidden_size)
        step = max(weights // self.per_layer_width, ceil_div(self.vocab_size, _MOST_PARTS))
        rows = range(self.vocab_size)
        return [rows[start : start + step] for start in rows[::step]]


class Gemma4Attention(NormedAttention):
    """Values are normalised too, so neither they nor the keys can overflow a float16 cache."""

    def __init__(self, config: Gemma4Config, layer: int) -> None:
        super().__init__(config, layer)
        self.v_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps, elementwise_affine=False)
        self.has_v_proj = config.shapes[layer].has_v_proj
        if not self.has_v_proj:
            del self.v_proj

    def project(self, x: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        heads = (len(x), -1, self.head_dim)
        q, k = self.q_proj(x), self.k_proj(x)
        v = self.v_proj(x) if self.has_v_proj else k
        q, k, v = q.reshape(heads), k.reshape(heads), v.reshape(heads)
        return self.q_norm(q), self.k_norm(k), self.v_norm(v)


class SharedKeysAttention(Attention):
    """It has only queries, and attends to the keys and values that an earlier layer cached."""

    def __init__(self, config: Gemma4Config, layer: int) -> None:
        super().__init__(config, layer)
        del self.k_proj, self.v_proj
        self.q_norm = config.norm(config.head_dim)
        self.cache_spec = SharedKeysAndValues(config.key_sources[layer])

    def forward(self, x: Matrix, step: Step) -> Matrix:
        q = self.q_norm(self.q_proj(x).reshape(len(x), -1, self.head_dim)).swapaxes(0, 1)
        q = self.rotary_emb.rotate_queries(q, step.positions)
        attended: Matrix = self.o_proj(step.attention(self.layer, q, None, None, self.scale))
        return attended


class Gemma4Router(nn.Module):
    scale: Matrix  # the loader has multiplied it by hidden_size ** -0.5
    per_expert_scale: Matrix

    def __init__(self, config: ExpertsConfig, eps: float) -> None:
        self.eps = eps
        self.scale = parameter((config.hidden_size,), np.ones)
        self.per_expert_scale = parameter((config.num_experts,), np.ones)
        self.proj = Router(config.hidden_size, config.num_experts)

    def forward(self, x: Matrix) -> Matrix:
        logits: Matrix = self.proj(ops.rms_norm(x, self.scale, eps=self.eps))
        return logits


class Gemma4Layer(GemmaLayer):
    layer_scalar: Matrix

    def __init__(self, config: Gemma4Config, layer: int) -> None:
        attention = SharedKeysAttention if layer in config.key_sources else Gemma4Attention
        super().__init__(config, attention(config, layer))
        self.layer, self.has_experts = layer, config.experts is not None
        self.layer_scalar = buffer((1,), np.ones)
        if config.experts is not None:
            self.router = Gemma4Router(config.experts, config.rms_norm_eps)
            self.experts = Experts(config.experts)
            self.pre_feedforward_layernorm_2 = config.norm()
            self.post_feedforward_layernorm_1 = config.norm()
            self.post_feedforward_layernorm_2 = config.norm()
        if width := config.hidden_size_per_layer_input:
            # These do not round their inputs, since no norm keeps those within float16's range.
            self.per_layer_input_gate = nn.Linear(config.hidden_size, width, bias=False)
            self.per_layer_projection = nn.Linear(width, config.hidden_size, bias=False)
            self.post_per_layer_input_norm = config.norm()
            self.activation = ACTIVATIONS[config.hidden_act]

    def feed_forward(self, x: Matrix) -> Matrix:
        dense = super().feed_forward(x)
        if not self.has_experts:
            return dense
        scale = self.router.per_expert_scale
        mixed = self.experts(
            self.pre_feedforward_layernorm_2(x), self.router(x), expert_scale=scale
        )
        dense = self.post_feedforward_layernorm_1(dense)
        result: Matrix = dense + self.post_feedforward_layernorm_2(mixed)
        return result

    def forward(self, x: Matrix, step: Step, per_layer_inputs: Matrix | None = None) -> Matrix:
        x = super().forward(x, step)
        if per_layer_inputs is not None:
            gated = self.activation(self.per_layer_input_gate(x)) * per_layer_inputs[:, self.layer]
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return x * self.layer_scalar


class SplitEmbedding(nn.Module):
    """An embedding whose rows lie in several tables, each of which fits in a buffer."""

    def __init__(self, parts: list[range], width: int) -> None:
        self.rows = parts
        self.parts = nn.ModuleList(nn.Embedding(len(rows), width) for rows in parts)

    def forward(self, tokens: Matrix) -> Matrix:
        step = len(self.rows[0])
        part_of_token, row_in_part = tokens[:, None] // step, tokens % step
        result: Matrix = self.parts[0](row_in_part)
        for index, rows in enumerate(self.rows[1:], start=1):
            within = row_in_part if len(rows) == step else ops.minimum(row_in_part, len(rows) - 1)
            result = ops.where(part_of_token == index, self.parts[index](within), result)
        return result


class Gemma4(Gemma):
    model_types: ClassVar[tuple[str, ...]] = (
        *("gemma4_text", "gemma4"),
        *("gemma4_unified_text", "gemma4_unified"),
    )
    gguf_architectures: ClassVar[tuple[str, ...]] = ("gemma4",)
    applied_keys: ClassVar[tuple[str, ...]] = ("per_layer_config",)
    gguf_names: ClassVar[Mapping[str, str]] = {
        **Gemma.gguf_names,
        r"^per_layer_token_embd\.": f"{_PER_LAYER_TABLE}.",
        r"^per_layer_model_proj\.": "per_layer_model_projection.",
        r"^per_layer_proj_norm\.": "per_layer_projection_norm.",
        r"\.inp_gate\.": ".per_layer_input_gate.",
        r"\.proj\.": ".per_layer_projection.",
        r"\.post_norm\.": ".post_per_layer_input_norm.",
        r"\.layer_output_scale\.weight$": ".layer_scalar",
        r"\.(pre|post)_ffw_norm_([12])\.": r".\1_feedforward_layernorm_\2.",
        r"\.ffn_gate_inp\.scale$": ".router.scale",
        r"\.ffn_down_exps\.scale$": ".router.per_expert_scale",
        **expert_tensors.gguf_names(experts="experts", router="router.proj"),
    }
    gguf_projections: ClassVar[Mapping[str, str]] = {
        **Gemma.gguf_projections,
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }

    config: Gemma4Config

    def __init__(self, config: Gemma4Config) -> None:
        super().__init__(config)
        if width := config.per_layer_width:
            self.embed_tokens_per_layer = SplitEmbedding(config.per_layer_parts, width)
            self.per_layer_model_projection = nn.Linear(config.hidden_size, width, bias=False)
            self.per_layer_projection_norm = config.norm(config.hidden_size_per_layer_input)

    def make_layer(self, layer: int) -> nn.Module:
        return Gemma4Layer(self.config.of_layer(layer), layer)

    def layer_inputs(self, tokens: Matrix, x: Matrix) -> tuple[Matrix, ...]:
        """The per-layer inputs `[tokens, layers, width]`, from the ids and from the embeddings."""
        width = self.config.hidden_size_per_layer_input
        if not width:
            return ()
        shape = (len(x), -1, width)
        looked_up, projected = (
            self.embed_tokens_per_layer(tokens),
            self.per_layer_model_projection(x),
        )
        with x.engine.scope("per_layer_inputs"):
            looked_up = looked_up.astype(lp.float32).reshape(shape) * math.sqrt(width)
            projected = projected.reshape(shape) * self.config.hidden_size**-0.5
            return ((self.per_layer_projection_norm(projected) + looked_up) * math.sqrt(0.5),)

    @classmethod
    def with_defaults(cls, settings: Config) -> Config:
        """The "unified" models have no per-layer embeddings, and other defaults."""
        if "unified" in settings.get("model_type", str, ""):
            unified = {"sliding_window": 1024, "max_position_embeddings": 262144}
            absent = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
            settings = Config(unified | dict(settings.items()) | absent, settings.origin)
        return super().with_defaults(settings)

    @classmethod
    def is_wrapped_in_transformers(cls, config: Any, has_text_config: bool | None) -> bool:
        return has_text_config is not False

    @classmethod
    def rope_parameters(cls, settings: Config) -> Config:
        """There are none that all layers share."""
        return Config({}, settings.origin)

    @classmethod
    def config_from_transformers(cls, settings: Config) -> Gemma4Config:
        settings = cls.with_defaults(settings)
        if settings.raw("use_bidirectional_attention") != "vision":  # which is causal over text
            settings.refuse("use_bidirectional_attention")
        config = super().config_from_transformers(settings)
        sliding = listed_sliding_layers(settings, config.num_layers)
        if sliding is None:
            sliding = patterned_layers(PATTERN, config.num_layers)
        sliding -= {config.num_layers - 1}  # transformers makes the last layer see all tokens
        config = with_window(config, settings.count("sliding_window") if sliding else 0, sliding)
        sources = _key_sources(config, settings, "num_kv_shared_layers")
        experts = None
        if settings.get("enable_moe_block", bool, False):
            experts = ExpertsConfig(
                hidden_size=config.hidden_size,
                intermediate_size=settings.count("moe_intermediate_size"),
                num_experts=settings.count("num_experts"),
                top_k=settings.count("top_k_experts"),
                hidden_act=config.hidden_act,
                rounds_down_inputs=False,
            )
        return _assembled(
            config,
            settings,
            _shapes_from_transformers(config, settings, sources),
            sources,
            settings.get("hidden_size_per_layer_input", int, 0),
            settings.count("vocab_size_per_layer_input", 262144),
            experts,
        )

    @classmethod
    def config_from_gguf(cls, settings: Config, tensors: Checkpoint) -> Gemma4Config:
        config = super().config_from_gguf(settings, tensors)
        experts = None
        if "layers.0.router.proj.weight" in tensors:
            size = settings.count("expert_feed_forward_length")
            experts = ExpertsConfig.from_gguf(
                settings,
                config.hidden_size,
                size,
                hidden_act=config.hidden_act,
                rounds_down_inputs=False,
            )
        width, rows = settings.get("embedding_length_per_layer_input", int, 0), 0
        if width:
            rows = tensors.require(f"{_PER_LAYER_TABLE}.weight", 2).shape[0]
        shapes = _shapes_from_gguf(config, settings, tensors)
        sources = _key_sources(config, settings, "attention.shared_kv_layers")
        return _assembled(config, settings, shapes, sources, width, rows, experts)

    @classmethod
    def tensors_from_transformers(cls, tensors: Checkpoint, config: Gemma4Config) -> Checkpoint:
        # Published files have keys' and values' weights even for the layers that read none.
        shared = "|".join(map(str, config.key_sources))
        tensors = tensors.without(rf"^layers\.({shared})\.self_attn\.[kv]_(proj|norm)\.")
        if config.experts is not None:
            factor = config.hidden_size**-0.5
            tensors = expert_tensors.stack_experts(tensors, config.experts).transformed(
                r"\.router\.scale$", lambda scale: scale.mapped(lambda values: values * factor)
            )
        return _with_table_in_parts(tensors, config) if config.per_layer_width else tensors

    @classmethod
    def tensors_from_gguf(cls, tensors: Checkpoint, config: Gemma4Config) -> Checkpoint:
        for layer in range(config.num_layers):
            tensors = split_qkv(tensors, config.of_layer(layer), layer)
        return cls.tensors_from_transformers(tensors, config)


def _key_sources(config: LlamaConfig, settings: Config, key: str) -> dict[int, int]:
    """Map each of the last layers, which keep no keys, to the latest of its kind that does."""
    first = config.num_layers - settings.get(key, int, 0)
    latest = {config.window_of(layer): layer for layer in range(min(first, config.num_layers))}
    windows = {config.window_of(layer) for layer in range(config.num_layers)}
    if first > config.num_layers or not windows <= latest.keys():
        raise lp.FormatError(
            f"{settings.origin}: {key!r} is {settings.raw(key)}, which leaves some of its "
            f"{config.num_layers} layers no earlier one of their kind to share keys with"
        )
    return {layer: latest[config.window_of(layer)] for layer in range(first, config.num_layers)}


def _shapes_from_transformers(
    config: LlamaConfig, settings: Config, key_sources: Mapping[int, int]
) -> list[LayerShape]:
    ropes = {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
        | {"rope_theta": 1e6},
    }
    sections = Config(settings.get("rope_parameters", dict, ropes), settings.origin)
    values_are_keys = settings.get("attention_k_eq_v", bool, False)
    widens = settings.get("use_double_wide_mlp", bool, False)
    shapes = []
    for layer, overrides in enumerate(_layer_overrides(config, settings)):
        is_sliding = layer in config.sliding_layers
        head_dim = overrides.count("head_dim", config.head_dim)
        kind = "sliding_attention" if is_sliding else "full_attention"
        parameters = Config(sections.get(kind, dict), settings.origin)
        parameters = rotating_whole_heads(parameters)
        shapes.append(
            LayerShape(
                head_dim,
                overrides.count("num_key_value_heads", config.num_kv_heads),
                config.intermediate_size * (2 if widens and layer in key_sources else 1),
                rope_from_transformers(parameters, head_dim, config.max_context),
                has_v_proj=is_sliding or not values_are_keys,
            )
        )
    return shapes


def _layer_overrides(config: LlamaConfig, settings: Config) -> list[Config]:
    """Newer configs list each layer's own sizes. Older ones give those of the global layers."""
    layers, origin = range(config.num_layers), settings.origin
    if settings.raw("per_layer_config") is None:
        sizes = {"head_dim": settings.count("global_head_dim", 512)}
        if settings.get("attention_k_eq_v", bool, False):
            heads = settings.count("num_global_key_value_heads", config.num_kv_heads)
            sizes["num_key_value_heads"] = heads
        return [Config({} if layer in config.sliding_layers else sizes, origin) for layer in layers]
    overrides = [Config({}, origin)] * config.num_layers
    for key, sizes in settings.section("per_layer_config").items():
        if not (key.isdecimal() and len(key) < 9 and int(key) in layers):
            raise lp.FormatError(f"{origin}: per_layer_config names {key!r:.40}, which is no layer")
        overrides[int(key)] = Config(sizes, origin)
        overrides[int(key)].refuse_unknown("head_dim num_key_value_heads")
    return overrides


def _shapes_from_gguf(
    config: LlamaConfig, settings: Config, tensors: Checkpoint
) -> list[LayerShape]:
    narrow = settings.count("attention.key_length_swa")
    if settings.count("attention.value_length_swa", narrow) != narrow:
        settings.refuse("attention.value_length_swa")
    local_rope = Rope(
        settings.count("rope.dimension_count_swa", narrow),
        settings.get("rope.freq_base_swa", float, 1e4),
    ).checked(narrow, settings.origin)
    kv_heads = settings.per_layer("attention.head_count_kv", config.num_layers, config.num_heads)
    mlp_sizes = settings.per_layer("feed_forward_length", config.num_layers)
    shapes = []
    for layer in range(config.num_layers):
        is_sliding = layer in config.sliding_layers
        with_values = (f"layers.{layer}.self_attn.{name}_proj.weight" for name in ("v", "qkv"))
        shapes.append(
            LayerShape(
                narrow if is_sliding else config.head_dim,
                kv_heads[layer],
                mlp_sizes[layer],
                local_rope if is_sliding else config.rope_of(layer),
                has_v_proj=is_sliding or any(name in tensors for name in with_values),
            )
        )
    return shapes


def _assembled(
    config: LlamaConfig,
    settings: Config,
    shapes: list[LayerShape],
    key_sources: Mapping[int, int],
    hidden_size_per_layer_input: int,
    per_layer_rows: int,
    experts: ExpertsConfig | None,
) -> Gemma4Config:
    for layer, shape in enumerate(shapes):
        source = shapes[key_sources.get(layer, layer)]
        divides = shape.num_kv_heads > 0 and config.num_heads % shape.num_kv_heads == 0
        if not divides or not shape.intermediate_size or shape.head_dim != source.head_dim:
            raise lp.FormatError(
                f"{settings.origin}: layer {layer} cannot have an MLP of {shape.intermediate_size} "
                f"and {config.num_heads} heads of {shape.head_dim} over {shape.num_kv_heads} key "
                f"heads of {source.head_dim}"
            )
    if hidden_size_per_layer_input < 0 or (
        hidden_size_per_layer_input and per_layer_rows < config.vocab_size
    ):
        raise lp.FormatError(
            f"{settings.origin}: the per-layer embeddings are {per_layer_rows} of width "
            f"{hidden_size_per_layer_input}, but each of the {config.vocab_size} tokens needs one"
        )
    config = replace(
        config,
        attention_scale=1.0,
        head_dim=max(shape.head_dim for shape in shapes),
        intermediate_size=max(shape.intermediate_size for shape in shapes),
        max_context=max(config.max_context, *(shape.rope.stretched_context for shape in shapes)),
    )
    return Gemma4Config(
        **vars(config),
        final_logit_softcapping=softcapping(settings),
        shapes=tuple(shapes),
        key_sources=key_sources,
        hidden_size_per_layer_input=hidden_size_per_layer_input,
        vocab_size_per_layer_input=per_layer_rows,
        experts=experts,
    )


def _with_table_in_parts(tensors: Checkpoint, config: Gemma4Config) -> Checkpoint:
    name = f"{_PER_LAYER_TABLE}.weight"
    if (table := tensors.get(name)) is None:
        return tensors
    if table.shape != (shape := (config.vocab_size_per_layer_input, config.per_layer_width)):
        raise lp.FormatError(
            f"{tensors.origin}: {table.name} has the shape {list(table.shape)}, but the model "
            f"needs {list(shape)}"
        )
    parts = {
        f"{_PER_LAYER_TABLE}.parts.{index}.weight": table.rows(rows.start, len(rows))
        for index, rows in enumerate(config.per_layer_parts)
    }
    return tensors.only(lambda other: other != name).updated(parts)

"""ModernBERT: rotary positions, gated MLPs, and a window in most layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import lapilli as lp
from lapilli import Matrix, nn, ops
from lapilli.io.config import Config
from lapilli.models.activations import ACTIVATIONS, read_activation
from lapilli.models.encoder import Encoder, EncoderConfig, check_heads

# For each type of layer, the older key of its rotary base, and that base's default.
_THETAS = {
    "full_attention": ("global_rope_theta", 160000.0),
    "sliding_attention": ("local_rope_theta", 10000.0),
}


class LayerType(NamedTuple):
    rope_theta: float
    window: int | None  # a query sees the keys less than this far from it, on either side


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(EncoderConfig):
    layer_types: tuple[LayerType, ...]
    attention_bias: bool
    mlp_bias: bool
    norm_bias: bool

    def norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.hidden_size, self.layer_norm_eps, bias=self.norm_bias)


class Attention(nn.Module):
    def __init__(self, config: ModernBertConfig, layer_type: LayerType) -> None:
        self.num_heads, (self.rope_theta, self.window) = config.num_heads, layer_type
        self.Wqkv = nn.Linear(config.hidden_size, 3 * config.hidden_size, config.attention_bias)
        self.Wo = nn.Linear(config.hidden_size, config.hidden_size, config.attention_bias)

    def forward(self, x: Matrix, positions: Matrix, mask: Matrix) -> Any:
        heads = self.Wqkv(x).reshape(*x.shape[:2], 3, self.num_heads, -1)
        qkv = heads.transpose(2, 0, 3, 1, 4)  # [3, texts, heads, length, head_dim]
        q, k = ops.rope(qkv[:2], positions, base=self.rope_theta)
        attended = ops.attention(q, k, qkv[2], mask, window=self.window)
        return self.Wo(attended.transpose(0, 2, 1, 3).reshape(x.shape))


class MLP(nn.Module):
    def __init__(self, config: ModernBertConfig) -> None:
        self.Wi = nn.Linear(config.hidden_size, 2 * config.intermediate_size, config.mlp_bias)
        self.Wo = nn.Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)
        self.activation = ACTIVATIONS[config.hidden_act]

    def forward(self, x: Matrix) -> Any:
        inputs, gate = ops.split(self.Wi(x), 2, -1)
        return self.Wo(self.activation(inputs) * gate)


class Layer(nn.Module):
    def __init__(self, config: ModernBertConfig, index: int) -> None:
        self.attn_norm = config.norm() if index else None  # the embeddings end with a norm
        self.attn = Attention(config, config.layer_types[index])
        self.mlp_norm, self.mlp = config.norm(), MLP(config)

    def forward(self, x: Matrix, positions: Matrix, mask: Matrix) -> Any:
        x = self.attn(x if self.attn_norm is None else self.attn_norm(x), positions, mask) + x
        return self.mlp(self.mlp_norm(x)) + x


class Head(nn.Module):
    def __init__(self, config: ModernBertConfig, settings: Config) -> None:
        bias = settings.get("classifier_bias", bool, False)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, bias)
        self.activation = ACTIVATIONS[read_activation(settings, "classifier_activation", "gelu")]
        self.norm = config.norm()
        self.pooling = settings.choice("classifier_pooling", ("cls", "mean"), "the pooling", "cls")

    def forward(self, hidden: Matrix, mask: Matrix) -> Any:
        if self.pooling == "cls":
            pooled = hidden[:, 0].astype(lp.float32)
        else:
            weights = mask[..., None].astype(lp.float32)
            pooled = (hidden * weights).sum(1) / weights.sum(1)
        return self.norm(self.activation(self.dense(pooled)))


class ModernBert(Encoder):
    model_types: ClassVar[tuple[str, ...]] = ("modernbert",)
    transformers_names: ClassVar[Mapping[str, str]] = {r"^model\.": ""}
    unused: ClassVar[tuple[str, ...]] = (r"^(head|decoder|classifier)\.",)

    config: ModernBertConfig

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__(config)
        table = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embeddings = nn.Sequential({"tok_embeddings": table, "norm": config.norm()})
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.num_layers))
        self.final_norm = config.norm()

    def forward(
        self, ids: Matrix, mask: Matrix, positions: Matrix | None, types: Matrix | None = None
    ) -> Any:
        x = self.embeddings(ids)
        with ids.engine.scope("embeddings"):
            positions = ids.engine.arange(ids.shape[1])
        for layer in self.layers:
            x = layer(x, positions, mask[:, None, None])
        return self.final_norm(x)

    def add_classifier(self, num_labels: int, settings: Config) -> None:
        self.head = Head(self.config, settings)
        self.classifier = nn.Linear(self.config.hidden_size, num_labels)

    def classify(self, hidden: Matrix, mask: Matrix) -> Any:
        return self.classifier(self.head(hidden, mask))

    @classmethod
    def config_from_transformers(cls, settings: Config) -> ModernBertConfig:
        num_layers = settings.layer_count("num_hidden_layers")
        config = ModernBertConfig(
            vocab_size=settings.count("vocab_size"),
            hidden_size=settings.count("hidden_size"),
            intermediate_size=settings.count("intermediate_size"),
            num_layers=num_layers,
            num_heads=settings.count("num_attention_heads"),
            max_position_embeddings=settings.count("max_position_embeddings", 8192),
            hidden_act=read_activation(settings, "hidden_activation", "gelu"),
            layer_norm_eps=settings.get("norm_eps", float, 1e-5),
            layer_types=_layer_types(settings, num_layers),
            attention_bias=settings.get("attention_bias", bool, False),
            mlp_bias=settings.get("mlp_bias", bool, False),
            norm_bias=settings.get("norm_bias", bool, False),
        )
        check_heads(config, settings.origin)
        return config


def _layer_types(settings: Config, num_layers: int) -> tuple[LayerType, ...]:
    period = settings.count("global_attn_every_n_layers", 3)
    usual = ["sliding_attention" if n % period else "full_attention" for n in range(num_layers)]
    names = settings.get("layer_types", list, usual)
    if len(names) != num_layers or any(name not in tuple(_THETAS) for name in names):
        raise lp.UnsupportedError(f"{settings.origin}: the layer_types {names!r:.80} do not suit")
    settings.section("rope_scaling").refuse_unknown("", {"rope_type": "default"})
    types = {}
    for name, (older_key, default) in _THETAS.items():
        rope = settings.section("rope_parameters").section(name)
        rope.refuse_unknown("rope_theta", {"rope_type": "default"})
        theta = rope.get("rope_theta", float, settings.get(older_key, float, default))
        window = settings.count("local_attention", 128) // 2 + 1
        types[name] = LayerType(theta, window if name == "sliding_attention" else None)
    return tuple(types[name] for name in names)

"""BERT and its close relatives: DistilBERT, RoBERTa and MPNet. All have BERT's names here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli import Matrix, nn, ops
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config
from lapilli.io.stored import concatenated
from lapilli.models.activations import ACTIVATIONS, read_activation
from lapilli.models.encoder import Encoder, EncoderConfig, check_heads
from lapilli.nn.parameters import constant

_POSITIONS = "embeddings.position_embeddings.weight"
_TYPES = "embeddings.token_type_embeddings.weight"


@dataclass(frozen=True, kw_only=True)
class BertConfig(EncoderConfig):
    type_vocab_size: int = 0
    padding_idx: int | None = None  # RoBERTa's and MPNet's, whose positions count on from it
    relative_attention_num_buckets: int = 0

    @property
    def max_length(self) -> int:
        skipped = 0 if self.padding_idx is None else self.padding_idx + 1
        return self.max_position_embeddings - skipped


class Embeddings(nn.Module):
    """A lone text's tokens are all of type 0, whose row has been added to the positions' table."""

    def __init__(self, config: BertConfig) -> None:
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.has_types = config.type_vocab_size > 1
        if config.type_vocab_size:
            self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, ids: Matrix, positions: Matrix | None, types: Matrix | None) -> Any:
        table = self.position_embeddings.weight
        assert isinstance(table, Matrix)
        placed = table[: ids.shape[1]] if positions is None else self.position_embeddings(positions)
        if types is not None and self.has_types:
            placed = placed + self.token_type_embeddings(types)
        return self.LayerNorm(self.word_embeddings(ids) + placed)


class SelfAttention(nn.Module):
    """`qkv` is the checkpoint's query, key and value layers as one product."""

    def __init__(self, config: BertConfig) -> None:
        self.num_heads = config.num_heads
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)

    def forward(self, x: Matrix, mask: Matrix) -> Matrix:
        heads = self.qkv(x).reshape(*x.shape[:2], 3, self.num_heads, -1)
        q, k, v = heads.transpose(2, 0, 3, 1, 4)  # each [texts, heads, length, head_dim]
        return ops.attention(q, k, v, mask).transpose(0, 2, 1, 3).reshape(x.shape)


class Output(nn.Module):
    """The projection, residual connection and norm that end each half of a layer."""

    def __init__(self, config: BertConfig, in_features: int) -> None:
        self.dense = nn.Linear(in_features, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, x: Matrix, residual: Matrix) -> Any:
        return self.LayerNorm(self.dense(x) + residual)


class Attention(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        self.self = SelfAttention(config)
        self.output = Output(config, config.hidden_size)

    def forward(self, x: Matrix, mask: Matrix) -> Any:
        return self.output(self.self(x, mask), x)


class Dense(nn.Module):
    """A linear layer and its activation."""

    def __init__(self, in_features: int, out_features: int, activation: Any) -> None:
        self.dense, self.activation = nn.Linear(in_features, out_features), activation

    def forward(self, x: Matrix) -> Any:
        return self.activation(self.dense(x))


class Layer(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        activation = ACTIVATIONS[config.hidden_act]
        self.attention = Attention(config)
        self.intermediate = Dense(config.hidden_size, config.intermediate_size, activation)
        self.output = Output(config, config.intermediate_size)

    def forward(self, x: Matrix, mask: Matrix) -> Any:
        x = self.attention(x, mask)
        return self.output(self.intermediate(x), x)


class Layers(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        self.layer = nn.ModuleList(Layer(config) for _ in range(config.num_layers))
        self.relative_attention_bias = None
        if config.relative_attention_num_buckets:
            self.relative_attention_bias = RelativeAttentionBias(config)

    def forward(self, x: Matrix, mask: Matrix) -> Matrix:
        mask = mask[:, None, None]  # [texts, heads, queries, keys]
        if self.relative_attention_bias is not None:
            mask = self.relative_attention_bias(mask)
        for layer in self.layer:
            x = layer(x, mask)
        return x


class RelativeAttentionBias(nn.Embedding):
    """MPNet's bias of each head's scores, by the bucket of a key's offset from its query."""

    buckets: Matrix

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config.relative_attention_num_buckets, config.num_heads)
        self.buckets = constant((2 * config.max_position_embeddings + 1,), _buckets, lp.int32)

    def forward(self, mask: Matrix) -> Matrix:  # type: ignore[override,unused-ignore]
        """The biases as a floating mask, which also hides the keys that `mask` does."""
        places = mask.engine.arange(mask.shape[-1])
        by_offset = super().forward(self.buckets).T.astype(lp.float32)  # [heads, offsets]
        offsets = places - places[:, None] + len(self.buckets) // 2
        return ops.where(mask, ops.take(by_offset, offsets, 1), -np.inf)


def _buckets(shape: tuple[int, ...]) -> NDArray[np.int64]:
    """On each side of a query, 8 offsets have a bucket each, and the rest 8 on a log scale."""
    offsets = np.arange(shape[0]) - shape[0] // 2
    distances = np.abs(offsets)
    far = 8 + np.floor(2 * np.log2(np.maximum(distances, 8) / 8)).astype(np.int64)
    buckets = np.where(distances < 8, distances, np.minimum(far, 15))
    return np.where(offsets > 0, buckets + 16, buckets)


class Bert(Encoder):
    model_types: ClassVar[tuple[str, ...]] = ("bert",)
    transformers_names: ClassVar[Mapping[str, str]] = {
        r"^(bert|distilbert|roberta|mpnet|model)\.": "",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
    }
    unused: ClassVar[tuple[str, ...]] = (
        r"^embeddings\.(position_ids|token_type_ids)$",
        r"^(pooler|classifier|pre_classifier|qa_outputs)\.",
        r"^(cls|lm_head|vocab_transform|vocab_layer_norm|vocab_projector)\.",  # for pretraining
    )

    config: BertConfig

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.embeddings, self.encoder = Embeddings(config), Layers(config)

    def position_ids(self, ids: NDArray[Any], mask: NDArray[Any]) -> NDArray[Any] | None:
        if (padding := self.config.padding_idx) is None:
            return None
        counted = mask & (ids != padding)
        return np.asarray(counted.cumsum(axis=1) * counted + padding)

    def forward(
        self, ids: Matrix, mask: Matrix, positions: Matrix | None, types: Matrix | None = None
    ) -> Any:
        return self.encoder(self.embeddings(ids, positions, types), mask)

    def add_classifier(self, num_labels: int, settings: Config) -> None:
        self.pooler = Dense(self.config.hidden_size, self.config.hidden_size, ops.tanh)
        self.classifier: nn.Module = nn.Linear(self.config.hidden_size, num_labels)

    def classify(self, hidden: Matrix, mask: Matrix) -> Any:
        return self.classifier(self.pooler(hidden[:, 0].astype(lp.float32)))

    @classmethod
    def config_from_transformers(cls, settings: Config) -> BertConfig:
        settings.choice(
            "position_embedding_type", ("absolute",), "the position embedding", "absolute"
        )
        config = BertConfig(
            vocab_size=settings.count("vocab_size"),
            hidden_size=settings.count("hidden_size"),
            intermediate_size=settings.count("intermediate_size"),
            num_layers=settings.layer_count("num_hidden_layers"),
            num_heads=settings.count("num_attention_heads"),
            max_position_embeddings=settings.count("max_position_embeddings", 512),
            hidden_act=read_activation(settings, "hidden_act", "gelu"),
            layer_norm_eps=settings.get("layer_norm_eps", float, 1e-12),
            type_vocab_size=settings.count("type_vocab_size", 2),
        )
        check_heads(config, settings.origin)
        return config

    @classmethod
    def tensors_from_transformers(cls, tensors: Checkpoint, config: BertConfig) -> Checkpoint:
        joined, separate = {}, set()
        for layer in range(config.num_layers):
            path = f"encoder.layer.{layer}.attention.self"
            for kind, rank in (("weight", 2), ("bias", 1)):
                names = [f"{path}.{part}.{kind}" for part in ("query", "key", "value")]
                parts = [tensors.require(name, rank) for name in names]
                joined[f"{path}.qkv.{kind}"] = concatenated(parts)
                separate.update(names)
        if config.type_vocab_size:
            positions, types = tensors.require(_POSITIONS, 2), tensors.require(_TYPES, 2)
            joined[_POSITIONS] = positions.mapped(lambda table: table + types.read_floats()[0])
            joined[_TYPES] = types.mapped(lambda table: table - table[0])
        return tensors.only(lambda name: name not in separate).updated(joined)


class DistilBert(Bert):
    model_types: ClassVar[tuple[str, ...]] = ("distilbert",)
    transformers_names: ClassVar[Mapping[str, str]] = {
        **Bert.transformers_names,
        r"^transformer\.": "encoder.",
        r"\.q_lin\.": ".self.query.",
        r"\.k_lin\.": ".self.key.",
        r"\.v_lin\.": ".self.value.",
        r"\.out_lin\.": ".output.dense.",
        r"\.sa_layer_norm\.": ".attention.output.LayerNorm.",
        r"\.ffn\.lin1\.": ".intermediate.dense.",
        r"\.ffn\.lin2\.": ".output.dense.",
        r"\.output_layer_norm\.": ".output.LayerNorm.",
    }

    def add_classifier(self, num_labels: int, settings: Config) -> None:
        self.pre_classifier = nn.Linear(self.config.hidden_size, self.config.hidden_size)
        self.classifier = nn.Linear(self.config.hidden_size, num_labels)

    def classify(self, hidden: Matrix, mask: Matrix) -> Any:
        return self.classifier(ops.relu(self.pre_classifier(hidden[:, 0].astype(lp.float32))))

    @classmethod
    def config_from_transformers(cls, settings: Config) -> BertConfig:
        in_berts_words = {
            "hidden_size": settings.count("dim"),
            "intermediate_size": settings.count("hidden_dim"),
            "num_hidden_layers": settings.count("n_layers"),
            "num_attention_heads": settings.count("n_heads"),
            "hidden_act": settings.get("activation", str, "gelu"),
            "layer_norm_eps": 1e-12,
        }
        config = super().config_from_transformers(
            Config(in_berts_words, settings.origin).over(settings)
        )
        return replace(config, type_vocab_size=0)


class RobertaHead(Dense):
    def __init__(self, hidden_size: int, num_labels: int) -> None:
        super().__init__(hidden_size, hidden_size, ops.tanh)
        self.out_proj = nn.Linear(hidden_size, num_labels)

    def forward(self, x: Matrix) -> Any:
        return self.out_proj(super().forward(x))


class Roberta(Bert):
    model_types: ClassVar[tuple[str, ...]] = ("roberta", "xlm-roberta")

    def add_classifier(self, num_labels: int, settings: Config) -> None:
        self.classifier = RobertaHead(self.config.hidden_size, num_labels)

    def classify(self, hidden: Matrix, mask: Matrix) -> Any:
        return self.classifier(hidden[:, 0].astype(lp.float32))

    @classmethod
    def config_from_transformers(cls, settings: Config) -> BertConfig:
        config = super().config_from_transformers(settings)
        return replace(config, padding_idx=settings.get("pad_token_id", int, 1))


class MPNet(Roberta):
    model_types: ClassVar[tuple[str, ...]] = ("mpnet",)
    transformers_names: ClassVar[Mapping[str, str]] = {
        **Bert.transformers_names,
        r"\.attn\.q\.": ".self.query.",
        r"\.attn\.k\.": ".self.key.",
        r"\.attn\.v\.": ".self.value.",
        r"\.attn\.o\.": ".output.dense.",
        r"\.attention\.LayerNorm\.": ".attention.output.LayerNorm.",
    }

    @classmethod
    def config_from_transformers(cls, settings: Config) -> BertConfig:
        """transformers takes 1 for the padding, and reads 32 buckets, whatever the config says."""
        buckets = settings.count("relative_attention_num_buckets", 32)
        if buckets < 32:
            settings.refuse("relative_attention_num_buckets")
        return replace(
            super().config_from_transformers(settings),
            type_vocab_size=0,
            padding_idx=1,
            relative_attention_num_buckets=buckets,
        )

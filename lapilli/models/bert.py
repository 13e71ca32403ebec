"""The BERT family's encoder: token ids to one vector per token."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.models.files import Config
from lapilli.models.layers import LayerNorm, Linear
from lapilli.models.weights import Weights

FAMILY = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert")
ACTIVATIONS: dict[str, Callable[[Matrix], Matrix]] = {
    "gelu": ops.gelu,
    "gelu_new": partial(ops.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(ops.gelu, approximate="tanh"),
    "relu": ops.relu,
    "silu": ops.silu,
}
_KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
_DISTILBERT_KEYS = ("dim", "hidden_dim", "n_heads", "n_layers")
# From a task model's, an early checkpoint's, DistilBERT's and MPNet's tensor names to BERT's.
_RENAMES = {
    r"^(bert|distilbert|roberta|mpnet|model)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^transformer\.": "encoder.",
    r"\.q_lin\.": ".self.query.",
    r"\.k_lin\.": ".self.key.",
    r"\.v_lin\.": ".self.value.",
    r"\.out_lin\.": ".output.dense.",
    r"\.sa_layer_norm\.": ".attention.output.LayerNorm.",
    r"\.ffn\.lin1\.": ".intermediate.dense.",
    r"\.ffn\.lin2\.": ".output.dense.",
    r"\.attn\.q\.": ".self.query.",
    r"\.attn\.k\.": ".self.key.",
    r"\.attn\.v\.": ".self.value.",
    r"\.attn\.o\.": ".output.dense.",
    r"\.attention\.LayerNorm\.": ".attention.output.LayerNorm.",
    r"\.output_layer_norm\.": ".output.LayerNorm.",
}


def bert_name(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


@dataclass(frozen=True)
class Architecture:
    width: int
    inner_width: int
    heads: int
    layers: int
    activation: str
    eps: float
    positions: int
    has_token_types: bool
    padding_id: int | None  # RoBERTa's, which counts positions from it and skips it
    kind: str = "bert"

    @property
    def max_length(self) -> int:
        return self.positions - (0 if self.padding_id is None else self.padding_id + 1)


def read_architecture(config: Config) -> Architecture:
    kind = config.raw("model_type") or config.raw("architecture") or config.raw("architectures")
    _require(config, "the architecture", kind, FAMILY)
    embedding = config.get("position_embedding_type", str, "absolute")
    _require(config, "the position embedding", embedding, ("absolute",))
    if config.raw("is_decoder"):
        raise lp.UnsupportedError(f"{config.origin}: TextEncoder does not run a {kind} decoder")
    for key in ("quantization_config", "pruned_heads", "add_cross_attention", "is_causal"):
        if config.raw(key):
            raise lp.UnsupportedError(f"{config.origin}: its {key} is not supported")
    distilled, modern = kind == "distilbert", kind == "modernbert"
    key = "activation" if distilled else "hidden_activation" if modern else "hidden_act"
    activation = config.get(key, str, "gelu")
    _require(config, "the activation", activation, tuple(ACTIVATIONS))
    width, inner, heads, layers = map(config.count, _DISTILBERT_KEYS if distilled else _KEYS)
    if width % heads:
        raise lp.FormatError(f"{config.origin}: {heads} heads do not divide a width of {width}")
    return Architecture(
        width=width,
        inner_width=inner,
        heads=heads,
        layers=layers,
        activation=activation,
        eps=config.get("norm_eps", float, 1e-5)
        if modern
        else config.get("layer_norm_eps", float, 1e-12),
        positions=config.count("max_position_embeddings", 512),
        has_token_types=kind in ("bert", "roberta", "xlm-roberta"),
        padding_id=config.get("pad_token_id", int, 1)
        if "roberta" in kind or kind == "mpnet"
        else None,
        kind=kind,
    )


def _require(config: Config, what: str, value: object, known: tuple[str, ...]) -> None:
    if value not in known:
        raise lp.UnsupportedError(
            f"{config.origin}: TextEncoder does not know {what} {value!r}; "
            f"it knows {', '.join(known)}"
        )


def _buckets(farthest: int) -> NDArray[np.int64]:
    """MPNet's bias for each offset of a key from its query: 8 exact, and 8 on a log scale."""
    offsets = np.arange(-farthest, farthest + 1)
    far = 8 + np.floor(2 * np.log2(np.maximum(np.abs(offsets), 8) / 8)).astype(np.int64)
    buckets = np.where(np.abs(offsets) < 8, np.abs(offsets), np.minimum(far, 15))
    return np.where(offsets > 0, buckets + 16, buckets)


class Bert:
    def __init__(self, weights: Weights, shape: Architecture) -> None:
        self._engine = weights.engine
        self._words = weights.load("embeddings.word_embeddings.weight", [None, shape.width])
        name = "embeddings.position_embeddings.weight"
        positions = weights.read(name, [shape.positions, shape.width]).astype(np.float32)
        self._types = self._by_distance = None
        if shape.has_token_types:  # a single text is all of the first type
            types = weights.read("embeddings.token_type_embeddings.weight", [None, shape.width])
            positions += (types := types.astype(np.float32))[0]
            self._types = weights.upload(types - types[0], name) if len(types) > 1 else None
        if shape.kind == "mpnet":
            biases = weights.read("encoder.relative_attention_bias.weight", [None, shape.heads])
            self._by_distance = self._engine.matrix(biases[_buckets(shape.positions)].T, "float32")
        self._positions = weights.upload(positions, name)
        self._norm = LayerNorm(weights, "embeddings.LayerNorm", shape.width, shape.eps)
        self._layers = [_Layer(weights, f"encoder.layer.{n}", shape) for n in range(shape.layers)]

    def __call__(
        self, ids: Matrix, mask: Matrix, positions: Matrix | None, types: Matrix | None = None
    ) -> Matrix:
        """All are [texts, length]. `mask` is true at tokens; `positions` default to 0, 1, ..."""
        texts, length = ids.shape
        with self._engine.scope("embeddings"):
            if positions is None:
                placed = self._positions[:length]
            else:
                placed = ops.embedding(positions, self._positions)
            if types is not None and self._types is not None:
                placed = placed + ops.embedding(types, self._types)
            x = self._norm(ops.embedding(ids, self._words) + placed)
            keys = mask.reshape(texts, 1, 1, length)
            if self._by_distance is not None:
                places, middle = self._engine.arange(length), self._by_distance.shape[1] // 2
                biases = ops.take(self._by_distance, places - places[:, None] + middle, 1)
                keys = ops.where(keys, biases, -np.inf)
        for index, layer in enumerate(self._layers):
            with self._engine.scope(f"encoder.{index}"):
                x = layer(x, keys)
        return x


class _Layer:
    def __init__(self, weights: Weights, name: str, shape: Architecture) -> None:
        width, inner = shape.width, shape.inner_width
        projections = (f"{name}.attention.self.{part}" for part in ("query", "key", "value"))
        self._heads = shape.heads
        self._qkv = Linear(weights, *projections, inputs=width, outputs=width)
        self._merge = Linear(weights, f"{name}.attention.output.dense", inputs=width, outputs=width)
        self._first_norm = LayerNorm(
            weights, f"{name}.attention.output.LayerNorm", width, shape.eps
        )
        self._up = Linear(weights, f"{name}.intermediate.dense", inputs=width, outputs=inner)
        self._activation = ACTIVATIONS[shape.activation]
        self._down = Linear(weights, f"{name}.output.dense", inputs=inner, outputs=width)
        self._last_norm = LayerNorm(weights, f"{name}.output.LayerNorm", width, shape.eps)

    def __call__(self, x: Matrix, keys: Matrix) -> Matrix:
        with x.engine.scope("attention"):
            x = self._first_norm(self._merge(self._attend(x, keys)) + x)
        with x.engine.scope("feed_forward"):
            return self._last_norm(self._down(self._activation(self._up(x))) + x)

    def _attend(self, x: Matrix, keys: Matrix) -> Matrix:
        texts, length, _ = x.shape
        q, k, v = self._qkv(x).reshape(texts, length, 3, self._heads, -1).transpose(2, 0, 3, 1, 4)
        return ops.attention(q, k, v, keys).transpose(0, 2, 1, 3).reshape(x.shape)

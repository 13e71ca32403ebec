"""ModernBERT's encoder: rotary positions, gated layers, and a window in most of them."""

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.models.bert import ACTIVATIONS, Architecture
from lapilli.models.files import Config
from lapilli.models.layers import LayerNorm, Linear
from lapilli.models.weights import Weights

_BASES = {
    "full_attention": ("global_rope_theta", 160000.0),
    "sliding_attention": ("local_rope_theta", 10000.0),
}


def norm(weights: Weights, name: str, shape: Architecture, config: Config) -> LayerNorm:
    return LayerNorm(
        weights, name, shape.width, shape.eps, bias=config.get("norm_bias", bool, False)
    )


class ModernBert:
    def __init__(self, weights: Weights, shape: Architecture, config: Config) -> None:
        every = config.count("global_attn_every_n_layers", 3)
        usual = [
            "sliding_attention" if n % every else "full_attention" for n in range(shape.layers)
        ]
        kinds = config.get("layer_types", list, usual)
        if len(kinds) != shape.layers or any(kind not in tuple(_BASES) for kind in kinds):
            raise lp.UnsupportedError(f"{config.origin}: the layer_types {kinds!r:.80} do not suit")
        config.section("rope_scaling").refuse_unknown("", {"rope_type": "default"})
        self._words = weights.load("embeddings.tok_embeddings.weight", [None, shape.width])
        self._first_norm = norm(weights, "embeddings.norm", shape, config)
        self._layers = [_Layer(weights, n, kind, shape, config) for n, kind in enumerate(kinds)]
        self._last_norm = norm(weights, "final_norm", shape, config)

    def __call__(self, ids: Matrix, mask: Matrix, *unused: Matrix | None) -> Matrix:
        scope = ids.engine.scope
        with scope("embeddings"):
            x = self._first_norm(ops.embedding(ids, self._words))
            positions = ids.engine.arange(ids.shape[1])
        for index, layer in enumerate(self._layers):
            with scope(f"encoder.{index}"):
                x = layer(x, positions, mask[:, None, None])
        with scope("final_norm"):
            return self._last_norm(x)


class _Layer:
    def __init__(
        self, weights: Weights, number: int, kind: str, shape: Architecture, config: Config
    ) -> None:
        def linear(part: str, inputs: int, outputs: int) -> Linear:
            bias = config.get("mlp_bias" if "mlp" in part else "attention_bias", bool, False)
            return Linear(weights, f"{name}.{part}", inputs=inputs, outputs=outputs, bias=bias)

        name, width, inner = f"layers.{number}", shape.width, shape.inner_width
        rotary, (key, base) = config.section("rope_parameters").section(kind), _BASES[kind]
        rotary.refuse_unknown("rope_theta", {"rope_type": "default"})
        self._base = rotary.get("rope_theta", float, config.get(key, float, base))
        sliding = kind == "sliding_attention"
        self._window = config.count("local_attention", 128) // 2 + 1 if sliding else None
        self._heads, self._activation = shape.heads, ACTIVATIONS[shape.activation]
        self._first_norm = norm(weights, f"{name}.attn_norm", shape, config) if number else None
        self._qkv, self._merge = (
            linear("attn.Wqkv", width, 3 * width),
            linear("attn.Wo", width, width),
        )
        self._last_norm = norm(weights, f"{name}.mlp_norm", shape, config)
        self._up, self._down = linear("mlp.Wi", width, 2 * inner), linear("mlp.Wo", inner, width)

    def __call__(self, x: Matrix, positions: Matrix, keys: Matrix) -> Matrix:
        with x.engine.scope("attention"):
            qkv = self._qkv(self._first_norm(x) if self._first_norm else x)
            qkv = qkv.reshape(*x.shape[:2], 3, self._heads, -1).transpose(2, 0, 3, 1, 4)
            q, k = ops.rope(qkv[:2], positions, base=self._base)
            y = ops.attention(q, k, qkv[2], keys, window=self._window)
            x = self._merge(y.transpose(0, 2, 1, 3).reshape(x.shape)) + x
        with x.engine.scope("feed_forward"):
            entering, gate = ops.split(self._up(self._last_norm(x)), 2, -1)
            return self._down(self._activation(entering) * gate) + x

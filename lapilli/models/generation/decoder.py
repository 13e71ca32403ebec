"""The decoder of Llama and its kin, on the public API alone. Capture does all the fusing."""

import copy
import math
from typing import NamedTuple

import numpy as np

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.models.generation.architecture import Architecture, Rotary
from lapilli.models.generation.checkpoint import Loader, Weight

_FEW_TOKENS = 8  # more are worth rounding to the cache's type, for matrix hardware


class Places(NamedTuple):
    """Where a call's tokens stand in their sequences."""

    positions: Matrix  # [batch, 1, length]
    slots: Matrix  # [batch, length], in a layer's cache
    key_lengths: Matrix  # [batch]


class Cache:
    """Keys and values for `batch` sequences of `capacity` tokens.

    Padding goes to the last slot, which a token writes again before anything reads it.
    """

    def __init__(
        self, engine: lp.Engine, a: Architecture, batch: int, capacity: int, dtype: str
    ) -> None:
        shape = (batch * capacity, a.key_heads, a.head_width)
        self.layers = [(engine.zeros(shape, dtype), engine.zeros(shape, dtype)) for _ in a.windows]
        self._firsts = engine.arange(0, batch * capacity, capacity)[:, None]
        self._capacity = capacity

    def first(self, count: int) -> "Cache":
        """A view of so many of its sequences."""
        view, end = copy.copy(self), count * self._capacity
        view.layers = [(keys[:end], values[:end]) for keys, values in self.layers]
        view._firsts = self._firsts[:count]  # noqa: SLF001
        return view

    def sequence(self, row: int, length: int) -> list[Matrix]:
        """Views of all that it holds of a sequence's first tokens."""
        start = row * self._capacity
        return [part[start : start + length] for layer in self.layers for part in layer]

    def places(self, positions: Matrix) -> Places:
        """For positions `[batch, length]`, which are -1 at any padding. That comes first."""
        alone = len(positions) == 1
        slots = positions if alone else ops.where(positions < 0, -1, positions + self._firsts)
        return Places(positions[:, None], slots, positions[:, -1] + 1)


class Linear:
    def __init__(self, weight: Weight, bias: Matrix | None = None, *, rounds: bool = True) -> None:
        self._weight, self._bias = weight, bias
        # Whoever loads a model in 16 bits or fewer has asked for their precision.
        self._rounds = rounds and not (isinstance(weight, Matrix) and weight.dtype == lp.float32)

    @staticmethod
    def load(
        loader: Loader, name: str, outputs: int, inputs: int, *, rounds: bool = True
    ) -> "Linear":
        bias = loader.vector(f"{name}.bias", outputs) if loader.has(f"{name}.bias") else None
        return Linear(loader.weight(f"{name}.weight", outputs, inputs), bias, rounds=rounds)

    def __call__(self, x: Matrix) -> Matrix:
        return ops.linear(x, self._weight, self._bias, round_inputs=self._rounds)


class Norm:
    """An RMS norm; or, if the architecture has none here, nothing."""

    def __init__(
        self, loader: Loader, a: Architecture, name: str, width: int, present: bool = True
    ) -> None:
        self._weight = loader.vector(f"{name}.weight", width, a.norm_offset) if present else None
        self._eps = a.eps

    def __call__(self, x: Matrix) -> Matrix:
        return x if self._weight is None else ops.rms_norm(x, self._weight, eps=self._eps)


class Rope:
    def __init__(self, engine: lp.Engine, rotary: Rotary, head_width: int, context: int) -> None:
        self._frequencies = engine.matrix(rotary.frequencies(context))
        self._interleaved = rotary.interleaved
        # The turned part's gain, of both a query and a key, can all go to the query.
        gains = np.where(np.arange(head_width) < rotary.width, rotary.gain**2, 1)
        self.gains = None if rotary.gain == 1 else engine.matrix(gains)

    def __call__(self, x: Matrix, positions: Matrix) -> Matrix:
        return ops.rope(x, positions, frequencies=self._frequencies, interleaved=self._interleaved)


class Attention:
    def __init__(
        self, loader: Loader, a: Architecture, name: str, rope: Rope, window: int | None
    ) -> None:
        queries, keys = a.heads * a.head_width, a.key_heads * a.head_width
        self._q, self._k, self._v = (
            Linear.load(loader, f"{name}.{part}_proj", outputs, a.width)
            for part, outputs in zip("qkv", (queries, keys, keys), strict=True)
        )
        self._output = Linear.load(loader, f"{name}.o_proj", a.width, queries)
        self._q_norm, self._k_norm = (
            Norm(loader, a, f"{name}.{part}_norm", a.head_width, a.name in ("qwen3", "gemma3"))
            for part in "qk"
        )
        self._rope, self._window, self._a = rope, window, a

    def __call__(self, x: Matrix, places: Places, keys: Matrix, values: Matrix) -> Matrix:
        batch, length, _ = x.shape
        heads = (batch, length, -1, self._a.head_width)
        q = self._q_norm(self._q(x).reshape(heads)).swapaxes(1, 2)  # [batch, heads, length, width]
        k = self._k_norm(self._k(x).reshape(heads)).swapaxes(1, 2)
        v = self._v(x).reshape(heads)

        keys[places.slots] = self._rope(k, places.positions).swapaxes(1, 2)
        values[places.slots] = v
        k, v = (c.reshape(batch, -1, *c.shape[1:]).swapaxes(1, 2) for c in (keys, values))

        q = self._rope(q, places.positions)
        q = q if self._rope.gains is None else q * self._rope.gains
        narrow = length > _FEW_TOKENS and k.dtype != q.dtype
        y = ops.attention(
            q.astype(k.dtype) if narrow else q,
            k,
            v,
            causal=True,
            scale=self._a.scale,
            key_lengths=places.key_lengths,
            window=self._window,
        ).swapaxes(1, 2)
        return self._output((y.astype(x.dtype) if narrow else y).reshape(batch, length, -1))


class Mlp:
    def __init__(self, loader: Loader, a: Architecture, name: str) -> None:
        self._gate = Linear.load(loader, f"{name}.gate_proj", a.hidden, a.width)
        self._up = Linear.load(loader, f"{name}.up_proj", a.hidden, a.width)
        # Gemma's hidden values can pass float16's range.
        self._down = Linear.load(
            loader, f"{name}.down_proj", a.width, a.hidden, rounds=not a.is_gemma
        )
        self._activation = a.activation

    def __call__(self, x: Matrix) -> Matrix:
        gate = self._gate(x)
        if self._activation == "silu":
            return self._down(ops.silu(gate) * self._up(x))
        return self._down(
            ops.gelu(gate, "none" if self._activation == "gelu" else "tanh") * self._up(x)
        )


class Block:
    def __init__(
        self, loader: Loader, a: Architecture, name: str, rope: Rope, window: int | None
    ) -> None:
        def norm(part: str, present: bool = True) -> Norm:
            return Norm(loader, a, f"{name}.{part}_layernorm", a.width, present)

        self._name = name
        self._attention = Attention(loader, a, f"{name}.self_attn", rope, window)
        self._mlp = Mlp(loader, a, f"{name}.mlp")
        self._before_attention, self._after_attention = (
            norm("input"),
            norm("post_attention", a.is_gemma),
        )
        self._before_mlp = norm("pre_feedforward" if a.is_gemma else "post_attention")
        self._after_mlp = norm("post_feedforward", a.is_gemma)

    def __call__(self, x: Matrix, places: Places, keys: Matrix, values: Matrix) -> Matrix:
        with x.engine.scope(f"{self._name}/attention"):
            x = x + self._after_attention(
                self._attention(self._before_attention(x), places, keys, values)
            )
        with x.engine.scope(f"{self._name}/mlp"):
            return x + self._after_mlp(self._mlp(self._before_mlp(x)))


class Decoder:
    """Activations are float32 whatever the weights are: the residual stream outgrows float16."""

    def __init__(self, loader: Loader, a: Architecture, context: int) -> None:
        self.engine, self.architecture = loader.engine, a
        self._table = loader.weight("embed_tokens.weight", a.vocabulary, a.width)
        far, near = (
            Rope(self.engine, r, a.head_width, context)
            for r in (a.rotary, a.local_rotary or a.rotary)
        )
        self._blocks = [
            Block(loader, a, f"layers.{layer}", near if window else far, window)
            for layer, window in enumerate(a.windows)
        ]
        self._norm = Norm(loader, a, "norm", a.width)
        tied = not loader.has("lm_head.weight")
        self._head = (
            Linear(self._table) if tied else Linear.load(loader, "lm_head", a.vocabulary, a.width)
        )
        loader.finish()

    def __call__(self, tokens: Matrix, positions: Matrix, cache: Cache) -> Matrix:
        """The logits `[batch, length, vocabulary]` after each token, which the cache then holds."""
        a, places = self.architecture, cache.places(positions)
        with self.engine.scope("embed_tokens"):
            x = ops.embedding(tokens, self._table)
            x = x if x.dtype == lp.float32 else x.astype(lp.float32)
            x = x * math.sqrt(a.width) if a.is_gemma else x
        for block, (keys, values) in zip(self._blocks, cache.layers, strict=True):
            x = block(x, places, keys, values)
        with self.engine.scope("lm_head"):
            logits = self._head(self._norm(x))
            return ops.tanh(logits / a.logit_cap) * a.logit_cap if a.logit_cap else logits

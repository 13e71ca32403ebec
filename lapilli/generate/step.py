"""One step of a decoder: its tokens as the host packs them, and as the layers see them.

A step is one flat list of tokens. First comes a token for each sequence that is decoding, and then
a chunk of equal length for each that is in prefill. A short chunk is padded on the left. All that
differs between two steps of one shape is data, so one captured program serves them.

In a step that verifies guesses, each decoding sequence has a run of rows, also padded on the left.
Attention treats each row as a sequence of its own, so it runs the programs of a batch of that size.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.base.integers import aligned, power_of_two
from lapilli.generate.cache import Cache
from lapilli.generate.pages import NO_PAGE, Entry
from lapilli.generate.sampling import greedy_settings
from lapilli.generate.specs import PAGE_SIZE, CacheLayout, KeysAndValues, SharedKeysAndValues
from lapilli.ops.attention.cache_write import cache_write
from lapilli.ops.attention.paged import paged_attention
from lapilli.ops.recurrent.convolution import causal_conv
from lapilli.ops.recurrent.delta_rule import gated_delta_rule
from lapilli.ops.recurrent.slots import NO_ROW, SLOT_WORDS
from lapilli.ops.sampling.sample import SETTINGS_WORDS

_Vector = TypeVar("_Vector", Matrix, NDArray[np.int32])
SHORTEST_CHUNK = 16
PENDING = -1  # stands for the token that the step before samples, which the host has not read


def chunk_for(tokens: int) -> int:
    return max(power_of_two(tokens), SHORTEST_CHUNK)


class StepShape(NamedTuple):
    """What selects a step's program."""

    # Rows with one token, for each of which the next is sampled. They are not sequences: each
    # decoding sequence has `run` of them, and the rest are padding.
    decodes: int
    prefills: int = 0  # sequences with a chunk
    chunk: int = 0
    scores: bool = False  # whether the chunks' logits are wanted
    watches: bool = False  # whether the chunks' activations are searched for NaN
    run: int = 1  # the rows of each decoding sequence

    @property
    def tokens(self) -> int:
        return self.decodes + self.prefills * self.chunk


class Work(NamedTuple):
    """The tokens that a step appends to one entry, which has pages for them."""

    entry: Entry
    tokens: list[int]


class _Fields(NamedTuple):
    """The shapes of the int32 arrays that describe a step. They go to the device as one vector."""

    tokens: tuple[int, ...]
    positions: tuple[int, ...]
    is_token: tuple[int, ...]  # 0 for padding
    slots: tuple[int, ...]  # for each pool, where each token's keys go
    page_tables: tuple[
        int, ...
    ]  # for each pool, and each row or chunk, its length and then its pages
    state_slots: tuple[int, ...]  # for each sequence; see ops/recurrent/slots.py
    settings: tuple[int, ...]  # the sampler's

    @staticmethod
    @functools.lru_cache(256)
    def of(shape: StepShape, pools: int, table_length: int) -> "_Fields":
        tokens, sequences = shape.tokens, shape.decodes + shape.prefills
        return _Fields(
            tokens=(tokens,),
            positions=(tokens,),
            is_token=(tokens,),
            slots=(pools, tokens),
            page_tables=(pools, sequences, 1 + table_length),
            state_slots=(sequences, SLOT_WORDS),
            settings=(shape.decodes, SETTINGS_WORDS),
        )

    @functools.lru_cache(256)  # noqa: B019
    def spans(self) -> list[slice]:
        """Each field starts at a multiple of four words, so that kernels see one alignment."""
        sizes = [math.prod(shape) for shape in self]
        starts = itertools.accumulate((aligned(size, 4) for size in sizes), initial=0)
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]

    def views(self, data: _Vector) -> list[_Vector]:
        return [data[span].reshape(shape) for span, shape in zip(self.spans(), self, strict=True)]


@functools.lru_cache(16)
def _blank(fields: _Fields) -> NDArray[np.int32]:
    """A step in which everything is padding."""
    data = np.zeros(fields.spans()[-1].stop, np.int32)
    *_, slots, _, state_slots, settings = fields.views(data)
    slots[...], state_slots[:, :2] = NO_PAGE, NO_ROW
    settings[...] = greedy_settings(1).view(np.int32)
    return data


def pack_step(
    shape: StepShape,
    layout: CacheLayout,
    decodes: Sequence[Work],
    prefills: Sequence[Work],
    settings: Mapping[int, NDArray[np.int32]],
) -> NDArray[np.int32]:
    """The vector from which `CachedStep` reads a step. The shape may have room for more sequences.

    `settings` has the sampler's words for each row whose token is wanted.
    """
    fields = _Fields.of(shape, len(layout.pools), layout.table_length)
    data = _blank(fields).copy()
    tokens, positions, is_token, slots, page_tables, state_slots, rows = fields.views(data)
    for row, words in settings.items():
        rows[row] = words
    for index, (entry, new) in enumerate(decodes):
        cached, first = len(entry.tokens), (index + 1) * shape.run - len(new)
        if (states := entry.states) is not None:
            state_slots[index] = states.rows.get(cached, NO_ROW), states.target, len(new)
        for offset, token in enumerate(new):
            row, position = first + offset, cached + offset
            tokens[row], positions[row], is_token[row] = token, position, 1
            for pool, pages in enumerate(entry.lists):
                page_tables[pool, row, : 1 + len(pages.pages)] = position + 1, *pages.pages
                page = pages.pages[position // PAGE_SIZE]
                slots[pool, row] = page * PAGE_SIZE + position % PAGE_SIZE
    for index, (entry, new) in enumerate(prefills):
        sequence, end = shape.decodes + index, shape.decodes + (index + 1) * shape.chunk
        span, cached = slice(end - len(new), end), len(entry.tokens)
        tokens[span], is_token[span] = new, 1
        positions[span] = np.arange(cached, cached + len(new))
        if (states := entry.states) is not None:
            state_slots[sequence] = states.rows.get(cached, NO_ROW), states.target, len(new)
        page_index, offsets = np.divmod(positions[span], PAGE_SIZE)
        for pool, pages in enumerate(entry.lists):
            table = page_tables[pool, sequence]
            table[0], table[1 : 1 + len(pages.pages)] = cached + len(new), pages.pages
            slots[pool, span] = table[1 + page_index] * PAGE_SIZE + offsets
    return data


class _Part(NamedTuple):
    """The decoding sequences of a step, or those in prefill."""

    sequences: slice
    tokens: slice
    shape: tuple[int, int]  # sequences, and tokens of each


class Step(ABC):
    """A decoder's layers get their positions from this, and reach earlier tokens through it."""

    tokens: Matrix  # int32 [tokens], of all sequences one after another
    positions: Matrix  # of each token in its sequence

    @abstractmethod
    def attention(
        self,
        layer: int,
        q: Matrix,
        k: Matrix | None,
        v: Matrix | None,
        scale: float | None = None,
        *,
        sinks: Matrix | None = None,
    ) -> Matrix:
        """Attend from each token to those of its sequence up to itself.

        q, k and v are `[heads, tokens, head_dim]`, and the result is `[tokens, heads * head_dim]`.
        A layer that shares another's keys and values gives None for them. `sinks` has a
        logit for each of q's heads, as in `ops.attention`.
        """

    @abstractmethod
    def causal_conv(
        self, layer: int, x: Matrix, weight: Matrix, bias: Matrix | None, activation: str | None
    ) -> Matrix:
        """Convolve each channel of x `[tokens, channels]` with the earlier tokens of its sequence.

        `weight` is `[channels, taps]`. The layer's first state is a `conv_state`.
        """

    @abstractmethod
    def gated_delta_rule(
        self, layer: int, qkv: Matrix, a: Matrix, b: Matrix, a_log: Matrix, dt_bias: Matrix
    ) -> Matrix:
        """Run that op on inputs `[tokens, ...]`, and give `[tokens, heads, value_dim]`.

        The layer's last state is a `delta_state`.
        """

    @abstractmethod
    def watch(self, name: str, hidden: Matrix) -> None:
        """Note a layer's output `[tokens, hidden_size]`, for the search that follows NaN logits."""


class CachedStep(Step):
    """A step of generation, whose layers write and read the cache."""

    def __init__(self, data: Matrix, shape: StepShape, cache: Cache) -> None:
        views = _Fields.of(shape, len(cache.layout.pools), cache.layout.table_length).views(data)
        self.tokens, self.positions, self._is_token, self._slots = views[:4]
        self._page_tables, self._state_slots, self.settings = views[4:]
        self.watched: dict[str, Matrix] = {}  # by layer, whether its output is not finite
        self._shape, self._cache = shape, cache
        decodes, rest = slice(shape.decodes), slice(shape.decodes, None)
        parts = [
            _Part(decodes, decodes, (shape.decodes, 1)),
            _Part(rest, rest, (shape.prefills, shape.chunk)),
        ]
        self._parts = [part for part in parts if part.shape[0]]
        self._recurrent_parts = self._parts.copy()
        if shape.run > 1:
            runs = shape.decodes // shape.run
            self._recurrent_parts[0] = _Part(slice(runs), decodes, (runs, shape.run))

    def attention(
        self,
        layer: int,
        q: Matrix,
        k: Matrix | None,
        v: Matrix | None,
        scale: float | None = None,
        *,
        sinks: Matrix | None = None,
    ) -> Matrix:
        layout = self._cache.layout
        spec = layout.specs[layer]
        if isinstance(spec, SharedKeysAndValues):
            layer, spec = spec.layer, layout.specs[spec.layer]
        assert isinstance(spec, KeysAndValues)
        pool, buffers = list(layout.pools).index(layout.pool_of(spec)), self._cache.layers[layer]
        if k is not None and v is not None:
            for buffer, keys, values in zip(buffers, *_by_heads(len(buffers), k, v), strict=True):
                cache_write(buffer, keys.swapaxes(0, 1), values.swapaxes(0, 1), self._slots[pool])

        def attend(part: _Part, queries: Matrix, buffer: Matrix, sinks: Matrix | None) -> Matrix:
            heads, _, head_dim = queries.shape
            queries = queries[:, part.tokens].reshape(heads, *part.shape, head_dim).swapaxes(0, 1)
            # A chunk's queries are worth rounding to the cache's precision, for matrix hardware.
            rounds = part.shape[1] > 1 and buffer.dtype != lp.float32
            y = paged_attention(
                queries.astype(lp.float16) if rounds else queries,
                buffer,
                self._page_tables[pool, part.sequences],
                scale=scale,
                window=spec.window,
                sinks=sinks,
            )
            y = y.swapaxes(1, 2).reshape(-1, heads * head_dim)
            return y.astype(q.dtype) if rounds else y  # last, so that a product can take it in

        (groups,) = _by_heads(len(buffers), q)
        group_sinks = [None] * len(buffers) if sinks is None else _by_heads(len(buffers), sinks)[0]
        operands = list(zip(groups, buffers, group_sinks, strict=True))
        return _joined(
            [_joined([attend(p, *each) for each in operands], 1) for p in self._parts], 0
        )

    def causal_conv(
        self, layer: int, x: Matrix, weight: Matrix, bias: Matrix | None, activation: str | None
    ) -> Matrix:
        states = self._cache.layers[layer][0]

        def run(x: Matrix, slots: Matrix) -> Matrix:
            return causal_conv(states, x, weight, bias, slots, activation=activation)

        return self._by_sequence(run, x)

    def gated_delta_rule(
        self, layer: int, qkv: Matrix, a: Matrix, b: Matrix, a_log: Matrix, dt_bias: Matrix
    ) -> Matrix:
        states = self._cache.layers[layer][-1]

        def run(qkv: Matrix, a: Matrix, b: Matrix, slots: Matrix) -> Matrix:
            return gated_delta_rule(states, qkv, a, b, a_log, dt_bias, slots)

        return self._by_sequence(run, qkv, a, b)

    def _by_sequence(self, run: Callable[..., Matrix], *inputs: Matrix) -> Matrix:
        """Call a recurrent op on each part's inputs, as `[sequences, length, ...]`, and slots."""
        outputs = []
        for part in self._recurrent_parts:
            shaped = (x[part.tokens].reshape(*part.shape, *x.shape[1:]) for x in inputs)
            y = run(*shaped, self._state_slots[part.sequences])
            outputs.append(y.reshape(-1, *y.shape[2:]))
        return _joined(outputs, 0)

    def watch(self, name: str, hidden: Matrix) -> None:
        if self._shape.watches:
            chunks = slice(self._shape.decodes, None)
            is_token = self._is_token[chunks, None] != 0
            self.watched[name] = (is_token & ~ops.isfinite(hidden[chunks])).any()


def _by_heads(count: int, *operands: Matrix) -> list[list[Matrix]]:
    """Split each operand's heads into so many equal groups."""
    return [list(x.reshape(count, -1, *x.shape[1:])) for x in operands]


def _joined(parts: list[Matrix], axis: int) -> Matrix:
    return parts[0] if len(parts) == 1 else ops.concat(parts, axis)

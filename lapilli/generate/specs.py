"""What each layer of a decoder keeps between tokens, and how large a cache that makes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

import lapilli as lp
from lapilli.base.integers import ceil_div
from lapilli.ops.attention import pages
from lapilli.ops.recurrent import convolution, delta_rule

CACHE_DTYPES = ("float32", "float16", "q8_0")
PAGE_SIZE = 16  # tokens
LONGEST_CHUNK = 512  # tokens of prefill in a step
# A running sequence has the recurrent state that a step reads, the one it writes, and a checkpoint.
STATES_PER_SEQUENCE = 3
FEWEST_STATES = 4


@dataclass(frozen=True)
class KeysAndValues:
    """The layer keeps the keys and values of all tokens, or of the last `window`."""

    num_kv_heads: int
    head_dim: int
    window: int | None = None


@dataclass(frozen=True)
class SharedKeysAndValues:
    """The layer keeps nothing, and attends to the keys and values of an earlier one."""

    layer: int


@dataclass(frozen=True)
class RecurrentState:
    """The layer keeps float32 tensors of these shapes for each sequence. They start as zeros."""

    shapes: tuple[tuple[int, ...], ...]


def conv_state(channels: int, taps: int) -> tuple[int, ...]:
    """The shape of the state that `Step.causal_conv` keeps, if that op takes these sizes."""
    convolution.check_taps(taps)
    return taps - 1, channels


def delta_state(heads: int, value_dim: int, key_dim: int) -> tuple[int, ...]:
    """The shape of the state that `Step.gated_delta_rule` keeps, if that op takes these sizes."""
    delta_rule.check_key_dim(key_dim)
    return heads, value_dim, key_dim


CacheSpec = KeysAndValues | SharedKeysAndValues | RecurrentState


@dataclass(frozen=True)
class CacheLayout:
    """The sizes of a cache. They are known before a weight is loaded.

    Pages come from pools. The layers that keep all tokens share one pool, so that a page's number
    means the same tokens in each of them, and so do the layers of each window.
    """

    specs: Sequence[CacheSpec]
    context: int  # the tokens that all sequences share
    dtype: str
    long_sequences: int  # how many can hold a whole window at once
    largest_buffer: int  # in bytes
    state_rows: int = FEWEST_STATES  # the states that each recurrent layer holds

    @cached_property
    def table_length(self) -> int:
        """The pages of the longest sequence."""
        return ceil_div(self.context, PAGE_SIZE)

    @cached_property
    def pools(self) -> dict[int | None, int]:
        """The number of pages in each pool, by its window."""
        windows = [self.pool_of(spec) for spec in self.specs if isinstance(spec, KeysAndValues)]
        return {window: self._pool_size(window) for window in windows}

    @cached_property
    def is_recurrent(self) -> bool:
        return any(isinstance(spec, RecurrentState) for spec in self.specs)

    @property
    def most_sequences(self) -> int | None:
        """How many sequences can run at once, if the recurrent states set a limit."""
        return self.state_rows // STATES_PER_SEQUENCE if self.is_recurrent else None

    @cached_property
    def state_sizes(self) -> list[int]:
        """The bytes of one row in each buffer of states."""
        layers = (spec for spec in self.specs if isinstance(spec, RecurrentState))
        return [4 * math.prod(shape) for spec in layers for shape in spec.shapes]

    @property
    def nbytes(self) -> int:
        total = self.state_rows * sum(self.state_sizes)
        for spec in self.specs:
            if isinstance(spec, KeysAndValues):
                heads = self.heads_per_buffer(spec) or 1
                total += spec.num_kv_heads // heads * self._buffer_bytes(spec, heads)
        return total

    @property
    def fits_buffers(self) -> bool:
        layers = (spec for spec in self.specs if isinstance(spec, KeysAndValues))
        return all(map(self.heads_per_buffer, layers))

    @property
    def element_type(self) -> str:
        return "int32" if self.dtype == "q8_0" else self.dtype

    def pool_of(self, spec: KeysAndValues) -> int | None:
        """The window of a layer's pool. One that would save nothing gets no pool of its own."""
        return spec.window if self._pool_size(spec.window) < self.table_length else None

    def heads_per_buffer(self, spec: KeysAndValues) -> int:
        """A layer too large for one buffer is split by its heads. Zero means that none fits."""
        counts = [n for n in range(spec.num_kv_heads, 0, -1) if spec.num_kv_heads % n == 0]
        return next((n for n in counts if self._buffer_bytes(spec, n) <= self.largest_buffer), 0)

    def buffer_shape(self, spec: KeysAndValues, heads: int) -> tuple[int, int, int]:
        row = pages.row_length(heads * spec.head_dim, quantized=self.dtype == "q8_0")
        return self._pool_size(self.pool_of(spec)), PAGE_SIZE, row

    def _buffer_bytes(self, spec: KeysAndValues, heads: int) -> int:
        return math.prod(self.buffer_shape(spec, heads)) * np.dtype(self.element_type).itemsize

    def _pool_size(self, window: int | None) -> int:
        if window is None:
            return self.table_length
        return self.long_sequences * window_pages(window) + LONGEST_CHUNK // PAGE_SIZE


def window_pages(window: int) -> int:
    """The most pages that one token's window can touch."""
    return ceil_div(window - 1, PAGE_SIZE) + 1


def checked_cache_dtype(cache_dtype: DTypeLike, specs: Sequence[CacheSpec]) -> str:
    """The name of the type that `cache_dtype` gives, if these layers can be cached in it."""
    name = str(getattr(cache_dtype, "__name__", cache_dtype)).lower()
    if name not in CACHE_DTYPES:
        raise lp.ArgumentError(
            f"cache_dtype is {cache_dtype!r:.60}; expected 'float32', 'float16' or 'q8_0'"
        )
    if name == "q8_0" and not can_quantize(specs):
        raise lp.UnsupportedError(
            "cache_dtype='q8_0' needs heads whose width is a multiple of "
            f"{pages.Q8_HEAD_MULTIPLE}, which this model's are not"
        )
    return name


def can_quantize(specs: Sequence[CacheSpec]) -> bool:
    layers = (spec for spec in specs if isinstance(spec, KeysAndValues))
    return all(spec.head_dim % pages.Q8_HEAD_MULTIPLE == 0 for spec in layers)

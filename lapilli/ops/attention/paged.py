"""Causal attention over the keys and values in a paged cache. It runs `attention`'s kernels."""

from typing import Any

import numpy as np

from lapilli.base.errors import DTypeError, LimitError, ShapeError
from lapilli.engine.call import apply
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import INT32, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments
from lapilli.ops.attention import attention, lowering, pages
from lapilli.ops.elementwise import strided

_NAME = "paged_attention"
_MOST_FOLDED_HEADS = 8  # the decoding kernel takes no more queries


def paged_attention(
    q: Matrix,
    cache: Matrix,
    page_table: Matrix,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: Matrix | None = None,
) -> Matrix:
    """Attend from q `[sequences, heads, queries, head_dim]` to each sequence's cached tokens.

    A row of `page_table` has a sequence's length, and then its pages in order. The length is
    clipped to what the row can name, and the last query stands at the last key. A page that the
    cache does not have, such as -1 for one that a window has left behind, reads as zeros.
    `sinks` are as in `attention`.
    """
    attributes = {
        "scale": None if scale is None else arguments.real(scale, _NAME, "scale"),
        "window": 0
        if window is None
        else min(arguments.integer(window, _NAME, "window", 1), 2**30),
    }
    inputs = (q, cache, page_table) if sinks is None else (q, cache, page_table, sinks)
    return apply(PAGED_ATTENTION, inputs, attributes)[0]


def _infer(
    q: Spec, cache: Spec, page_table: Spec, sinks: Spec | None = None, **attributes: Any
) -> Spec:
    arguments.require(_NAME, q=q, cache=cache, page_table=page_table)
    arguments.floating(_NAME, q=q)
    if page_table.dtype != INT32:
        raise DTypeError(f"{_NAME}: page_table is {page_table}, but must be int32")
    if q.ndim != 4 or page_table.ndim != 2 or page_table.shape[0] != q.shape[0]:
        raise ShapeError(
            f"{_NAME}: q {list(q.shape)} must be [sequences, heads, queries, head_dim], and "
            f"page_table {list(page_table.shape)} must have a row for each sequence"
        )
    if page_table.shape[1] < 2:
        raise ShapeError(f"{_NAME}: page_table {list(page_table.shape)} has no room for a page")
    if q.shape[3] > attention.WIDEST_HEAD:
        raise LimitError(f"{_NAME}: a head's width may be at most {attention.WIDEST_HEAD}")
    if q.shape[1] % (kv_heads := pages.kv_heads_of(_NAME, cache, q.shape[3])):
        raise ShapeError(f"{_NAME}: the cache's {kv_heads} heads must divide q's {q.shape[1]}")
    attention.check_sinks(_NAME, sinks, q.shape[1])
    return q


def _reference(
    q: Array,
    cache: Array,
    page_table: Array,
    sinks: Array | None = None,
    *,
    scale: float | None,
    window: int,
    matrix_units: str = "",
) -> Expected:
    page_count, page_size, _ = cache.shape
    head_dim = q.shape[3]
    kv_heads = pages.kv_heads_of(_NAME, cache, head_dim)
    value, error = np.zeros((2, *q.shape))
    for sequence, row in enumerate(page_table):
        positions = np.arange(np.clip(row[0], 0, (len(row) - 1) * page_size))
        page = row[1 + positions // page_size]
        stored = (page >= 0) & (page < page_count)
        rows = cache[page[stored], positions[stored] % page_size]
        tokens = np.zeros((len(positions), 2, kv_heads * head_dim))
        tokens[stored] = pages.stored_values(rows, kv_heads * head_dim)
        k, v = tokens.reshape(len(positions), 2, kv_heads, head_dim).transpose(1, 2, 0, 3)
        value[sequence], error[sequence] = attention.reference(
            *(q[sequence], k, v, None, None, sinks),
            causal=True,
            scale=scale,
            window=window or None,
            matrix_units=matrix_units,
            key_rounding=2.0**-10 if matrix_units and cache.dtype == INT32 else 0.0,
        )
    return Expected(value, error)


def _lower(
    b: Builder,
    q: Layout,
    cache: Layout,
    page_table: Layout,
    *views: Layout,
    scale: float | None,
    window: int,
) -> None:
    sinks, y = views if len(views) == 2 else (None, views[0])
    if not cache.is_contiguous or (cache.dtype == INT32 and cache.offset % 2):
        aligned = b.temporary(cache.shape, cache.dtype)
        strided.copy(b, cache, aligned)
        cache = aligned
    page_count, page_size, row = cache.shape
    sequences, heads, queries, head_dim = q.shape
    kv_heads = pages.kv_heads_of(_NAME, cache, head_dim)
    shape = (1, kv_heads, page_count * page_size, head_dim)
    k = cache._replace(shape=shape, strides=(0, head_dim, row, 1))
    v = k if cache.dtype == INT32 else k._replace(offset=k.offset + kv_heads * head_dim)
    sees_all_keys = queries == 1 and not window
    if sees_all_keys:  # heads that share keys become the queries of one, and so share the loads
        heads_per_key = heads // kv_heads
        queries = max(n for n in range(1, _MOST_FOLDED_HEADS + 1) if heads_per_key % n == 0)
        heads //= queries
        q = strided.reshaped(b, q, sequences, heads, queries, head_dim)
    lowering.attend(
        b,
        {"q": q, "k": k, "v": v},
        y,
        strided.flat(b, page_table),
        heads,
        sinks,
        causal=not sees_all_keys,
        scale=scale,
        window=window,
        pages=lowering.Pages(cache, (page_table.shape[1] - 1) * page_size),
    )


def _sample(
    q: Spec, cache: Spec, page_table: Spec, sinks: Spec | None = None, **attributes: Any
) -> dict[int, Array]:
    """Return a page table whose rows are at least half full of scattered pages, and valid q8_0."""
    random = np.random.default_rng(0)
    page_count, page_size, _ = cache.shape
    table = random.integers(0, page_count, page_table.shape, np.int32)
    keys = (page_table.shape[1] - 1) * page_size
    table[:, 0] = random.integers(min(max(keys // 2 + 1, q.shape[2]), keys), keys + 1, len(table))
    if cache.dtype != INT32:
        return {2: table}
    elements = pages.kv_heads_of(_NAME, cache, q.shape[3]) * q.shape[3]
    tokens = random.uniform(-1, 1, (page_count * page_size, 2, elements))
    return {1: pages.quantized_rows(tokens).reshape(cache.shape), 2: table}


PAGED_ATTENTION = register(
    Contract(
        _NAME,
        _infer,
        _reference,
        "that of attention; on matrix units, also 2^-10 of each key and value in q8_0",
        arithmetics=("matrix_units",),
    ),
    _lower,
    sample=_sample,
)

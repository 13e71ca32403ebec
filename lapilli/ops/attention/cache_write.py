"""Writing tokens' keys and values into a paged cache."""

import numpy as np

from lapilli.base.errors import DTypeError, LimitError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import INT32, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments
from lapilli.ops.attention import pages

KERNEL = Kernel("attention/cache_write")
_NAME = "cache_write"


def cache_write(cache: Matrix, k: Matrix, v: Matrix, slots: Matrix) -> Matrix:
    """Store k and v, each `[tokens, kv_heads, head_dim]`, in place, and return the cache.

    A token's slot is `page * page_size + offset`, and no two may be equal. A token whose slot the
    cache does not have, such as -1 for padding, is left out.
    """
    apply(CACHE_WRITE, (cache, k, v, slots), out=(cache,))
    return cache


def _infer(cache: Spec, k: Spec, v: Spec, slots: Spec) -> Spec:
    arguments.require(_NAME, cache=cache, k=k, v=v, slots=slots)
    arguments.floating(_NAME, k=k, v=v)
    if slots.dtype != INT32:
        raise DTypeError(f"{_NAME}: slots is {slots}, but must be int32")
    if k.ndim != 3 or v.shape != k.shape or slots.shape != k.shape[:1]:
        raise ShapeError(
            f"{_NAME}: k {list(k.shape)} and v {list(v.shape)} must both be [tokens, kv_heads, "
            f"head_dim], and slots {list(slots.shape)} must be [tokens]"
        )
    if (kv_heads := pages.kv_heads_of(_NAME, cache, k.shape[2])) != k.shape[1]:
        raise ShapeError(f"{_NAME}: the cache has {kv_heads} heads, but k has {k.shape[1]}")
    return cache


def _reference(cache: Array, k: Array, v: Array, slots: Array) -> Expected:
    count, elements = len(k), k.shape[1] * k.shape[2]
    tokens = np.stack([np.asarray(x, np.float64).reshape(count, elements) for x in (k, v)], 1)
    if cache.dtype == INT32:
        result, rows = cache.copy(), pages.quantized_rows(tokens)
    else:
        result, rows = cache.astype(np.float64), tokens.reshape(count, 2 * elements)
    page, offset = np.divmod(slots, cache.shape[1])
    kept = (page >= 0) & (page < len(cache))
    result[page[kept], offset[kept]] = rows[kept]
    return Expected(result)


def _lower(b: Builder, cache: Layout, k: Layout, v: Layout, slots: Layout, y: Layout) -> None:
    if not y.is_contiguous:
        raise LimitError(f"{_NAME}: the cache must be contiguous")
    tokens, kv_heads, head_dim = k.shape
    slot_count, row = y.shape[0] * y.shape[1], y.shape[2]
    if y.dtype == INT32:
        parts = ceil_div(kv_heads * head_dim, pages.BLOCK)
    else:
        parts, y = kv_heads * ceil_div(head_dim, 4), y.view(slot_count, 2, kv_heads, head_dim)
    push = {"tokens": tokens, "parts": parts, "kv_heads": kv_heads, "head_dim": head_dim}
    push |= {"slot_count": slot_count, "row": row, "slots_step": slots.strides[0]}
    for name, view in (("k", k), ("v", v)):
        axes = (f"{name}_{axis}" for axis in ("token", "head", "step"))
        push |= dict(zip(axes, view.strides, strict=True))
    size = b.group_size(64)
    buffers = {"k": k, "v": v, "slots": slots, "cache": y}
    b.dispatch(KERNEL, ceil_div(tokens * parts, size), buffers, push, {"GROUP_SIZE": size})


CACHE_WRITE = register(Contract(_NAME, _infer, _reference), _lower, updates=True)

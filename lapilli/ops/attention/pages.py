"""How keys and values lie in a paged cache, for the ops that write and read one.

A cache is `[pages, page_size, row]`, and a row holds one token. In a floating type, the row is the
keys of all heads and then their values.

In q8_0 the cache is int32. A row has a signed byte for each element of the keys, the same for the
values, and then a word for each block of 32 elements, with the keys' float16 scale in its low half
and the values' in its high half. The last block may be short. Rows have an even number of words,
so that kernels can load eight bytes at once.
"""

import numpy as np

from lapilli.base.errors import DTypeError, ShapeError
from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.dtypes import BOOL, FLOAT16, FLOAT32, INT32, Array
from lapilli.engine.layout import Layout, Spec

BLOCK = 32
Q8_HEAD_MULTIPLE = 8  # a head must be whole loads of eight bytes
_SMALLEST_SCALE = 2.0**-14  # a driver may flush a subnormal float16 to zero


def row_length(elements: int, *, quantized: bool) -> int:
    """Return the length of a row whose keys, over all heads, have so many elements."""
    return aligned(elements // 2 + ceil_div(elements, BLOCK), 2) if quantized else 2 * elements


def kv_heads_of(op: str, cache: Spec | Layout | Array, head_dim: int) -> int:
    """Return the number of key heads in a cache. One that cannot hold such heads is an error."""
    if cache.dtype == BOOL:
        raise DTypeError(f"{op}: the cache is bool, but must be floating, or int32 for q8_0")
    if cache.ndim != 3 or 0 in cache.shape or head_dim == 0:
        raise ShapeError(
            f"{op}: the cache {list(cache.shape)} must be [pages, page_size, row], and neither "
            "it nor a head may be empty"
        )
    quantized, row = cache.dtype == INT32, cache.shape[2]
    if quantized and head_dim % Q8_HEAD_MULTIPLE:
        raise ShapeError(
            f"{op}: q8_0 needs heads whose width is a multiple of {Q8_HEAD_MULTIPLE}, "
            f"not {head_dim}"
        )
    heads = row * BLOCK // (17 * head_dim) if quantized else row // (2 * head_dim)
    if row_length(heads * head_dim, quantized=quantized) != row:
        raise ShapeError(
            f"{op}: the rows of the cache {list(cache.shape)} are not whole heads of {head_dim}"
        )
    return int(heads)


def quantized_rows(tokens: Array) -> Array:
    """Round `[tokens, 2, elements]` to q8_0 rows, bit for bit as the kernel does."""
    count, _, elements = tokens.shape
    blocks = ceil_div(elements, BLOCK)
    padded = np.zeros((count, 2, blocks * BLOCK), FLOAT32)
    padded[..., :elements] = tokens
    grouped = padded.reshape(count, 2, blocks, BLOCK)
    largest = np.abs(grouped).max(-1, keepdims=True)
    scales = np.maximum(largest * np.float32(1 / 127), _SMALLEST_SCALE).astype(FLOAT16)
    ratios = np.where(np.isfinite(scales), grouped.astype(np.float64) / scales, 0)
    codes = np.sign(ratios) * np.minimum(np.floor(np.abs(ratios) + 0.5), 127)
    scales = np.where(np.isfinite(scales), scales, np.nan).astype(FLOAT16)

    rows = np.zeros((count, row_length(elements, quantized=True)), INT32)
    data = codes.reshape(padded.shape)[..., :elements].astype(np.int8, order="C")
    rows[:, : elements // 2] = data.reshape(count, 2 * elements).view(INT32)
    pairs = np.ascontiguousarray(scales[..., 0].swapaxes(1, 2))
    rows[:, elements // 2 : elements // 2 + blocks] = pairs.view(INT32)[..., 0]
    return rows


def stored_values(rows: Array, elements: int) -> Array:
    """Return in float64 the keys and values `[tokens, 2, elements]` of rows of any type."""
    if rows.dtype != INT32:
        return np.asarray(rows, np.float64).reshape(len(rows), 2, elements)
    blocks = ceil_div(elements, BLOCK)
    codes = np.ascontiguousarray(rows[:, : elements // 2]).view(np.int8)
    words = np.ascontiguousarray(rows[:, elements // 2 : elements // 2 + blocks])
    scales = words.view(FLOAT16).reshape(len(rows), blocks, 2).swapaxes(1, 2).astype(np.float64)
    spread = scales.repeat(BLOCK, -1)[..., :elements]
    return np.asarray(codes.reshape(len(rows), 2, elements) * spread)

"""Lowers attention to flash attention: tiles of queries that go through the keys once.

Few queries cannot fill a device, so their keys are split among workgroups and a second dispatch
merges the results, as in flash decoding. Only the kernels know how many keys a cache holds, so they
decide how many of the splits to use. `tiles.py` chooses the kernel and its sizes.
"""

import math
from typing import Any, NamedTuple

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.dtypes import INT32, Array
from lapilli.engine.layout import Layout, Shape, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops import bounds
from lapilli.ops.attention.tiles import Operands, Tiling, candidates
from lapilli.ops.elementwise import strided

MASK_SUMMARY = Kernel("attention/blocks", "attention/mask_summary.comp")
MERGE = Kernel("attention/merge")
_FEWEST_KEYS_IN_SPLIT, _MOST_SPLITS = 128, 64
_MERGED_AT_ONCE = 8


class Pages(NamedTuple):
    """The cache in which the keys and values lie, when the lengths are its page table."""

    cache: Layout  # [pages, page size, a token's keys and values]
    keys: int  # the most that a row of the table can name


class Splits(NamedTuple):
    """How the keys of a tile are shared among workgroups."""

    most: int  # for as many keys as there can be
    filling: int  # that fill the device, and so are used for fewer keys too
    longest: int  # the keys in a split beyond which more are used


def heads_of(operand: Spec | Layout | Array) -> int:
    return operand.shape[-3] if operand.ndim > 2 else 1


def four_axes(b: Builder, view: Layout, batch: tuple[int, ...]) -> Layout:
    """Return an operand as [batch, heads, length, head_dim]."""
    view = view.select((None,) * max(0, 3 - view.ndim))
    inner = view.shape[-3:]
    return strided.reshaped(b, view.broadcast_to(batch + inner), math.prod(batch), *inner)


def aligned_lengths(shape: Shape, leading_axes: int) -> Shape:
    """Return the shape of `key_lengths` with an axis for each of those before the queries."""
    return (*shape, *(1,) * leading_axes)[:leading_axes]


def flat_lengths(b: Builder, lengths: Layout, leading: Shape) -> tuple[Layout, int]:
    """Return the lengths as a vector, and how many neighbouring heads share each, or 0 for all."""
    shape = aligned_lengths(lengths.shape, len(leading))
    axes = max((axis + 1 for axis, size in enumerate(shape) if size > 1), default=0)
    flat = strided.contiguous(b, lengths.view(*shape[:axes]).broadcast_to(leading[:axes]))
    return flat.view(flat.size), math.prod(leading[axes:]) if axes else 0


def lower(
    b: Builder, q: Layout, k: Layout, v: Layout, mask: Layout | None, *views: Layout, **options: Any
) -> None:
    *optional, y = views
    key_lengths, sinks = (*optional, None, None)[:2]
    batch, heads, queries, (keys, head_dim) = y.shape[:-3], heads_of(y), y.shape[-2], k.shape[-2:]
    if not keys:
        strided.zero(b, y)
        return
    q, k, v = (four_axes(b, view, batch) for view in (q, k, v))
    rows = (q.shape[0], heads, queries)
    operands = {"q": q.broadcast_to((*rows, head_dim)), "k": k, "v": v}
    if mask is not None:
        operands["mask"] = four_axes(b, mask, batch).broadcast_to((*rows, keys))
    lengths, per_length = flat_lengths(b, key_lengths, y.shape[:-2]) if key_lengths else (None, 0)
    attend(b, operands, y, lengths, per_length, sinks, **options)


def attend(
    b: Builder,
    operands: Operands,
    y: Layout,
    lengths: Layout | None,
    heads_per_length: int,
    sinks: Layout | None,
    *,
    causal: bool,
    scale: float | None,
    window: int = 0,
    pages: Pages | None = None,
    empty_is_nan: bool = False,
    mask_fills: bool = False,
) -> None:
    """Choose a kernel and dispatch it. `sinks` has one for each head, or for each query."""
    q, k, v = (operands[name] for name in "qkv")
    batch, heads, queries, head_dim = q.shape
    keys, value_dim = pages.keys if pages else k.shape[2], v.shape[3]
    tilings = {
        name: tiling
        for name, tiling in candidates(b, operands).items()
        if not heads_per_length % tiling.heads and not (lengths and tiling.reads_all_keys)
    }
    tiling = tilings[b.choose("attention", list(tilings))]
    kernel_constants = tiling.prepare(b, tiling, operands) if tiling.prepare else {}
    groups = tiling.count(operands)
    visible = min(keys, 2 * window + tiling.queries + tiling.keys) if window else keys
    rows, partial_length = batch * heads * queries, aligned(value_dim, 4) + 4  # see softmax.glsl
    splits, filling, longest = _splits(b, tiling, groups, visible, rows * partial_length)
    partial = y if splits == 1 else b.temporary((rows, splits, partial_length))
    sinks = strided.flat(b, sinks)
    sink_per_query = sinks is not None and sinks.size > heads

    push: dict[str, float] = {"heads": heads, "queries": queries, "keys": keys}
    push |= {"head_dim": head_dim, "value_dim": value_dim, "split_counts": (splits << 8) | filling}
    push["scale"] = head_dim**-0.5 if scale is None else scale
    for name, view in operands.items():
        push |= named_strides(name, view)
    constants = {
        "GROUP_SIZE": tiling.invocations,
        "CAUSAL": causal,
        "MASK_FILLS": mask_fills,
        "HEADS_PER_KEY": heads // k.shape[1],
        "HEADS_PER_VALUE": heads // v.shape[1],
        "TILE_QUERIES": tiling.queries,
        "TILE_HEADS": tiling.heads,
        "VALUE_VEC4S": tiling.value_vec4s,
        "KEY_VEC4S": tiling.key_vec4s,
        "ROWS": tiling.rows,
        "BLOCK_KEYS": tiling.keys,
        "WINDOW": window,
        "HEADS_PER_LENGTH": heads_per_length,
        "SPLIT": splits > 1,
        "LONGEST_SPLIT": longest,
        "SINK_PER_QUERY": sink_per_query,
        "EMPTY_IS_NAN": empty_is_nan and splits == 1,  # one split may see no key, and others some
    }
    buffers = {**operands, "y": partial, "summary": _mask_summary(b, tiling, operands)}
    buffers |= {"lengths": lengths, "sinks": sinks if splits == 1 else None}
    if pages:
        constants["PAGE_SIZE"] = pages.cache.shape[1]
        push |= {"k_batch": 0, "v_batch": 0, "mask_batch": pages.cache.shape[0]}
        if pages.cache.dtype == INT32:
            buffers["k"] = buffers["v"] = pages.cache
    b.dispatch(
        tiling.kernel,
        groups * splits,
        buffers,
        push,
        constants | kernel_constants,
        defines=tiling.defines,
        flops=2.0 * rows * visible * (head_dim + value_dim),
        subgroup_size=tiling.subgroup_size,
    )
    if splits > 1:
        vec4s, size = rows * ceil_div(value_dim, 4), b.group_size(64)
        buffers = {"partial": partial, "sinks": sinks, "y": y}
        push = {"vec4s": vec4s, "value_dim": value_dim, "splits": splits}
        if sinks:
            push |= {"sinks_count": sinks.size, "sinks_rows": 1 if sink_per_query else queries}
        constants = {"GROUP_SIZE": size, "EMPTY_IS_NAN": empty_is_nan}
        constants["SPLITS_AT_ONCE"] = _MERGED_AT_ONCE if filling >= _MERGED_AT_ONCE else 1
        b.dispatch(MERGE, ceil_div(vec4s, size), buffers, push, constants)


def named_strides(name: str, view: Layout) -> dict[str, int]:
    axes = (f"{name}_{axis}" for axis in ("batch", "head", "row", "step"))
    return dict(zip(axes, view.strides, strict=True))


def _mask_summary(b: Builder, tiling: Tiling, operands: Operands) -> Layout | None:
    """Find what the mask does to each tile in each block of keys, if that can save blocks."""
    has_few_blocks = operands["k"].shape[2] <= 2 * tiling.keys
    if "mask" not in operands or not tiling.skips_blocks or has_few_blocks:
        return None
    return summarize_mask(b, operands["mask"], tiling.queries, tiling.keys)


def summarize_mask(b: Builder, mask: Layout, tile_queries: int, block_keys: int) -> Layout:
    """Return the flags of `mask_summary.comp` for each block of this size."""
    mask = strided.distinct(mask, 3)
    batch, heads, queries, keys = mask.shape
    shape = (batch, heads, ceil_div(queries, tile_queries), ceil_div(keys, block_keys))
    summary = b.temporary(shape, INT32)
    push = {"heads": heads, "queries": queries, "keys": keys, **named_strides("mask", mask)}
    push |= {"tile_queries": tile_queries, "block_keys": block_keys}
    buffers = {"mask": mask, "summary": summary}
    b.dispatch(MASK_SUMMARY, summary.size, buffers, push, {"GROUP_SIZE": 64})
    return summary


def _splits(b: Builder, tiling: Tiling, groups: int, keys: int, outputs: int) -> Splits:
    """Decide how to split at most so many keys.

    Very many keys must be split, for a driver's cap on loops and for the accuracy of the sums.
    Where the workgroups would not fill the device, further splits are a choice.
    """
    storable = b.target.limits.storage_range // (8 * outputs)
    blocks = int(0.75 * b.target.loop_cap / (tiling.iterations_per_key * tiling.keys))
    runnable = max(1, blocks) * tiling.keys
    accurate = 2 * bounds.LONGEST_CHAIN
    needed = max(ceil_div(keys, runnable), min(ceil_div(keys, accurate), storable))
    wanted = tiling.oversubscription * b.target.saturation // groups
    filling = max(1, min(wanted, keys // _FEWEST_KEYS_IN_SPLIT, storable, _MOST_SPLITS))
    if filling > needed and b.choose("attention-splits", ["many", "few"]) == "few":
        filling = 1
    split_keys = aligned(ceil_div(keys, max(needed, filling)), tiling.keys)
    return Splits(ceil_div(keys, split_keys), filling, min(runnable, accurate))

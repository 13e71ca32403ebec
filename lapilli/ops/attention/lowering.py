"""Attention's lowerings: tiles of queries that go through the keys once."""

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

BLOCKS = Kernel("attention/blocks")
MERGE = Kernel("attention/merge")


class Pages(NamedTuple):
    """The cache in which the keys and values lie, when the lengths are its page table."""

    cache: Layout  # [pages, page size, a token's keys and values]
    keys: int  # the most that a row of the table can name


def heads_of(operand: Spec | Layout | Array) -> int:
    return operand.shape[-3] if operand.ndim > 2 else 1


def _four_axes(b: Builder, view: Layout, batch: tuple[int, ...]) -> Layout:
    """An operand as [batch, heads, length, width]."""
    view = view.select((None,) * max(0, 3 - view.ndim))
    inner = view.shape[-3:]
    return strided.reshaped(b, view.broadcast_to(batch + inner), math.prod(batch), *inner)


def aligned_lengths(shape: Shape, planes: int) -> Shape:
    """The shape of `key_lengths`, with an axis for each of those before the queries."""
    return (*shape, *(1,) * planes)[:planes]


def _lengths(b: Builder, given: Layout, planes: Shape) -> tuple[Layout, int]:
    """The lengths as a vector, and how many planes in a row share each."""
    shape = aligned_lengths(given.shape, len(planes))
    axes = max((axis + 1 for axis, size in enumerate(shape) if size > 1), default=0)
    each = strided.contiguous(b, given.view(*shape[:axes]).broadcast_to(planes[:axes]))
    return each.view(each.size), math.prod(planes[axes:]) if axes else 0


def lower(
    b: Builder,
    q: Layout,
    k: Layout,
    v: Layout,
    mask: Layout | None,
    *views: Layout,
    causal: bool,
    scale: float | None,
    window: int = 0,
    empty_is_nan: bool = False,
) -> None:
    *optional, y = views
    key_lengths, sinks = (*optional, None, None)[:2]
    batch, heads, queries, (keys, width) = y.shape[:-3], heads_of(y), y.shape[-2], k.shape[-2:]
    if not keys:
        strided.zero(b, y)
        return
    q, k, v = (_four_axes(b, view, batch) for view in (q, k, v))
    operands = {"q": q.broadcast_to((q.shape[0], heads, queries, width)), "k": k, "v": v}
    if mask is not None:
        operands["mask"] = _four_axes(b, mask, batch).broadcast_to(
            (q.shape[0], heads, queries, keys)
        )
    lengths, sharing = _lengths(b, key_lengths, y.shape[:-2]) if key_lengths else (None, 0)
    options: dict[str, Any] = {"causal": causal, "scale": scale, "window": window}
    attend(b, operands, y, lengths, sharing, sinks, **options, empty_is_nan=empty_is_nan)


def attend(
    b: Builder,
    operands: Operands,
    y: Layout,
    lengths: Layout | None,
    sharing: int,
    sinks: Layout | None,
    *,
    causal: bool,
    scale: float | None,
    window: int,
    pages: Pages | None = None,
    empty_is_nan: bool = False,
) -> None:
    """Choose a kernel and dispatch it. `sharing` planes in a row have each of the lengths.

    `sinks` has one for each head, or one for each query of each head.
    """
    q, k, v = (operands[name] for name in "qkv")
    batch, heads, queries, width = q.shape
    planes, keys, values = batch * heads, pages.keys if pages else k.shape[2], v.shape[3]
    tilings = {
        name: tiling
        for name, tiling in candidates(b, operands).items()
        if not sharing % tiling.fold and not (lengths and tiling.reads_all_keys)
    }
    tiling = tilings[b.choose("attention", list(tilings))]
    special = tiling.prepare(b, tiling, operands) if tiling.prepare else {}
    groups = tiling.count(operands)
    visible = min(keys, 2 * window + tiling.queries + tiling.keys) if window else keys
    rows, partial_length = planes * queries, aligned(values, 4) + 4  # as in weights.glsl
    splits = ceil_div(visible, _keys_per_split(b, tiling, groups, visible, rows * partial_length))
    partial = y if splits == 1 else b.temporary((rows, splits, partial_length))
    sinks = strided.flat(b, sinks)
    sink_per_query = sinks is not None and sinks.size > heads

    push: dict[str, float] = {"heads": heads, "queries": queries, "keys": keys, "width": width}
    push |= {"value_width": values, "splits": splits}
    push["scale"] = width**-0.5 if scale is None else scale
    for name, view in operands.items():
        axes = (f"{name}_{axis}" for axis in ("batch", "head", "row", "step"))
        push |= dict(zip(axes, view.strides, strict=True))
    constants = {
        "GROUP_SIZE": tiling.invocations,
        "CAUSAL": causal,
        "HEADS_PER_KEY": heads // k.shape[1],
        "HEADS_PER_VALUE": heads // v.shape[1],
        "TILE_QUERIES": tiling.queries,
        "VALUE_QUADS": tiling.value_quads,
        "KEY_QUADS": tiling.key_quads,
        "ROWS": tiling.rows,
        "STEP_KEYS": tiling.keys,
        "WINDOW": window,
        "PLANES_PER_LENGTH": sharing,
        "SPLIT": splits > 1,
        "SINK_PER_QUERY": sink_per_query,
        "EMPTY_IS_NAN": empty_is_nan and splits == 1,  # one split may see no key, and others some
    }
    buffers = {**operands, "y": partial, "blocks": _blocks(b, tiling, operands)}
    buffers |= {"lengths": lengths, "sinks": sinks if splits == 1 else None}
    if pages:
        constants["PAGE_SIZE"] = pages.cache.shape[1]
        push |= {"k_batch": 0, "v_batch": 0, "mask_batch": pages.cache.shape[0]}
        if pages.cache.dtype == INT32:
            buffers["k"] = buffers["v"] = pages.cache
    flops = 2.0 * rows * visible * (width + values)
    b.dispatch(
        tiling.kernel,
        groups * splits,
        buffers,
        push,
        constants | special,
        defines=tiling.defines,
        flops=flops,
        subgroup_size=tiling.subgroup_size,
    )
    if splits > 1:
        quads, size = rows * ceil_div(values, 4), b.group_size()
        buffers = {"partial": partial, "sinks": sinks, "y": y}
        push = {"quads": quads, "width": values, "splits": splits}
        if sinks:
            push |= {"sinks_count": sinks.size, "sinks_rows": 1 if sink_per_query else queries}
        constants = {"GROUP_SIZE": size, "EMPTY_IS_NAN": empty_is_nan}
        b.dispatch(MERGE, ceil_div(quads, size), buffers, push, constants)


def _blocks(b: Builder, tiling: Tiling, operands: Operands) -> Layout | None:
    """What the mask does to each tile of queries in each step, where that can save steps."""
    if "mask" not in operands or not tiling.skips or operands["k"].shape[2] <= 2 * tiling.keys:
        return None
    mask = strided.distinct(operands["mask"], 3)
    batch, heads, queries, keys = mask.shape
    shape = (batch, heads, ceil_div(queries, tiling.queries), ceil_div(keys, tiling.keys))
    blocks = b.temporary(shape, INT32)
    push = {"heads": heads, "queries": queries, "keys": keys}
    push |= {"tile_queries": tiling.queries, "block_keys": tiling.keys}
    push |= dict(
        zip(("mask_batch", "mask_head", "mask_row", "mask_step"), mask.strides, strict=True)
    )
    b.dispatch(BLOCKS, blocks.size, {"mask": mask, "blocks": blocks}, push, {"GROUP_SIZE": 64})
    return blocks


def _keys_per_split(b: Builder, tiling: Tiling, groups: int, keys: int, outputs: int) -> int:
    """Few queries share out their keys to fill the device; very many keys must be cut anyway."""
    room = b.target.limits.storage_range // (8 * outputs)
    longest = max(tiling.keys, int(0.75 * b.target.loop_cap / tiling.iterations_per_key))
    splits = max(ceil_div(keys, longest), min(ceil_div(keys, 2 * bounds.LONGEST_CHAIN), room))
    useful = min(b.target.saturation // groups, keys // 128, room, 64)
    if useful > splits and b.choose("attention-splits", ["many", "few"]) == "many":
        splits = useful
    return aligned(ceil_div(keys, splits), tiling.keys)

"""Lowers attention's backward pass to flash kernels, which compute the scores again in tiles.

Each gradient has a pass of its own, in which a workgroup owns a tile of it, so nothing is added
atomically. The passes give a gradient for every head of queries. Where heads or entries of the
batch share an operand, a reduction then sums theirs.
"""

import functools
import math
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.layout import Layout, Shape
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.target import Target
from lapilli.ops.attention.lowering import (
    flat_lengths,
    four_axes,
    heads_of,
    named_strides,
    summarize_mask,
)
from lapilli.ops.attention.tiles import has_few_registers, team_lanes
from lapilli.ops.elementwise import strided
from lapilli.ops.overrides import Overridable
from lapilli.ops.reduce.reductions import reduce_rows

STATISTICS = Kernel("attention/backward_statistics")
BACKWARD = Kernel("attention/backward")
KEY_COUNT, _SINK_GRADIENT, _PLANES = 2, 5, 6  # as in statistics.glsl
_INVOCATIONS, _TEAM, _BLOCK, _DEPTH_VEC4S = 128, 8, 32, 8  # as in backward.comp
_UNLIMITED = 2**30


class Pass(IntEnum):
    """The values of `RESULT` in `backward_operands.glsl`."""

    DQ, DK, DV, DMASK, DMASK_SUMS = range(5)


class Call(NamedTuple):
    """A backward pass. Each operand is `[batch, heads, length, width]`."""

    q: Layout
    k: Layout  # this and v may have fewer heads
    v: Layout
    grad: Layout
    mask: Layout | None  # broadcast to the scores
    statistics: Layout
    scale: float
    before: int  # a query sees so many keys before its own
    after: int
    has_lengths: bool
    # These are contiguous and have all heads, or are None if they are not wanted.
    dq: Layout | None
    dk: Layout | None
    dv: Layout | None
    dmask_shape: Shape | None  # that of the scores, with 1 for each axis that the mask lacks


class Tiling(NamedTuple):
    """A kernel that includes `backward_operands.glsl`, and its sizes."""

    kernel: Kernel
    invocations: int
    rows: int  # that an invocation works on
    tile: int  # the rows of a workgroup
    block: int  # the columns that it takes at once
    strip_vec4s: Callable[[int], int]  # how much of a row of this width it sums at once
    subgroup_size: int = 0
    defines: Mapping[str, str] = {}
    skips_blocks: bool = False  # that a mask hides


# A method fills the call's gradients and statistics. If dmask is wanted, it returns an array that
# gives dmask once it is summed to `dmask_shape`.
Method = Callable[[Builder, Call], Layout | None]


def lower(
    b: Builder,
    grad: Layout,
    output: Layout,
    q: Layout,
    k: Layout,
    v: Layout,
    mask: Layout | None,
    lengths: Layout | None,
    sinks: Layout | None,
    *results: Layout | None,
    causal: bool,
    scale: float | None,
    window: int = 0,
    **attributes: Any,
) -> None:
    dq, dk, dv, dmask, dsinks = results
    batch, (keys, head_dim) = grad.shape[:-3], k.shape[-2:]
    if not (keys and grad.size):
        for result in results:
            strided.zero(b, result)
        return
    lengths_and_share = flat_lengths(b, lengths, grad.shape[:-2]) if lengths else (None, 0)
    grad, output, q, k, v = (four_axes(b, view, batch) for view in (grad, output, q, k, v))
    rows = grad.shape[:3]
    statistics = _start_statistics(b, grad, output, keys, sinks, *lengths_and_share)

    def for_all_heads(result: Layout | None) -> Layout | None:
        if result is None:
            return None
        shape = (*rows[:2], *result.shape[-2:])
        return result.view(*shape) if result.size == math.prod(shape) else b.temporary(shape)

    mask_shape = None
    if dmask:
        inner = (1, 1, 1, *dmask.shape)[-3:]
        mask_shape = (rows[0] if math.prod(dmask.shape[:-3]) > 1 else 1, *inner)
    reach = window - 1 if window else _UNLIMITED
    call = Call(
        q.broadcast_to((*rows, head_dim)),
        k,
        v,
        grad,
        mask and four_axes(b, mask, batch).broadcast_to((*rows, keys)),
        statistics,
        scale=head_dim**-0.5 if scale is None else scale,
        before=reach,
        after=0 if causal else reach,
        has_lengths=lengths is not None,
        dq=for_all_heads(dq),
        dk=for_all_heads(dk),
        dv=for_all_heads(dv),
        dmask_shape=mask_shape,
    )
    offered = methods(b, call)
    mask_terms = offered[b.choose("attention-backward", list(offered))](b, call)

    for terms, result in ((call.dq, dq), (call.dk, dk), (call.dv, dv)):
        if terms and result and terms.size != result.size:
            _, heads, *inner_shape = terms.shape
            shared = heads_of(result)
            grouped = result.view(*result.shape[:-3], shared, 1, *inner_shape)
            sum_into(b, terms.view(*batch, shared, heads // shared, *inner_shape), grouped)
    if mask_terms and dmask:
        unflattened = batch if mask_terms.shape[0] > 1 else ()
        sum_into(b, mask_terms.view(*unflattened, *mask_terms.shape[1:]), dmask)
    if dsinks:
        sum_into(
            b, statistics.select((..., _SINK_GRADIENT, slice(None))), dsinks.view(dsinks.size, 1)
        )


def sum_into(b: Builder, x: Layout, y: Layout) -> None:
    """Sum x along the axes over which y broadcasts to it. y is contiguous."""
    shape = ((1,) * x.ndim + y.shape)[-x.ndim :]
    axes = [axis for axis in range(x.ndim) if shape[axis] != x.shape[axis]]
    if not axes:
        strided.copy(b, x, y.view(*shape))
    for axis in reversed(axes):
        smaller = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        sums = y.view(*smaller) if axis == axes[0] else b.temporary(smaller)
        reduce_rows(b, "sum", strided.rows_along(b, x, axis), sums)
        x = sums


def _start_statistics(
    b: Builder,
    grad: Layout,
    output: Layout,
    keys: int,
    sinks: Layout | None,
    lengths: Layout | None,
    heads_per_length: int,
) -> Layout:
    batch, heads, queries, value_dim = grad.shape
    statistics, size = b.temporary((batch, heads, _PLANES, queries)), b.group_size(64)
    push = {"flat_heads": batch * heads, "heads": heads, "queries": queries, "keys": keys}
    push |= {"value_dim": value_dim, "heads_per_length": heads_per_length or batch * heads}
    push |= named_strides("grad", grad) | named_strides("y", output)
    buffers = {"grad": grad, "y": output, "sinks": strided.flat(b, sinks), "lengths": lengths}
    groups = ceil_div(batch * heads * queries, size)
    b.dispatch(STATISTICS, groups, buffers | {"statistics": statistics}, push, {"GROUP_SIZE": size})
    return statistics


@Overridable
def methods(b: Builder, call: Call) -> dict[str, Method]:
    """Return the ways to run a call by name, the default first. Here each is a size of tile."""
    target, (batch, heads, queries, _) = b.target, call.q.shape
    width = max(call.q.shape[3], call.v.shape[3])

    lanes = team_lanes(target)
    tilings = [
        Tiling(
            BACKWARD,
            _INVOCATIONS,
            rows,
            _tile(rows),
            _BLOCK,
            functools.partial(_strip_vec4s, target, rows),
            subgroup_size=lanes,
            defines={"SUBGROUP_SHUFFLE": "1"} if lanes else {},
            skips_blocks=True,
        )
        for rows in ((2, 1) if has_few_registers(target) else (4, 2, 1))
        if _strip_vec4s(target, rows, width)
    ]

    def cost(tiling: Tiling) -> float:
        groups = batch * heads * ceil_div(min(queries, call.k.shape[2]), tiling.tile)
        strips = ceil_div(width, 4 * tiling.strip_vec4s(width))
        return max(groups * strips, target.saturation) * (tiling.tile + _BLOCK)

    return {f"tiled-{t.tile}": functools.partial(in_tiles, t) for t in sorted(tilings, key=cost)}


def _tile(rows: int) -> int:
    return rows * _INVOCATIONS // _TEAM


def _strip_vec4s(target: Target, rows: int, width: int) -> int:
    """Return how much of each row a workgroup can sum at once, or 0 if the tile is too large."""
    for most in (32, 16, 8):
        strip = min(aligned(ceil_div(width, 4), _TEAM), most)
        staged = max(_DEPTH_VEC4S * (_tile(rows) + _BLOCK + 2), _BLOCK * strip)
        shared_bytes = 16 * (staged + _tile(rows) * (_TEAM + 1)) + 4 * rows * _INVOCATIONS
        fits_registers = rows * strip // 2 <= target.registers // 3  # an invocation's sums
        if fits_registers and shared_bytes <= target.limits.shared_bytes:
            return strip
    return 0


def in_tiles(tiling: Tiling, b: Builder, call: Call) -> Layout | None:
    """Run a flash kernel once for each gradient."""
    run = functools.partial(_run_pass, b, call, tiling)
    by_query = _mask_buffers(b, call.mask, tiling)
    run(Pass.DQ, call.dq, by_query)  # the other passes need its statistics
    batch, heads, queries, _ = call.q.shape
    keys, shape = call.k.shape[2], call.dmask_shape
    sums_queries = shape is not None and shape[2] < queries and shape[3] == keys
    by_key: Mapping[str, Layout | None] = {}
    if call.dk or call.dv or sums_queries:
        by_key = _mask_buffers(b, call.mask and call.mask.move_last(2), tiling)
    for which, y in ((Pass.DK, call.dk), (Pass.DV, call.dv)):
        if y:
            run(which, y, by_key, transposed=True)
    if shape is None:
        return None
    if sums_queries:
        dmask = b.temporary((batch, heads, 1, keys))
        run(Pass.DMASK_SUMS, dmask, by_key, transposed=True)
    elif shape[3] < keys:
        dmask = b.temporary((batch, heads, queries, 1))
        run(Pass.DMASK_SUMS, dmask, by_query)
    else:
        dmask = b.temporary(shape)
        run(Pass.DMASK, dmask, by_query)
    return dmask


def _mask_buffers(b: Builder, mask: Layout | None, tiling: Tiling) -> dict[str, Layout | None]:
    """Return the mask and, if that can save blocks, its summary."""
    if mask is None or not tiling.skips_blocks or mask.shape[3] <= 2 * tiling.block:
        return {"mask": mask}
    summary = summarize_mask(b, strided.distinct(mask, 4), tiling.tile, tiling.block)
    # As a column, its form and so the pipeline do not depend on the number of blocks.
    return {"mask": mask, "summary": summary.view(summary.size, 1)}


def _run_pass(
    b: Builder,
    call: Call,
    tiling: Tiling,
    which: Pass,
    y: Layout | None,
    masks: Mapping[str, Layout | None],
    *,
    transposed: bool = False,
) -> None:
    batch, heads, queries, head_dim = call.q.shape
    keys, value_dim = call.v.shape[2:]
    entries = y.shape[:2] if y else (batch, heads)
    is_sum_of_rows = y is not None and which < Pass.DMASK
    strip = tiling.strip_vec4s(y.shape[3]) if y and is_sum_of_rows else tiling.block // 4
    strips = ceil_div(y.shape[3], 4 * strip) if y and which != Pass.DMASK_SUMS else 1
    tiles = ceil_div(keys if transposed else queries, tiling.tile)

    operands = {"q": call.q, "k": call.k, "v": call.v, "grad": call.grad, "mask": masks["mask"]}
    push: dict[str, float] = {"queries": queries, "keys": keys, "scale": call.scale}
    for name, view in operands.items():
        push |= named_strides(name, view) if view else {}
    constants = {
        "GROUP_SIZE": tiling.invocations,
        "RESULT": which,
        "TRANSPOSED": transposed,
        "BEFORE": call.after if transposed else call.before,
        "AFTER": call.before if transposed else call.after,
        "ROWS": tiling.rows,
        "TILE_ROWS": tiling.tile,
        "BLOCK": tiling.block,
        "STRIP_VEC4S": strip,
        "HEADS": heads,
        "HEADS_PER_KEY": heads // call.k.shape[1],
        "HEADS_PER_VALUE": heads // call.v.shape[1],
        "HEAD_DIM": head_dim,
        "VALUE_DIM": value_dim,
        "SHARING_BATCHES": batch // entries[0],
        "SHARING_HEADS": heads // entries[1],
    }
    terms = head_dim + (0 if which == Pass.DV else value_dim)  # of each score
    if is_sum_of_rows:
        terms = strips * (terms + 4 * strip)
    scores = (
        batch * heads * queries * min(keys, call.before + call.after + tiling.tile + tiling.block)
    )
    b.dispatch(
        tiling.kernel,
        math.prod(entries) * strips * tiles,
        {**operands, **masks, "statistics": call.statistics, "y": y},
        push,
        constants,
        defines=tiling.defines,
        flops=2.0 * scores * terms,
        subgroup_size=tiling.subgroup_size,
    )

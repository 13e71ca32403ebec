"""A software driver's backward pass of attention: a flash kernel in registers, or GEMMs.

The GEMMs take one block of queries at a time, and hold only its scores. A block leaves out the keys
that causality or a window hides from all its queries.
"""

import functools
import itertools
import math

import numpy as np

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.dtypes import BOOL, FLOAT32, INT32
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.target import Target
from lapilli.ops.attention.backward_lowering import (
    KEY_COUNT,
    Call,
    Method,
    Tiling,
    in_tiles,
    methods,
    sum_into,
)
from lapilli.ops.attention.lowering import named_strides
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.functions import FUNCTIONS
from lapilli.ops.linear import gemm
from lapilli.ops.linear.epilogue import Epilogue
from lapilli.ops.linear.tiling import Product
from lapilli.ops.make.generate import indices
from lapilli.ops.software.lanes import address_lanes, shuffle_lanes

REGISTER = Kernel("attention/backward_register", "software/attention_backward_register.comp")
SOFTMAX = Kernel("attention/backward_softmax", "software/attention_backward_softmax.comp")
_BLOCK_QUERIES, _BLOCK_SCORES = 128, 2**20
_LARGE = 2**22  # multiply-adds of the forward pass
_SEGMENT = 4096  # keys, for the driver's cap on loops


@methods.on_processors
def _methods(b: Builder, call: Call) -> dict[str, Method]:
    """The flash kernels are offered only where their loops stay below the driver's cap."""
    batch, heads, queries, head_dim = call.q.shape
    keys, value_dim = call.v.shape[2:]
    steps = max(ceil_div(max(queries, keys), 32), batch * heads if call.dmask_shape else 0)
    is_short = steps * (head_dim + value_dim + 256) < b.target.loop_cap
    usual = methods.usual(b, call) if is_short else {}
    blocks: dict[str, Method] = {"blocks": _in_blocks}
    register = _in_registers(b.target, call)
    # The GEMMs that read through addresses are faster, if the heads give them sums long enough.
    prefers_blocks = address_lanes(b.target) and head_dim + value_dim > 64
    return (blocks | register if prefers_blocks else register | blocks) | usual


def _in_registers(target: Target, call: Call) -> dict[str, Method]:
    """Return the kernel in which an invocation holds whole rows, if it can run the call."""
    batch, heads, queries, head_dim = call.q.shape
    (keys, value_dim), lanes = call.v.shape[2:], shuffle_lanes(target)
    is_short = 2 * max(queries, keys) <= lanes * target.loop_cap
    if not (lanes and is_short) or call.dmask_shape or max(head_dim, value_dim) > 128:
        return {}
    # More rows share each loaded column, until the unrolled code outgrows the processor's caches.
    # They take the driver seconds to compile, which a small call would not repay.
    widths, rows = head_dim + value_dim, 1
    if batch * heads * queries * keys * widths >= _LARGE:
        rows = max(1, min(4, 4096 // (lanes * widths), ceil_div(min(queries, keys), lanes)))
    sizes = (lanes, rows, rows * lanes, lanes)
    tiling = Tiling(REGISTER, *sizes, lambda width: ceil_div(width, 4), subgroup_size=lanes)
    return {f"register-{rows}": functools.partial(in_tiles, tiling)}


def _in_blocks(b: Builder, call: Call) -> Layout | None:
    batch, heads, queries, _ = call.q.shape
    keys = call.k.shape[2]
    q, grad = (_in_float32(b, view) for view in (call.q, call.grad))
    k, v = (_for_each_head(b, call, view) for view in (call.k, call.v))
    dk, dv = (y and (y if y.dtype == FLOAT32 else b.temporary(y.shape)) for y in (call.dk, call.dv))
    dmask = None if call.dmask_shape is None else b.temporary(call.dmask_shape)
    for sums in (dk, dv, dmask):
        strided.zero(b, sums)
    whole = call._replace(q=q, k=k, v=v, grad=grad, dk=dk, dv=dv)

    rows = min(queries, _BLOCK_QUERIES, max(_BLOCK_SCORES // keys, 16))
    flat_heads = max(_BLOCK_SCORES // (rows * keys), 1)
    steps = (max(flat_heads // heads, 1), min(flat_heads, heads), rows)
    slices = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip((batch, heads, queries), steps, strict=True)
    )
    # The last queries see the most keys. They go first, so that their scratch memory fits the rest.
    entries, head_ranges, query_ranges = slices
    for block in itertools.product(entries, head_ranges, query_ranges[::-1]):
        with b.scratch():
            _run_block(b, whole, dmask, *block)
    for sums, result in ((dk, call.dk), (dv, call.dv)):
        if sums and result and sums != result:
            strided.copy(b, sums, result)
    return dmask


def _in_float32(b: Builder, view: Layout) -> Layout:
    return view if view.dtype == FLOAT32 else strided.padded(b, view, view.shape[-1], FLOAT32)


def _for_each_head(b: Builder, call: Call, view: Layout) -> Layout:
    """Return keys or values in float32 for each head of queries, with zeros past their length."""
    (batch, shared, keys, width), heads = view.shape, call.q.shape[1]
    if shared in (1, heads) and not call.has_lengths:
        return _in_float32(b, view).broadcast_to((batch, heads, keys, width))
    grouped, source = (batch, shared, heads // shared, keys), view.select(np.s_[:, :, None])
    copy = b.temporary((*grouped, width))
    if call.has_lengths:
        counts = call.statistics.select(np.s_[:, :, KEY_COUNT, :1])._replace(dtype=INT32)
        exists = b.temporary((batch, heads, keys), BOOL)
        FUNCTIONS["less"].lower(b, indices(b, keys), counts, exists)
        strided.zero(b, copy)
        conversion = strided.conversion(view.dtype, FLOAT32)
        strided.evaluate(b, conversion, [source, exists.view(*grouped, 1)], copy, masked=True)
    else:
        strided.copy(b, source, copy)
    return copy.view(batch, heads, keys, width)


def _visible_keys(call: Call, rows: slice) -> slice:
    """Return a range with all the keys that these queries may see. It is never empty."""
    queries, keys = call.q.shape[2], call.k.shape[2]
    # A shorter sequence has its queries at earlier keys.
    begin = 0 if call.has_lengths else max(rows.start + keys - queries - call.before, 0)
    end = aligned(max(rows.stop + keys - queries + call.after, 1), 32)
    return slice(begin // 32 * 32, min(end, keys))


def _run_block(
    b: Builder, call: Call, dmask: Layout | None, entries: slice, heads: slice, rows: slice
) -> None:
    """Compute a block's rows of dq, and add its terms to the other gradients."""
    keys = _visible_keys(call, rows)
    of_queries, of_keys = (entries, heads, rows), (entries, heads, keys)
    q, grad = call.q.select(of_queries), call.grad.select(of_queries)
    k, v = call.k.select(of_keys), call.v.select(of_keys)
    count = k.shape[2]
    padded = (*q.shape[:3], aligned(count, 4))
    scores = b.temporary(padded)
    dscores = b.temporary(padded) if call.dq or call.dk or dmask else None
    unscaled = dmask and b.temporary(padded)

    p, ds = scores.narrow(3, 0, count), dscores and dscores.narrow(3, 0, count)
    _multiply(b, "scores", q, k, p)
    if ds:
        _multiply(b, "dscores", grad, v, ds)
    buffers = {"scores": scores, "dscores": dscores, "dmask": unscaled}
    _softmax(b, call, buffers, (*of_queries, keys))
    if ds and call.dq:
        _multiply(b, "dq", ds, k.move_last(2), call.dq.select(of_queries))
    for name, weights, x, sums in (("dk", ds, q, call.dk), ("dv", p, grad, call.dv)):
        if weights and sums:
            _multiply(
                b, name, weights.move_last(2), x.move_last(2), sums.select(of_keys), adds=True
            )
    if dmask and unscaled:
        ranges = zip((*of_queries, keys), dmask.shape, strict=True)
        sums = dmask.select(tuple(part if size > 1 else slice(None) for part, size in ranges))
        terms = b.temporary(sums.shape)
        sum_into(b, unscaled.narrow(3, 0, count), terms)
        FUNCTIONS["add"].lower(b, sums, terms, sums)


def _multiply(
    b: Builder, name: str, left: Layout, right: Layout, y: Layout, *, adds: bool = False
) -> None:
    """Store `left @ right.T` in y, or add it. Blocks differ in shape, so each takes its default."""
    product = Product(left, right, y, Epilogue(residual=y if adds else None))
    with b.scratch():
        gemm.gemm(b, product, name, gemm.candidates(b, product)[:1])


def _softmax(
    b: Builder, call: Call, buffers: dict[str, Layout | None], block: tuple[slice, ...]
) -> None:
    """Turn a block's two products into P and dS."""
    entries, heads, rows, keys = block
    sizes = [part.stop - part.start for part in block]
    segments, size = ceil_div(sizes[3], _SEGMENT), b.group_size(64)
    count = math.prod(sizes[:3]) * segments
    statistics = call.statistics.select((entries, heads, slice(None), rows))
    mask = call.mask and call.mask.select(block)
    push = {"count": count, "heads": sizes[1], "rows": sizes[2], "pitch": aligned(sizes[3], 4)}
    push |= {"segments": segments, "queries": call.q.shape[2], "first_query": rows.start}
    push |= {"first_key": keys.start, "statistics_batch": statistics.strides[0]}
    push |= named_strides("mask", mask) if mask else {}
    buffers = buffers | {"mask": mask, "statistics": statistics, "partial": b.temporary((count, 4))}
    constants = {
        "GROUP_SIZE": size,
        "BEFORE": call.before,
        "AFTER": call.after,
        "SEGMENT": _SEGMENT,
    }
    for measuring in (True, False):
        b.dispatch(
            SOFTMAX,
            ceil_div(count, size),
            buffers,
            push | {"scale": call.scale},
            constants | {"MEASURING": measuring},
        )

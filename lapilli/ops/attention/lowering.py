"""Attention's lowerings: tiles of queries that go through the keys once."""

import math
from collections.abc import Callable
from typing import NamedTuple

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops import bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.overrides import Overridable

TILED = Kernel("attention/tiled")
MERGE = Kernel("attention/merge")
_TILED_INVOCATIONS, _TILED_KEYS = 128, 32
Operands = dict[str, Layout]  # q, k, v and any mask, each [batch, heads, length, width]


def heads_of(operand: Spec | Layout | Array) -> int:
    return operand.shape[-3] if operand.ndim > 2 else 1


class Tiling(NamedTuple):
    kernel: Kernel
    invocations: int
    rows: int  # queries per invocation
    queries: int  # per workgroup
    key_quads: int
    value_quads: int
    iterations_per_key: float  # of the shader's loops
    subgroup_size: int = 0
    # May put copies in the operands' place, and gives further specialization constants.
    prepare: Callable[[Builder, "Tiling", Operands], dict[str, int]] | None = None


@Overridable
def candidates(b: Builder, operands: Operands) -> dict[str, Tiling]:
    """By name, the default first."""
    (batch, heads, queries, width), values = operands["q"].shape, operands["v"].shape[-1]
    planes, target = batch * heads, b.target
    key_quads, value_quads = ceil_div(width, 4), min(ceil_div(values, 4), 32)
    tiled = {}
    for rows in (4, 2, 1):
        tile = rows * _TILED_INVOCATIONS // 8
        for limit in (32, 16, 8):
            held, kept = min(aligned(key_quads, 8), limit), min(aligned(value_quads, 8), limit)
            shared_bytes = 16 * (held * (tile + 1) + max(held, kept) * 33 + tile * 11)
            if shared_bytes <= min(target.limits.shared_bytes, 36 * 1024):
                iterations = (ceil_div(key_quads, held) * (2 * held + 4) + kept + 12) / _TILED_KEYS
                shape = (rows, tile, held, kept, iterations)
                tiled[f"tiled-{tile}"] = Tiling(TILED, _TILED_INVOCATIONS, *shape)
                break

    def cost(name: str) -> float:
        tiling = tiled[name]
        groups = (
            planes * ceil_div(queries, tiling.queries) * ceil_div(values, 4 * tiling.value_quads)
        )
        return max(groups, target.saturation) * (tiling.queries + 32)

    return {name: tiled[name] for name in sorted(tiled, key=cost)}


def _four_axes(b: Builder, view: Layout, batch: tuple[int, ...]) -> Layout:
    """An operand as [batch, heads, length, width]."""
    view = view.select((None,) * max(0, 3 - view.ndim))
    inner = view.shape[-3:]
    return strided.reshaped(b, view.broadcast_to(batch + inner), math.prod(batch), *inner)


def lower(
    b: Builder,
    q: Layout,
    k: Layout,
    v: Layout,
    mask: Layout | None,
    y: Layout,
    *,
    causal: bool,
    scale: float | None,
) -> None:
    batch, heads, (queries, values), (keys, width) = (
        y.shape[:-3],
        heads_of(y),
        y.shape[-2:],
        k.shape[-2:],
    )
    if not keys:
        strided.zero(b, y)
        return
    planes = math.prod(batch) * heads
    q, k, v = (_four_axes(b, view, batch) for view in (q, k, v))
    operands = {"q": q.broadcast_to((q.shape[0], heads, queries, width)), "k": k, "v": v}
    if mask is not None:
        operands["mask"] = _four_axes(b, mask, batch).broadcast_to(
            (q.shape[0], heads, queries, keys)
        )
    tilings = candidates(b, operands)
    tiling = tilings[b.choose("attention", list(tilings))]
    special = tiling.prepare(b, tiling, operands) if tiling.prepare else {}
    groups = planes * ceil_div(queries, tiling.queries) * ceil_div(values, 4 * tiling.value_quads)
    run = _keys_per_split(b, tiling, groups, keys, y.size)
    splits, rows = ceil_div(keys, run), planes * queries
    partial = y if splits == 1 else b.temporary((rows, splits, values))
    stats = None if splits == 1 else b.temporary((rows, splits, 2))

    push: dict[str, float] = {"heads": heads, "queries": queries, "keys": keys, "width": width}
    push |= {"value_width": values, "keys_per_split": run, "splits": splits}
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
    }
    buffers = {**operands, "y": partial, "stats": stats}
    flops = 2.0 * rows * keys * (width + values)
    b.dispatch(
        tiling.kernel,
        groups * splits,
        buffers,
        push,
        constants | special,
        flops=flops,
        subgroup_size=tiling.subgroup_size,
    )
    if splits > 1:
        quads, size = rows * ceil_div(values, 4), b.group_size()
        buffers = {"partial": partial, "stats": stats, "y": y}
        push = {"quads": quads, "width": values, "splits": splits}
        b.dispatch(MERGE, ceil_div(quads, size), buffers, push, {"GROUP_SIZE": size})


def _keys_per_split(b: Builder, tiling: Tiling, groups: int, keys: int, outputs: int) -> int:
    """Few queries share out their keys to fill the device; very many keys must be cut anyway."""
    room = b.target.limits.storage_range // (8 * outputs)
    longest = max(_TILED_KEYS, int(0.75 * b.target.loop_cap / tiling.iterations_per_key))
    splits = max(ceil_div(keys, longest), min(ceil_div(keys, 2 * bounds.LONGEST_CHAIN), room))
    useful = min(b.target.saturation // groups, keys // 128, room, 32)
    if useful > splits and b.choose("attention-splits", ["many", "few"]) == "many":
        splits = useful
    return aligned(ceil_div(keys, splits), _TILED_KEYS)

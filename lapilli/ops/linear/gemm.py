"""The GEMM family's lowering: behind `linear`, its gradients, `matmul` and `conv2d`."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops.bounds import LONGEST_CHAIN
from lapilli.ops.linear import tiles
from lapilli.ops.linear.epilogue import PLAIN
from lapilli.ops.linear.tiling import Product, Tiling, named_strides

MERGE = Kernel("gemm/merge", "linear/merge.comp")


def gemm(b: Builder, product: Product, key: str = "gemm", tilings: Sequence[Tiling] = ()) -> None:
    """`key` names the choices, which are among `tilings` if there are any."""
    y, k = product.y, product.k
    if not y.size:
        return
    if k == 0:
        _merge(b, b.temporary((0,)), 0, product)
        return
    candidates = {tiling.name: tiling for tiling in tilings or tiles.candidates(b, product)}
    tiling = candidates[b.choose(key, list(candidates))]
    k_per_split = aligned(ceil_div(k, _splits(b, key, product, tiling)), tiling.split_at)
    splits = ceil_div(k, k_per_split)

    sums = product
    if splits > 1:
        sums = replace(product, y=b.temporary((splits, *y.shape)), epilogue=PLAIN)
    launch(b, tiling, replace(sums, left=tiling.convert_left(b, tiling, product)), k, k_per_split)
    if splits > 1:
        _merge(b, sums.y, splits, product)


def launch(b: Builder, tiling: Tiling, product: Product, k: int, k_per_split: int) -> None:
    """Run a tiling on a converted left operand. If k is split, y has a first axis of splits."""
    y, splits = product.y, ceil_div(k, k_per_split)
    push = {"m": product.m, "n": product.n, "k": k, "k_per_split": k_per_split, "splits": splits}
    push |= {"inner_batches": y.shape[-3], "y_split": y.size // splits}
    tiling.run(b, tiling, product, {**push, **named_strides("y", y.strides)})


def _splits(b: Builder, key: str, product: Product, tiling: Tiling) -> int:
    """Into how many runs to cut the sum: to bound its error, and to fill the device."""
    target, k, count = b.target, product.k, tiling.count(product)
    room = target.limits.storage_range // (4 * product.y.size)
    needed = max(min(ceil_div(k, LONGEST_CHAIN), room), ceil_div(k, 2 * target.loop_cap))
    useful = min(2 * target.saturation // count, k // tiles.SHORTEST_SPLIT, room, 64)
    if useful <= needed:
        return needed
    options = ["many", "few"] if tiles.is_starved(target, count, k) else ["few", "many"]
    return useful if b.choose(f"{key}-splits", options) == "many" else needed


def _merge(b: Builder, partial: Layout, splits: int, product: Product) -> None:
    y, epilogue = product.y, product.epilogue
    _, inner, m, n = y.shape
    quads, size = math.prod(y.shape[:-1]) * ceil_div(n, 4), b.group_size()
    push = {"quads": quads, "m": m, "n": n, "splits": splits, "split_size": y.size}
    b.dispatch(
        MERGE,
        ceil_div(quads, size),
        {"partial": partial, "y": y, **epilogue.buffers()},
        {**push, "inner_batches": inner, **named_strides("y", y.strides)},
        {"GROUP_SIZE": size, "BY_GROUP": product.by_group, **epilogue.constants(product.by_row)},
    )

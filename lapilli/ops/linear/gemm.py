"""The lowering of a GEMM, behind `linear`, its gradients, `matmul`, `conv2d` and the experts.

It lists the tilings that suit a device and a product, picks one, and decides on split-K.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from lapilli.base.integers import aligned, ceil_div, power_of_two
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder, moves_in
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.target import Target
from lapilli.ops.bounds import LONGEST_CHAIN
from lapilli.ops.linear import cooperative
from lapilli.ops.linear.epilogue import PLAIN
from lapilli.ops.linear.tiling import Product, Tiling, named_strides
from lapilli.ops.overrides import Overridable

TILED = Kernel("gemm/tiled", "linear/tiled.comp")
VECTOR = Kernel("gemm/vector", "linear/vector.comp")
MATVEC = Kernel("gemm/matvec", "linear/matvec.comp")
MERGE = Kernel("gemm/merge", "linear/merge.comp")
VECTOR_ROWS = 8  # the most that a matrix-vector kernel takes
_SHORTEST_SPLIT = 256
# Each has a tile's rows and columns, and then an invocation's rows and vec4s of columns.
_TILED_SHAPES = ((128, 128, 8, 2), (128, 64, 8, 1), (64, 64, 4, 1), (32, 32, 4, 1))


def gemm(b: Builder, product: Product, key: str = "gemm", tilings: Sequence[Tiling] = ()) -> None:
    """Lower a product by one of `tilings`, or of `candidates`. `key` names the tuner's choice."""
    y, k = product.y, product.k
    if not y.size:
        return
    if k == 0:
        _merge(b, b.temporary((0,)), 0, product)
        return
    by_name = {tiling.name: tiling for tiling in tilings or candidates(b, product)}
    tiling = by_name[b.choose(key, list(by_name))]
    k_per_split = aligned(ceil_div(k, _count_splits(b, key, product, tiling)), tiling.split_at)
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


@Overridable
def candidates(b: Builder, product: Product) -> list[Tiling]:
    """Return the tilings for a product of floats, the default first."""
    staged = shared_memory_tilings(b, product)
    if not has_few_rows(product) or product.windows:
        return staged
    teams = [1, 64]
    if product.right.strides[-1] == 1 and product.k >= 64:
        teams = [64, 16, 1] if product.k >= 1024 else [16, 64, 1]
    return [*matvec_tilings(b.target, product), *vector_tilings(product, teams, 64), staged[-1]]


def has_few_rows(product: Product) -> bool:
    """Whether a matrix-vector kernel suits. A grouped product's m is a mean, which many exceed."""
    return product.m <= (1 if product.is_grouped else VECTOR_ROWS)


def shared_memory_tilings(b: Builder, product: Product, reserved: int = 0) -> list[Tiling]:
    """Return the cooperative tilings and then the plain ones that leave `reserved` bytes free."""
    if product.image:
        return []
    limits = replace(b.target.limits, shared_bytes=b.target.limits.shared_bytes - reserved)
    target = replace(b.target, limits=limits)
    kinds = cooperative.tilings(target, product), _tiled_tilings(target, product)
    return [tiling for kind in kinds for tiling in rank_tilings(b, kind, product)]


def matvec_tilings(target: Target, product: Product) -> list[Tiling]:
    """Return those of `matvec.comp`, if it applies. An invocation makes about four loads a row."""
    per_load = 16 // product.right.dtype.itemsize
    is_aligned = moves_in(per_load, product.left) and moves_in(per_load, product.right)
    if product.image or not is_aligned or product.k < 32 * per_load:
        return []
    if "subgroup_arithmetic" not in target.features:
        return []
    rows, lanes = power_of_two(product.m), target.limits.subgroup_sizes[0]
    most = min(256, target.limits.invocations, 128 * lanes)  # so that the sums fit 16 KiB
    best = min(max(power_of_two(product.k // per_load) // 4, 32), most)
    return [
        Tiling(f"matvec-{size}", MATVEC, rows, 4, size, constants, terms_per_addition=size)
        for size in dict.fromkeys((best, min(2 * best, most)))
        for constants in [{"MOST_SUBGROUPS": ceil_div(size, lanes)}]
    ]


def vector_tilings(product: Product, teams: list[int], size: int) -> list[Tiling]:
    """Return one tiling of `vector.comp` for each size of team, in workgroups of `size` or more."""
    rows = power_of_two(product.m)
    return [
        Tiling(f"vector-{t}", VECTOR, rows, 4 * max(size, t) // t, max(size, t), {"TEAM": t})
        for t in teams
    ]


def _tiled_tilings(target: Target, product: Product) -> list[Tiling]:
    """Return those of `tiled.comp` that fit the device."""
    layout = {
        "A_ALONG_K": product.left.strides[-1] == 1,
        "B_ALONG_K": product.right.strides[-1] == 1,
        "PARTIAL_K_TILE": product.k % 16 > 0,
    }
    tilings, limits = [], target.limits
    for rows, columns, thread_rows, thread_vec4s in _TILED_SHAPES:
        invocations = rows // thread_rows * (columns // (4 * thread_vec4s))
        shared_bytes = 64 * (rows + columns + 12)
        spills = thread_rows * thread_vec4s >= 16 and target.registers < 136  # 64 sums need those
        if not spills and invocations <= limits.invocations and shared_bytes <= limits.shared_bytes:
            constants = {"ROWS": thread_rows, "COLUMN_VEC4S": thread_vec4s, **layout}
            name = f"tiled-{rows}x{columns}"
            tilings.append(Tiling(name, TILED, rows, columns, invocations, constants))
    return tilings


def rank_tilings(b: Builder, tilings: list[Tiling], product: Product) -> list[Tiling]:
    """Sort tilings by estimated cost, and drop the hopeless ones unless they are asked for.

    Large tiles reuse operands best, but pad more and may leave compute units idle.
    """
    target = b.target

    def cost(tiling: Tiling) -> float:
        per_tile = tiling.rows * tiling.columns + 32 * (tiling.rows + tiling.columns)
        count = tiling.busy(product)
        if _needs_split_k(target, count, product.k):  # the merge costs a quarter more
            return 1.25 * max(count, target.saturation * _SHORTEST_SPLIT / product.k) * per_tile
        return max(count, target.saturation) * per_tile

    ranked = sorted(tilings, key=cost)
    return [t for t in ranked if cost(t) <= 4 * cost(ranked[0]) or b.is_asked_for(t.name)]


def _needs_split_k(target: Target, tiles: int, k: int) -> bool:
    """Whether the tiles leave half of the device idle, and the sum is long enough to be split."""
    return 2 * tiles <= target.saturation and k >= 1024


def _count_splits(b: Builder, key: str, product: Product, tiling: Tiling) -> int:
    """Choose how often to split k: enough to bound the sum's error, or to fill the device too."""
    target, k, tiles = b.target, product.k, tiling.busy(product)
    room = target.limits.storage_range // (4 * product.y.size)
    longest = LONGEST_CHAIN * tiling.terms_per_addition
    needed = max(min(ceil_div(k, longest), room), ceil_div(k, 2 * target.loop_cap))
    useful = min(2 * target.saturation // tiles, k // _SHORTEST_SPLIT, room, 64)
    if useful <= needed:
        return needed
    options = ["many", "few"] if _needs_split_k(target, tiles, k) else ["few", "many"]
    return useful if b.choose(f"{key}-splits", options) == "many" else needed


def _merge(b: Builder, partial: Layout, splits: int, product: Product) -> None:
    """Add up the splits' partial sums into y, and apply the epilogue."""
    y, epilogue = product.y, product.epilogue
    _, inner, m, n = y.shape
    vec4s, size = math.prod(y.shape[:-1]) * ceil_div(n, 4), b.group_size()
    push = {"vec4s": vec4s, "m": m, "n": n, "splits": splits, "split_size": y.size}
    b.dispatch(
        MERGE,
        ceil_div(vec4s, size),
        {"partial": partial, "y": y, **epilogue.buffers()},
        {**push, "inner_batches": inner, **named_strides("y", y.strides)},
        {"GROUP_SIZE": size, "BY_GROUP": product.by_group, **epilogue.constants(product.by_row)},
    )

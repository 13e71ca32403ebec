"""The GEMM kernels for GPUs, and which suits a target and a product best."""

from dataclasses import replace

from lapilli.base.integers import ceil_div, power_of_two
from lapilli.engine.lowering.builder import Builder, moves_in
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.target import Target
from lapilli.ops.linear import cooperative
from lapilli.ops.linear.tiling import Product, Tiling
from lapilli.ops.overrides import Overridable

TILED = Kernel("gemm/tiled", "linear/tiled.comp")
VECTOR = Kernel("gemm/vector", "linear/vector.comp")
MATVEC = Kernel("gemm/matvec", "linear/matvec.comp")
VECTOR_ROWS = 8
SHORTEST_SPLIT = 256
# Tile rows and columns, then an invocation's rows and quads of columns.
_SHARED_TILES = ((128, 128, 8, 2), (128, 64, 8, 1), (64, 64, 4, 1), (32, 32, 4, 1))


@Overridable
def candidates(b: Builder, product: Product) -> list[Tiling]:
    """The default first."""
    shared = in_shared_memory(b, product)
    if not has_few_rows(product) or product.windows:
        return shared
    teams = [1, 64]
    if product.right.strides[-1] == 1 and product.k >= 64:
        teams = [64, 16, 1] if product.k >= 1024 else [16, 64, 1]
    return [*in_subgroups(b.target, product), *by_vectors(product, teams, 64), shared[-1]]


def has_few_rows(product: Product) -> bool:
    """Whether a matrix-vector kernel suits. A grouped product's m is a mean, which many exceed."""
    return product.m <= (1 if product.is_grouped else VECTOR_ROWS)


def in_shared_memory(b: Builder, product: Product, reserved: int = 0) -> list[Tiling]:
    """Return the tilings that stage their operands, and leave `reserved` shared bytes free."""
    if product.image:
        return []
    limits = replace(b.target.limits, shared_bytes=b.target.limits.shared_bytes - reserved)
    target = replace(b.target, limits=limits)
    found = cooperative.tilings(target, product), _tiled(target, product)
    return [tiling for kind in found for tiling in _ranked(b, kind, product)]


def in_subgroups(target: Target, product: Product) -> list[Tiling]:
    """For few rows of many aligned terms. An invocation takes about four pieces of each."""
    piece = 16 // product.right.dtype.itemsize
    whole = not product.image and moves_in(piece, product.left) and moves_in(piece, product.right)
    if not (whole and "subgroup_arithmetic" in target.features) or product.k < 32 * piece:
        return []
    rows, limits = power_of_two(product.m), target.limits
    least = limits.subgroup_sizes[0]
    most = min(256, limits.invocations, 128 * least)  # so that the subgroups' sums fit 16 KiB
    best = min(max(power_of_two(product.k // piece) // 4, 32), most)
    sizes = dict.fromkeys((best, min(2 * best, most)))
    return [
        Tiling(f"matvec-{size}", MATVEC, rows, 4, size, {"MOST_SUBGROUPS": ceil_div(size, least)})
        for size in sizes
    ]


def by_vectors(product: Product, teams: list[int], size: int) -> list[Tiling]:
    """For few rows: one for each size of team, in workgroups of at least `size`."""
    rows = power_of_two(product.m)
    return [
        Tiling(f"vector-{t}", VECTOR, rows, 4 * max(size, t) // t, max(size, t), {"TEAM": t})
        for t in teams
    ]


def is_starved(target: Target, tiles: int, k: int) -> bool:
    """Whether so few tiles of so long a sum are best cut along it."""
    return 2 * tiles <= target.saturation and k >= 1024


def _staging(product: Product) -> dict[str, int]:
    along = {
        "A_ALONG_K": product.left.strides[-1] == 1,
        "B_ALONG_K": product.right.strides[-1] == 1,
    }
    return {**along, "RAGGED": product.k % 16 > 0}


def _ranked(b: Builder, found: list[Tiling], product: Product) -> list[Tiling]:
    """Sort tilings by estimated cost, and drop the hopeless ones unless they are asked for.

    Large tiles reuse operands best, but pad more and may leave compute units idle.
    """
    target = b.target

    def cost(tiling: Tiling) -> float:
        step = tiling.rows * tiling.columns + 32 * (tiling.rows + tiling.columns)
        count = tiling.count(product)
        if is_starved(target, count, product.k):  # the sum will be split, and must then be merged
            return 1.25 * max(count, target.saturation * SHORTEST_SPLIT / product.k) * step
        return max(count, target.saturation) * step

    ranked = sorted(found, key=cost)
    return [t for t in ranked if cost(t) <= 4 * cost(ranked[0]) or b.is_asked_for(t.name)]


def _tiled(target: Target, product: Product) -> list[Tiling]:
    found = []
    for rows, columns, own_rows, own_quads in _SHARED_TILES:
        invocations = rows // own_rows * (columns // (4 * own_quads))
        shared_bytes = 64 * (rows + columns + 12)
        roomy = own_rows * own_quads < 16 or target.registers >= 136  # which 64 sums take
        limits = target.limits
        if roomy and invocations <= limits.invocations and shared_bytes <= limits.shared_bytes:
            constants = {"ROWS": own_rows, "COLUMN_QUADS": own_quads, **_staging(product)}
            name = f"tiled-{rows}x{columns}"
            found.append(Tiling(name, TILED, rows, columns, invocations, constants))
    return found

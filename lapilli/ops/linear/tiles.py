"""The GEMM kernels for GPUs, and which suits a target and a product best."""

from lapilli.base.integers import power_of_two
from lapilli.engine.dtypes import FLOAT16
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.target import Target
from lapilli.ops.linear.tiling import Product, Tiling
from lapilli.ops.overrides import Overridable

TILED = Kernel("gemm/tiled", "linear/tiled.comp")
VECTOR = Kernel("gemm/vector", "linear/vector.comp")
COOPERATIVE = Kernel("gemm/cooperative", "linear/cooperative.comp")
VECTOR_ROWS = 8
# Tile rows and columns, then an invocation's rows and quads of columns.
_SHARED_TILES = ((128, 128, 8, 2), (128, 64, 8, 1), (64, 64, 4, 1), (32, 32, 4, 1))


@Overridable
def candidates(b: Builder, product: Product) -> list[Tiling]:
    """The default first."""
    shared = in_shared_memory(b.target, product)
    if product.m > VECTOR_ROWS:
        return shared
    teams = [1, 64]
    if product.right.strides[-1] == 1 and product.k >= 64:
        teams = [64, 16, 1] if product.k >= 1024 else [16, 64, 1]
    return [*by_vectors(product, teams, 64), shared[-1]]


def in_shared_memory(target: Target, product: Product) -> list[Tiling]:
    return _cooperative(target, product) + _tiled(target, product)


def by_vectors(product: Product, teams: list[int], size: int) -> list[Tiling]:
    """For few rows: one for each size of team, in workgroups of at least `size`."""
    rows = power_of_two(product.m)
    return [
        Tiling(f"vector-{t}", VECTOR, rows, 4 * max(size, t) // t, max(size, t), {"TEAM": t})
        for t in teams
    ]


def _staging(product: Product) -> dict[str, int]:
    return {"A_ALONG_K": product.left.strides[-1] == 1, "B_ALONG_K": product.right.strides[-1] == 1}


def _ranked(found: list[Tiling], target: Target, product: Product) -> list[Tiling]:
    """Large tiles reuse operands best, but pad more and may leave compute units idle."""

    def cost(tiling: Tiling) -> float:
        step = tiling.rows * tiling.columns + 32 * (tiling.rows + tiling.columns)
        return max(tiling.count(product), target.saturation) * step

    ranked = sorted(found, key=cost)
    return [tiling for tiling in ranked if cost(tiling) <= 4 * cost(ranked[0])]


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
    return _ranked(found, target, product)


def _cooperative(target: Target, product: Product) -> list[Tiling]:
    shapes = [
        (m, n, k)
        for m, n, k in target.limits.cooperative_shapes
        if 32 % m == 0 and 32 % n == 0 and 32 % k == 0 and n % 4 == 0
    ]
    float16 = product.left.dtype == product.right.dtype == FLOAT16
    if not (float16 and shapes and "cooperative_matrix" in target.features):
        return []
    m, n, k = shapes[0]
    lanes = target.lanes
    constants = {"MATRIX_M": m, "MATRIX_N": n, "MATRIX_K": k, **_staging(product)}
    found = [
        Tiling(f"cooperative-{side}", COOPERATIVE, side, side, 4 * lanes, constants, {}, lanes)
        for side in (128, 64, 32)
        if side // 2 % max(m, n) == 0
        and (side * side <= 512 * lanes or lanes <= 8)  # 128 sums to a lane; a CPU spills cheaply
        and 160 * side + 16 * m * n <= target.limits.shared_bytes
    ]
    return _ranked(found, target, product)

"""A software driver's GEMM kernels: no barriers, and sums that stay in registers."""

import math
from collections.abc import Mapping
from dataclasses import replace

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder, moves_in_quads
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.target import Target
from lapilli.ops.elementwise import strided
from lapilli.ops.linear import gemm
from lapilli.ops.linear.tiling import Product, Tiling, dispatch_tiles
from lapilli.ops.software import strips
from lapilli.ops.software.lanes import (
    address_lanes,
    few_registers,
    is_addressable,
    shuffle_lanes,
)

REGISTER = Kernel("gemm/register", "software/gemm_register.comp")
PANEL = Kernel("gemm/panel", "software/gemm_panel.comp")
DOTS = Kernel("gemm/dots", "software/gemm_dots.comp")
# The driver may take seconds over a kernel, so only products of many terms get special ones.
_PANEL_OFFERED, _LARGE = 2**19, 2**22


@gemm.candidates.on_processors
def _candidates(b: Builder, product: Product) -> list[Tiling]:
    target = b.target
    shared = gemm.shared_memory_tilings(b, product)
    if product.windows or product.by_group:
        return shared
    if product.m <= gemm.VECTOR_ROWS:
        vectors = gemm.vector_tilings(product, [1, 64], shuffle_lanes(target) or 8)
        found = [
            *_dots(target, product),
            *vectors,
            *gemm.matvec_tilings(target, product)[:1],
            *shared[-1:],
        ]
    else:
        register, panels = _register(target, product), _panels(target, product)
        large = product.terms >= _LARGE and (product.by_row or product.m >= 32)
        found = (
            panels + register if large and few_registers(target) else register + panels
        ) + shared
    return found if product.image or product.is_grouped else strips.among(b, found, product)


def _dots(target: Target, product: Product) -> list[Tiling]:
    lanes = address_lanes(target)
    plain = not product.image and is_addressable(product.left) and is_addressable(product.right)
    if not (lanes and plain) or product.m > 2 or product.k < 64 or product.k % lanes:
        return []
    depth = math.gcd(product.k // lanes, 16)
    return [Tiling("dots", DOTS, product.m, 4, lanes, {"DEPTH": depth}, {}, lanes, depth * lanes)]


def _register(target: Target, product: Product) -> list[Tiling]:
    lanes = shuffle_lanes(target)
    if not lanes:
        return [Tiling("register-8x4", REGISTER, 8, 32, 8, run=_in_registers)]
    large = product.terms >= _LARGE

    def fitted(most: int) -> int:
        """Rows that share m out evenly, where that gains enough to compile another kernel."""
        even = ceil_div(product.m, ceil_div(product.m, most))
        return aligned(even, 4) if large and product.m <= 4 * most else most

    shapes = dict.fromkeys((fitted(rows), n) for rows, n in ((16, 4), (32, 4), (64, 4), (32, 8)))
    defines = {"SUBGROUP_SHUFFLE": "1"}
    found = [
        Tiling(
            f"register-{rows}x{columns}",
            REGISTER,
            rows,
            columns * lanes,
            lanes,
            {},
            defines,
            lanes,
            run=_in_registers,
        )
        for rows, columns in shapes
    ]

    def cost(tiling: Tiling) -> float:
        # One load of a vector takes a software driver about as long as 20 multiply-adds.
        loads = (aligned(tiling.rows, lanes) + tiling.columns) / lanes
        sums = tiling.rows * tiling.columns / lanes
        spills = 1.6 if sums > 64 and few_registers(target) else 1
        return max(tiling.count(product), 2) * (20 * loads + sums) * spills

    return sorted(found, key=cost)[: 4 if large else 1]


def _panels(target: Target, product: Product) -> list[Tiling]:
    lanes = shuffle_lanes(target)
    held, streamed = (product.m, product.n) if product.by_row else (product.n, product.m)
    fast = target.processor is not None and target.processor.fast_panels
    if not (fast and lanes) or product.is_grouped or (product.by_row and held % 4):
        return []
    width = 8 * lanes
    fills = held >= 0.5 * width and streamed >= 16 and 32 <= product.k <= target.loop_cap // 4
    if not fills or product.terms < _PANEL_OFFERED:
        return []
    length = min(target.limits.shared_bytes // (4 * width), 128)
    rows, columns = (width, length) if product.by_row else (length, width)
    return [
        Tiling(
            "panel",
            PANEL,
            rows,
            columns,
            lanes,
            {"HOLD_A": product.by_row},
            {},
            lanes,
            run=_in_panels,
        )
    ]


def _in_registers(b: Builder, tiling: Tiling, product: Product, push: Mapping[str, int]) -> None:
    # Each column of tiles reads a transposed left operand again, an element at a time.
    left, is_wide = product.left, product.n >= 4 * tiling.columns and product.terms >= _LARGE
    if (
        is_wide
        and left.strides[-1] != 1
        and strips.fits(b.target, (*left.shape[:3], product.k + 3))
    ):
        product = replace(product, left=_in_quads(b, left))
    across = product.right.move_last(-2)
    if product.image or not moves_in_quads(across):
        dispatch_tiles(b, tiling, product, push)
    else:
        constants = {**tiling.constants, "B_ALONG_N": True}
        dispatch_tiles(b, replace(tiling, constants=constants), product, push, {"b": across})


def _in_panels(b: Builder, tiling: Tiling, product: Product, push: Mapping[str, int]) -> None:
    if product.by_row:
        results = product.epilogue.results_along(product.y, -2)
        dispatch_tiles(b, tiling, replace(product, left=_in_quads(b, product.left)), push, results)
    else:
        dispatch_tiles(b, tiling, replace(product, right=_in_quads(b, product.right)), push)


def _in_quads(b: Builder, view: Layout) -> Layout:
    """The operand with rows of contiguous, aligned quads: if need be a copy, ending in zeros."""
    if moves_in_quads(view):
        return view
    return strided.padded(b, view, aligned(view.shape[-1], 4), view.dtype)

"""A software driver's products with quantised weights: whole rows to an invocation, or a copy."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lapilli.base.integers import power_of_two
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops.experts.lowering import matvec_forms
from lapilli.ops.fused import projections
from lapilli.ops.linear.gemm import VECTOR_ROWS, gemm
from lapilli.ops.linear.tiling import Product, Tiling
from lapilli.ops.quantized import backward, integer_matvec, transposed, unpack
from lapilli.ops.quantized import gemm as quantized
from lapilli.ops.software.lanes import address_lanes, shuffle_lanes

MATVEC = Kernel("quantized/addressed", "software/quantized_matvec.comp")
PROJECTIONS = Kernel("quantized/addressed_projections", "software/projections.comp")
TRANSPOSED = Kernel("quantized/transposed", "software/quantized_transposed.comp")
_LANES = 8  # of software/dots.glsl
_UNPACKED_WEIGHTS = 2**20  # at a time, which stay in the processor's caches


@unpack.runs.on_processors
def _runs(b: Builder) -> tuple[int, int]:
    return 4, 6


@quantized.matvec_tilings.on_processors
def _matvec_tilings(b: Builder, m: int, k: int) -> list[Tiling]:
    """Alone, all lanes read the same x, which takes no gather."""
    size, rows = shuffle_lanes(b.target) or 8, min(m, 4)
    constants = {"ROWS": rows, "TEAM": 1, "RUN_WORDS": 4}
    alone = Tiling(
        "matvec-alone",
        quantized.MATVEC,
        rows,
        4 * size,
        size,
        constants,
        convert_left=quantized.left_in_vec4s,
    )
    found = [alone, *quantized.matvec_tilings.usual(b, min(m, 2), k)]
    if address_lanes(b.target) != _LANES:
        return found
    # Only the experts of a prompt bring more rows. There the loads of x cost more than the spills.
    columns = 16 if m > VECTOR_ROWS else 16 // power_of_two(rows)
    constants = {"ROWS": rows, "COLUMNS": columns, "RUN_WORDS": 1}
    addressed = Tiling("matvec-addressed", MATVEC, rows, columns, _LANES, constants, {}, _LANES)
    return [replace(addressed, convert_left=quantized.left_in_vec4s), *found]


@integer_matvec.tilings.on_processors
def _integer_matvec_tilings(b: Builder, /, *operands: Any, **sizes: Any) -> list[Tiling]:
    """A software driver gains nothing by integer dot products."""
    return []


@projections.forms.on_processors
def _forms(b: Builder, m: int, k: int) -> list[Tiling]:
    kernels = {MATVEC: PROJECTIONS, quantized.MATVEC: projections.KERNEL}
    return [
        replace(tiling, kernel=kernels[tiling.kernel])
        for tiling in quantized.matvec_tilings(b, m, k)
    ]


@matvec_forms.on_processors
def _expert_forms(b: Builder, length: int) -> list[Tiling]:
    """A software driver always groups the pairs, so that its own kernels can take them."""
    return []


@quantized.candidates.on_processors
def _candidates(b: Builder, product: Product, format: str) -> list[Tiling]:
    usual = quantized.candidates.usual(b, product, format)
    if product.is_grouped:  # to unpack every expert would cost more than its few rows' products
        forms = quantized.matvec_tilings(b, product.m, product.k)
        return [*(quantized.for_formats(b, form, format) for form in forms), *usual]
    if product.m <= VECTOR_ROWS:
        return usual
    run = partial(_unpacked, format)
    # As one tile that cannot be split, it leaves all that to the products of its parts.
    return [Tiling("unpacked", unpack.KERNEL, 1, 1, 1, split_at=product.k, run=run), *usual]


def _unpacked_rows(width: int) -> int:
    return max(_UNPACKED_WEIGHTS // width // 32, 1) * 32


def _unpacked(
    format: str, b: Builder, tiling: Tiling, product: Product, push: Mapping[str, int]
) -> None:
    most = min(_unpacked_rows(product.k), product.n)
    weights = b.temporary((1, 1, most, product.k))
    for start in range(0, product.n, most):
        count = min(most, product.n - start)
        rows, y = weights.narrow(2, 0, count), product.y.narrow(3, start, count).move_last(2)
        unpack.unpack(b, product.right.narrow(2, start, count).select((0, 0)), rows, format)
        finish = product.epilogue.for_features(start, count).for_view(y, product.y.offset)
        # With the weight on the left, it is the few rows of x that get repacked.
        gemm(b, Product(rows, product.left, y, finish, by_row=True))


@transposed.candidates.on_processors
def _transposed_candidates(b: Builder, product: Product, format: str) -> list[Tiling]:
    size, rows = shuffle_lanes(b.target) or 8, min(power_of_two(product.m), 4)
    alone = Tiling("transposed-alone", TRANSPOSED, rows, 16 * size, size, {"RUN_WORDS": 4})
    usual = transposed.candidates.usual(b, product, format)
    return [quantized.for_formats(b, alone, format), *usual]


@backward.multiply.on_processors
def _multiply_transposed(b: Builder, product: Product, format: str) -> None:
    if product.m <= VECTOR_ROWS or b.choose("weight", ["unpacked", "quantized"]) == "quantized":
        backward.multiply.usual(b, product, format)
        return
    most = min(_unpacked_rows(product.n), product.k)
    weights = b.temporary((1, 1, most, product.n))
    for slab in backward.slabs(b, product, most):
        unpacked = weights.narrow(2, 0, slab.k)
        unpack.unpack(b, slab.right.select((0, 0)), unpacked, format)
        gemm(b, replace(slab, right=unpacked.move_last(2)))

"""The GEMM that reads through buffer addresses, and the layouts in which it wants its operands."""

import math
from collections.abc import Mapping

import numpy as np

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.dtypes import FLOAT16, FLOAT32
from lapilli.engine.layout import Layout, Shape
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.target import Target
from lapilli.ops.elementwise import strided
from lapilli.ops.linear.epilogue import Epilogue
from lapilli.ops.linear.gemm import VECTOR_ROWS
from lapilli.ops.linear.tiling import Product, Tiling
from lapilli.ops.software.lanes import (
    address_lanes,
    addressable,
    few_registers,
)

STRIPS = Kernel("gemm/strips", "software/gemm_strips.comp")
PACK = Kernel("gemm/pack", "software/gemm_pack.comp")
WORTHWHILE = 2**18  # terms; a smaller product does not repay the copies' dispatches
DEEPEST = 40  # steps in a round; the driver's time to compile grows faster than the code
_NO_WINDOW = dict.fromkeys(
    ("out_width", "a_line", "run", "runs_across", "run_down", "run_across"), 0
)
_CACHED_FLOATS = 2**16  # of a's rows, which stay in the second-level cache while the strips pass
_WIDENING_ROWS = 256  # for which float16 strips are converted once, and not for every few rows
_REPAYING_ROWS = 32  # for which a repack of b in every call pays


def tilings(target: Target, m: int, n: int, k: int) -> list[Tiling]:
    """The kernel's forms, the better first, or none if the device cannot run it.

    The sums of 6 rows by 2 vectors fit 16 registers. Those of 4 by 4 need 32, and fewer loads.
    """
    lanes = address_lanes(target)
    if not lanes:
        return []
    # The driver deals out workgroups in equal runs, so the tiles are made equally long.
    length = ceil_div(m, ceil_div(m, min(max(_CACHED_FLOATS // k, 24), 192)))
    found = []
    for rows, vectors in ((6, 2), (4, 4)):
        constants = {"ROWS": min(rows, aligned(m, 2)), "VECTORS": vectors}
        shape = (aligned(length, rows), vectors * lanes, lanes)
        found.append(
            Tiling(f"strips-{rows}x{vectors}", STRIPS, *shape, constants, {}, lanes, run=_in_strips)
        )
    narrow, wide = (aligned(n, tiling.columns) for tiling in found)
    return found if few_registers(target) or wide > 1.15 * narrow else found[::-1]


def fits(target: Target, *shapes: Shape) -> bool:
    """Whether float32 copies of these shapes can be bound."""
    return all(4 * math.prod(shape) <= target.limits.storage_range for shape in shapes)


def among(b: Builder, others: list[Tiling], product: Product) -> list[Tiling]:
    """The candidates with this kernel added, if it applies: first where it is the fastest."""
    target, left, right = b.target, product.left, product.right
    keep = product.keep and b.keeps(right)
    k = _padded(product.k)
    rows, lines = strided.distinct(left, 3).shape[:3], strided.distinct(right, 2).shape[:2]
    own = [
        tiling
        for tiling in tilings(target, product.m, product.n, k)
        if fits(target, (*rows, k), (*lines, aligned(product.n, tiling.columns), k))
    ]
    repacks = not keep and not any(_is_strip(right, tiling.columns) for tiling in own)
    enough = product.m >= _REPAYING_ROWS if repacks else product.m > VECTOR_ROWS
    return own + others if enough and product.terms >= WORTHWHILE else others + own


def _in_strips(b: Builder, tiling: Tiling, product: Product, push: Mapping[str, int]) -> None:
    k, right, epilogue = _padded(product.k), product.right, product.epilogue
    left = addressable(b, product.left, k)
    if _is_strip(right, tiling.columns):
        strips = right.move_last(2).select(np.s_[:, :, None])
    else:
        untapped = strided.distinct(right, 2).select(np.s_[:, :, :, None, None])
        strips = pack(b, untapped, k, tiling.columns, keep=product.keep)
    own = {"k": k, "inner_features": product.m * product.by_row, "a_row": left.strides[2]}
    constants = {"DEPTH": _depth(k), **epilogue.constants(product.by_row)}
    dispatch(b, tiling, left, strips, product.y, epilogue, {**push, **own, **_NO_WINDOW}, constants)


def pack(b: Builder, right: Layout, length: int, columns: int, *, keep: bool) -> Layout:
    """[p, q, j, tap, tap, k] as [p, q, strip, tap, tap, k, j], with `length` steps of k.

    Zeros fill what is left. Strips that are kept have the same type, and the others float32.
    """
    outer, inner, n, *taps, k = right.shape
    shape = (outer, inner, ceil_div(n, columns), *taps, length, columns)
    along_k, size = abs(right.strides[-1]) < abs(right.strides[2]), b.target.limits.subgroup_size
    across, down = (1, 32) if along_k else (8, 4)
    tiles = ceil_div(aligned(n, columns), 4 * size * across) * ceil_div(length, 4 * down)

    def fill(strips: Layout) -> None:
        push = {"n": n, "k": k, "padded_k": length, "y_strip": strips.strides[2]}
        push |= {"x_row": right.strides[2], "x_step": right.strides[-1]}
        for number, axis in enumerate((0, 1, 3, 4)):
            push |= {
                f"x_step{number}": right.strides[axis],
                f"y_step{number}": strips.strides[axis],
            }
            push |= {f"size{number}": right.shape[axis]} if number else {}
        b.dispatch(
            PACK,
            outer * inner * math.prod(taps) * tiles,
            {"x": right if along_k else right.move_last(2), "y": strips},
            push,
            {
                "GROUP_SIZE": size,
                "WIDTH": columns,
                "ALONG_K": along_k,
                "ACROSS": across,
                "DOWN": down,
            },
        )

    if keep and b.keeps(right):
        return b.packed("strips", [right], shape, right.dtype, fill)
    strips = b.temporary(shape)
    fill(strips)
    return strips


def dispatch(
    b: Builder,
    tiling: Tiling,
    a: Layout,
    strips: Layout,
    y: Layout,
    epilogue: Epilogue,
    push: Mapping[str, int],
    constants: Mapping[str, int],
) -> None:
    """Add what follows from the operands to the push constants and constants, and dispatch."""
    m, batches = push["m"], a.shape[:2]
    if strips.dtype == FLOAT16 and m >= _WIDENING_ROWS:
        narrow, strips = strips, b.temporary(strips.shape)
        strided.copy(b, narrow, strips)
    strips = strips.broadcast_to((*batches, *strips.shape[2:]))
    own = dict(zip(("a_outer", "a_inner"), a.strides, strict=False))
    own |= dict(zip(("b_outer", "b_inner", "b_strip"), strips.strides, strict=False))
    b.dispatch(
        STRIPS,
        math.prod(strips.shape[:3]) * ceil_div(m, tiling.rows) * push["splits"],
        {"a": a, "b": strips, "y": y, **epilogue.buffers()},
        {**push, **own, "tile_rows": tiling.rows},
        {"GROUP_SIZE": tiling.invocations, **tiling.constants, **constants},
        flops=2.0 * math.prod(batches) * m * push["n"] * push["k"],
        subgroup_size=tiling.subgroup_size,
    )


def _is_strip(right: Layout, columns: int) -> bool:
    """Whether each batch of b is one strip as it lies."""
    n, k = right.shape[2:]
    laid_out = n == columns and right.strides[2:] == (1, columns)
    return laid_out and right.dtype == FLOAT32 and k == _padded(k)


def _padded(k: int) -> int:
    return aligned(k, 8 if k <= 32 else 16)


def _depth(k: int) -> int:
    """It divides 32 wherever the sum is long enough to be split at multiples of that."""
    return k if k <= 32 else math.gcd(k, 32)

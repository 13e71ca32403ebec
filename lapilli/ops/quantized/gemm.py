"""The GEMM kernels for a quantised weight, and which of them suit a device and a product.

A few rows take a matrix-vector kernel. More rows take a float GEMM that dequantises the weight as
it stages it, or else integer dot products with rows that have been rounded to 8 bits.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from lapilli.base.integers import ceil_div, power_of_two
from lapilli.engine.dtypes import FLOAT16, INT32
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder, moves_in, moves_in_quads
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops.elementwise import strided
from lapilli.ops.linear import cooperative
from lapilli.ops.linear.gemm import has_few_rows, rank_tilings, shared_memory_tilings
from lapilli.ops.linear.tiling import Product, Tiling, dispatch_tiles
from lapilli.ops.overrides import Overridable
from lapilli.ops.quantized import integer_matvec
from lapilli.ops.quantized.code_books import shared_bytes
from lapilli.ops.quantized.formats import GROUP, kernel_settings

MATVEC = Kernel("quantized/matvec")
TO_BYTES, INTEGER_DOTS = Kernel("quantized/to_bytes"), Kernel("quantized/integer_dots")
_GROUP_WORDS = 12  # of a group that `to_bytes.comp` has rounded
# Each has a tile's rows and columns, and its invocations, which keep up to 8 x 4 sums.
_INTEGER_SHAPES = ((128, 64, 256), (64, 64, 256), (32, 64, 128), (16, 64, 64))
# On Intel the other three spill, and 32 x 32 takes more instructions than half of 64 x 64.
_INTEGER_SHAPES_IN_FEW_REGISTERS = ((64, 64, 256), (16, 32, 64))
_INTEGER_STEP = 64  # TILE_K in `integer_dots.comp`


class RmsNorm(NamedTuple):
    weight: Layout | None
    eps: float


@Overridable
def candidates(b: Builder, product: Product, format: str) -> list[Tiling]:
    """Return the tilings for a weight in this format, the default first."""
    on_matrices, plain = dequantizing_tilings(b, product, format)
    if has_few_rows(product):
        floats = matvec_tilings(b, product.m, product.k)
        tilings = [
            *_integer_matvec_tilings(b, product, format),
            *floats,
            [*on_matrices, *plain][-1],
        ]
    else:
        integers = _integer_tilings(b, product, format)
        if on_matrices:  # the best tile tells the tuner whether integers can win at all
            integers = [t for t in integers if t is integers[0] or b.is_asked_for(t.name)]
        tilings = [*on_matrices, *integers, *plain]
    return [for_formats(b, tiling, format) for tiling in tilings]


def for_formats(b: Builder, tiling: Tiling, *formats: str) -> Tiling:
    """Specialise a tiling for its weights' formats. A weight that is not quantised has none."""
    constants, defines = kernel_settings(b.target, *formats)
    return replace(
        tiling, constants={**tiling.constants, **constants}, defines={**tiling.defines, **defines}
    )


@Overridable
def matvec_tilings(b: Builder, m: int, k: int) -> list[Tiling]:
    """Return the matrix-vector tilings that keep x in floats, one for each length of run.

    An invocation's registers hold a run of each row of x, so more rows take shorter runs.
    """
    defines = {"SUBGROUP_ARITHMETIC": "1"} if "subgroup_arithmetic" in b.target.features else {}
    rows, tilings = min(power_of_two(m), 8 if b.target.registers > 128 else 4), []  # or it spills
    runs, largest_team = ((2, 4), 256) if rows <= 2 else ((1,), 64)  # the sums take 8 KiB at most
    for words in runs:
        team = min(max(power_of_two(k // (8 * words)) // 4, 32), b.group_size(largest_team))
        constants = {"ROWS": rows, "TEAM": team, "RUN_WORDS": words}
        form = (MATVEC, rows, 4, team, constants, defines)
        name = f"matvec-{8 * words}"
        tilings.append(Tiling(name, *form, terms_per_addition=team, convert_left=left_in_vec4s))
    return tilings


def _integer_matvec_tilings(b: Builder, product: Product, format: str) -> list[Tiling]:
    if product.is_grouped or not product.round_inputs:
        return []
    tilings = integer_matvec.tilings(b, MATVEC, [format], m=product.m, k=product.k, n=product.n)
    return [replace(tiling, convert_left=_left_for_integer_matvec) for tiling in tilings]


def _left_for_integer_matvec(b: Builder, tiling: Tiling, product: Product) -> Layout:
    integer_matvec.declare(b, tiling)
    x = in_vec4s(b, product.left)
    return integer_matvec.preround(b, tiling, x) if integer_matvec.is_prerounded(tiling) else x


def in_vec4s(b: Builder, x: Layout) -> Layout:
    """Return x if its rows can be loaded four elements at a time, and else a copy that can."""
    return x if moves_in_quads(x) else strided.padded(b, x, x.shape[-1], x.dtype)


def left_in_vec4s(b: Builder, tiling: Tiling, product: Product) -> Layout:
    return in_vec4s(b, product.left)


def dequantizing_tilings(
    b: Builder, product: Product, format: str
) -> tuple[list[Tiling], list[Tiling]]:
    """Return the cooperative and the plain tilings that a float16 weight would get."""
    dense = Layout((1, 1, product.n, product.k), (0, 0, 0, 1), 0, FLOAT16)
    on_matrices, plain = [], []
    for tiling in shared_memory_tilings(b, replace(product, right=dense), shared_bytes(format)):
        is_cooperative = tiling.kernel is cooperative.COOPERATIVE
        run_words = 1
        if is_cooperative:  # a run is 16 weights, unless a step has only 8 for each invocation
            run_words = min(4, tiling.columns * GROUP // tiling.invocations // 4)
        constants = {**tiling.constants, "RUN_WORDS": run_words}
        defines = {**tiling.defines, "QUANTIZED": "1"}
        quantized = replace(tiling, constants=constants, defines=defines)
        if is_cooperative:
            # The bound on rounding the operands to 16 bits covers a sum that is twice as long.
            quantized = replace(quantized, terms_per_addition=2)
            on_matrices.append(replace(quantized, convert_left=_to_float16, run=_run_cooperative))
        else:
            plain.append(quantized)
    return on_matrices, plain


def _to_float16(b: Builder, tiling: Tiling, product: Product) -> Layout:
    b.declare(matrix_units=FLOAT16.name, rounded=FLOAT16.name)
    return cooperative.in_vec8s(b, product.left, FLOAT16, keep=False)


def _run_cooperative(b: Builder, tiling: Tiling, product: Product, push: Mapping[str, int]) -> None:
    along = {"A_ALONG_K": moves_in(cooperative.VEC8, product.left), "B_ALONG_K": True}
    constants = {**tiling.constants, **along, "PARTIAL_K_TILE": False}
    dispatch_tiles(b, replace(tiling, constants=constants), product, push)


def _integer_tilings(b: Builder, product: Product, format: str) -> list[Tiling]:
    """Return the tilings of `integer_dots.comp` that fit the device, the best first."""
    if "integer_dot" not in b.target.features or not product.round_inputs:
        return []
    limits, tilings = b.target.limits, []
    few_registers = cooperative.has_few_registers(b.target)
    defines = cooperative.prefetch_defines(b.target)
    shapes = _INTEGER_SHAPES_IN_FEW_REGISTERS if few_registers else _INTEGER_SHAPES
    for rows, columns, invocations in shapes:
        staged_bytes = 96 * (rows + columns + 4)  # a row has four runs, each with two factors
        fits = staged_bytes + shared_bytes(format) <= limits.shared_bytes
        if fits and invocations <= limits.invocations:
            tiling = Tiling(f"integer-{rows}x{columns}", INTEGER_DOTS, rows, columns, invocations)
            tiling = replace(tiling, defines=defines, split_at=_INTEGER_STEP, terms_per_addition=16)
            tilings.append(replace(tiling, convert_left=_left_in_bytes))
    return rank_tilings(b, tilings, product)


def _left_in_bytes(b: Builder, tiling: Tiling, product: Product) -> Layout:
    return to_bytes(b, product.left)


def to_bytes(b: Builder, x: Layout, norm: RmsNorm | None = None) -> Layout:
    """Round x `[1, 1, rows, k]`, or its norm, to 8 bits in groups of 32, much as ggml's Q8_1."""
    b.declare(integer_dots=8)
    rows, groups, size = x.shape[2], x.shape[3] // GROUP, b.group_size(64)
    rounded = b.temporary((1, 1, rows, _GROUP_WORDS * groups), INT32)
    push: dict[str, float] = {"count": rows * groups, "groups": groups}
    push |= {"x_row": x.strides[2], "x_step": x.strides[3], "eps": norm.eps if norm else 0.0}
    buffers = {"x": x, "y": rounded, "weight": strided.flat(b, norm.weight) if norm else None}
    workgroups = rows if norm else ceil_div(rows * groups, size)
    b.dispatch(TO_BYTES, workgroups, buffers, push, {"GROUP_SIZE": size, "NORMED": bool(norm)})
    return rounded

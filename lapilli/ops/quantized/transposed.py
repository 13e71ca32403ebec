"""The GEMM kernels for `grad @ weight`, whose sum runs over the rows of a quantised weight.

They are those that dequantise a weight as they stage it. A product's `right` is the weight as it
is stored, `[p, q, k, words]`. Cooperative matrices take the gradient in float16, with a scale for
each row, since its elements may lie far below that type's range.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lapilli.base.integers import aligned
from lapilli.engine.dtypes import FLOAT16, Array
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops.linear import cooperative
from lapilli.ops.linear.epilogue import Epilogue
from lapilli.ops.linear.tiling import Product, Tiling, dispatch_tiles
from lapilli.ops.overrides import Overridable
from lapilli.ops.quantized.code_books import shared_bytes
from lapilli.ops.quantized.gemm import dequantizing_tilings, for_formats

SCALE_ROWS = Kernel("quantized/scale_rows")


def row_scales(grad: Array) -> Array:
    """Return the power of two by which `scale_rows.comp` divides each row."""
    greatest = np.abs(grad).max(-1, keepdims=True, initial=2.0**-112)
    _, exponents = np.frexp(np.nan_to_num(greatest, nan=1, posinf=1))
    return np.asarray(np.ldexp(1.0, exponents - 15))


def with_scaled_left(b: Builder, product: Product) -> Product:
    """Return the product with its gradient in scaled float16, if matrix hardware is to take it."""
    grad = product.left
    may_round = product.round_inputs or grad.dtype == FLOAT16
    if not may_round or not cooperative.matrix_constants(b.target):
        return product
    if b.choose("gradient", ["scaled-float16", "unrounded"]) == "unrounded":
        return product
    b.declare(matrix_units=FLOAT16.name, rounded=FLOAT16.name)
    rows, width = grad.shape[2:]
    padded_width = aligned(width, cooperative.VEC8)
    halves, scales = b.temporary((1, 1, rows, padded_width), FLOAT16), b.temporary((rows,))
    push = {"width": width, "padded_width": padded_width}
    push |= {"x_row": grad.strides[2], "x_step": grad.strides[3]}
    buffers = {"x": grad, "y": halves, "scales": scales}
    b.dispatch(SCALE_ROWS, rows, buffers, push, {"GROUP_SIZE": b.group_size()})
    left = halves.narrow(3, 0, width)
    return replace(product, left=left, epilogue=Epilogue(scale=scales), by_row=True)


@Overridable
def candidates(b: Builder, product: Product, format: str) -> list[Tiling]:
    """Return the tilings for a product that `with_scaled_left` gave, the default first."""
    on_matrices, plain = dequantizing_tilings(b, product, format)
    if cooperative.has_few_registers(b.target):  # where the largest tiles would spill
        on_matrices = [tiling for tiling in on_matrices if tiling.columns < 128]
        if shared_bytes(format) or format == "q3_k":  # whose decoders need the most registers
            plain = [tiling for tiling in plain if tiling.rows < 128]
    if on_matrices and product.epilogue.scale:
        tilings = [replace(t, convert_left=_with_padding, run=_on_matrices) for t in on_matrices]
    else:
        tilings = [replace(t, constants={**t.constants, "B_ALONG_K": False}) for t in plain]
    return [for_formats(b, tiling, format) for tiling in tilings]


def _with_padding(b: Builder, tiling: Tiling, product: Product) -> Layout:
    """Return the scaled gradient with the zeros that fill up its last 16-byte load."""
    left = product.left
    return left._replace(shape=(*left.shape[:-1], aligned(product.k, cooperative.VEC8)))


def _on_matrices(b: Builder, tiling: Tiling, product: Product, push: Mapping[str, int]) -> None:
    layout = {"A_ALONG_K": True, "B_ALONG_K": False}
    layout["PARTIAL_K_TILE"] = push["k"] % cooperative.TILE_K > 0
    dispatch_tiles(b, replace(tiling, constants={**tiling.constants, **layout}), product, push)

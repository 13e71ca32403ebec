"""`quantized_linear_backward`: the gradient of a quantised product for its input."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lapilli.base.errors import ShapeError
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.linear.gemm import gemm
from lapilli.ops.linear.products import rows_per_binding
from lapilli.ops.linear.tiling import Product
from lapilli.ops.overrides import Overridable
from lapilli.ops.quantized import transposed
from lapilli.ops.quantized.formats import FORMATS
from lapilli.ops.quantized.unpack import aligned, sample_weight, weight_spec

_NAME = "quantized_linear_backward"


def quantized_linear_backward(
    grad: Matrix, weight: QuantizedMatrix, *, round_inputs: bool = False
) -> Matrix:
    """Return `grad @ weight` in grad's type, for grad `[..., out]` and weight `[out, in]`.

    With `round_inputs`, each row of grad may be scaled into float16's range and rounded to it.
    """
    attributes = {"format": weight.format, "width": weight.shape[1]}
    attributes |= arguments.rounding(round_inputs, _NAME)
    return apply(LINEAR_BACKWARD, (grad, weight.words), attributes)[0]


def _infer(grad: Spec, words: Spec, *, format: str, width: int, **others: Any) -> Spec:
    arguments.require(_NAME, grad=grad, weight=words)
    arguments.floating(_NAME, grad=grad)
    weight = weight_spec(_NAME, words, format, width)
    if grad.ndim < 2 or grad.shape[-1] != weight.shape[0] or not weight.shape[0]:
        raise ShapeError(
            f"{_NAME}: grad has shape {list(grad.shape)}, but must be [..., out] for a weight "
            f"[out, in] of {list(weight.shape)} with at least one row"
        )
    return Spec((*grad.shape[:-1], width), grad.dtype)


def _reference(
    grad: Array,
    words: Array,
    *,
    format: str,
    width: int,
    round_inputs: bool = False,
    matrix_units: str = "",
    rounded: str = "",
) -> Expected:
    scales = transposed.row_scales(bounds.wide(grad))
    scaled = bounds.wide(grad) / scales
    value, error, sizes = np.zeros((3, *grad.shape[:-1], width))
    start = pieces = 0
    for weights, magnitudes in FORMATS[format].pieces(words, width):
        part = scaled[..., start : start + len(weights)]
        start, pieces = start + len(weights), pieces + 1
        product = bounds.product(part, weights, matrix_units, rounded)
        value += product.value
        error += product.error
        sizes += np.abs(part) @ magnitudes
        if rounded:  # a device may truncate the weights, whose rounding the product has counted
            error += np.abs(part) @ (2.0**-10 * np.abs(weights) + 2.0**-24)
    if pieces > 1:  # a kernel's sum runs on through all of them
        error += bounds.sum_error(len(words), sizes)
    return Expected(value * scales, (error + 8 * UNIT * sizes) * scales)


def slabs(b: Builder, product: Product, rows: int) -> Iterator[Product]:
    """Yield a product for each slab of the weight's rows. Each adds the sum of those before it."""
    starts, epilogue = range(0, product.k, rows), product.epilogue
    partial_sums = [b.temporary(product.y.shape) for _ in starts[1:3]]
    for index, start in enumerate(starts):
        count = min(rows, product.k - start)
        left, right = product.left.narrow(3, start, count), product.right.narrow(2, start, count)
        y = product.y if start == starts[-1] else partial_sums[index % 2]
        yield replace(product, left=left, right=right, y=y, epilogue=epilogue)
        epilogue = replace(epilogue, residual=y)


@Overridable
def multiply(b: Builder, product: Product, format: str) -> None:
    """Lower a product whose right operand is a weight's words, `[1, 1, k, words]`."""
    rows = rows_per_binding(b, product.right.select((0, 0)))
    for slab in slabs(b, transposed.with_scaled_left(b, product), rows):
        gemm(b, slab, "transposed", transposed.candidates(b, slab, format))


def _lower(
    b: Builder,
    grad: Layout,
    words: Layout,
    dx: Layout,
    *,
    format: str,
    width: int,
    round_inputs: bool = False,
) -> None:
    if dx.size:
        rows = math.prod(grad.shape[:-1])
        grad, dx = strided.reshaped(b, grad, 1, 1, rows, grad.shape[-1]), dx.view(1, 1, rows, width)
        words = aligned(b, words).select((None, None))
        multiply(b, Product(grad, words, dx, round_inputs=round_inputs), format)


_BOUND = "that of quantized_linear; a row of grad is rounded after it is scaled by a power of two"
LINEAR_BACKWARD = register(
    Contract(_NAME, _infer, _reference, _BOUND, arithmetics=bounds.PRODUCT_ARITHMETICS),
    _lower,
    sample=lambda grad, words, **attributes: {1: sample_weight(words, **attributes)},
)

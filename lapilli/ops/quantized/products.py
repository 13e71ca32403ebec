"""`linear` with a quantised weight: its contract and its lowering."""

from typing import Any

import numpy as np

from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.ops import bounds
from lapilli.ops.elementwise.activations import activated
from lapilli.ops.linear import products
from lapilli.ops.linear.epilogue import Epilogue
from lapilli.ops.linear.gemm import gemm
from lapilli.ops.linear.tiling import Product
from lapilli.ops.quantized.formats import FORMATS, GROUP
from lapilli.ops.quantized.gemm import candidates
from lapilli.ops.quantized.unpack import aligned, sample_weight, weight_spec


def _infer(
    x: Spec, words: Spec, bias: Spec | None, *, format: str, width: int, **others: Any
) -> Spec:
    return products.infer_linear(x, weight_spec("linear", words, format, width), bias, **others)


def _int8_rounding_error(x: Array) -> Array:
    """Bound each element's error when x is rounded to 8 bits, with one scale for each group."""
    groups = x.reshape(*x.shape[:-1], x.shape[-1] // GROUP, GROUP)
    steps = np.maximum(np.abs(groups).max(-1, keepdims=True) / 127, 2.0**-110)
    lost = np.abs(groups - steps * np.round(groups / steps)) + 2048 * UNIT * steps
    return np.asarray(lost.reshape(x.shape))


def _reference(
    x: Array,
    words: Array,
    bias: Array | None,
    *,
    format: str,
    width: int,
    activation: str | None,
    round_inputs: bool = False,
    matrix_units: str = "",
    rounded: str = "",
    integer_dots: int = 0,
) -> Expected:
    x, values, errors = bounds.wide(x), [], []
    lost = _int8_rounding_error(x) if integer_dots else np.zeros_like(x)
    # A run's offset is applied to the sum of its x, so a NaN there stands for an infinity too.
    not_finite = ~np.isfinite(x).all(-1, keepdims=True)
    for weights, magnitudes in FORMATS[format].pieces(words, width):
        value, error = bounds.product(x, weights.T, matrix_units, rounded)
        if rounded:  # a device may truncate the weights, whose rounding the product has counted
            error = error + np.abs(x) @ (2.0**-10 * np.abs(weights.T) + 2.0**-24)
        cancelling = (np.abs(x) + lost) @ (magnitudes - np.abs(weights)).T
        error = error + bounds.sum_error(width, cancelling) + lost @ np.abs(weights.T)
        error = error + 8 * UNIT * (np.abs(x) @ magnitudes.T)
        values.append(value)
        errors.append(np.where(not_finite, np.inf, error))
    sums = Expected(np.concatenate(values, -1), np.concatenate(errors, -1))
    return activated(bounds.plus(sums, bias), activation)


def lower_linear(
    b: Builder,
    x: Layout,
    words: Layout,
    y: Layout,
    epilogue: Epilogue,
    *,
    format: str,
    width: int,
    round_inputs: bool = False,
) -> None:
    """Lower `linear` as for a float weight, but choose among the quantised kernels."""

    def multiply(b: Builder, product: Product, key: str) -> None:
        gemm(b, product, "quantized", candidates(b, product, format))

    words = aligned(b, words)
    products.lower_linear(b, x, words, y, epilogue, round_inputs=round_inputs, multiply=multiply)


def _lower(
    b: Builder,
    x: Layout,
    words: Layout,
    bias: Layout | None,
    y: Layout,
    *,
    activation: str | None,
    **attributes: Any,
) -> None:
    lower_linear(b, x, words, y, Epilogue(bias, activation=activation), **attributes)


_BOUND = f"{bounds.PRODUCT_BOUND}; a weight's magnitude is that of its scaled quant plus its offset"
_ARITHMETICS = (*bounds.PRODUCT_ARITHMETICS, "integer_dots")
LINEAR = register(
    Contract("quantized_linear", _infer, _reference, _BOUND, arithmetics=_ARITHMETICS),
    _lower,
    sample=lambda x, words, bias, **attributes: {1: sample_weight(words, **attributes)},
)

"""A product or convolution, with the ops after it in its kernel's epilogue.

Nothing is rounded to 16 bits between the parts, so the result can only be nearer the exact one.
A linear layer that may round its input also takes in a cast that has widened it.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lapilli.base.errors import LimitError
from lapilli.base.integers import aligned
from lapilli.engine.contract import REGISTRY, UNIT, Contract, Expected, register
from lapilli.engine.dtypes import FLOAT16, FLOAT32, FLOATS, Array
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder, float_bits
from lapilli.ops import bounds
from lapilli.ops.conv.lowering import lower_conv2d
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.activations import ACTIVATIONS
from lapilli.ops.fused.parts import Match, Part, Parts, Pattern, Step, sample_parts
from lapilli.ops.fused.projections import LINEARS
from lapilli.ops.linear import products
from lapilli.ops.linear.epilogue import Epilogue
from lapilli.ops.quantized import products as quantized

PLAIN_FORMS, WIDENED_FORMS = slice(1), slice(1, None)
# weight / sqrt(variance + eps), and (the product's bias - mean) * that + BatchNorm's bias.
FOLDED_SCALE = (
    "RESULT(op_divide(b_present ? FLOATS(b) : vec4(1),"
    " op_sqrt(FLOATS(a) + FLOAT_OF(push.scalar0))))"
)
FOLDED_SHIFT = (
    "RESULT(op_subtract(c_present ? FLOATS(c) : vec4(0), FLOATS(b)) * FLOATS(a)"
    " + (d_present ? FLOATS(d) : vec4(0)))"
)


def _pattern(product: str) -> Pattern:
    """Return the pattern of a product and its epilogue, whose stages are all optional."""

    def feature_axis(y: Any) -> int:
        return 1 if product == "conv2d" else int(y.ndim) - 1

    def is_plain(left: Any, right: Any, *bias: Any, activation: Any = None, **_: Any) -> bool:
        return not activation and left.ndim >= 2 and right.ndim >= 2

    def is_bias(y: Any, term: Any, **_: Any) -> bool:
        features, *pixels = y.shape[feature_axis(y) :]
        return _is_float(term) and term.shape == (features, *[1] * len(pixels))

    def is_foldable(y: Any, *statistics: Any, eps: float) -> bool:
        return feature_axis(y) == 1 and eps > 0  # or the folded scale may be infinite

    def is_residual(y: Any, term: Any, **_: Any) -> bool:
        return _is_float(term) and term.shape == y.shape

    def fits_kernel(match: Match, inputs: Sequence[Any]) -> bool:
        has_two_biases = "bias" in match.parts and any(match.parts["product"].pick(inputs)[2:])
        results = {spec for role, spec in match.results.items() if role != "widening"}
        return not has_two_biases and len(results) == 1

    def widens(x: Any, *, dtype: str) -> bool:
        return _is_float(x) and dtype == FLOAT32.name

    widening = Step("widening", {"copy"}, (), "x", widens)
    steps = [
        Step("product", {product}, ("x",), "y", is_plain),
        Step("bias", {"add"}, ("y",), "y", is_bias, optional=True),
        Step("batch_norm", {"batch_norm"}, ("y",), "y", is_foldable, optional=True),
        Step("residual", {"add"}, ("y",), "y", is_residual, optional=True),
        Step("activation", set(filter(None, ACTIVATIONS)), ("y",), "y", optional=True),
    ]
    forms = [steps, [widening, *steps]] if product in LINEARS else [steps]
    return Pattern(f"fused_{product}", forms, main="product", when=fits_kernel)


def _check_widening(b: Builder, x: Layout, weight: Layout, round_inputs: bool) -> None:
    """A product may skip the widening of x only from the very type to which it would round x."""
    narrow = weight.dtype if weight.dtype in FLOATS else FLOAT16
    if not round_inputs or x.dtype != narrow or narrow == FLOAT32:
        raise LimitError(f"{b.name}: it does not round its input to {x.dtype.name}")


def _stages(product: str, inputs: Sequence[Any], parts: Parts) -> dict[str, Part]:
    """Return the parts by role. Widening is exact, so the product reads the narrow x instead."""
    stages = PATTERNS[product].match_arrays(inputs, parts).parts
    if widening := stages.pop("widening", None):
        first = stages["product"]
        stages["product"] = first._replace(operands=(*widening.operands, *first.operands[1:]))
    return stages


def _is_float(term: Any) -> bool:
    return term is not None and term.dtype in FLOATS


def _reference(product: str, *arrays: Array | None, parts: Parts, **arithmetic: Any) -> Expected:
    first, *later = _stages(product, arrays, parts).values()
    result = first.contract.expect(first.pick(arrays), first.keywords, arithmetic)[0]
    assert result is not None
    for part in later:
        # The epilogue takes the same terms in another order, which rounds a few more times.
        result = Expected(result.value, result.error + 4 * UNIT * np.abs(result.value))
        result = bounds.through(functools.partial(_apply_stage, part, arrays), result)
    return result


def _apply_stage(part: Part, inputs: Sequence[Array | None], y: Array) -> Expected:
    result = part.contract.expect([np.asarray(y), *part.pick(inputs)[1:]], part.keywords)[0]
    assert result is not None
    return result


def _lower(product: str, b: Builder, *views: Any, parts: Parts) -> None:
    *inputs, y = views
    stages = _stages(product, inputs, parts)
    left, right, *own_bias = stages["product"].pick(inputs)
    bias = stages["bias"].pick(inputs)[1] if "bias" in stages else next(iter(own_bias), None)
    epilogue = Epilogue(bias and bias.view(bias.size))
    if norm := stages.get("batch_norm"):
        epilogue = _folded(b, epilogue.bias, *norm.pick(inputs)[1:], eps=norm.keywords["eps"])
    if "residual" in stages:
        epilogue = replace(epilogue, residual=stages["residual"].pick(inputs)[1])
    if "activation" in stages:
        epilogue = replace(epilogue, activation=stages["activation"].name)
    geometry = stages["product"].keywords
    geometry.pop("activation", None)
    if len(stages) < len(parts):
        _check_widening(b, left, right, geometry.get("round_inputs", False))
    _LOWERINGS[product](b, left, right, y, epilogue, **geometry)


def _folded(b: Builder, bias: Layout | None, *statistics: Any, eps: float) -> Epilogue:
    """Fold BatchNorm into a scale and a shift of the sums, which leaves the weights as they are."""
    mean, variance, weight, shift = statistics
    channels = mean.size

    def rows(table: Layout) -> list[Layout]:
        return [table.select((row, slice(channels))) for row in (0, 1)]

    def fill(table: Layout) -> None:
        scales, shifts = rows(table)
        strided.evaluate(b, FOLDED_SCALE, [variance, weight], scales, {"scalar0": float_bits(eps)})
        strided.evaluate(b, FOLDED_SHIFT, [scales, mean, bias, shift], shifts)

    shape = (2, aligned(channels, 4))
    scales, shifts = rows(b.packed(("batch-norm", eps), [*statistics, bias], shape, FLOAT32, fill))
    return Epilogue(bias=shifts, scale=scales)


def _define(product: str) -> Pattern:
    pattern, unfused = _pattern(product), REGISTRY[product].contract
    reference, lower = functools.partial(_reference, product), functools.partial(_lower, product)
    bound = f"{unfused.bound}, carried through each later part"
    contract = Contract(
        pattern.name, pattern.infer, reference, bound, arithmetics=unfused.arithmetics
    )
    register(contract, lower, sample=sample_parts)
    return pattern


_LOWERINGS: dict[str, Any] = {
    "linear": products.lower_linear,
    "quantized_linear": quantized.lower_linear,
    "matmul": products.lower_matmul,
    "conv2d": lower_conv2d,
}
PATTERNS = {product: _define(product) for product in _LOWERINGS}

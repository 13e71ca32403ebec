"""A product or convolution, with the ops after it in its kernel's epilogue.

The parts come in this order, each at most once: the product, a bias, BatchNorm, a residual and an
activation. Nothing is rounded to 16 bits between them, so the result can only be nearer the exact.
Capture proposes parts, and only this contract says which it takes.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lapilli.base.integers import aligned
from lapilli.engine.contract import REGISTRY, UNIT, Contract, Expected, Op, register
from lapilli.engine.dtypes import FLOAT32, FLOATS, Array
from lapilli.engine.layout import Layout, Shape, Spec
from lapilli.engine.lowering.builder import Builder, float_bits
from lapilli.ops import bounds
from lapilli.ops.conv.lowering import lower_conv2d
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.activations import ACTIVATIONS
from lapilli.ops.fused.parts import Part, Parts, infer_parts, malformed, parse_parts, sample_parts
from lapilli.ops.linear import products
from lapilli.ops.linear.epilogue import Epilogue
from lapilli.ops.quantized import products as quantized

_STAGES = ("product", "bias", "batch_norm", "residual", "activation")
# weight / sqrt(variance + eps), and (the product's bias - mean) * that + BatchNorm's bias.
FOLDED_SCALE = (
    "RESULT(op_divide(b_present ? FLOATS(b) : vec4(1),"
    " op_sqrt(FLOATS(a) + FLOAT_OF(push.scalar0))))"
)
FOLDED_SHIFT = (
    "RESULT(op_subtract(c_present ? FLOATS(c) : vec4(0), FLOATS(b)) * FLOATS(a)"
    " + (d_present ? FLOATS(d) : vec4(0)))"
)


def feature_axis(product: str, rank: int) -> int:
    return 1 if product == "conv2d" else rank - 1


def bias_shape(product: str, shape: Shape) -> Shape:
    """How a bias is shaped, so that it broadcasts along the features or channels."""
    axis = feature_axis(product, len(shape))
    return (shape[axis],) + (1,) * (len(shape) - 1 - axis)


def _stages(product: str, inputs: Sequence[Spec | None], parts: Parts) -> dict[str, Part]:
    op = f"fused_{product}"
    allowed = {product, "add", "batch_norm", *filter(None, ACTIVATIONS)}
    first, *later = found = parse_parts(op, parts, len(inputs), allowed)
    y, *results = infer_parts(found, inputs)
    stages = [("product", first)]
    valid = first.name == product and not first.keywords.get("activation")
    valid &= all(spec is not None and spec.ndim >= 2 for spec in first.pick(inputs)[:2])
    for previous, part in enumerate(later, len(inputs)):
        carried, *others = part.operands
        valid &= carried == previous and all(o in (None, *range(len(inputs))) for o in others)
        stages.append((_stage(product, part, [*inputs, y, *results], y), part))
    order = [_STAGES.index(stage) if stage else -1 for stage, _ in stages]
    if product != "matmul" and first.operands[-1] is not None:
        order.insert(1, _STAGES.index("bias"))
    if not valid or order != sorted(set(order)) or any(result != y for result in results):
        raise malformed(op, parts)
    return dict(stages)


def _stage(product: str, part: Part, specs: Sequence[Spec | None], y: Spec) -> str:
    """Which stage of the epilogue a part is, or "" if none."""
    if part.name == "batch_norm":
        finite = part.keywords["eps"] > 0  # else the folded scale may be infinite
        return "batch_norm" if finite and feature_axis(product, y.ndim) == 1 else ""
    if part.name != "add":
        return "activation" if part.name in ACTIVATIONS else ""
    term = part.pick(specs)[1]
    if term is None or term.dtype not in FLOATS:
        return ""
    return {y.shape: "residual", bias_shape(product, y.shape): "bias"}.get(term.shape, "")


def _infer(product: str, *specs: Spec | None, parts: Parts) -> Spec:
    return infer_parts([_stages(product, specs, parts)["product"]], specs)[0]


def _reference(*arrays: Array | None, parts: Parts, **arithmetic: Any) -> Expected:
    first, *later = (Part(*part) for part in parts)
    result = first.contract.expect(first.pick(arrays), first.keywords, arithmetic)[0]
    assert result is not None
    for part in later:
        # The epilogue takes the same terms in another order, which rounds a few more times.
        result = Expected(result.value, result.error + 4 * UNIT * np.abs(result.value))
        result = bounds.through(functools.partial(_next, part, arrays), result)
    return result


def _next(part: Part, inputs: Sequence[Array | None], carried: Array) -> Expected:
    others = [inputs[o] if isinstance(o, int) else None for o in part.operands[1:]]
    result = part.contract.expect([np.asarray(carried), *others], part.keywords)[0]
    assert result is not None
    return result


def _lower(product: str, b: Builder, *views: Any, parts: Parts) -> None:
    *inputs, y = views
    stages = _stages(product, [view and view.spec for view in inputs], parts)

    def operands(stage: str) -> list[Any]:
        """Those that are not the result of the stage before."""
        return stages[stage].pick([*inputs, *[None] * len(stages)])[stage != "product" :]

    left, right, *own = operands("product")
    bias = operands("bias")[0] if "bias" in stages else next(iter(own), None)
    epilogue = Epilogue(bias and bias.view(bias.size))
    if "batch_norm" in stages:
        eps = stages["batch_norm"].keywords["eps"]
        epilogue = _folded(b, epilogue.bias, *operands("batch_norm"), eps=eps)
    if "residual" in stages:
        epilogue = replace(epilogue, residual=operands("residual")[0])
    if "activation" in stages:
        epilogue = replace(epilogue, activation=stages["activation"].name)
    geometry = stages["product"].keywords
    geometry.pop("activation", None)
    _LOWERINGS[product](b, left, right, y, epilogue, **geometry)


def _folded(b: Builder, bias: Layout | None, *statistics: Any, eps: float) -> Epilogue:
    """BatchNorm as a scale and a shift of the sums, which leaves the weights as they are."""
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


def _define(product: str) -> Op:
    own, infer = REGISTRY[product].contract, functools.partial(_infer, product)
    bound = f"{own.bound}, carried through each later part"
    contract = Contract(f"fused_{product}", infer, _reference, bound, arithmetics=own.arithmetics)
    return register(contract, functools.partial(_lower, product), sample=sample_parts)


_LOWERINGS: dict[str, Any] = {
    "linear": products.lower_linear,
    "quantized_linear": quantized.lower_linear,
    "matmul": products.lower_matmul,
    "conv2d": lower_conv2d,
}
FUSED_PRODUCTS = {product: _define(product) for product in _LOWERINGS}

"""`expert_linear` and `expert_glu`: each token's products with the experts that it chose.

Inside the ops a stack of weights is `[experts, out, in]`, or `[experts, out, words]` if it is
quantised. The attribute `formats` names each stack's block format, and for floats that is empty.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lapilli.base.errors import ArgumentError, DTypeError, ShapeError
from lapilli.engine.call import apply
from lapilli.engine.contract import BAD_INDEX, UNIT, Contract, Expected, Op, register
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Shape, Spec
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise.activations import ACTIVATIONS, activated
from lapilli.ops.experts import lowering
from lapilli.ops.experts.routing import check_expert_count
from lapilli.ops.index.gather import check_indices
from lapilli.ops.linear import products as dense
from lapilli.ops.quantized import products as quantized
from lapilli.ops.quantized.unpack import sample_weight, weight_spec

Stack = Matrix | QuantizedMatrix
Formats = tuple[str, ...]
BAD_EXPERT = BAD_INDEX.replace("entries", "experts")
_GPT_OSS_ALPHA = 1.702


def expert_linear(
    x: Matrix,
    weight: Stack,
    indices: Matrix,
    bias: Matrix | None = None,
    *,
    scores: Matrix | None = None,
    sigmoid_scores: bool = False,
    residual: Matrix | None = None,
    num_experts: int | None = None,
    round_inputs: bool = False,
) -> Matrix:
    """Apply `linear` to each token with each expert that `indices` `[tokens, top_k]` names for it.

    x is `[tokens, in]`, or `[tokens, top_k, in]` with a row for each choice. weight is
    `[experts, out, in]`, and bias is `[experts, out]`. With `num_experts` their first two axes may
    be merged, as they are in a quantised weight. The result is `[tokens, top_k, out]`, in x's type.

    With `scores` `[tokens, top_k]`, the result is the weighted sum `[tokens, out]` over each
    token's experts. With `sigmoid_scores`, the weights are the scores' sigmoids. `residual` is
    added last. `round_inputs` is as for `linear`. An index out of range raises when the result is
    read.

    >>> y = ops.expert_linear(h, down, indices, scores=scores, residual=x)
    """
    op = "expert_linear"
    stack, bias, format = _stacked(op, weight, bias, num_experts)
    attributes = {
        "formats": (format,),
        "sigmoid_scores": arguments.flag(sigmoid_scores, op, "sigmoid_scores"),
        **arguments.rounding(round_inputs, op),
    }
    return apply(LINEAR, (x, stack, indices, bias, scores, residual), attributes)[0]


def expert_glu(
    x: Matrix,
    gate: Stack,
    up: Stack,
    indices: Matrix,
    gate_bias: Matrix | None = None,
    up_bias: Matrix | None = None,
    *,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = _GPT_OSS_ALPHA,
    num_experts: int | None = None,
    round_inputs: bool = False,
) -> Matrix:
    """`activation(g) * u`, where g and u are `expert_linear` of x with `gate` and with `up`.

    `activation` is "silu", "gelu", "gelu_tanh", "relu" or "tanh". With a `limit` it is gpt-oss's
    `g * sigmoid(alpha * g) * (u + 1)`, where g is first cut off at `limit` and u at `±limit`.

    >>> h = ops.expert_glu(x, gate, up, indices)
    """
    op = "expert_glu"
    gate_stack, gate_bias, gate_format = _stacked(op, gate, gate_bias, num_experts)
    up_stack, up_bias, up_format = _stacked(op, up, up_bias, num_experts)
    attributes: dict[str, Any] = {
        "formats": (gate_format, up_format),
        "activation": arguments.choice(activation, op, "activation", [*filter(None, ACTIVATIONS)]),
        **arguments.rounding(round_inputs, op),
    }
    if limit is not None:
        attributes["limit"] = abs(arguments.real(limit, op, "limit", 0))  # -0.0 becomes 0.0
        attributes["alpha"] = arguments.real(alpha, op, "alpha")
        if activation != "silu":
            raise ArgumentError(f"{op}: a limit has its own activation, not {activation!r}")
    elif alpha != _GPT_OSS_ALPHA:
        raise ArgumentError(f"{op}: alpha is {alpha!r}, but it applies only with a limit")
    inputs = (x, gate_stack, up_stack, indices, gate_bias, up_bias)
    return apply(GLU, inputs, attributes)[0]


def _stacked(
    op: str, weight: Stack, bias: Matrix | None, num_experts: int | None
) -> tuple[Matrix, Matrix | None, str]:
    """Return a weight and its bias with an axis of experts, and the weight's block format."""
    if isinstance(weight, QuantizedMatrix):
        stack, format = weight.words, weight.format
    else:
        stack, format = arguments.matrix(weight, op, "a weight"), ""
    if num_experts is None:
        if stack.ndim != 3:
            raise ShapeError(
                f"{op}: a weight has shape {list(weight.shape)}, but must be [experts, out, in]; "
                "for one of [experts * out, in], give num_experts"
            )
        return stack, bias, format
    count = arguments.integer(num_experts, op, "num_experts", 1)
    if stack.ndim == 2 and len(stack) % count == 0:
        stack = stack.reshape(count, len(stack) // count, stack.shape[1])
    if stack.ndim != 3 or len(stack) != count:
        raise ShapeError(f"{op}: a weight of {list(weight.shape)} does not hold {count} experts")
    if isinstance(bias, Matrix) and bias.shape == (count * stack.shape[1],):
        bias = bias.reshape(stack.shape[:2])
    return stack, bias, format


def check_pairs(op: str, indices: Spec, **operands: Spec) -> None:
    """Check that each operand has a row of floats for each token, or for each of its choices."""
    arguments.floating(op, **operands)
    if indices.ndim != 2 or not indices.shape[1]:
        raise ShapeError(
            f"{op}: indices has shape {list(indices.shape)}, but must be [tokens, top_k] with a "
            "top_k of at least 1"
        )
    for name, x in operands.items():
        if x.shape[:-1] not in (indices.shape[:1], indices.shape):
            raise ShapeError(
                f"{op}: {name} has shape {list(x.shape)}, but must be [tokens, in] or "
                f"[tokens, top_k, in] for indices of {list(indices.shape)}"
            )


def check_experts(op: str, indices: Spec, count: int) -> None:
    check_expert_count(op, count)
    check_indices(op, indices, count)


def _product_shape(
    op: str, x: Spec, weight: Spec, indices: Spec, bias: Spec | None, format: str
) -> Shape:
    """Check the operands of one product, and return `[tokens, top_k, out]`."""
    arguments.require(op, x=x, weight=weight, indices=indices)
    check_pairs(op, indices, x=x)
    arguments.floating(op, weight=None if format else weight, bias=bias)
    if weight.ndim != 3 or 0 in weight.shape:
        raise ShapeError(
            f"{op}: a weight has shape {list(weight.shape)}, but must be [experts, out, in] with "
            "at least one of each"
        )
    if format:
        weight_spec(op, Spec(weight.shape[1:], weight.dtype), format, x.shape[-1])
    elif x.shape[-1] != weight.shape[2]:
        raise ShapeError(
            f"{op}: x has {x.shape[-1]} features but the weight {list(weight.shape)} expects "
            f"{weight.shape[2]}; a weight is [experts, out, in]"
        )
    check_experts(op, indices, weight.shape[0])
    arguments.shaped(op, weight.shape[:2], "one for each output of each expert", bias=bias)
    return (*indices.shape, weight.shape[1])


def _infer_linear(
    x: Spec,
    weight: Spec,
    indices: Spec,
    bias: Spec | None,
    scores: Spec | None,
    residual: Spec | None,
    *,
    formats: Formats,
    sigmoid_scores: bool,
    round_inputs: bool = False,
) -> Spec:
    op = "expert_linear"
    shape = _product_shape(op, x, weight, indices, bias, formats[0])
    arguments.floating(op, scores=scores, residual=residual)
    arguments.shaped(op, indices.shape, "that of indices", scores=scores)
    if scores is not None:
        shape = (shape[0], shape[2])
    elif sigmoid_scores:
        raise ArgumentError(f"{op}: sigmoid_scores is set, but there are no scores")
    arguments.shaped(op, shape, "that of the result", residual=residual)
    return Spec(shape, x.dtype)


def _infer_glu(
    x: Spec,
    gate: Spec,
    up: Spec,
    indices: Spec,
    gate_bias: Spec | None,
    up_bias: Spec | None,
    *,
    formats: Formats,
    **others: Any,
) -> Spec:
    op = "expert_glu"
    shape = _product_shape(op, x, gate, indices, gate_bias, formats[0])
    _product_shape(op, x, up, indices, up_bias, formats[1])
    if gate.shape[:2] != up.shape[:2]:
        raise ShapeError(
            f"{op}: gate has {gate.shape[0]} experts of {gate.shape[1]} outputs, but up has "
            f"{up.shape[0]} of {up.shape[1]}"
        )
    if gate.dtype != up.dtype:
        raise DTypeError(
            f"{op}: gate is {formats[0] or gate.dtype} and up is {formats[1] or up.dtype}, but "
            "they must have one type or both be quantised"
        )
    return Spec(shape, x.dtype)


def by_pair(x: Array, indices: Array) -> Array:
    """Return an operand as `[tokens, top_k, n]`, repeating a row that a token's choices share."""
    return np.broadcast_to(x if x.ndim == 3 else x[:, None], (*indices.shape, x.shape[-1]))


def pairs_by_expert(indices: Array, count: int) -> Iterator[tuple[int, Array]]:
    """Yield each chosen expert with a mask of its pairs. An index out of range means expert 0."""
    indices = np.where((indices >= 0) & (indices < count), indices, 0)
    for expert in np.unique(indices):
        yield expert, indices == expert


def _product(
    x: Array, weight: Array, indices: Array, bias: Array | None, format: str, **arithmetic: Any
) -> Expected:
    """`linear`'s reference for each expert, on the rows that chose it."""
    rows = by_pair(x, indices)
    contract = (quantized if format else dense).LINEAR.contract
    attributes = {"activation": None} | ({"format": format, "width": x.shape[-1]} if format else {})
    value, error = np.zeros((2, *indices.shape, weight.shape[1]))
    for expert, chosen in pairs_by_expert(indices, len(weight)):
        operands = [rows[chosen], weight[expert], None if bias is None else bias[expert]]
        (expected,) = contract.expect(operands, attributes, arithmetic)
        assert expected is not None
        value[chosen], error[chosen] = expected
    return Expected(value, error)


def _times(a: Expected, b: Expected) -> Expected:
    value = a.value * b.value
    error = a.error * (np.abs(b.value) + b.error) + b.error * np.abs(a.value)
    return Expected(value, error + 2 * UNIT * np.abs(value))


def _reference_linear(
    x: Array,
    weight: Array,
    indices: Array,
    bias: Array | None,
    scores: Array | None,
    residual: Array | None,
    *,
    formats: Formats,
    sigmoid_scores: bool,
    round_inputs: bool = False,
    **arithmetic: Any,
) -> Expected:
    result = _product(x, weight, indices, bias, formats[0], **arithmetic)
    if scores is not None:
        factors = Expected(bounds.wide(scores)[..., None])
        terms = _times(result, activated(factors, "sigmoid" if sigmoid_scores else None))
        error = bounds.sum_error(indices.shape[1], np.abs(terms.value).sum(1))
        result = Expected(terms.value.sum(1), np.sum(terms.error, 1) + error)
    return bounds.plus(result, residual)


def _reference_glu(
    x: Array,
    gate: Array,
    up: Array,
    indices: Array,
    gate_bias: Array | None,
    up_bias: Array | None,
    *,
    formats: Formats,
    activation: str,
    limit: float | None = None,
    alpha: float = 1.0,
    round_inputs: bool = False,
    **arithmetic: Any,
) -> Expected:
    gates = _product(x, gate, indices, gate_bias, formats[0], **arithmetic)
    ups = _product(x, up, indices, up_bias, formats[1], **arithmetic)
    if limit is None:
        return _times(activated(gates, activation), ups)
    rounding = UNIT * limit  # of the limit to float32
    gates = Expected(np.minimum(gates.value, limit), gates.error + rounding * (gates.value > limit))
    ups = Expected(
        np.clip(ups.value, -limit, limit), ups.error + rounding * (abs(ups.value) > limit)
    )
    sigmoids = activated(_times(gates, Expected(np.asarray(alpha))), "sigmoid")
    return _times(_times(gates, sigmoids), bounds.plus(ups, np.ones(())))


def sample_indices(indices: Spec, experts: int) -> Array:
    return np.random.default_rng(0).integers(0, experts, indices.shape, np.int32)


def sample_stack(words: Spec, format: str, width: int) -> Array:
    experts, out, length = words.shape
    rows = Spec((experts * out, length), words.dtype)
    return sample_weight(rows, format=format, width=width).reshape(words.shape)


def _sample(x: Spec, *others: Any, formats: Formats, **attributes: Any) -> Mapping[int, Array]:
    """Return valid blocks for quantised weights, and indices that reach many experts."""
    weights: Sequence[Spec] = others[: len(formats)]
    inputs = {1 + len(formats): sample_indices(others[len(formats)], weights[0].shape[0])}
    for place, (weight, format) in enumerate(zip(weights, formats, strict=True), 1):
        if format:
            inputs[place] = sample_stack(weight, format, x.shape[-1])
    return inputs


def _define(name: str, infer: Any, reference: Any, lower: Any) -> Op:
    bound = "that of linear, carried through what follows the product"
    arithmetics = quantized.LINEAR.contract.arithmetics
    contract = Contract(name, infer, reference, bound, arithmetics=arithmetics)
    return register(contract, lower, sample=_sample, fault=BAD_EXPERT)


LINEAR = _define("expert_linear", _infer_linear, _reference_linear, lowering.lower_linear)
GLU = _define("expert_glu", _infer_glu, _reference_glu, lowering.lower_glu)

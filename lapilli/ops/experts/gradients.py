"""The gradient rules of routing and of the experts' products. A quantised stack has no gradient."""

import math
from collections.abc import Callable
from functools import partial

from lapilli import ops
from lapilli.engine.dtypes import BFLOAT16, INT32
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.ops.differentiation import Backward, Gradients, gradient, widened
from lapilli.ops.elementwise.activations import activate
from lapilli.ops.experts import backward, products, routing


@gradient(routing.ROUTE)
def _route(call: Backward, *, top_k: int, normalize: bool, scale: float) -> Gradients:
    """The choice of experts is held fixed, as it is by PyTorch's `topk`."""
    logits, expert_scale = call.inputs
    experts = ops.arange(logits.shape[1], dtype=INT32, engine=logits.engine)
    is_choice = call.outputs[1][:, :, None] == experts  # [tokens, top_k, experts]
    is_chosen = is_choice.any(1)
    logits = ops.where(is_chosen, logits, -math.inf) if normalize else logits
    probabilities = ops.softmax(widened(logits))
    grad = ops.where(is_choice, call.grad[:, :, None], 0).sum(1)
    dexpert_scale = ops.where(is_chosen, grad * probabilities * scale, 0)
    weighted = dexpert_scale if expert_scale is None else dexpert_scale * expert_scale
    dlogits = weighted - probabilities * weighted.sum(1, keepdims=True)
    return ops.where(is_chosen, dlogits, 0) if normalize else dlogits, dexpert_scale


@gradient(products.LINEAR)
def _expert_linear(
    call: Backward, *, formats: products.Formats, sigmoid_scores: bool, round_inputs: bool = False
) -> Gradients:
    """A score's gradient is `grad . (weight @ x + bias)`, which needs no second forward product."""
    x, weight, indices, bias, scores, _ = call.inputs
    needs_x, needs_weight, _, needs_bias, needs_scores, _ = call.needs
    grad = widened(call.grad)
    if scores is not None:
        scores = ops.sigmoid(widened(scores)) if sigmoid_scores else widened(scores)

    def weighted(rows: Matrix) -> Matrix:
        return rows if scores is None else _by_pair(rows) * scores[:, :, None]

    dx = dweight = dbias = dscores = None
    if needs_x or needs_scores:
        (format,) = formats
        if format:
            unweighted = backward.expert_input_gradient(
                grad, weight, indices, format, x.shape[-1], round_inputs
            )
        else:  # bfloat16 has float32's range, so a gradient needs no scale to be rounded to it
            rounds = round_inputs and weight.dtype == BFLOAT16
            unweighted = ops.expert_linear(grad, weight.mT, indices, round_inputs=rounds)
        if needs_x:
            dx = _summed_for(x, weighted(unweighted))
        if needs_scores:
            dscores = (unweighted * _by_pair(x)).sum(-1)
            if bias is not None:
                dscores = dscores + (_by_pair(grad) * ops.take(bias, indices, 0)).sum(-1)
            if sigmoid_scores:
                dscores = dscores * scores * ops.sigmoid(-widened(call.inputs[4]))
    if needs_weight or needs_bias:
        of_experts = partial(backward.expert_weight_gradient, weighted(grad))
        if needs_weight:
            dweight = of_experts(x, indices, len(weight))
        if needs_bias:
            ones = ops.ones((len(x), 1), engine=x.engine)
            dbias = of_experts(ones, indices, len(weight))[:, :, 0]
    return dx, dweight, None, dbias, dscores, call.grad


@gradient(products.GLU)
def _expert_glu(
    call: Backward,
    *,
    formats: products.Formats,
    activation: str,
    limit: float | None = None,
    alpha: float = 0.0,
    round_inputs: bool = False,
) -> Gradients:
    """The op keeps neither of its two products, so they are computed again."""

    def glu(
        x: Matrix,
        gate: Matrix,
        up: Matrix,
        indices: Matrix,
        gate_bias: Matrix | None,
        up_bias: Matrix | None,
    ) -> Matrix:
        product: Callable[..., Matrix] = partial(ops.expert_linear, round_inputs=round_inputs)
        rows, width = widened(x), x.shape[-1]
        gates = product(rows, _stack(gate, formats[0], width), indices, gate_bias)
        ups = product(rows, _stack(up, formats[1], width), indices, up_bias)
        if limit is None:
            return activate(gates, activation) * ups
        gates, ups = ops.clip(gates, None, limit), ops.clip(ups, -limit, limit)
        return gates * ops.sigmoid(alpha * gates) * (ups + 1)

    return call.through(glu)


@gradient(backward.INPUT_GRADIENT)
def _input_gradient(call: Backward, *, format: str, width: int, **others: object) -> Gradients:
    grad, words, indices = call.inputs
    return [_summed_for(grad, ops.expert_linear(call.grad, _stack(words, format, width), indices))]


@gradient(backward.WEIGHT_GRADIENT)
def _weight_gradient(call: Backward, *, num_experts: int) -> Gradients:
    grad, x, indices = call.inputs
    dgrad = dx = None
    if call.needs[0]:
        dgrad = _summed_for(grad, ops.expert_linear(widened(x), call.grad, indices))
    if call.needs[1]:
        dx = _summed_for(x, ops.expert_linear(widened(grad), call.grad.mT, indices))
    return dgrad, dx


def _stack(weight: Matrix, format: str, width: int) -> products.Stack:
    return QuantizedMatrix(weight, format, width) if format else weight


def _by_pair(rows: Matrix) -> Matrix:
    """Return an operand with an axis for a token's choices, along which it may broadcast."""
    return rows if rows.ndim == 3 else rows[:, None]


def _summed_for(operand: Matrix, by_pair: Matrix) -> Matrix:
    """Sum a gradient over each token's choices, if they share the operand's row."""
    return by_pair if operand.ndim == 3 else by_pair.sum(1)

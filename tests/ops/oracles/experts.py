"""Routing and the experts' products in PyTorch, with each token's weights gathered."""

import torch
import torch.nn.functional as functional

from tests.ops.oracles import quantized

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def route(logits, top_k, normalize=True, expert_scale=None, scale=1.0):
    # Unlike `topk`, a stable sort says which of equal logits comes first.
    indices = logits.sort(dim=1, descending=True, stable=True).indices[:, :top_k]
    if normalize:
        scores = logits.gather(1, indices).softmax(1)
    else:
        scores = logits.softmax(1).gather(1, indices)
    return scale * scores * (1 if expert_scale is None else expert_scale[indices]), indices


def linear(x, weight, indices, bias=None, scores=None, sigmoid_scores=False, residual=None, **_):
    rows = x if x.ndim == 3 else x[:, None]
    y = (weight[indices] @ rows[..., None])[..., 0] + (0 if bias is None else bias[indices])
    if scores is not None:
        y = (y * (scores.sigmoid() if sigmoid_scores else scores)[..., None]).sum(1)
    return y if residual is None else y + residual


def glu(x, gate, up, indices, gate_bias=None, up_bias=None, activation="silu", limit=None, **_):
    gates, ups = linear(x, gate, indices, gate_bias), linear(x, up, indices, up_bias)
    if limit is None:
        return ACTIVATIONS[activation](gates) * ups
    gates = gates.clamp(max=limit)
    return gates * torch.sigmoid(1.702 * gates) * (ups.clamp(-limit, limit) + 1)


def _stack(format, words, x, experts):
    return quantized.ORACLES["dequantize"](format, words, x.shape[-1]).unflatten(0, (experts, -1))


def _quantized_linear(format, x, words, *others, num_experts, **keywords):
    return linear(x, _stack(format, words, x, num_experts), *others, **keywords)


def _quantized_glu(formats, x, gate, up, *others, num_experts, **keywords):
    gate, up = _stack(formats[0], gate, x, num_experts), _stack(formats[1], up, x, num_experts)
    return glu(x, gate, up, *others, **keywords)


def _input_gradient(format, grad, words, indices, width):
    stack = quantized.ORACLES["dequantize"](format, words, width).unflatten(0, (-1, grad.shape[-1]))
    return linear(grad, stack.mT, indices)


def _weight_gradient(grad, x, indices, num_experts):
    grad, x = (rows if rows.ndim == 3 else rows[:, None] for rows in (grad, x))
    choices = functional.one_hot(indices.long(), num_experts).to(x.dtype)
    return torch.einsum("tke,tko,tki->eoi", choices, grad, x)


ORACLES = {
    "quantized_expert_input_gradient": _input_gradient,
    "expert_weight_gradient": _weight_gradient,
    "route": route,
    "expert_linear": linear,
    "expert_glu": glu,
    "quantized_expert_linear": _quantized_linear,
    "quantized_expert_glu": _quantized_glu,
}

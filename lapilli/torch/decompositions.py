"""How ops that we do not map are written in terms of others: mostly by PyTorch, and a few here."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

from lapilli.torch import whole
from lapilli.torch.aten import rule_for

aten = torch.ops.aten
_BEYOND_CORE = ("addmv", "dist", "linalg_vector_norm")
_KEY_PADDING = 1  # the `mask_type` of a mask of shape [batch, keys]


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    more = [getattr(aten, name) for name in _BEYOND_CORE]
    table = {**core_aten_decompositions(), **get_decompositions(more)}
    theirs = {op: f for op, f in table.items() if not rule_for(op) and op not in whole.REPLACED}
    return theirs | _OURS


def _dropout(x: Tensor, p: float, training: bool | None) -> tuple[Tensor, Tensor]:
    """The mask is an op of its own, so that it is all that `checkpoint` has to save."""
    if training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = aten.bernoulli.p(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _max_pool_backward(rank: int, grad: Tensor, x: Tensor, *rest: Any) -> Any:
    """Our gradient finds each window's choice again, so the forward graph need not save it."""
    if x.dtype == torch.float64:  # It may have to run in PyTorch, where our op has no kernel.
        return NotImplemented
    return whole.MAX_POOL_BACKWARD(grad, x, rank, *rest[:-1])


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """This is the fast path of `nn.MultiheadAttention`. Any mask element but zero hides its key."""
    projections = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (
        functional.linear(*operands).unflatten(-1, (num_heads, -1)).transpose(1, 2)
        for operands in projections
    )
    visible = None if mask is None else mask == 0
    if visible is not None and mask_type == _KEY_PADDING:
        visible = visible[:, None, None, :]
    if need_weights:
        scores = q @ k.mT * (embed_dim // num_heads) ** -0.5
        weights = (scores if visible is None else scores.where(visible, -math.inf)).softmax(-1)
        heads = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
    else:
        heads = functional.scaled_dot_product_attention(q, k, v, visible)
        weights = query.new_empty(0)
    return functional.linear(heads.transpose(1, 2).flatten(2), proj_weight, proj_bias), weights


def _encoder_layer(
    x: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """This is the fast path of `nn.TransformerEncoderLayer`."""

    def attend(x: Tensor) -> Tensor:
        layer = embed_dim, num_heads, qkv_weight, qkv_bias, proj_weight, proj_bias
        return _multi_head_attention(x, x, x, *layer, mask, False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        hidden = activation(functional.linear(x, ffn_weight_1, ffn_bias_1))
        return functional.linear(hidden, ffn_weight_2, ffn_bias_2)

    blocks = (attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)
    for block, weight, bias in blocks:
        if norm_first:
            x = x + block(functional.layer_norm(x, [embed_dim], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [embed_dim], weight, bias, eps)
    return x


_OURS: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: _dropout,
    aten.max_pool2d_with_indices_backward.default: functools.partial(_max_pool_backward, 2),
    aten.max_pool3d_with_indices_backward.default: functools.partial(_max_pool_backward, 3),
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}

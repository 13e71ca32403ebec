"""Products, attention and distances."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from lapilli import Matrix, ops
from lapilli.frontend.values import cast
from lapilli.torch.aten.gradients import gradients_of
from lapilli.torch.aten.rules import maps


@maps("lapilli::linear_backward", weights=[1])
def linear_backward(x: Matrix, weight: Matrix, grad: Matrix, wanted: Sequence[bool]) -> Any:
    return ops.linear_backward(x, cast(weight, x.dtype), grad, output_mask=wanted)


@maps("lapilli::linear", weights=[1])
def linear(x: Matrix, weight: Matrix, bias: Matrix | None) -> Matrix:
    """A weight that is stored in 16 bits has asked for their precision."""
    return ops.linear(x, weight, bias, round_inputs=x.dtype != weight.dtype)


@maps("mm.default bmm.default", floats=True, weights=[1])
def matmul(a: Matrix, b: Matrix) -> Matrix:
    if not a.shape[-1]:
        return a.engine.zeros((*a.shape[:-1], b.shape[-1]))  # type: ignore[no-any-return]
    return ops.matmul(a, b, round_inputs=a.dtype != b.dtype)


@maps("addmm.default", floats=True, weights=[2])
def addmm(bias: Matrix, a: Matrix, b: Matrix, *, beta: float = 1, alpha: float = 1) -> Matrix:
    if alpha == beta == 1 and bias.shape == b.shape[1:] and b.size:
        return linear(a, b.T, bias)
    product = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return product + (bias if beta == 1 else bias * beta) if beta else product


def _has_other_groups(node: Node) -> str | None:
    has_bias = len(node.args) > 3 and node.args[3] is not None
    return "of a batch, or with a bias" if node.args[0].meta["val"].ndim != 2 or has_bias else None


@maps(
    "_grouped_mm transformers::grouped_mm_fallback",
    weights=[1],
    has_dynamic_size=lambda node: True,
    refuses=_has_other_groups,
)
def grouped_matmul(a: Matrix, b: Matrix, offsets: Matrix, *_: Any) -> Matrix:
    """Multiply each expert's rows of `a` by its matrix in `b`. `offsets` says where the rows end.

    If `b` is one matrix, the groups divide the summed axis instead, and each has its own result.
    """
    groups = [slice(*pair) for pair in itertools.pairwise([0, *offsets.tolist()])]
    if b.ndim == 2:
        return ops.stack([matmul(a[:, group], b[group]) for group in groups])
    result: Matrix = a.engine.zeros((len(a), b.shape[-1]), a.dtype)
    for group, weight in zip(groups, b, strict=True):
        result[group] = matmul(a[group], weight)
    return result


@maps("transformers::grouped_mm_fallback_backward", weights=[1], has_dynamic_size=lambda node: True)
def grouped_matmul_backward(x: Matrix, weight: Matrix, offsets: Matrix, grad: Matrix) -> Any:
    return grouped_matmul(grad, weight.mT, offsets), grouped_matmul(x.T, grad, offsets)


@maps("lapilli::attention")
def attention(
    q: Matrix, k: Matrix, v: Matrix, mask: Matrix | None, causal: bool, scale: float
) -> Matrix:
    """PyTorch aligns the first query with the first key, and we the last with the last."""
    queries, keys = q.shape[-2], k.shape[-2]
    if causal and mask is None and queries <= keys:
        k, v = k[..., :queries, :], v[..., :queries, :]
    elif causal:
        seen = ops.tril(q.engine.ones((queries, keys), bool))
        hidden = False if mask is None or mask.dtype == bool else -math.inf
        mask, causal = ops.where(seen, True if mask is None else mask, hidden), False
    return ops.attention(q, k, v, mask, causal=causal, scale=scale)


@maps("lapilli::attention_backward")
def attention_backward(
    grad: Matrix, q: Matrix, k: Matrix, v: Matrix, mask: Matrix | None, *rest: Any
) -> Any:
    *options, wanted = rest
    return gradients_of(
        lambda *each: attention(*each, *options), grad, q, k, v, mask, wanted=wanted
    )


def _length(differences: Matrix, p: float) -> Matrix:
    sizes = abs(differences)
    if not sizes.shape[-1] or p == 0:
        return ops.sum(sizes != 0, -1)
    if p == math.inf:
        return ops.max(sizes, -1)
    return ops.sqrt(ops.sum(sizes * sizes, -1)) if p == 2 else ops.sum(sizes**p, -1) ** (1 / p)


@maps("_cdist_forward")
def distances(a: Matrix, b: Matrix, p: float, method: int | None) -> Matrix:
    return _length(a[..., :, None, :] - b[..., None, :, :], p)


@maps("_pdist_forward")
def pairwise_distances(x: Matrix, p: float) -> Matrix:
    pairs: Sequence[np.typing.ArrayLike] = np.triu_indices(len(x), 1)
    return _length(x[pairs[0]] - x[pairs[1]], p)

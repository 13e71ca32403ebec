"""Attention's backward pass: the op, its checks, and its reference with an error bound."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lapilli.base.errors import ArgumentError, LimitError
from lapilli.engine.call import Matrices, apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import FLOATS, Array
from lapilli.engine.layout import Shape, Spec
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.attention import attention, backward_lowering
from lapilli.ops.attention.lowering import heads_of

_NAME = "attention_backward"
_RESULTS = ("dq", "dk", "dv", "dmask", "dsinks")
_FLUSHED = 2.0**-124  # a device may take a smaller probability for zero


def attention_backward(
    grad: Matrix,
    output: Matrix,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    mask: Matrix | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    key_lengths: Matrix | ArrayLike | None = None,
    window: int | None = None,
    sinks: Matrix | None = None,
    output_mask: Sequence[bool] | None = None,
) -> Matrices:
    """Return dq, dk, dv, dmask and dsinks of the `attention` that gave `output`, from its gradient.

    Each has its operand's shape and type. `output_mask` has a bool for each, and one that is masked
    out is None. By default that is dmask, and dsinks where there are no sinks.
    """
    attributes = attention.checked_attributes(_NAME, causal, scale, window)
    if output_mask is None:
        output_mask = (True, True, True, False, sinks is not None)
    possible = dict.fromkeys(_RESULTS, True)
    attributes["output_mask"] = arguments.wanted_outputs(output_mask, _NAME, possible)
    inputs = (grad, output, q, k, v, mask, attention.uploaded_lengths(key_lengths, k), sinks)
    return apply(ATTENTION_BACKWARD, inputs, attributes)


def selected(results: Sequence[Any], output_mask: Sequence[bool]) -> tuple[Any, ...]:
    """Replace each result that is masked out by None."""
    return tuple(
        each if wanted else None for each, wanted in zip(results, output_mask, strict=True)
    )


def _infer(
    grad: Spec, output: Spec, *inputs: Any, output_mask: Sequence[bool], **options: Any
) -> tuple[Spec | None, ...]:
    q, k, v, mask, _, sinks = inputs
    result = attention.ATTENTION.contract.infer(*inputs, **options)
    arguments.require(_NAME, grad=grad, output=output)
    arguments.floating(_NAME, grad=grad, output=output)
    arguments.shaped(_NAME, result.shape, "that of attention's result", grad=grad, output=output)
    if v.shape[-1] > attention.WIDEST_HEAD:
        raise LimitError(
            f"{_NAME}: the width of v {list(v.shape)} may be at most {attention.WIDEST_HEAD}"
        )
    operands = (q, k, v, mask, sinks)
    for name, spec, wanted in zip(_RESULTS, operands, output_mask, strict=True):
        if wanted and (spec is None or spec.dtype not in FLOATS):
            raise ArgumentError(
                f"{_NAME}: output_mask asks for {name}, which needs floats, but got {spec}"
            )
    return selected(operands, output_mask)


def _reference(
    grad: Array,
    output: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    lengths: Array | None,
    sinks: Array | None,
    *,
    causal: bool,
    scale: float | None,
    output_mask: Sequence[bool],
    window: int | None = None,
) -> tuple[Expected | None, ...]:
    *leading, queries, _ = grad.shape
    keys, heads = k.shape[-2], heads_of(grad)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores_shape = (*leading, queries, keys)
    dq, dk, dv, dmask, dsinks = (
        _Sum(() if x is None else x.shape, math.prod(leading), terms)
        for x, terms in (
            (q, keys),
            (k, queries),
            (v, queries),
            (mask, queries + keys),
            (sinks if sinks is None else sinks.reshape(-1, 1, 1), queries),
        )
    )
    ends = attention.key_counts(lengths, keys, tuple(leading))
    k, v = (x.repeat(heads // heads_of(x), -3) if x.ndim > 2 else x for x in (k, v))
    k, v = (np.where(np.arange(keys)[:, None] < ends, bounds.wide(x), 0) for x in (k, v))
    grad, output = bounds.wide(grad), bounds.wide(output)
    q = np.broadcast_to(bounds.wide(q) * scale, (*leading, *q.shape[-2:]))
    logits = np.asarray(-np.inf)
    if sinks is not None:
        logits = bounds.wide(sinks).reshape((-1, 1, 1) if leading else (1, 1))

    for rows, bias in attention.biases(scores_shape, mask, ends, causal, window):
        weights, hidden = _softmax(q[rows], k, bias, logits)
        p, p_sink = (
            Expected(*(np.asarray(x)[..., part] for x in weights)) for part in np.s_[:-1, -1:]
        )
        terms = grad[rows] * output[rows]
        delta, size = (x.sum(-1, keepdims=True) for x in (terms, np.abs(terms)))
        delta_error = _chain_error(v.shape[-1]) * size
        dp = grad[rows] @ v.swapaxes(-1, -2)
        dp_error = _chain_error(v.shape[-1]) * (np.abs(grad[rows]) @ np.abs(v).swapaxes(-1, -2))
        ds = _times(p, Expected(dp - delta, dp_error + delta_error))

        dq.add(_product(ds, k * scale, hidden, keys), rows)
        hidden_t = hidden.swapaxes(-1, -2)
        dk.add(_product(_transposed(ds), q[rows], hidden_t, queries))
        dv.add(_product(_transposed(p), grad[rows], hidden_t, queries))
        if output_mask[3]:
            dmask.add(_without_hidden(ds, hidden), rows)
        if output_mask[4]:
            is_empty = hidden.all(-1, keepdims=True)
            dsinks.add(_without_hidden(_times(p_sink, Expected(-delta, delta_error)), is_empty))
    per_head = Expected(dsinks.value.reshape(-1), dsinks.error.reshape(-1))
    return selected(
        [*(Expected(x.value, x.error) for x in (dq, dk, dv, dmask)), per_head], output_mask
    )


class _Sum:
    """A gradient and its error, which gather terms in the shape of the operand."""

    def __init__(self, shape: Shape, flat_heads: int, terms: int) -> None:
        self.value, self.error = np.zeros(shape), np.zeros(shape)
        # The heads that share the operand are added up after, or between, the terms of each.
        self._rounding = _chain_error(flat_heads // max(math.prod(shape[:-2]), 1) + terms)

    def add(self, part: Expected, rows: Any = ...) -> None:
        """Add a part for every head. `rows` says where it lies, unless all rows share the sum."""
        index = rows if self.value.ndim > 1 and self.value.shape[-2] > 1 else ...
        shape, value = self.value[index].shape, part.value
        error = part.error + self._rounding * np.abs(value)
        self.value[index] += _summed(value, shape)
        self.error[index] += _summed(np.where(np.isnan(error), np.inf, error), shape)


def _summed(x: Array, shape: Shape) -> Array:
    """Sum over the groups of heads, and over the axes along which an operand is broadcast."""
    x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
    padded = (1,) * (x.ndim - len(shape)) + shape
    groups = [(kept, size // max(kept, 1)) for kept, size in zip(padded, x.shape, strict=True)]
    grouped = x.reshape([size for pair in groups for size in pair])
    return np.asarray(grouped.sum(tuple(range(1, grouped.ndim, 2)))).reshape(shape)


def _chain_error(terms: int) -> float:
    """Return the relative error of a sum, as in `bounds.sum_error`. These sums are never split."""
    return (terms / 2 + 8) * UNIT


def _softmax(q: Array, k: Array, bias: Array, sinks: Array) -> tuple[Expected, Array]:
    """Return the probabilities with the sink's as a last column, and which keys are hidden."""
    scores = np.where(np.isneginf(bias), -np.inf, q @ k.swapaxes(-1, -2) + bias)
    score_errors = _chain_error(q.shape[-1]) * (np.abs(q) @ np.abs(k).swapaxes(-1, -2))
    hidden = np.isneginf(scores)
    sinks = np.where(hidden.all(-1, keepdims=True), -np.inf, sinks)
    scores = np.concatenate([scores, sinks], -1)
    score_errors = np.concatenate([score_errors, np.zeros(sinks.shape)], -1)
    masked = np.isneginf(scores)
    shifted = np.where(masked, 0, scores - scores.max(-1, keepdims=True))
    weights = np.where(masked, 0, np.exp(shifted))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
    errors = weights * attention.weight_errors(scores, shifted, score_errors)
    of_total = errors.sum(-1, keepdims=True) + _chain_error(scores.shape[-1])
    return Expected(weights, errors + weights * of_total + np.where(masked, 0, _FLUSHED)), hidden


def _times(a: Expected, b: Expected) -> Expected:
    value = a.value * b.value
    error = a.error * (np.abs(b.value) + b.error) + np.abs(a.value) * b.error
    return Expected(value, error + 4 * UNIT * np.abs(value))


def _transposed(x: Expected) -> Expected:
    return Expected(x.value.swapaxes(-1, -2), np.swapaxes(x.error, -1, -2))


def _without_hidden(x: Expected, hidden: Array) -> Expected:
    """Clear the hidden places. A kernel may skip them or not, so a NaN there may stay."""
    error = np.where(hidden, np.where(np.isfinite(x.value), 0, np.inf), x.error)
    return Expected(np.where(hidden, 0, x.value), error)


def _product(weights: Expected, x: Array, hidden: Array, terms: int) -> Expected:
    """Return `weights @ x` over the visible places, for a sum of at most so many terms."""
    weights, not_finite = _without_hidden(weights, hidden), ~np.isfinite(x)
    error = (weights.error + _chain_error(terms) * np.abs(weights.value)) @ np.abs(x)
    value = weights.value @ np.where(not_finite, 0, x)
    if not_finite.any():
        value = np.where(~hidden @ not_finite, np.nan, value)
    return Expected(value, error)


def _sample(grad: Spec, output: Spec, *inputs: Any, **attributes: Any) -> dict[int, Array]:
    return {place + 2: x for place, x in attention.sample(*inputs).items()}


ATTENTION_BACKWARD = register(
    Contract(
        _NAME,
        _infer,
        _reference,
        "each probability's error as in attention, carried through the products, plus "
        "(n / 2 + 8) * 2^-24 times the sum of the n terms' magnitudes for each sum",
    ),
    backward_lowering.lower,
    sample=_sample,
)

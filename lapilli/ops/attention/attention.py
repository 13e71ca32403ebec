"""Scaled dot-product attention: the op, its checks, and its reference with an error bound."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lapilli.base.errors import DTypeError, LimitError, OutOfRangeError, ShapeError
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import BOOL, INT32, Array, as_array
from lapilli.engine.layout import Shape, Spec, broadcast_shapes
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds, typical
from lapilli.ops.attention import lowering
from lapilli.ops.attention.lowering import heads_of

WIDEST_HEAD = 2**16
HIGHEST_FILL = -1e30  # a score is lost in rounding when it is added to this; see softmax.glsl
_SCORES_AT_ONCE = 2**22  # in the reference


def attention(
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
) -> Matrix:
    """Compute `softmax(q @ k.T * scale + mask) @ v` by flash attention, in q's type.

    The inputs are `[..., heads, length, head_dim]`. `k` and `v` may have fewer heads than `q`, if
    that number divides q's. `scale` is 1 / sqrt(head_dim) by default. A bool mask is true where a
    key is visible, and a floating one is added to the scores. `causal` aligns the last query with
    the last key. A query that sees no key gives zeros.

    `key_lengths` says how many keys are in use, with one int32 for each entry of the leading axes
    or one for all. Later keys cost nothing and have no effect, and the last query aligns with the
    last key in use. Lengths in a Matrix are clipped to the number of keys. With `window`, a query
    sees only the keys that are fewer than that many positions from its own.

    `sinks` has a floating logit for each head, as in gpt-oss. It joins each of the head's softmaxes
    without being scaled, and has no value vector, so the keys' weights add up to less than one.

    Memory grows with the length, and not with its square. Blocks of keys that a mask or the window
    hides are skipped, so a NaN in one of their values may or may not reach the result.

    >>> ops.attention(q, k, v, keep[:, None, None, :], causal=True)
    """
    attributes = checked_attributes("attention", causal, scale, window)
    # Stored traces and tuning keys lack these and the window, so each is there only if it is given.
    optional = [uploaded_lengths(key_lengths, k), sinks]
    while optional and optional[-1] is None:
        optional.pop()
    return apply(ATTENTION, (q, k, v, mask, *optional), attributes)[0]


def checked_attributes(op: str, causal: Any, scale: Any, window: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "causal": arguments.flag(causal, op, "causal"),
        "scale": None if scale is None else arguments.real(scale, op, "scale"),
    }
    if window is not None:
        attributes["window"] = min(arguments.integer(window, op, "window", 1), 2**30)
    return attributes


def uploaded_lengths(lengths: Any, k: Matrix) -> Matrix | None:
    if lengths is None or isinstance(lengths, Matrix):
        return lengths
    array, keys = (
        as_array(lengths, "attention"),
        (0, 0, *arguments.matrix(k, "attention", "k").shape)[-2],
    )
    if ((array < 0) | (array > keys)).any():
        raise OutOfRangeError(f"attention: key_lengths {array.tolist()} must be from 0 to {keys}")
    uploaded: Matrix = k.engine.matrix(array)
    return uploaded


def check_sinks(op: str, sinks: Spec | None, heads: int) -> None:
    arguments.floating(op, sinks=sinks)
    if sinks is not None and sinks.shape != (heads,):
        raise ShapeError(f"{op}: sinks is {list(sinks.shape)}, but must be [{heads}], one a head")


def _infer(
    q: Spec,
    k: Spec,
    v: Spec,
    mask: Spec | None,
    lengths: Spec | None = None,
    sinks: Spec | None = None,
    **attributes: Any,
) -> Spec:
    arguments.require("attention", q=q, k=k, v=v)
    arguments.floating("attention", q=q, k=k, v=v)
    shapes = f"(q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)})"
    for wrong, why in (
        (min(q.ndim, k.ndim, v.ndim) < 2, "each needs rank 2 or more"),
        (q.shape[-1:] != k.shape[-1:], "q and k differ in width"),
        (k.shape[-2:-1] != v.shape[-2:-1], "k and v differ in length"),
        (
            0 in q.shape[-1:] + v.shape[-1:] or 0 in map(heads_of, (k, v)),
            "a width or heads is zero",
        ),
    ):
        if wrong:
            raise ShapeError(f"attention: {why} {shapes}; each is [..., heads, length, width]")
    heads = heads_of(q) if heads_of(q) != 1 else max(heads_of(k), heads_of(v))
    if heads % heads_of(k) or heads % heads_of(v):
        raise ShapeError(f"attention: the heads of k and v must divide those of q {shapes}")
    if q.shape[-1] > WIDEST_HEAD:
        raise LimitError(f"attention: a head's width may be at most {WIDEST_HEAD} {shapes}")
    batch = broadcast_shapes([s.shape[:-3] for s in (q, k, v)], f"attention {shapes}")
    rows = (*batch, heads, q.shape[-2]) if max(q.ndim, k.ndim, v.ndim) > 2 else q.shape[:1]
    if mask is not None:
        if mask.dtype == INT32:
            raise DTypeError(f"attention: mask is {mask}, but must be bool (keep) or float (add)")
        scores = (*rows, k.shape[-2])
        pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
        if mask.ndim > len(scores) or any(size not in (1, wanted) for size, wanted in pairs):
            raise ShapeError(
                f"attention: mask {list(mask.shape)} does not broadcast to the scores "
                f"{list(scores)} {shapes}"
            )
    if lengths is not None:
        if lengths.dtype != INT32:
            raise DTypeError(f"attention: key_lengths is {lengths}, but must be int32")
        firsts = zip(lengths.shape, rows[:-1], strict=False)
        if lengths.size != 1 and (
            lengths.ndim >= len(rows) or any(n not in (1, m) for n, m in firsts)
        ):
            raise ShapeError(
                f"attention: key_lengths {list(lengths.shape)} does not match the first axes of "
                f"{list(rows[:-1])} {shapes}"
            )
    check_sinks("attention", sinks, heads)
    return Spec((*rows, v.shape[-1]), q.dtype)


def reference(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    lengths: Array | None = None,
    sinks: Array | None = None,
    *,
    causal: bool,
    scale: float | None,
    window: int | None = None,
    empty_is_nan: bool = False,
    mask_fills: bool = False,
    matrix_units: str = "",
    key_rounding: float = 0.0,
) -> Expected:
    """Compute attention in float64. Each key and value may be off by `key_rounding` of itself.

    With `empty_is_nan`, a query that sees no key gives NaN, as a spelled-out softmax does. With
    `mask_fills`, a mask's element of `HIGHEST_FILL` or less replaces its score, as a `where` does.
    """
    if lengths is not None:  # a cache is mostly empty
        used = slice(int(lengths.max(initial=0)))
        k, v = k[..., used, :], v[..., used, :]
        mask = mask if mask is None or mask.shape[-1:] in ((), (1,)) else mask[..., used]
    heads = max(map(heads_of, (q, k, v))) if heads_of(q) else 0
    k, v = (x.repeat(heads // heads_of(x), -3) if x.ndim > 2 else x for x in (k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    leading = np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    q = bounds.wide(q) * (q.shape[-1] ** -0.5 if scale is None else scale)
    value, error = np.zeros((2, *leading, queries, v.shape[-1]))
    ends = key_counts(lengths, keys, leading)
    if lengths is not None:
        k, v = (np.where(np.arange(keys)[:, None] < ends, bounds.wide(x), 0) for x in (k, v))
    if sinks is not None:
        sinks = bounds.wide(sinks).reshape((-1, 1, 1) if leading else (1, 1))
    for rows, bias in biases((*leading, queries, keys), mask, ends, causal, window):
        value[rows], error[rows] = _attend(
            q[rows], k, bounds.wide(v), bias, sinks, mask_fills, matrix_units, key_rounding
        )
        if empty_is_nan:
            value[rows] = np.where(np.isneginf(bias).all(-1, keepdims=True), np.nan, value[rows])
    return Expected(value, error)


def key_counts(lengths: Array | None, keys: int, leading: Shape) -> Array:
    """Return each sequence's number of keys, in a shape that broadcasts to the scores."""
    if lengths is None:
        return np.asarray(keys)
    shape = lowering.aligned_lengths(lengths.shape, len(leading))
    return lengths.clip(0, keys).reshape(*shape, 1, 1)


def biases(
    scores_shape: Shape, mask: Array | None, ends: Array, causal: bool, window: int | None
) -> Iterator[tuple[Any, Array]]:
    """Yield the index of each block of queries, and what is added to its scores: -inf hides one."""
    *leading, queries, keys = scores_shape
    step = max(1, _SCORES_AT_ONCE // max(1, keys * math.prod(leading)))
    for start in range(0, queries if keys else 0, step):
        rows = np.s_[..., start : start + step, :]
        bias = np.zeros(1) if mask is None else np.broadcast_to(mask, scores_shape)[rows]
        bias = np.where(bias, 0, -np.inf) if bias.dtype == BOOL else bounds.wide(bias)
        distance = np.arange(queries)[start : start + step, None] + ends - queries - np.arange(keys)
        visible = (np.arange(keys) < ends) & (distance >= 0 if causal else True)
        yield rows, np.where(visible & (np.abs(distance) < (window or np.inf)), bias, -np.inf)


def _attend(
    q: Array,
    k: Array,
    v: Array,
    bias: Array,
    sinks: Array | None,
    mask_fills: bool,
    matrix_units: str,
    key_rounding: float,
) -> Expected:
    """Return `softmax(q @ k.T + bias) @ v` and its error bound, for queries that are scaled."""
    products = bounds.product(q, k.swapaxes(-1, -2), matrix_units)
    replaces = bias <= (HIGHEST_FILL if mask_fills else -np.inf)
    scores = np.where(replaces, bias, products.value + bias)
    score_errors: Array | float = np.where(replaces, 0, products.error)
    if key_rounding:
        key_errors = key_rounding * (np.abs(q) @ np.abs(k).swapaxes(-1, -2))
        score_errors = score_errors + key_errors
    if sinks is not None:  # a sink is one more key, whose score is exact and whose value is zero
        sees_no_key = np.isneginf(scores).all(-1, keepdims=True)
        scores = np.concatenate([scores, np.where(sees_no_key, -np.inf, sinks)], -1)
        score_errors, v = _with_zeros(score_errors, -1), _with_zeros(v, -2)
    masked = np.isneginf(scores)
    shifted = np.where(masked, 0, scores - scores.max(-1, keepdims=True))
    probabilities = np.where(masked, 0, np.exp(shifted))
    total, total_error = bounds.product(probabilities, np.ones((probabilities.shape[-1], 1)))
    total = np.maximum(total, 1)
    value, error = (
        np.asarray(sums / total) for sums in bounds.product(probabilities, v, matrix_units)
    )
    probabilities /= total
    if typical.mode.sums:  # the bound has room for the denominator's error, but this has none
        error = error + np.abs(value) * total_error / total
    if matrix_units:  # weights go to float16, maybe truncated, and scaled: the tiny are 2^-29
        error = error + np.where(masked, 0, 2.0**-10 * probabilities + 2.0**-29) @ np.abs(v)
    if key_rounding:
        error = error + key_rounding * (probabilities @ np.abs(v))
    # A weight's error enters both the numerator and the denominator.
    probability_errors = probabilities * weight_errors(scores, shifted, score_errors)
    error = (
        2 * error
        + probability_errors @ np.abs(v)
        + probability_errors.sum(-1)[..., None] * np.abs(value)
    )
    if (not_finite := ~np.isfinite(v)).any():
        # A kernel may skip a masked key, so a NaN in its value may or may not reach the result.
        only_masked = (masked @ not_finite) & ~(~masked @ not_finite)
        value = np.where(only_masked, probabilities @ np.where(not_finite, 0, v), value)
        error = np.where(only_masked, np.inf, error)
    return Expected(value, error)


def weight_errors(scores: Array, shifted: Array, score_errors: Array | float) -> Array:
    """Return the relative error of each `exp(shifted)`, which is a score less its row's maximum."""
    exponents = score_errors + UNIT * (4 * np.abs(scores) + 6 * np.abs(shifted) + 32)
    return np.asarray(np.expm1(np.where(np.isneginf(scores), 0, np.minimum(exponents, 20))))


def _with_zeros(array: Array | float, axis: int) -> Array:
    """Lengthen an axis by one place, which holds zeros."""
    padding = [(0, 0)] * np.ndim(array)
    padding[axis] = (0, 1)
    return np.pad(array, padding)


def sample(
    q: Spec,
    k: Spec,
    v: Spec,
    mask: Spec | None,
    lengths: Spec | None = None,
    sinks: Spec | None = None,
    **attributes: Any,
) -> dict[int, Array]:
    """Return lengths as in a cache that is at least half full, and holds the queries' own keys."""
    if lengths is None:
        return {}
    keys = k.shape[-2]
    least = min(max(keys // 2 + 1, q.shape[-2]), keys)
    return {4: np.random.default_rng(0).integers(least, keys + 1, lengths.shape, np.int32)}


ATTENTION = register(
    Contract(
        "attention",
        _infer,
        reference,
        "each score's error as a sum over the width, as a relative error of its weight, plus "
        "twice the error of the sum over the keys; on matrix units, twice those sums' errors, "
        "and 2^-9 of each weight",
        arithmetics=("matrix_units",),
    ),
    lowering.lower,
    sample=sample,
)

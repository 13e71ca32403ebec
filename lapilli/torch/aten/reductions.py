"""Reductions, scans and sorts."""

import math
from collections.abc import Callable
from typing import Any

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.engine.dtypes import BOOL, FLOAT32, FLOATS, INT32
from lapilli.frontend.graph import Call
from lapilli.frontend.scattering import scan, scatter_rows
from lapilli.frontend.values import INT64, OVERFLOW, along, cast, leaves_int32
from lapilli.torch.aten.rules import Sizes, maps

Axes = Sizes | int | None
maps("amax max.default", along=True)(ops.max)
maps("amin min.default", along=True)(ops.min)
maps("logsumexp", along=True, floats=True)(ops.logsumexp)


def _numbers(x: Matrix) -> Matrix:
    return cast(x, INT32) if x.dtype == BOOL else x


def _in_result_type(reduce: Callable[..., Matrix]) -> Callable[..., Matrix]:
    def rule(x: Matrix, axes: Axes = None, *keepdims: bool, call: Call) -> Matrix:
        if x.dtype in FLOATS and call.node.outputs[0].dtype == INT64:
            call.require(leaves_int32(x) | ops.isnan(x), lp.LimitError, OVERFLOW)
        return reduce(cast(x, call.dtype), axes, *keepdims)

    return rule


def _of_truths(reduce: Callable[..., Matrix]) -> Callable[..., Matrix]:
    """Unlike the others, these take an empty list as no axis."""
    return lambda x, axes=None, keepdims=False: x != 0 if axes == [] else reduce(x, axes, keepdims)


for _name in ("sum", "prod", "mean", "cumsum"):
    maps(_name, along=True)(_in_result_type(getattr(ops, _name)))
maps("any", along=True)(_of_truths(ops.any))
maps("all", along=True)(_of_truths(ops.all))
maps("argmax", along=True)(lambda x, *rest: ops.argmax(_numbers(x), *rest))
maps("argmin", along=True)(lambda x, *rest: ops.argmin(_numbers(x), *rest))


@maps("max.dim", along=True)
def greatest(x: Matrix, axis: int, keepdims: bool) -> tuple[Matrix, Matrix]:
    return ops.max(x, axis, keepdims), ops.argmax(_numbers(x), axis, keepdims)


@maps("min.dim", along=True)
def least(x: Matrix, axis: int, keepdims: bool) -> tuple[Matrix, Matrix]:
    return ops.min(x, axis, keepdims), ops.argmin(_numbers(x), axis, keepdims)


@maps("var.correction", along=True)
def variance(x: Matrix, axes: Axes, *, correction: float = 1, keepdim: bool = False) -> Matrix:
    if correction >= 0:
        return ops.var(x, axes, keepdim, ddof=correction)
    plain = ops.var(x, axes, keepdim)
    count = x.size // max(plain.size, 1)
    return plain * (count / (count - correction))


@maps("var_mean.correction", along=True)
def variance_and_mean(x: Matrix, axes: Axes, **options: Any) -> tuple[Matrix, Matrix]:
    return variance(x, axes, **options), ops.mean(x, axes, options.get("keepdim", False))


@maps("histc", floats=True)
def histogram(x: Matrix, bins: int, low: Any, high: Any, *, call: Call) -> Matrix:
    """Count the elements in equal bins. If the limits are equal, they are taken from the data."""
    x = cast(x, FLOAT32).reshape(-1)
    if not x.size:
        return call.engine.zeros(bins)
    if low == high:
        call.require(~ops.isfinite(x), RuntimeError, "the range of the values is not finite")
        margin = cast(x.min() == x.max(), FLOAT32)
        low, high = x.min() - margin, x.max() + margin
    indices = ops.minimum(cast((x - low) * bins // (high - low), INT32), bins - 1)
    indices = ops.where((x >= low) & (x <= high), indices, bins)  # an extra bin, which is dropped
    return scatter_rows(call.engine.zeros(bins + 1, INT32), indices, ops.ones_like(indices), "add")[
        :bins
    ]


@maps("cumprod", along=True, overflows=True)
def cumprod(x: Matrix, axis: int, *, call: Call) -> Matrix:
    x = cast(cast(x, call.dtype), FLOAT32 if call.dtype in FLOATS else INT32)
    return scan([x], axis, lambda a, b: [a * b])[0]


@maps("logcumsumexp", along=True)
def logcumsumexp(x: Matrix, axis: int) -> Matrix:
    return scan([cast(x, FLOAT32)], axis, lambda a, b: [ops.logsumexp(ops.stack([a, b]), 0)])[0]


def _running(wins: Callable[[Matrix, Matrix], Matrix]) -> Callable[..., list[Matrix]]:
    def combine(a: Matrix, a_index: Matrix, b: Matrix, b_index: Matrix) -> list[Matrix]:
        later = wins(b, a) | (b != b)
        return [ops.where(later, b, a), ops.where(later, b_index, a_index)]

    def rule(x: Matrix, axis: int) -> list[Matrix]:
        indices = x.engine.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
        return scan([x, ops.broadcast_to(indices, x.shape)], axis, combine) if x.size else [x, x]

    return rule


maps("cummax", along=True)(_running(ops.greater_equal))
maps("cummin", along=True)(_running(ops.less_equal))


@maps("sort", along=True)
def sort(x: Matrix, axis: int = -1, reverse: bool = False, **named: Any) -> tuple[Matrix, Matrix]:
    """Our sort is always stable."""
    axis, reverse = named.get("dim", axis), named.get("descending", reverse)
    order = ops.argsort(_numbers(x), axis, descending=reverse)
    return ops.take_along_axis(x, order, axis) if x.size else x, order


@maps("topk", along=True)
def topk(x: Matrix, k: int, axis: int, largest: bool, in_order: bool) -> tuple[Matrix, Matrix]:
    return ops.topk(_numbers(x), k, axis, largest)


def _ranked(x: Matrix, rank: Any, axis: int, keepdims: bool) -> list[Matrix]:
    """Return each line's value and index at `rank`, which counts from 0 and may vary by line."""
    ranks = ops.broadcast_to(x.engine.full((), 0) + rank, along(x, axis, slice(1)).shape)
    picked = [ops.take_along_axis(each, ranks, axis) for each in sort(x, axis)]
    return picked if keepdims else [ops.squeeze(each, axis) for each in picked]


@maps("kthvalue", along=True)
def kth_value(x: Matrix, k: int, axis: int, keepdims: bool) -> list[Matrix]:
    return _ranked(x, k - 1, axis, keepdims)


@maps("median.dim", along=True)
def median(x: Matrix, axis: int, keepdims: bool) -> list[Matrix]:
    """NaN sorts last, and the first one is the median of a line that has any."""
    length, numbers = x.shape[axis], ops.sum(x == x, axis, True)
    return _ranked(x, ops.where(numbers < length, numbers, (length - 1) // 2), axis, keepdims)


@maps("nanmedian.dim", along=True)
def median_of_numbers(x: Matrix, axis: int, keepdims: bool) -> list[Matrix]:
    return _ranked(x, ops.maximum(ops.sum(x == x, axis, True) - 1, 0) // 2, axis, keepdims)


def _of_all(find: Callable[..., list[Matrix]]) -> Callable[[Matrix], Matrix]:
    return lambda x: find(x.reshape(-1), 0, False)[0] if x.size else x.engine.full((), math.nan)


maps("median.default")(_of_all(median))
maps("nanmedian.default")(_of_all(median_of_numbers))

"""Reductions, ArgMax and ArgMin, and running sums."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import BOOL, INT32, Array
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import Data, Integers, apply, cast, is_float, reduce, widened
from lapilli.onnx.operators.registry import operator

Reduction = Callable[[Data, Sequence[int], bool], Data]
_BACKWARDS = slice(None, None, -1)


def _reduction(name: str, **traits: Any) -> Callable[[Reduction], Reduction]:
    def register(function: Reduction) -> Reduction:
        @operator(name, host=("axes",), folds=True, **traits)
        def lower(
            x: Data, axes: Integers | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
        ) -> Data:
            chosen = values.axes_of(() if axes is None else axes, x.ndim)
            if not chosen and not noop_with_empty_axes:
                chosen = list(range(x.ndim))
            return function(x, chosen, bool(keepdims))

        return function

    return register


def _real(x: Data) -> Data:
    return widened(x) if is_float(x.dtype) else cast(x, np.dtype(np.float64))


def _extreme(kind: str, x: Data, axes: Sequence[int], keepdims: bool) -> Data:
    if all(x.shape[axis] for axis in axes):
        return reduce(kind, x, axes, keepdims)
    shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes]
    if is_float(x.dtype):
        return values.full(shape, -math.inf if kind == "max" else math.inf, x.dtype)
    if x.dtype == BOOL:
        return values.full(shape, kind == "min", BOOL)
    raise ShapeError(f"the integers {list(x.shape)} have no elements along the axes {list(axes)}")


_reduction("ReduceSum")(functools.partial(reduce, "sum"))
_reduction("ReduceProd")(functools.partial(reduce, "prod"))
_reduction("ReduceMax")(functools.partial(_extreme, "max"))
_reduction("ReduceMin")(functools.partial(_extreme, "min"))


@_reduction("ReduceMean")
def _mean(x: Data, axes: Sequence[int], keepdims: bool) -> Data:
    if is_float(x.dtype):
        return reduce("mean", x, axes, keepdims)
    count = math.prod(x.shape[axis] for axis in axes)
    return apply("quotient", reduce("sum", x, axes, keepdims), count)


@_reduction("ReduceL1", overflows=True)
def _l1_norm(x: Data, axes: Sequence[int], keepdims: bool) -> Data:
    return reduce("sum", apply("absolute", x), axes, keepdims)


@_reduction("ReduceSumSquare", overflows=True)
def _sum_of_squares(x: Data, axes: Sequence[int], keepdims: bool) -> Data:
    x = widened(x)
    return reduce("sum", apply("multiply", x, x), axes, keepdims)


@_reduction("ReduceL2", overflows=True)
def _l2_norm(x: Data, axes: Sequence[int], keepdims: bool) -> Data:
    return apply("sqrt", _sum_of_squares(_real(x), axes, keepdims))


@_reduction("ReduceLogSum")
def _log_sum(x: Data, axes: Sequence[int], keepdims: bool) -> Data:
    return apply("log", reduce("sum", _real(x), axes, keepdims))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(x: Data, axes: Sequence[int], keepdims: bool) -> Data:
    if isinstance(x, Matrix):
        return ops.logsumexp(x, list(axes), keepdims) if axes else x
    values.check_folded(x.shape)
    exact = x.astype(np.float64)
    return np.asarray(np.logaddexp.reduce(exact, tuple(axes), keepdims=keepdims))


def _arg_extreme(
    kind: str, x: Data, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Data:
    axis = values.axis_of(axis, x.ndim)
    x = values.along(x, axis, _BACKWARDS) if select_last_index else x
    if isinstance(x, Matrix):
        index: Data = getattr(ops, kind)(
            cast(x, INT32) if x.dtype == BOOL else x, axis, bool(keepdims)
        )
    else:
        values.check_folded(x.shape)
        index = np.asarray(getattr(np, kind)(widened(x), axis, keepdims=bool(keepdims)))
    return apply("subtract", x.shape[axis] - 1, index) if select_last_index else index


operator("ArgMax", folds=True)(functools.partial(_arg_extreme, "argmax"))
operator("ArgMin", folds=True)(functools.partial(_arg_extreme, "argmin"))


@operator("CumSum", host=("axis",), folds=True)
def running_sum(x: Data, axis: Array, *, exclusive: int, reverse: int) -> Data:
    chosen = values.axis_of(values.number(axis, "axis"), x.ndim)
    order = _BACKWARDS if reverse else slice(None)
    x = values.along(x, chosen, order)
    if isinstance(x, Matrix):
        return values.along(ops.cumsum(x, chosen, exclusive=bool(exclusive)), chosen, order)
    values.check_folded(x.shape)
    sums: Array = np.cumsum(np.asarray(widened(x)), chosen)
    if exclusive:
        sums = np.roll(sums, 1, chosen)
        np.moveaxis(sums, chosen, 0)[:1] = 0
    return values.along(sums, chosen, order)

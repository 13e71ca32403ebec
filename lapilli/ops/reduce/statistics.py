"""Reductions that carry two numbers through one pass: variance, logsumexp and cross-entropy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lapilli.base.errors import DTypeError, ShapeError
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register, register_shared
from lapilli.engine.dtypes import FLOAT32, FLOATS, INT32, INT32_RANGE, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.reports import fault_code
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.reduce import teams
from lapilli.ops.reduce.reductions import (
    Axes,
    GivenAxes,
    as_rows,
    reduced_axes,
    reduced_shape,
    reduction,
)

KERNEL = Kernel("statistics", "reduce/statistics.comp")
_KINDS = {"var": 0, "std": 1, "logsumexp": 2}


def var(x: Matrix, axis: GivenAxes = None, keepdims: bool = False, *, ddof: float = 0) -> Matrix:
    """The variance of floats, with n - `ddof` as its divisor. PyTorch's default is `ddof=1`."""
    return _spread("var", x, axis, keepdims, ddof)


def std(x: Matrix, axis: GivenAxes = None, keepdims: bool = False, *, ddof: float = 0) -> Matrix:
    """The square root of `var`."""
    return _spread("std", x, axis, keepdims, ddof)


def logsumexp(x: Matrix, axis: GivenAxes = None, keepdims: bool = False) -> Matrix:
    """`log(sum(exp(x)))` over an axis, several, or all, with no overflow on the way."""
    return apply(LOGSUMEXP, (x,), reduction("logsumexp", axis, keepdims))[0]


def class_losses(logits: Matrix, target: Matrix, axis: int, ignore_index: int) -> Matrix:
    """The cross-entropy of each row along an axis with its int32 class, in float32."""
    ignored = arguments.integer(ignore_index, "cross_entropy", "ignore_index")
    if ignored not in INT32_RANGE:
        raise DTypeError(f"cross_entropy: ignore_index {ignored} does not fit int32")
    attributes = {"axis": axis, "ignore_index": ignored}
    return apply(CROSS_ENTROPY, (logits, target), attributes)[0]


def _spread(op: str, x: Matrix, axis: GivenAxes, keepdims: bool, ddof: float) -> Matrix:
    attributes = {**reduction(op, axis, keepdims), "ddof": arguments.real(ddof, op, "ddof")}
    return apply(SPREADS[op], (x,), attributes)[0]


def _infer(op: str, x: Spec, *, axis: Axes, keepdims: bool, ddof: float = 0) -> Spec:
    if op != "logsumexp":
        arguments.floating(op, x=x)
    shape = reduced_shape(x.shape, reduced_axes(op, x.shape, axis), keepdims)
    return Spec(shape, x.dtype if x.dtype in FLOATS else FLOAT32)


def _infer_losses(logits: Spec, target: Spec, *, axis: int, ignore_index: int) -> Spec:
    op = "cross_entropy"
    arguments.require(op, logits=logits, target=target)
    arguments.floating(op, logits=logits)
    shape = reduced_shape(logits.shape, (axis,), False)
    if target.dtype != INT32:
        raise DTypeError(f"{op}: target is {target}, but must be int32 classes or probabilities")
    arguments.shaped(op, shape, f"the logits {list(logits.shape)} less axis {axis}", target=target)
    if not logits.shape[axis]:
        raise ShapeError(f"{op}: the logits {list(logits.shape)} have no classes along axis {axis}")
    return Spec(shape, FLOAT32)


def _reference_spread(op: str, x: Array, *, axis: Axes, keepdims: bool, ddof: float) -> Expected:
    rows = bounds.wide(as_rows(op, x, axis, keepdims))
    count, rows = rows.shape[-1], rows - rows[..., :1]
    apart = np.abs(rows - rows.sum(-1, keepdims=True) / count)
    squares, reach = (apart**2).sum(-1), np.abs(rows).sum(-1) / max(count, 1)
    drift = 4 * bounds.sum_error(count, reach)  # of the running mean
    error = 4 * bounds.sum_error(count, squares) + drift * (apart.sum(-1) + count * drift)
    error = np.where(squares + count * reach**2 < 1e38, error + count * 2.0**-125, np.inf)
    value, error = (np.asarray(part / max(count - ddof, 0.0)) for part in (squares, error))
    if op == "std":
        value, error = np.sqrt(value), np.sqrt(value) - np.sqrt(np.maximum(value - error, 0))
        error = np.where(
            np.isfinite(squares) & (squares >= 1e37), np.inf, error + 12 * UNIT * value
        )
    return Expected(np.asarray(value), np.where(np.isfinite(value), error, 0))


def _log_sum_exp(rows: Array, less: Array | float) -> Expected:
    top = rows.max(-1, initial=-np.inf)
    weights = np.exp(rows - top[..., None])
    total = weights.sum(-1)
    value = np.where(np.isfinite(top), top - less + np.log(total), top)
    # Vulkan's exp errs in proportion to its argument, and a running sum is rescaled as it goes.
    depth = np.nansum(weights * (top[..., None] - rows), -1) / total
    error = bounds.sum_error(rows.shape[-1], np.asarray(4.0))
    error = error + UNIT * (16 + 6 * depth + 14 * np.log(total) + 2 * np.abs(top - less))
    return Expected(value, np.where(np.isfinite(value), error, 0))


def _reference_logsumexp(op: str, x: Array, *, axis: Axes, keepdims: bool) -> Expected:
    return _log_sum_exp(bounds.wide(as_rows(op, x, axis, keepdims)), 0.0)


def _reference_losses(logits: Array, target: Array, *, axis: int, ignore_index: int) -> Expected:
    rows = np.moveaxis(bounds.wide(logits), axis, -1)
    counted = (target != ignore_index) & (target >= 0) & (target < rows.shape[-1])
    picked = np.take_along_axis(rows, np.where(counted, target, 0)[..., None], -1)[..., 0]
    value, error = _log_sum_exp(rows, picked)
    value = np.where(np.isfinite(rows.max(-1)), value, np.nan)
    return Expected(np.where(counted, value, 0), error)


def _lower(
    op: str, b: Builder, x: Layout, y: Layout, *, axis: Axes, keepdims: bool, ddof: float = 0
) -> None:
    if not x.size:
        strided.fill(b, y, -np.inf if op == "logsumexp" else np.nan)
        return
    rows = teams.grid(b, x, reduced_axes(op, x.shape, axis))
    _reduce(b, _KINDS[op], rows, {"y": y}, {"divisor": float(max(rows.shape[-1] - ddof, 0))})


def _lower_losses(
    b: Builder, logits: Layout, target: Layout, y: Layout, *, axis: int, ignore_index: int
) -> None:
    push = {"ignored": ignore_index, "fault_code": fault_code(b.name)}
    _reduce(b, _KINDS["logsumexp"], teams.grid(b, logits, [axis]), {"y": y, "target": target}, push)


def _reduce(
    b: Builder, kind: int, x: Layout, per_row: Mapping[str, Layout], given: Mapping[str, Any]
) -> None:
    workers, (lines, columns, width) = teams.choose(b, x), x.shape
    views = {name: strided.reshaped(b, view, lines, columns, 1) for name, view in per_row.items()}
    if "target" in views:
        views["fault"] = b.fault().view(1, 1, 4)
    push = {"divisor": 1.0, "ignored": 0, **given}
    push |= {"measured": workers.segment, "segments": workers.segments}
    if workers.segments == 1:
        teams.dispatch(b, KERNEL, workers, {"x": x, **views}, push, {"KIND": kind})
        return
    inputs = {"x": x, "partials": b.temporary((lines, columns, 2 * workers.segments))}
    teams.dispatch(b, KERNEL, workers, inputs, push, {"KIND": kind, "PHASE": teams.MEASURE})
    whole = replace(workers, segment=width)
    teams.dispatch(b, KERNEL, whole, inputs | views, push, {"KIND": kind, "PHASE": teams.APPLY})


_SPREAD_BOUND = "that of a sum of the squares, and what the mean's own error moves"
_EXPONENT_BOUND = "about (2 min(n, 8192) + 64 + 2 |result|) * 2^-24"
SPREADS = {
    op: register_shared(op, _infer, _reference_spread, _lower, _SPREAD_BOUND)
    for op in ("var", "std")
}
LOGSUMEXP = register_shared("logsumexp", _infer, _reference_logsumexp, _lower, _EXPONENT_BOUND)
CROSS_ENTROPY = register(
    Contract("cross_entropy", _infer_losses, _reference_losses, _EXPONENT_BOUND), _lower_losses
)

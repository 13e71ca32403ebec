"""Sums, means, products, extremes and truths over any axes."""

import builtins
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lapilli.base.errors import DTypeError, LimitError, ShapeError
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Expected, register_shared
from lapilli.engine.dtypes import BOOL, FLOAT32, FLOATS, INT32, Array
from lapilli.engine.layout import Layout, Shape, Spec, resolve_axis
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.reports import fault_code
from lapilli.ops import arguments, bounds
from lapilli.ops.reduce import teams

GivenAxes = int | Sequence[int] | None
Axes = tuple[int, ...] | None
KERNEL = Kernel("reduce", "reduce/reduce.comp")
INTEGER_KERNEL = Kernel("reduce/integers")
_KINDS = {"sum": 0, "mean": 0, "prod": 1, "max": 2, "argmax": 2, "min": 3, "argmin": 3}
_KINDS |= {"any": 2, "all": 3}
_ARITHMETIC, _TRUTHS = ("sum", "mean", "prod"), ("any", "all")
WIDEN_ADVICE = "use x.astype(lp.float32) for a rounded result, or x.numpy() for NumPy's int64"


def sum(x: Matrix, axis: GivenAxes = None, keepdims: bool = False) -> Matrix:
    """The sum over an axis, several, or all.

    Integers and bools give an exact int32. One that does not fit raises when it is read.

    >>> ops.sum(x, axis=(0, 2), keepdims=True)
    """
    return reduce("sum", x, axis, keepdims)


def mean(x: Matrix, axis: GivenAxes = None, keepdims: bool = False) -> Matrix:
    """The mean of floats over an axis, several, or all. That of no elements is NaN."""
    return reduce("mean", x, axis, keepdims)


def max(x: Matrix, axis: GivenAxes = None, keepdims: bool = False) -> Matrix:
    """The greatest value over an axis, several, or all; NaN if there is one."""
    return reduce("max", x, axis, keepdims)


def min(x: Matrix, axis: GivenAxes = None, keepdims: bool = False) -> Matrix:
    """The least value over an axis, several, or all; NaN if there is one."""
    return reduce("min", x, axis, keepdims)


def prod(x: Matrix, axis: GivenAxes = None, keepdims: bool = False) -> Matrix:
    """The product over an axis, several, or all. Integers are treated as in `sum`."""
    return reduce("prod", x, axis, keepdims)


def any(x: Matrix, axis: GivenAxes = None, keepdims: bool = False) -> Matrix:
    """Whether any element is not zero, over an axis, several, or all."""
    return reduce("any", x, axis, keepdims)


def all(x: Matrix, axis: GivenAxes = None, keepdims: bool = False) -> Matrix:
    """Whether no element is zero, over an axis, several, or all."""
    return reduce("all", x, axis, keepdims)


def argmin(x: Matrix, axis: int | None = None, keepdims: bool = False) -> Matrix:
    """Return the int32 index of the least value along an axis, or in the flattened `x`.

    Of equal values it gives the first, and NaN counts as the least.
    """
    return reduce("argmin", x, axis, keepdims)


def argmax(x: Matrix, axis: int | None = None, keepdims: bool = False) -> Matrix:
    """Return the int32 index of the greatest value along an axis, or in the flattened `x`.

    Of equal values it gives the first, and NaN counts as the greatest.
    """
    return reduce("argmax", x, axis, keepdims)


def reduce(kind: str, x: Matrix, axis: GivenAxes = None, keepdims: bool = False) -> Matrix:
    return apply(REDUCTIONS[kind], (x,), reduction(kind, axis, keepdims))[0]


def reduction(op: str, axis: GivenAxes, keepdims: bool) -> dict[str, Any]:
    """The attributes. As in PyTorch, an empty list of axes stands for all of them."""
    several = isinstance(axis, list | tuple) and not op.startswith("arg")
    given: Sequence[object] = axis if several else [] if axis is None else [axis]  # type: ignore[assignment]
    return {
        "axis": tuple([arguments.integer(item, op, "axis") for item in given]) or None,
        "keepdims": arguments.flag(keepdims, op, "keepdims"),
    }


def reduced_axes(op: str, shape: Shape, axis: Axes) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(len(shape)))
    axes = sorted(resolve_axis(item, len(shape) or 1, op) for item in axis)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{op}: axis {list(axis)} names an axis of {list(shape)} twice")
    return tuple(axes) if shape else ()


def reduced_shape(shape: Shape, axes: tuple[int, ...], keepdims: bool) -> Shape:
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)


def _infer(kind: str, x: Spec, *, axis: Axes, keepdims: bool) -> Spec:
    arguments.require(kind, x=x)
    axes = reduced_axes(kind, x.shape, axis)
    if kind == "mean":
        arguments.floating(kind, x=x)
    if kind.startswith("arg") and x.dtype == BOOL:
        raise DTypeError(f"{kind}: is not defined for bool matrices; use astype")
    if kind in _TRUTHS:
        return Spec(reduced_shape(x.shape, axes, keepdims), BOOL)
    if kind not in _ARITHMETIC and 0 in [x.shape[item] for item in axes]:
        raise ShapeError(f"{kind}: x {list(x.shape)} has no elements along the axes {list(axes)}")
    counts = kind.startswith("arg") or (kind in _ARITHMETIC and x.dtype == BOOL)
    return Spec(reduced_shape(x.shape, axes, keepdims), INT32 if counts else x.dtype)


def as_rows(op: str, x: Array, axis: Axes, keepdims: bool) -> Array:
    """The result's shape, and then one axis with all that goes into each element."""
    axes = reduced_axes(op, x.shape, axis)
    count = math.prod(x.shape[item] for item in axes)
    rows = np.moveaxis(x, axes, range(-len(axes), 0))
    return rows.reshape(*reduced_shape(x.shape, axes, keepdims), count)


def _reference(kind: str, x: Array, *, axis: Axes, keepdims: bool) -> Expected:
    rows = as_rows(kind, x, axis, keepdims)
    count = rows.shape[-1]
    if kind in _TRUTHS:
        return Expected(np.asarray(getattr(bounds.wide(rows) != 0, kind)(-1)))
    if x.dtype in (INT32, BOOL):  # a kernel that reports an overflow stores the low 32 bits
        return Expected(np.asarray(getattr(rows.astype(np.int64), kind)(-1)).astype(INT32))
    rows = bounds.wide(rows)
    if kind not in _ARITHMETIC:
        return Expected(np.asarray(getattr(rows, kind)(-1)))
    if kind == "prod":
        value = np.asarray(rows.prod(-1))
        # Some order of the factors may leave float32's range on the way.
        powers = np.nan_to_num(np.log2(np.abs(rows)), posinf=0, neginf=0)
        risky = (powers.clip(min=0).sum(-1) > 127) | (powers.clip(max=0).sum(-1) < -126)
        error = (count + 8) * UNIT * np.abs(np.nan_to_num(value, posinf=0, neginf=0))
        return Expected(value, np.where(risky, np.inf, error))
    magnitude = np.sum(rows, -1, where=(rows > 0) & (rows < np.inf))
    magnitude -= np.sum(rows, -1, where=(rows < 0) & (rows > -np.inf))
    error = np.where(magnitude > np.finfo(FLOAT32).max, np.inf, bounds.sum_error(count, magnitude))
    divisor = count if kind == "mean" else 1
    return Expected(np.asarray(rows.sum(-1) / divisor), error / (divisor or 1))


def _lower(kind: str, b: Builder, x: Layout, y: Layout, *, axis: Axes, keepdims: bool) -> None:
    empty = Layout.dense((1, y.size, 0), x.dtype)
    rows = teams.grid(b, x, reduced_axes(kind, x.shape, axis)) if x.size else empty
    if kind in _ARITHMETIC and y.dtype == INT32:
        _reduce_integers(b, kind, rows, y)
    else:
        reduce_rows(b, kind, rows, y, key="row")


def _reduce_integers(b: Builder, kind: str, x: Layout, y: Layout) -> None:
    """Add or multiply each row of the grid `x`, through partial results of 64 bits."""
    lines, columns, count = x.shape
    fault = b.fault().view(1, 1, 4) if may_overflow(x, count) else None
    x_high: Layout | None = None
    key: str | None = "row"
    while True:
        # Subgroup operations have no 64-bit sums here.
        workers = replace(_reachable(b, teams.choose(b, x, key=key), x), reduction="shared")
        shape = (lines, columns, workers.segments)
        is_last = workers.segments == 1
        low = y.view(*shape) if is_last else b.temporary(shape, INT32)
        high = None if is_last else b.temporary(shape, INT32)
        for part, start, piece in _stretches(b, workers, x):
            first = start // workers.segment
            views = {
                "x": piece if count else None,
                "x_high": x_high and x_high.narrow(2, start, piece.shape[2]),
                "y": low.narrow(2, first, part.segments),
                "y_high": high and high.narrow(2, first, part.segments),
                "fault": fault if is_last else None,
            }
            push = {"fault_code": fault_code(b.name)}
            teams.dispatch(b, INTEGER_KERNEL, part, views, push, {"PRODUCT": kind == "prod"})
        if is_last:
            return
        x, x_high, key = low, high, None


def may_overflow(x: Layout, count: int) -> bool:
    """Whether the sum or product of `count` elements of `x` can leave int32."""
    return count >= 2**31 if x.dtype == BOOL else x.dtype == INT32 and count > 1


def _sum_overflow(high: int, low: int) -> LimitError:
    return LimitError(f"sum: the result {(high << 32) + low:,} does not fit int32; {WIDEN_ADVICE}")


def _product_overflow(high: int, low: int) -> LimitError:
    return LimitError(f"prod: the result does not fit int32; {WIDEN_ADVICE}")


def reduce_rows(b: Builder, kind: str, x: Layout, y: Layout, *, key: str | None = None) -> None:
    """Reduce each row of the grid `x` to an element of `y`, through partial results if need be."""
    lines, columns, count = x.shape
    finds, places = kind.startswith("arg"), None
    constants = {"KIND": _KINDS[kind], "TRUTH": kind in _TRUTHS}
    while True:
        workers = _reachable(b, teams.choose(b, x, key=key), x)
        shape = (lines, columns, workers.segments)
        if workers.segments == 1:
            values, found = (None, y.view(*shape)) if finds else (y.view(*shape), None)
        else:
            values = b.temporary(
                shape, FLOAT32 if y.dtype in FLOATS or (finds and x.dtype in FLOATS) else INT32
            )
            found = b.temporary(shape, INT32) if finds else None
        divisor = count if kind == "mean" and workers.segments == 1 else 1
        for part, start, piece in _stretches(b, workers, x):
            first = start // workers.segment
            views = {
                "x": piece if count else None,
                "places": places,
                "y": values and values.narrow(2, first, part.segments),
                "place": found and found.narrow(2, first, part.segments),
            }
            push = {"first_place": start, "divisor": float(divisor)}
            teams.dispatch(b, KERNEL, part, views, push, constants)
        if workers.segments == 1 or values is None:
            return
        x, places, key = values, found, None


def _reach(b: Builder, x: Layout) -> int:
    """How many elements of a row to bind at a time, which leaves room for its neighbours."""
    return b.target.limits.storage_range // 2 // (x.dtype.itemsize * (abs(x.strides[2]) or 1))


def _reachable(b: Builder, workers: teams.Teams, x: Layout) -> teams.Teams:
    """The teams, with segments that one binding reaches however far apart their elements lie."""
    return replace(
        workers, segment=builtins.min(workers.segment, builtins.max(4, _reach(b, x) // 4 * 4))
    )


def _stretches(
    b: Builder, workers: teams.Teams, x: Layout
) -> Iterator[tuple[teams.Teams, int, Layout]]:
    """The rows cut between segments into bindable stretches, each with its teams and its start."""
    length = builtins.max(1, _reach(b, x) // workers.segment) * workers.segment
    for start in range(0, workers.width or 1, length):
        width = builtins.min(length, workers.width - start)
        yield replace(workers, width=width), start, x.narrow(2, start, width)


REDUCTIONS = {
    "sum": register_shared(
        "sum", _infer, _reference, _lower, bounds.SUM_BOUND, fault=_sum_overflow
    ),
    "mean": register_shared("mean", _infer, _reference, _lower, f"{bounds.SUM_BOUND}, over n"),
    "prod": register_shared(
        "prod", _infer, _reference, _lower, "(n + 8) * 2^-24 of the result", fault=_product_overflow
    ),
    **{
        kind: register_shared(kind, _infer, _reference, _lower)
        for kind in ("max", "min", "argmax", "argmin", *_TRUTHS)
    },
}

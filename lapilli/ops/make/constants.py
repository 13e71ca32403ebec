"""Matrices of one value, ranges, and the identity. `engine=None` is the default engine."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lapilli.base.errors import ArgumentError, DTypeError, LimitError, ShapeError
from lapilli.engine import dtypes
from lapilli.engine.call import apply
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import BOOL, INT32, INT32_RANGE
from lapilli.engine.engine import Engine, engine_or_default
from lapilli.engine.layout import Layout, Shape, Spec, as_shape
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.recipe import Scalar
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.functions import where
from lapilli.ops.make.generate import ARANGE
from lapilli.ops.shape.views import broadcast_to

Sizes = int | Sequence[int]


def zeros(shape: Sizes, dtype: DTypeLike = "float32", *, engine: Engine | None = None) -> Matrix:
    """A matrix of zeros."""
    return engine_or_default(engine, "zeros").zeros(shape, dtype)


def ones(shape: Sizes, dtype: DTypeLike = "float32", *, engine: Engine | None = None) -> Matrix:
    """A matrix of ones."""
    return _filled(engine_or_default(engine, "ones"), shape, 1.0, dtype, "ones")


def full(
    shape: Sizes,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    engine: Engine | None = None,
) -> Matrix:
    """Return a matrix filled with a number, or with values that broadcast to `shape`.

    Without `dtype`, the values decide the type.
    """
    if engine is None and isinstance(fill_value, Matrix):
        engine = fill_value.engine
    return _filled(engine_or_default(engine, "full"), shape, fill_value, dtype, "full")


def zeros_like(x: Matrix, dtype: DTypeLike | None = None) -> Matrix:
    """Return zeros in x's shape and on its engine. They have x's type unless `dtype` is given."""
    x = arguments.matrix(x, "zeros_like")
    return zeros(x.shape, x.dtype if dtype is None else dtype, engine=x.engine)


def ones_like(x: Matrix, dtype: DTypeLike | None = None) -> Matrix:
    """Return a matrix like that of `zeros_like`, filled with ones."""
    return full_like(arguments.matrix(x, "ones_like"), 1, dtype)


def full_like(x: Matrix, fill_value: ArrayLike, dtype: DTypeLike | None = None) -> Matrix:
    """Return a matrix like that of `zeros_like`, filled with `fill_value`."""
    x = arguments.matrix(x, "full_like")
    return _filled(x.engine, x.shape, fill_value, x.dtype if dtype is None else dtype, "full_like")


def empty_like(x: Matrix, dtype: DTypeLike | None = None) -> Matrix:
    """Return a matrix like that of `zeros_like`, but leave its values uninitialised."""
    x = arguments.matrix(x, "empty_like")
    result: Matrix = x.engine.empty(x.shape, x.dtype if dtype is None else dtype)
    return result


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    engine: Engine | None = None,
) -> Matrix:
    """Return the numbers from `start` up to, but not including, `stop`, in steps of `step`.

    A single argument is `stop`, and the numbers then start at 0. The type is int32 if all three are
    integers, and otherwise float32.
    """
    given = {"start": 0 if stop is None else start, "stop": start if stop is None else stop}
    given["step"] = step
    whole = all(isinstance(number, numbers.Integral) for number in given.values())
    start, stop, step = (arguments.real(number, "arange", name) for name, number in given.items())
    target = dtypes.resolve(int if whole and dtype is None else dtype, "arange")
    if not step or math.isinf((stop - start) / step):
        raise ArgumentError(f"arange: a step of {step:g} never gets from {start:g} to {stop:g}")
    count = max(0, math.ceil((stop - start) / step))
    if target == BOOL or (target == INT32 and (start % 1 or step % 1)):
        raise DTypeError(f"arange: {target.name} cannot hold steps of {step:g} from {start:g}")
    if target == INT32:
        start, step = int(start), int(step)
        if count and (start not in INT32_RANGE or start + step * (count - 1) not in INT32_RANGE):
            raise LimitError(f"arange: the range from {start} to {stop:.0f} does not fit int32")
    attributes, scalars = {"shape": (count,), "dtype": target.name}, {"start": start, "step": step}
    engine = engine_or_default(engine, "arange")
    return apply(ARANGE, (), attributes, scalars, engine=engine)[0]


def eye(
    N: int,  # noqa: N803
    M: int | None = None,  # noqa: N803
    k: int = 0,
    dtype: DTypeLike = "float32",
    *,
    engine: Engine | None = None,
) -> Matrix:
    """Return an N x M matrix, square by default, with ones on one diagonal and zeros elsewhere.

    `k` counts the diagonals upward from the main one.
    """
    rows = arguments.integer(N, "eye", "N", 0)
    columns = rows if M is None else arguments.integer(M, "eye", "M", 0)
    k, result = _diagonal(k, rows, columns, "eye"), zeros((rows, columns), dtype, engine=engine)
    corner = result[max(-k, 0) :, max(k, 0) :]
    view = corner.layout._replace(shape=(min(corner.shape),), strides=(columns + 1,))
    corner.with_layout(view).assign(1)
    return result


def tril(x: Matrix, k: int = 0) -> Matrix:
    """Return the lower triangle of the last two axes: a copy with zeros above diagonal `k`."""
    return _triangle("tril", x, k)


def triu(x: Matrix, k: int = 0) -> Matrix:
    """Return the upper triangle of the last two axes: a copy with zeros below diagonal `k`."""
    return _triangle("triu", x, k)


def _triangle(op: str, x: Matrix, k: int) -> Matrix:
    if not arguments.matrix(x, op).ndim:
        raise ShapeError(f"{op}: x needs rank 1 or more")
    rows, columns = (x.shape[-1], *x.shape)[-2:]
    diagonals, edge = arange(-rows, columns, engine=x.engine), _diagonal(k, rows, columns, op)
    kept = diagonals <= edge if op == "tril" else diagonals >= edge
    # The view has one value along each diagonal, so no square mask is ever stored.
    view = kept.layout._replace(shape=(rows, columns), strides=(-1, 1), offset=rows)
    return where(kept.with_layout(view), x, False)


def _diagonal(k: Any, rows: int, columns: int, op: str) -> int:
    return max(-rows - 1, min(arguments.integer(k, op, "k"), columns))


def _filled(engine: Engine, shape: Sizes, value: Any, dtype: DTypeLike | None, op: str) -> Matrix:
    sizes, wanted = as_shape(shape, op), None if dtype is None else dtypes.resolve(dtype, op)
    if isinstance(value, Matrix) or dtypes.as_array(value, op).ndim:
        source = value.to(engine) if isinstance(value, Matrix) else engine.matrix(value, wanted)
        return broadcast_to(source, sizes).astype(source.dtype if wanted is None else wanted)
    array = dtypes.as_array(value, op)
    target = dtypes.natural(array) if wanted is None else wanted
    scalars = {"value": arguments.element(array, target, op)}
    attributes = {"shape": sizes, "dtype": target.name}
    return apply(FULL, (), attributes, scalars, engine=engine)[0]


def _reference_full(*, shape: Shape, dtype: str, value: float) -> Expected:
    return Expected(np.full(shape, value, np.float64))


def _lower_full(b: Builder, y: Layout, **attributes: Any) -> None:
    strided.fill(b, y, Scalar("value", lambda value: strided.bits_of(value, y.dtype)))


FULL = register(Contract("full", Spec, _reference_full, scalars=("value",)), _lower_full)

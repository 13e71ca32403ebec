"""Ops that move values: copies and casts, assignment, zeros and concatenation."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lapilli.base.errors import ArgumentError, DTypeError, EngineMismatchError, ShapeError
from lapilli.engine.call import apply
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import FLOATS, INT32, Array, DType, promote
from lapilli.engine.engine import Engine
from lapilli.engine.layout import Layout, Shape, Spec, resolve_axis
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments
from lapilli.ops.elementwise import strided


def concat(matrices: Sequence[Matrix], axis: int = 0) -> Matrix:
    """Join matrices along an axis. Their other sizes must agree, and their types promote.

    >>> ops.concat([keys, new_keys], axis=-2)
    """
    matrices = several(matrices, "concat")
    attributes = {"axis": arguments.integer(axis, "concat", "axis")}
    return apply(CONCAT, tuple(matrices), attributes)[0]


def several(matrices: Any, op: str) -> tuple[Matrix, ...]:
    """A list of operands, of which all but one may be arrays."""
    if not isinstance(matrices, list | tuple):
        raise DTypeError(f"{op}: expected a list of matrices, got {type(matrices).__name__}")
    if not matrices:
        raise ShapeError(f"{op}: needs at least one matrix")
    return arguments.on_device(op, *matrices)


def copy(x: Matrix) -> Matrix:
    """A contiguous copy."""
    return convert(x, arguments.matrix(x, "copy").dtype)


def convert(x: Matrix, dtype: DType) -> Matrix:
    """A contiguous copy of `x` as `dtype`."""
    return apply(COPY, (x,), {"dtype": dtype.name})[0]


def assign(target: Matrix, value: Matrix) -> None:
    check_writable(target, value)
    attributes: dict[str, Any] = {"shape": target.shape, "dtype": target.dtype.name}
    infer_assign(value.layout.spec, **attributes)
    if not is_same_view(value, target):  # `x[i] += y` ends by assigning x[i] to itself
        apply(ASSIGN, (apart(value, target),), attributes, out=(target,))


def is_same_view(first: Matrix, second: Matrix) -> bool:
    return first.storage is second.storage and first.layout == second.layout


def check_writable(target: Matrix, value: Matrix) -> None:
    if value.engine is not target.engine:
        raise EngineMismatchError("assign: the value belongs to another engine than the target")
    if target.size and target.layout.repeats:
        raise ArgumentError(
            f"assign: the target {list(target.shape)} is a broadcast view, which shows its "
            "elements several times; write to its source, or to a copy"
        )


def apart(operand: Matrix, target: Matrix) -> Matrix:
    """An operand that a write to the target cannot change."""
    return copy(operand) if operand.storage is target.storage else operand


def to_engine(x: Matrix, engine: Any) -> Matrix:
    if not isinstance(engine, Engine):
        raise DTypeError(f"to: expected an Engine, got {engine!r}; astype changes the type")
    return engine.matrix(x)


def zeros_of(engine: Engine, spec: Spec) -> Matrix:
    attributes = {"shape": spec.shape, "dtype": spec.dtype.name}
    return apply(ZEROS, (), attributes, engine=engine)[0]


def converted(x: Array, dtype: str) -> Expected:
    if np.dtype(dtype) in FLOATS:
        return Expected(x.astype(np.float64))
    if np.dtype(dtype) == INT32:
        return Expected(np.clip(np.nan_to_num(np.trunc(x.astype(np.float64))), -(2**31), 2**31 - 1))
    return Expected(x.astype(np.float64) != 0)


def infer_assign(value: Spec, *, shape: Shape, dtype: str) -> Spec:
    pairs = zip(reversed(value.shape), reversed((1,) * value.ndim + shape), strict=False)
    if any(size not in (1, wanted) for size, wanted in pairs):
        raise ShapeError(
            f"assign: a value of shape {list(value.shape)} does not broadcast to {list(shape)}"
        )
    return Spec(shape, dtype)


def _reference_assign(value: Array, *, shape: Shape, dtype: str) -> Expected:
    value = value.reshape(value.shape[max(0, value.ndim - len(shape)) :])
    return converted(np.broadcast_to(value, shape), dtype)


def _lower_copy(b: Builder, x: Layout, y: Layout, **attributes: Any) -> None:
    strided.copy(b, x.view(*x.shape[max(0, x.ndim - y.ndim) :]), y)


def _infer_concat(*specs: Spec, axis: int) -> Spec:
    for index, spec in enumerate(specs):
        arguments.require("concat", **{f"matrix {index}": spec})
    first = specs[0].shape
    axis = resolve_axis(axis, len(first), "concat")
    for index, spec in enumerate(specs):
        others = spec.shape[:axis] + spec.shape[axis + 1 :]
        if spec.ndim != len(first) or others != first[:axis] + first[axis + 1 :]:
            raise ShapeError(
                f"concat: matrix {index} has shape {list(spec.shape)} and matrix 0 has "
                f"{list(first)}, but they may differ only along axis {axis}"
            )
    shape = (*first[:axis], sum(spec.shape[axis] for spec in specs), *first[axis + 1 :])
    return Spec(shape, functools.reduce(promote, (spec.dtype for spec in specs)))


def _reference_concat(*arrays: Array, axis: int) -> Expected:
    return Expected(np.concatenate([array.astype(np.float64) for array in arrays], axis))


def _lower_concat(b: Builder, *views: Layout, axis: int) -> None:
    *inputs, y = views
    start = 0
    for view in inputs:
        strided.copy(b, view, y.narrow(axis, start, view.shape[axis]))
        start += view.shape[axis]


COPY = register(
    Contract("copy", lambda x, dtype: Spec(x.shape, dtype), converted), _lower_copy, in_place=True
)
ASSIGN = register(Contract("assign", infer_assign, _reference_assign), _lower_copy)
ZEROS = register(
    Contract("zeros", Spec, lambda shape, dtype: Expected(np.zeros(shape))),
    lambda b, y, shape, dtype: strided.zero(b, y),
)
CONCAT = register(Contract("concat", _infer_concat, _reference_concat), _lower_concat)

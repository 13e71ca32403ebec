"""What operators are written in. `Data` is a NumPy array on the host or a Matrix on the device.

Each function computes on the host if all its operands are there, and else on the device, so one
definition of an operator both folds constants and records ops.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np

from lapilli import ops
from lapilli.base.errors import AxisError, LimitError, OutOfRangeError, ShapeError
from lapilli.engine import dtypes
from lapilli.engine.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT32_RANGE, Array, DType
from lapilli.engine.engine import Engine
from lapilli.engine.layout import Shape, broadcast_shapes
from lapilli.engine.matrix import Matrix
from lapilli.frontend import extents, host
from lapilli.frontend.wide import on_device

Data: TypeAlias = Matrix | Array
Integers: TypeAlias = Array | Sequence[int]  # an input in one opset, an attribute in another
SameKind = TypeVar("SameKind", bound=Data)
_SENTINEL = 2**62
_CHOOSING = {
    "minimum",
    "maximum",
    "where",
    "equal",
    "less",
    "greater",
    "less_equal",
    "greater_equal",
}


def integers(given: Integers) -> list[int]:
    if np.size(given) > extents.HOST_INPUT_ELEMENTS:
        raise LimitError(f"a list of sizes or axes has {np.size(given)} entries")
    return [int(entry) for entry in np.ravel(given)]


def number(value: Data | float, what: str) -> Any:
    array = np.asarray(value)
    if array.size != 1:
        raise ShapeError(f"{what} must be one value, but has shape {list(array.shape)}")
    return _widened(array).item()


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise AxisError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Integers, rank: int) -> list[int]:
    resolved = [axis_of(axis, rank) for axis in integers(axes)]
    if len(set(resolved)) != len(resolved):
        raise ShapeError(f"the axes {integers(axes)} name one axis twice")
    return resolved


def compact(array: Array) -> Array:
    """A broadcast array without its repeats."""
    return array[(*(slice(1 if step == 0 else None) for step in array.strides), ...)]


def has_sentinel(array: Array) -> bool:
    """Exporters write int64's ends for "no limit". The device has int32's in their place."""
    return array.dtype == np.int64 and bool(((array > _SENTINEL) | (array < -_SENTINEL)).any())


def _saturated(array: Array) -> Array:
    if not has_sentinel(array):
        return array
    ends = array.clip(INT32_RANGE[0], INT32_RANGE[-1])
    return np.where((array > _SENTINEL) | (array < -_SENTINEL), ends, array)


def with_sentinels(array: Array) -> Array:
    """An int64 result, with int64's ends where the device had int32's."""
    ends = [array == INT32_RANGE[0], array == INT32_RANGE[-1]]
    return np.select(ends, [np.int64(-(2**63)), np.int64(2**63 - 1)], array)


def upload(engine: Engine, array: Array, what: str, *, constant: bool = True) -> Matrix:
    values = _saturated(compact(array)) if constant else compact(array)
    converted = dtypes.convert(values, on_device(array.dtype), what)
    matrix = engine.matrix(converted)
    return matrix if matrix.shape == array.shape else broadcast(matrix, array.shape)


def beside(matrix: Matrix, value: Data) -> Matrix:
    """`value` on the device of `matrix`."""
    return value if isinstance(value, Matrix) else upload(matrix.engine, value, "an operand")


def _together(operands: Sequence[Data]) -> list[Matrix] | None:
    """All the operands on the device, or None if all are on the host."""
    first = next((value for value in operands if isinstance(value, Matrix)), None)
    return None if first is None else [beside(first, value) for value in operands]


def _widened(array: Array) -> Array:
    return array.astype(FLOAT32) if array.dtype in FLOATS and array.dtype != FLOAT32 else array


def cast(x: SameKind, dtype: DType) -> SameKind:
    if x.dtype == (on_device(dtype) if isinstance(x, Matrix) else dtype):
        return x
    converted: Any = (
        x.astype(on_device(dtype)) if isinstance(x, Matrix) else compact(x).astype(dtype)
    )
    return broadcast(converted, x.shape)  # type: ignore[no-any-return]


@overload
def apply(function: str, a: Matrix, /, *others: Data | float) -> Matrix: ...
@overload
def apply(function: str, a: Data | float, b: Matrix, /, *others: Data | float) -> Matrix: ...
@overload
def apply(function: str, /, *operands: Data | float) -> Data: ...
def apply(function: str, /, *operands: Data | float) -> Data:
    """An elementwise function by its name in `ops`. Lone host values go as numbers."""
    shapes = [np.shape(o) if isinstance(o, int | float) else o.shape for o in operands]
    shape = broadcast_shapes(shapes, function)
    first = next((operand for operand in operands if isinstance(operand, Matrix)), None)
    if first is None:
        extents.check_folded(shape)
        return np.asarray(host.function(function)(*(_widened(np.asarray(o)) for o in operands)))
    if function in _CHOOSING:
        operands = tuple(_saturated(o) if isinstance(o, np.ndarray) else o for o in operands)
    given = [_operand(first, operand) for operand in operands]
    if function == "where" and not isinstance(given[0], Matrix):
        given[0] = beside(first, np.asarray(given[0]))
    if function == "quotient":
        result = ops.divide(*given, rounding_mode="trunc")
    else:
        result = getattr(ops, function)(*given)
    return result if result.shape == shape else result.reshape(shape)


def _operand(first: Matrix, operand: Data | float) -> Any:
    if not isinstance(operand, np.ndarray):
        return operand
    if operand.size != 1:
        return beside(first, operand)
    value = number(operand, "an operand")
    if isinstance(value, int) and value not in INT32_RANGE:
        raise LimitError(f"the value {value} does not fit int32, which holds int64 on the device")
    return value


def broadcast(x: SameKind, shape: Sequence[int]) -> SameKind:
    """A view of `x` that repeats it."""
    target = tuple(shape)
    if x.shape == target:
        return x
    extents.check_shape(target)
    if broadcast_shapes([x.shape, target], "broadcast") != target:
        raise ShapeError(f"the shape {list(x.shape)} does not broadcast to {list(target)}")
    if isinstance(x, Matrix):
        return ops.broadcast_to(x, target)  # type: ignore[return-value]
    return np.broadcast_to(x, target)  # type: ignore[return-value]


def full(shape: Sequence[int], value: float, dtype: DType) -> Array:
    return broadcast(np.array(value, dtype), shape)


def reshape(x: SameKind, shape: Sequence[int]) -> SameKind:
    extents.check_shape(shape)
    if math.prod(shape) != x.size:
        raise ShapeError(
            f"{list(x.shape)} has {x.size} elements, which do not fill the shape {list(shape)}"
        )
    if isinstance(x, np.ndarray) and compact(x).size != x.size:  # this may spell out its repeats
        extents.check_folded(shape)
    return x.reshape(tuple(shape))  # type: ignore[return-value]


def along(x: SameKind, axis: int, key: slice | int) -> SameKind:
    """A slice or an index on one axis."""
    return x[(*(slice(None),) * axis_of(axis, x.ndim), key, ...)]  # type: ignore[return-value]


def move_axis(x: SameKind, source: int, target: int) -> SameKind:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(target % x.ndim, source % x.ndim)
    return x.transpose(order)  # type: ignore[return-value]


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def arange(count: int) -> Array:
    extents.check_folded([count])
    return np.arange(count)


def concat(parts: Sequence[Data], axis: int) -> Data:
    if matrices := _together(parts):
        return ops.concat(matrices, axis)
    axis = axis_of(axis, parts[0].ndim)
    extents.check_folded([sum(part.size for part in parts)])
    return np.asarray(np.concatenate([np.asarray(part) for part in parts], axis))


def check_indices(indices: Array, length: int) -> None:
    for index in (compact(indices).min(), compact(indices).max()) if indices.size else ():
        if not -length <= index < length:
            raise OutOfRangeError(f"the index {index} is out of range for an axis of {length}")


@overload
def gather(x: Matrix, indices: Data, axis: int) -> Matrix: ...
@overload
def gather(x: Data, indices: Data, axis: int) -> Data: ...
def gather(x: Data, indices: Data, axis: int) -> Data:
    """Negative indices count from the end."""
    axis = axis_of(axis, x.ndim)
    if isinstance(indices, np.ndarray):
        check_indices(indices, x.shape[axis])
        if indices.size == 1:  # a view
            picked = along(x, axis, int(indices.item()))
            return reshape(picked, resized(x.shape, axis, *indices.shape))
    if matrices := _together([x, indices]):
        return ops.take(matrices[0], matrices[1], axis)
    extents.check_folded(resized(x.shape, axis, *indices.shape))
    extents.check_folded(x.shape if compact(np.asarray(x)).size != x.size else ())
    return np.asarray(np.take(np.asarray(x), np.asarray(indices), axis))


def gather_elements(x: Data, indices: Data, axis: int) -> Data:
    axis = axis_of(axis, x.ndim)
    used = tuple([slice(None if a == axis else size) for a, size in enumerate(indices.shape)])
    if indices.ndim != x.ndim or resized(x[used].shape, axis) != resized(indices.shape, axis):
        raise ShapeError(
            f"the indices {list(indices.shape)} must have the rank of {list(x.shape)}, and be no "
            f"larger except along axis {axis}"
        )
    if matrices := _together([x[used], indices]):
        return ops.take_along_axis(matrices[0], matrices[1], axis)
    check_indices(np.asarray(indices), x.shape[axis])
    extents.check_folded(indices.shape)
    return np.take_along_axis(np.asarray(x)[used], np.asarray(indices), axis)


@overload
def reduce(kind: str, x: Matrix, axes: Iterable[int], keepdims: bool = False) -> Matrix: ...
@overload
def reduce(kind: str, x: Data, axes: Iterable[int], keepdims: bool = False) -> Data: ...
def reduce(kind: str, x: Data, axes: Iterable[int], keepdims: bool = False) -> Data:
    """`kind` is "sum", "mean", "prod", "max" or "min". Over no axes, it gives `x`."""
    axes = tuple(axes)
    if not axes:
        return x
    if isinstance(x, Matrix):
        return getattr(ops, kind)(x, axes, keepdims)  # type: ignore[no-any-return]
    extents.check_folded(x.shape if compact(x).size != x.size else ())
    return np.asarray(getattr(np, kind)(_widened(x), axis=axes, keepdims=keepdims))


def arg_reduce(kind: str, x: Data, axis: int, keepdims: bool = False) -> Data:
    """`kind` is "argmax" or "argmin"; ties go to the first."""
    if isinstance(x, Matrix):
        find = ops.argmax if kind == "argmax" else ops.argmin
        return find(cast(x, INT32) if x.dtype == BOOL else x, axis, keepdims)
    extents.check_folded(x.shape)
    return np.asarray(getattr(np, kind)(_widened(x), axis=axis, keepdims=keepdims))

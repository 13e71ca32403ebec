"""The array functions that operators are written in.

`Data` is a NumPy array on the host or a Matrix on the device. Each function computes on the host if
all its operands are there, and else on the device, so one definition of an operator both folds
constants and records ops. The device holds float64 as float32, and every integer type as int32.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np

from lapilli import ops
from lapilli.base.errors import AxisError, LimitError, OutOfRangeError, ShapeError
from lapilli.engine import dtypes
from lapilli.engine.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT32_RANGE, Array, DType
from lapilli.engine.engine import Engine
from lapilli.engine.layout import MAX_RANK, U32_MAX, Shape, broadcast_shapes
from lapilli.engine.matrix import Matrix

Data: TypeAlias = Matrix | Array
Integers: TypeAlias = Array | Sequence[int]  # an input in one opset, an attribute in another
SameKind = TypeVar("SameKind", bound=Data)
FLOAT64: DType = np.dtype(np.float64)
INT64: DType = np.dtype(np.int64)
OVERFLOW = "a result does not fit int32, which holds int64 on the device"
HOST_ELEMENTS = 1024  # in a value that decides a shape
_FOLDED_ELEMENTS = 2**27  # in one value that the host computes
_SENTINEL = 2**62  # An int64 beyond this is taken to mean "no limit".
_COMPARISONS = {"equal", "less", "greater", "less_equal", "greater_equal"}
_KEEPING_SENTINELS = {"minimum", "maximum", "where", *_COMPARISONS}


def _host_power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(a**b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, a ** np.abs(b))


_NOT_IN_NUMPY: dict[str, Callable[..., Array]] = {
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "power": _host_power,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS or dtype == FLOAT64


def on_device(dtype: DType) -> DType:
    """Return the matrix type that holds values of `dtype`."""
    if dtype in FLOATS or dtype == BOOL:
        return dtype
    return FLOAT32 if dtype == FLOAT64 else INT32


def leaves_int32(x: Matrix) -> Matrix:
    """Mark the floats that are too large to convert to int32."""
    return (cast(x, FLOAT32) >= 2.0**31) | (cast(x, FLOAT32) < -(2.0**31))


def check_shape(shape: Sequence[int]) -> None:
    """Refuse a shape that no matrix could have."""
    if len(shape) > MAX_RANK:
        raise LimitError(f"rank {len(shape)} is above the limit of {MAX_RANK}")
    if min(shape, default=0) < 0:
        raise ShapeError(f"the shape {list(shape)} has a negative size")
    if math.prod(size or 1 for size in shape) > U32_MAX:
        raise LimitError(f"the shape {list(shape)} has more elements than 32 bits can count")


def check_folded(shape: Sequence[int]) -> None:
    """Refuse a value that is too large to compute on the host, before the memory is taken."""
    check_shape(shape)
    if math.prod(shape) > _FOLDED_ELEMENTS:
        raise LimitError(
            f"a constant of shape {list(shape)} is above the limit of {_FOLDED_ELEMENTS} elements "
            "for a value that is computed on the host"
        )


def integers(entries: Integers) -> list[int]:
    if np.size(entries) > HOST_ELEMENTS:
        raise LimitError(f"a list of sizes or axes has {np.size(entries)} entries")
    return [int(entry) for entry in np.ravel(entries)]


def number(value: Data | float, what: str) -> Any:
    array = np.asarray(value)
    if array.size != 1:
        raise ShapeError(f"{what} must be one value, but has shape {list(array.shape)}")
    return widened(array).item()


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
    """Return a view of a broadcast array in which each repeated axis has size 1."""
    return array[(*(slice(1 if step == 0 else None) for step in array.strides), ...)]


def has_sentinel(array: Array) -> bool:
    """Whether an array holds one of int64's ends, which exporters write for "no limit"."""
    return array.dtype == np.int64 and bool(((array > _SENTINEL) | (array < -_SENTINEL)).any())


def _saturated(array: Array) -> Array:
    """Replace int64's ends by int32's, which stand for them on the device."""
    if not has_sentinel(array):
        return array
    ends = array.clip(INT32_RANGE[0], INT32_RANGE[-1])
    return np.where((array > _SENTINEL) | (array < -_SENTINEL), ends, array)


def upload(engine: Engine, array: Array, what: str, *, constant: bool = True) -> Matrix:
    values = _saturated(compact(array)) if constant else compact(array)
    converted = dtypes.convert(values, on_device(array.dtype), what)
    matrix = engine.matrix(converted)
    return matrix if matrix.shape == array.shape else broadcast(matrix, array.shape)


def beside(matrix: Matrix, value: Data) -> Matrix:
    """Upload `value` to the engine of `matrix`, unless it is a Matrix already."""
    return value if isinstance(value, Matrix) else upload(matrix.engine, value, "an operand")


def _together(operands: Sequence[Data]) -> list[Matrix] | None:
    """Return all the operands as matrices, or None if all are on the host."""
    first = next((value for value in operands if isinstance(value, Matrix)), None)
    return None if first is None else [beside(first, value) for value in operands]


def widened(x: SameKind) -> SameKind:
    """Convert 16-bit floats to float32, so that a computation of several steps rounds once."""
    return cast(x, FLOAT32) if x.dtype in FLOATS else x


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
    """Apply an elementwise op by its name. A host array of one element is passed as a number."""
    shapes = [np.shape(o) if isinstance(o, int | float) else o.shape for o in operands]
    shape = broadcast_shapes(shapes, function)
    first = next((operand for operand in operands if isinstance(operand, Matrix)), None)
    if first is None:
        check_folded(shape)
        on_host = _NOT_IN_NUMPY.get(function) or getattr(np, function)
        return np.asarray(on_host(*(widened(np.asarray(operand)) for operand in operands)))
    if function in _KEEPING_SENTINELS:
        operands = tuple(_saturated(o) if isinstance(o, np.ndarray) else o for o in operands)
    arguments = [_operand(first, operand) for operand in operands]
    if function == "where" and not isinstance(arguments[0], Matrix):
        arguments[0] = beside(first, np.asarray(arguments[0]))
    if function == "quotient":
        result = ops.divide(*arguments, rounding_mode="trunc")
    else:
        result = getattr(ops, function)(*arguments)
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
    """Return a view that repeats `x` to fill `shape`."""
    target = tuple(shape)
    if x.shape == target:
        return x
    check_shape(target)
    if broadcast_shapes([x.shape, target], "broadcast") != target:
        raise ShapeError(f"the shape {list(x.shape)} does not broadcast to {list(target)}")
    if isinstance(x, Matrix):
        return ops.broadcast_to(x, target)  # type: ignore[return-value]
    return np.broadcast_to(x, target)  # type: ignore[return-value]


def full(shape: Sequence[int], value: float, dtype: DType) -> Array:
    return broadcast(np.array(value, dtype), shape)


def reshape(x: SameKind, shape: Sequence[int]) -> SameKind:
    check_shape(shape)
    if math.prod(shape) != x.size:
        raise ShapeError(
            f"{list(x.shape)} has {x.size} elements, which do not fill the shape {list(shape)}"
        )
    if isinstance(x, np.ndarray) and compact(x).size != x.size:  # this may spell out its repeats
        check_folded(shape)
    return x.reshape(tuple(shape))  # type: ignore[return-value]


def along(x: SameKind, axis: int, key: slice | int) -> SameKind:
    """Apply a slice or an index to one axis."""
    return x[(*(slice(None),) * axis_of(axis, x.ndim), key, ...)]  # type: ignore[return-value]


def move_axis(x: SameKind, source: int, target: int) -> SameKind:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(target % x.ndim, source % x.ndim)
    return x.transpose(order)  # type: ignore[return-value]


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """Return `shape` with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def arange(count: int) -> Array:
    check_folded([count])
    return np.arange(count)


def concat(parts: Sequence[Data], axis: int) -> Data:
    if matrices := _together(parts):
        return ops.concat(matrices, axis)
    axis = axis_of(axis, parts[0].ndim)
    check_folded([sum(part.size for part in parts)])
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
    """Take entries along an axis, as `np.take` does. Negative indices count from the end."""
    axis = axis_of(axis, x.ndim)
    if isinstance(indices, np.ndarray):
        check_indices(indices, x.shape[axis])
        if indices.size == 1:  # a view
            picked = along(x, axis, int(indices.item()))
            return reshape(picked, resized(x.shape, axis, *indices.shape))
    if matrices := _together([x, indices]):
        return ops.take(matrices[0], matrices[1], axis)
    check_folded(resized(x.shape, axis, *indices.shape))
    check_folded(x.shape if compact(np.asarray(x)).size != x.size else ())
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
    check_folded(indices.shape)
    return np.take_along_axis(np.asarray(x)[used], np.asarray(indices), axis)


@overload
def reduce(kind: str, x: Matrix, axes: Iterable[int], keepdims: bool = False) -> Matrix: ...
@overload
def reduce(kind: str, x: Data, axes: Iterable[int], keepdims: bool = False) -> Data: ...
def reduce(kind: str, x: Data, axes: Iterable[int], keepdims: bool = False) -> Data:
    """Reduce by "sum", "mean", "prod", "max" or "min". With no axes, the result is `x`."""
    axes = tuple(axes)
    if not axes:
        return x
    if isinstance(x, Matrix):
        return getattr(ops, kind)(x, axes, keepdims)  # type: ignore[no-any-return]
    check_folded(x.shape if compact(x).size != x.size else ())
    return np.asarray(getattr(np, kind)(widened(x), axis=axes, keepdims=keepdims))

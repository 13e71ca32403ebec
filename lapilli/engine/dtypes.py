"""Element types, their promotion, and how host arrays arrive."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from lapilli.base.errors import DTypeError, LimitError, ShapeError
from lapilli.engine import dlpack

DType = np.dtype[Any]
Array = NDArray[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INT32: DType = np.dtype(np.int32)
BOOL: DType = np.dtype(np.bool_)
FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
CODES = {FLOAT32: 1, FLOAT16: 2, BFLOAT16: 3, INT32: 4, BOOL: 5}  # as in elements.glsl
_RESOLVED = {**{t: t for t in CODES}, np.dtype(np.float64): FLOAT32, np.dtype(np.int64): INT32}
INT32_RANGE = range(-(2**31), 2**31)
_NAMES = "float32, float16, bfloat16, int32 and bool"


def resolve(dtype: DTypeLike, op: str) -> DType:
    """The element type that a name, a Python type or a NumPy dtype stands for."""
    if isinstance(dtype, np.dtype) and dtype in _RESOLVED:
        return _RESOLVED[dtype]
    try:
        found = np.dtype(dtype).newbyteorder("=") if dtype is not None else FLOAT32
    except (TypeError, ValueError, SyntaxError):
        raise DTypeError(
            f"{op}: {dtype!r} is not an element type; the types are {_NAMES}"
        ) from None
    if (known := _RESOLVED.get(found)) is not None:
        return known
    raise DTypeError(f"{op}: {found.name} is not supported; the types are {_NAMES}")


def promote(first: DType, second: DType) -> DType:
    """PyTorch's rule: a float beats an integer beats a bool; unlike floats give float32."""
    if first == second:
        return first
    floats = [dtype for dtype in (first, second) if dtype in FLOATS]
    if floats:
        return floats[0] if len(floats) == 1 else FLOAT32
    return INT32


def as_array(value: ArrayLike, op: str) -> Array:
    """Numbers as an array, without a copy where they are one already."""
    if np.ma.is_masked(value):  # type: ignore[no-untyped-call,unused-ignore]
        raise DTypeError(f"{op}: a masked array has no value at some places; use .filled(...)")
    # PyTorch's own conversion refuses bfloat16, and whatever has a gradient.
    kind = type(value)  # asking a tensor itself for its gradient warns, unless it is a leaf
    if hasattr(value, "__dlpack__") and (hasattr(kind, "grad") or not hasattr(value, "__array__")):
        value = dlpack.to_array(value, op)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"{op}: the values do not form an array: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype != BFLOAT16:
        raise DTypeError(f"{op}: expected real numbers, got an array of {array.dtype}")
    return array


def natural(array: Array) -> DType:
    """The type that an array gets when none is asked for."""
    if array.dtype.kind in "iu":
        return INT32
    if array.dtype.kind == "f" and array.dtype != BFLOAT16:
        return FLOAT16 if array.dtype.itemsize == 2 else FLOAT32
    return BOOL if array.dtype.kind == "b" else BFLOAT16


def convert(array: Array, dtype: DType, op: str) -> Array:
    """A contiguous array of `dtype`. No integer wraps, but a float may become infinite."""
    if dtype == INT32 and array.size and not np.can_cast(array.dtype, INT32):
        for extreme in (array.min(), array.max()):
            if not -(2**31) - 1 < float(extreme) < 2**31:
                raise LimitError(f"{op}: the value {extreme} does not fit int32")
    with np.errstate(over="ignore"):
        return np.asarray(array, dtype=dtype, order="C")


def check_finite_stays(array: Array, converted: Array, op: str) -> None:
    """Refuse a conversion in which a finite value became infinite."""
    if converted.dtype not in FLOATS or np.can_cast(array.dtype, converted.dtype):
        return
    infinite = np.isinf(converted)
    if infinite.any() and len(lost := array[infinite & np.isfinite(array)]):
        limit = float(ml_dtypes.finfo(converted.dtype).max)
        raise LimitError(
            f"{op}: {len(lost):,} of {array.size:,} values, such as {float(lost[0]):g}, are past "
            f"{converted.dtype.name}'s limit of {limit:g}; clip them, or write np.inf"
        )

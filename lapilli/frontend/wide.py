"""The element types that the device lacks. It holds them as float32 and int32."""

import numpy as np

from lapilli.engine.dtypes import BOOL, FLOAT32, FLOATS, INT32, DType
from lapilli.engine.matrix import Matrix

FLOAT64: DType = np.dtype(np.float64)
INT64: DType = np.dtype(np.int64)
OVERFLOW = "a result does not fit int32, which holds int64 on the device"
_END = 2.0**31


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS or dtype == FLOAT64


def on_device(dtype: DType) -> DType:
    """The matrix type that holds values of `dtype`: every integer type is held as int32."""
    if dtype in FLOATS or dtype == BOOL:
        return dtype
    return FLOAT32 if dtype == FLOAT64 else INT32


def wrapped(x: Matrix, dtype: DType) -> Matrix:
    """int32 values as an integer type of 8 or 16 bits would hold them."""
    low, span = int(np.iinfo(dtype).min), 1 << 8 * dtype.itemsize
    return (x - low) % span + low


def leaves_int32(x: Matrix) -> Matrix:
    """Where floats do not convert."""
    exact = x.astype(FLOAT32)
    return (exact >= _END) | (exact < -_END)


def has_wrapped(result: Matrix, estimate: Matrix) -> Matrix:
    """Where a result is 2^32 or more away from the same arithmetic in float32."""
    return abs(estimate - result.astype(INT32).astype(FLOAT32)) >= _END

"""ONNX's element types, and what becomes of each."""

import numpy as np
from onnx import TensorProto

from lapilli.engine.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, DType
from lapilli.frontend.values import FLOAT64, INT64

NUMPY_TYPES: dict[int, DType] = {
    TensorProto.FLOAT: FLOAT32,
    TensorProto.FLOAT16: FLOAT16,
    TensorProto.BFLOAT16: BFLOAT16,
    TensorProto.BOOL: BOOL,
    TensorProto.INT8: np.dtype(np.int8),
    TensorProto.UINT8: np.dtype(np.uint8),
    TensorProto.INT16: np.dtype(np.int16),
    TensorProto.UINT16: np.dtype(np.uint16),
    TensorProto.INT32: INT32,
    TensorProto.INT64: INT64,
    TensorProto.DOUBLE: FLOAT64,
    TensorProto.UINT32: np.dtype(np.uint32),
    TensorProto.UINT64: np.dtype(np.uint64),
    TensorProto.INT4: np.dtype(np.int8),
    TensorProto.UINT4: np.dtype(np.uint8),
    TensorProto.FLOAT8E4M3FN: FLOAT16,
}
FOUR_BITS = (TensorProto.INT4, TensorProto.UINT4)
# These are held in a wider type that has all their values. Only QuantizeLinear rounds to them.
QUANTIZED_ONLY = frozenset({*FOUR_BITS, TensorProto.FLOAT8E4M3FN})
# The device could only approximate these, so they serve in constants and shape arithmetic alone.
HOST_ONLY = frozenset({TensorProto.DOUBLE, TensorProto.UINT32, TensorProto.UINT64})
_NAMES = {number: f"tensor({name.lower()})" for name, number in TensorProto.DataType.items()}
_NUMBERS: dict[str, int] = {name: number for number, name in _NAMES.items()}


def type_name(element: int) -> str:
    """As ONNX's schemas and ONNX Runtime write it: "tensor(float)"."""
    return _NAMES.get(element, f"tensor(type {element})")


def bits_of(element: int) -> int:
    """Return the width of an element as a model stores it."""
    if element in QUANTIZED_ONLY:
        return 4 if element in FOUR_BITS else 8
    return 8 * NUMPY_TYPES[element].itemsize


def integer_range(element: int) -> tuple[int, int]:
    """Return the least and the greatest value of an integer type."""
    count = 2 ** bits_of(element)
    least = -count // 2 if NUMPY_TYPES[element].kind == "i" else 0
    return least, least + count - 1


def element_named(name: str) -> int:
    return _NUMBERS.get(name, TensorProto.UNDEFINED)

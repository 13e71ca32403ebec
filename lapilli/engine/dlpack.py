"""DLPack through NumPy, which lacks bfloat16: that type travels as uint16, and is renamed."""

import ctypes
from typing import Any

import numpy as np

from lapilli.base.errors import DTypeError

HOST = (1, 0)  # kDLCPU, and its one device
_UNSIGNED, _BFLOAT = 1, 4  # of DLDataTypeCode
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Head(ctypes.Structure):
    """The first fields of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _Producer:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return HOST


def _head(capsule: Any) -> _Head:
    return _Head.from_address(_pointer(capsule, b"dltensor"))


def to_capsule(array: np.ndarray[Any, Any]) -> Any:
    if array.dtype.name != "bfloat16":
        return array.__dlpack__()
    capsule = array.view(np.uint16).__dlpack__()
    _head(capsule).code = _BFLOAT
    return capsule


def to_array(tensor: Any, op: str) -> np.ndarray[Any, Any]:
    """A view of another library's tensor. PyTorch's may be a parameter, or on any device."""
    try:
        capsule = (tensor.detach().cpu() if hasattr(tensor, "detach") else tensor).__dlpack__()
        head = _head(capsule)
        renamed = head.code == _BFLOAT
        if renamed:
            head.code = _UNSIGNED
        array = np.from_dlpack(_Producer(capsule))  # type: ignore[arg-type,unused-ignore]
    except (AttributeError, BufferError, RuntimeError, ValueError) as error:
        raise DTypeError(
            f"{op}: this {type(tensor).__name__} does not come through DLPack to the host: {error}"
        ) from None
    return array.view("bfloat16") if renamed else array

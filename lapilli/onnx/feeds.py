"""What a model says of its inputs and outputs, and holding a caller's values to that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lapilli import ops
from lapilli.base.errors import DTypeError, LimitError, ShapeError
from lapilli.engine import dtypes
from lapilli.engine.dtypes import Array
from lapilli.engine.engine import Engine
from lapilli.engine.matrix import Matrix
from lapilli.frontend.values import Data, is_float, on_device
from lapilli.onnx.binding import OrtValue
from lapilli.onnx.elements import integer_range, type_name
from lapilli.onnx.graph import Tensor


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A dynamic axis is its name, or None; `type` is as "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]


def listing(described: Sequence[NodeArg]) -> str:
    items = [f"{each.name!r} ({each.type} {_shape_text(each.shape)})" for each in described]
    return ", ".join(items) or "none"


def _shape_text(shape: Iterable[int | str | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def checked(tensor: Tensor, given: Any, engine: Engine) -> Data:
    what = f"run: the input {tensor.name!r}"
    given = given.value if isinstance(given, OrtValue) else given
    array: Data = given if isinstance(given, Matrix) else dtypes.as_array(given, what)
    if not hasattr(given, "dtype"):
        array = _from_python(np.asarray(array), tensor, what)
    held_as = on_device(tensor.dtype) if isinstance(array, Matrix) else tensor.dtype
    if array.dtype.name != held_as.name:
        raise DTypeError(
            f"{what} is {array.dtype.name}, but the model wants {tensor.dtype.name} "
            f"({type_name(tensor.element)}); convert it with astype"
        )
    wanted = tensor.declared_shape
    if wanted is not None and not _fits(array.shape, wanted):
        raise ShapeError(
            f"{what} has shape {list(array.shape)}, but the model wants {_shape_text(wanted)}"
        )
    if isinstance(array, Matrix):
        _check_range(array, tensor, what)
        return array if array.engine is engine else array.to(engine)
    return array.astype(tensor.dtype, copy=False)  # into this machine's byte order


def _check_range(matrix: Matrix, tensor: Tensor, what: str) -> None:
    """A Matrix holds every integer type as int32, so it may hold more than a narrow one can."""
    if tensor.dtype.kind in "iu" and tensor.dtype.itemsize < 4 and matrix.size:
        least, greatest = integer_range(tensor.element)
        for value in ops.stack([matrix.min(), matrix.max()]).numpy():
            if not least <= value <= greatest:
                raise LimitError(f"{what} has the value {value}, which is no {tensor.dtype}")


def _from_python(array: Array, tensor: Tensor, what: str) -> Array:
    """Lists and numbers have no type of their own, so they take the model's if they can."""
    if array.dtype.kind == "f" and array.size and not is_float(tensor.dtype):
        return array
    with np.errstate(over="ignore"):
        converted = array.astype(tensor.dtype)
    lost = np.isinf(converted) & ~np.isinf(array) if is_float(tensor.dtype) else converted != array
    if lost.any():
        raise LimitError(f"{what} has the value {array[lost][0]}, which is no {tensor.dtype}")
    return converted


def _fits(shape: tuple[int, ...], wanted: tuple[int | str | None, ...]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(a == b or not isinstance(b, int) for a, b in pairs)

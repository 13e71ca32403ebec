"""Weights, from a safetensors file to the device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import lapilli as lp
from lapilli.models.files import ModelFiles, damaged

DTYPES = ("float32", "float16", "bfloat16")
_STORED_TYPES = ("F64", "F32", "F16", "BF16")


def storage_type(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or found.name not in DTYPES:
        raise lp.DTypeError(
            f"from_pretrained: dtype is {dtype!r}; expected one of {', '.join(DTYPES)}"
        )
    return found


def check_engine(engine: object) -> None:
    if engine is not None and not isinstance(engine, lp.Engine):
        raise lp.DTypeError(f"from_pretrained: engine must be an Engine or None, not {engine!r}")


def check_range(array: NDArray[Any], dtype: np.dtype[Any], what: str) -> None:
    if dtype == np.float16 and array.dtype != dtype:
        peak = max(float(array.max()), -float(array.min()))
        if peak > np.finfo(np.float16).max:
            raise lp.LimitError(
                f"{what} reaches {peak:g}, which float16 cannot hold; load the model as bfloat16 "
                "or float32"
            )


class Weights:
    """A checkpoint's tensors by name, each held to the shape that the network expects."""

    def __init__(
        self,
        files: ModelFiles,
        folder: str,
        engine: lp.Engine,
        dtype: np.dtype[Any],
        rename: Callable[[str], str] = str,
    ) -> None:
        from safetensors import SafetensorError, safe_open

        self.engine = engine
        self.dtype = dtype
        self._path = files.require(
            f"{folder}model.safetensors",
            "; Lapilli reads weights from that one file, and never from a pickle such as "
            "pytorch_model.bin",
        )
        try:
            self._file: Any = safe_open(self._path, framework="numpy")
        except SafetensorError as error:
            raise damaged(self._path, "a safetensors file", error) from None
        stored = self._file.keys()  # type: ignore[no-untyped-call,unused-ignore]
        self._names = {rename(name): name for name in stored}

    def read(self, name: str, shape: Sequence[int | None]) -> NDArray[Any]:
        """The tensor on the host, in its stored type. A size of None in `shape` is free."""
        if name not in self._names:
            raise lp.FormatError(f"{self._path} has no tensor {name}, which the model needs")
        header = self._file.get_slice(self._names[name])
        found = header.get_shape()
        fits = (want in (None, got) and got for want, got in zip(shape, found, strict=False))
        if len(found) != len(shape) or not all(fits):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise lp.FormatError(
                f"{self._path}: {name} has the shape {found}, but the model needs [{wanted}]"
            )
        if header.get_dtype() not in _STORED_TYPES:
            raise lp.UnsupportedError(
                f"{self._path}: {name} is stored as {header.get_dtype()}; Lapilli reads "
                f"{', '.join(_STORED_TYPES)}, and no quantised weights"
            )
        array: NDArray[Any] = self._file.get_tensor(self._names[name])
        return array

    def upload(self, array: NDArray[Any], name: str) -> lp.Matrix:
        """Vectors stay float32: they take next to no room, and a variance needs the range."""
        dtype = self.dtype if array.ndim > 1 else np.dtype(np.float32)
        check_range(array, dtype, f"{self._path}: {name}")
        return self.engine.matrix(array, dtype)

    def load(self, name: str, shape: Sequence[int | None]) -> lp.Matrix:
        return self.upload(self.read(name, shape), name)

"""Weights, from a safetensors file to the device."""

from collections.abc import Callable, Sequence
from pathlib import Path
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


def safetensors_paths(files: ModelFiles, folder: str = "") -> list[Path]:
    """One file, or the shards that an index names."""
    index = f"{folder}model.safetensors.index.json"
    if single := files.find(f"{folder}model.safetensors", has_substitute=True):
        return [single]
    advice = " and no model.safetensors; Lapilli never reads a pickle such as pytorch_model.bin"
    files.require(index, advice)
    shards = files.config(index).section("weight_map")
    names = {shards.get(key, str) for key, _ in shards.items()}
    return [files.require(folder + name, f", which {index} names") for name in sorted(names)]


def opened(path: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(path, framework="numpy")  # type: ignore[no-untyped-call,unused-ignore]
    except SafetensorError as error:
        raise damaged(path, "a safetensors file", error) from None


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
        self.engine = engine
        self.dtype = dtype
        paths = safetensors_paths(files, folder)
        self._path = paths[0] if len(paths) == 1 else Path(files.name)
        self._places = {
            rename(name): (file, name) for file in map(opened, paths) for name in list(file.keys())
        }

    def read(self, name: str, shape: Sequence[int | None]) -> NDArray[Any]:
        """The tensor on the host, in its stored type. A size of None in `shape` is free."""
        if name not in self._places:
            raise lp.FormatError(f"{self._path} has no tensor {name}, which the model needs")
        file, stored = self._places[name]
        header = file.get_slice(stored)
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
        array: NDArray[Any] = file.get_tensor(stored)
        return array

    def upload(self, array: NDArray[Any], name: str) -> lp.Matrix:
        """Vectors stay float32: they take next to no room, and a variance needs the range."""
        dtype = self.dtype if array.ndim > 1 else np.dtype(np.float32)
        check_range(array, dtype, f"{self._path}: {name}")
        return self.engine.matrix(array, dtype)

    def load(self, name: str, shape: Sequence[int | None]) -> lp.Matrix:
        return self.upload(self.read(name, shape), name)

"""Arrays in .npy and .npz files."""

import math
import tokenize
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from lapilli.base.errors import FormatError
from lapilli.base.files import replacing
from lapilli.engine.dtypes import BFLOAT16, FLOAT32, Array

_OTHER_KINDS = {
    b"PK": "a zip archive, such as an .npz file or a PyTorch checkpoint",
    b"version https://git-lfs": "a Git LFS pointer (fetch the file with `git lfs pull`)",
    b"\x80": "a pickle",
}


def read_npy(path: Path) -> Array:
    """Unlike `np.load`, this believes a header only as far as the file bears it out."""
    with path.open("rb") as file:
        start = file.peek(32)
        if not start.startswith(npy.MAGIC_PREFIX):
            kinds = (kind for magic, kind in _OTHER_KINDS.items() if start.startswith(magic))
            kind = next(kinds, "not an .npy file") if start else "empty"
            raise FormatError(f"{path} is {kind}; write each input with numpy.save")
        shape, by_columns, dtype = _header(file, path)
        data = file.read()
    if dtype.hasobject or dtype.names or not dtype.itemsize:
        raise FormatError(f"{path} holds objects or records ({dtype}), and not plain numbers")
    needed = math.prod(shape) * dtype.itemsize
    if len(data) != needed:
        cause = "is cut short" if len(data) < needed else "holds more than one array"
        raise FormatError(
            f"{path} {cause}: {dtype.name}{list(shape)} takes {needed} bytes, and {len(data)} "
            "follow its header"
        )
    try:
        return np.frombuffer(data, dtype).reshape(shape, order="F" if by_columns else "C")
    except ValueError:
        raise FormatError(f"{path} is damaged: no array has the shape {list(shape)}") from None


def _header(file: Any, path: Path) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    module: Any = npy  # NumPy 1.26 has no types for it
    try:
        major, _ = module.read_magic(file)
        read = module.read_array_header_1_0 if major == 1 else module.read_array_header_2_0
        shape, by_columns, dtype = read(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError, MemoryError, RecursionError):
        raise FormatError(f"{path} is cut short or damaged: its header cannot be read") from None
    return shape, by_columns, dtype


def storable(array: Array) -> Array:
    """The .npy format has no bfloat16, and float32 holds every one."""
    return array.astype(FLOAT32) if array.dtype == BFLOAT16 else array


def save_npz(outputs: Mapping[str, Array], path: Path) -> None:
    # np.savez takes the names as keywords, among which "file" and "allow_pickle" are its own.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, storable(array))


def as_bfloat16(array: Array) -> Array:
    """From float32, or from the two bytes of no type that NumPy saves. Others stay as they are."""
    if array.dtype == FLOAT32:
        return array.astype(BFLOAT16)
    return array.view(BFLOAT16) if array.dtype == "V2" else array

"""Named matrices in safetensors files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lapilli.base.errors import DTypeError, FormatError, LimitError, UnsupportedError
from lapilli.base.files import replacing
from lapilli.engine import dtypes
from lapilli.engine.engine import Engine, engine_or_default
from lapilli.engine.matrix import Matrix

FileName = str | os.PathLike[str]
_STORED_TYPES = "F64 F32 F16 BF16 I64 I32 I16 I8 U64 U32 U16 U8 BOOL"


def load(file: FileName, *, engine: Engine | None = None) -> dict[str, Matrix]:
    """The tensors of a safetensors file, by name. They arrive in the types that `matrix` gives."""
    import safetensors

    path, target = _path(file, "load"), engine_or_default(engine, "load")
    path.open("rb").close()  # the library's errors for a folder or a missing file name no path
    try:
        opened: Any = safetensors.safe_open(path, framework="numpy")  # type: ignore[no-untyped-call,unused-ignore]
    except safetensors.SafetensorError as error:
        raise FormatError(
            f"load: {path} is cut or damaged, or is no safetensors file ({error}); for another "
            "format, pass its own reader's arrays to lp.matrix"
        ) from None
    with opened:
        return {name: _uploaded(target, opened, name, path) for name in list(opened.keys())}


def save(file: FileName, matrices: Mapping[str, Matrix | ArrayLike]) -> None:
    """Write matrices or arrays, by name, to a safetensors file. It appears whole or not at all."""
    import safetensors.numpy

    path = _path(file, "save")
    if not isinstance(matrices, Mapping):
        kind = type(matrices).__name__
        raise DTypeError(f"save: expected a dict such as {{'weight': x}}, got a {kind}")
    arrays = {}
    for name, value in matrices.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise DTypeError(f"save: {name!r} cannot name a tensor; use other text")
        values = value.numpy() if isinstance(value, Matrix) else value  # even inside `lp.grad`
        array = dtypes.as_array(values, f"save: {name}")
        arrays[name] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    with replacing(path) as stream:
        stream.write(safetensors.numpy.save(arrays))


def _path(file: FileName, op: str) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise DTypeError(f"{op}: the first argument is the path, not a {type(file).__name__}")
    return Path(file)


def _uploaded(engine: Engine, opened: Any, name: str, path: Path) -> Matrix:
    stored = opened.get_slice(name).get_dtype()
    if stored not in _STORED_TYPES.split():
        raise UnsupportedError(
            f"load: {name} in {path} is stored as {stored}; Lapilli reads {_STORED_TYPES}"
        )
    try:
        return engine.matrix(opened.get_tensor(name))
    except LimitError as error:
        raise LimitError(f"load: {name} in {path}: {error}") from None

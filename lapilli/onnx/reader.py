"""Reading a model's file and its tensors, and saying what is wrong with one that is not right."""

import copy
import math
import os
import stat
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from onnx import ModelProto, TensorProto, numpy_helper

from lapilli.base.errors import DTypeError, FormatError, LimitError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import Array
from lapilli.frontend import values
from lapilli.onnx.elements import NUMPY_TYPES, QUANTIZED_ONLY, bits_of
from lapilli.onnx.structure import MAX_NESTING

_MAX_BYTES = 2**31 - 1  # This is protobuf's limit. Larger weights go in external data files.
_LFS_START = b"version https://git-lfs"
_LFS = "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint; export the model to ONNX",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"GGUF": "a GGUF file, not an ONNX model",
    b"\x89HDF": "an HDF5 file, not an ONNX model",
    b"\x93NUMPY": "a NumPy array, not an ONNX model",
    b"<!doctype": "a web page, not an ONNX model; download the raw file",
    b"<html": "a web page, not an ONNX model; download the raw file",
}
_IR_VERSION_TAG = b"\x08"  # every writer starts with this field


class ModelFile:
    """A parsed model, and the place that its external data is read from."""

    def __init__(self, source: Any) -> None:
        self._path: Path | None = None
        self._versions: dict[Path, tuple[int, ...]] = {}  # of each data file, when first read
        self.name = "the model"
        if isinstance(source, str | os.PathLike):
            self._path, self.name = Path(source).absolute(), str(Path(source))
            self.model = self._parse(self._read(Path(source)))
        elif isinstance(source, bytes | bytearray | memoryview):
            self._check_size(memoryview(source).nbytes)
            self.model = self._parse(bytes(source))
        elif isinstance(source, ModelProto):
            self.model = source
        else:
            raise DTypeError(
                f"InferenceSession: expected a path or a model's bytes, got {type(source).__name__}"
            )
        if not self.model.graph.output or not self.model.opset_import:
            missing = "opset" if self.model.graph.output else "graph with outputs"
            raise FormatError(f"{self.name} has no {missing}: it is cut short, or not ONNX")

    def detach(self) -> None:
        """Take a copy of the model, so that what its owner later does to it has no effect."""
        self.model = copy.deepcopy(self.model)

    def array(self, tensor: TensorProto) -> Array:
        """The values of a tensor whose element type is in NUMPY_TYPES."""
        what = f"{self.name}: the tensor {tensor.name!r}"
        try:
            values.check_shape(tensor.dims)
        except (LimitError, ShapeError) as error:
            raise type(error)(f"{what}: {error}") from None
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._external(tensor, what)
        try:
            return _decoded(tensor)
        except (ValueError, TypeError):
            raise FormatError(
                f"{what} is damaged: its data does not fill its shape {list(tensor.dims)}"
            ) from None

    def _read(self, path: Path) -> bytes:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise FormatError(f"{path} is {kind}; name the model's .onnx file")
        self._check_size(status.st_size)
        return path.read_bytes()

    def _check_size(self, size: int) -> None:
        if size > _MAX_BYTES:
            raise LimitError(
                f"{self.name} has {size} bytes, and an ONNX file at most {_MAX_BYTES}; "
                "save the model with its weights as external data"
            )

    def _parse(self, data: bytes) -> ModelProto:
        if kind := _other_kind(data[:256]):
            raise FormatError(f"{self.name} is {kind}")
        try:
            model: ModelProto = ModelProto.FromString(data)
        except DecodeError as error:
            if "depth" in str(error).lower():
                raise LimitError(
                    f"{self.name} nests its graphs deeper than the limit of {MAX_NESTING}"
                ) from None
            if data.startswith(_IR_VERSION_TAG):
                raise FormatError(
                    f"{self.name} is cut short or damaged: it starts as an ONNX model does, but "
                    f"its {len(data)} bytes do not hold a whole one; copy or download it again"
                ) from None
            raise FormatError(f"{self.name} is not an ONNX model in the binary format") from None
        return model

    def _external(self, tensor: TensorProto, what: str) -> Array:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        path = self._data_path(fields.get("location", ""), what)
        element = tensor.data_type
        needed = ceil_div(math.prod(tensor.dims) * bits_of(element), 8)
        try:
            offset, length = int(fields.get("offset", 0)), int(fields.get("length", needed))
        except ValueError:
            offset = length = -1
        if offset < 0 or length != needed:
            raise FormatError(f"{what} needs {needed} bytes, but its external data is {fields}")
        with path.open("rb") as file:
            if file.read(len(_LFS_START)) == _LFS_START:
                raise FormatError(f"{self.name}: its data file {path} is {_LFS}")
            status = os.fstat(file.fileno())
            size, version = status.st_size, (status.st_ino, status.st_size, status.st_mtime_ns)
            if self._versions.setdefault(path, version) != version:
                raise FormatError(
                    f"{self.name}: its data file {path} has changed since the model was opened; "
                    "load the model again"
                )
            if offset + length > size:
                raise FormatError(
                    f"{self.name}: its data file {path} is cut short: it has {size} bytes, and "
                    f"the tensor {tensor.name!r} ends at byte {offset + length}"
                )
            file.seek(offset)
            data = file.read(length)
        if element in QUANTIZED_ONLY:
            return _decoded(TensorProto(dims=tensor.dims, data_type=element, raw_data=data))
        return np.frombuffer(data, NUMPY_TYPES[element]).reshape(tensor.dims)

    def _data_path(self, location: str, what: str) -> Path:
        if self._path is None:
            raise FormatError(
                f"{what} is in the external data file {location!r}, which a model in memory has "
                "no folder to find; load the model by its path"
            )
        if not isinstance(location, str) or not location or "\0" in location:
            raise FormatError(f"{what} is external, but {location!r} is not a file's name")
        path = self._path.parent / location
        # A model hub's cache links both the model and its data into one folder of blobs.
        folders = (os.path.realpath(self._path.parent), Path(os.path.realpath(self._path)).parent)
        inside = any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in folders)
        if not inside or os.path.isabs(location):
            raise FormatError(
                f"{what} names the data file {location!r}, which is outside the model's folder; "
                "only files inside it are read"
            )
        if not os.path.isfile(path):
            raise FormatError(
                f"{self.name}: its external data file {path} is missing; it holds the weights, "
                "so keep it beside the model"
            )
        return path


def _decoded(tensor: TensorProto) -> Array:
    return numpy_helper.to_array(tensor).astype(NUMPY_TYPES[tensor.data_type], copy=False)


def _other_kind(start: bytes) -> str | None:
    """What a file is, if its first bytes show that it is not a model."""
    if not start:
        return "empty"
    if start.startswith(_IR_VERSION_TAG):
        return None
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(_LFS_START):
        return _LFS
    if start[4:8] == b"ORTM":
        return "in ONNX Runtime's own .ort format; use the .onnx file that it was made from"
    if start[4:10] == b'\0\0\0\0{"':
        return "a safetensors file, which holds weights but no graph; export the model to ONNX"
    kinds = (kind for magic, kind in _OTHER_KINDS.items() if text.lower().startswith(magic.lower()))
    return next(kinds, None)

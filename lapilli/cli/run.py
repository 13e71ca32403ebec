"""`lapilli run`: an ONNX model, on arrays from .npy files."""

import argparse
import math
import os
import tokenize
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy

from lapilli import ArgumentError, FormatError
from lapilli.base.files import replacing
from lapilli.cli.common import FINE, add_engine_options, add_json_option, open_engine, print_json
from lapilli.engine.dtypes import BFLOAT16, FLOAT32, Array

if TYPE_CHECKING:
    from lapilli.onnx.session import NodeArg

_OTHER_KINDS = {
    b"PK": "a zip archive, such as an .npz file or a PyTorch checkpoint",
    b"version https://git-lfs": "a Git LFS pointer (fetch the file with `git lfs pull`)",
    b"\x80": "a pickle",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an .onnx file")
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="an input and its .npy file, once for each; FILE alone if the model has one input",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="save to an .npz file")
    add_json_option(parser)
    add_engine_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from lapilli.onnx import InferenceSession  # so that --help works without the extra

    saved: Path | None = arguments.output
    if saved is not None and saved.suffix.lower() != ".npz":
        raise ArgumentError(f"--output {saved}: the outputs are saved by name, in an .npz file")
    with open_engine(arguments) as engine:
        session = InferenceSession(arguments.model, engine)
        arrays = session.run(None, _feed(arguments.input, session.get_inputs()))
    outputs = {each.name: array for each, array in zip(session.get_outputs(), arrays, strict=True)}
    if saved is not None:
        _save(outputs, saved)
    if arguments.json:
        print_json({name: _as_json(array, saved is None) for name, array in outputs.items()})
        return FINE
    for name, array in outputs.items():
        print(f"{name}: {array.dtype.name}{list(array.shape)}")
        if saved is None:
            print(_storable(array))
    return FINE


def _feed(options: Sequence[str], inputs: Sequence["NodeArg"]) -> dict[str, Array]:
    types = {each.name: each.type for each in inputs}
    feed = {}
    for option in options:
        name, file = _split(option, list(types))
        if name in feed:
            raise ArgumentError(f"--input gives {name!r} twice")
        feed[name] = _read(Path(os.path.expanduser(file)))  # not every shell expands ~ after =
        if types.get(name) == "tensor(bfloat16)" and feed[name].dtype in ("V2", FLOAT32):
            raw = feed[name].dtype != FLOAT32  # NumPy saves bfloat16 as two bytes of no type
            feed[name] = feed[name].view(BFLOAT16) if raw else feed[name].astype(BFLOAT16)
    return feed


def _split(option: str, names: Sequence[str]) -> tuple[str, str]:
    """A name and a file, either of which may hold an equals sign."""
    matching = [name for name in names if option.startswith(f"{name}=")]
    if not matching and len(names) == 1 and ("=" not in option or os.path.exists(option)):
        return names[0], option
    name = max(matching, key=len, default=option.partition("=")[0])
    if not option[len(name) + 1 :]:
        raise ArgumentError(f"--input {option}: write NAME=FILE, where the names are {list(names)}")
    return name, option[len(name) + 1 :]


def _read(path: Path) -> Array:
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


def _storable(array: Array) -> Array:
    """The .npy format has no bfloat16, and float32 holds every one."""
    return array.astype(FLOAT32) if array.dtype == BFLOAT16 else array


def _save(outputs: Mapping[str, Array], path: Path) -> None:
    # np.savez takes the names as keywords, among which "file" and "allow_pickle" are its own.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, _storable(array))


def _as_json(array: Array, with_values: bool) -> dict[str, Any]:
    described: dict[str, Any] = {"dtype": array.dtype.name, "shape": list(array.shape)}
    if with_values:
        numbers = _storable(array)
        items = numbers.astype(object)
        for word, test in (
            ("NaN", np.isnan),
            ("Infinity", np.isposinf),
            ("-Infinity", np.isneginf),
        ):
            items[test(numbers)] = word  # JSON has no such numbers
        described["values"] = items.tolist()
    return described

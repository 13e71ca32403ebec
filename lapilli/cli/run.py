"""`lapilli run`: an ONNX model, on arrays from .npy files."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lapilli import ArgumentError
from lapilli.cli.common import FINE, add_engine_options, add_json_option, open_engine, print_json
from lapilli.engine.dtypes import Array
from lapilli.io.arrays import as_bfloat16, read_npy, save_npz, storable

if TYPE_CHECKING:
    from lapilli.onnx.feeds import NodeArg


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
        session = InferenceSession(arguments.model, engine=engine)
        arrays = session.run(None, _feed(arguments.input, session.get_inputs()))
    outputs = {each.name: array for each, array in zip(session.get_outputs(), arrays, strict=True)}
    if saved is not None:
        save_npz(outputs, saved)
    if arguments.json:
        print_json({name: _as_json(array, saved is None) for name, array in outputs.items()})
        return FINE
    for name, array in outputs.items():
        print(f"{name}: {array.dtype.name}{list(array.shape)}")
        if saved is None:
            print(storable(array))
    return FINE


def _feed(options: Sequence[str], inputs: Sequence["NodeArg"]) -> dict[str, Array]:
    types = {each.name: each.type for each in inputs}
    feed = {}
    for option in options:
        name, file = _split(option, list(types))
        if name in feed:
            raise ArgumentError(f"--input gives {name!r} twice")
        feed[name] = read_npy(Path(os.path.expanduser(file)))  # not every shell expands ~ after =
        if types.get(name) == "tensor(bfloat16)":
            feed[name] = as_bfloat16(feed[name])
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


def _as_json(array: Array, with_values: bool) -> dict[str, Any]:
    described: dict[str, Any] = {"dtype": array.dtype.name, "shape": list(array.shape)}
    if with_values:
        numbers = storable(array)
        items = numbers.astype(object)
        for word, test in (
            ("NaN", np.isnan),
            ("Infinity", np.isposinf),
            ("-Infinity", np.isneginf),
        ):
            items[test(numbers)] = word  # JSON has no such numbers
        described["values"] = items.tolist()
    return described

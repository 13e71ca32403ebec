"""`InferenceSession`: ONNX Runtime's interface to a model, on a Lapilli engine."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto

from lapilli.base.errors import ArgumentError, DTypeError, LimitError, ShapeError
from lapilli.engine import dtypes
from lapilli.engine.dtypes import Array
from lapilli.engine.engine import Engine, default_engine
from lapilli.engine.matrix import Matrix
from lapilli.onnx import patterns, placement
from lapilli.onnx.elements import is_float, type_name
from lapilli.onnx.graph import Graph, Tensor, needed_for
from lapilli.onnx.importer import Importer, declared_shape
from lapilli.onnx.program import Program
from lapilli.onnx.reader import ModelFile
from lapilli.onnx.refusals import Refusals


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A dynamic axis is its name, or None; `type` is as "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """An ONNX model, from a path or from its bytes, with its weights on `engine`.

    A model that cannot be run is refused here, with every cause in one message.

    >>> session = InferenceSession("model.onnx")
    >>> (logits,) = session.run(None, {"pixels": pixels})
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | ModelProto,
        engine: Engine | None = None,
    ) -> None:
        if engine is not None and not isinstance(engine, Engine):
            raise DTypeError(
                f"InferenceSession: engine must be an Engine or None, not {type(engine).__name__}; "
                "ONNX Runtime's options and providers do not apply"
            )
        file = ModelFile(path_or_bytes)
        graph, allowance = load(file)
        stored = file.model.graph
        self._inputs = [_describe(i, graph.inputs) for i in stored.input if i.name in graph.inputs]
        self._outputs = [_describe(info, graph.outputs) for info in stored.output]
        self._program = Program(graph, default_engine() if engine is None else engine, allowance)

    @property
    def engine(self) -> Engine:
        return self._program.engine

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg(each.name, each.type, list(each.shape)) for each in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(each.name, each.type, list(each.shape)) for each in self._outputs]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Array]:
        """The named outputs, or all of them for None, as fresh arrays of their declared types."""
        wanted = self._wanted(output_names)
        self._check_names(input_feed)
        inputs = self._program.graph.inputs
        arrays = {name: _checked(tensor, input_feed[name]) for name, tensor in inputs.items()}
        return self._program.run(wanted, arrays)

    def _wanted(self, names: Sequence[str] | None) -> list[str]:
        if isinstance(names, str | Mapping) or not isinstance(names, Iterable | None):
            raise DTypeError(
                f"run: output_names must be a list of names or None, not {type(names).__name__}"
            )
        known = [output.name for output in self._outputs]
        wanted = [] if names is None else list(names)
        for name in wanted:
            if name not in known:
                raise ArgumentError(
                    f"run: the model has no output {name!r}; it gives {_listing(self._outputs)}"
                )
        return [str(name) for name in wanted or known]

    def _check_names(self, feed: Mapping[str, Any]) -> None:
        inputs = self._program.graph.inputs
        if not isinstance(feed, Mapping):
            raise DTypeError(
                f"run: input_feed must be a dict of arrays by name, not {type(feed).__name__}; "
                f"the model takes {_listing(self._inputs)}"
            )
        faults = [f"the input {name!r} is missing" for name in inputs if name not in feed]
        faults += [f"there is no input {name!r}" for name in feed if name not in inputs]
        if faults:
            raise ArgumentError(
                f"run: {', and '.join(faults)}; the model takes {_listing(self._inputs)}"
            )


def load(file: ModelFile) -> tuple[Graph, int]:
    """The graph as it will run, and the bytes that a plan may fold. This needs no device."""
    refusals = Refusals(file.name)
    importer = Importer(file, refusals)
    graph = importer.graph()
    if not refusals:  # else the graph has gaps, across which nothing can be traced back
        graph.nodes = needed_for(graph.outputs.values(), graph.nodes)
    placement.place(graph, refusals)
    refusals.raise_any()
    patterns.rewrite(graph)
    return graph, importer.folder.allowance


def _describe(info: ValueInfoProto, tensors: Mapping[str, Tensor]) -> NodeArg:
    shape = list(declared_shape(info) or ())
    return NodeArg(info.name, type_name(tensors[info.name].element), shape)


def _listing(described: Sequence[NodeArg]) -> str:
    items = [f"{each.name!r} ({each.type} {_shape_text(each.shape)})" for each in described]
    return ", ".join(items) or "none"


def _shape_text(shape: Iterable[int | str | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _checked(tensor: Tensor, given: Any) -> Array:
    what = f"run: the input {tensor.name!r}"
    if isinstance(given, Matrix):
        given = given.numpy()
    array = dtypes.as_array(given, what)
    if not hasattr(given, "dtype"):
        array = _from_python(array, tensor, what)
    if array.dtype.name != tensor.dtype.name:
        raise DTypeError(
            f"{what} is {array.dtype.name}, but the model wants {tensor.dtype.name} "
            f"({type_name(tensor.element)}); convert it with astype"
        )
    wanted = tensor.declared_shape
    if wanted is not None and not _fits(array.shape, wanted):
        raise ShapeError(
            f"{what} has shape {list(array.shape)}, but the model wants {_shape_text(wanted)}"
        )
    return array.astype(tensor.dtype, copy=False)  # into this machine's byte order


def _from_python(array: Array, tensor: Tensor, what: str) -> Array:
    """Lists and numbers have no type of their own, so they take the model's if they can."""
    if array.dtype.kind == "f" and array.size and not is_float(tensor.dtype):
        return array
    with np.errstate(over="ignore"):
        converted = array.astype(tensor.dtype)
    if not is_float(tensor.dtype) and (converted != array).any():
        raise LimitError(
            f"{what} has the value {array[converted != array][0]}, which is no {tensor.dtype}"
        )
    return converted


def _fits(shape: tuple[int, ...], wanted: tuple[int | str | None, ...]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(a == b or not isinstance(b, int) for a, b in pairs)

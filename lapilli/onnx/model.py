"""A loaded ONNX model on an engine: its weights, and how its data reach the interpreter."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lapilli.base.errors import LimitError
from lapilli.base.lru import Lru
from lapilli.engine.dtypes import FLOAT32, Array, DType
from lapilli.engine.engine import Engine
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.interpreter import Interpreter, Program, Run
from lapilli.frontend.values import Data
from lapilli.graph.returned import note_return
from lapilli.onnx import sentinels
from lapilli.onnx.elements import bits_of
from lapilli.onnx.graph import Graph, Node, Tensor
from lapilli.onnx.narrow import FLAT, Narrow

_KEPT_PROGRAMS = 16  # Each selection of outputs has its own.
_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


class Model:
    """`dtype` is the type that float32 weights are stored in. All else stays float32."""

    def __init__(self, graph: Graph, engine: Engine, allowance: int, dtype: DType) -> None:
        self.graph, self.engine, self._allowance = graph, engine, allowance
        self._programs: Lru[tuple[str, ...], Program] = Lru(_KEPT_PROGRAMS)
        sentinels.mark(graph)
        _upload_weights(graph, engine, dtype)

    def run(self, names: Sequence[str], feed: Mapping[str, Data]) -> list[Data]:
        """Compute the named outputs. What the device computes stays there."""
        run, outputs = _Run(self.engine), [self.graph.outputs[name] for name in names]
        for name, tensor in self.graph.inputs.items():
            run.on_device[tensor] = run.upload(tensor, feed[name])
        if (program := self._programs.get(tuple(names))) is None:
            program = Program(
                self.graph.nodes, outputs, _Interpreter, self.engine, allowance=self._allowance
            )
        run.execute(self._programs.put(tuple(names), program))
        results: list[Data] = []
        taken = set(self.graph.inputs.values())
        for tensor in outputs:
            # Matrices are mutable, so no output may be an input or an earlier output.
            data = run.on_device.get(tensor, tensor.constant)
            results.append(data.copy() if isinstance(data, Matrix) and tensor in taken else data)
            taken.add(tensor)
        note_return(results)
        return results

    def as_array(self, name: str, data: Data) -> Array:
        """Return an output as a fresh array of its declared type."""
        tensor = self.graph.outputs[name]
        if not isinstance(data, Matrix):
            return np.array(data, tensor.dtype, order="C")
        return sentinels.restored(tensor, data.numpy().astype(tensor.dtype, copy=False))

    def as_matrix(self, name: str, data: Data) -> Matrix:
        """Return an output as a matrix, if one can hold its true values."""
        what = f"the output {name!r}"
        if not isinstance(data, Matrix):
            return values.upload(self.engine, np.array(data), what, constant=False)
        if self.graph.outputs[name].may_hold_sentinel and sentinels.at_an_end(data).any():
            raise LimitError(
                f"{what} holds one of int64's ends, which does not fit int32 on the device; take "
                "it on the host, with `run`"
            )
        return data


class _Run(Run):
    def upload(self, value: Tensor, data: Data | None) -> Data | None:
        what = f"the input {value.name!r}"
        if data is not None and value.on_host:
            return _small_array(value, data, what).copy()
        if isinstance(data, np.ndarray):
            return values.upload(self.engine, data, what, constant=False)
        return data

    def download(self, value: Tensor, data: Data) -> Array:
        return sentinels.restored(value, _small_array(value, data, f"the value {value.name!r}"))


def _small_array(tensor: Tensor, data: Data, what: str) -> Array:
    if data.size > values.HOST_ELEMENTS:
        raise LimitError(
            f"{what} decides a shape, so it goes to the host and may have "
            f"{values.HOST_ELEMENTS} elements; it has {data.size}"
        )
    return np.asarray(data, tensor.dtype)


class _Interpreter(Interpreter):
    def operand(self, node: Node, slot: int, data: Any) -> Any:
        if isinstance(data, Narrow) and data.is_flat:
            return data.widened()
        tensor = node.inputs[slot]
        if tensor is None or not isinstance(data, np.ndarray):
            return data
        what = f"its input {tensor.name!r}"
        sentinels.check_upload(tensor, data, what)
        if tensor.on_host and not _goes_to_device(node, slot, data):
            return data
        if tensor not in self.uploads:
            self.uploads[tensor] = values.upload(self.engine, data, what)
        return self.uploads[tensor]

    def record(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        for data in (operands[slot] for slot in sentinels.guarded_slots(node)):
            if isinstance(data, np.ndarray):
                data = values.upload(self.engine, data, "its input")
            if data is not None:
                self.require(node, sentinels.at_an_end(data), LimitError, sentinels.CLASH)
        return super().record(node, operands)


def _goes_to_device(node: Node, slot: int, array: Array) -> bool:
    if node.operator.name == "Where" and slot == 0 and not values.compact(array).any():
        return False  # The operator skips a condition that is false throughout.
    operator = node.operator
    return not (operator.needs_on_host(slot) or (operator.takes_numbers and array.size == 1))


def _upload_weights(graph: Graph, engine: Engine, dtype: DType) -> None:
    """Replace each constant that the device reads by its upload, in the form that suits its reader.

    The host's copy goes with the last node that reads it.
    """
    upload_packed = functools.cache(lambda upload: upload(engine))
    uploads: dict[Hashable, Matrix | Narrow] = {}  # by memory, since tied weights are one array
    for node in graph.nodes:
        if "packed" in node.attributes:
            node.attributes["packed"] = upload_packed(node.attributes["packed"])
        inputs = list(node.inputs)
        for slot, tensor in enumerate(node.inputs):
            if node.on_host or tensor is None or (array := tensor.constant) is None:
                continue
            if _goes_to_device(node, slot, array):
                form = _stored_form(node, slot, tensor, dtype)
                key = (array.ctypes.data, array.shape, array.strides, array.dtype, form)
                if key not in uploads:
                    uploads[key] = _upload(engine, tensor, form)
                inputs[slot] = replace(tensor, constant=uploads[key])
        node.inputs = tuple(inputs)


def _stored_form(node: Node, slot: int, tensor: Tensor, dtype: DType) -> str | DType | None:
    """Choose one of `Narrow`'s forms or a 16-bit type for a constant, or None to keep its own."""
    array = tensor.constant
    if not tensor.is_weight or 0 in array.strides:
        return None
    if array.dtype in _BYTES:
        forms = node.operator.narrow(node.attributes) if array.ndim == 2 else {}
        return forms.get(slot, FLAT)
    if any(each.dtype in _BYTES for each in filter(None, (*node.inputs, *node.outputs))):
        return None  # These are scales, which are often too small for float16.
    # An op's first input decides its result's type, but a lookup's result is cast afterwards.
    may_differ = slot > 0 or node.operator.name == "Gather"
    if dtype == FLOAT32 or array.dtype != FLOAT32 or array.ndim < 2 or not may_differ:
        return None
    with np.errstate(over="ignore"):
        fits = np.isfinite(np.array([array.min(), array.max()]).astype(dtype)).all()
    return dtype if fits else None


def _upload(engine: Engine, tensor: Tensor, form: str | DType | None) -> Matrix | Narrow:
    if isinstance(form, str):
        return Narrow.of(engine, tensor.constant, form, bits_of(tensor.element))
    array = tensor.constant if form is None else tensor.constant.astype(form)
    what = f"the constant {tensor.name!r}"
    sentinels.check_upload(tensor, array, what)
    return values.upload(engine, array, what)

"""Running a placed graph: each new set of shapes walks it once, under capture."""

import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lapilli import ops
from lapilli.base.errors import LimitError
from lapilli.capture import capture
from lapilli.engine.dtypes import Array
from lapilli.engine.engine import Engine
from lapilli.engine.matrix import Matrix
from lapilli.onnx import evaluation, limits, values
from lapilli.onnx.graph import Graph, Node, Tensor, needed_for
from lapilli.onnx.values import Data


class _Walked(NamedTuple):
    outputs: list[Data]
    checked: tuple[str, ...]  # the nodes that do int64 arithmetic on the device
    overflowed: Matrix | None  # a flag for each of them


@dataclass(frozen=True)
class _Fed:
    """An input that stays on the host, in a form that can key a program."""

    shape: tuple[int, ...]
    data: bytes


class Program:
    """A graph, with its weights on an engine."""

    def __init__(self, graph: Graph, engine: Engine, allowance: int) -> None:
        self.graph = graph
        self.engine = engine
        self.allowance = allowance
        self.weights = _upload_weights(graph, engine)
        program = weakref.proxy(self)  # no cycle, so that a dropped session frees its weights

        def model(inputs: Sequence[Matrix | _Fed], wanted: tuple[str, ...]) -> _Walked:
            return _Walk(program, inputs).run(wanted)

        self._replay = capture(model)

    def run(self, wanted: Sequence[str], arrays: Mapping[str, Array]) -> list[Array]:
        inputs = [self._argument(name, arrays[name]) for name in self.graph.inputs]
        walked = self._replay(inputs, tuple(wanted))
        if walked.overflowed is not None:
            for node, flag in zip(walked.checked, walked.overflowed.numpy(), strict=True):
                if flag:
                    raise LimitError(
                        f"{node}: a result does not fit int32, which holds int64 on the device"
                    )
        dtypes = [self.graph.outputs[name].dtype for name in wanted]
        return [
            value.numpy().astype(dtype, copy=False) if isinstance(value, Matrix) else value.copy()
            for value, dtype in zip(walked.outputs, dtypes, strict=True)
        ]

    def _argument(self, name: str, array: Array) -> Matrix | _Fed:
        if not self.graph.inputs[name].on_host:
            return values.upload(self.engine, array, f"the input {name!r}")
        if array.size > limits.HOST_INPUT_ELEMENTS:
            raise LimitError(
                f"the input {name!r} decides a shape, so it stays on the host and may have "
                f"{limits.HOST_INPUT_ELEMENTS} elements; it has {array.size}"
            )
        return _Fed(array.shape, array.tobytes())


class _Walk:
    """One pass over the nodes, which folds the host's and records the device's."""

    def __init__(self, program: Program, inputs: Sequence[Matrix | _Fed]) -> None:
        self._program = program
        self._folder = evaluation.Folder(program.allowance)
        self._flags: list[tuple[str, Matrix]] = []
        self._uploaded = dict(program.weights)
        self._values: dict[Tensor, Data | None] = {}
        for tensor, given in zip(program.graph.inputs.values(), inputs, strict=True):
            if isinstance(given, _Fed):
                self._values[tensor] = np.frombuffer(given.data, tensor.dtype).reshape(given.shape)
            else:
                self._values[tensor] = given

    def run(self, wanted: Sequence[str]) -> _Walked:
        graph = self._program.graph
        outputs = [graph.outputs[name] for name in wanted]
        for node in needed_for(outputs, graph.nodes):
            if all(self._truth(node, condition) == taken for condition, taken in node.guard):
                self._visit(node)
        names, flags = [name for name, _ in self._flags], [flag for _, flag in self._flags]
        results: list[Any] = [self._value(tensor) for tensor in outputs]
        return _Walked(results, tuple(names), ops.concat(flags) if flags else None)

    def _visit(self, node: Node) -> None:
        results: Sequence[Data | None]
        if node.on_host:
            results = self._folder.fold(node, [self._value(tensor) for tensor in node.inputs])
        else:
            operands = [self._operand(node, slot) for slot in range(len(node.inputs))]
            with self._program.engine.scope(node.module or node.name):
                results, flag = evaluation.record(node, operands)
            if flag is not None:
                self._flags.append((str(node), flag))
        for tensor, result in zip(node.outputs, results, strict=True):
            if tensor is not None:
                self._values[tensor] = result

    def _value(self, tensor: Tensor | None) -> Data | None:
        """None for an absent input, and for a result of a branch that was not taken."""
        if tensor is None:
            return None
        if tensor.constant is not None:
            return tensor.constant
        return self._values.get(tensor, self._uploaded.get(tensor))

    def _truth(self, node: Node, condition: Tensor) -> bool:
        value = self._value(condition)
        assert value is not None  # an inner condition is asked only after the outer ones held
        with evaluation.blamed(node, [value]):
            return bool(values.number(value, "the condition of its If"))

    def _operand(self, node: Node, slot: int) -> Data | None:
        tensor = node.inputs[slot]
        value = self._value(tensor)
        if tensor is None or not isinstance(value, np.ndarray):
            return value
        if tensor.on_host and not _goes_to_device(node, slot, value):
            return value
        if tensor not in self._uploaded:
            what = f"{node}: its input {tensor.name!r}"
            self._uploaded[tensor] = values.upload(self._program.engine, value, what)
        return self._uploaded[tensor]


def _goes_to_device(node: Node, slot: int, value: Array) -> bool:
    operator = node.operator
    return not (operator.needs_on_host(slot) or (operator.takes_numbers and value.size == 1))


def _constant_uses(graph: Graph) -> Iterator[tuple[Tensor, Array, bool]]:
    """Each use of a constant, and whether it is on the device."""
    for node in graph.nodes:
        for slot, tensor in enumerate(node.inputs):
            if tensor is not None and tensor.constant is not None:
                on_device = not node.on_host and _goes_to_device(node, slot, tensor.constant)
                yield tensor, tensor.constant, on_device
    for tensor in graph.outputs.values():
        if tensor.constant is not None:
            yield tensor, tensor.constant, False


def _upload_weights(graph: Graph, engine: Engine) -> dict[Tensor, Matrix]:
    """Upload each constant that the device reads, and drop the copies that the host does not."""
    weights: dict[Tensor, Matrix] = {}
    by_memory: dict[Hashable, Matrix] = {}  # tied weights are one array under several names
    kept = set()
    for tensor, array, on_device in _constant_uses(graph):
        if not on_device:
            kept.add(tensor)
        elif tensor not in weights:
            key = (array.ctypes.data, array.shape, array.strides, array.dtype)
            if key not in by_memory:
                by_memory[key] = values.upload(engine, array, f"the constant {tensor.name!r}")
            weights[tensor] = by_memory[key]
    for tensor in weights.keys() - kept:
        tensor.constant = None
    return weights

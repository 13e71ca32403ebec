"""Running a placed graph: each new set of shapes walks a stage of it once, under capture."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lapilli import ops
from lapilli.base.errors import LimitError
from lapilli.base.lru import Lru
from lapilli.engine.dtypes import Array, DType
from lapilli.engine.engine import Engine
from lapilli.engine.matrix import Matrix
from lapilli.frontend import extents, values
from lapilli.frontend.stages import Stage, stages
from lapilli.frontend.values import Data
from lapilli.graph import capture
from lapilli.onnx import evaluation, sentinels
from lapilli.onnx.graph import Graph, Node, Tensor, needed_for
from lapilli.onnx.narrow import Narrow
from lapilli.onnx.weights import Weights, goes_to_device

Known = dict[Tensor, Data | None]  # None for a result of a branch that was not taken
_KEPT_SELECTIONS = 16  # of outputs


class _Walked(NamedTuple):
    outputs: list[Data | None]
    faults: tuple[str, ...]  # what may have gone wrong on the device, each with its node
    happened: Matrix | None  # a flag for each of them

    def check(self) -> None:
        flags = () if self.happened is None else self.happened.numpy()
        for fault, flag in zip(self.faults, flags, strict=True):
            if flag:
                raise LimitError(fault)


class _Fed:
    """A value that the host has, in a form that can key a program."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self._key = array.shape, array.strides, values.compact(array).tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fed) and self._key == other._key


@dataclass
class _Shared:
    """What every walk of a program needs."""

    engine: Engine
    weights: Weights
    allowance: int
    # Each host node's last operands and results. Most do not depend on the size that has changed.
    folded: dict[Node, tuple[list[Any], Sequence[Array | None]]] = field(default_factory=dict)


class Program:
    """A graph, with its weights on an engine."""

    def __init__(self, graph: Graph, engine: Engine, allowance: int, dtype: DType) -> None:
        self.graph, self.engine = graph, engine
        self._shared = _Shared(engine, Weights(graph, engine, dtype), allowance)
        self._plans: Lru[tuple[str, ...], list[tuple[Stage[Node], Callable[..., _Walked]]]]
        self._plans = Lru(_KEPT_SELECTIONS)

    def run(self, wanted: Sequence[str], feed: Mapping[str, Data]) -> list[Data]:
        """Results of the device stay there."""
        known: Known = {t: self._argument(t, feed[name]) for name, t in self.graph.inputs.items()}
        plan = self._plans.get(tuple(wanted)) or self._plans.put(tuple(wanted), self._plan(wanted))
        for stage, replay in plan:
            given = [known.get(tensor) for tensor in stage.takes] + self._read(stage.reads, known)
            walked = replay([_Fed(v) if isinstance(v, np.ndarray) else v for v in given])
            walked.check()
            known.update(zip(stage.gives, walked.outputs, strict=True))
            for node in stage.waiting:
                read = dict(zip(node.awaited, self._read(node.awaited, known), strict=True))
                _Walk(self._shared, known, read).run([node], []).check()
        outputs: list[Any] = [_value(self.graph.outputs[name], known) for name in wanted]
        return outputs

    def on_host(self, name: str, value: Data) -> Array:
        """An output as a fresh array of its declared type."""
        dtype = self.graph.outputs[name].dtype
        if not isinstance(value, Matrix):
            return np.array(value, dtype, order="C")
        array = value.numpy().astype(dtype, copy=False)
        return self._restored(self.graph.outputs[name], array)

    def on_device(self, name: str, value: Data) -> Matrix:
        """An output as a matrix that holds its true values."""
        what = f"the output {name!r}"
        if not isinstance(value, Matrix):
            return values.upload(self.engine, np.array(value), what, constant=False)
        may_hold = self.graph.outputs[name] in self._shared.weights.with_sentinels
        if may_hold and sentinels.at_an_end(value).any():
            raise LimitError(
                f"{what} holds one of int64's ends, which does not fit int32 on the device; take "
                "it on the host, with `run`"
            )
        return value

    def _restored(self, tensor: Tensor, array: Array) -> Array:
        may_hold = tensor in self._shared.weights.with_sentinels
        return values.with_sentinels(array) if may_hold else array

    def _read(self, tensors: Sequence[Tensor], known: Known) -> list[Any]:
        found = ((tensor, known.get(tensor)) for tensor in tensors)
        return [
            None if v is None else self._restored(t, _small(v, t, f"the value {t.name!r}"))
            for t, v in found
        ]

    def _plan(self, wanted: Sequence[str]) -> list[tuple[Stage[Node], Callable[..., _Walked]]]:
        outputs = [self.graph.outputs[name] for name in wanted]
        nodes = needed_for(outputs, self.graph.nodes)
        cut = stages(nodes, list(self.graph.inputs.values()), outputs)
        return [(stage, _captured(stage, self._shared)) for stage in cut]

    def _argument(self, tensor: Tensor, given: Data) -> Data:
        what = f"the input {tensor.name!r}"
        if not tensor.on_host:
            on_host = isinstance(given, np.ndarray)
            return (
                values.upload(self.engine, np.asarray(given), what, constant=False)
                if on_host
                else given
            )
        return _small(given, tensor, what).copy()


def _captured(stage: Stage[Node], shared: _Shared) -> Callable[..., _Walked]:
    def model(arguments: Sequence[Any]) -> _Walked:
        given = [each.array if isinstance(each, _Fed) else each for each in arguments]
        known = dict(zip(stage.takes, given, strict=False))
        read = dict(zip(stage.reads, given[len(stage.takes) :], strict=True))
        return _Walk(shared, known, read).run(stage.nodes, stage.gives)

    return capture(model)


def _small(value: Data, tensor: Tensor, what: str) -> Array:
    if value.size > extents.HOST_INPUT_ELEMENTS:
        raise LimitError(
            f"{what} decides a shape, so it goes to the host and may have "
            f"{extents.HOST_INPUT_ELEMENTS} elements; it has {value.size}"
        )
    return np.asarray(value, tensor.dtype)


def _value(tensor: Tensor | None, known: Known) -> Data | None:
    if tensor is None:
        return None
    return known.get(tensor) if tensor.constant is None else tensor.constant


class _Walk:
    """One pass over some nodes, which folds the host's and records the device's."""

    def __init__(self, shared: _Shared, known: Known, read: Known) -> None:
        self._shared, self._known, self._read = shared, known, read
        self._folder = evaluation.Folder(shared.allowance)
        self._flags: list[tuple[str, Matrix]] = []
        self._uploaded: dict[Tensor, Matrix] = {}

    def run(self, nodes: Sequence[Node], outputs: Sequence[Tensor]) -> _Walked:
        for node in nodes:
            if all(self._truth(node, condition) == taken for condition, taken in node.guard):
                results = self._fold(node) if node.on_host else self._record(node)
                self._known.update((t, r) for t, r in zip(node.outputs, results, strict=True) if t)
        names, flags = [name for name, _ in self._flags], [flag for _, flag in self._flags]
        results = [self._known.get(tensor) for tensor in outputs]
        return _Walked(results, tuple(names), ops.concat(flags) if flags else None)

    def _fold(self, node: Node) -> Sequence[Data | None]:
        """A small result that is as it was last time is the same array, so its users see that."""
        if node.operator.reads_shape:
            shaped = _value(node.inputs[0], self._known)
            operands: list[Any] = [np.broadcast_to(0, shaped.shape)] if shaped is not None else []
        else:
            operands = [self._on_host(tensor) for tensor in node.inputs]
        last, before = self._shared.folded.get(node, ([], ()))
        if last and all(old is new for old, new in zip(last, operands, strict=True)):
            return before
        results = self._folder.fold(node, operands)
        if all(
            a is None or a.size <= extents.HOST_INPUT_ELEMENTS
            for a in (*results, *operands[node.operator.reads_shape :])
        ):
            if before and all(map(np.array_equal, before, results)):  # type: ignore[arg-type]
                results = list(before)
            self._shared.folded[node] = operands, results
        return results

    def _record(self, node: Node) -> Sequence[Data | None]:
        with self._shared.engine.scope(node.module or node.name):
            operands = [self._operand(node, slot) for slot in range(len(node.inputs))]
            results, checks = evaluation.record(node, operands)
            for cause, wrong in (*self._sentinel_checks(node, operands), *checks):
                self._flags.append((f"{node}: {cause}", wrong.any().reshape(1)))
        return results

    def _sentinel_checks(self, node: Node, operands: Sequence[Any]) -> list[evaluation.Check]:
        slots = sentinels.guarded_slots(node, self._shared.weights.with_sentinels)
        engine, what = self._shared.engine, f"{node}: its input"
        guarded = [operands[slot] for slot in slots if operands[slot] is not None]
        matrices = [x if isinstance(x, Matrix) else values.upload(engine, x, what) for x in guarded]
        return [evaluation.Check(sentinels.CLASH, sentinels.at_an_end(x)) for x in matrices]

    def _on_host(self, tensor: Tensor | None) -> Data | None:
        return self._read[tensor] if tensor in self._read else _value(tensor, self._known)

    def _truth(self, node: Node, condition: Tensor) -> bool:
        value = self._on_host(condition)
        assert value is not None  # an inner condition is asked only after the outer ones held
        with evaluation.blamed(node, [value]):
            return bool(values.number(value, "the condition of its If"))

    def _operand(self, node: Node, slot: int) -> Any:
        weight, tensor = self._shared.weights.of_use.get((node, slot)), node.inputs[slot]
        if weight is not None:
            return weight.widened() if isinstance(weight, Narrow) and weight.is_flat else weight
        if node.operator.needs_on_host(slot):
            return self._on_host(tensor)
        value = _value(tensor, self._known)
        if tensor is None or not isinstance(value, np.ndarray):
            return value
        what = f"{node}: its input {tensor.name!r}"
        is_carrier = tensor in self._shared.weights.with_sentinels
        sentinels.check_upload(value, what, is_carrier=is_carrier)
        if tensor.on_host and not goes_to_device(node, slot, value):
            return value
        if tensor not in self._uploaded:
            self._uploaded[tensor] = values.upload(self._shared.engine, value, what)
        return self._uploaded[tensor]

"""What ONNX adds to the front ends' graph, and which of its nodes the host computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from lapilli.base.errors import LapilliError, ShapeError
from lapilli.frontend import graph
from lapilli.frontend.graph import Call, Refusals, Value
from lapilli.onnx.elements import HOST_ONLY, NUMPY_TYPES, QUANTIZED_ONLY, type_name
from lapilli.onnx.operators.registry import Operator

_WEIGHT_ELEMENTS = 1024  # A constant with more is a weight.
_FEW_FLOATS = 16  # An input with no more may decide a shape, as the scales of a Resize do.


@dataclass(eq=False)
class Tensor(Value):
    """`element` is ONNX's number for the type. It is UNDEFINED only in a model that is refused."""

    element: int = TensorProto.UNDEFINED
    declared_shape: tuple[int | str | None, ...] | None = None
    may_hold_sentinel: bool = False  # one of int64's ends

    def __post_init__(self) -> None:
        self.dtype = NUMPY_TYPES.get(self.element)

    @property
    def is_weight(self) -> bool:
        return self.constant is not None and self.constant.size > _WEIGHT_ELEMENTS


@dataclass(eq=False)
class Node(graph.Node):
    operator: Operator
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor | None, ...]

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.operator.name})"

    def apply(self, operands: Sequence[Any], call: Call | None) -> Sequence[Any]:
        extra = {"call": call} if "call" in self.operator.parameters else {}
        try:
            with np.errstate(all="ignore"):
                results = self.operator.lower(*operands, **self.attributes, **extra)
        except LapilliError:
            raise
        except (ValueError, IndexError, ArithmeticError, TypeError) as error:
            # A model's shapes and attributes are the user's input, and can clash in endless ways.
            shapes = ", ".join(str(list(data.shape)) for data in operands if data is not None)
            raise ShapeError(
                f"its inputs ({shapes}) do not fit each other or its attributes: {error}"
            ) from error
        results = results if isinstance(results, tuple | list) else [results]
        return [*results, *[None] * len(self.outputs)][: len(self.outputs)]


@dataclass
class Graph:
    """A model as one flat list of nodes, with its functions and branches in place."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    nodes: list[Node]


def place(model: Graph, refusals: Refusals) -> None:
    """Set `on_host` on every node and tensor, and refuse the types that the device cannot hold."""
    needed = _needed_on_host(model)
    for tensor in model.inputs.values():
        tensor.on_host = tensor in needed
    for node in model.nodes:
        node.on_host = _folds(node, needed)
        for tensor in filter(None, node.outputs):
            tensor.on_host = node.on_host
    for name, tensor in (*model.inputs.items(), *model.outputs.items()):
        cause = f"the type {type_name(tensor.element)} in an input or an output"
        if tensor.element == TensorProto.DOUBLE:
            refusals.add(f"{cause} (the device has no float64; cast it to float32)", name)
        elif tensor.element in QUANTIZED_ONLY:
            refusals.add(cause, name)
    results = ((tensor, node.name) for node in model.nodes for tensor in filter(None, node.outputs))
    for tensor, user in (*((t, t.name) for t in model.inputs.values()), *results):
        # An intermediate double is computed as a float, which is all that the outputs can hold.
        if not tensor.on_host and tensor.element in HOST_ONLY - {TensorProto.DOUBLE}:
            cause = f"the type {type_name(tensor.element)}, outside constants and shapes"
            refusals.add(cause, user)


def _folds(node: Node, needed: set[Tensor]) -> bool:
    if node.operator.reads_shape:
        return True
    operands = node.operands(on_host=False)
    if not node.operator.folds or not all(tensor.on_host for tensor in operands):
        return False
    if not needed.isdisjoint(node.outputs):
        return True
    # A slice of a weight is a view on the device. On the host it would be an upload for each shape.
    return not any(tensor.is_weight and tensor.element not in HOST_ONLY for tensor in operands)


def _needed_on_host(model: Graph) -> set[Tensor]:
    """Find the tensors that decide a shape, an axis or a branch, and all that those come from.

    One that depends on the data is not among them: the device computes it, and the host reads it.
    """
    from_data = set(filter(_is_data, model.inputs.values()))
    for node in model.nodes:
        follows = node.operator.folds and from_data.isdisjoint(node.operands(on_host=False))
        if not (follows or node.operator.reads_shape):
            from_data.update(filter(None, node.outputs))
    needed: set[Tensor] = set()
    for node in reversed(model.nodes):
        if not (needed.isdisjoint(node.outputs) or node.operator.reads_shape):
            needed.update(node.operands(on_host=False))
        needed.update(set(node.operands(on_host=True)) - from_data)
    return needed


def _is_data(tensor: Tensor) -> bool:
    """Whether an input looks like data, and not like a list of sizes, axes or scales."""
    shape = tensor.declared_shape or ()
    few = all(isinstance(size, int) and size <= _FEW_FLOATS for size in shape)
    return len(shape) > 1 or not (few or tensor.element in (TensorProto.INT64, TensorProto.INT32))

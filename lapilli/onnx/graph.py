"""The importer's own graph: one flat list of nodes, with functions and branches in place."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnx import TensorProto

from lapilli.engine.dtypes import Array, DType
from lapilli.onnx.elements import NUMPY_TYPES
from lapilli.onnx.operators.registry import Operator

_WEIGHT_ELEMENTS = 1024


@dataclass(eq=False)
class Tensor:
    """A value of the graph. `element` is UNDEFINED only in a model that is being refused."""

    name: str
    element: int = TensorProto.UNDEFINED
    constant: Array | None = None
    on_host: bool = False  # known when a program is planned: a constant, or follows from shapes
    declared_shape: tuple[int | str | None, ...] | None = None

    @property
    def dtype(self) -> DType:
        return NUMPY_TYPES[self.element]

    @property
    def is_weight(self) -> bool:
        return self.constant is not None and self.constant.size > _WEIGHT_ELEMENTS


Guard = tuple[tuple[Tensor, bool], ...]  # the If conditions under which a node runs


@dataclass(eq=False)
class Node:
    name: str
    operator: Operator
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor | None, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    guard: Guard = ()
    on_host: bool = False
    module: str | None = None

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.operator.name})"

    @property
    def reads(self) -> list[Tensor]:
        return [*filter(None, self.inputs), *(condition for condition, _ in self.guard)]

    @functools.cached_property
    def awaited(self) -> list[Tensor]:
        """What the host must know, and has to read from the device first."""
        conditions = (condition for condition, _ in self.guard)
        return [t for t in (*self.operands(on_host=True), *conditions) if not t.on_host]

    @property
    def waits(self) -> bool:
        return self.operator.waits

    def operands(self, *, on_host: bool) -> list[Tensor]:
        """The inputs whose values the host must know, or else the others."""
        pairs = enumerate(self.inputs)
        return [t for slot, t in pairs if t and self.operator.needs_on_host(slot) == on_host]


@dataclass
class Graph:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    nodes: list[Node]


def needed_for(outputs: Iterable[Tensor], nodes: Sequence[Node]) -> list[Node]:
    """The nodes that `outputs` depend on, in their order."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]

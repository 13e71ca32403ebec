"""A model as a list of nodes, in the form that every front end reads its format into.

Shapes are not known here. The interpreter walks these nodes for each new set of input shapes, and
the ops that they call become a captured program.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, TypeVar

from lapilli.engine.dtypes import DType
from lapilli.engine.engine import Engine
from lapilli.engine.matrix import Matrix


@dataclass(eq=False)
class Value:
    """An input, a constant or a node's result."""

    name: str
    _: KW_ONLY
    dtype: Any = None  # NumPy's name for the model's type, or None if the value is no tensor
    constant: Any = None
    on_host: bool = False  # It is known during the walk: a constant, or it follows from shapes.


@dataclass(frozen=True, eq=False)
class Operator:
    """A function that computes a node with public ops, and what the interpreter must know of it.

    A function that has the keyword `call` gets a `Call`, or None when it is folded on the host.
    Its results are converted to the types of the node's outputs afterwards.
    """

    name: str
    lower: Callable[..., Any]
    reads_shape: bool = False  # It looks only at the shapes of its inputs.
    rearranges: bool = False  # It only rearranges elements, so its result keeps the stored type.
    overflows: bool = False  # An integer result can leave its type's range.
    converts: bool = False  # It returns its input, so only the conversion can overflow.
    indices: Collection[int] = ()  # These arguments are indices, and take no part in arithmetic.

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.lower).parameters)

    @property
    def wraps(self) -> bool:
        """Whether a result of 8 or 16 bits must be wrapped into its type's range."""
        return self.overflows

    def needs_on_host(self, position: int) -> bool:
        """Whether an argument decides a shape or a branch, so that the host must know its value."""
        return False


class Call(NamedTuple):
    """What an operator may need besides its arguments."""

    engine: Engine
    dtype: DType  # of the first result, on the device
    node: Any
    # `require(mask, kind, message)` makes the run raise `kind` if any element of the mask is true.
    require: Callable[[Matrix, type[Exception], str], None]

    def uses(self, *results: int) -> bool:
        """Whether the model reads any of the results with these numbers."""
        return any(value for number, value in enumerate(self.node.outputs) if number in results)


# For each `If` around a node: its condition, and the truth that selects the node's branch.
Conditions = tuple[tuple[Value, bool], ...]


@dataclass(eq=False)
class Node:
    """One use of an operator. An optional input or output that is absent is None."""

    name: str
    operator: Operator
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value | None, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    conditions: Conditions = ()  # It runs only if each of these conditions has the given truth.
    scope: str = ""  # what a trace calls its ops
    on_host: bool = False  # The host computes it during the walk, which folds it into the program.
    has_dynamic_size: bool = False  # Values decide its result's size, so it cannot be captured.
    external: bool = False  # The model's own framework computes it, on the host, between segments.
    has_effect: bool = False  # It must run even if nothing reads its outputs, as an assertion must.

    @property
    def reads(self) -> list[Any]:
        return [*filter(None, self.inputs), *(condition for condition, _ in self.conditions)]

    @property
    def downloads(self) -> list[Value]:
        """The values that the device computes, but that the host must know to run this node."""
        conditions = (condition for condition, _ in self.conditions)
        return [value for value in (*self.operands(on_host=True), *conditions) if not value.on_host]

    def operands(self, *, on_host: bool) -> list[Any]:
        """List the inputs whose values the host must know, or else all the others."""
        slots = enumerate(self.inputs)
        return [v for slot, v in slots if v and self.operator.needs_on_host(slot) == on_host]

    def position(self, slot: int) -> int | None:
        """Return the number of the operator's argument that holds an input."""
        return slot

    def apply(self, operands: Sequence[Any], call: Call | None) -> Sequence[Any]:
        """Call the operator on the data of the inputs, and return a result for each output."""
        raise NotImplementedError


AnyNode = TypeVar("AnyNode", bound=Node)


def needed_for(outputs: Iterable[Value], nodes: Sequence[AnyNode]) -> list[AnyNode]:
    """Remove the dead nodes: those that have no effect, and that no output depends on."""
    live, needed = set(outputs), []
    for node in reversed(nodes):
        if node.has_effect or not live.isdisjoint(node.outputs):
            live.update(node.reads)
            needed.append(node)
    return needed[::-1]


@dataclass(eq=False)
class Segment:
    """The nodes of one captured program, and the nodes that then run one at a time."""

    number: int
    nodes: list[Node] = field(default_factory=list)
    uncaptured: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)  # from the caller and from earlier segments
    downloads: list[Value] = field(default_factory=list)  # likewise, but downloaded first
    outputs: list[Value] = field(default_factory=list)


def split_into_segments(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Segment]:
    """Cut the graph wherever the host must wait for the device before it can go on.

    Each node goes into the earliest segment that it can, so that there are few segments.
    """
    ready: dict[Value, int] = {}  # the first segment that can read each result
    segments = [Segment(0)]
    for node in nodes:
        after_reads = (ready.get(value, 0) for value in node.reads)
        after_downloads = (ready.get(value, 0) + 1 for value in node.downloads)
        number = max([0, *after_reads, *after_downloads])
        segments += map(Segment, range(len(segments), number + 1))
        segment = segments[number]
        (segment.uncaptured if node.has_dynamic_size else segment.nodes).append(node)
        ready |= dict.fromkeys(filter(None, node.outputs), number + node.has_dynamic_size)
    live = set(outputs)
    for segment in reversed(segments):
        live.update(value for node in segment.uncaptured for value in node.reads)
        computed = dict.fromkeys(value for node in segment.nodes for value in node.outputs if value)
        read = dict.fromkeys(value for node in segment.nodes for value in node.reads)
        segment.outputs = [value for value in computed if value in live]
        segment.inputs = [
            value for value in read if value not in computed and value.constant is None
        ]
        segment.downloads = list(
            dict.fromkeys(value for node in segment.nodes for value in node.downloads)
        )
        live.update(segment.inputs)
    return segments


class Refusals:
    """Everything in a model that cannot run, gathered so that one message can name it all."""

    _LISTED = 2  # of the nodes or values for each cause

    def __init__(self, model: str) -> None:
        self._model = model
        self._users: dict[str, dict[str, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._users)

    def add(self, cause: str, user: str) -> None:
        self._users.setdefault(cause, {})[user] = None

    def __str__(self) -> str:
        lines = [f"{self._model} uses what Lapilli does not support:"]
        for cause, users in self._users.items():
            listed = ", ".join(map(repr, list(users)[: self._LISTED]))
            more = ", ..." if len(users) > self._LISTED else ""
            lines.append(f"  {cause}: {listed}{more} ({len(users)} in all)")
        return "\n".join(lines)

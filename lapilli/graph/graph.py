"""The graph of a captured function: a list of op calls, over views of blocks of memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lapilli.engine.contract import Op
from lapilli.engine.core import Callee, SharedSeed
from lapilli.engine.engine import Engine
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.planner import Layouts
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.runtime.memory import Storage


@dataclass(eq=False)
class Block:
    """Memory that the program plans itself, or else a `storage` from outside, such as a weight."""

    nbytes: int
    storage: Storage | None = None


class Value(NamedTuple):
    """A matrix in a graph: a view of a block."""

    block: Block
    layout: Layout

    @staticmethod
    def new(spec: Spec) -> "Value":
        return Value(Block(spec.nbytes), Layout.dense(spec.shape, spec.dtype))

    @property
    def is_whole(self) -> bool:
        """Whether the view has all of its block's elements, in their order."""
        view = self.layout
        if not view.size:
            return not self.block.nbytes
        fills_block = view.size * view.dtype.itemsize == self.block.nbytes
        return fills_block and view.is_contiguous and not view.offset


Values = tuple[Value | None, ...]


@dataclass(eq=False)
class Node:
    """One call of an op."""

    op: Op
    inputs: Values
    outputs: Values
    attributes: Mapping[str, Any]
    scalars: Mapping[str, Any]
    scope: str  # inside whatever scope the captured function is called in
    source: str
    overwrites: bool = False  # its outputs existed before, as in `assign`
    parts: tuple["Node", ...] = ()  # the nodes that a fused op stands for

    @property
    def name(self) -> str:
        return self.op.contract.name

    @property
    def result(self) -> Value:
        """The first output, of an op that always has one."""
        assert self.outputs[0] is not None
        return self.outputs[0]

    @property
    def draws_seed(self) -> bool:
        """Whether each replay gives it a new seed."""
        name = self.op.seed
        return name is not None and isinstance(self.scalars[name], SharedSeed | None)

    def seeded_scalars(self, engine: Engine, drawn: dict[SharedSeed, int]) -> Mapping[str, Any]:
        """Return the scalars for one replay. `drawn` has the seeds that the replay has shared."""
        if not self.draws_seed:
            return self.scalars
        name = str(self.op.seed)
        shared = self.scalars[name] or SharedSeed()
        if shared not in drawn:
            drawn[shared] = engine.core.draw_seed()
        return {**self.scalars, name: drawn[shared]}

    def recipe(self, engine: Engine) -> Recipe:
        return engine.core.planner.recipe(self.op, *self._signature())

    def draft(self, engine: Engine) -> Recipe:
        """Return the recipe without its first-use check, which would build and run its kernels."""
        return engine.core.planner.draft(self.op, *self._signature())

    def _signature(self) -> tuple[Layouts, Mapping[str, Any], Layouts | None]:
        is_dense = not self.overwrites and all(v is None or v.is_whole for v in self.outputs)
        return layouts(self.inputs), self.attributes, None if is_dense else layouts(self.outputs)


class Return(NamedTuple):
    """What a module returned inside the function. It is only for traces, and keeps no value."""

    callee: Callee
    names: tuple[str, ...]
    results: Values  # None for one that can no longer be found


@dataclass(frozen=True)
class Graph:
    engine: Engine
    arguments: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]
    returns: tuple[Return, ...] = ()

    def overwritten(self) -> set[Block]:
        return {block for node in self.nodes if node.overwrites for block in blocks(node.outputs)}

    def used(self) -> set[Block]:
        touched = {block for node in self.nodes for block in blocks(node.inputs + node.outputs)}
        return touched | set(blocks(self.results))


def blocks(values: Iterable[Value | None]) -> list[Block]:
    return [value.block for value in values if value is not None]


def layouts(values: Values) -> tuple[Layout | None, ...]:
    return tuple([value and value.layout for value in values])


def without_dead_nodes(graph: Graph) -> Graph:
    """Keep only the nodes that lead to a result, or to a write that the caller can see."""
    needed = set(blocks(graph.results + graph.arguments))
    live = []
    for node in reversed(graph.nodes):
        if any(block in needed or block.storage for block in blocks(node.outputs)):
            needed.update(blocks(node.inputs))
            live.append(node)
    return replace(graph, nodes=tuple(reversed(live)))

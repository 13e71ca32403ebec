"""The rewriter, which offers each node of a graph to each rule of a table.

A rule looks around its node with the `Rewriter`'s questions, and may replace some nodes by others.
The questions take writes in place into account, so a rule that keeps to them cannot read a value
too early or too late, nor drop one that something else reads.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from lapilli.base.errors import ArgumentError, DTypeError, LimitError, ShapeError
from lapilli.engine.matrix import Matrix
from lapilli.graph.graph import Block, Graph, Node, Value, blocks, without_dead_nodes
from lapilli.graph.recorder import record_nodes

# With these a contract or a lowering declines a replacement, and the graph stays as it is.
_REFUSALS = (ArgumentError, DTypeError, LimitError, ShapeError)


class Rule(NamedTuple):
    """`apply` is called with each node whose op is one of `ops`, first to last or `backwards`."""

    ops: Collection[str]
    apply: Callable[["Rewriter", Node], None]
    backwards: bool = False


def rewrite(graph: Graph, rules: Iterable[Rule]) -> Graph:
    """Apply the rules, each to the whole graph in turn. The caller holds the engine's lock."""
    rewriter = Rewriter(without_dead_nodes(graph))
    for rule in rules:
        nodes = rewriter.in_order(node for node in rewriter.position if node.name in rule.ops)
        for node in reversed(nodes) if rule.backwards else nodes:
            if node in rewriter.position and not node.overwrites:
                rule.apply(rewriter, node)
    return replace(graph, nodes=tuple(rewriter.in_order(rewriter.position)))


class Rewriter:
    """A graph that is being changed, indexed by the nodes that read and write each block."""

    def __init__(self, graph: Graph) -> None:
        self.engine = graph.engine
        # The nodes that replace one at (3,) have the positions (3, 0), (3, 1) and so on.
        self.position: dict[Node, tuple[int, ...]] = {}
        self._results = set(blocks(graph.results))
        self._readers: dict[Block, list[Node]] = defaultdict(list)
        self._writers: dict[Block, list[Node]] = defaultdict(list)
        self._insert(graph.nodes, ())

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.position.__getitem__)

    def readers(self, value: Value) -> list[Node]:
        """Return the nodes that read any view of the value's block, in order, once per operand."""
        return self.in_order(self._readers[value.block])

    def writer(self, value: Value | None) -> Node | None:
        """Return the node that made the value's block, unless something overwrites that block."""
        writers = self._writers[value.block] if value else ()
        return writers[0] if len(writers) == 1 and not writers[0].overwrites else None

    def is_private(self, value: Value) -> bool:
        """Whether this is an intermediate that nothing overwrites, and the caller never sees."""
        return value.block not in self._results and self.writer(value) is not None

    def sole_reader(self, value: Value) -> Node | None:
        """Return the node that reads a private value, if nothing else needs that value."""
        readers = self._readers[value.block]
        return readers[0] if len(readers) == 1 and self.is_private(value) else None

    def producer(self, value: Value | None, *ops: str) -> Node | None:
        """Return the value's `writer`, if it is one of `ops` and its inputs never change later.

        Such a node would give the same result anywhere further on.
        """
        node = self.writer(value)
        if node is None or node.name not in ops:
            return None
        changes = (writer for block in blocks(node.inputs) for writer in self._writers[block])
        return node if all(self.position[w] < self.position[node] for w in changes) else None

    def can_merge(self, nodes: Collection[Node], at: Node) -> bool:
        """Whether these nodes can run as one in the place of `at`.

        A result that one of them reads is then never stored, so no other node may need it. Each
        node also moves to `at`, and must not pass one that it conflicts with: a writer of its
        inputs, or a reader or writer of its stored results.
        """
        for node in nodes:
            low, high = sorted((self.position[node], self.position[at]))
            conflicts = [writer for block in blocks(node.inputs) for writer in self._writers[block]]
            for value in filter(None, node.outputs):
                readers = self._readers[value.block]
                if node.overwrites or not any(reader in nodes for reader in readers):
                    # This result is still stored, though earlier or later than before.
                    conflicts += readers + self._writers[value.block]
                elif not self.is_private(value) or any(reader not in nodes for reader in readers):
                    return False  # This result is no longer stored, yet something else needs it.
            if any(low < self.position[other] < high and other not in nodes for other in conflicts):
                return False
        return True

    def replace(self, old: Iterable[Node], new: Sequence[Node], at: Node) -> bool:
        """Put `new` in the place of `at` and remove `old`, unless the device cannot run `new`."""
        compiler = self.engine.core.runtime.compiler
        try:
            dispatches = [each for node in new for each in node.draft(self.engine).dispatches]
        except _REFUSALS:
            return False
        if not all(compiler.can_build(dispatch.variant) for dispatch in dispatches):
            return False
        self._insert(new, self.position[at])
        for node in old:
            del self.position[node]
            for block in blocks(node.inputs):
                self._readers[block].remove(node)
            for block in blocks(node.outputs):
                self._writers[block].remove(node)
        return True

    def recompute(self, node: Node, function: Callable[..., Matrix], *values: Value | None) -> bool:
        """Compute the node's result as `function(*values)`, which calls ops on tracers.

        The nodes that led to it stay if anything else reads them, and are dropped later if not.
        """
        try:
            new = record_nodes(self.engine, function, values, node)
        except _REFUSALS:
            return False
        return self.replace([node], new, at=node)

    def _insert(self, nodes: Sequence[Node], position: tuple[int, ...]) -> None:
        for index, node in enumerate(nodes):
            self.position[node] = (*position, index)
            for block in blocks(node.inputs):
                self._readers[block].append(node)
            for block in blocks(node.outputs):
                self._writers[block].append(node)

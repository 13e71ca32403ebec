"""What the fusions share: who reads what, and the node that stands for several."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from lapilli.base.errors import LapilliError, LimitError
from lapilli.engine.contract import Op
from lapilli.engine.engine import core_of
from lapilli.graph.graph import Block, Graph, Node, Value, Values, blocks
from lapilli.ops.elementwise.strided import OPERANDS

# A node, and its inputs as the fused op takes them, which may be reshaped or in another order.
Member = tuple[Node, Values]


class Flow:
    """Who writes and who reads each block."""

    def __init__(self, graph: Graph) -> None:
        self.taken: set[Node] = set()
        self._nodes = graph.nodes
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        self._pinned = set(blocks(graph.results)) | graph.overwritten()
        self._producers: dict[Block, Node] = {}
        self._readers: dict[Block, set[Node]] = defaultdict(set)
        self._writes_before: dict[Node, int] = {}
        writes = 0
        for node in graph.nodes:
            writes += node.overwrites
            self._writes_before[node] = writes
            for block in blocks(node.inputs):
                self._readers[block].add(node)
            if not node.overwrites:
                self._producers.update(dict.fromkeys(blocks(node.outputs), node))

    def producer(self, value: Value | None) -> Node | None:
        node = self._producers.get(value.block) if value else None
        return None if node in self.taken else node

    def readers(self, node: Node) -> set[Node]:
        """Those of a node's result, if it may go unstored and be computed when they run instead.

        That rules out a result that the caller sees, and any assignment in between.
        """
        block, writes = node.result.block, self._writes_before[node]
        readers = self._readers[block]
        if block in self._pinned or not block.nbytes or not readers.isdisjoint(self.taken):
            return set()
        movable = all(self._writes_before[r] == writes and not r.overwrites for r in readers)
        views = {v for r in readers for v in r.inputs if v and v.block is block}
        return readers if movable and all(view.is_whole for view in views) else set()

    def all_readers(self, value: Value) -> list[Node]:
        """In their order."""
        return sorted(self._readers[value.block], key=self.order.__getitem__)

    def is_private(self, node: Node) -> bool:
        """Whether only the program's own ops see its result, and none changes it."""
        return node.result.block not in self._pinned

    def is_steady(self, values: Values, first: Node, last: Node) -> bool:
        """Whether these are the same just before either node."""
        between = self._nodes[self.order[first] : self.order[last]]
        return not set(blocks(values)) & {b for node in between for b in blocks(node.outputs)}

    def sole_reader(self, node: Node) -> Node | None:
        readers = list(self.readers(node))
        once = len(readers) == 1 and Counter(blocks(readers[0].inputs))[node.result.block] == 1
        return readers[0] if once else None


def combined(op: Op, members: Sequence[Member], main: Node | None = None) -> Node:
    """It has the last member's outputs, and the scope and source line of `main` or the first."""
    nodes = tuple(node for node, _ in members)
    made = {node.result.block: index for index, node in enumerate(nodes) if not node.overwrites}
    inputs = list(
        dict.fromkeys(v for _, given in members for v in given if v and v.block not in made)
    )

    def operands(node: Node, given: Values) -> Iterator[int | str | None]:
        for key, value in zip([*OPERANDS, *[""] * len(given)], given, strict=False):
            if value is None:
                yield repr(node.scalars[key]) if key in node.scalars else None
            else:
                yield (
                    len(inputs) + made[value.block] if value.block in made else inputs.index(value)
                )

    parts = tuple(
        (node.name, tuple(operands(node, given)), tuple(node.attributes.items()))
        for node, given in members
    )
    main = main or nodes[0]
    place = main.scope, main.source
    return Node(op, tuple(inputs), nodes[-1].outputs, {"parts": parts}, {}, *place, parts=nodes)


def can_run(node: Node, graph: Graph) -> bool:
    """Whether the device's limits allow it, and its shaders are at hand or can be compiled."""
    try:
        recipe = node.recipe(graph.engine)
    except LimitError:
        return False
    compiler = core_of(graph.engine).runtime.compiler
    return all(compiler.can_build(dispatch.variant) for dispatch in recipe.dispatches)


def is_valid(node: Node) -> bool:
    try:
        node.op.contract.outputs([v and v.layout.spec for v in node.inputs], node.attributes)
    except LapilliError:
        return False
    return True

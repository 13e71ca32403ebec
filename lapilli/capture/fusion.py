"""Finding runs of ops that one kernel can do."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from lapilli.base.errors import LapilliError, LimitError
from lapilli.capture.graph import Block, Graph, Node, Value, Values, blocks
from lapilli.engine.contract import Op
from lapilli.engine.dtypes import FLOATS
from lapilli.engine.engine import core_of
from lapilli.engine.layout import Layout, Shape
from lapilli.ops.elementwise.functions import FUNCTIONS
from lapilli.ops.elementwise.strided import OPERANDS
from lapilli.ops.fused import chains
from lapilli.ops.fused.norms import FUSED_NORM
from lapilli.ops.fused.products import FUSED_PRODUCTS, bias_shape, feature_axis
from lapilli.ops.norm.norms import NORMS

# A node, and its inputs as the fused op takes them, which may be reshaped or in another order.
_Member = tuple[Node, Values]


def fused(graph: Graph) -> Graph:
    """The graph with fused ops in the place of their parts. The caller holds the engine's lock."""
    for find in (_epilogue, _sum_before_norm, _chain):
        graph = _rewritten(graph, find)
    return graph


class _Flow:
    """Who writes and who reads each block."""

    def __init__(self, graph: Graph) -> None:
        self.taken: set[Node] = set()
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
        movable = all(self._writes_before[r] == writes and not r.overwrites for r in readers)
        whole = all(v.is_whole for r in readers for v in r.inputs if v and v.block is block)
        free = block not in self._pinned and not readers & self.taken
        return readers if movable and whole and free and block.nbytes else set()

    def sole_reader(self, node: Node) -> Node | None:
        readers = list(self.readers(node))
        once = len(readers) == 1 and Counter(blocks(readers[0].inputs))[node.result.block] == 1
        return readers[0] if once else None


_Finder = Callable[[Node, _Flow], tuple[Op, Sequence[_Member]] | None]


def _rewritten(graph: Graph, find: _Finder) -> Graph:
    """A fused op runs where its last part did, when all of its inputs are ready."""
    flow = _Flow(graph)
    replacements: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        found = None if node in flow.taken or node.overwrites else find(node, flow)
        if found and len(found[1]) > 1 and _can_run(candidate := _combined(*found), graph):
            flow.taken.update(candidate.parts)
            replacements[candidate.parts[-1]] = candidate
    kept = [node for node in graph.nodes if node in replacements or node not in flow.taken]
    return replace(graph, nodes=tuple(replacements.get(node, node) for node in kept))


def _combined(op: Op, members: Sequence[_Member]) -> Node:
    nodes = tuple(node for node, _ in members)
    made = {node.result.block: index for index, node in enumerate(nodes)}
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
    main = nodes[-1] if op is FUSED_NORM else nodes[0]
    place = main.scope, main.source
    return Node(op, tuple(inputs), nodes[-1].outputs, {"parts": parts}, {}, *place, parts=nodes)


def _can_run(node: Node, graph: Graph) -> bool:
    """Whether the device's limits allow it, and its shaders are at hand or can be compiled."""
    try:
        recipe = node.recipe(graph.engine)
    except LimitError:
        return False
    compiler = core_of(graph.engine).runtime.compiler
    return all(compiler.can_build(dispatch.variant) for dispatch in recipe.dispatches)


def _epilogue(product: Node, flow: _Flow) -> tuple[Op, Sequence[_Member]] | None:
    """Follow the product's result for as long as the fused contract takes the next op too."""
    op = FUSED_PRODUCTS.get(product.name)
    if op is None:
        return None
    members: list[_Member] = [(product, product.inputs)]
    while reader := flow.sole_reader(last := members[-1][0]):
        carried = Value(last.result.block, product.result.layout)
        readings = ((reader, (carried, *rest)) for rest in _readings(reader, carried, product.name))
        member = next((m for m in readings if _is_valid(_combined(op, [*members, m]))), None)
        if member is None:
            break
        members.append(member)
    return op, members


def _is_valid(node: Node) -> bool:
    try:
        node.op.contract.outputs([v and v.layout.spec for v in node.inputs], node.attributes)
    except LapilliError:
        return False
    return True


def _readings(node: Node, carried: Value, product: str) -> Iterator[Values]:
    """A node's other operands, in each shape that keeps its meaning when it works on `carried`.

    That has the product's shape, which the node may have seen reshaped.
    """
    y, result = carried.layout, node.result.layout
    if (result.size, result.dtype) != (y.size, y.dtype):
        return
    if node.name != "add":
        first, *rest = node.inputs
        if first and first.block is carried.block:
            alone = node.name in FUNCTIONS and not rest
            if alone or first.layout.shape[:2] == y.shape[:2]:
                yield tuple(rest)
        return
    (term,) = [v for v in node.inputs if v is None or v.block is not carried.block]
    seen = term and _seen_as(term, result.shape, y.shape)
    if term is None or seen is None or not _keeps_type(term, y):
        return
    axis = feature_axis(product, y.ndim)
    varies = [a for a, size in enumerate(y.shape) if size > 1 and seen.layout.strides[a]]
    if y.ndim and (varies == [axis] or (not varies and y.shape[axis] == 1)):
        vector = seen.layout.select(tuple(slice(None) if a == axis else 0 for a in range(y.ndim)))
        yield (Value(term.block, vector.view(*bias_shape(product, y.shape))),)
    if term.layout.size == y.size:
        yield (seen,)


def _sum_before_norm(norm: Node, flow: _Flow) -> tuple[Op, Sequence[_Member]] | None:
    if norm.name not in NORMS:
        return None
    add, x = flow.producer(norm.inputs[0]), norm.result.layout
    if add is None or add.name != "add" or flow.sole_reader(add) is not norm:
        return None
    if not all(term and _keeps_type(term, x) for term in add.inputs):
        return None
    terms, shape = add.inputs, add.result.layout.shape
    if shape != x.shape:
        terms = tuple(term and _seen_as(term, shape, x.shape) for term in terms)
    return (FUSED_NORM, [(add, terms), (norm, norm.inputs)]) if all(terms) else None


def _seen_as(term: Value, broadcast: Shape, shape: Shape) -> Value | None:
    """An operand of an op of shape `broadcast`, if that op's elements are arranged in `shape`."""
    view = term.layout.broadcast_to(broadcast)
    if view.size != Layout.dense(shape, view.dtype).size:
        return None
    reshaped = view.reshape(shape)
    return reshaped and Value(term.block, reshaped)


def _keeps_type(term: Value, total: Layout) -> bool:
    """Whether a sum has its type at any rank: promotion gives a term of rank 0 less say."""
    view = term.layout
    return view.dtype in FLOATS and (view.dtype == total.dtype or view.ndim > 0)


def _chain(last: Node, flow: _Flow) -> tuple[Op, Sequence[_Member]] | None:
    """Grow back from `last`, through the elementwise ops that only the chain reads.

    A smaller op is left alone, since the chain would repeat it for each place it broadcasts to.
    """
    if not chains.can_chain(last.name):
        return None
    shape = last.result.layout.shape
    uses = {last: 1}  # how often the expression spells each member out
    inputs = {value for value in last.inputs if value}
    refused: set[Node] = set()
    while candidates := {node for v in inputs if (node := flow.producer(v))} - refused:
        node = max(candidates, key=flow.order.__getitem__)
        refused.add(node)
        if not chains.can_chain(node.name) or not flow.readers(node) <= uses.keys():
            continue
        block = node.result.block
        reads = [(r, v) for r in flow.readers(node) for v in r.inputs if v and v.block is block]
        count = sum(uses[reader] for reader, _ in reads)
        wider = {v for v in inputs if v.block is not block} | {v for v in node.inputs if v}
        shapes = {node.result.layout.shape, *(value.layout.shape for _, value in reads)}
        fits = len(wider) <= chains.MOST_INPUTS
        if count and fits and shapes == {shape} and sum(uses.values(), count) <= chains.MOST_TERMS:
            uses[node], inputs = count, wider
    members = sorted(uses, key=flow.order.__getitem__)
    return chains.FUSED_CHAIN, [(node, node.inputs) for node in members]

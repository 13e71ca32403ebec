"""Finding runs of ops that one kernel can do."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from lapilli.engine.contract import Op
from lapilli.engine.dtypes import FLOATS
from lapilli.engine.layout import Layout, Shape
from lapilli.graph import decoding
from lapilli.graph.flow import Flow, Member, can_run, combined, is_valid
from lapilli.graph.graph import Graph, Node, Value, Values
from lapilli.ops.elementwise.functions import FUNCTIONS
from lapilli.ops.fused import chains
from lapilli.ops.fused.norms import FUSED_NORM
from lapilli.ops.fused.products import FUSED_PRODUCTS, bias_shape, feature_axis
from lapilli.ops.norm.norms import NORMS


def fused(graph: Graph) -> Graph:
    """The graph with fused ops in the place of their parts. The caller holds the engine's lock."""
    graph = decoding.with_fused_writes(decoding.with_projections(graph))
    for find in (_epilogue, _sum_before_norm, _chain):
        graph = _rewritten(graph, find)
    return graph


_Finder = Callable[[Node, Flow], tuple[Op, Sequence[Member]] | None]


def _rewritten(graph: Graph, find: _Finder) -> Graph:
    """A fused op runs where its last part did, when all of its inputs are ready."""
    flow = Flow(graph)
    replacements: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        found = None if node in flow.taken or node.overwrites else find(node, flow)
        if found and len(found[1]) > 1 and can_run(candidate := _standing_for(*found), graph):
            flow.taken.update(candidate.parts)
            replacements[candidate.parts[-1]] = candidate
    kept = [node for node in graph.nodes if node in replacements or node not in flow.taken]
    return replace(graph, nodes=tuple(replacements.get(node, node) for node in kept))


def _standing_for(op: Op, members: Sequence[Member]) -> Node:
    return combined(op, members, main=members[-1 if op is FUSED_NORM else 0][0])


def _epilogue(product: Node, flow: Flow) -> tuple[Op, Sequence[Member]] | None:
    """Follow the product's result for as long as the fused contract takes the next op too."""
    op = FUSED_PRODUCTS.get(product.name)
    if op is None:
        return None
    members: list[Member] = [(product, product.inputs)]
    while reader := flow.sole_reader(last := members[-1][0]):
        carried = Value(last.result.block, product.result.layout)
        readings = ((reader, (carried, *rest)) for rest in _readings(reader, carried, product.name))
        member = next((m for m in readings if is_valid(combined(op, [*members, m]))), None)
        if member is None:
            break
        members.append(member)
    return op, members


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


def _sum_before_norm(norm: Node, flow: Flow) -> tuple[Op, Sequence[Member]] | None:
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


def _chain(last: Node, flow: Flow) -> tuple[Op, Sequence[Member]] | None:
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

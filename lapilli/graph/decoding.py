"""The fusions that a decoder's step needs: of products that share their rows, and into a cache."""

from collections.abc import Iterator
from dataclasses import replace

from lapilli.engine.layout import Layout
from lapilli.graph.flow import Flow, Member, can_run, combined, is_valid
from lapilli.graph.graph import Graph, Node, Value
from lapilli.ops.elementwise.activations import ACTIVATIONS
from lapilli.ops.fused.projections import FUSED_PROJECTIONS, LINEARS, MOST_PRODUCTS
from lapilli.ops.fused.writes import FUSED_WRITE


def with_projections(graph: Graph) -> Graph:
    """A fused op runs where its first product did, since that one's readers may come next."""
    flow, placed = Flow(graph), {}
    for node in graph.nodes:
        if node.name not in LINEARS or node in flow.taken:
            continue
        for members in _projections(node, flow):
            fused = combined(FUSED_PROJECTIONS, [(m, m.inputs) for m in members], node)
            if members[-1].name in LINEARS:
                fused.outputs = tuple([m.result for m in members if m.name in LINEARS])
            if len(members) > 1 and is_valid(fused) and can_run(fused, graph):
                flow.taken.update(members)
                placed[node] = fused
                break
    return _replaced(graph, flow, placed)


def _projections(first: Node, flow: Flow) -> Iterator[list[Node]]:
    """The runs of parts that might begin with this product, the longest first."""
    x = first.inputs[0]
    assert x is not None
    readers = flow.all_readers(x)
    products = [
        node
        for node in readers[readers.index(first) :]
        if node.name in LINEARS and node.inputs[0] == x and node not in flow.taken
        if flow.is_steady(node.inputs, first, node)
    ][:MOST_PRODUCTS]
    norm = flow.producer(x)
    whole = (
        norm is not None and norm.name == "rms_norm" and norm.result == x and readers == products
    )
    own = whole and norm and flow.is_private(norm) and flow.is_steady(norm.inputs, norm, first)
    for opening in [[norm], []] if own and norm else [[]]:
        for gate, up in (products, products[::-1]) if len(products) == 2 else ():
            activation = flow.sole_reader(gate)
            product = activation and flow.sole_reader(activation)
            if (
                activation
                and product
                and activation.name in ACTIVATIONS
                and product is flow.sole_reader(up)
            ):
                parts = [gate, up, activation, product]
                if all(v and v.layout == gate.result.layout for n in parts[2:] for v in n.inputs):
                    yield [*opening, *parts]
        # A lone product with a long result would repeat the norm for little gain.
        if len(products) > 1:
            yield [*opening, *products]


def with_fused_writes(graph: Graph) -> Graph:
    flow, placed = Flow(graph), {}
    for node in graph.nodes:
        value = node.inputs[1] if node.name == "scatter" else None
        turn = flow.producer(value)
        if value is None or turn is None or turn.name != "rope" or not flow.is_private(turn):
            continue
        alone = flow.all_readers(value) == [node] and flow.is_steady(turn.inputs, turn, node)
        member = _as_written(turn, value.layout) if alone else None
        if member is None:
            continue
        fused = _cache_first(combined(FUSED_WRITE, [member, (node, node.inputs)]), node)
        if is_valid(fused) and can_run(fused, graph):
            flow.taken.update((turn, node))
            placed[node] = fused
    return _replaced(graph, flow, placed)


def _as_written(turn: Node, view: Layout) -> Member | None:
    """`rope` with its operands arranged as this view arranges its result, if rows stay whole."""
    (x, positions, frequencies), shape = turn.inputs, turn.result.layout.shape
    order = sorted(range(view.ndim - 1), key=lambda axis: -view.strides[axis])
    stored = view.permute([*order, view.ndim - 1]) if view.ndim else view
    if not (x and positions and Value(turn.result.block, stored).is_whole):
        return None
    rows = x.layout.reshape(stored.shape) if stored.shape[-1:] == shape[-1:] else None
    places = rows and positions.layout.broadcast_to(shape[:-1]).reshape(stored.shape[:-1])
    if rows is None or places is None:
        return None
    back = [order.index(axis) for axis in range(len(order))]
    seen = (
        Value(x.block, rows.permute([*back, len(back)])),
        Value(positions.block, places.permute(back)),
    )
    return turn, (*seen, frequencies)


def _cache_first(fused: Node, write: Node) -> Node:
    """An op that updates a matrix has it as its first input."""
    order = sorted(range(len(fused.inputs)), key=lambda place: fused.inputs[place] != write.result)
    moved = {old: new for new, old in enumerate(order)}
    parts = tuple(
        (name, tuple([moved.get(operand, operand) for operand in operands]), attributes)
        for name, operands, attributes in fused.attributes["parts"]
    )
    inputs = tuple([fused.inputs[place] for place in order])
    return replace(fused, inputs=inputs, attributes={"parts": parts}, overwrites=True)


def _replaced(graph: Graph, flow: Flow, placed: dict[Node, Node]) -> Graph:
    kept = [node for node in graph.nodes if node in placed or node not in flow.taken]
    return replace(graph, nodes=tuple([placed.get(node, node) for node in kept]))

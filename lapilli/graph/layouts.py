"""Keeping images with their channels last between convolutions, where a device reads those best."""

from collections import defaultdict
from dataclasses import replace

from lapilli.engine.engine import core_of
from lapilli.engine.layout import Layout
from lapilli.graph.graph import Block, Graph, Node, Value, Values, blocks
from lapilli.ops.fused import chains

_CONVOLUTIONS = ("conv2d", "fused_conv2d")


def with_channels_last(graph: Graph) -> Graph:
    """Every op reads any strides, but only convolutions and elementwise ops write them."""
    if not core_of(graph.engine).planner.target.channels_last:
        return graph
    movable = _movable(graph)
    moved: dict[Block, Layout] = {}

    def seen(values: Values) -> Values:
        return tuple(v and Value(v.block, moved.get(v.block, v.layout)) for v in values)

    nodes = []
    for node in graph.nodes:
        if node in movable:
            neighbours = [node, *movable[node]]
            fed = any(block in moved for block in blocks(node.inputs))
            if fed or any(other.name in _CONVOLUTIONS for other in neighbours):
                view = node.result.layout
                pixels = Layout.dense(view.move_last(1).shape, view.dtype)
                moved[node.result.block] = pixels.permute((0, 3, 1, 2))
        nodes.append(replace(node, inputs=seen(node.inputs), outputs=seen(node.outputs)))
    return replace(graph, nodes=tuple(nodes))


def _movable(graph: Graph) -> dict[Node, list[Node]]:
    """The nodes whose image only such ops read, whole and in its own shape; and those readers."""
    pinned = set(blocks(graph.results)) | graph.overwritten()
    reads: dict[Block, list[tuple[Node, Value]]] = defaultdict(list)
    for node in graph.nodes:
        for value in filter(None, node.inputs):
            reads[value.block].append((node, value))
    return {
        node: [reader for reader, _ in reads[node.result.block]]
        for node in graph.nodes
        if _takes_any_layout(node) and node.result.layout.ndim == 4 and node.result.layout.size
        if node.result.block not in pinned
        if all(_takes_any_layout(r) and v == node.result for r, v in reads[node.result.block])
    }


def _takes_any_layout(node: Node) -> bool:
    own = node.name in _CONVOLUTIONS or node.op is chains.FUSED_CHAIN or chains.can_chain(node.name)
    return own and not node.overwrites

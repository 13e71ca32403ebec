"""What is done to a recorded graph before it becomes a program: the rules, and then the layouts."""

from dataclasses import replace

from lapilli.engine.layout import Layout
from lapilli.graph import idioms
from lapilli.graph.fusion import fuse_elementwise, fuse_rope_write, fusing
from lapilli.graph.graph import Block, Graph, Node, Value, Values, blocks
from lapilli.graph.rewriter import Rewriter, Rule, rewrite
from lapilli.ops.fused import chains, linears, norms, products, projections, writes

# These give a graph of public ops.
IDIOMS = (
    Rule({"multiply", "divide"}, idioms.norm),
    Rule({"multiply", "divide"}, idioms.activation),
    Rule({"divide"}, idioms.silu_quotient),
    Rule({"subtract"}, idioms.log_softmax),
    Rule({"matmul"}, idioms.attention),
)
# A node that several of these could take goes to the earliest. No rule asks what the device is,
# so that `diff` finds the same ops in the traces of two machines.
FUSIONS = (
    fusing(projections.PATTERN),
    fusing(writes.PATTERN),
    Rule({"rope"}, fuse_rope_write),
    fusing(linears.GATED),
    fusing(*products.PATTERNS.values(), forms=products.WIDENED_FORMS),
    fusing(*products.PATTERNS.values(), forms=products.PLAIN_FORMS, backwards=True),
    fusing(linears.SIDE_BY_SIDE),
    fusing(norms.PATTERN),
    Rule(chains.OPS, fuse_elementwise, backwards=True),
)
_CONVOLUTIONS = {"conv2d", "fused_conv2d"}
_WRITING_ANY_LAYOUT = {*_CONVOLUTIONS, *chains.OPS, chains.FUSED_CHAIN.contract.name}


def optimized(graph: Graph) -> Graph:
    """Return the graph that a program runs. The caller holds the engine's lock."""
    graph = rewrite(rewrite(graph, IDIOMS), FUSIONS)
    wants_channels_last = graph.engine.core.planner.target.channels_last
    return _with_channels_last(graph) if wants_channels_last else graph


def _with_channels_last(graph: Graph) -> Graph:
    """Store an image as NHWC where only convolutions and elementwise ops write and read it."""
    index = Rewriter(graph)
    moved: dict[Block, Layout] = {}

    def can_move(image: Value, users: list[Node]) -> bool:
        views = {v for user in users for v in user.inputs if v and v.block is image.block}
        is_image = image.layout.ndim == 4 and image.layout.size > 0 and views <= {image}
        adapts = all(user.name in _WRITING_ANY_LAYOUT and not user.overwrites for user in users)
        return is_image and adapts and index.is_private(image)

    def relaid(values: Values) -> Values:
        return tuple([v and Value(v.block, moved.get(v.block, v.layout)) for v in values])

    def followed(value: Value | None) -> Value | None:
        """A module's result moves with its image, unless it is another view of that."""
        if value is None or value.block not in moved:
            return value
        is_image = value.is_whole and value.layout.shape == moved[value.block].shape
        return Value(value.block, moved[value.block]) if is_image else None

    for node in graph.nodes:
        if node.name in _WRITING_ANY_LAYOUT:
            image, users = node.result, [node, *index.readers(node.result)]
            reads_moved = any(block in moved for block in blocks(node.inputs))
            gains = reads_moved or any(user.name in _CONVOLUTIONS for user in users)
            if gains and can_move(image, users):
                pixels = Layout.dense(image.layout.move_last(1).shape, image.layout.dtype)
                moved[image.block] = pixels.permute((0, 3, 1, 2))
    nodes = [replace(n, inputs=relaid(n.inputs), outputs=relaid(n.outputs)) for n in graph.nodes]
    returns = [each._replace(results=tuple(map(followed, each.results))) for each in graph.returns]
    return replace(graph, nodes=tuple(nodes), returns=tuple(returns))

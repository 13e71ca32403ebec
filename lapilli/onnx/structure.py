"""Walks over a model as it is stored: the order of its nodes, and its size once expanded."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from onnx import FunctionProto, GraphProto, NodeProto

from lapilli.base.errors import FormatError, LimitError

MAX_NESTING = 24  # of subgraphs and functions together
MAX_NODES = 200_000  # after functions are expanded
FunctionKey = tuple[str, str, str]  # domain, name, overload


def callee(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def in_order(
    nodes: Sequence[NodeProto], known: Callable[[str], bool], model: str
) -> Iterator[tuple[int, NodeProto]]:
    """Yield each node and its index once its inputs are `known`. The caller defines its outputs.

    ONNX asks for sorted nodes, but tools that edit graphs often append theirs at the end.
    """
    waiting: dict[str, list[int]] = defaultdict(list)
    for first in range(len(nodes)):
        ready = [first]
        while ready:
            index = ready.pop()
            node = nodes[index]
            missing = next((name for name in _reads(node) if name and not known(name)), None)
            if missing is not None:
                waiting[missing].append(index)
                continue
            yield index, node
            for name in node.output:
                ready.extend(reversed(waiting.pop(name, ())))
    for name, (index, *_) in waiting.items():
        raise FormatError(
            f"{model}: node {nodes[index].name or index!r} ({nodes[index].op_type}) reads "
            f"{name!r}, which nothing gives, or which depends on that node itself"
        )


def _reads(node: NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and the outer names that its subgraphs use."""
    yield from node.input
    for graph in subgraphs(node):
        own = {value.name for values in (graph.input, graph.initializer) for value in values}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in _reads(inner)]
        yield from (name for name in (*used, *(o.name for o in graph.output)) if name not in own)


def check_size(
    graph: GraphProto, functions: Mapping[FunctionKey, FunctionProto], model: str
) -> None:
    """Count the nodes that expansion would give, without expanding."""
    sizes: dict[FunctionKey, int | None] = {}

    def function_size(key: FunctionKey, depth: int) -> int:
        if key not in sizes:
            sizes[key] = None
            sizes[key] = size(functions[key].node, depth)
        count = sizes[key]
        if count is None:
            raise FormatError(f"{model}: the function {key[1]!r} calls itself")
        return count

    def size(nodes: Iterable[NodeProto], depth: int) -> int:
        check_depth(depth, model)
        count = 0
        for node in nodes:
            count += 1 + sum(size(inner.node, depth + 1) for inner in subgraphs(node))
            if callee(node) in functions:
                count += function_size(callee(node), depth + 1)
            check_count(count, model)
        return count

    size(graph.node, 0)


def check_depth(depth: int, model: str) -> None:
    if depth > MAX_NESTING:
        raise LimitError(
            f"{model} nests its graphs and functions deeper than the limit of {MAX_NESTING}"
        )


def check_count(count: int, model: str) -> None:
    if count > MAX_NODES:
        raise LimitError(
            f"{model} has more nodes than the limit of {MAX_NODES}, with its functions expanded"
        )

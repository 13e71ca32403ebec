"""An ATen graph as steps: where each node runs, and how each output reaches the host."""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils import _pytree

from lapilli.frontend.refusals import Refusals
from lapilli.torch import origins, tensors
from lapilli.torch.aten import Rule, rule_for

_READS = torch.ops.aten._local_scalar_dense.default
_NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(eq=False)
class Step:
    """A node with no `rule` is plain Python, or else `in_pytorch`."""

    node: Node
    rule: Rule | None = None
    in_pytorch: bool = False
    waits: bool = False
    awaited: tuple[Node, ...] = ()
    module: str = field(init=False)
    source: tuple[str, int] | None = field(init=False)

    def __post_init__(self) -> None:
        self.module, self.source = origins.module_of(self.node), origins.source_of(self.node)

    @property
    def reads(self) -> list[Node]:
        return [node for node in self.node.all_input_nodes if node.op != "get_attr"]

    @property
    def outputs(self) -> tuple[Node]:
        return (self.node,)

    @property
    def place(self) -> str:
        return self.module or ":".join(map(str, self.source or ["the model"]))

    def __str__(self) -> str:
        return f"{name_of(self.node)} in {self.place}"


def traced(node: Node) -> Any:
    """A tensor with no values, a number, or several of those."""
    return node.meta.get("val")


def traced_tensors(nodes: Iterable[Node]) -> list[Tensor]:
    return [t for t in _pytree.tree_leaves([*map(traced, nodes)]) if isinstance(t, Tensor)]


def name_of(node: Node) -> str:
    op = getattr(node.target, "overloadpacket", None)
    return str(op or getattr(node.target, "__name__", node.target)).replace("lapilli.", "aten.")


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or (
        node.target is operator.getitem and _is_view(node.args[0])
    )


def base_of(node: Node) -> Node:
    while _is_view(node):
        node = node.args[0]
    return node


class Graph:
    """Outputs from `saved_from` on are for the backward graph alone."""

    def __init__(self, module: GraphModule, saved_from: int | None, *, backward: bool) -> None:
        self.module, self.backward = module, backward
        self.inputs: list[Node] = module.graph.find_nodes(op="placeholder")
        self.outputs: list[Any] = list(module.graph.output_node().args[0])
        self.saved_from = len(self.outputs) if saved_from is None else saved_from
        self.refusals = Refusals("the backward graph" if backward else "the model")
        # An output that shares memory with another or with an input is made as a view on the host.
        given = [node for node in self.outputs[: self.saved_from] if isinstance(node, Node)]
        sharing = Counter(map(base_of, [*set(given), *self.inputs]))
        self.views = {node for node in given if _is_view(node) and sharing[base_of(node)] > 1}
        self.wanted = [n for node in self.outputs if isinstance(node, Node) for n in self._of(node)]
        self.steps: dict[Node, Step] = {}
        for node in self._needed():
            self.steps[node] = self._step(node)
        self.draws = any(step.rule and step.rule.draws for step in self.steps.values())
        on_device = (node for node, step in self.steps.items() if step.rule and not step.rule.moves)
        self.has_doubles = any(
            t.dtype == torch.float64 and t.ndim for t in traced_tensors(on_device)
        )

    def _of(self, output: Node) -> Iterator[Node]:
        """What must be computed to give an output."""
        while output in self.views and _is_view(output):
            yield from output.all_input_nodes[1:]
            output = output.args[0]
            if _is_view(output):
                self.views.add(output)
        yield output

    def _needed(self) -> list[Node]:
        needed, found = set(self.wanted), []
        for node in reversed(self.module.graph.nodes):
            if node.op == "call_function" and (node in needed or node.is_impure(False)):
                needed.update(node.all_input_nodes)
                found.append(node)
        return found[::-1]

    def _step(self, node: Node) -> Step:
        if node.target is operator.getitem:
            whole = self.steps.get(node.args[0])
            in_pytorch = whole is not None and whole.in_pytorch
            return Step(node, in_pytorch=in_pytorch, waits=in_pytorch)
        if node.target is _READS:
            return Step(node, in_pytorch=True, waits=True)
        rule = rule_for(node.target)
        if rule is None and all(
            isinstance(traced(n), _NUMBERS) for n in (node, *node.all_input_nodes)
        ):
            return Step(node)
        cause = _foreign(node) or ("" if rule is None else rule.refusal(node))
        if rule is not None and cause is None:
            return Step(node, rule, waits=rule.waits(node))
        step = Step(node, in_pytorch=True, waits=True)
        self.refusals.add(f"{name_of(node)} {cause}".strip(), step.place)
        return step


def _foreign(node: Node) -> str | None:
    for tensor in traced_tensors([node, *node.all_input_nodes]):
        if tensor.dtype not in tensors.NUMPY_TYPES:
            return f"of {str(tensor.dtype).removeprefix('torch.')}"
        if tensor.layout != torch.strided:
            return f"of {tensor.layout}"
        if tensor.device.type != "cpu":
            return f"on {tensor.device} (keep the model and its inputs on the CPU)"
    return None

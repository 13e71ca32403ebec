"""An ATen graph as steps: where each node runs, and how each output reaches the host."""

import operator
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from lapilli.frontend.refusals import Refusals
from lapilli.torch import doubles, origins, tensors
from lapilli.torch.aten import Rule, rule_for
from lapilli.torch.nodes import (
    NUMBERS,
    base_of,
    is_pointwise,
    is_view,
    name_of,
    traced,
    traced_tensors,
)

_READS = torch.ops.aten._local_scalar_dense.default
WHERE = torch.ops.aten.where.self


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


class Graph:
    """Outputs from `saved_from` on are for the backward graph alone.

    `double_inputs` names the model's float64 inputs. With `fallback`, PyTorch computes all doubles.
    """

    def __init__(
        self,
        module: GraphModule,
        saved_from: int | None,
        *,
        backward: bool,
        double_inputs: Collection[str],
        fallback: bool,
    ) -> None:
        self.module, self.backward, self._fallback = module, backward, fallback
        self.inputs: list[Node] = module.graph.find_nodes(op="placeholder")
        self.outputs: list[Any] = list(module.graph.output_node().args[0])
        self.saves = saved_from is not None
        self.saved_from = len(self.outputs) if saved_from is None else saved_from
        self.output_gradients = {n for n in self.inputs if n.name.startswith("tangents_")}
        self.refusals = Refusals("the backward graph" if backward else "the model")
        # An output that shares memory with another or with an input is made as a view on the host.
        given = [node for node in self.outputs[: self.saved_from] if isinstance(node, Node)]
        sharing = Counter(map(base_of, [*set(given), *self.inputs]))
        self.views = {node for node in given if is_view(node) and sharing[base_of(node)] > 1}
        self.wanted = [n for node in self.outputs if isinstance(node, Node) for n in self._of(node)]
        needed = self._needed()
        self.folded = dict.fromkeys(doubles.folded(self.inputs, needed))  # these run on the host
        if not fallback:
            self._refuse_doubles(double_inputs, given)
        self.steps: dict[Node, Step] = {}
        for node in needed:
            if node not in self.folded:
                self.steps[node] = self._step(node)
        self.draws = any(step.rule and step.rule.draws for step in self.steps.values())
        returned = {needs for node in given for needs in self._of(node)}
        self.weights = {node for node in self.inputs if self._is_weight(node, returned)}
        self.selected = self._selected()

    def _refuse_doubles(self, inputs: Collection[str], outputs: Collection[Node]) -> None:
        for name in inputs:
            self.refusals.add(f"float64 that enters the graph {doubles.CAST}", name)
        for node in outputs:
            value = traced(node)
            if not doubles.is_double(value) or node.op == "placeholder":
                continue
            if value.ndim or node not in self.folded:  # Dynamo returns a Python float as a tensor
                self.refusals.add(f"float64 that leaves the graph {doubles.CAST}", str(Step(node)))

    def _readers(self, node: Node) -> list[Node]:
        """List the steps that read a node's values, and not just its shape."""
        steps = (self.steps[user] for user in node.users if user in self.steps)
        return [step.node for step in steps if not (step.rule and step.rule.shape_only)]

    def _is_weight(self, node: Node, returned: Collection[Node]) -> bool:
        """Whether a tensor, and each view of it, is only ever the weight of a layer."""
        for user in self._readers(node):
            step = self.steps[user]
            if user.target is operator.getitem or (step.rule and step.rule.moves):
                if user in returned or not self._is_weight(user, returned):
                    return False
            elif not step.rule or node in _other_operands(user, step.rule.weights):
                return False
        return True

    def _selected(self) -> set[Node]:
        """Find the int64 results that only reach a `where`, which may discard any element."""
        selected: set[Node] = set()
        for node in reversed(self.steps):
            users = self._readers(node)
            passes_on = (u.target is WHERE or (u in selected and is_pointwise(u)) for u in users)
            if getattr(traced(node), "dtype", None) == torch.int64 and users and all(passes_on):
                selected.add(node)
        return selected

    def _of(self, output: Node) -> Iterator[Node]:
        """What must be computed to give an output."""
        while output in self.views and is_view(output):
            yield from output.all_input_nodes[1:]
            output = output.args[0]
            if is_view(output):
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
            isinstance(traced(n), NUMBERS) for n in (node, *node.all_input_nodes)
        ):
            return Step(node)
        cause = _foreign(node, self._fallback) or ("" if rule is None else rule.refusal(node))
        if rule is not None and cause is None:
            return Step(node, rule, waits=rule.waits(node))
        step = Step(node, in_pytorch=True, waits=True)
        self.refusals.add(f"{name_of(node)} {cause}".strip(), step.place)
        return step


def _other_operands(node: Node, slots: Collection[int]) -> list[Node]:
    others: list[Node] = []
    arguments = [given for slot, given in enumerate(node.args) if slot not in slots]
    map_arg((arguments, node.kwargs), others.append)
    return others


def _foreign(node: Node, fallback: bool) -> str | None:
    """Say which of a node's tensors the device cannot hold, in words to follow the op's name."""
    if fallback and doubles.touches(node):
        return "of float64"
    for tensor in traced_tensors([node, *node.all_input_nodes]):
        if tensor.dtype not in tensors.NUMPY_TYPES:
            return f"of {str(tensor.dtype).removeprefix('torch.')}"
        if tensor.layout != torch.strided:
            return f"of {tensor.layout}"
        if tensor.device.type != "cpu":
            return f"on {tensor.device} (keep the model and its inputs on the CPU)"
    return None

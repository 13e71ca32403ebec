"""What becomes of float64, which the device lacks.

A float64 tensor may not enter or leave a graph. Python's floats and the model's constants are
worked out on the host, exactly. What is left is a double that a model computes in passing, from
narrower tensors. The device holds it as float32, and `rounding` checks that this does not show.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from lapilli.torch import origins
from lapilli.torch.nodes import NUMBERS, draws, traced, traced_tensors

CAST = "(cast it with .float())"


def is_double(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float64


def touches(node: Node) -> bool:
    """Whether a node takes or gives a float64 tensor."""
    return any(map(is_double, traced_tensors([node, *node.all_input_nodes])))


def entering(module: GraphModule) -> list[str]:
    """Name the float64 inputs of Dynamo's graph, apart from the numbers that it made tensors of."""
    names = []
    for node in module.graph.find_nodes(op="placeholder"):
        value, argument = node.meta.get("example_value"), node.meta.get("grapharg")
        if is_double(value) and (value.ndim or not (argument and argument.pass_arg_as_tensor)):
            names.append(origins.input_name(node))
    return names


def folded(inputs: Sequence[Node], nodes: Sequence[Node]) -> list[Node]:
    """Find the float64 arithmetic on numbers and constants alone, with all that it needs."""
    constant = {node for node in inputs if _is_number(traced(node))}
    for node in nodes:
        known = all(n in constant or n.op == "get_attr" for n in node.all_input_nodes)
        if known and not draws(node):
            constant.add(node)
    needed = {node for node in constant if touches(node)}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in nodes if node in needed]


def _is_number(value: Any) -> bool:
    return isinstance(value, NUMBERS) or (is_double(value) and not value.ndim)

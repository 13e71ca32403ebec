"""What becomes of float64, which the device lacks.

A float64 tensor may not enter or leave a graph. Python's floats and the model's constants are
worked out on the host, exactly. What is left is a double that a model computes in passing, from
narrower tensors. The device holds it as float32, and checks for the cases in which that shows.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from lapilli import Matrix, ops
from lapilli.engine.dtypes import FLOAT32
from lapilli.frontend.values import cast
from lapilli.torch import origins
from lapilli.torch.nodes import NUMBERS, draws, name_of, traced, traced_tensors

CAST = "(cast it with .float())"
_WHY = "in float32, which holds float64 on the device"
_EXACT_INTEGERS = 2.0**24
_MOST_AMPLIFIED = 2.0**14  # float32's rounding, made this many times larger, is a thousandth
_CANCELLING = {"aten.add", "aten.sub"}
_PERIODIC = {"aten.sin", "aten.cos", "aten.tan"}
_REMAINDERS = {"aten.remainder", "aten.fmod"}
_GROWING = {"aten.exp", "aten.expm1", "aten.mul", "aten.pow", "aten.prod", "aten.cumprod"}


def is_double(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float64


def touches(node: Node) -> bool:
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


def is_narrow(value: Any) -> bool:
    """Whether float32 holds every value of a tensor's type."""
    return isinstance(value, Tensor) and (value.dtype.itemsize < 4 or value.dtype == torch.float32)


def is_exact(node: Node, exact: Collection[Node], moves: bool) -> bool:
    """Whether a double holds the very values of a narrower float, which float32 holds too."""
    if name_of(node) in ("aten._to_copy", "prims.convert_element_type"):
        return node.args[0] in exact or is_narrow(traced(node.args[0]))
    return moves and node.args[0] in exact


def loss(
    node: Node, operands: Sequence[Any], result: Matrix, exact: bool
) -> tuple[Matrix, str] | None:
    """Give a flag that is set where float32 would visibly change this node's result, and why.

    `exact` says that nothing has been rounded on the way to the operands.
    """
    name = name_of(node)
    matrices = [cast(each, FLOAT32) for each in operands if isinstance(each, Matrix)]
    if not result.size or not matrices or not all(each.size for each in matrices):
        return None
    if name in _GROWING:
        regular = ops.stack([(ops.isfinite(each)).all() for each in matrices]).all()
        if name == "aten.pow":  # a negative power of zero is infinite in any type
            regular = regular & (matrices[0] != 0)
        return ops.isinf(result) & regular, f"a result is too large {_WHY}"
    if exact:
        return None
    largest = ops.stack([_largest(each) for each in matrices]).max()
    if name in _CANCELLING:
        return _largest(result) * _MOST_AMPLIFIED < largest, f"the operands cancel {_WHY}"
    if name in _PERIODIC:
        return largest > _MOST_AMPLIFIED, f"an angle is too large to be accurate {_WHY}"
    if name in _REMAINDERS:
        quotient = ops.divide(*operands[:2])
        return _largest(quotient) > _MOST_AMPLIFIED, f"a quotient is too large to be exact {_WHY}"
    if not traced(node).is_floating_point():
        return largest >= _EXACT_INTEGERS, f"a value is too large to be exact {_WHY}"
    return None


def _largest(x: Matrix) -> Matrix:
    """The largest finite magnitude."""
    sizes = abs(x)
    return ops.where(sizes < math.inf, sizes, 0).max()

"""Questions about single nodes of an ATen graph."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree

NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)


def traced(node: Node) -> Any:
    """Give what tracing knows of a node's result: a tensor with no values, a number, or several."""
    return node.meta.get("val")


def traced_tensors(nodes: Iterable[Node]) -> list[Tensor]:
    return [t for t in _pytree.tree_leaves([*map(traced, nodes)]) if isinstance(t, Tensor)]


def name_of(node: Node) -> str:
    op = getattr(node.target, "overloadpacket", None)
    return str(op or getattr(node.target, "__name__", node.target)).replace("lapilli.", "aten.")


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or (
        node.target is operator.getitem and is_view(node.args[0])
    )


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


def draws(node: Node) -> bool:
    """Whether it draws random numbers."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())

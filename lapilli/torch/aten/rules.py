"""How an ATen op is mapped.

A rule's function takes the op's positional arguments, with their defaults filled in and a Matrix
for each tensor, and then its keywords.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx import Node

from lapilli.frontend.graph import Operator

Function = TypeVar("Function", bound=Callable[..., Any])
Sizes = Sequence[int]
# The traced result already tells what these keywords ask for.
_SETTLED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


@dataclass(frozen=True, eq=False)
class Rule(Operator):
    weights: Collection[int] = ()  # These arguments may be stored in fewer bits than their type's.
    along: bool = False  # It takes an axis, which PyTorch lets a tensor of rank 0 have too.
    floats: bool = False  # Its first argument must be floating.
    draws: bool = False  # It draws random numbers.
    has_dynamic_size: Callable[[Node], bool] = lambda node: False  # Values decide a result's size.
    refuses: Callable[[Node], str | None] = lambda node: None

    @property
    def wraps(self) -> bool:
        return True

    def refusal(self, node: Node) -> str | None:
        """Say why a call cannot run, in words to follow the op's name, or return None."""
        if self.floats and not (dtype := node.args[0].meta["val"].dtype).is_floating_point:
            return f"of {str(dtype).removeprefix('torch.')}"
        if "generator" in keywords_of(node):
            return "with a generator"
        return self.refuses(node)


def arguments_of(node: Node) -> list[Any]:
    omitted = [a for a in node.target._schema.arguments[len(node.args) :] if not a.kwarg_only]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in omitted)]


def keywords_of(node: Node) -> dict[str, Any]:
    named = {each.name for each in node.target._schema.arguments if each.kwarg_only} - _SETTLED
    return {k: v for k, v in node.kwargs.items() if k in named and v is not None}


RULES: dict[str, Rule] = {}


def maps(names: str, **traits: Any) -> Callable[[Function], Function]:
    """Register a function for these ops, or single overloads. The traits are `Rule`'s fields."""

    def register(function: Function) -> Function:
        for name in names.split():
            RULES[name if "::" in name else f"aten::{name}"] = Rule(name, function, **traits)
        return function

    return register


def rule_for(op: Any) -> Rule | None:
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return None
    return RULES.get(f"{op._schema.name}.{op._overloadname}") or RULES.get(op._schema.name)


def each_axis(given: Sizes | int, rank: int) -> list[int]:
    sizes = [given] if isinstance(given, int) else list(given)
    return sizes * rank if len(sizes) == 1 else sizes

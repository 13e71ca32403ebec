"""How an ATen op is mapped.

A rule's function takes the op's positional arguments, with their defaults filled in and a Matrix
for each tensor, and then its keywords. One that has the keyword `call` gets a `Call` too. Results
are converted to the op's own types afterwards.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import Node

import lapilli as lp
from lapilli import Matrix
from lapilli.engine.dtypes import DType

Function = TypeVar("Function", bound=Callable[..., Any])
Sizes = Sequence[int]
# The traced result already tells what these ask for.
_SETTLED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


class Call(NamedTuple):
    engine: lp.Engine
    dtype: DType  # of the first result, on the device
    node: Node
    require: Callable[[Matrix, type[Exception], str], None]  # raises later, if any is true

    def uses(self, *results: int) -> bool:
        return any(user.args[1] in results for user in self.node.users)


@dataclass(frozen=True, eq=False)
class Rule:
    function: Callable[..., Any]
    moves: bool = False  # it only rearranges its first operand, whatever that is stored as
    shape_only: bool = False  # it reads no value of its operands
    weights: Collection[int] = ()  # operands that may be stored in fewer bits than their type has
    along: bool = False  # it takes an axis, which PyTorch lets a tensor of rank 0 have too
    floats: bool = False  # its first operand must be floating
    overflows: bool = False  # an int64 result may leave int32
    converts: bool = False  # but only by conversion
    indices: Collection[int] = ()  # operands that take no part in that arithmetic
    draws: bool = False
    waits: Callable[[Node], bool] = lambda node: False  # for the size of its result
    refuses: Callable[[Node], str | None] = lambda node: None

    @functools.cached_property
    def _takes_call(self) -> bool:
        return "call" in inspect.signature(self.function).parameters

    def arguments(self, node: Node) -> list[Any]:
        left = [a for a in node.target._schema.arguments[len(node.args) :] if not a.kwarg_only]
        return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in left)]

    def keywords(self, node: Node) -> dict[str, Any]:
        named = {each.name for each in node.target._schema.arguments if each.kwarg_only} - _SETTLED
        return {k: v for k, v in node.kwargs.items() if k in named and v is not None}

    def apply(self, call: Call, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        extra = {"call": call} if self._takes_call else {}
        return self.function(*arguments, **keywords, **extra)

    def refusal(self, node: Node) -> str | None:
        """Why this use cannot run, as words to follow the op's name."""
        if self.floats and not (dtype := node.args[0].meta["val"].dtype).is_floating_point:
            return f"of {str(dtype).removeprefix('torch.')}"
        if "generator" in self.keywords(node):
            return "with a generator"
        return self.refuses(node)


RULES: dict[str, Rule] = {}


def maps(names: str, **traits: Any) -> Callable[[Function], Function]:
    """Register a function for these ops, or single overloads. The traits are `Rule`'s fields."""

    def register(function: Function) -> Function:
        for name in names.split():
            RULES[name if "::" in name else f"aten::{name}"] = Rule(function, **traits)
        return function

    return register


def rule_for(op: Any) -> Rule | None:
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return None
    return RULES.get(f"{op._schema.name}.{op._overloadname}") or RULES.get(op._schema.name)


def each_axis(given: Sizes | int, rank: int) -> list[int]:
    sizes = [given] if isinstance(given, int) else list(given)
    return sizes * rank if len(sizes) == 1 else sizes

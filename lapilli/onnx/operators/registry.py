"""How an operator is declared.

Its function takes the node's inputs in order, and its attributes as keywords in snake case, with
the defaults of the model's opset filled in. So a list that is an attribute in one opset and an
input in the next arrives in the same parameter. A function that names them also gets `version`,
the opset in which this form of the operator appeared; `outputs`, which of those are wanted;
`element`, the first one's type; `input_elements`, the inputs' types; and `engine`.
`result_type` is for the outputs whose type no schema gives.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lapilli.engine.dtypes import Array

Definition = TypeVar("Definition", bound=Callable[..., Any])
Attributes = Mapping[str, Any]
Check = Callable[[Attributes, Sequence[int], Sequence[Array | None]], str | None]


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    lower: Callable[..., Any]
    host: Collection[str] = ()  # inputs that decide shapes, and so arrive as arrays
    folds: bool = False  # it also computes on the host, if every input is there
    reads_shape: bool = False  # it looks only at its input's shape
    takes_numbers: bool = False  # a constant of one element need not be uploaded
    overflows: bool = False  # an integer result can leave its type's range
    converts: bool = False  # it gives its input, in the output's type
    operands: int | None = None  # how many inputs it reads, if not all
    ignores: Collection[str] = ()  # attributes that change nothing for the types we have
    choices: Mapping[str, Collection[Any]] = field(default_factory=dict)  # of an attribute
    check: Check | None = None  # from attributes, input types and constants: why it cannot run
    result_type: Callable[[Attributes, Sequence[int]], Any] | None = None  # of all outputs, or each
    waits: bool = False  # it reads values to learn its result's size, and so is never captured
    # From the attributes: the inputs that may arrive as a `Narrow`, and the form of each.
    narrow: Callable[[Attributes], Mapping[int, str]] = lambda attributes: {}
    packs: Callable[..., Any] | None = None  # makes `packed` of all inputs but the first, at load
    note: str = ""  # for the table in the docs

    @functools.cached_property
    def keywords(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.lower).parameters)

    @functools.cached_property
    def _inputs(self) -> list[str]:
        return [each.name for each in self.parameters if each.kind < each.KEYWORD_ONLY]

    @functools.cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.lower).parameters.values())

    def needs_on_host(self, slot: int) -> bool:
        return bool(self.host) and self._inputs[min(slot, len(self._inputs) - 1)] in self.host

    def refusal(
        self, attributes: Attributes, types: Sequence[int], constants: Sequence[Array | None]
    ) -> str | None:
        takes_any = any(each.kind == each.VAR_POSITIONAL for each in self.parameters)
        if not (takes_any or self.packs) and len(types[: self.operands]) > len(self._inputs):
            return f"with {len(types)} inputs"
        known = inspect.signature(self.packs).parameters if self.packs else self.keywords
        for name, value in attributes.items():
            allowed = self.choices.get(name)
            if (name not in known and "geometry" not in known) or (
                allowed is not None and value not in allowed
            ):
                return f"with {name} {value!r}"
        return self.check(attributes, types, constants) if self.check else None


def first_type(attributes: Attributes, types: Sequence[int]) -> int:
    return types[0]


OPERATORS: dict[str, Operator] = {}


def operator(name: str, **traits: Any) -> Callable[[Definition], Definition]:
    """Register a function as the operator `name`. The traits are `Operator`'s fields."""

    def register(lower: Definition) -> Definition:
        OPERATORS[name] = Operator(name, lower, **traits)
        return lower

    return register


def contributed(name: str, **traits: Any) -> Callable[[Definition], Definition]:
    """One of ONNX Runtime's own. ONNX has no schema of it, so its function's signature serves."""
    return operator(f"com.microsoft.{name}", **{"result_type": first_type, **traits})

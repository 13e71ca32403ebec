"""How an ONNX operator is declared.

Its function takes the node's inputs in order, and its attributes as keywords in snake case, with
the defaults of the model's opset filled in. So a list that is an attribute in one opset and an
input in the next arrives in the same parameter. A function that names them also gets these:

    version          the opset in which this form of the operator appeared
    outputs          whether each output is wanted
    element          ONNX's number for the first output's type
    input_elements   the same for each input
    call             the interpreter's `Call`

A function with a `**` parameter takes any attribute, and passes it on.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from lapilli.engine.dtypes import Array
from lapilli.frontend import graph

Definition = TypeVar("Definition", bound=Callable[..., Any])
Attributes = Mapping[str, Any]


class Signature(NamedTuple):
    """What is known of a node when its model is loaded."""

    attributes: Attributes
    types: Sequence[int]  # of the inputs; 0 for one that is absent
    constants: Sequence[Array | None]


@dataclass(frozen=True, eq=False)
class Operator(graph.Operator):
    host: Collection[str] = ()  # These inputs decide shapes, and so arrive as arrays.
    folds: bool = False  # It also computes on the host, if every input is there.
    takes_numbers: bool = False  # A constant of one element need not be uploaded for it.
    has_dynamic_size: bool = False  # It reads values to learn its result's size.
    operands: int | None = None  # how many inputs it reads, if not all
    ignores: Collection[str] = ()  # These attributes change nothing for the types that we have.
    choices: Mapping[str, Collection[Any]] = field(default_factory=dict)  # for each attribute
    check: Callable[[Signature], str | None] = lambda signature: None  # says why it cannot run
    # It gives the type of all outputs, or of each, where no schema does.
    result_type: Callable[[Signature], Any] | None = None
    # It gives, from the attributes, the inputs that may arrive as a `Narrow`, and each one's form.
    narrow: Callable[[Attributes], Mapping[int, str]] = lambda attributes: {}
    packs: Callable[..., Any] | None = None  # makes `packed` of all inputs but the first, at load
    note: str = ""  # for the table in the docs

    @functools.cached_property
    def _inputs(self) -> list[str]:
        return [name for name, each in self.parameters.items() if each.kind < each.KEYWORD_ONLY]

    def needs_on_host(self, position: int) -> bool:
        return bool(self.host) and self._inputs[min(position, len(self._inputs) - 1)] in self.host

    def refusal(self, signature: Signature) -> str | None:
        """Say why a node cannot run, in words to follow the operator's name, or return None."""
        kinds = {each.kind for each in self.parameters.values()}
        takes_any_inputs = self.packs or inspect.Parameter.VAR_POSITIONAL in kinds
        if not takes_any_inputs and len(signature.constants) > len(self._inputs):
            return f"with {len(signature.types)} inputs"
        known = inspect.signature(self.packs).parameters if self.packs else self.parameters
        for name, value in signature.attributes.items():
            is_known = name in known or inspect.Parameter.VAR_KEYWORD in kinds
            if not is_known or (name in self.choices and value not in self.choices[name]):
                return f"with {name} {value!r}"
        return self.check(signature)


def type_of_input(slot: int) -> Callable[[Signature], int]:
    return lambda signature: signature.types[slot]


OPERATORS: dict[str, Operator] = {}


def operator(name: str, **traits: Any) -> Callable[[Definition], Definition]:
    """Register a function as the operator `name`. The traits are `Operator`'s fields."""

    def register(lower: Definition) -> Definition:
        OPERATORS[name] = Operator(name, lower, **traits)
        return lower

    return register


def contributed(name: str, **traits: Any) -> Callable[[Definition], Definition]:
    """Register one of ONNX Runtime's own operators. Its function's signature serves as a schema."""
    return operator(f"com.microsoft.{name}", **{"result_type": type_of_input(0), **traits})

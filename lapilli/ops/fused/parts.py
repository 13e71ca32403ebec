"""How a fused op says what it stands for.

Its one attribute, `parts`, lists ops in order as `(name, operands, attributes)`, in plain tuples
that a trace can store. An operand is None where an input is absent, the text of a Python number,
or an index into the fused op's inputs followed by its parts' results.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from lapilli.base.errors import ArgumentError
from lapilli.engine.contract import REGISTRY, Contract
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Spec
from lapilli.ops.elementwise.strided import OPERANDS

Item = TypeVar("Item")
Parts = tuple[tuple[Any, ...], ...]


class Part(NamedTuple):
    name: str
    operands: tuple[int | str | None, ...]
    attributes: tuple[tuple[str, Any], ...]

    @property
    def contract(self) -> Contract:
        return REGISTRY[self.name].contract

    @property
    def keywords(self) -> dict[str, Any]:
        """The attributes, and the numbers under the names that elementwise contracts give them."""
        operands = zip(OPERANDS, self.operands, strict=False)
        numbers = {key: _number(text) for key, text in operands if isinstance(text, str)}
        return dict(self.attributes) | numbers

    def pick(self, values: Sequence[Item]) -> list[Item | None]:
        return [values[operand] if isinstance(operand, int) else None for operand in self.operands]

    def expect(self, arrays: Sequence[Array | None]) -> Any:
        return self.contract.expect(self.pick(arrays), self.keywords)


def _number(text: str) -> float:
    # Text tells 0.0 from -0.0 and 1 from 1.0 in a cache's key, and can say "inf" in JSON.
    return int(text) if text.lstrip("-").isdigit() else float(text)


def parse_parts(op: str, parts: Parts, inputs: int, allowed: Collection[str]) -> list[Part]:
    """The parts, checked, since they may have come from a file."""
    try:
        found = [Part(*part) for part in parts]
        valid = bool(found) and all(
            part.name in allowed
            and part.keywords is not None
            and all(o is None or isinstance(o, str) or o in range(known) for o in part.operands)
            for known, part in enumerate(found, inputs)
        )
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise malformed(op, parts)
    return found


def malformed(op: str, parts: object) -> ArgumentError:
    return ArgumentError(f"{op}: cannot stand for the parts {parts!r}")


def sample_parts(*inputs: Spec | None, parts: Parts) -> dict[int, Array]:
    """A fused op's `Op.sample`: what its parts want, at the places of the fused op's inputs."""
    found = [Part(*part) for part in parts]
    specs, samples = [*inputs, *infer_parts(found, inputs)], {}
    for part in found:
        if sample := REGISTRY[part.name].sample:
            for place, array in sample(*part.pick(specs), **part.keywords).items():
                samples[cast(int, part.operands[place])] = array
    return samples


def infer_parts(parts: Sequence[Part], inputs: Sequence[Spec | None]) -> list[Spec]:
    """The spec of each part's first result, as its own contract has it."""
    specs, results = list(inputs), []
    for part in parts:
        result = part.contract.outputs(part.pick(specs), part.keywords)[0]
        assert result is not None
        specs.append(result)
        results.append(result)
    return results

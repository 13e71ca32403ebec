"""What a fused op stands for: its parts, and the pattern that those must follow.

A fused op has one attribute, `parts`. It lists ops in order as `(name, operands, attributes)`, in
plain tuples that a trace can store. An operand is None where an input is absent, the text of a
Python number, or an index into the fused op's inputs followed by its parts' results.

A `Pattern` says which parts a kernel can compute. `graph/fusion.py` searches a graph for it, and
the op's contract holds `parts` to it, also when they come from a file.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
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

    def pick(self, values: Sequence[Any]) -> list[Any]:
        """Select the part's operands from `values`. One that `values` does not reach is None."""
        count = len(values)
        return [values[o] if isinstance(o, int) and o < count else None for o in self.operands]

    def expect(self, arrays: Sequence[Array | None]) -> Any:
        return self.contract.expect(self.pick(arrays), self.keywords)


def _number(text: str) -> float:
    # Text tells 0.0 from -0.0 and 1 from 1.0 in a cache's key, and can say "inf" in JSON.
    return int(text) if text.lstrip("-").isdigit() else float(text)


class Step(NamedTuple):
    """One op of a pattern.

    `reads` names the op's leading operands, and `gives` names its result. A name that no earlier
    step gave is an input of the fused op, as is every operand without a name. `when` is a condition
    on the op's operands and attributes, which it takes as a contract's `infer` does.
    """

    role: str
    ops: Collection[str]
    reads: tuple[str | None, ...]
    gives: str
    when: Callable[..., bool] = lambda *operands, **attributes: True
    optional: bool = False


class Match(NamedTuple):
    parts: dict[str, Part]  # by role, with their operands in the order of their steps
    results: dict[str, Spec]  # each part's first result
    outputs: list[Spec | None]  # those of the fused op: the results that no part reads


class Pattern(NamedTuple):
    """The sequences of steps that a fused op can stand for, the most profitable first."""

    name: str
    forms: Sequence[Sequence[Step]]
    main: str  # the role whose scope and source line the fused op takes
    when: Callable[[Match, Sequence[Any]], bool] = lambda match, inputs: True

    def match(self, inputs: Sequence[Spec | None], parts: Parts) -> Match:
        """Give each part its role, or raise if the parts do not follow the pattern."""
        allowed = {name for steps in self.forms for step in steps for name in step.ops}
        parsed = parse_parts(self.name, parts, len(inputs), allowed)
        specs = [*inputs, *infer_parts(parsed, inputs)]
        read = {operand for part in parsed for operand in part.operands}
        outputs = [
            output
            for index, part in enumerate(parsed, len(inputs))
            if index not in read
            for output in part.contract.outputs(part.pick(specs), part.keywords)
        ]
        for steps in self.forms:
            roles = _assign_roles(steps, parsed, specs)
            if len(roles) == len(parsed):
                results = dict(zip(roles, cast(list[Spec], specs[len(inputs) :]), strict=True))
                if self.when(match := Match(roles, results, outputs), inputs):
                    return match
        raise malformed(self.name, parts)

    def infer(self, *inputs: Spec | None, parts: Parts) -> list[Spec | None]:
        return self.match(inputs, parts).outputs

    def match_arrays(self, arrays: Sequence[Any], parts: Parts) -> Match:
        """`match` for a reference's arrays or a lowering's layouts."""
        return self.match([None if a is None else Spec(a.shape, a.dtype) for a in arrays], parts)


def _assign_roles(
    steps: Sequence[Step], parts: Sequence[Part], specs: Sequence[Spec | None]
) -> dict[str, Part]:
    """Give the steps to the parts in order. The result is empty if a required step finds none."""
    input_count = len(specs) - len(parts)
    named: dict[str | None, int | str | None] = {}
    roles: dict[str, Part] = {}

    def follows(step: Step, part: Part) -> bool:
        for slot, operand in enumerate(part.operands):
            name = step.reads[slot] if slot < len(step.reads) else None
            is_input = not isinstance(operand, int) or operand < input_count
            if not (operand == named[name] if name in named else is_input):
                return False
        return part.name in step.ops and step.when(*part.pick(specs), **dict(part.attributes))

    for step in steps:
        variants = [
            part._replace(operands=operands)
            for part in parts[len(roles) :][:1]
            for operands in operand_orders(part.name, part.operands)
        ]
        if part := next((variant for variant in variants if follows(step, variant)), None):
            named.update(pair for pair in zip(step.reads, part.operands, strict=False) if pair[0])
            named[step.gives] = input_count + len(roles)
            roles[step.role] = part
        elif not step.optional:
            return {}
    return roles


def operand_orders(op: str, operands: tuple[Item, ...]) -> Iterator[tuple[Item, ...]]:
    """Yield the operands as they are, and also swapped if the op is commutative."""
    yield operands
    if op in ("add", "multiply"):
        yield operands[::-1]


def parse_parts(op: str, parts: Parts, input_count: int, allowed: Collection[str]) -> list[Part]:
    """Check the structure of `parts`, which may have come from a file."""
    try:
        parsed = [Part(*part) for part in parts]
        valid = bool(parsed) and all(
            part.name in allowed
            and part.keywords is not None
            and all(o is None or isinstance(o, str) or o in range(known) for o in part.operands)
            for known, part in enumerate(parsed, input_count)
        )
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise malformed(op, parts)
    return parsed


def malformed(op: str, parts: object) -> ArgumentError:
    return ArgumentError(f"{op}: cannot stand for the parts {parts!r}")


def sample_parts(*inputs: Spec | None, parts: Parts) -> dict[int, Array]:
    """A fused op's `Op.sample`, which gathers the samples of its parts."""
    parsed = [Part(*part) for part in parts]
    specs, samples = [*inputs, *infer_parts(parsed, inputs)], {}
    for part in parsed:
        if sample := REGISTRY[part.name].sample:
            for place, array in sample(*part.pick(specs), **part.keywords).items():
                samples[cast(int, part.operands[place])] = array
    return samples


def infer_parts(parts: Sequence[Part], inputs: Sequence[Spec | None]) -> list[Spec]:
    """Return the spec of each part's first result, as its own contract infers it."""
    specs, results = list(inputs), []
    for part in parts:
        result = part.contract.outputs(part.pick(specs), part.keywords)[0]
        assert result is not None
        specs.append(result)
        results.append(result)
    return results

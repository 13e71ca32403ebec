"""The NaNs and infinities of a whole run: which were given, where each began, and where it went."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any, NamedTuple

from lapilli.trace.analysis import flow, text
from lapilli.trace.analysis.axes import Arrays
from lapilli.trace.analysis.nonfinite import Beginning, Census, census
from lapilli.trace.format.records import SemanticDispatch

_LISTED = 8


class Held(NamedTuple):
    """An input that no op of the trace made, and that holds some already."""

    op: SemanticDispatch
    input: int
    census: Census

    def __str__(self) -> str:
        operand = f"input {self.input} of {self.op.title}, {self.op.inputs[self.input]},"
        return text.printable(f"{operand} already holds {self.census}")


class Origin(NamedTuple):
    op: SemanticDispatch
    beginning: Beginning
    reaches_result: bool

    def details(self) -> text.Details:
        return [*part_details(self.op, self.beginning), *self.beginning.details()]

    def document(self) -> dict[str, Any]:
        fields = asdict(self.beginning)
        numbers = {name: text.number(v) for name, v in fields.items() if isinstance(v, float)}
        return text.reference(self.op) | fields | numbers | {"reaches_result": self.reaches_result}


def part_details(op: SemanticDispatch, beginning: Beginning) -> text.Details:
    if beginning.part is None:
        return [("source", op.source)]
    names = [part[0] for part in op.attributes["parts"]]
    name, rank = names[beginning.part], names[: beginning.part].count(names[beginning.part])
    recorded = [part for part in op.parts if part.contract.name == name][rank:]
    source = recorded[0].source if recorded else op.source
    return [("source", source), ("part", f"{name}, number {beginning.part + 1} of {len(names)}")]


class Spread:
    """Is shown each op in turn. A result is an output that no later op reads."""

    def __init__(self, ops: list[SemanticDispatch]) -> None:
        self._ops, self._producers = ops, flow.producers(ops)
        self._beginnings: dict[int, Beginning] = {}
        self._carried: dict[flow.Source, set[int]] = defaultdict(set)  # the origins in each output
        self._read: set[flow.Source] = set()
        self._seen: set[tuple[Any, ...]] = set()
        self.held: list[Held] = []

    def take(
        self, place: int, inputs: Arrays, outputs: Arrays, beginning: Beginning | None
    ) -> None:
        op, arriving = self._ops[place], set[int]()
        for slot, (operand, sources) in enumerate(
            zip(op.inputs, self._producers[place], strict=True)
        ):
            self._read.update(sources)
            carried = set().union(*(self._carried.get(source, ()) for source in sources))
            key = operand and (operand.storage, operand.version, operand.layout)
            if carried and census([inputs[slot]]):
                arriving |= carried
            elif key and not sources and key not in self._seen:
                self._seen.add(key)
                if found := census([inputs[slot]]):
                    self.held.append(Held(op, slot, found))
        if beginning:
            self._beginnings[place] = beginning
        for slot, array in enumerate(outputs if arriving or beginning else ()):
            if found := census([array]):
                # A mask ends where its minus infinity does, unless that is what makes a NaN.
                goes_on = found.negative or (beginning and beginning.actual != beginning.actual)
                kept = {o for o in arriving if goes_on or not self._beginnings[o].is_mask}
                self._carried[flow.Source(place, slot)] = kept | ({place} if beginning else set())

    def origins(self) -> list[Origin]:
        """Those that reach a result first, and masks last."""
        results = (carried for source, carried in self._carried.items() if source not in self._read)
        reaching = set().union(*results)
        found = [Origin(self._ops[p], one, p in reaching) for p, one in self._beginnings.items()]
        return sorted(found, key=lambda o: (not o.reaches_result, o.beginning.is_mask))


def paragraphs(
    origins: list[Origin], held: list[Held], failures: list[SemanticDispatch]
) -> list[str]:
    found = []
    for place, origin in enumerate(origins):
        allowed = "" if origin.op in failures else ", as its contract allows"
        fate = "it reaches a result" if origin.reaches_result else "it reaches no result"
        title = f"A NaN or an infinity begins here{allowed}: {origin.op.title}; {fate}"
        found.append(text.block(title, origin.details() if place < _LISTED else []))
    found[_LISTED:] = filter(None, ["\n".join(found[_LISTED:])])
    lines = [f"  {each}" for each in held[:_LISTED]]
    lines += [f"  and {len(held) - _LISTED:,} more"] * (len(held) > _LISTED)
    return found + ["\n".join(["Given to the program, as an input or a weight:", *lines])] * bool(
        held
    )

"""NaNs and infinities: where each begins, and through which later ops it spreads."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from lapilli.base.errors import LapilliError
from lapilli.engine.contract import Expected
from lapilli.engine.dtypes import FLOATS, Array
from lapilli.engine.layout import Spec
from lapilli.ops.fused import chains
from lapilli.ops.fused.parts import Part, infer_parts
from lapilli.trace.analysis import flow, text
from lapilli.trace.analysis.axes import Arrays, Piece, specs_of
from lapilli.trace.format.records import SemanticDispatch

_AT_ONCE = 2**22
_LISTED = 8


class Census(NamedTuple):
    nan: int = 0
    positive: int = 0
    negative: int = 0

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        pairs = zip(self, ("NaN", "+inf", "-inf"), strict=True)
        return " and ".join(f"{count:,} {name}" for count, name in pairs if count)

    @property
    def is_mask(self) -> bool:
        """Whether it has only minus infinity."""
        return bool(self.negative and not self.nan and not self.positive)


def in_runs(array: Array) -> Iterator[Array]:
    """Its elements in C order, a few at a time, with no copy of the whole."""
    if array.size <= _AT_ONCE:
        yield array.reshape(-1)
        return
    step = max(_AT_ONCE * len(array) // array.size, 1)
    for start in range(0, len(array), step):
        yield from in_runs(array[start] if step == 1 else array[start : start + step])


def census(arrays: Arrays) -> Census:
    counts = np.zeros(3, np.int64)
    for array in arrays:
        for run in in_runs(array) if array is not None and array.dtype in FLOATS else ():
            odd = run[~np.isfinite(run)].astype(np.float32)
            counts += [np.isnan(odd).sum(), (odd > 0).sum(), (odd < 0).sum()]
    return Census(*counts.tolist())


@dataclass(frozen=True)
class Beginning:
    """One element that an op makes a NaN or an infinity of."""

    output: int
    element: tuple[int, ...]
    actual: float
    exact: float
    dtype: str
    limit: float
    operands: tuple[str, ...]  # their values at that element, or else their extremes
    part: int | None  # of a fused op
    from_finite: bool  # no input held one
    is_mask: bool  # an elementwise op, that makes only minus infinity

    def details(self) -> text.Details:
        exact = f", where the exact value is {self.exact:.6g}" if math.isfinite(self.exact) else ""
        return [
            ("element", f"output {self.output} at {list(self.element)} is {self.actual}{exact}"),
            ("operands", "; ".join(self.operands)),
            ("limit", f"{self.dtype} holds up to {self.limit:.6g}"),
        ]


def beginning(piece: Piece, references: Sequence[Expected | None]) -> Beginning | None:
    """An op that is given an infinity as a number writes it on purpose, and begins none."""
    if not census(piece.outputs):
        return None
    numbers = [value for value in _numbers(piece) if not math.isfinite(value)]
    given = census([*piece.inputs, np.array(numbers, np.float32)])
    found = [
        (output, actual, np.asarray(new))
        for output, actual, new in _new_elements(piece, given, bool(numbers))
        if new.any()
    ]
    if not found:
        return None
    output, actual, new = found[0]
    unmasked = new & (actual != -np.inf)
    element = np.unravel_index((unmasked if unmasked.any() else new).argmax(), new.shape)
    reference, name = references[output], piece.contract.name
    elementwise = name in chains.OPS or name == "fused_elementwise"
    return Beginning(
        output,
        piece.in_whole(output, element),
        float(actual[element]),
        _exact(reference, element),
        actual.dtype.name,
        float(ml_dtypes.finfo(actual.dtype).max),
        tuple(_operands(piece, actual.shape, element if elementwise else None)),
        _part(piece),
        not given,
        elementwise and not unmasked.any(),
    )


def _exact(reference: Expected | None, element: tuple[np.intp, ...]) -> float:
    """Return the contract's value, or NaN where it allows any."""
    if reference is None:
        return math.nan
    value = float(reference.value[element])
    is_placeholder = (
        not value and np.broadcast_to(reference.error, reference.value.shape)[element] == np.inf
    )
    return math.nan if is_placeholder else value


def _numbers(piece: Piece) -> Iterator[float]:
    for part in piece.attributes.get("parts", ()):
        yield from (v for v in Part(*part).keywords.values() if isinstance(v, float))
    yield from (value for value in piece.attributes.values() if isinstance(value, float))


def _new_elements(piece: Piece, given: Census, written: bool) -> Iterator[tuple[int, Array, Array]]:
    """Beside inputs that hold some, the new ones are those that stay when these are made finite."""
    clean: Sequence[Expected | None] = [None] * len(piece.outputs)
    if given and census(piece.inputs):
        clean = piece.expect([None if a is None else _finite(a) for a in piece.inputs])
    for output, (actual, other) in enumerate(zip(piece.outputs, clean, strict=True)):
        if actual is None or actual.dtype not in FLOATS:
            continue
        with np.errstate(all="ignore"):
            new = ~np.isfinite(actual) if not given else np.zeros(actual.shape, bool)
            if other is not None and not written:
                new = np.isinf(actual) & (other.value.astype(actual.dtype) == actual)
            if given.is_mask:  # as in a softmax of a row that is all masked
                new = new | np.isnan(actual) | (written & (actual == np.inf))
        yield output, actual, new


def _finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, np.ones((), array.dtype))


def _operands(
    piece: Piece, shape: tuple[int, ...], at: tuple[np.intp, ...] | None
) -> Iterator[str]:
    for place, array in enumerate(piece.inputs):
        if array is None or not array.size or not (at is not None or array.dtype in FLOATS):
            continue
        if at is not None:
            yield f"input {place} is {float(np.broadcast_to(array, shape)[at]):.6g}"
        else:
            yield f"input {place} is from {float(array.min()):.6g} to {float(array.max()):.6g}"
    if at is not None:
        yield from (f"the number {value:.6g}" for value in _numbers(piece))


def _part(piece: Piece) -> int | None:
    """The first whose result, rounded as its own op would store it, has one that is new."""
    try:
        parts = [Part(*part) for part in piece.attributes.get("parts", ())]
        arrays, specs = list(piece.inputs), infer_parts(parts, specs_of(piece.inputs))
        found = []
        for part, spec in zip(parts, specs, strict=True):
            result = _stored(part.expect(arrays)[0].value, spec)
            made, given = census([result]), census(part.pick(arrays))
            kinds = [bool(new and not old) for new, old in zip(made, given, strict=True)]
            found.append(2 * any(kinds[:2]) + kinds[2])
            arrays.append(result)
    except (LapilliError, TypeError, ValueError, KeyError):  # a custom op's "parts" are its own
        return None
    serious = [place for place, kind in enumerate(found) if kind > 1]
    return next(iter(serious or [place for place, kind in enumerate(found) if kind]), None)


def _stored(value: Array, spec: Spec) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(spec.dtype)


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
    """Follows them through a run, an op at a time. A result is an output that no later op reads."""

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

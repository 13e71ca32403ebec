"""Holding one op's outputs to its contract, a piece at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lapilli.engine.contract import Contract, Expected, allowance, excess
from lapilli.engine.dtypes import Array
from lapilli.trace.analysis import nonfinite
from lapilli.trace.analysis.axes import Piece, UnjudgedError, pieces, specs_of
from lapilli.trace.analysis.precision import Imprecision, imprecision
from lapilli.trace.format.records import Operand, SemanticDispatch

_CELLS = (24, 64)
_AT_ONCE = 2**20


@dataclass(frozen=True)
class Worst:
    """The element of an op's outputs that is farthest from its reference, given its bound."""

    output: int
    element: tuple[int, ...]
    expected: float
    actual: float
    allowed: float
    ratio: float  # the error as a multiple of `allowed`
    broken: int  # how many of that output's elements are beyond their bound
    size: int

    def __str__(self) -> str:
        times = f"{self.ratio:.3g} times" if np.isfinite(self.ratio) else "beyond"
        return (
            f"output {self.output} at {list(self.element)}: expected {self.expected:.9g}, got "
            f"{self.actual:.9g} ({times} the bound of {self.allowed:.3g}); "
            f"{self.broken} of {self.size} elements are out of bounds"
        )


@dataclass
class Verdict:
    """`cells` lays a grid over each output, as rows by its last axis, and has the worst ratios."""

    worsts: dict[int, Worst] = field(default_factory=dict)  # by output
    cells: dict[int, Array] = field(default_factory=dict)
    imprecision: Imprecision | None = None
    beginning: nonfinite.Beginning | None = None

    @property
    def worst(self) -> Worst | None:
        return max(self.worsts.values(), key=lambda worst: worst.ratio, default=None)

    @property
    def breaks_bound(self) -> bool:
        return self.worst is not None and self.worst.ratio > 1

    @property
    def fault(self) -> str | None:
        said = [self.worst] * self.breaks_bound + [self.imprecision] * bool(self.imprecision)
        return "; ".join(map(str, said)) or None

    def add(self, piece: Piece, output: int, expected: Expected, whole: Array) -> None:
        actual = piece.outputs[output]
        assert actual is not None
        width = whole.shape[-1] if whole.ndim else 1
        grid = whole.size // width, width
        cells = self.cells.setdefault(output, np.zeros(np.minimum(grid, _CELLS)))
        flat = [array.reshape(-1) for array in (actual, expected.value, np.asarray(expected.error))]
        for start in range(0, actual.size, _AT_ONCE):
            got, *wanted = (array[start : start + _AT_ONCE] for array in flat)
            ratios, old = excess(got, Expected(*wanted)), self.worsts.get(output)
            at = int(ratios.argmax())
            there = Expected(wanted[0][at], wanted[1][at])
            element = piece.in_whole(output, np.unravel_index(start + at, actual.shape))
            allowed = float(allowance(there, got.dtype))
            numbers = float(there.value), float(got[at]), allowed, float(ratios[at])
            new = Worst(output, element, *numbers, 0, whole.size)
            broken = int(np.count_nonzero(ratios > 1)) + (old.broken if old else 0)
            self.worsts[output] = replace(
                old if old and old.ratio >= new.ratio else new, broken=broken
            )
            _mark(
                cells,
                ratios,
                start,
                actual.shape,
                piece.in_whole(output, [0] * whole.ndim),
                whole.shape,
            )


def _mark(
    cells: Array,
    ratios: Array,
    start: int,
    own: Sequence[int],
    corner: Sequence[int],
    whole: Sequence[int],
) -> None:
    """`ratios` start at `start`, in a piece of the shape `own` at `corner` of the whole."""
    own, corner, whole = (1, 1, *own), (0, 0, *corner), (1, 1, *whole)
    lines, columns = np.divmod(np.arange(start, start + len(ratios)), own[-1])
    seen = np.unravel_index(np.arange(lines[0], lines[-1] + 1), own[:-1])
    rows = np.ravel_multi_index([a + b for a, b in zip(seen, corner, strict=False)], whole[:-1])
    down = (rows * cells.shape[0] // np.prod(whole[:-1]))[lines - lines[0]]
    places = down * cells.shape[1] + (columns + corner[-1]) * cells.shape[1] // whole[-1]
    np.maximum.at(cells.reshape(-1), places, ratios)


def contract_of(op: SemanticDispatch) -> Contract:
    known = op.lowering.op
    if known is None:
        name, version, _ = op.contract
        raise UnjudgedError(f"the contract {name} (version {version}) is not known here")
    return known.contract


def arrays_of(operands: Sequence[Operand | None]) -> list[Array | None]:
    """Read-only. None where an operand is absent, or has no values."""
    try:
        return [operand.view() if operand and operand.has_value else None for operand in operands]
    except MemoryError:
        raise UnjudgedError("its operands do not fit in memory") from None


def has_values(operands: Sequence[Operand | None]) -> bool:
    return all(operand.has_value for operand in filter(None, operands))


def piece_of(op: SemanticDispatch) -> Piece:
    if not has_values(op.inputs):
        raise UnjudgedError("the values of its inputs were not recorded")
    contract = contract_of(op)
    try:
        if list(contract.outputs(specs_of(op.inputs), op.attributes)) != specs_of(op.outputs):
            raise ValueError("the outputs' shapes or types are not the contract's")
    except Exception as error:  # the attributes may be a file's, and the rule a user's
        raise UnjudgedError(f"it has no reference: {error or type(error).__name__}") from error
    return Piece(
        contract, op.attributes, op.arithmetic, arrays_of(op.inputs), arrays_of(op.outputs)
    )


def verdict_on(whole: Piece) -> Verdict:
    verdict = Verdict()
    try:
        for number, piece in enumerate(pieces(whole)):
            references = piece.expect()
            for output, (actual, expected) in enumerate(
                zip(whole.outputs, references, strict=True)
            ):
                if actual is not None and expected is not None:
                    verdict.add(piece, output, expected, actual)
            if not number:
                verdict.imprecision = imprecision(piece, references)
            if verdict.beginning is None or verdict.beginning.is_mask:
                found = nonfinite.beginning(piece, references)
                if found and not (found.is_mask and verdict.beginning):
                    verdict.beginning = found
    except MemoryError:
        raise UnjudgedError("its reference does not fit in memory") from None
    if verdict.breaks_bound and verdict.imprecision and not verdict.imprecision.resembles:
        verdict.imprecision = None  # it would only say again that the op is wrong
    return verdict


def judge(op: SemanticDispatch) -> Verdict:
    """Each recorded output against the reference on the op's own recorded inputs.

    One that is at fault convicts the op; to acquit it takes them all.
    """
    missing = UnjudgedError("the values of its outputs were not recorded")
    if not has_values(op.outputs) and not any(o.value for o in filter(None, op.outputs)):
        raise missing
    verdict = verdict_on(piece_of(op))
    if not has_values(op.outputs) and not verdict.fault:
        raise missing
    return verdict


def beginning_without_contract(op: SemanticDispatch) -> nonfinite.Beginning | None:
    """Of an op that cannot be judged, but has its values."""
    if not has_values(op.inputs + op.outputs) or nonfinite.census(inputs := arrays_of(op.inputs)):
        return None
    unknown = Contract("", NotImplemented, NotImplemented)
    piece = Piece(unknown, op.scalars, {}, inputs, arrays_of(op.outputs))
    return nonfinite.beginning(piece, [None] * len(op.outputs))

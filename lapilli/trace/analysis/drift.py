"""`drift`: how far apart two runs are that are meant to differ, and which op is most to blame.

The runs' results are paired first. What an op inherits is how far its reference moves when it is
given the other run's inputs. The rest of the difference at its output it has added. Ops are ranked
by the effect that this added error has on the results of the whole run.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from lapilli.base.errors import ArgumentError
from lapilli.base.tables import table
from lapilli.engine.dtypes import FLOATS, Array
from lapilli.trace.analysis import judge, text
from lapilli.trace.analysis.axes import UnjudgedError
from lapilli.trace.analysis.effects import Change, effects
from lapilli.trace.analysis.flow import Source
from lapilli.trace.analysis.inputs import DifferentInput, different_inputs
from lapilli.trace.analysis.pairing import DEEPEST, Run, is_cast, matched
from lapilli.trace.analysis.results import results_of
from lapilli.trace.analysis.scopes import layer_of
from lapilli.trace.analysis.shapes import shape_mismatch
from lapilli.trace.format.records import Log, Operand, SemanticDispatch

_LISTED = 10


@dataclass(frozen=True)
class Row:
    """One result in both runs. Errors are norms of differences, over the norm of A's result."""

    op: SemanticDispatch  # in A
    other: SemanticDispatch
    scope: str
    error: float  # infinite where only one run has a NaN or an infinity
    cosine: float
    added: float  # NaN where the op has no reference
    effect: float  # how far the added error alone moves the run's results; NaN where `added` is
    measured: bool = True  # False where the effect is an estimate

    @property
    def layer(self) -> str:
        return layer_of(self.scope)

    @property
    def label(self) -> str:
        """The narrower of the result's scope and the op's. They can differ in a fused op."""
        return self.op.scope if self.op.scope.startswith(self.scope) else self.scope

    def document(self) -> dict[str, Any]:
        names = ("error", "cosine", "added", "effect")
        numbers = {name: text.number(getattr(self, name)) for name in names}
        own = {"other": self.other.index, "scope": self.scope, "layer": self.layer}
        own |= {"label": self.label, "measured": self.measured}
        return text.reference(self.op) | own | numbers


@dataclass(frozen=True, repr=False)
class DriftReport:
    rows: list[Row]  # in A's order
    unpaired: tuple[list[SemanticDispatch], ...]  # of A and of B, with casts among them
    results: list[SemanticDispatch]  # the ops of A whose outputs the effects are measured on
    different_inputs: list[DifferentInput]

    def __repr__(self) -> str:
        return f"<DriftReport of {text.count(len(self.rows), 'result')}>"

    @property
    def unmatched(self) -> tuple[int, ...]:
        """How many ops of each run have no partner."""
        return tuple(map(len, self.unpaired))

    @property
    def notes(self) -> list[str]:
        """What a reader must know before trusting the errors."""
        if not self.different_inputs:
            return []
        return [
            f"The runs' inputs differ: {_listed(list(map(str, self.different_inputs)))}. The "
            "errors include that difference, for which no op is blamed. Record both runs on the "
            "same inputs."
        ]

    @property
    def rows_by_layer(self) -> list[list[Row]]:
        """The rows of each layer. An op outside all scopes is a layer of its own."""
        return [list(rows) for _, rows in groupby(self.rows, lambda r: r.layer or r.op.index)]

    @property
    def layers(self) -> list[Row]:
        """The last result of each layer."""
        return [rows[-1] for rows in self.rows_by_layer]

    @property
    def ranked(self) -> list[Row]:
        """The rows that add any error, by their effect on the run's results, the largest first."""
        return sorted((row for row in self.rows if row.added > 0), key=lambda row: -row.effect)

    @property
    def worst(self) -> SemanticDispatch | None:
        """The op of A with the largest effect, or None if no op changes the run's results."""
        return next((row.op for row in self._culprits), None)

    @property
    def _culprits(self) -> list[Row]:
        return [row for row in self.ranked if row.effect > 0]

    def __str__(self) -> str:
        def line(row: Row, where: str, *numbers: str) -> tuple[object, ...]:
            names = map(text.printable, (row.op.contract.name, where))
            return row.op.index, row.other.index, *names, *numbers

        def effect(row: Row) -> str:
            return f"{'' if row.measured else '~'}{row.effect:.3g}"

        layers = [line(r, r.layer, f"{r.error:.3g}", f"{r.cosine:.7f}") for r in self.layers]
        listed = self._culprits[:_LISTED]
        ops = [line(r, r.label, effect(r), f"{r.added:.3g}", f"{r.error:.3g}") for r in listed]
        head = [f"{text.count(len(self.rows), 'pair')} of outputs compared."]
        for run, alone in zip("AB", self.unpaired, strict=True):
            if alone:
                # Casts are expected to have no partner, so the other ops are named first.
                names = [op_name(op) for op in sorted(alone, key=is_cast)]
                head.append(f"Ops of {run} with no partner: {_listed(names)}.")
        head.append(f"The run's results come from: {_listed(list(map(op_name, self.results)))}.")
        head.append("An error is the norm of the difference, over the norm of A's output.")
        most = [
            "The ops with the largest effect, which is the error that each alone causes in the "
            "run's results:",
            table(("A", "B", "op", "scope", "effect", "adds", "error"), ops, (0, 1, 4, 5, 6)),
        ]
        if not all(row.measured for row in listed):
            most.append('An effect that is marked with "~" is an estimate.')
        return "\n\n".join(
            [
                *self.notes,
                "\n".join(head),
                table(("A", "B", "last op", "layer", "error", "cosine"), layers, (0, 1, 4, 5)),
                "\n".join(most) if ops else "No op adds an error that reaches the run's results.",
            ]
        )

    def document(self) -> dict[str, Any]:
        """The report as JSON values."""
        return {
            "rows": [row.document() for row in self.rows],
            "layers": [row.document() for row in self.layers],
            "worst": next((row.document() for row in self._culprits), None),
            "unmatched": self.unmatched,
            "unpaired": [list(map(text.reference, ops)) for ops in self.unpaired],
            "results": list(map(text.reference, self.results)),
            "different_inputs": [
                text.reference(each.op) | {"input": each.slot} for each in self.different_inputs
            ],
        }


def op_name(op: SemanticDispatch) -> str:
    where = f" in {op.scope}" if op.scope else ""
    return text.printable(f"{op.index} {op.contract.name}{where}")


def _listed(names: Sequence[str]) -> str:
    more = [f"and {len(names) - _LISTED:,} more"] if len(names) > _LISTED else []
    return "; ".join([*names[:_LISTED], *more])


def drift(first: Log, second: Log) -> DriftReport:
    for name, log in zip("AB", (first, second), strict=True):
        if log.values != "all":
            raise ArgumentError(f'drift: {name} has no outputs; replay it, or record values="all"')
    a, b = Run(first.ops), Run(second.ops)
    if mismatch := shape_mismatch(a, b):
        raise ArgumentError(
            f"drift: the runs have different shapes: op {op_name(mismatch.op)} {mismatch.verb} "
            f"{mismatch.ours} in A, but its counterpart {mismatch.verb} {mismatch.theirs} in B; "
            "record both runs on the same inputs"
        )
    pairs = matched(a, b)
    if not pairs:
        raise ArgumentError(
            "drift: no result of A has a partner in B; they must be runs of one model on inputs "
            "of one shape"
        )
    results = results_of(a)
    with np.errstate(all="ignore"):
        given = different_inputs(a, b, pairs)
        compared = {source: _Comparison(a, b, pairs, given).row(source) for source in pairs}
        found = effects(a, {s: change for s, (_, change) in compared.items() if change}, results)
    rows = [
        replace(row, effect=found[source].size, measured=found[source].measured) if change else row
        for source, (row, change) in compared.items()
    ]
    paired = ({source.op for source in side} for side in (pairs, pairs.values()))
    unpaired = tuple(
        [op for place, op in enumerate(run.ops) if place not in places]
        for run, places in zip((a, b), paired, strict=True)
    )
    result_ops = [a.ops[place] for place in dict.fromkeys(source.op for source in results)]
    return DriftReport(rows, unpaired, result_ops, list(given.values()))


class _Comparison:
    def __init__(
        self,
        a: Run,
        b: Run,
        pairs: dict[Source, Source],
        given: Mapping[tuple[int, int], DifferentInput],
    ) -> None:
        self._a, self._b, self._pairs, self._given = a, b, pairs, given
        self._known: dict[Source, Array] = {}

    def row(self, source: Source) -> tuple[Row, Change | None]:
        """A result's row, which lacks its effect, and A's result with only the added error."""
        ours, theirs = self._a.output(source).view().astype(np.float64), self._theirs(source)
        finite = np.isfinite(ours) & np.isfinite(theirs)
        parted = np.isfinite(ours) != np.isfinite(theirs)
        x, y = ours[finite], theirs[finite]
        scale = _norm(x) or _norm(y) or 1.0
        error = math.inf if parted.any() else _norm(y - x) / scale
        try:
            inherited = self._inherited(source, DEEPEST) if error else np.zeros_like(ours)
            explained = np.isfinite(inherited)
            left = _norm((theirs - ours - inherited)[finite & explained]) / scale
            added = math.inf if (parted & explained).any() else left
            change = Change.between(ours, np.where(explained, theirs - inherited, ours))
        except (UnjudgedError, MemoryError):
            added, change = math.nan, None
        sizes = _norm(x) * _norm(y)
        cosine = min(float(x @ y) / sizes, 1.0) if sizes else float(not error)
        ops = self._a.ops[source.op], self._b.ops[self._pairs[source].op]
        effect = math.nan if math.isnan(added) else 0.0
        return Row(*ops, self._a.maker(source).scope, error, cosine, added, effect), change

    def _theirs(self, source: Source) -> Array:
        partner, axes = self._pairs[source], self._a.axes(source)
        values = self._b.output(partner).view().transpose(self._b.axes(partner))
        shape = [self._a.output(source).shape[axis] for axis in axes]
        return values.astype(np.float64).reshape(shape).transpose(axes)

    def _inherited(self, source: Source, depth: int) -> Array:
        """How far A's reference for a result moves, when all that it comes from is B's."""
        op, writers = self._a.ops[source.op], self._a.producers[source.op]
        piece = judge.piece_of(op)
        inputs = list(piece.inputs)
        for slot, (operand, sources) in enumerate(zip(op.inputs, writers, strict=True)):
            if operand is None or inputs[slot] is None:
                continue
            if (source.op, slot) in self._given:
                inputs[slot] = self._given[source.op, slot].values_in_b()
            elif operand.dtype in FLOATS and sources and depth:
                inputs[slot] = self._as_in_b(operand, sources, depth - 1)
        if all(old is new for old, new in zip(piece.inputs, inputs, strict=True)):
            return np.zeros(self._a.output(source).shape)
        old, new = (
            replace(piece, inputs=each).expect()[source.output] for each in (piece.inputs, inputs)
        )
        if old is None or new is None:
            raise UnjudgedError
        return np.asarray(new.value.astype(np.float64) - old.value)

    def _as_in_b(self, operand: Operand, sources: list[Source], depth: int) -> Array:
        """An input of A, which may be any view of several results."""
        written = [s for s in sources if self._a.output(s).dtype == operand.dtype]
        return self._a.input_with(operand, {s: self._result_in_b(s, depth) for s in written})

    def _result_in_b(self, source: Source, depth: int) -> Array:
        if source in self._pairs:
            return self._theirs(source)
        if source not in self._known:
            self._known[source] = self._a.output(source).view() + self._inherited(source, depth)
        return self._known[source]


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values))

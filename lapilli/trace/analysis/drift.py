"""`drift`: how far apart two runs are that are meant to differ, and which op adds the most to that.

The runs' casts, fusions and weights' types may differ, so their results are paired first. Results
are alike if they come from the same kind of op, in the same scope, and have as many elements. Among
several such, the one that is computed from the paired results wins.

What an op inherits is how far its reference moves when it is given the other run's inputs. The
rest of the difference at its output it has added.
"""

import math
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any

import numpy as np

from lapilli.base.errors import ArgumentError
from lapilli.base.tables import table
from lapilli.engine.dtypes import FLOAT32, FLOATS, Array
from lapilli.trace.analysis import judge, text
from lapilli.trace.analysis.axes import UnjudgedError
from lapilli.trace.analysis.flow import Source, producers
from lapilli.trace.format.records import Log, Operand, SemanticDispatch

_DEEPEST = 8  # ops without a partner, between two that have one
_CANDIDATES = 16
_CASTS = ("copy", "dequantize")
# Each output of these fused ops comes from another of their last parts.
_SIDE_BY_SIDE = ("fused_projections", "fused_linears", "fused_rope_write")
Key = tuple[str, str, int]
_LISTED = 10
_NUMBERED = re.compile(r".*?\d+(?=[./]|$)")


class Run:
    def __init__(self, ops: Sequence[SemanticDispatch]) -> None:
        self.ops, self.producers = ops, producers(ops)

    def results(self) -> Iterator[tuple[Source, Key]]:
        for place, op in enumerate(self.ops):
            for slot, output in enumerate(op.outputs):
                maker = self.maker(Source(place, slot))
                name = maker.attributes.get("activation") or maker.contract.name
                if output and output.value and output.dtype in FLOATS and name not in _CASTS:
                    kind = str(name).removeprefix("quantized_")
                    yield Source(place, slot), (maker.scope, kind, output.layout.size)

    def maker(self, source: Source) -> SemanticDispatch:
        """The op, or the part of a fused one, that gives a result."""
        op = self.ops[source.op]
        parts = [part for part in op.parts if part.contract.name not in _CASTS] or [op]
        side_by_side = op.contract.name in _SIDE_BY_SIDE and len(parts) >= len(op.outputs)
        return parts[source.output - len(op.outputs) if side_by_side else -1]

    def axes(self, source: Source) -> list[int]:
        """A result's axes in its maker's order, which a fused write changes for its queries."""
        if (self.ops[source.op].contract.name, source.output) == ("fused_rope_write", 1):
            return [1, 0, 2]
        return list(range(len(_output(self, source).shape)))

    def ancestors(self, place: int, among: Collection[Source]) -> set[Source]:
        """The nearest results of those given that an op is computed from."""
        found, level = set(), {place}
        for _ in range(_DEEPEST):
            sources = {s for op in level for each in self.producers[op] for s in each}
            found |= {source for source in sources if source in among}
            level = {source.op for source in sources if source not in among}
        return found


def matched(a: Run, b: Run) -> dict[Source, Source]:
    """For each result of `a` that has a partner, that one."""
    waiting: dict[Key, deque[Source]] = defaultdict(deque)
    for source, key in b.results():
        waiting[key].append(source)
    pairs: dict[Source, Source] = {}
    taken: set[Source] = set()
    for source, key in a.results():
        if not waiting[key]:
            continue
        wanted = {pairs[earlier] for earlier in a.ancestors(source.op, pairs)}
        misfits = {
            c: len(b.ancestors(c.op, taken) ^ wanted) for c in islice(waiting[key], _CANDIDATES)
        }
        pairs[source] = partner = min(misfits, key=misfits.__getitem__)
        waiting[key].remove(partner)
        taken.add(partner)
    return pairs


def layer_of(scope: str) -> str:
    """The scope up to the first number in it."""
    return found[0] if (found := _NUMBERED.match(scope)) else scope


@dataclass(frozen=True)
class Row:
    """One result in both runs. Errors are norms of differences, over the norm of A's result."""

    op: SemanticDispatch  # in A
    other: SemanticDispatch
    scope: str
    error: float  # infinite where only one run has a NaN or an infinity
    cosine: float
    added: float  # NaN where the op has no reference

    @property
    def layer(self) -> str:
        return layer_of(self.scope)

    def document(self) -> dict[str, Any]:
        numbers = {key: text.number(getattr(self, key)) for key in ("error", "cosine", "added")}
        own = {"other": self.other.index, "scope": self.scope, "layer": self.layer}
        return text.reference(self.op) | own | numbers


@dataclass(frozen=True, repr=False)
class DriftReport:
    rows: list[Row]  # in A's order
    unmatched: tuple[int, int]  # the ops of each run that have no partner, casts among them

    def __repr__(self) -> str:
        return f"<DriftReport of {text.count(len(self.rows), 'result')}>"

    @property
    def layers(self) -> list[Row]:
        """The last result of each layer. An op outside all scopes is a layer of its own."""
        return [list(rows)[-1] for _, rows in groupby(self.rows, lambda r: r.layer or r.op.index)]

    @property
    def ranked(self) -> list[Row]:
        """Those that add any error, the most first."""
        return sorted((row for row in self.rows if row.added > 0), key=lambda row: -row.added)

    @property
    def worst(self) -> SemanticDispatch | None:
        """The op of A that adds the most error, or None if the runs are the same."""
        return next((row.op for row in self.ranked), None)

    def __str__(self) -> str:
        def line(row: Row, where: str, *numbers: str) -> tuple[object, ...]:
            names = map(text.printable, (row.op.contract.name, where))
            return row.op.index, row.other.index, *names, *numbers

        layers = [line(r, r.layer, f"{r.error:.3g}", f"{r.cosine:.7f}") for r in self.layers]
        ops = [line(r, r.scope, f"{r.added:.3g}", f"{r.error:.3g}") for r in self.ranked[:_LISTED]]
        alone = " and ".join(map("{:,} of {}".format, self.unmatched, "AB"))
        right = (0, 1, 4, 5)
        most = table(("A", "B", "op", "scope", "adds", "error"), ops, right)
        return "\n\n".join(
            [
                f"{text.count(len(self.rows), 'result')} compared. Ops with no partner: {alone}.\n"
                "An error is the norm of the difference, over the norm of A's result.",
                table(("A", "B", "last op", "layer", "error", "cosine"), layers, right),
                f"The ops that add the most:\n{most}" if ops else "No op adds any error.",
            ]
        )

    def document(self) -> dict[str, Any]:
        """The report as JSON values."""
        return {
            "rows": [row.document() for row in self.rows],
            "layers": [row.document() for row in self.layers],
            "worst": next((row.document() for row in self.ranked), None),
            "unmatched": self.unmatched,
        }


def drift(first: Log, second: Log) -> DriftReport:
    for name, log in zip("AB", (first, second), strict=True):
        if log.values != "all":
            raise ArgumentError(f'drift: {name} has no outputs; replay it, or record values="all"')
    a, b = Run(first.ops), Run(second.ops)
    pairs = matched(a, b)
    if not pairs:
        raise ArgumentError(
            "drift: no result of A has a partner in B; they must be runs of one model on inputs "
            "of one shape"
        )
    with np.errstate(all="ignore"):
        rows = [_Comparison(a, b, pairs).row(source) for source in pairs]
    paired = ({source.op for source in side} for side in (pairs, pairs.values()))
    alone_a, alone_b = (len(run.ops) - len(ops) for run, ops in zip((a, b), paired, strict=True))
    return DriftReport(rows, (alone_a, alone_b))


class _Comparison:
    def __init__(self, a: Run, b: Run, pairs: dict[Source, Source]) -> None:
        self._a, self._b, self._pairs = a, b, pairs
        self._known: dict[Source, Array] = {}

    def row(self, source: Source) -> Row:
        ours, theirs = _output(self._a, source).view().astype(np.float64), self._theirs(source)
        finite = np.isfinite(ours) & np.isfinite(theirs)
        parted = np.isfinite(ours) != np.isfinite(theirs)
        x, y = ours[finite], theirs[finite]
        scale = _norm(x) or _norm(y) or 1.0
        error = math.inf if parted.any() else _norm(y - x) / scale
        try:
            inherited = self._inherited(source, _DEEPEST) if error else np.zeros_like(ours)
            explained = np.isfinite(inherited)
            left = _norm((theirs - ours - inherited)[finite & explained]) / scale
            added = math.inf if (parted & explained).any() else left
        except (UnjudgedError, MemoryError):
            added = math.nan
        sizes = _norm(x) * _norm(y)
        cosine = min(float(x @ y) / sizes, 1.0) if sizes else float(not error)
        ops = self._a.ops[source.op], self._b.ops[self._pairs[source].op]
        return Row(*ops, self._a.maker(source).scope, error, cosine, added)

    def _theirs(self, source: Source) -> Array:
        partner, axes = self._pairs[source], self._a.axes(source)
        values = _output(self._b, partner).view().transpose(self._b.axes(partner))
        shape = [_output(self._a, source).shape[axis] for axis in axes]
        return values.astype(np.float64).reshape(shape).transpose(axes)

    def _inherited(self, source: Source, depth: int) -> Array:
        """How far A's reference for a result moves, when all that it comes from is B's."""
        op, writers = self._a.ops[source.op], self._a.producers[source.op]
        piece, inputs = judge.piece_of(op), []
        for operand, array, sources in zip(op.inputs, piece.inputs, writers, strict=True):
            given = operand and array is not None and operand.dtype in FLOATS and sources and depth
            inputs.append(
                self._as_in_b(operand, sources, depth - 1) if operand and given else array
            )
        if all(old is new for old, new in zip(piece.inputs, inputs, strict=True)):
            return np.zeros(_output(self._a, source).shape)
        old, new = (
            replace(piece, inputs=each).expect()[source.output] for each in (piece.inputs, inputs)
        )
        if old is None or new is None:
            raise UnjudgedError
        return np.asarray(new.value.astype(np.float64) - old.value)

    def _as_in_b(self, operand: Operand, sources: list[Source], depth: int) -> Array:
        """An input of A, which may be any view of several results."""
        written = [s for s in sources if _output(self._a, s).dtype == operand.dtype]
        layouts = [
            o.layout._replace(dtype=FLOAT32)
            for o in (operand, *(_output(self._a, s) for s in written))
        ]
        low, high = min(v.span[0] for v in layouts), max(v.span[1] for v in layouts)
        memory = np.zeros(high - low, np.float32)
        own, *views = (view.over(memory[view.span[0] - low :]) for view in layouts)
        own[...] = operand.view()
        for source, view in zip(written, views, strict=True):
            if source in self._pairs:
                view[...] = self._theirs(source)
                continue
            if source not in self._known:
                self._known[source] = _output(self._a, source).view() + self._inherited(
                    source, depth
                )
            view[...] = self._known[source]
        return own


def _output(run: Run, source: Source) -> Operand:
    output = run.ops[source.op].outputs[source.output]
    if output is None or not output.has_value:
        raise UnjudgedError
    return output


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values))

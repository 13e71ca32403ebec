"""`diff`: where two runs of one program part.

Rounding differences build up through a healthy network, so two outputs may be far apart and both
right. The runs part at the first op whose difference its own inputs do not explain.
"""

from dataclasses import asdict, dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from lapilli.base.tables import table
from lapilli.engine.contract import Expected, allowance, excess
from lapilli.engine.dtypes import FLOATS, Array
from lapilli.trace.analysis import judge, text
from lapilli.trace.analysis.axes import UnjudgedError, specs_of
from lapilli.trace.analysis.report import Report
from lapilli.trace.format import schema
from lapilli.trace.format.records import Log, SemanticDispatch

_GROWTH_ROWS = 16
_HOST_GROWTH = 64  # how far the host's own arithmetic may magnify a difference


@dataclass(frozen=True)
class Difference:
    """How far apart the outputs of one op are."""

    index: int
    largest: float  # infinite where only one run has a NaN or an infinity
    relative: float  # to the largest finite magnitude in either


@dataclass(frozen=True, repr=False)
class DiffReport(Report):
    """Its ops are the first trace's, except one that only the second has."""

    growth: list[Difference]  # for each op whose outputs differ at all
    other_kernels: dict[int, str]  # the second run's kernels, where they are not the first's
    other_types: bool  # the runs compute in different types, and so are meant to differ

    def __str__(self) -> str:
        parts = [f"{self._tally()}.\nCompared {self.judged}."]
        if op := self.first_failure:
            details = [*text.identify(op), ("B ran", self.other_kernels.get(op.index))]
            details.append(("because", self.reasons[op.index]))
            parts.append(text.block(f"The runs part at {op.title}", details))
        if self.failures and self.other_types:
            parts.append(
                "The runs compute in different types. `lapilli trace drift A B` compares such runs."
            )
        parts += self._later_failures()
        if self.growth:
            parts.append("How the difference grows:\n" + self._growth_table())
        elif self.ok:
            parts.append("The outputs that were compared are identical.")
        if self.other_kernels:
            parts.append(
                f"The runs chose other kernels at {text.count(len(self.other_kernels), 'op')}."
            )
        return "\n\n".join(parts + self._unchecked())

    def document(self) -> dict[str, Any]:
        """The report as JSON values."""
        growth = [{k: text.number(v) for k, v in asdict(step).items()} for step in self.growth]
        kernels = [{"index": index, "kernel": name} for index, name in self.other_kernels.items()]
        return self._document() | {
            "growth": growth,
            "other_kernels": kernels,
            "other_types": self.other_types,
        }

    def _growth_table(self) -> str:
        """The first difference, each one that doubles the largest so far, and the last."""
        ops = {op.index: op for op in self.passed + self.failures + self.unchecked}
        steps = [self.growth[0]]
        for step in self.growth[1:-1]:
            if step.relative > 2 * steps[-1].relative:
                steps.append(step)
        rows = [
            (
                step.index,
                text.printable(ops[step.index].contract.name),
                text.printable(ops[step.index].scope),
                f"{step.largest:.3g}",
                f"{step.relative:.3g}",
                "other kernel" if step.index in self.other_kernels else "",
            )
            for step in steps[:_GROWTH_ROWS] + self.growth[1:][-1:]
        ]
        return table(("#", "op", "scope", "largest", "relative", ""), rows, right=(0, 3, 4))


def diff(first: Log, second: Log) -> DiffReport:
    judged = f"A ({_whose(first)}) with B ({_whose(second)})"
    report = DiffReport([], [], [], {}, judged, [], {}, _types(first) != _types(second))
    computed: set[int] = set()  # the first run's storages that some op has written
    for a, b in zip_longest(first.ops, second.ops):
        if mismatch := _mismatch(a, b):
            report.failures.append(a or b)
            report.reasons[(a or b).index] = mismatch
            for later in first.ops[(a or b).index + 1 :]:
                report.unchecked.append(later)
                report.reasons[later.index] = "the runs made other calls before it"
            break
        if _lowering_key(a) != _lowering_key(b):
            report.other_kernels[a.index] = text.kernels(b)
        try:
            reason = _compare(a, b, computed, report.growth)
            (report.failures if reason else report.passed).append(a)
        except UnjudgedError as why:
            reason = str(why)
            report.unchecked.append(a)
        if reason:
            report.reasons[a.index] = reason
        computed.update(output.storage for output in filter(None, a.outputs))
    return report


def _types(log: Log) -> set[str]:
    operands = (o for op in log.ops for o in filter(None, op.inputs + op.outputs))
    formats = (part.attributes.get("format") for op in log.ops for part in (op, *op.parts))
    return {o.dtype.name for o in operands if o.dtype in FLOATS} | set(
        map(str, filter(None, formats))
    )


def _whose(log: Log) -> str:
    return f"{'a replay' if log.replayed else 'recorded'} on {text.machines(log)}"


def _lowering_key(op: SemanticDispatch) -> tuple[Any, ...]:
    return dict(op.lowering.choices), {dispatch.kernel for dispatch in op.lowering.dispatches}


def _mismatch(a: SemanticDispatch | None, b: SemanticDispatch | None) -> str | None:
    if a is None or b is None:
        return f"{'A' if a is None else 'B'} ends before it"

    def key(op: SemanticDispatch) -> tuple[Any, ...]:
        specs = specs_of(op.inputs), specs_of(op.outputs)
        return op.contract[:2], specs, schema.encode_attributes(op.lowering.attributes)

    if key(a) == key(b):
        return None
    return f"B calls {b.contract.name}: {text.signature(b)} {text.pairs(b.attributes)}".rstrip()


def _compare(
    a: SemanticDispatch, b: SemanticDispatch, computed: set[int], growth: list[Difference]
) -> str | None:
    """Why the runs part at this op, if they do."""
    if not judge.has_values(a.outputs + b.outputs):
        raise UnjudgedError("the values of its outputs were not recorded")
    ours, theirs = judge.arrays_of(a.outputs), judge.arrays_of(b.outputs)
    pairs = [
        (index, x, y)
        for index, (x, y) in enumerate(zip(ours, theirs, strict=True))
        if x is not None and y is not None and _gap(x, y).any()
    ]
    if not pairs:
        return None
    given = _given_differently(a, b, computed, growth)
    growth.append(max((_difference(a.index, x, y) for _, x, y in pairs), key=lambda d: d.relative))
    expected = [judge.piece_of(op).expect() for op in (a, b)]
    for index, x, y in pairs:
        ex, ey = expected[0][index], expected[1][index]
        if ex is None or ey is None:
            continue
        wrong = [excess(x, ex) > 1, excess(y, ey) > 1]
        parted = _beyond_bounds(x, y, ex, ey, explain=not given)
        if not given:  # two outputs within their bounds cannot be further apart than that explains
            parted &= wrong[0] | wrong[1]
        if parted.any():
            flat = np.where(parted, _gap(x, y), -1).argmax()
            place = tuple(map(int, np.unravel_index(flat, x.shape)))
            blamed = " and ".join(run for run, bad in zip("AB", wrong, strict=True) if bad[place])
            return (
                f"output {index} at {list(place)} is {float(x[place]):.9g} in A and "
                f"{float(y[place]):.9g} in B; {given or f'the contract is broken in {blamed}'}"
            )
    return None


def _given_differently(
    a: SemanticDispatch, b: SemanticDispatch, computed: set[int], growth: list[Difference]
) -> str | None:
    """What the program itself gave the two calls that is not the same, if anything.

    An upload that differs no more than earlier results did may be made from one of those.
    """
    if schema.encode_attributes(a.scalars) != schema.encode_attributes(b.scalars):
        return f"B was called with {text.pairs(dict(b.scalars))}"
    for index, (x, y) in enumerate(zip(a.inputs, b.inputs, strict=True)):
        uploaded = x and y and x.storage not in computed and judge.has_values((x, y))
        if not (x and y and uploaded and x.layout.size):
            continue
        own = _difference(index, x.view(), y.view())
        inherited = any(
            own.largest <= step.largest < np.inf or own.relative <= _HOST_GROWTH * step.relative < 1
            for step in growth
        )
        if own.largest and not inherited:
            return f"the runs were given other values for input {index}"
    return None


def _beyond_bounds(x: Array, y: Array, ex: Expected, ey: Expected, *, explain: bool) -> Array:
    """Where x and y are further apart than both bounds, less what their references differ by."""
    with np.errstate(all="ignore"):
        apart = x.astype(np.float64) - y.astype(np.float64)
        if explain:
            apart -= ex.value.astype(np.float64) - ey.value.astype(np.float64)
        within = np.abs(apart) <= allowance(ex, x.dtype) + allowance(ey, y.dtype)
    gap = _gap(x, y)
    return np.asarray((gap > 0) & (~within | np.isinf(gap)))


def _gap(x: Array, y: Array) -> Array:
    with np.errstate(all="ignore"):
        x, y = x.astype(np.float64), y.astype(np.float64)
        same = (x == y) | (np.isnan(x) & np.isnan(y))
        return np.where(same, 0.0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))


def _difference(index: int, x: Array, y: Array) -> Difference:
    largest = float(_gap(x, y).max())
    with np.errstate(all="ignore"):
        sizes = [np.abs(np.nan_to_num(v.astype(np.float64), posinf=0, neginf=0)) for v in (x, y)]
    return Difference(index, largest, largest / (max(float(size.max()) for size in sizes) or 1.0))

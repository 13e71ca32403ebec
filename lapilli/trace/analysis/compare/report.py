"""What `compare` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from lapilli.base.tables import table
from lapilli.trace.analysis import text
from lapilli.trace.analysis.scopes import layer_of
from lapilli.trace.format.records import SemanticDispatch

_LISTED = 8


@dataclass(frozen=True, repr=False)
class Row:
    """A module's result, or a value that a module's own code hands to a child and that is wrong.

    Errors are norms of differences, over the norm of the reference's value.
    """

    scope: str  # the module's path as the trace spells it, with dots; "" is the root
    path: str  # the same in the reference
    call: int  # counted from 0, among the calls of the module that the value belongs to
    value: str  # which value this is, in words
    op: SemanticDispatch  # that computed it
    steps: Sequence[SemanticDispatch]  # the ops since the last values that were compared
    source: str
    error: float
    added: float  # what is left when the steps start from the reference's values
    allowed: float  # how much of that rounding and quantisation can explain
    failed: bool
    hint: str = ""
    note: str = ""  # says so if rows were passed over, or if the axes are in another order

    def __repr__(self) -> str:
        return f"<Row {self.label}: {'fails' if self.failed else 'agrees'}, error {self.error:.3g}>"

    @property
    def label(self) -> str:
        return name_of(self.scope, self.call if self.value.startswith("its result") else 0)

    @property
    def layer(self) -> str:
        return layer_of(self.scope)

    def document(self) -> dict[str, Any]:
        numbers = {key: text.number(getattr(self, key)) for key in ("error", "added", "allowed")}
        keys = (
            "scope",
            "path",
            "call",
            "label",
            "layer",
            "value",
            "source",
            "failed",
            "hint",
            "note",
        )
        return text.reference(self.op) | {key: getattr(self, key) for key in keys} | numbers


@dataclass(frozen=True, repr=False)
class CompareReport:
    rows: list[Row]  # in the order of the trace, and so each child before its parent
    unpaired: list[str]  # the reference's modules and results that the trace has nothing for
    unpaired_scopes: list[str]  # the trace's scopes that lie in no module of the reference
    notes: list[str]
    is_complete: bool = True  # whether the recording went on to the end of its program
    idle: list[str] = field(default_factory=list)  # unpaired modules that return their input
    is_ambiguous: bool = False  # whether ops after the root's result may belong to the model

    def __repr__(self) -> str:
        return f"<CompareReport: {self._tally()}>"

    def __bool__(self) -> bool:
        return self.ok

    @property
    def ok(self) -> bool:
        """Something was paired, no module failed, and the trace shows the model to its end."""
        return bool(self.rows) and not self.failures and self.is_complete and not self.is_ambiguous

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.rows if row.failed]

    @property
    def first_failure(self) -> Row | None:
        """The first innermost module whose difference its inputs do not explain."""
        return next(iter(self.failures), None)

    @property
    def layers(self) -> list[Row]:
        """For each layer, its first row that fails or else its last. See `scopes.layer_of`."""
        groups = (list(rows) for _, rows in groupby(self.rows, lambda row: row.layer))
        return [next((row for row in rows if row.failed), rows[-1]) for rows in groups]

    def __str__(self) -> str:
        parts = [self._heading(), *map(text.printable, self.notes)]
        if later := self.failures[1:]:
            parts.append(_listed("Also differing", [_with_value(row) for row in later]))
        if self.rows:
            parts.append(self._table())
        if other := [row.label for row in self.rows if row.hint and not row.failed]:
            parts.append(_listed("In another form, which later ops make up for", other))
        if self.unpaired:
            parts.append(_listed("No partner in the trace", self.unpaired))
        if self.unpaired_scopes:
            parts.append(_listed("No partner in the reference", self.unpaired_scopes))
        if self.idle:
            parts.append(_listed("Not compared, since they return their input", self.idle))
        return "\n\n".join(parts)

    def document(self) -> dict[str, Any]:
        """The report as JSON values."""
        return {
            "ok": self.ok,
            "is_ambiguous": self.is_ambiguous,
            "first_failure": self.first_failure and self.first_failure.document(),
            "rows": [row.document() for row in self.rows],
            "layers": [row.document() for row in self.layers],
            "unpaired": self.unpaired,
            "unpaired_scopes": self.unpaired_scopes,
            "idle": self.idle,
            "notes": self.notes,
        }

    def _tally(self) -> str:
        failed = len(self.failures)
        return (
            f"{len(self.rows) - failed:,} agree, {failed:,} differ, {len(self.unpaired):,} unpaired"
        )

    def _heading(self) -> str:
        if not self.rows:
            return "Nothing was compared: no module of the reference has a partner in the trace."
        if self.is_ambiguous and not self.failures:
            return f"There is no verdict, since the model's result is not known ({self._tally()})."
        if (row := self.first_failure) is None:
            return f"No module differs by more than rounding explains ({self._tally()})."
        steps = [f"{op.contract.name} at {op.source}" for op in row.steps]
        amounts = (
            f"{row.added:.3g} on the reference's inputs, and rounding explains {row.allowed:.2g}"
        )
        details = [
            ("source", row.source),
            ("value", f"{row.value}, from op {row.op.index}"),
            ("steps", _listed("", list(dict.fromkeys(steps))) if len(steps) > 1 else ""),
            ("error", amounts if math.isfinite(row.added) else ""),
            ("layout", row.note),
            ("hint", row.hint),
        ]
        return text.block(f"The first module that differs is {row.label}.", details)

    def _table(self) -> str:
        lines = [
            (
                text.printable(row.label if row.value == "its result" else _with_value(row)),
                *(f"{number:.2e}" for number in (row.error, row.added, row.allowed)),
                " ".join(filter(None, ["differs" * row.failed, row.note and f"({row.note})"])),
            )
            for row in self.layers
        ]
        return (
            "An error is the norm of the difference, over the norm of the reference's value.\n"
            + table(("module", "error", "added", "allowed", ""), lines, (1, 2, 3))
        )


def name_of(path: str, call: int = 0) -> str:
    return (path or "the root module") + (f" (call {call + 1})" if call else "")


def _with_value(row: Row) -> str:
    return f"{row.label} ({row.value})"


def _listed(title: str, names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return text.printable(f"{title}: " * bool(title) + ", ".join(names[:_LISTED]) + more)

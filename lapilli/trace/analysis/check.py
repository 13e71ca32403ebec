"""`check`: each op against its contract on its own inputs, to blame an error where it starts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lapilli.trace.analysis import judge, text
from lapilli.trace.analysis.judge import Comparison, Worst
from lapilli.trace.analysis.report import Report
from lapilli.trace.format.records import Log, SemanticDispatch

Visitor = Callable[[SemanticDispatch, Sequence[Comparison]], None]


@dataclass(frozen=True, repr=False)
class CheckReport(Report):
    worst: dict[int, Worst]  # by the index of each op that was judged and has elements
    first_nonfinite: SemanticDispatch | None  # the first to make NaN or infinity of finite inputs
    replayed: bool
    remarks: list[str]

    def __str__(self) -> str:
        parts = [f"{self._tally()}.\nJudged {self.judged}."]
        if op := self.first_failure:
            details = [*text.identify(op), ("worst", self.worst[op.index])]
            details.append(("bound", op.contract.bound))
            parts.append(text.block(f"First failure: {op.title}", details))
        parts += self._later_failures()
        if op := self.first_nonfinite:
            allowed = "" if op in self.failures else ", as its contract allows"
            title = f"First NaN or infinity from finite inputs{allowed}: {op.title}"
            parts.append(text.block(title, [("source", op.source)]))
        return "\n\n".join(parts + self._unchecked() + self.remarks)

    def document(self) -> dict[str, Any]:
        """The report as JSON values."""
        document = self._document()
        for failure in document["failures"]:
            worst = asdict(self.worst[failure["index"]])
            failure["worst"] = {
                name: text.number(value) if isinstance(value, float) else value
                for name, value in worst.items()
            }
        nonfinite = self.first_nonfinite and text.reference(self.first_nonfinite)
        extra = {"replayed": self.replayed, "first_nonfinite": nonfinite, "remarks": self.remarks}
        return document | extra


def check(log: Log, visit: Visitor | None = None) -> CheckReport:
    """`visit` sees each op with the comparisons of its outputs, which are then dropped."""
    passed, failures, unchecked = [], [], []
    reasons, worst, nonfinite = {}, {}, None
    for op in log.ops:
        try:
            comparisons = judge.judge(op)
        except judge.UnjudgedError as why:
            comparisons, reasons[op.index] = [], str(why)
            unchecked.append(op)
        else:
            if farthest := judge.worst_of(comparisons):
                worst[op.index] = farthest.worst
            if farthest and farthest.fails:
                reasons[op.index] = str(worst[op.index])
                failures.append(op)
            else:
                passed.append(op)
        if nonfinite is None and _makes_nonfinite(op, comparisons):
            nonfinite = op
        if visit:
            visit(op, comparisons)
    whose = "a replay's outputs" if log.replayed else "the recorded outputs"
    judged = f"{whose}, from {text.machines(log)}"
    remarks = text.remarks(log)
    return CheckReport(
        passed, failures, unchecked, reasons, judged, worst, nonfinite, log.replayed, remarks
    )


def _makes_nonfinite(op: SemanticDispatch, comparisons: Sequence[Comparison]) -> bool:
    if not judge.has_values(op.inputs):
        return False
    if judge.all_finite([c.actual for c in comparisons] or judge.arrays_of(op.outputs)):
        return False
    numbers = [value for value in op.scalars.values() if isinstance(value, float)]
    return all(map(math.isfinite, numbers)) and judge.all_finite(judge.arrays_of(op.inputs))

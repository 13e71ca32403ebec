"""`check`: each op against its contract on its own inputs, to blame an error where it starts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from lapilli.trace.analysis import judge, text
from lapilli.trace.analysis.axes import Arrays, UnjudgedError
from lapilli.trace.analysis.judge import Verdict, Worst
from lapilli.trace.analysis.nonfinite import Held, Origin, Spread, paragraphs
from lapilli.trace.analysis.precision import Imprecision
from lapilli.trace.analysis.report import Report
from lapilli.trace.format.container import Ending
from lapilli.trace.format.records import Log, SemanticDispatch

Visitor = Callable[[SemanticDispatch, Verdict, Arrays], None]


@dataclass(frozen=True, repr=False)
class CheckReport(Report):
    worst: dict[int, Worst]  # by the index of each op that was judged and has elements
    imprecise: dict[int, Imprecision]  # by the index of each that is less precise than it declares
    origins: list[Origin]
    held: list[Held]
    replayed: bool
    stopped: bool  # the recording ended before its program did
    remarks: list[str]

    @property
    def ok(self) -> bool:
        """No op failed, not every op went unchecked, and the recording was not cut off."""
        return super().ok and not self.stopped

    @property
    def non_finite(self) -> list[SemanticDispatch]:
        """Every op where a NaN or an infinity begins, those first whose own reaches a result."""
        return [origin.op for origin in self.origins]

    @property
    def first_nonfinite(self) -> SemanticDispatch | None:
        """The earliest to make one of finite inputs."""
        found = (origin.op for origin in self.origins if origin.beginning.from_finite)
        return min(found, key=lambda op: op.index, default=None)

    def __str__(self) -> str:
        rest = ", and the rest of the run was not recorded" * self.stopped
        parts = [f"{self._tally()}{rest}.\nJudged {self.judged}."]
        if op := self.first_failure:
            details = [*text.identify(op), ("overall", self.imprecise.get(op.index))]
            details += [("worst", self.worst[op.index]), ("bound", op.contract.bound)]
            parts.append(text.block(f"First failure: {op.title}", details))
        parts += self._later_failures() + paragraphs(self.origins, self.held, self.failures)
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
            lower = self.imprecise.get(failure["index"])
            failure["resembles"] = lower and lower.resembles
        return document | {
            "replayed": self.replayed,
            "stopped": self.stopped,
            "first_nonfinite": self.first_nonfinite and text.reference(self.first_nonfinite),
            "non_finite": [origin.document() for origin in self.origins],
            "non_finite_inputs": [
                text.reference(op) | {"input": slot, **found._asdict()}
                for op, slot, found in self.held
            ],
            "remarks": self.remarks,
        }


def check(log: Log, visit: Visitor | None = None) -> CheckReport:
    """`visit` sees each op with its verdict and its outputs, which are then dropped."""
    passed: list[SemanticDispatch] = []
    failures: list[SemanticDispatch] = []
    unchecked = []
    reasons: dict[int, str] = {}
    worst: dict[int, Worst] = {}
    imprecise: dict[int, Imprecision] = {}
    followed = Spread(log.ops)
    for place, op in enumerate(log.ops):
        try:
            verdict = judge.judge(op)
        except UnjudgedError as why:
            verdict, reasons[op.index] = Verdict(), str(why)
            unchecked.append(op)
            with suppress(UnjudgedError):
                verdict.beginning = judge.beginning_without_contract(op)
        else:
            worst |= {op.index: verdict.worst} if verdict.worst else {}
            imprecise |= {op.index: verdict.imprecision} if verdict.imprecision else {}
            reasons |= {op.index: verdict.fault} if verdict.fault else {}
            (failures if verdict.fault else passed).append(op)
        with suppress(UnjudgedError):
            _follow(op, place, verdict, followed, visit)
    whose = "a replay's outputs" if log.replayed else "the recorded outputs"
    return CheckReport(
        *(passed, failures, unchecked, reasons, f"{whose}, from {text.machines(log)}"),
        *(worst, imprecise, followed.origins(), followed.held),
        *(log.replayed, log.ending == Ending.STOPPED, text.remarks(log)),
    )


def _follow(
    op: SemanticDispatch,
    place: int,
    verdict: Verdict,
    followed: Spread,
    visit: Visitor | None,
) -> None:
    outputs = judge.arrays_of(op.outputs)
    followed.take(place, judge.arrays_of(op.inputs), outputs, verdict.beginning)
    if visit:
        visit(op, verdict, outputs)

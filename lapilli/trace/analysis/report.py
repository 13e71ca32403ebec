"""What the reports of `check` and `diff` have in common."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from lapilli.trace.analysis import text
from lapilli.trace.format.records import SemanticDispatch

_LISTED = 8


@dataclass(frozen=True, repr=False)
class Report:
    passed: list[SemanticDispatch]
    failures: list[SemanticDispatch]
    unchecked: list[SemanticDispatch]
    reasons: dict[int, str]  # by the index of each op that failed or is unchecked
    judged: str  # whose outputs, in words

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._tally()}>"

    def __bool__(self) -> bool:
        return self.ok

    @property
    def ok(self) -> bool:
        """No op failed, and not every op went unchecked."""
        return not self.failures and bool(self.passed or not self.unchecked)

    @property
    def first_failure(self) -> SemanticDispatch | None:
        return self.failures[0] if self.failures else None

    def _tally(self) -> str:
        passed, failed, unchecked = map(len, (self.passed, self.failures, self.unchecked))
        return f"{passed:,} passed, {failed:,} failed, {unchecked:,} unchecked"

    def _later_failures(self) -> list[str]:
        later = [text.printable(f"  {op.title}") for op in self.failures[1 : _LISTED + 1]]
        if len(self.failures) > _LISTED + 1:
            later.append(f"  and {len(self.failures) - _LISTED - 1:,} more")
        return ["\n".join(["Also failing:", *later])] if later else []

    def _unchecked(self) -> list[str]:
        groups = defaultdict(list)
        for op in self.unchecked:
            groups[self.reasons[op.index]].append(str(op.index))
        return [
            text.printable(
                f"Unchecked, as {reason}: op {', '.join(indices[:_LISTED])}"
                + (f" and {len(indices) - _LISTED:,} more" if len(indices) > _LISTED else "")
            )
            for reason, indices in groups.items()
        ]

    def _document(self) -> dict[str, Any]:
        def entries(ops: list[SemanticDispatch]) -> list[dict[str, Any]]:
            return [{**text.reference(op), "reason": self.reasons[op.index]} for op in ops]

        failures = entries(self.failures)
        return {
            "ok": self.ok,
            "judged": self.judged,
            "passed": len(self.passed),
            "first_failure": failures[0] if failures else None,
            "failures": failures,
            "unchecked": entries(self.unchecked),
        }

"""Sorts the reference's calls that have no partner: harmless ones, and those that a port lacks.

A module without a partner may be renamed, fused or folded into another. That is settled by the next
value that is compared, which differs if the module was really left out. So the port is only known
to lack what comes after the last value that was compared.
"""

from collections.abc import Collection

import numpy as np

from lapilli.trace.analysis.compare.pairing import Pair, Pairing
from lapilli.trace.analysis.compare.paths import lineage
from lapilli.trace.analysis.compare.patterns import is_dropout
from lapilli.trace.analysis.compare.reference import Call, Reference, is_floating


class Omissions:
    def __init__(self, pairing: Pairing, reference: Reference) -> None:
        self._pairing, self._reference = pairing, reference
        self.idle: list[tuple[Call, int]] = []  # They return their input, as dropout may.
        self.others: list[tuple[Call, int]] = []
        for call, slot in pairing.unpaired:
            (self.idle if self._is_idle(call, slot) else self.others).append((call, slot))

    def never_computed(self) -> tuple[Call, int] | None:
        """Return the call and the slot of the reference's final result, if it has no partner.

        That is the root's first result. In a reference without the root it is the last module's.
        """
        calls = [call for call in self._reference.calls if call.outputs]
        idle = {call for call, _ in self.idle}
        finals = [c for c in calls if not c.path] or [c for c in calls if c not in idle]
        if not finals:
            return None
        final = finals[-1]
        first = next((s for s, array in enumerate(final.outputs) if is_floating(array)), 0)
        return (final, first) if (final, first) in self._pairing.unpaired else None

    def inside(self, path: str) -> list[str]:
        """Return the outermost modules in this one that do something and have no partner."""
        paired = {pair.call.path for pair in self._pairing.pairs}
        alone = dict.fromkeys(call.path for call, _ in self.others if call.path not in paired)
        return [each for each in alone if self._owner(each, alone, paired) == path]

    def source_of(self, pair: Pair) -> str:
        """Name a module that gave this value in the reference, and that ours does not have."""
        for call in self._skipped_before(pair):
            if any(np.array_equal(result, pair.theirs) for result in call.outputs):
                return f"In the reference it comes from {call.path}, which has no op in the trace."
        return ""

    def dropout_before(self, pair: Pair) -> str:
        """Name a dropout that the blamed module ran in the reference, and that ours did not."""
        for call in self._skipped_before(pair):
            is_child = call.caller == pair.blamed and call.inputs
            if is_child and is_dropout(call.inputs[0], call.outputs[0], self._reference.rounding):
                return (
                    f"The reference's {call.path} is a dropout in training; call eval() on the "
                    "reference."
                )
        return ""

    def _skipped_before(self, pair: Pair) -> list[Call]:
        """Return the calls without a partner that had finished before this value was there."""
        paired = {each.call for each in self._pairing.pairs}
        alone = {call for call, _ in self.others} - paired
        return [call for call in self._reference.calls[: int(pair.order[0])] if call in alone]

    @staticmethod
    def _owner(path: str, alone: Collection[str], paired: Collection[str]) -> str | None:
        """Return the nearest paired ancestor, or None if an unpaired one comes before it."""
        for ancestor in lineage(path)[1:]:
            if not ancestor or ancestor in paired:
                return ancestor
            if ancestor in alone:
                break
        return None

    def _is_idle(self, call: Call, slot: int) -> bool:
        """Without inputs in the reference, a call is idle if it repeats a result that is paired."""
        sources = call.inputs[:1]
        if not self._reference.is_ordered:
            parents = lineage(call.path)  # These may just hand its result on.
            sources = [p.theirs for p in self._pairing.pairs if p.call.path not in parents]
        result = call.outputs[slot]
        return bool(call.path) and any(
            x.size == result.size and np.array_equal(x.ravel(), result.ravel()) for x in sources
        )

"""Judges each pair, in the order of the trace, and then pins the reference's value in its place.

A child's input is judged before the child, so a parent's own code is blamed on the parent. A
difference that later ops make up for is no fault: two ports may order a projection's rows
differently, or end a module at different points. It shows when a later value agrees as it was
recorded, but no longer does once the earlier one is replaced by the reference's. Nothing makes up
for a result of the root.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile

import numpy as np

from lapilli.base.errors import ArgumentError
from lapilli.engine.dtypes import Array
from lapilli.trace.analysis import judge, text
from lapilli.trace.analysis.axes import UnjudgedError
from lapilli.trace.analysis.compare import hints
from lapilli.trace.analysis.compare.dataflow import Dataflow, View
from lapilli.trace.analysis.compare.layouts import Arrangement, distance
from lapilli.trace.analysis.compare.omissions import Omissions
from lapilli.trace.analysis.compare.pairing import Pair, Pairing
from lapilli.trace.analysis.compare.paths import lineage
from lapilli.trace.analysis.compare.reference import ROUNDING, Call, Reference
from lapilli.trace.analysis.compare.report import CompareReport, Row, name_of
from lapilli.trace.analysis.compare.simulation import Segment, Simulation, Variation
from lapilli.trace.analysis.scopes import module_path
from lapilli.trace.format.container import Ending
from lapilli.trace.format.records import Log, SemanticDispatch

_MARGIN = 3.0  # over the measured effect of rounding
_LEAST_ALLOWED = 8 * ROUNDING["float32"]
# One random trial measures the noise of many elements well, but not that of a few.
_FEW_ELEMENTS, _TRIALS_FOR_FEW, _TRIALS = 256, 12, 3
_MOST_HINTED = 4  # failures; a hint takes many trials
_MOST_RESIDUALS = 32  # of the latest values that were compared
_MOST_DISCARDED = 4
_SAME_RESULT = 0.1  # Quantised weights leave less, and unrelated values are 1.4 apart.


@dataclass(eq=False)
class _Verdict:
    pair: Pair
    segment: Segment = field(default_factory=Segment)
    error: float = math.inf
    added: float = math.inf
    allowed: float = _LEAST_ALLOWED
    failed: bool = True
    hint: str = ""
    note: str = ""


def compare(log: Log, reference: Reference) -> CompareReport:
    if log.ops and log.values != "all":
        raise ArgumentError('compare: the trace has no values; record it with values="all"')
    if log.is_narrowed:  # It need not reach the root's result.
        reference = replace(reference, calls=[call for call in reference.calls if call.path])
    with np.errstate(all="ignore"):
        return _Comparison(log, reference).report()


def _names(results: Sequence[tuple[Call, int]]) -> list[str]:
    return [
        name_of(call.path, call.number) + (f" (result {slot})" if slot else "")
        for call, slot in results
    ]


def _value_name(pair: Pair) -> str:
    kind = "input" if pair.is_input else "result"
    return f"the {kind} of {name_of(pair.call.path, pair.call.number)}"


class _Comparison:
    def __init__(self, log: Log, reference: Reference) -> None:
        self._log, self._reference = log, reference
        self._flow = Dataflow(log.ops, log.returns)
        self._simulation = Simulation(self._flow, reference.rounding)
        self._pairing = Pairing(self._simulation, reference)
        self._omissions = Omissions(self._pairing, reference)
        self._verdicts: list[_Verdict] = []
        self._misshapen: list[_Verdict] = []
        for pair in self._pairing.in_order():
            self._judge(_Verdict(self._likeliest(pair) if pair.alternatives else pair))

    def report(self) -> CompareReport:
        rows = [self._row(each) for each in self._verdicts if each.failed or not each.pair.is_input]
        is_complete = self._log.ending != Ending.STOPPED
        is_whole = is_complete and not self._log.is_narrowed
        if rows and is_whole and (missing := self._omissions.never_computed()):
            rows.append(self._row_of_missing(missing[0], rows[-1]))
        unpaired, idle = _names(self._omissions.others), _names(self._omissions.idle)
        scopes = dict.fromkeys(op.scope for op in self._flow.ops if op.scope)
        alone = [scope for scope in scopes if not any(self._pairing.paths.modules_around(scope))]
        doubt = self._doubt_about_the_end()
        notes = [*self._notes(), *filter(None, [doubt])]
        return CompareReport(rows, unpaired, alone, notes, is_complete, idle, bool(doubt))

    def _likeliest(self, pair: Pair) -> Pair:
        """Choose among the alternatives now, when no earlier fault hides which one is meant."""

        def apart(view: View) -> float:
            best = self._simulation.nearest(
                self._simulation.compute(view, Variation())[0], pair.theirs
            )
            return best[0] if best else math.inf

        view = min([pair.view, *reversed(pair.alternatives)], key=apart)  # the last of equals
        return replace(pair, view=view, place=view.place)

    def _judge(self, verdict: _Verdict) -> None:
        pair, simulation = verdict.pair, self._simulation
        computed, verdict.segment = simulation.compute(pair.view, Variation())
        if (best := self._simulation.nearest(computed, pair.theirs)) is None:
            if not pair.is_input:
                shapes = list(computed.shape), list(pair.theirs.shape)
                verdict.hint = "Ours has the shape {}, and the reference's {}.".format(*shapes)
                verdict.hint = self._swap(pair, computed) or verdict.hint
                self._verdicts.append(verdict)
                self._misshapen.append(verdict)
            return
        verdict.added, fit = best
        verdict.error = distance(fit.of(simulation.recorded(pair.view)), fit.expected)
        self._measure(verdict, computed, fit, Variation())
        if verdict.failed and (acquittal := self._without_other_forms(verdict)):
            verdict, computed, fit = acquittal
        if not verdict.failed:
            self._acquit_misshapen(verdict.segment)
            if fault := self._fault_of_an_op(verdict):
                verdict.failed, verdict.added, verdict.hint = True, verdict.error, fault
        elif sum(each.failed for each in self._verdicts) < _MOST_HINTED:
            verdict.hint = self._swap(pair, computed) or self._hint(verdict, fit)
        verdict.note = fit.note
        simulation.pin(verdict, pair.view, computed, fit)
        self._verdicts.append(verdict)

    def _measure(
        self, verdict: _Verdict, computed: Array, fit: Arrangement, variation: Variation
    ) -> None:
        """Set how much error rounding can explain, and whether the verdict has more."""
        verdict.allowed = _LEAST_ALLOWED
        if verdict.added > _LEAST_ALLOWED:
            view = verdict.pair.view
            plain = fit.of(computed).astype(np.float64)
            for seed in range(_TRIALS_FOR_FEW if plain.size < _FEW_ELEMENTS else _TRIALS):
                noisy = fit.of(self._simulation.compute(view, replace(variation, seed=seed))[0])
                noise = distance(np.nan_to_num(noisy - plain) + fit.expected, fit.expected)
                noise = min(noise, distance(noisy, plain))  # Ours may be far too large.
                if math.isfinite(noise):
                    verdict.allowed = max(verdict.allowed, _MARGIN * noise)
                if verdict.added <= verdict.allowed:
                    break
        verdict.failed = verdict.added > verdict.allowed

    def _without_other_forms(self, verdict: _Verdict) -> tuple[_Verdict, Array, Arrangement] | None:
        """If a value agrees without the pins that moved ours far, acquit those and drop them.

        It returns the value's new verdict, and how the value was then computed and arranged.
        """
        simulation, view, ignored = self._simulation, verdict.pair.view, set[_Verdict]()
        recorded = self._simulation.nearest(simulation.recorded(view), verdict.pair.theirs)
        if recorded is None or not recorded[0] < verdict.added / 2:
            return None
        error, fit = recorded
        while far := {v for v in simulation.segment(view, ignored).owners if v.error > 2 * error}:
            ignored |= far
        if not ignored:
            return None
        swapped = {each.pair.call for each in ignored if each.pair.is_misplaced}
        ignored |= {v for v in self._verdicts if v.pair.is_misplaced and v.pair.call in swapped}
        computed, segment = simulation.compute(view, Variation(ignored))
        trial = _Verdict(verdict.pair, segment, error, distance(fit.of(computed), fit.expected))
        self._measure(trial, computed, fit, Variation(ignored))
        if trial.failed:
            return None
        simulation.unpin(ignored)
        for earlier in (each for each in ignored if each.failed and not each.pair.is_roots_result):
            earlier.failed, earlier.hint = False, earlier.hint or "Ours has another form."
        return trial, computed, fit

    def _acquit_misshapen(self, segment: Segment) -> None:
        for verdict in self._misshapen:
            if verdict.pair.place in segment.places and not verdict.pair.is_roots_result:
                verdict.failed = False

    def _fault_of_an_op(self, verdict: _Verdict) -> str:
        """Why the device's result is far from the reference, though the contracts' is not."""
        inherited = max((earlier.error for earlier in verdict.segment.owners), default=0.0)
        if not verdict.error > verdict.allowed + 2 * inherited:
            return ""
        for op in dict.fromkeys(self._flow.recorded[place] for place in verdict.segment.places):
            try:
                judged = judge.judge(op)
            except UnjudgedError:
                continue
            if judged.fault:
                return f"The {op.title} breaks its contract: {judged.fault}."
            if judged.beginning and not judged.beginning.is_mask and math.isinf(verdict.error):
                return f"A NaN or an infinity begins in {op.title}, whose type is too narrow."
        return ""

    def _swap(self, pair: Pair, computed: Array) -> str:
        """Name the other result of the reference that ours returns in this one's place."""
        for slot, theirs in enumerate(pair.call.outputs if pair.is_misplaced else ()):
            best = self._simulation.nearest(computed, theirs)
            if slot != pair.slot and best and best[0] < _SAME_RESULT:
                found, expected = pair.call.name(slot), pair.call.name(pair.slot)
                return (
                    f"The results are swapped: ours has the reference's result {found} in the "
                    f"place of its result {expected}."
                )
        return ""

    def _discarded(self, pair: Pair) -> list[View]:
        """Return the last values of a result's size that its module computed and nothing read."""
        places = (p for p in range(pair.end, -1, -1) if self._lies_in(p, pair.call.path))
        sources = (s for p in places for s in self._flow.results(p) if not self._flow.readers[s])
        views = (self._flow.result(s) for s in sources if s not in pair.view.writers)
        fitting = (view for view in views if view.operand.layout.size == pair.theirs.size)
        return list(islice(fitting, _MOST_DISCARDED))

    def _hint(self, verdict: _Verdict, fit: Arrangement) -> str:
        pair, places = verdict.pair, verdict.segment.places
        starts = sorted(verdict.segment.owners, key=lambda owner: owner.pair.view.place)
        difference = hints.Difference(
            self._simulation,
            pair.view,
            fit,
            places,
            {start: start.pair.view for start in starts},
            verdict.allowed,
            self._earlier_values(pair),
            {start: _value_name(start.pair) for start in starts},
            self._discarded(pair),
        )
        sentences = [hints.hint(difference)]
        if pair.is_input and not pair.view.writers:
            sentences.append("It was uploaded, and no op of the trace computed it.")
        if self._reference.is_ordered:
            dropout = "" if any(sentences) else self._omissions.dropout_before(pair)
            sentences.append(dropout or self._omissions.source_of(pair))
        elif outside := [p for p in places if not self._lies_in(p, pair.call.path)]:
            op = self._flow.ops[outside[-1]]
            sentences.append(
                f"The reference has no inputs, so the fault may also lie before the module, as in "
                f"the {op.contract.name} at {op.source}; lapilli.torch.activations records them."
            )
        return " ".join(filter(None, sentences))

    def _earlier_values(self, pair: Pair) -> dict[str, Array]:
        """Return by name the reference's values that a residual connection may have added here."""
        inputs = {
            f"the input of {name_of(call.path, call.number)}": call.inputs[0]
            for call in self._reference.calls
            if call.path == pair.blamed and call.inputs
        }
        for each in (verdict.pair for verdict in self._verdicts[-_MOST_RESIDUALS:]):
            inputs[_value_name(each)] = each.theirs
        return {name: array for name, array in inputs.items() if array.size == pair.theirs.size}

    def _lies_in(self, place: int, path: str) -> bool:
        return not path or path in self._pairing.paths.modules_around(self._flow.ops[place].scope)

    def _row(self, verdict: _Verdict) -> Row:
        pair, call, paths = verdict.pair, verdict.pair.call, self._pairing.paths
        steps = [self._flow.ops[place] for place in verdict.segment.places]
        path, place = call.path, pair.view.place if steps else pair.place
        value = f"its result {pair.slot}" if pair.slot else "its result"
        if pair.is_input:
            path, child = call.caller or "", name_of(paths.scope_of(call.path), call.number)
            value = f"input {pair.slot} of {child}" if pair.slot else f"the input of {child}"
        renamed = self._renamed(path, steps) if verdict.failed else ""
        return Row(
            paths.scope_of(path),
            path,
            call.number,
            value,
            self._flow.recorded[place],
            steps,
            self._flow.ops[place].source,
            verdict.error,
            verdict.added,
            verdict.allowed,
            verdict.failed,
            " ".join(filter(None, [verdict.hint, renamed])),
            verdict.note,
        )

    def _renamed(self, path: str, steps: Sequence[SemanticDispatch]) -> str:
        """Name the children of a module that have no partner, if each side has some."""
        paths, theirs = self._pairing.paths, self._omissions.inside(path)
        inside = set(lineage(path))
        scopes = [op.scope for op in steps if set(paths.modules_around(op.scope)) == inside]
        names = dict.fromkeys(module_path(scope) for scope in scopes)
        own = paths.scope_of(path)
        ours = [name for name in names if name and not (own and name.endswith(own))]
        if not (ours and theirs):
            return ""
        return (
            f"Our {', '.join(ours)} and the reference's {', '.join(theirs)} have no partner. If "
            "they are the same under other names, check that the weights were loaded."
        )

    def _row_of_missing(self, call: Call, last: Row) -> Row:
        """Return the failure for a final result that the port lacks, at the last op compared."""
        hint = (
            f"The trace has no value for this result, whose shape is {list(call.outputs[0].shape)}."
        )
        if children := self._omissions.inside(call.path):
            hint += f" It has no op of {', '.join(children)}."
        elif self._pairing.root and self._pairing.root.is_known:
            hint += " No recorded op computed what our model returned."
        else:
            hint += " If it is a view that no lp.nn.Module returns, record a copy() of it."
        scope = self._pairing.paths.scope_of(call.path)
        return Row(
            scope,
            call.path,
            call.number,
            "its result",
            last.op,
            [],
            last.source,
            math.inf,
            math.inf,
            _LEAST_ALLOWED,
            True,
            hint,
        )

    def _notes(self) -> list[str]:
        notes = text.remarks(self._log)
        if self._starts_from_other_inputs():
            notes.append(
                "No input in the trace is the reference's, so the runs may have had others."
            )
        return notes

    def _doubt_about_the_end(self) -> str:
        """Name an op that follows the root's result, if it may as well be the root's own."""
        if (root := self._pairing.root) is None:
            return ""
        compared = {place for verdict in self._verdicts for place in verdict.segment.places}
        agreeing = (verdict.pair for verdict in self._verdicts if not verdict.failed)
        results = (pair for pair in agreeing if pair.is_roots_result and not pair.slot)
        places = (p for pair in results for p in root.ops_after(pair.view) if p not in compared)
        if (place := next(places, None)) is None:
            return ""
        op = self._flow.ops[place]
        return (
            f"The {op.contract.name} at {op.source} comes after the value that agrees with the "
            "root's result, and the trace does not show whether it belongs to the model. If it "
            "does, the port is wrong. Otherwise record only the model's call."
        )

    def _starts_from_other_inputs(self) -> bool:
        """Whether the very first value differs, and the reference's input is nowhere in sight."""
        root = next((call for call in self._reference.calls if not call.path and call.inputs), None)
        agreeing = [each.pair for each in takewhile(lambda v: not v.failed, self._verdicts)]
        if root is None or len(agreeing) == len(self._verdicts):
            return False
        return not any(p.view.writers or np.array_equal(p.theirs, root.inputs[0]) for p in agreeing)

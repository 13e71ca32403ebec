"""How far the error that one op adds moves the results of the whole run.

The error is put into the op's recorded result, and carried through the references of all later ops.
Integers keep their recorded values, so an error is not followed into the choice of a token.

Doing this for each op alone takes time that is quadratic in the length of the run. So a long run's
errors are divided into a few groups. Each error travels alone for a few ops, and is then added to
the others of its group. They share the effect of their sum, by their sizes at that point. Each
further sweep divides the group with the largest effect again, which finds an error that is only
amplified much later, and measures the largest estimates alone.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lapilli.engine.dtypes import FLOATS, Array
from lapilli.trace.analysis import judge, show
from lapilli.trace.analysis.axes import (
    Arrays,
    Dimension,
    Piece,
    UnjudgedError,
    blanks,
    separable,
    specs_of,
)
from lapilli.trace.analysis.flow import Source
from lapilli.trace.analysis.pairing import Run
from lapilli.trace.analysis.results import float_outputs, readers_of
from lapilli.trace.format.records import Lowering, SemanticDispatch

# A sweep has as many groups as this much work allows, and never fewer than the least.
_BUDGET_FLOPS, _LEAST_GROUPS = 3e10, 7
_ALONE = 6  # An error joins its group when this many later ones travel with it.
_CONFIRMED = 10  # how many of the largest estimates each further sweep measures
_FLOPS_PER_OP, _FLOPS_PER_ELEMENT = 1e7, 500  # what a reference costs besides its products
_STACKED_ELEMENTS = 2**23  # of the outputs of one call of a reference


class Effect(NamedTuple):
    size: float  # the norm of the change in all of the run's results, over their norm
    measured: bool  # False for an estimate


@dataclass(frozen=True)
class Change:
    """New values for a result. Only those that differ are kept if they are few, as in a cache."""

    places: Array | slice  # in the flattened result
    values: Array

    @staticmethod
    def between(old: Array, new: Array) -> "Change | None":
        old, new = (np.asarray(each, np.float32).reshape(-1) for each in (old, new))
        places = np.flatnonzero(_differ(old, new))
        if 3 * places.size > new.size:
            return Change(slice(None), new)
        return Change(places, new[places]) if places.size else None

    def applied_to(self, old: Array) -> Array:
        new = old.astype(np.float32, order="C")
        new.reshape(-1)[self.places] = self.values
        return new

    def norm(self, old: Array) -> float:
        """The size of the change, which is infinite if it makes or removes a NaN or an infinity."""
        before = old.reshape(-1)[self.places].astype(np.float64)
        size = float(np.linalg.norm((self.values - before)[_differ(before, self.values)]))
        return size if math.isfinite(size) else math.inf


@dataclass(eq=False)
class _Perturbation:
    """The errors of one or more ops, on their way through the run."""

    group: int
    shares: dict[Source, float]  # each error's part in the effect
    changes: dict[Source, Change]  # in the outputs that ops are yet to read
    effects: dict[Source, float]  # of each error, on the results so far
    exact: bool = True

    def reach_result(self, size: float) -> None:
        for source, share in self.shares.items():
            if share:
                self.effects[source] = math.hypot(self.effects[source], share * size)

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(change.values).all() for change in self.changes.values())


def effects(
    run: Run, errors: Mapping[Source, Change], results: Collection[Source]
) -> dict[Source, Effect]:
    """Return the effect of each error, given as the change that it makes in its op's output.

    All errors are suspects at first. Each sweep through the run divides the suspects into groups,
    and only those of the worst group stay suspects, so the groups shrink until each has one error.
    A later sweep's figure for an error replaces the earlier one.
    """
    follower = _Follower(run, results)
    most_groups = max(_LEAST_GROUPS, int(_BUDGET_FLOPS / sum(map(_work, run.ops))))
    found: dict[Source, Effect] = {}
    suspects: list[Source] = list(errors)
    to_confirm: list[Source] = []  # Each of these is a group of its own, and so is measured.
    while suspects or to_confirm:
        group_size = math.ceil(len(suspects) / most_groups) or 1
        groups = [suspects[at : at + group_size] for at in range(0, len(suspects), group_size)]
        found |= follower.sweep(errors, groups + [[source] for source in to_confirm])
        if group_size == 1:
            break
        to_confirm = _largest_estimates(found)
        suspects = [source for source in _worst_group(groups, found) if source not in to_confirm]
    return found


def _largest_estimates(found: Mapping[Source, Effect]) -> list[Source]:
    """Return the errors that lead the ranking so far, but whose effects are only estimates."""
    largest = sorted(found, key=lambda source: -found[source].size)[:_CONFIRMED]
    return [source for source in largest if not found[source].measured]


def _worst_group(groups: Iterable[list[Source]], found: Mapping[Source, Effect]) -> list[Source]:
    """Return the unmeasured errors of the group in which those have the largest joint effect."""
    estimated = ([source for source in group if not found[source].measured] for group in groups)
    return max(estimated, key=lambda group: math.hypot(*(found[source].size for source in group)))


def _work(op: SemanticDispatch) -> float:
    elements = sum(output.layout.size for output in op.outputs if output)
    return _FLOPS_PER_OP + _FLOPS_PER_ELEMENT * elements + show.flops(op)


class _Follower:
    def __init__(self, run: Run, results: Collection[Source]) -> None:
        self._run = run
        self._separable: dict[Lowering, list[Dimension]] = {}
        self._last_reader = {source: places[-1] for source, places in readers_of(run).items()}
        self._results = set(results)
        self._scale = math.hypot(*(_finite_norm(self._recorded(s)) for s in results)) or 1.0

    def sweep(
        self, errors: Mapping[Source, Change], groups: Sequence[Sequence[Source]]
    ) -> dict[Source, Effect]:
        """Follow the errors of these groups to the end of the run."""
        numbers = {source: number for number, group in enumerate(groups) for source in group}
        found: dict[Source, Effect] = {}
        active: list[_Perturbation] = []  # the oldest first
        for place, op in enumerate(self._run.ops):
            read = {source for sources in self._run.producers[place] for source in sources}
            arriving = [each for each in active if read & each.changes.keys()]
            if arriving and float_outputs(op):
                for merged in self._merge_groups(arriving[:-_ALONE], read):
                    arriving.remove(merged)
                    active.remove(merged)
                self._carry(place, arriving)
            for source in (Source(place, slot) for slot in range(len(op.outputs))):
                if source in numbers:
                    changes = {source: errors[source]}
                    active.append(_Perturbation(numbers[source], {source: 1}, changes, {source: 0}))
            for each in active:
                self._retire_changes(each, place)
                if not each.changes:
                    found |= {s: Effect(size, each.exact) for s, size in each.effects.items()}
            active = [each for each in active if each.changes]
        return found

    def _recorded(self, source: Source) -> Array:
        return self._run.output(source).view()

    def _retire_changes(self, perturbation: _Perturbation, place: int) -> None:
        """Count the changes in this op's results, and drop those that no later op reads."""
        for source, change in list(perturbation.changes.items()):
            if source.op == place and source in self._results:
                perturbation.reach_result(change.norm(self._recorded(source)) / self._scale)
            if self._last_reader.get(source, place) <= place:
                del perturbation.changes[source]

    def _relative_size(self, perturbation: _Perturbation, sources: Iterable[Source]) -> float:
        """The norm of the changes in these outputs, over their norm."""
        arrays = {source: self._recorded(source) for source in sources}
        changed = arrays.keys() & perturbation.changes.keys()
        size = math.hypot(*(perturbation.changes[s].norm(arrays[s]) for s in changed))
        return size / (math.hypot(*map(_finite_norm, arrays.values())) or 1.0)

    def _merge_groups(self, old: Sequence[_Perturbation], read: set[Source]) -> list[_Perturbation]:
        """Add each perturbation to the oldest of its group, and return those that are gone.

        One with a NaN or an infinity stays apart, since it would hide all others.
        """
        oldest: dict[int, _Perturbation] = {}
        gone = []
        for each in (each for each in old if each.is_finite):
            if oldest.setdefault(each.group, each) is not each:
                self._merge(oldest[each.group], each, read)
                gone.append(each)
        return gone

    def _merge(self, into: _Perturbation, other: _Perturbation, read: set[Source]) -> None:
        """Add `other` to `into`, and work out each error's share of the sum's later effects.

        An error's share is its size over that of the perturbation that carries it. If `into` has
        size 3, `other` has size 4 and their sum has size 5, then the shares within `into` are
        multiplied by 3/5 and those within `other` by 4/5. The shares need not add up to 1, since
        independent errors add in squares. Sizes are taken in the outputs that both change or, if
        there are none, in those that the present op reads.
        """
        both = into, other
        common = into.changes.keys() & other.changes.keys()
        compared = common or read & (into.changes.keys() | other.changes.keys())
        sizes = [self._relative_size(each, compared) for each in both]
        for source, change in other.changes.items():
            total: Change | None = change
            if source in common:  # The sum is old + (into - old) + (other - old).
                old = self._recorded(source).astype(np.float32)
                added = into.changes.pop(source).applied_to(old)
                total = Change.between(old, _shifted(added, old, change.applied_to(old)))
            if total:
                into.changes[source] = total
        whole = self._relative_size(into, compared)
        if not 0 < whole < math.inf:  # They cancel, or one replaces a NaN, so sizes say nothing.
            sizes, whole = [1.0, 1.0], 1.0
        into.shares = {
            source: share * size / whole
            for each, size in zip(both, sizes, strict=True)
            for source, share in each.shares.items()
        }
        into.effects |= other.effects
        into.exact = False

    def _carry(self, place: int, arriving: Sequence[_Perturbation]) -> None:
        """Work out how each perturbation changes the outputs of the op that it has reached."""
        op, writers = self._run.ops[place], self._run.producers[place]
        try:
            piece = judge.piece_of(op)
            calls = [self._inputs(place, piece, arriving, each) for each in (None, *arriving)]
            plain, *perturbed = self._references(op.lowering, piece, calls)
        except (UnjudgedError, MemoryError):
            # The error cannot be followed through this op, so it is taken to pass on as it is.
            for each in arriving:
                reached = each.changes.keys() & {s for sources in writers for s in sources}
                each.reach_result(self._relative_size(each, reached))
                each.exact = False
            return
        for slot in float_outputs(op):
            recorded = self._recorded(Source(place, slot))
            for each, outputs in zip(arriving, perturbed, strict=True):
                new = _shifted(recorded, plain[slot], outputs[slot])
                if change := Change.between(recorded, new):
                    each.changes[Source(place, slot)] = change

    def _inputs(
        self, place: int, piece: Piece, every: Sequence[_Perturbation], one: _Perturbation | None
    ) -> Arrays:
        """An op's inputs under one perturbation or none. Those that any changes are in float32."""
        inputs, changes = list(piece.inputs), one.changes if one else {}
        for slot, operand in enumerate(self._run.ops[place].inputs):
            sources = self._run.producers[place][slot]
            reached = [s for s in sources if any(s in each.changes for each in every)]
            if operand and reached and operand.dtype in FLOATS:
                # A later write may cover part of an earlier one, so all are laid down in order.
                alike = [s for s in sources if self._run.output(s).dtype == operand.dtype]
                values = {source: self._recorded(source) for source in alike}
                values |= {s: changes[s].applied_to(values[s]) for s in alike if s in changes}
                inputs[slot] = self._run.input_with(operand, values)
        return inputs

    def _references(
        self, lowering: Lowering, piece: Piece, calls: Sequence[Arrays]
    ) -> list[dict[int, Array]]:
        """The outputs of each call. Calls that share a weight are stacked, to convert it once."""
        first = replace(piece, inputs=calls[0])
        varies = [new is not old for new, old in zip(calls[0], piece.inputs, strict=True)]
        sizes = [0 if array is None else array.size for array in piece.inputs]
        weight = int(np.argmax(sizes))
        output_size = sum(array.size for array in piece.outputs if array is not None)
        if not varies[weight] and sizes[weight] > 4 * output_size > 0:
            if lowering not in self._separable:
                self._separable[lowering] = separable(first.signature)
            for axis in self._separable[lowering]:
                places = zip(axis.inputs, varies, strict=True)
                if axis.inputs[weight] is None and all(p is not None or not v for p, v in places):
                    step = max(_STACKED_ELEMENTS // output_size, 1)
                    groups = (calls[at : at + step] for at in range(0, len(calls), step))
                    return [each for group in groups for each in _stacked(first, axis, group)]
        return [_values(replace(piece, inputs=inputs)) for inputs in calls]


def _stacked(piece: Piece, axis: Dimension, calls: Sequence[Arrays]) -> list[dict[int, Array]]:
    """The outputs of several calls, from one call on their inputs joined along a dimension."""
    inputs = [
        arrays[0] if place is None else np.concatenate(arrays, place)
        for place, arrays in zip(axis.inputs, zip(*calls, strict=True), strict=True)
    ]
    specs = piece.contract.outputs(specs_of(inputs), piece.attributes)
    joined = _values(replace(piece, inputs=inputs, outputs=blanks(specs)))
    parts = {slot: np.split(a, len(calls), axis.outputs[slot] or 0) for slot, a in joined.items()}
    return [{slot: arrays[call] for slot, arrays in parts.items()} for call in range(len(calls))]


def _values(piece: Piece) -> dict[int, Array]:
    return {slot: each.value for slot, each in enumerate(piece.expect()) if each is not None}


def _differ(old: Array, new: Array) -> Array:
    return np.asarray((old != new) & ~(np.isnan(old) & np.isnan(new)))


def _shifted(values: Array, old: Array, new: Array) -> Array:
    """`values + new - old`, where a NaN or an infinity that comes or goes takes the new value."""
    old, new = old.astype(np.float64, copy=False), new.astype(np.float64, copy=False)
    shift = new - old
    is_finite = np.isfinite(shift)
    if is_finite.all():
        return np.asarray(values + shift)
    return np.where(is_finite, values + shift, np.where(_differ(old, new), new, values))


def _finite_norm(values: Array) -> float:
    values = values.astype(np.float64)
    return float(np.linalg.norm(values[np.isfinite(values)]))

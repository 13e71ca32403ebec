"""Finds the value in a trace for each input and result of each call in the reference.

A *place* is an op's position in the trace, and a *slot* is a value's position among a call's inputs
or results. A module's *exits* are the values that its ops compute and that leave its scope: an op
outside reads them, or no op does. Its *entries* are the values that its ops read from outside.

A module's results are among those that the trace says it returned, or else among its exits. Its
inputs are among its entries. Where several could be meant, as in a module that is called twice or
in a backward pass, one that clearly resembles the reference is taken. Otherwise the order of the
ops decides. The root has no scope and so no exits; `root` says where its results may be.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lapilli.engine.dtypes import FLOATS, Array
from lapilli.trace.analysis.compare.dataflow import View
from lapilli.trace.analysis.compare.layouts import squeezed
from lapilli.trace.analysis.compare.paths import Paths, lineage
from lapilli.trace.analysis.compare.reference import Call, Reference, is_floating
from lapilli.trace.analysis.compare.results import Result, misplaced, results_of, returns_by_module
from lapilli.trace.analysis.compare.root import Root
from lapilli.trace.analysis.compare.simulation import Simulation
from lapilli.trace.analysis.flow import Source

_RESEMBLES = 0.3  # Unrelated values are 1.4 apart.
_AS_NEAR = 1.1
_MOST_CANDIDATES = 64
_MASK_LEVEL = 1e4


@dataclass(frozen=True, eq=False)
class Pair:
    call: Call
    is_input: bool
    slot: int  # among the call's inputs or results
    view: View
    place: int  # of the op that gives a result, or that first reads an input
    order: tuple[float, ...]  # of the reference's events
    # Earlier values that may be the root's result instead. The comparison takes the nearest.
    alternatives: Sequence[View] = ()
    end: int = -1  # the place of the last op before the call returned this, if the trace says
    is_misplaced: bool = False  # whether ours has another of the call's results in this place

    @property
    def is_roots_result(self) -> bool:
        return not (self.call.path or self.is_input)

    @property
    def blamed(self) -> str:
        """The path of the module whose code gives this value."""
        return (self.call.caller or "") if self.is_input else self.call.path

    @property
    def theirs(self) -> Array:
        return (self.call.inputs if self.is_input else self.call.outputs)[self.slot]


class Pairing:
    """It pairs all the calls as it is made."""

    def __init__(self, simulation: Simulation, reference: Reference) -> None:
        self._simulation, self._flow = simulation, simulation.flow
        scopes = {op.scope for op in self._flow.ops}
        scopes |= {each.record.scope for each in self._flow.returns}
        self.paths = Paths(scopes, {call.path for call in reference.calls}, reference.aliases)
        self.pairs: list[Pair] = []
        self.unpaired: list[tuple[Call, int]] = []  # with the slot of the result
        self._places: dict[str, list[int]] = defaultdict(list)  # of each module's ops
        for place, op in enumerate(self._flow.ops):
            for path in self.paths.modules_around(op.scope) or [""]:
                self._places[path].append(place)
        self._call_counts = Counter(call.path for call in reference.calls)
        self._parents = {path for each in self._places for path in lineage(each)[1:]}
        # A module without ops gets no partner, since its input could not be judged before it.
        returns = returns_by_module(self._flow.returns, self.paths).items()
        self._returned = {path: results_of(each) for path, each in returns if path in self._places}
        self._exits = {
            path: [result.view for result in results.values()]
            for path, results in self._returned.items()
        }
        self._taken: dict[str, list[View]] = defaultdict(list)
        self.root: Root | None = None  # if the reference has one
        self._cursor = -1  # the place of the result that was paired last
        self._furthest = -1  # that the cursor has been
        calls = reference.calls if reference.is_ordered else sorted(reference.calls, key=self._end)
        for position, call in enumerate(calls):
            self._pair(call, position)

    def in_order(self) -> list[Pair]:
        """Return the pairs in the order of the trace, in which they are to be judged.

        A module may return an early value. That is judged as its result only after the module's
        last op, and before what others make of it. The root's results come last.
        """
        turns: dict[Pair, int] = {}
        delays: dict[Hashable, int] = {}  # by result, or an upload's key
        for pair in sorted(self.pairs, key=lambda pair: (pair.order, pair.view.place)):
            keys = pair.view.writers or [pair.view.key]
            turns[pair] = max(pair.view.place, pair.end, *(delays.get(key, -1) for key in keys))
            if pair.end > pair.view.place:
                delays |= dict.fromkeys(keys, turns[pair])
        return sorted(turns, key=lambda pair: (pair.is_roots_result, turns[pair]))

    def _end(self, call: Call) -> tuple[float, int]:
        """Where a module's first call seems to end, for a reference that does not say."""
        if not call.path:
            return len(self._flow.ops), 0
        sizes = {array.size for array in call.outputs}
        exits = self._exits_of(call.path)
        places = [view.place for view in exits if view.operand.layout.size in sizes]
        return min(places or [view.place for view in exits] or [0]), -len(lineage(call.path))

    def _pair(self, call: Call, position: int) -> None:
        slots = [slot for slot, array in enumerate(call.outputs) if is_floating(array)]
        slots = [s for s in slots or range(len(call.outputs))[:1] if call.outputs[s].size]
        earlier = {source for view in self._taken[call.path] for source in view.writers}
        root = None if call.path else Root(self._flow, self.paths, self._cursor, self._furthest)
        self.root = root or self.root
        results = self._pair_results(call, slots, root) if slots else {}
        self.unpaired += [
            (call, slot) for slot in slots[: None if results else 1] if slot not in results
        ]
        returned = results_of(root.returns) if root else self._returned.get(call.path, {})
        known = {s: returned.get(view.key, Result(view, "", -1)) for s, view in results.items()}
        moved = misplaced(call, {slot: result.name for slot, result in known.items()})
        if not root and any(call.outputs[s].size != call.outputs[o].size for s, o in moved.items()):
            moved = {}  # Its caller could hardly take the one for the other.
        places = []
        for slot in results:
            view, _, end = known[moved.get(slot, slot)]
            *others, last = root.alternatives(view) if root and len(results) == 1 else [view]
            place = last.place if last.writers else end
            places.append(view.place if view.writers else end)
            pair = Pair(call, False, slot, last, place, (position, 1), others, end, slot in moved)
            self.pairs.append(pair)
        if not results:
            return
        self._cursor = max(places)
        self._furthest = max(self._furthest, self._cursor)
        entries = self._entries(call.path, results.values(), earlier)
        for slot, (place, view) in self._pair_inputs(call, entries).items():
            self.pairs.append(Pair(call, True, slot, view, place, (call.begins, 0, -position)))

    def _pair_results(self, call: Call, slots: list[int], root: Root | None) -> dict[int, View]:
        """Pair the results that resemble a value of ours, and then the others by their places."""
        exits = root.candidates if root else self._exits_of(call.path)
        exits = sorted(exits, key=self._remoteness)
        taken, results = self._taken[call.path], {}

        def free(slot: int) -> list[View]:
            extents = {view.extent for view in taken}
            return _of_kind((v for v in exits if v.extent not in extents), call.outputs[slot])

        for slot in slots:
            if view := self._resembling(free(slot), call.outputs[slot]):
                results[slot] = view
                taken.append(view)
        for slot in (slot for slot in slots if slot not in results):
            theirs, views = call.outputs[slot], free(slot)
            if slot != slots[0]:
                # Ours need not compute this one at all, so the shape and the place must fit.
                near = root.places if root else self._ops_around(call.path, results.values())
                views = [view for view in _of_shape(views, theirs) if view.place in near]
                if any(other.outputs[s] is theirs for other, s in self.unpaired):
                    continue  # It comes from a child that ours does not have, such as a pooler.
            elif root:
                views = root.likeliest(views, theirs.size)
                views = _of_size(views, theirs) if results else views
            if view := next(iter(_of_size(views, theirs) or views), None):
                results[slot] = view
                taken.append(view)
        return results

    def _remoteness(self, view: View) -> int:
        """A result is expected soon after the last one. Fusion may have moved it before."""
        ahead = view.place - self._cursor
        return ahead if ahead >= 0 else -2 * ahead

    def _resembling(self, views: list[View], theirs: Array) -> View | None:
        """The first of the views that are nearest to the reference, if they are near at all."""
        views = (_of_size(views, theirs) or views)[:_MOST_CANDIDATES]
        fits = [self._simulation.nearest(self._simulation.recorded(view), theirs) for view in views]
        distances = [fit[0] if fit else np.inf for fit in fits]
        if (least := min(distances, default=np.inf)) >= _RESEMBLES:
            return None
        return next(v for v, d in zip(views, distances, strict=True) if d <= _AS_NEAR * least)

    def _exits_of(self, path: str) -> list[View]:
        """A module's results that nothing reads or that others read, also as they view them."""
        if path not in self._exits:
            places, views = self._places.get(path, []), []
            inside = set(places)
            if self._call_counts[path] > 1:  # The next call may read this one's result.
                inside -= {place for place in places if self._are_alike(place, places[0])}
            for source in (source for place in places for source in self._flow.results(place)):
                readers = self._flow.readers[source]
                outside = [view for place, view in readers if place not in inside]
                if outside or not readers:
                    views += [self._flow.result(source), *(v for v in outside if v.place in places)]
            self._exits[path] = list({view.key: view for view in views}.values())
        return self._exits[path]

    def _are_alike(self, place: int, other: int) -> bool:
        first, second = self._flow.ops[place], self._flow.ops[other]
        return first.contract == second.contract and (
            self.paths.modules_around(first.scope) == self.paths.modules_around(second.scope)
        )

    def _ops_around(self, path: str, results: Iterable[View]) -> range:
        """Return the places of the unbroken run of a module's ops that has its last result."""
        inside = set(self._places[path])
        first = last = max((view.place for view in results), default=self._cursor)
        while last + 1 in inside:
            last += 1
        while first - 1 in inside:
            first -= 1
        return range(first, last + 1)

    def _entries(
        self, path: str, results: Iterable[View], earlier: Collection[Source]
    ) -> list[tuple[int, View]]:
        """What the ops of one call read from outside it, with the place of each reader."""
        inside, seen, entries = set(self._places[path]), set(), []
        pending = [source.op for view in results for source in view.writers]
        while pending:
            if (place := pending.pop()) in seen or place not in inside:
                continue
            seen.add(place)
            for slot, view in enumerate(self._flow.reads[place]):
                if view and view.operand.layout.size:
                    own = [s.op for s in view.writers if s.op in inside and s not in earlier]
                    pending += own
                    if not own:
                        entries.append((place, slot, view))
        return [(place, view) for place, _, view in sorted(entries, key=lambda entry: entry[:2])]

    def _pair_inputs(
        self, call: Call, entries: list[tuple[int, View]]
    ) -> dict[int, tuple[int, View]]:
        readers = {view.key: place for place, view in reversed(entries)}
        views, pairs = [view for _, view in entries], dict[int, View]()
        slots = [s for s, x in enumerate(call.inputs) if x.size and not (s and _is_mask(x))]

        def free(slot: int) -> list[View]:
            extents = {view.extent for view in pairs.values()}
            # A further input that comes from the host could not be told from a weight.
            usable = (v for v in views if v.extent not in extents and (v.writers or not slot))
            return _of_kind(usable, call.inputs[slot])

        for slot in slots:
            computed = [view for view in free(slot) if view.writers]
            uploads = _of_size((v for v in free(slot) if not v.writers), call.inputs[slot])
            theirs = call.inputs[slot]
            if view := self._resembling(_of_size(computed, theirs) + uploads or computed, theirs):
                pairs[slot] = view
        for slot in (slot for slot in slots if slot not in pairs):
            theirs, computed = call.inputs[slot], [view for view in free(slot) if view.writers]
            if slot:
                sure = _of_shape(computed, theirs)
                sure = sure if len({view.extent for view in sure}) == 1 else []
            else:
                first = [] if call.path in self._parents else _of_kind(views[:1], theirs)
                sure = _of_size(computed, theirs) or _of_shape(first, theirs)
                sure = sure or [v for v in computed if v.operand.shape[-1:] == theirs.shape[-1:]]
            if sure:
                pairs[slot] = sure[0]
        return {slot: (readers[view.key], view) for slot, view in pairs.items()}


def _of_kind(views: Iterable[View], theirs: Array) -> list[View]:
    return [view for view in views if (view.operand.dtype in FLOATS) == is_floating(theirs)]


def _of_size(views: Iterable[View], theirs: Array) -> list[View]:
    return [view for view in views if view.operand.layout.size == theirs.size]


def _of_shape(views: Sequence[View], theirs: Array) -> list[View]:
    return [view for view in views if squeezed(view.operand.shape) == squeezed(theirs.shape)]


def _is_mask(array: Array) -> bool:
    """Ports write masks in many ways, so the module's result must show whether one was right."""
    if not is_floating(array):
        return True
    return len(np.unique(array)) <= 2 or bool(array.astype(np.float64).min() <= -_MASK_LEVEL)

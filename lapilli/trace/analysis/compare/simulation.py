"""Computes a trace's values again on the host, from the reference's values where those are known.

A value of the reference is pinned onto its partner in the trace. A later value is then computed by
the contracts of the ops that lie between it and the pins. So it inherits no error from before them,
and what still sets it apart from the reference comes from those ops and their weights.

How much of that rounding can explain is measured: the same ops run once more, with each weight and
each result moved at random by as much as its type, or its block format, would round it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.layout import Layout
from lapilli.trace.analysis.axes import UnjudgedError
from lapilli.trace.analysis.compare.dataflow import Dataflow, View
from lapilli.trace.analysis.compare.layouts import Arrangement, distance, nearest
from lapilli.trace.analysis.compare.noise import Inputs, Noise, exact_results, row_sizes, widened
from lapilli.trace.analysis.flow import Source
from lapilli.trace.format.records import Operand, SemanticDispatch

# It takes an op and its inputs, and gives them as they would be if a mistake were mended.
Repair = Callable[[SemanticDispatch, Inputs], tuple[SemanticDispatch, Inputs]]


class _Pin(NamedTuple):
    owner: Hashable
    values: Array
    where: Array | None  # None for all elements


@dataclass
class Segment:
    """What a value is computed from."""

    places: list[int] = field(default_factory=list)  # of its ops, in order
    owners: set[Any] = field(default_factory=set)  # of the pins at which it begins


@dataclass(frozen=True)
class Variation:
    """How one computation departs from the plain one."""

    ignored: Collection[Hashable] = ()  # the owners of pins that do not count
    repairs: Mapping[int, Repair] = field(default_factory=dict)  # by place
    changed: Mapping[Hashable, Callable[[Array], Array]] = field(default_factory=dict)  # by owner
    seed: int | None = None  # of the rounding errors, if there are to be any
    as_recorded: bool = False  # The recorded values stand in the place of the pins.


class Simulation:
    def __init__(self, flow: Dataflow, rounding: float) -> None:
        self.flow, self.rounding = flow, rounding
        self.pins: dict[Hashable, list[_Pin]] = defaultdict(list)  # by result, or an upload's key

    def recorded(self, view: View) -> Array:
        """What the trace has for a view. One without values is made from the nearest that are."""
        if view.operand.has_value:
            return view.operand.view()
        return self.compute(view, Variation(as_recorded=True))[0]

    def nearest(self, ours: Array, theirs: Array) -> tuple[float, Arrangement] | None:
        """Return the best of the arrangements that this trace allows, with its distance."""
        return nearest(ours, theirs, self.flow.is_padded)

    def compute(self, view: View, variation: Variation) -> tuple[Array, Segment]:
        run = _Run(self, variation)
        with np.errstate(all="ignore"):
            return run.compute(view), run.segment

    def segment(self, view: View, ignored: Collection[Hashable]) -> Segment:
        run = _Run(self, Variation(ignored))
        run.find_segment(view)
        return run.segment

    def pin(self, owner: Hashable, view: View, computed: Array, fit: Arrangement) -> None:
        """Put the reference's values in the place of a view's. Padding keeps what was computed."""
        values = np.array(computed, order="C")
        with np.errstate(all="ignore"):
            fit.of(values)[...] = fit.expected
        if not view.writers:
            self.pins[view.key].append(_Pin(owner, values, None))
        for source in view.writers:
            result = self.flow.result(source).operand
            if result.dtype == view.operand.dtype:
                where = _seen_through(
                    result, np.zeros((), bool), [(view.operand, np.ones((), bool))]
                )
                own = _seen_through(result, np.zeros((), values.dtype), [(view.operand, values)])
                self.pins[source].append(_Pin(owner, own, None if where.all() else where))

    def unpin(self, owners: Collection[Hashable]) -> None:
        for pins in self.pins.values():
            pins[:] = [pin for pin in pins if pin.owner not in owners]


class _Run:
    """One computation of one value."""

    def __init__(self, simulation: Simulation, variation: Variation) -> None:
        self._flow, self._pins, self._variation = simulation.flow, simulation.pins, variation
        seed = variation.seed
        self._noise = None if seed is None else Noise(simulation.rounding, seed)
        self._results: dict[Source, Array] = {}
        self.segment = Segment()

    def compute(self, view: View) -> Array:
        self.find_segment(view)
        for place in self.segment.places:
            self._run(place)
        return self._read(view)

    def find_segment(self, view: View) -> None:
        places, pending = set(), [view]
        while pending:
            view = pending.pop()
            if self._variation.as_recorded and view.operand.has_value:
                continue
            for key in view.writers or [view.key]:
                if isinstance(key, Source) and self._is_given(key):
                    continue
                pins = self._pins_on(key)
                self.segment.owners.update(pin.owner for pin in pins)
                is_covered = bool(pins) and pins[0].where is None
                if isinstance(key, Source) and not is_covered and key.op not in places:
                    places.add(key.op)
                    pending += filter(None, self._flow.reads[key.op])
        self.segment.places = sorted(places)

    def _is_given(self, source: Source) -> bool:
        return self._variation.as_recorded and self._flow.result(source).operand.has_value

    def _result(self, source: Source) -> Array:
        if self._is_given(source):
            return self._read(self._flow.result(source))
        return self._pinned(source, lambda: self._results[source])

    def _pins_on(self, key: Hashable) -> list[_Pin]:
        """The last pin that covers the whole, and those that came after it."""
        if self._variation.as_recorded:
            return []
        pins = [pin for pin in self._pins.get(key, ()) if pin.owner not in self._variation.ignored]
        return pins[max((i for i, pin in enumerate(pins) if pin.where is None), default=0) :]

    def _pinned(self, key: Hashable, computed: Callable[[], Array]) -> Array:
        pins = self._pins_on(key)
        values = pins[0].values if pins and pins[0].where is None else computed()
        for pin in pins:
            own = self._variation.changed.get(pin.owner, np.asarray)(pin.values)
            values = own if pin.where is None else np.where(pin.where, own, values)
        if self._noise and pins and values.dtype == FLOAT32:
            return self._noise.rounded(values, FLOAT32)
        return values

    def _read(self, view: View) -> Array:
        operand = view.operand
        if self._variation.as_recorded and operand.has_value:
            return widened(operand.view(), operand.dtype)
        if not view.writers:
            return self._pinned(view.key, lambda: self._upload(operand))
        layers = [
            (result, self._result(source))
            for source in view.writers
            if (result := self._flow.result(source).operand).dtype == operand.dtype
        ]
        if layers and layers[-1][0].layout == operand.layout:
            return layers[-1][1]
        base = operand.view() if operand.has_value else np.zeros(())
        return _seen_through(operand, widened(base, operand.dtype), layers)

    def _upload(self, operand: Operand) -> Array:
        values = widened(operand.view(), operand.dtype)
        return self._noise.rounded(values, operand.dtype) if self._noise else values

    def _run(self, place: int) -> None:
        op = self._flow.ops[place]
        inputs = [view and self._read(view) for view in self._flow.reads[place]]
        if repair := self._variation.repairs.get(place):
            op, inputs = repair(op, inputs)
        try:
            outputs = self._noise.run(op, inputs) if self._noise else exact_results(op, inputs)
        except UnjudgedError:
            outputs = self._as_recorded(op, inputs)
        for slot, output in enumerate(outputs):
            if output is not None:
                self._results[Source(place, slot)] = output

    def _as_recorded(self, op: SemanticDispatch, inputs: Inputs) -> Inputs:
        """An op with no reference here keeps its results, as uncertain as its inputs have moved."""
        moves = [
            distance(new, old.view())
            for new, old in zip(inputs, op.inputs, strict=True)
            if new is not None and old is not None and old.has_value
        ]
        outputs: Inputs = [
            widened(output.view(), output.dtype) if output else None for output in op.outputs
        ]
        if self._noise is None:
            return outputs
        share = min(max([0.0, *moves]), 1.0)
        return [None if y is None else self._noise.shaken(y, share * row_sizes(y)) for y in outputs]


def _seen_through(operand: Operand, base: Array, layers: Iterable[tuple[Operand, Array]]) -> Array:
    """What an operand holds after `base` is written to it, and then each layer to its own view."""
    writes: list[tuple[Layout, Array]] = [
        (each.layout._replace(dtype=base.dtype), values)
        for each, values in [(operand, base), *layers]
    ]
    low, high = min(w.span[0] for w, _ in writes), max(w.span[1] for w, _ in writes)
    memory = np.zeros(high - low, base.dtype)
    views = [layout.over(memory[layout.span[0] - low :]) for layout, _ in writes]
    for view, (_, values) in zip(views, writes, strict=True):
        view[...] = values
    return views[0]


def with_attributes(**changes: Any) -> Repair:
    """The repair that gives an op other attributes."""
    return lambda op, inputs: (replace(op, scalars={**op.scalars, **changes}), inputs)

"""Computes a trace's values again on the host, from the reference's values where those are known.

A value of the reference is pinned onto its partner in the trace. A later value is then computed by
the contracts of the ops that lie between it and the pins. So it inherits no error from before them,
and what still sets it apart from the reference comes from those ops and their weights.

How much of that rounding can explain is measured: the same ops run once more, with each weight and
each result moved at random by as much as its type, or its block format, would round it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lapilli.engine.dtypes import FLOAT32, FLOATS, INT32, Array, DType
from lapilli.engine.layout import Layout
from lapilli.ops.quantized.formats import FORMATS
from lapilli.trace.analysis import judge
from lapilli.trace.analysis.axes import Piece, UnjudgedError, blanks, specs_of
from lapilli.trace.analysis.compare.dataflow import Dataflow, View
from lapilli.trace.analysis.compare.layouts import Arrangement, distance
from lapilli.trace.analysis.compare.reference import ROUNDING
from lapilli.trace.analysis.flow import Source
from lapilli.trace.format.records import Operand, SemanticDispatch

Inputs = list[Array | None]
# It takes an op and its inputs, and gives them as they would be if a mistake were mended.
Repair = Callable[[SemanticDispatch, Inputs], tuple[SemanticDispatch, Inputs]]
_LARGEST = float(np.finfo(np.float32).max)
_SMALLEST_FLOAT16_STEP = 2.0**-25


def quantization_noise(format: str) -> float:
    """A block format's error on normally distributed weights, relative to their size.

    Each bit halves it. From Q2_K to Q8_0 this is within a quarter of what ggml's quantisers leave.
    """
    return float(2 * 2 ** (-8 * FORMATS[format].nbytes / FORMATS[format].weights))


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
        """What the trace has for a view. A result inside a fused op is computed from that op's."""
        if view.operand.has_value:
            return view.operand.view()
        return self.compute(view, Variation(as_recorded=True))[0]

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
        self._noise = None if seed is None else _Noise(simulation.rounding, seed)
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
                pins = self._pins_on(key)
                self.segment.owners.update(pin.owner for pin in pins)
                is_covered = bool(pins) and pins[0].where is None
                if isinstance(key, Source) and not is_covered and key.op not in places:
                    places.add(key.op)
                    pending += filter(None, self._flow.reads[key.op])
        self.segment.places = sorted(places)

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
            return _widened(operand.view(), operand.dtype)
        if not view.writers:
            return self._pinned(view.key, lambda: self._upload(operand))
        layers = [
            (result, self._pinned(source, lambda s=source: self._results[s]))  # type: ignore[misc]
            for source in view.writers
            if (result := self._flow.result(source).operand).dtype == operand.dtype
        ]
        if layers and layers[-1][0].layout == operand.layout:
            return layers[-1][1]
        base = operand.view() if operand.has_value else np.zeros(())
        return _seen_through(operand, _widened(base, operand.dtype), layers)

    def _upload(self, operand: Operand) -> Array:
        values = _widened(operand.view(), operand.dtype)
        return self._noise.weight(values, operand.dtype) if self._noise else values

    def _run(self, place: int) -> None:
        op = self._flow.ops[place]
        inputs = [view and self._read(view) for view in self._flow.reads[place]]
        if repair := self._variation.repairs.get(place):
            op, inputs = repair(op, inputs)
        try:
            outputs = self._noise.run(op, inputs) if self._noise else _reference(op, inputs)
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
            output and _widened(output.view(), output.dtype) for output in op.outputs
        ]
        if self._noise is None:
            return outputs
        share = min(max([0.0, *moves]), 1.0)
        return [None if y is None else self._noise.shaken(y, share * _size(y)) for y in outputs]


class _Noise:
    """Random errors of the sizes that rounding has, in our types and in the reference's."""

    def __init__(self, rounding: float, seed: int) -> None:
        self._rounding, self._random = rounding, np.random.default_rng(seed)

    def shaken(self, values: Array, amounts: Array | float) -> Array:
        if values.dtype != FLOAT32:
            return values
        moved = np.clip(values + self._signs(values) * amounts, -_LARGEST, _LARGEST)
        return np.where(np.isfinite(values), moved, values).astype(FLOAT32)

    def rounded(self, values: Array, dtype: DType, float32_roundings: float = 1.0) -> Array:
        """Whole numbers are left alone, since they may be flags or positions."""
        if dtype not in FLOATS or np.array_equal(values, np.rint(values)):
            return values
        share = max(self._rounding, ROUNDING[dtype.name], float32_roundings * ROUNDING["float32"])
        least = _SMALLEST_FLOAT16_STEP if dtype == np.float16 else 0.0
        return self.shaken(values, share * np.abs(values) + least * (values != 0))

    def weight(self, values: Array, dtype: DType) -> Array:
        return self.rounded(values, dtype)

    def run(self, op: SemanticDispatch, inputs: Inputs) -> Inputs:
        if op.contract.name == "round" and inputs[0] is not None:  # as in ONNX's QuantizeLinear
            inputs = [self.shaken(inputs[0], 0.5 * self._random.random(inputs[0].shape))]
        outputs, roundings = _reference(op, inputs), _float32_roundings(op, inputs)
        outputs = [
            y if y is None or operand is None else self.rounded(y, operand.dtype, roundings)
            for y, operand in zip(outputs, op.outputs, strict=True)
        ]
        if (share := _weights_noise(op)) and (y := outputs[0]) is not None:
            outputs[0] = self.shaken(y, share * np.maximum(_size(y), self._spread(op, inputs)))
        return outputs

    def _spread(self, op: SemanticDispatch, inputs: Inputs) -> Array | float:
        """A product's size if its terms had random signs, as the errors of its weights have."""
        x, *others = inputs
        if x is None or x.dtype != FLOAT32:
            return 0.0
        y = _reference(op, [x * self._signs(x), *others])[0]
        return 0.0 if y is None else _size(y)

    def _signs(self, like: Array) -> Array:
        return 2 * self._random.integers(0, 2, like.shape, np.int8) - np.float32(1)


def _weights_noise(op: SemanticDispatch) -> float:
    """The relative error of an op's quantised operands, or 0 if it has none."""
    names = [value for value in op.attributes.values() if isinstance(value, str | tuple)]
    formats = [n for each in names for n in ([each] if isinstance(each, str) else each)]
    cache = op.inputs[1] if op.contract.name == "paged_attention" else None
    if cache and cache.dtype == INT32:
        formats.append("q8_0")
    return math.hypot(*(quantization_noise(name) for name in formats if name in FORMATS))


def _float32_roundings(op: SemanticDispatch, inputs: Inputs) -> float:
    """How many roundings' worth of error the reference may have had in this op."""
    if op.contract.name == "rope" and inputs[1] is not None:
        return float(np.abs(inputs[1]).max(initial=1))  # Its angles were float32.
    shapes = [array.shape for array in inputs[:2] if array is not None and array.ndim]
    known = op.lowering.op
    if not shapes or not known or not (known.contract.multiplies or known.contract.arithmetics):
        return 1.0
    is_convolution = op.contract.name.startswith("conv")
    return math.sqrt(math.prod(shapes[-1][1:]) if is_convolution else shapes[0][-1]) / 4


def _reference(op: SemanticDispatch, inputs: Inputs) -> Inputs:
    piece = Piece(judge.contract_of(op), op.attributes, {}, inputs, blanks(specs_of(op.outputs)))
    return [
        operand and _widened(expected.value if expected else np.zeros(operand.shape), operand.dtype)
        for expected, operand in zip(piece.expect(), op.outputs, strict=True)
    ]


def _widened(values: Array, dtype: DType) -> Array:
    return np.asarray(values, FLOAT32 if dtype in FLOATS else dtype)


def _size(values: Array) -> Array:
    """The root mean square of each row."""
    squares = np.square(np.nan_to_num(values, posinf=0, neginf=0), dtype=np.float64)
    return np.asarray(np.sqrt(squares.mean(-1, keepdims=True) if values.ndim else squares))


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

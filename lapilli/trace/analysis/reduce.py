"""`reduce`: one op alone, made smaller for as long as it still fails.

Nothing here knows any op. An axis is a set of input axes that the contract lets change together,
and a smaller case is kept if it fails too: when it is run again or, where the fault does not show,
when the recorded outputs are cut to match and the reference confirms that they may be.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lapilli.base.errors import DeviceError, LapilliError
from lapilli.engine.contract import Expected
from lapilli.engine.dtypes import Array
from lapilli.engine.engine import Engine
from lapilli.engine.layout import Layout, Spec
from lapilli.trace.analysis import judge, text
from lapilli.trace.analysis.replay import replay
from lapilli.trace.format.container import Container
from lapilli.trace.format.records import ARRAY, Log, Operand, SemanticDispatch, StoredArray
from lapilli.trace.record.recorder import as_bytes

_SMALL_ENOUGH = 64_000  # bytes of values; below this only the batch and the rows shrink
_MOST_GUESSES = 256


class Dimension(NamedTuple):
    """Axes of one size that shrink together: one, or None, for each input and output."""

    size: int
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]


class Failing(NamedTuple):
    op: SemanticDispatch
    comparisons: list[judge.Comparison]


Attempt = Callable[[Failing, Dimension, slice], Failing | None]


def reduce(
    op: SemanticDispatch, engine: Callable[[], Engine | None], *, in_flight: bool = False
) -> Log:
    """`engine` is called for one only if there is a failure to run again."""
    origin = f"Reduced from {op.title}: {text.signature(op)}."
    if in_flight:
        note = f"{origin} It never finished, so it keeps its size."
        return Log([op.machine], in_flight=[replace(_alone(op), index=0)], notes=[note])
    recorded = _failing(op)
    if recorded is None:
        note = f"{origin} It is not known to break its contract, so it keeps its size."
        return _log(_alone(op), note)
    card = engine()
    if card is not None and (again := _run(op, card)):
        case = _shrink(again, functools.partial(_rerun, engine=card))
        return _log(case.op, f"{origin} Each smaller case was run again on {case.op.machine}.")
    small = _shrink(recorded, _slice).op
    if small is op:
        note = f"{origin} The fault was not reproduced here, and its values cannot be sliced."
        return _log(_alone(op), note)
    return _log(
        small,
        f"{origin} The fault was not reproduced here, so these are slices of the recorded values, "
        "not a run at this size; the dispatches and timings are the original call's.",
    )


def _log(op: SemanticDispatch, note: str) -> Log:
    return Log([op.machine], [replace(op, index=0)], notes=[note])


def _alone(op: SemanticDispatch) -> SemanticDispatch:
    return _rebuilt(op, judge.arrays_of(op.inputs), judge.arrays_of(op.outputs))


def _failing(op: SemanticDispatch) -> Failing | None:
    try:
        comparisons = judge.judge(op)
    except judge.UnjudgedError:
        return None
    return Failing(op, comparisons) if any(c.fails for c in comparisons) else None


def _shrink(case: Failing, attempt: Attempt) -> Failing:
    """The batch and the rows go first. Other axes choose the kernel, so they go only if need be."""
    tried: set[tuple[int | None, ...]] = set()
    while axes := [axis for axis in _axes(case.op) if axis.inputs not in tried]:
        axis = min(axes, key=lambda a: not _is_batch(case.op, a))
        tried.add(axis.inputs)
        batch = _is_batch(case.op, axis)
        while axis.size > 1 and (batch or _nbytes(case.op) > _SMALL_ENOUGH):
            cuts = ((w, attempt(case, axis, w)) for w in _windows(case, axis, leap=batch))
            window, smaller = next(((w, c) for w, c in cuts if c), (None, None))
            if window is None or smaller is None:
                break
            case, axis = smaller, axis._replace(size=window.stop - window.start)
    return case


def _nbytes(op: SemanticDispatch) -> int:
    return sum(o.layout.spec.nbytes for o in filter(None, op.inputs + op.outputs))


def _is_batch(op: SemanticDispatch, axis: Dimension) -> bool:
    """Whether it is a leading axis of the first input that an output has too."""
    first, place = next((o, a) for o, a in zip(op.inputs, axis.inputs, strict=True) if o)
    leading = place is not None and (place == 0 or place < len(first.shape) - 1)
    return leading and any(place is not None for place in axis.outputs)


def _windows(case: Failing, axis: Dimension, *, leap: bool) -> Iterator[slice]:
    """The stretches of an axis to try, those with the worst element first."""
    farthest = judge.worst_of(case.comparisons)
    assert farthest is not None
    place = axis.outputs[farthest.output]
    worst = 0 if place is None else min(farthest.worst.element[place], axis.size - 1)
    half = (axis.size + 1) // 2
    if leap and half > 1:
        yield slice(worst, worst + 1)
    halves = [slice(0, half), slice(axis.size - half, axis.size)]
    yield from halves if worst < half else reversed(halves)


def _axes(op: SemanticDispatch) -> list[Dimension]:
    """For each axis of an input, the fewest others of its size that must grow with it."""
    shapes = [operand.shape if operand else () for operand in op.inputs]
    found: dict[tuple[int | None, ...], Dimension] = {}
    for lead, shape in enumerate(shapes):
        for place, size in enumerate(shape):
            guesses = itertools.islice(_guesses(shapes, lead, place), _MOST_GUESSES)
            if size > 1 and (
                axis := next(filter(None, (_probe(op, g, size) for g in guesses)), None)
            ):
                found.setdefault(axis.inputs, axis)
    return list(found.values())


def _guesses(
    shapes: Sequence[tuple[int, ...]], lead: int, place: int
) -> Iterator[tuple[int | None, ...]]:
    size = shapes[lead][place]
    alike = {
        i: [a for a, n in enumerate(s) if n == size] for i, s in enumerate(shapes) if i != lead
    }
    others = [index for index, places in alike.items() if places]
    for count in range(len(others) + 1):
        for chosen in itertools.combinations(others, count):
            for places in itertools.product(*(alike[index] for index in chosen)):
                guess = {lead: place, **dict(zip(chosen, places, strict=True))}
                yield tuple(map(guess.get, range(len(shapes))))


def _probe(op: SemanticDispatch, inputs: tuple[int | None, ...], size: int) -> Dimension | None:
    """Doubling finds what belongs together where halving would end in a size that broadcasts."""
    doubled = _infer(op, inputs, 2 * size)
    if doubled is None:
        return None
    outputs = [
        next((a for a, n in enumerate(old.shape) if (n, new.shape[a]) == (size, 2 * size)), None)
        if old and new and len(old.shape) == new.ndim
        else None
        for old, new in zip(op.outputs, doubled, strict=True)
    ]
    return Dimension(size, inputs, tuple(outputs))


def _infer(
    op: SemanticDispatch, places: Sequence[int | None], size: int
) -> tuple[Spec | None, ...] | None:
    """The outputs of the op with these axes resized, or None if its contract refuses that."""

    def resized(operand: Operand, place: int | None) -> Spec:
        shape = [size if axis == place else n for axis, n in enumerate(operand.shape)]
        return Spec(shape, operand.dtype)

    specs = [resized(o, place) if o else None for o, place in zip(op.inputs, places, strict=True)]
    try:
        return judge.contract_of(op).outputs(specs, op.attributes)
    except Exception:  # a custom op's rule may refuse in any way
        return None


def _cut(array: Array | None, place: int | None, window: slice) -> Array | None:
    return array if array is None or place is None else array[(slice(None),) * place + (window,)]


def _cut_inputs(op: SemanticDispatch, axis: Dimension, window: slice) -> list[Array | None]:
    arrays = judge.arrays_of(op.inputs)
    return [_cut(array, place, window) for array, place in zip(arrays, axis.inputs, strict=True)]


def _run(op: SemanticDispatch, engine: Engine) -> Failing | None:
    try:
        log = replay(Log(ops=[op]), engine, same_kernels=True)
    except DeviceError:
        raise
    except LapilliError:  # this size, or this op, is not for this engine
        return None
    return None if log.notes else _failing(log.ops[0])


def _rerun(case: Failing, axis: Dimension, window: slice, engine: Engine) -> Failing | None:
    specs = _infer(case.op, axis.inputs, window.stop - window.start)
    if specs is None:
        return None
    return _run(_rebuilt(case.op, _cut_inputs(case.op, axis, window), specs), engine)


def _slice(case: Failing, axis: Dimension, window: slice) -> Failing | None:
    op, specs = case.op, _infer(case.op, axis.inputs, window.stop - window.start)
    if specs is None:
        return None
    inputs = _cut_inputs(op, axis, window)
    try:
        references = judge.expect(
            judge.contract_of(op), op.attributes, inputs, specs, op.arithmetic
        )
    except judge.UnjudgedError:
        return None
    # An output that depends on what was cut away, such as a sum over the rows, loses its values.
    outputs: list[Array | Spec | None] = list(specs)
    for index, actual, expected, _ in case.comparisons:
        place, reference = axis.outputs[index], references[index]
        if reference is not None and _agrees(_cut(expected.value, place, window), reference):
            outputs[index] = _cut(actual, place, window)
    small = _rebuilt(op, inputs, outputs)
    return _failing(replace(small, lowering=replace(small.lowering, sliced=True)))


def _agrees(value: Array | None, reference: Expected) -> bool:
    """Equal but for float64's rounding, which is far below any bound on float32's."""
    if value is None or value.shape != reference.value.shape:
        return False
    ours, theirs = value.astype(np.float64), reference.value.astype(np.float64)
    with np.errstate(all="ignore"):
        close = np.abs(ours - theirs) <= 1e-3 * reference.error + 1e-12 * np.abs(theirs)
    return bool((close | (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))).all())


def _rebuilt(
    op: SemanticDispatch, inputs: Sequence[Array | None], outputs: Sequence[Array | Spec | None]
) -> SemanticDispatch:
    """The op on other operands, each in a storage of its own that holds nothing else."""
    scratch = Container.scratch()

    def rebuilt(old: Operand | None, new: Array | Spec | None, storage: int) -> Operand | None:
        if old is None:
            return None
        layout = old.layout if new is None else _resized(old.layout, new.shape)
        value = None
        if isinstance(new, np.ndarray) and new.size:
            value = StoredArray(scratch.store(ARRAY, as_bytes(new)), None)
        return Operand(layout, storage, 0, layout.byte_span[1], value)

    pairs = zip(op.inputs + op.outputs, [*inputs, *outputs], strict=True)
    operands = tuple(rebuilt(old, new, storage) for storage, (old, new) in enumerate(pairs))
    layouts, count = tuple(o.layout if o else None for o in operands), len(inputs)
    lowering = replace(op.lowering, inputs=layouts[:count], outputs=layouts[count:])
    return replace(op, lowering=lowering, inputs=operands[:count], outputs=operands[count:])


def _resized(layout: Layout, shape: tuple[int, ...]) -> Layout:
    """A contiguous view stays contiguous, and a strided one keeps its strides."""
    if shape == layout.shape:
        return layout
    shrinks = len(shape) == layout.ndim and all(map(int.__le__, shape, layout.shape))
    if layout.is_contiguous or not shrinks:
        return Layout.dense(shape, layout.dtype, layout.offset)
    return layout._replace(shape=shape)

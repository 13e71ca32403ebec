"""`reduce`: one op alone, made smaller for as long as it still fails.

Nothing here knows any op. An axis is a set of input axes that the contract lets change together,
and a smaller case is kept if it fails too: when it is run again or, where the fault does not show,
when the recorded outputs are cut to match and the reference confirms that they may be.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lapilli.base.errors import DeviceError, LapilliError
from lapilli.engine.dtypes import Array
from lapilli.engine.engine import Engine
from lapilli.engine.layout import Layout, Spec
from lapilli.trace.analysis import judge, text
from lapilli.trace.analysis.axes import (
    Dimension,
    Signature,
    Specs,
    UnjudgedError,
    agrees,
    blanks,
    cut,
    specs_of,
)
from lapilli.trace.analysis.replay import replay
from lapilli.trace.analysis.sharing import without_folders
from lapilli.trace.format.container import Container
from lapilli.trace.format.records import ARRAY, Log, Operand, SemanticDispatch, StoredArray
from lapilli.trace.record.recorder import as_bytes

_SMALL_ENOUGH = 64_000  # bytes of values; below this only the batch and the rows shrink


class Failing(NamedTuple):
    op: SemanticDispatch
    kind: str  # of its trouble, which a smaller case must share
    output: int
    element: tuple[int, ...]


Attempt = Callable[[Failing, Dimension, slice], Failing | None]


def reduce(
    op: SemanticDispatch, engine: Callable[[], Engine | None], *, in_flight: bool = False
) -> Log:
    """`engine` is called for one only if there is a failure to run again."""
    origin = f"Reduced from {op.title}: {text.signature(op)}."
    if in_flight:
        note = f"{origin} It never finished, so it keeps its size."
        return Log(
            [op.machine], in_flight=[replace(without_folders(_alone(op)), index=0)], notes=[note]
        )
    recorded = _failing(op)
    if recorded is None:
        note = f"{origin} It is not known to break its contract, so it keeps its size."
        return _log(_alone(op), note)
    card = engine()
    if card is not None and (again := _run(op, card, recorded)):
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
    return Log([op.machine], [replace(without_folders(op), index=0)], notes=[note])


def _alone(op: SemanticDispatch) -> SemanticDispatch:
    return _rebuilt(op, judge.arrays_of(op.inputs), judge.arrays_of(op.outputs))


def _failing(op: SemanticDispatch, like: Failing | None = None) -> Failing | None:
    """An op that keeps its contract counts if a NaN or an infinity begins there."""
    try:
        verdict = judge.judge(op)
    except UnjudgedError:
        return None
    worst, begun, found = verdict.worst, verdict.beginning, None
    if worst and verdict.fault:
        found = Failing(op, "fault", worst.output, worst.element)
    elif begun:
        found = Failing(op, str(begun.actual), begun.output, begun.element)
    return found if found and (like is None or like.kind == found.kind) else None


def _shrink(case: Failing, attempt: Attempt) -> Failing:
    """The batch and the rows go first. Other axes choose the kernel, so they go only if need be."""
    tried: set[tuple[int | None, ...]] = set()
    while axes := [axis for axis in _signature(case.op).dimensions() if axis.inputs not in tried]:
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
    place = axis.outputs[case.output]
    worst = 0 if place is None else min(case.element[place], axis.size - 1)
    half = (axis.size + 1) // 2
    if leap and half > 1:
        yield slice(worst, worst + 1)
    halves = [slice(0, half), slice(axis.size - half, axis.size)]
    yield from halves if worst < half else reversed(halves)


def _signature(op: SemanticDispatch) -> Signature:
    return Signature(judge.contract_of(op), op.attributes, specs_of(op.inputs))


def _infer(op: SemanticDispatch, axis: Dimension, window: slice) -> Specs | None:
    return _signature(op).resized(axis.inputs, window.stop - window.start).outputs()


def _cut_inputs(op: SemanticDispatch, axis: Dimension, window: slice) -> list[Array | None]:
    arrays = judge.arrays_of(op.inputs)
    return [cut(array, place, window) for array, place in zip(arrays, axis.inputs, strict=True)]


def _run(op: SemanticDispatch, engine: Engine, like: Failing) -> Failing | None:
    try:
        log = replay(Log(ops=[op]), engine, same_kernels=True)
    except DeviceError:
        raise
    except LapilliError:  # this size, or this op, is not for this engine
        return None
    return None if log.notes else _failing(log.ops[0], like)


def _rerun(case: Failing, axis: Dimension, window: slice, engine: Engine) -> Failing | None:
    specs = _infer(case.op, axis, window)
    if specs is None:
        return None
    return _run(_rebuilt(case.op, _cut_inputs(case.op, axis, window), specs), engine, case)


def _slice(case: Failing, axis: Dimension, window: slice) -> Failing | None:
    op, specs = case.op, _infer(case.op, axis, window)
    if specs is None:
        return None
    whole = judge.piece_of(op)
    inputs = _cut_inputs(op, axis, window)
    try:
        pairs = zip(
            whole.expect(),
            replace(whole, inputs=inputs, outputs=blanks(specs)).expect(),
            strict=True,
        )
    except UnjudgedError:
        return None
    # An output that depends on what was cut away, such as a sum over the rows, loses its values.
    outputs: list[Array | Spec | None] = list(specs)
    for index, (old, new) in enumerate(pairs):
        if old and new and agrees(cut(old.value, axis.outputs[index], window), new):
            outputs[index] = cut(whole.outputs[index], axis.outputs[index], window)
    small = _rebuilt(op, inputs, outputs)
    return _failing(replace(small, lowering=replace(small.lowering, sliced=True)), case)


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

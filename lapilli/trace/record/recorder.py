"""The observer that turns an engine's calls into records."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from lapilli.base.errors import ArgumentError, DeviceError
from lapilli.base.lru import Lru
from lapilli.engine.bindings.protocol import Timing
from lapilli.engine.core import Call, Callee, Views
from lapilli.engine.dtypes import Array
from lapilli.engine.engine import Engine
from lapilli.engine.runtime.memory import StorageView
from lapilli.engine.runtime.runtime import Runtime
from lapilli.trace.format import patches
from lapilli.trace.format.container import Container, Frame
from lapilli.trace.format.records import ARRAY, Lineage, Log, Operand, SemanticDispatch, StoredArray
from lapilli.trace.record import describe

Operands = tuple[Operand | None, ...]
_VALUES = ("all", "inputs", "none")
_REMEMBERED = 2**14


def check_values(values: str, verb: str) -> None:
    if values not in _VALUES:
        raise ArgumentError(f"{verb}: values is {values!r}; expected one of {', '.join(_VALUES)}")


def as_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class ArrayStore:
    """Reads operands into frames, each version of each view once."""

    def __init__(self, runtime: Runtime, store: Callable[[memoryview], Frame]) -> None:
        self._runtime = runtime
        self._store = store
        self._views: Lru[Hashable, StoredArray] = Lru(_REMEMBERED)
        self._stretches: Lru[Hashable, tuple[int, int, StoredArray]] = Lru(_REMEMBERED)

    def attach(self, operands: Operands, views: Views, unless: Lineage | None = None) -> Operands:
        return tuple(
            operand
            if operand is None
            or view is None
            or not view.layout.size
            or (unless and unless.knows(operand.storage, operand.version))
            else replace(operand, value=self._value(operand, view))
            for operand, view in zip(operands, views, strict=True)
        )

    def _value(self, operand: Operand, view: StorageView) -> StoredArray:
        layout, (low, high) = operand.layout, operand.layout.span
        contents = (operand.storage, operand.version, operand.dtype)
        stretch = self._stretches.get(contents)
        if stretch and stretch[0] <= low and high <= stretch[1]:
            return stretch[2]
        value = self._views.get((contents, layout))
        if value is not None:
            return value
        span = self._runtime.read_span(*view)
        if span.size > layout.size:  # the gaps are not this op's business
            value = StoredArray(self._store(as_bytes(layout.over(span))), None)
        else:
            # A write in place may have changed little, as a token does to a cache.
            earlier, data = (
                self._stretches.get((operand.storage, operand.version - 1, operand.dtype)),
                as_bytes(span),
            )
            patched = earlier and earlier[0] == low and patches.stored_after(earlier[2].frame, data)
            value = StoredArray(patched or self._store(data), low)
            self._stretches.put(contents, (low, high, value))
        return self._views.put((contents, layout), value)


def record_of(
    call: Call, index: int, runtime: Runtime, inputs: Operands, outputs: Operands
) -> SemanticDispatch:
    """Before the call is queued, its record lists every dispatch as still to be timed."""
    dispatches, (scope, source, parts) = call.recipe.dispatches, call.origin
    machine = describe.machine(runtime)
    varies = call.scalars and any(dispatch.scalars for dispatch in dispatches)
    return SemanticDispatch(
        index,
        machine,
        describe.lowering(runtime, call.recipe),
        inputs,
        outputs,
        call.scalars,
        scope,
        source,
        tuple([describe.part(part, place, machine) for place, part in enumerate(parts)]),
        tuple(call.timings or [Timing() for _ in dispatches]),
        tuple([dispatch.push_bytes(call.scalars) for dispatch in dispatches]) if varies else (),
    )


class Recorder:
    """Appends an engine's ops to a log."""

    def __init__(self, runtime: Runtime, values: str) -> None:
        self.log = Log([describe.machine(runtime)])
        self._runtime = runtime
        self._inputs: Operands = ()
        self._lineage = Lineage() if values == "inputs" else None
        self._values = None
        if values != "none":
            scratch = Container.scratch()
            self._values = ArrayStore(runtime, lambda data: scratch.store(ARRAY, data))

    def before(self, call: Call) -> None:
        self._inputs = describe.operands(call.inputs)
        if self._values:
            self._inputs = self._values.attach(self._inputs, call.inputs, self._lineage)

    def after(self, call: Call) -> None:
        outputs, into = describe.operands(call.outputs), self.log.ops
        try:
            if self._values and not self._lineage:
                outputs = self._values.attach(outputs, call.outputs)
        except DeviceError as error:
            into = self.log.in_flight
            self.log.notes.append(str(error))
            raise
        finally:  # whatever interrupts the read, the op was queued
            into.append(record_of(call, len(self.log.ops), self._runtime, self._inputs, outputs))
        if self._lineage:
            self._lineage.note(into[-1])

    def returned(self, callee: Callee, results: Mapping[str, StorageView]) -> None:
        self.log.returns.append(describe.returned(len(self.log.ops), callee, results))

    def abandon(self, call: Call) -> None:
        pass

    def finish(self) -> None:
        with suppress(DeviceError):
            self.wait()

    def wait(self) -> None:
        """Let the device finish, so that the timings are filled in."""
        with self._runtime.lock:
            if self._runtime.is_usable:
                self._runtime.queue.wait()


@contextmanager
def recorded(engine: Engine, values: str) -> Iterator[Log]:
    """A block whose ops, on this thread, go into the log that it gives."""
    core = engine.core
    with core.using("record") as runtime:
        recorder = Recorder(runtime, values)
    with core.observed_by(recorder):
        yield recorder.log
    recorder.wait()

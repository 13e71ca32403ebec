"""Records as frames of a trace file."""

import dataclasses
import struct
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import msgspec

from lapilli.base.errors import LimitError
from lapilli.base.files import replacing
from lapilli.base.lru import Lru
from lapilli.engine.layout import Layout
from lapilli.trace.format import patches, schema
from lapilli.trace.format.container import Container, Frame
from lapilli.trace.format.records import (
    Log,
    Lowering,
    Machine,
    Operand,
    RecordedDispatch,
    Return,
    SemanticDispatch,
)

_REMEMBERED = 4096


class Writer:
    """Writes what a record refers to before the record, and each such thing once."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self._positions: Lru[Hashable, int] = Lru(_REMEMBERED)
        self._patches: dict[patches.Patched, int] = {}

    def machine(self, machine: Machine) -> int:
        return self._once(machine, lambda: self._append(schema.MACHINE, machine))

    def call(self, op: SemanticDispatch) -> int:
        """An op is in flight from here until its `result`. Gives the position that names it."""
        return self._append(schema.CALL, self._call(op))

    def result(self, call: int, op: SemanticDispatch) -> None:
        timings = tuple((timing.start, timing.end) if timing else None for timing in op.timings)
        firsts = tuple(place for place, t in enumerate(op.timings) if t and t.first_use)
        outputs = self._operands(op.outputs)
        self._append(schema.RESULT, schema.Result(call, outputs, timings, firsts))

    def abandon(self, call: int) -> None:
        self._append(schema.ABANDONED, call)

    def returned(self, record: Return) -> None:
        """A return's place in the file says which ops came before it."""
        children = record.children and tuple(map(schema.clean, record.children))
        layouts = tuple(filter(None, (_layout(result.layout) for result in record.results)))
        results = tuple(_operand(result, None) for result in record.results)
        callee = schema.clean(record.scope), children, record.has_scope, record.is_model
        names = tuple(map(schema.clean, record.names))
        self._append(schema.RETURN, schema.Return(*callee, names, layouts, results))

    def note(self, text: str) -> None:
        self._append(schema.NOTE, schema.clean(text))

    def _append(self, kind: bytes, document: Any) -> int:
        return self._container.append(kind, _json(document)).position

    def _once(self, key: Hashable, write: Callable[[], int]) -> int:
        return self._positions.get(key) or self._positions.put(key, write())

    def _call(self, op: SemanticDispatch) -> schema.Call:
        return schema.Call(
            self.machine(op.machine),
            self._once(op.lowering, lambda: self._lowering(op.lowering)),
            schema.clean(op.scope),
            schema.clean(op.source),
            self._operands(op.inputs),
            tuple(_operand(output, None) if output else None for output in op.outputs),
            schema.encode_attributes(op.scalars),
            tuple(map(_words, op.pushes)),
            tuple(map(self._call, op.parts)),
        )

    def _operands(self, operands: Sequence[Operand | None]) -> tuple[schema.Operand | None, ...]:
        return tuple(
            _operand(o, self._values(o.value.frame) if o.value else None) if o else None
            for o in operands
        )

    def _values(self, values: patches.Values) -> int:
        if isinstance(values, Frame) or values.frame.container is self._container:
            return self._copy(patches.frame_of(values))
        whole, chain = values.chain()
        position = self._copy(whole)
        for patch in chain:
            if patch not in self._patches:
                copy = patches.append(self._container, position, patch.frame.read())
                self._patches[patch] = copy.position
            position = self._patches[patch]
        return position

    def _copy(self, frame: Frame) -> int:
        if frame.container is self._container:
            return frame.position
        return self._once(frame, lambda: self._container.store(frame.kind, frame.read()).position)

    def _lowering(self, lowering: Lowering) -> int:
        """Store a lowering. The fields that are named here have another form in a file."""
        name, version, bound = lowering.contract
        fields = _fields(lowering) | {
            "contract": name,
            "version": version,
            "bound": bound,
            "attributes": schema.encode_attributes(lowering.attributes),
            "inputs": tuple(map(_layout, lowering.inputs)),
            "outputs": tuple(map(_layout, lowering.outputs)),
            "launches": [
                _fields(each) | {"spirv": self._module(each.spirv), "push": _words(each.push)}
                for each in lowering.dispatches
            ],
        }
        del fields["dispatches"], fields["recorded_op"]
        return self._container.store(schema.LOWERING, _json(fields)).position

    def _module(self, spirv: bytes | Frame) -> int:
        if isinstance(spirv, Frame):
            return self._copy(spirv)
        store = self._container.store
        return self._once(spirv, lambda: store(schema.SPIRV, zlib.compress(spirv)).position)


def save(log: Log, path: Path) -> None:
    Container.let_go_of(path)
    with replacing(path) as file:
        write(log, file)


def write(log: Log, file: IO[bytes]) -> None:
    container = Container(file, "the new trace", owned=False)
    writer = Writer(container)
    for machine in log.machines:
        writer.machine(machine)
    returns = deque(log.returns)
    for count, op in enumerate(log.ops, start=1):
        writer.result(writer.call(op), op)
        while returns and returns[0].after <= count:
            writer.returned(returns.popleft())
    for op in log.in_flight:
        writer.call(op)
    for text in log.notes:
        writer.note(text)
    if log.replayed:
        container.append(schema.REPLAYED, b"")
    container.commit(log.ending)


def _fields(record: Lowering | RecordedDispatch) -> dict[str, Any]:
    values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {name: dict(v) if isinstance(v, Mapping) else v for name, v in values.items()}


def _json(document: Any) -> bytes:
    data = msgspec.json.encode(document, enc_hook=lambda number: number.item())
    if len(data) > schema.LARGEST_JSON:
        raise LimitError(
            f"trace: one op's description takes {len(data)} bytes, "
            f"and a file allows {schema.LARGEST_JSON}"
        )
    return data


def _words(push: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(push) // 4}I", push)


def _layout(layout: Layout | None) -> schema.Layout | None:
    return layout and schema.Layout(layout.dtype.name, layout.shape, layout.strides, layout.offset)


def _operand(operand: Operand, value: int | None) -> schema.Operand:
    start = operand.value.start if value and operand.value else None
    return schema.Operand(operand.storage, operand.version, operand.storage_bytes, value, start)

"""Reading a trace file. Every reference, count and extent is checked; values stay in the file."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import IO, Any, TypeVar

import msgspec
from msgspec import convert

from lapilli.base.errors import FormatError
from lapilli.engine import dtypes
from lapilli.engine.bindings.protocol import Timing
from lapilli.engine.layout import U32_MAX, Layout
from lapilli.trace.format import migration, patches, schema
from lapilli.trace.format.container import Container, Frame
from lapilli.trace.format.records import (
    ARRAY,
    Log,
    Lowering,
    Machine,
    Operand,
    RecordedDispatch,
    Return,
    SemanticDispatch,
    StoredArray,
    Word,
)

Item = TypeVar("Item")
Fields = dict[str, Any]


def read(file: IO[bytes], name: str) -> Log:
    """The log in an open file, which it takes over."""
    container = Container(file, name)
    try:
        reader = _Reader(Log(ending=container.verify()))
        for frame in container.frames():
            try:
                reader.take(frame)
            except FormatError:
                raise
            except (ValueError, msgspec.MsgspecError, RecursionError) as error:
                place = f"the {frame.kind!r} frame at byte {frame.position}"
                raise container.damaged(f"{place}: {str(error)[:200]}") from None
    except BaseException:
        file.close()
        raise
    return reader.finish()


class _Reader:
    """Its methods raise ValueError for a frame that makes no sense."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._arrays: dict[int, patches.Values] = {}
        self._modules: dict[int, Frame] = {}
        self._machines: dict[int, Machine] = {}
        self._lowerings: dict[int, Lowering] = {}
        self._calls: dict[int, SemanticDispatch] = {}  # those that have no result yet

    def take(self, frame: Frame) -> None:
        """A kind of frame that this release does not know is passed over."""
        if frame.kind == ARRAY:
            self._arrays[frame.position] = frame
        elif frame.kind == patches.PATCH:
            changes = frame.read()
            base = _find(self._arrays, patches.base_position(changes), "array")
            patches.runs_of(changes, base.size)
            self._arrays[frame.position] = patches.Patched(frame, base, base.size)
        elif frame.kind == schema.SPIRV:
            self._modules[frame.position] = frame
        elif frame.kind == schema.MACHINE:
            self._machines[frame.position] = _decode(frame, Machine)
        elif frame.kind == schema.LOWERING:
            self._lowerings[frame.position] = self._lowering(_decode(frame, Fields))
        elif frame.kind == schema.CALL:
            self._calls[frame.position] = self._call(_decode(frame, schema.Call), 0)
        elif frame.kind == schema.RESULT:
            self._result(_decode(frame, schema.Result))
        elif frame.kind == schema.ABANDONED:
            self._pop_call(_decode(frame, int))
        elif frame.kind == schema.RETURN:
            self._return(_decode(frame, schema.Return))
        elif frame.kind == schema.NOTE:
            self._log.notes.append(_decode(frame, str))
        elif frame.kind == schema.REPLAYED:
            self._log.replayed = True

    def finish(self) -> Log:
        log = self._log
        log.machines = list(self._machines.values())
        for index, op in enumerate(self._calls.values(), start=len(log.ops)):
            timings = tuple(Timing() for _ in op.lowering.dispatches)
            log.in_flight.append(replace(op, index=index, timings=timings))
        return log

    def _pop_call(self, position: int) -> SemanticDispatch:
        _find(self._calls, position, "call")
        return self._calls.pop(position)

    def _result(self, result: schema.Result) -> None:
        op = self._pop_call(result.call)
        _require(
            len(result.timings) == len(op.lowering.dispatches), "timings and dispatches differ"
        )
        timings = tuple(
            pair and Timing(*pair, place in result.first_uses)
            for place, pair in enumerate(result.timings)
        )
        for start, end in filter(None, result.timings):
            _require(start is None or end is None or start <= end, "a timing runs backwards")
        outputs = self._operands(result.outputs, op.lowering.outputs)
        for output in filter(None, outputs):
            _require(output.layout.size <= _reach(output.layout), "an output overlaps itself")
        self._log.ops.append(
            replace(op, index=len(self._log.ops), outputs=outputs, timings=timings)
        )

    def _return(self, stored: schema.Return) -> None:
        counts = {len(stored.results), len(stored.layouts), len(stored.names)}
        _require(len(counts) == 1, "results, layouts and names differ in number")
        results = tuple(map(self._operand, stored.results, map(_layout, stored.layouts)))
        callee = stored.scope, stored.children, stored.has_scope, stored.is_model
        self._log.returns.append(Return(len(self._log.ops), *callee, stored.names, results))

    def _call(self, call: schema.Call, index: int) -> SemanticDispatch:
        lowering = _find(self._lowerings, call.lowering, "lowering")
        pushes = tuple(map(_push, call.pushes))
        if pushes:
            sizes = [len(dispatch.push) for dispatch in lowering.dispatches]
            _require(list(map(len, pushes)) == sizes, "push constants and dispatches differ")
        parts = tuple(self._call(part, place) for place, part in enumerate(call.parts))
        for part in parts:
            _require(not part.lowering.dispatches and not part.parts, "a part has work of its own")
        return SemanticDispatch(
            index,
            _find(self._machines, call.machine, "machine"),
            lowering,
            self._operands(call.inputs, lowering.inputs),
            self._operands(call.outputs, lowering.outputs),
            schema.decode_attributes(call.scalars),
            call.scope,
            call.source,
            parts,
            pushes=pushes,
        )

    def _operands(
        self, operands: Sequence[schema.Operand | None], layouts: Sequence[Layout | None]
    ) -> tuple[Operand | None, ...]:
        matching = [operand is None for operand in operands] == [view is None for view in layouts]
        _require(matching, "its operands are not those of its lowering")
        return tuple(
            self._operand(operand, layout) if operand and layout else None
            for operand, layout in zip(operands, layouts, strict=True)
        )

    def _operand(self, operand: schema.Operand, layout: Layout) -> Operand:
        width, (low, high) = layout.dtype.itemsize, layout.span
        _require(high * width <= operand.storage_bytes, "an operand reaches past its storage")
        value = None
        if operand.value is not None:
            value = StoredArray(_find(self._arrays, operand.value, "array"), operand.start)
            count, spare = divmod(value.frame.size, width)
            if value.start is None:
                fits = count == layout.size
            else:
                fits = value.start <= low and high <= value.start + count
            _require(fits and not spare, "an operand does not fit its values")
        return Operand(layout, operand.storage, operand.version, operand.storage_bytes, value)

    def _lowering(self, fields: Fields) -> Lowering:
        """Replace the fields that a file holds in another form, and then check all of them."""
        launches = convert(fields.get("launches"), list[Fields])
        fields |= {
            "contract": [fields.get(name) for name in ("contract", "version", "bound")],
            "attributes": schema.decode_attributes(convert(fields.get("attributes"), Fields)),
            "inputs": _layouts(fields.get("inputs")),
            "outputs": _layouts(fields.get("outputs")),
            "dispatches": [self._dispatch_fields(launch) for launch in launches],
            "recorded_op": None,
        }
        lowering = convert(fields, Lowering)
        slots = len(lowering.inputs) + len(lowering.outputs) + len(lowering.scratch)
        for dispatch in lowering.dispatches:
            _check_dispatch(dispatch, slots)
        return migration.with_arithmetic(lowering)

    def _dispatch_fields(self, fields: Fields) -> Fields:
        return fields | {
            "spirv": _find(self._modules, convert(fields.get("spirv"), int), "SPIR-V module"),
            "push": _push(convert(fields.get("push"), list[Word])),
        }


def _check_dispatch(dispatch: RecordedDispatch, slots: int) -> None:
    _require(all(b.slot < slots for b in dispatch.bindings), "a binding has no buffer")
    _require(len(dispatch.push) == 4 * len(dispatch.push_types), "push constants and names differ")
    known = all(number < len(dispatch.constants) for number in dispatch.constant_ids.values())
    _require(known, "a specialization constant has no value")


def _decode(frame: Frame, kind: type[Item]) -> Item:
    _require(frame.size <= schema.LARGEST_JSON, f"it is larger than {schema.LARGEST_JSON} bytes")
    return msgspec.json.decode(frame.read(), type=kind)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _find(known: Mapping[int, Item], position: int, what: str) -> Item:
    if position not in known:
        raise ValueError(f"there is no {what} at byte {position}")
    return known[position]


def _push(words: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


def _reach(layout: Layout) -> int:
    low, high = layout.span
    return high - low


def _layouts(stored: Any) -> list[Layout | None]:
    views = convert(stored, list[schema.Layout | None])
    return [None if view is None else _layout(view) for view in views]


def _layout(stored: schema.Layout) -> Layout:
    _require(len(stored.shape) == len(stored.strides), "a shape and its strides differ in rank")
    layout = Layout(stored.shape, stored.strides, stored.offset, dtypes.resolve(stored.dtype, ""))
    layout.spec.check_u32("trace", "an operand")
    low, high = layout.byte_span
    _require(low >= 0 and high <= U32_MAX, "a view reaches outside any storage")
    _require(all(abs(step) <= U32_MAX for step in layout.strides), "a stride passes 32 bits")
    return layout

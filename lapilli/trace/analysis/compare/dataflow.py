"""A trace as a graph of single ops, in which each fused op is replaced by its parts."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from lapilli.base.errors import LapilliError
from lapilli.engine.contract import REGISTRY
from lapilli.engine.dtypes import FLOATS
from lapilli.engine.layout import Layout
from lapilli.ops.fused.parts import parse_parts
from lapilli.trace.analysis.axes import specs_of
from lapilli.trace.analysis.flow import Source, last_writers, producers
from lapilli.trace.format.records import Operand, Return, SemanticDispatch

_FEWEST_RECOGNISED = 8  # elements, below which equal bytes may be chance
_Writes = dict[int, list[tuple[Operand, Source]]]
_OWN_MODELS = re.compile(r"(^|[/\\])lapilli[/\\]models[/\\]")


class View(NamedTuple):
    """An operand, and the results that it is a view of. A weight or an upload has none."""

    operand: Operand
    writers: tuple[Source, ...]

    @property
    def key(self) -> tuple[int, int, Layout]:
        return self.operand.storage, self.operand.version, self.operand.layout

    @property
    def extent(self) -> tuple[int, int, tuple[int, int]]:
        """What a view has in common with its reshapes and transposes."""
        return self.operand.storage, self.operand.version, self.operand.layout.span

    @property
    def place(self) -> int:
        """The place of the last op that wrote it, or -1."""
        return max((source.op for source in self.writers), default=-1)


class Returned(NamedTuple):
    """A trace's `Return`, in terms of places."""

    record: Return
    views: dict[str, View]  # by name, of the results that the trace's ops computed or read
    end: int  # the place of the last op that is known to have run before the call returned


class Dataflow:
    """The ops by their place, with what each reads and who reads each result."""

    def __init__(self, recorded: Sequence[SemanticDispatch], returns: Sequence[Return]) -> None:
        unused_storages = itertools.count(-1, -1)
        parts = [_parts(op, unused_storages) for op in recorded]
        pairs = [(part, op) for op, each in zip(recorded, parts, strict=True) for part in each]
        self.ops = _through_the_host([part for part, _ in pairs])
        self.recorded = [op for _, op in pairs]  # for each place, the op that ran
        # Lapilli's own models pad their steps, and compute logits for the last tokens only.
        self.is_padded = any(_OWN_MODELS.search(op.source) for op in self.ops)
        self.reads: list[list[View | None]] = []
        self.readers: dict[Source, list[tuple[int, View]]] = defaultdict(list)
        for place, (op, sources) in enumerate(zip(self.ops, producers(self.ops), strict=True)):
            inputs = zip(op.inputs, sources, strict=True)
            self.reads.append([View(x, tuple(each)) if x else None for x, each in inputs])
            for view in filter(None, self.reads[place]):
                for source in view.writers:
                    self.readers[source].append((place, view))
        starts = [0, *itertools.accumulate(map(len, parts))]  # of each recorded op's places
        writes = self._writes(recorded, starts) if returns else {}
        reads = (view for views in self.reads for view in views if view and not view.writers)
        uploads: dict[Hashable, View] = {view.key: view for view in reads}
        self.returns = [
            _returned(each, writes, uploads, starts)
            for each in returns
            if each.after <= len(recorded)
        ]

    def result(self, source: Source) -> View:
        operand = self.ops[source.op].outputs[source.output]
        assert operand is not None
        return View(operand, (source,))

    def results(self, place: int) -> list[Source]:
        outputs = enumerate(self.ops[place].outputs)
        return [Source(place, slot) for slot, output in outputs if output and output.layout.size]

    def _writes(self, recorded: Sequence[SemanticDispatch], starts: Sequence[int]) -> _Writes:
        """List the results by their storage in the trace, which for a part's is the part's own."""
        writes: _Writes = defaultdict(list)
        for op, start, end in zip(recorded, starts, starts[1:], strict=False):
            for source in (s for place in range(start, end) for s in self.results(place)):
                named = result = self.result(source).operand
                if result.storage < 0:
                    named = next(filter(None, op.parts[source.op - start].outputs), result)
                writes[named.storage].append((result, source))
        return writes


def _returned(
    record: Return, writes: _Writes, uploads: Mapping[Hashable, View], starts: Sequence[int]
) -> Returned:
    views = {}
    for name, operand in zip(record.names, record.results, strict=True):
        earlier = writes.get(operand.storage, [])
        earlier = earlier[: bisect.bisect_left(earlier, starts[record.after], key=_place)]
        if earlier and earlier[-1][0].storage < 0:  # It lies inside a fused op.
            views[name] = View(replace(earlier[-1][0], layout=operand.layout), (earlier[-1][1],))
        elif earlier and earlier[-1][0].version == operand.version:
            if writers := last_writers(operand, earlier):
                views[name] = View(operand, tuple(writers))
        elif upload := uploads.get(View(operand, ()).key):
            views[name] = upload
    # A fused op may hold both the call's last steps and the program's next ones.
    last_op = starts[record.after - 1] if record.after else -1
    return Returned(record, views, max([last_op, *(view.place for view in views.values())]))


def _place(write: tuple[Operand, Source]) -> int:
    return write[1].op


def _parts(op: SemanticDispatch, unused_storages: Iterator[int]) -> list[SemanticDispatch]:
    """The ops that a fused op stands for. The results between them have no recorded values."""
    values, outputs, ops = list(op.inputs), list(op.outputs), []
    try:
        parts = parse_parts(op.contract.name, op.attributes.get("parts", ()), len(values), REGISTRY)
        read = {operand for part in parts for operand in part.operands}
        for part, record in zip(parts, op.parts, strict=True):
            inputs = tuple(part.pick(values))
            specs = part.contract.outputs(specs_of(inputs), part.keywords)
            if len(values) in read and specs[0]:
                layout = Layout.dense(specs[0].shape, specs[0].dtype)
                kept = Operand(layout, next(unused_storages), 0, layout.byte_span[1])
                results = (kept, *[None] * (len(specs) - 1))
            else:
                results = tuple(outputs.pop(0) for _ in specs)
            values.append(results[0])
            lowering = replace(record.lowering, attributes=part.keywords)
            ops.append(
                replace(record, lowering=lowering, scalars={}, inputs=inputs, outputs=results)
            )
    except (LapilliError, ValueError, IndexError):  # It is not fused, or its parts are not known.
        return [op]
    return ops


def _through_the_host(ops: list[SemanticDispatch]) -> list[SemanticDispatch]:
    """Let an op read an earlier result in the place of an upload that has the same bytes.

    A result takes that way at a graph break, and would otherwise seem to be a new input.
    """
    written: dict[tuple[str, int], list[Operand]] = defaultdict(list)
    versions: dict[int, int] = {}
    originals: dict[tuple[int, int, tuple[int, int]], Operand | None] = {}

    def kind(operand: Operand) -> tuple[str, int]:
        low, high = operand.layout.span
        return operand.dtype.name, high - low

    def original_of(upload: Operand) -> Operand | None:
        earlier = written[kind(upload)]
        data = earlier and _stretch(upload)
        return next((o for o in reversed(earlier) if data and _stretch(o) == data), None)

    def linked(operand: Operand | None) -> Operand | None:
        if not operand or operand.storage in versions or operand.dtype not in FLOATS:
            return operand
        if (key := View(operand, ()).extent) not in originals:
            originals[key] = original_of(operand)
        original = originals[key]
        if original is None or versions[original.storage] != original.version:
            return operand
        shift = original.layout.span[0] - operand.layout.span[0]
        layout = operand.layout._replace(offset=operand.layout.offset + shift)
        return replace(original, layout=layout)

    relinked = []
    for op in ops:
        relinked.append(replace(op, inputs=tuple(map(linked, op.inputs))))
        for output in filter(None, op.outputs):
            versions[output.storage] = output.version
            if output.layout.size >= _FEWEST_RECOGNISED:
                written[kind(output)].append(output)
    return relinked


def _stretch(operand: Operand) -> bytes | None:
    """The bytes that an operand spans, if they were recorded as they lay in memory."""
    if operand.value is None or operand.value.start is None:
        return None
    start = operand.value.start * operand.dtype.itemsize
    low, high = operand.layout.byte_span
    return bytes(operand.value.frame.read()[low - start : high - start])

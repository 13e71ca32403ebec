"""`export`: Chrome's trace-event JSON, which Perfetto opens."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from lapilli.trace.analysis import show, text
from lapilli.trace.format.records import Log, Machine, SemanticDispatch

_UNTIMED_NS = 1000


class Span(NamedTuple):
    """When one dispatch ran, in nanoseconds from the first on its engine."""

    start: int
    end: int
    op: SemanticDispatch
    place: int  # in the op's dispatches


def spans(log: Log) -> dict[Machine, list[Span]]:
    """Each engine's dispatches in the order that they ran, and clipped so that none overlap.

    One that has no timing gets a microsecond after the one that was recorded before it.
    """
    found: dict[Machine, list[Span]] = defaultdict(list)
    for op in log.ops:
        line = found[op.machine]
        for place, timing in enumerate(filter(None, op.timings)):
            if timing.start is None or timing.end is None:
                start = line[-1].end if line else 0
                line.append(Span(start, start + _UNTIMED_NS, op, place))
            else:
                line.append(Span(timing.start, timing.end, op, place))
    return {machine: list(_clipped(line)) for machine, line in found.items() if line}


def chrome_trace(log: Log) -> dict[str, Any]:
    events = []
    for process, (machine, line) in enumerate(spans(log).items(), start=1):
        ids = {"pid": process, "tid": 1}
        events.append({"ph": "M", "name": "process_name", "args": {"name": str(machine)}, **ids})
        queue = f"queue ({machine.timed_by.removeprefix('the ')})"
        events.append({"ph": "M", "name": "thread_name", "args": {"name": queue}, **ids})
        events += [event | ids for event in _nested(line)]
    about = {"machines": [asdict(m) for m in log.machines], "remarks": text.remarks(log)}
    return {"traceEvents": events, "displayTimeUnit": "ns", "otherData": about}


def _clipped(line: list[Span]) -> Iterator[Span]:
    line = sorted(line, key=lambda span: span.start)
    origin, free = line[0].start, 0
    for span in line:
        start = max(free, span.start - origin)
        free = max(start + 1, span.end - origin)
        yield span._replace(start=start, end=free)


def _nested(line: list[Span]) -> list[dict[str, Any]]:
    """Slices of scopes around ops around dispatches, each after the one that holds it.

    The scheduler may put other work between two dispatches of an op, which then has two slices.
    """
    slices: list[_Slice] = []
    path: list[str | int] = []
    holders: list[_Slice] = []
    for span in line:
        op, dispatch = span.op, span.op.dispatches[span.place]
        above, path = path, [*show.scope_path(op), op.index]
        del holders[show.shared_depth(above, path) :]
        for name in path[len(holders) :]:
            if isinstance(name, str):
                holders.append(_Slice(name, "scope", span.start, {}))
            else:
                details = {"index": op.index, **{k: v for k, v in text.identify(op) if v}}
                holders.append(_Slice(op.contract.name, "op", span.start, details))
            slices.append(holders[-1])
        slices.append(
            _Slice(dispatch.kernel, "dispatch", span.start, show.dispatch_document(dispatch))
        )
        for holder in (*holders, slices[-1]):
            holder.end = span.end
    return [item.event() for item in slices]


class _Slice:
    def __init__(self, name: str, category: str, start: int, details: dict[str, Any]) -> None:
        self._fields = {"ph": "X", "name": name, "cat": category, "args": details}
        self._start = self.end = start

    def event(self) -> dict[str, Any]:
        return {**self._fields, "ts": self._start / 1e3, "dur": (self.end - self._start) / 1e3}

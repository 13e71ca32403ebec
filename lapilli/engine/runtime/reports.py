"""Faults that only a kernel can find, such as a bad index or an integer sum that overflows.

Each launch that may meet one gets a report of its own. The bytes that it writes are marked with
that report and with those of all that it read. Every read of bytes whose report failed raises,
until they are overwritten.
"""

import heapq
import threading
import weakref
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lapilli.base.errors import LapilliError, OutOfRangeError
from lapilli.base.interrupts import Uninterrupted
from lapilli.engine.bindings.protocol import Binding, Region
from lapilli.engine.contract import BAD_INDEX, REGISTRY
from lapilli.engine.layout import Layout
from lapilli.engine.runtime.memory import Lease, Storage

MOST_PENDING = 32
_MOST_MARKS = 4 * MOST_PENDING  # on one storage, before they are merged
_ZEROS = np.zeros(16, np.uint8)


def fault_code(name: str) -> int:
    """How a kernel names its op in a report. Never zero."""
    return zlib.crc32(name.encode()) | 1


@dataclass(eq=False)
class Report:
    lease: Lease
    pending: bool = True
    error: LapilliError | None = None
    raised: bool = False  # in any thread

    @property
    def region(self) -> Region:
        return self.lease.region

    @property
    def matters(self) -> bool:
        return self.pending or self.error is not None


class Extent(NamedTuple):
    """The bytes from a view's first element to its last, and whether the view has all of them."""

    low: int
    high: int
    is_dense: bool

    @staticmethod
    def of(view: Layout) -> "Extent":
        low, high = view.byte_span
        return Extent(low, high, view.size * view.dtype.itemsize == high - low)

    def overlaps(self, low: int, high: int) -> bool:
        return max(self.low, low) < min(self.high, high)


class Mark(NamedTuple):
    """The bytes of a storage from `low` to `high` rest on this report."""

    report: Report
    low: int
    high: int


def reports_of(storage: Storage, extent: Extent) -> list[Report]:
    """The pending and failed reports that these bytes rest on."""
    return [
        report
        for report, low, high in storage.marks
        if report.matters and extent.overlaps(low, high)
    ]


def mark(storage: Storage, written: Extent, reports: Sequence[Report]) -> None:
    """Note that a write rests on `reports`. A dense one erases the marks that it covers."""
    marks = [Mark(report, written.low, written.high) for report in reports]
    for old in storage.marks:
        if old.report.matters:
            marks.extend(_outside(old, written) if written.is_dense else [old])
    storage.marks = _merged(marks) if len(marks) > _MOST_MARKS else marks


def distinct(reports: Iterable[Report]) -> list[Report]:
    """The pending reports, once each, and the first failed one, which is enough for an error."""
    unique = dict.fromkeys(reports)
    failed = [report for report in unique if report.error]
    return failed[:1] + [report for report in unique if report.pending]


def raise_first(reports: Sequence[Report]) -> None:
    errors = [report.error for report in reports if report.error]
    for report in reports:
        report.raised = report.error is not None
    if errors:
        raise type(errors[0])(*errors[0].args)  # a new one, since each has its own traceback


def _outside(old: Mark, written: Extent) -> Iterator[Mark]:
    if old.low < written.low:
        yield old._replace(high=min(old.high, written.low))
    if old.high > written.high:
        yield old._replace(low=max(old.low, written.high))


def _merged(marks: Sequence[Mark]) -> list[Mark]:
    """One mark for each pending report, and one for all that failed. They also cover the gaps."""
    first_failed = next((report for report, _, _ in marks if report.error), None)
    merged: dict[Report, Mark] = {}
    for own, low, high in marks:
        report = first_failed if first_failed and own.error else own
        known = merged.get(report, Mark(report, low, high))
        merged[report] = Mark(report, min(known.low, low), max(known.high, high))
    return list(merged.values())


@dataclass
class _PerThread(threading.local):
    launched: list[Report] = field(default_factory=list)


class Reports:
    """The buffers that kernels report in."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._thread = _PerThread()
        self._free: list[Lease] = []  # the oldest goes first, so that prepared work is reused
        self._failed: set[weakref.ref[Report]] = set()  # as in `Repacks`, this is no WeakSet
        self.pending: list[Report] = []

    def open(self) -> Report:
        """A report for work that this thread is about to queue."""
        with Uninterrupted():
            if not self._free:
                buffer = self._binding.allocate(_ZEROS.size, host=True)
                self._binding.upload(buffer, _ZEROS)
                self._free.append(Lease(len(self.pending), Region(buffer, 0, buffer.size)))
            report = Report(heapq.heappop(self._free))
            self.pending.append(report)
        unheard = [old for old in self._thread.launched if old.matters and not old.raised]
        self._thread.launched = [*unheard[-2 * MOST_PENDING :], report]
        return report

    @property
    def any_open(self) -> bool:
        """Whether any storage can have a mark that matters."""
        return bool(self.pending or self._failed)

    def collect(self) -> None:
        """Read the pending reports. The device has finished."""
        with Uninterrupted():
            while self.pending:
                self._read(self.pending[-1])
                heapq.heappush(self._free, self.pending.pop().lease)

    def collect_early(self, reports: Collection[Report], after: int) -> None:
        """Read some reports, whose work ended within the binding's first `after` submissions."""
        with Uninterrupted():
            for report in reports:
                if report.pending:
                    self._read(report, after)
                    self.pending.remove(report)
                    heapq.heappush(self._free, report.lease)

    def raise_own(self) -> None:
        """Raise a fault of this thread's work that no read has raised."""
        raise_first([report for report in self._thread.launched if not report.raised])

    def launched(self) -> set[Report]:
        """The reports that `raise_own` would look at."""
        return set(self._thread.launched)

    def dismiss(self, reports: Collection[Report]) -> None:
        """Keep `raise_own` from raising these, whose work this thread has thrown away."""
        self._thread.launched = [r for r in self._thread.launched if r not in reports]

    def _read(self, report: Report, after: int | None = None) -> None:
        words = self._binding.download(report.region.buffer, 0, 12, after)
        code, _, second = words.view(np.uint32).tolist()
        if code:
            report.error = _error(code, int(words.view(np.int32)[1]), second)
            self._failed.add(weakref.ref(report, self._failed.discard))
            self._binding.upload(report.region.buffer, _ZEROS)
        report.pending = False


def _error(code: int, first: int, second: int) -> LapilliError:
    name = next((name for name in REGISTRY if fault_code(name) == code), "an op")
    fault = REGISTRY[name].fault if name in REGISTRY else BAD_INDEX
    if isinstance(fault, str):
        return OutOfRangeError(fault.format(first, second, op=name))
    return fault(first, second)

"""Bad indices, which only a kernel can find, on their way to the caller whose result they spoil.

Each launch that may meet one gets a report of its own. Storages carry the reports of all that they
were computed from, and a read raises those that failed, once in each thread.
"""

import heapq
import threading
import weakref
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from lapilli.base.errors import OutOfRangeError
from lapilli.base.interrupts import Uninterrupted
from lapilli.engine.bindings.protocol import Binding, Region
from lapilli.engine.contract import BAD_INDEX, REGISTRY
from lapilli.engine.runtime.memory import Lease, Storage

MOST_PENDING = 32
_MOST_CARRIED = 2 * MOST_PENDING
_ZEROS = np.zeros(16, np.uint8)


def fault_code(name: str) -> int:
    """How a kernel names its op in a report. Never zero."""
    return zlib.crc32(name.encode()) | 1


@dataclass(eq=False)
class IndexReport:
    lease: Lease
    pending: bool = True
    error: str | None = None
    told: bool = False  # to any thread

    @property
    def region(self) -> Region:
        return self.lease.region


@dataclass
class _PerThread(threading.local):
    launched: list[IndexReport] = field(default_factory=list)
    told: weakref.WeakSet[IndexReport] = field(default_factory=weakref.WeakSet)


class Reports:
    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._thread = _PerThread()
        self._free: list[Lease] = []  # the oldest goes first, so that prepared work is reused
        self._failed: weakref.WeakSet[IndexReport] = weakref.WeakSet()
        self.pending: list[IndexReport] = []

    def open(self) -> IndexReport:
        """A report for work that this thread is about to queue."""
        with Uninterrupted():
            if not self._free:
                buffer = self._binding.allocate(_ZEROS.size, host=True)
                self._binding.upload(buffer, _ZEROS)
                self._free.append(Lease(len(self.pending), Region(buffer, 0, buffer.size)))
            report = IndexReport(heapq.heappop(self._free))
            self.pending.append(report)
        mine = self._thread
        mine.launched = _carried([*(r for r in mine.launched if not r.told), report])
        return report

    @property
    def any_open(self) -> bool:
        """Whether any storage can be carrying a report that matters."""
        return bool(self.pending or self._failed)

    def pass_on(
        self, own: IndexReport | None, read: Iterable[Storage | None], written: Iterable[Storage]
    ) -> None:
        """`read` includes a storage that is written only in part."""
        inherited = [report for storage in read if storage for report in storage.reports]
        reports = tuple(_carried([*inherited, own] if own else inherited))
        for storage in written:
            storage.reports = reports

    def collect(self) -> None:
        """Read the pending reports. The device has finished."""
        with Uninterrupted():
            while self.pending:
                self._read(self.pending[-1])
                heapq.heappush(self._free, self.pending.pop().lease)

    def raise_for(self, storage: Storage) -> None:
        self._raise([report for report in storage.reports if report not in self._thread.told])

    def raise_own(self) -> None:
        """For what this thread launched, and nobody has heard of."""
        self._raise([report for report in self._thread.launched if not report.told])

    def _raise(self, reports: Sequence[IndexReport]) -> None:
        failed = [report for report in reports if report.error]
        for report in failed:
            report.told = True
            self._thread.told.add(report)
        if failed:
            raise OutOfRangeError(failed[0].error)

    def _read(self, report: IndexReport) -> None:
        words = self._binding.download(report.region.buffer, 0, 12)
        code, _, length = words.view(np.uint32)
        if code:
            name = next((name for name in REGISTRY if fault_code(name) == code), "an op")
            template = REGISTRY[name].fault if name in REGISTRY else BAD_INDEX
            report.error = template.format(words.view(np.int32)[1], length, op=name)
            self._failed.add(report)
            self._binding.upload(report.region.buffer, _ZEROS)
        report.pending = False


def _carried(reports: Iterable[IndexReport]) -> list[IndexReport]:
    return [r for r in dict.fromkeys(reports) if r.pending or r.error][-_MOST_CARRIED:]

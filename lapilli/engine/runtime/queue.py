"""Work that has been recorded and has not finished."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from lapilli.base.errors import DeviceError, OutOfMemoryError
from lapilli.base.interrupts import Uninterrupted
from lapilli.engine.bindings.protocol import Binding, BoundDispatch, Buffer, Bytes
from lapilli.engine.runtime import schedule
from lapilli.engine.runtime.monitor import Monitor
from lapilli.engine.runtime.pace import Pace

_NAMED_OPS = 16


class Prepared(NamedTuple):
    """Dispatches that the binding has recorded, to be queued any number of times."""

    batch: Any
    cost: float


class Queue:
    def __init__(self, binding: Binding, budget: float) -> None:
        self._binding = binding
        # An emulated card gets each op whole and at once, so that a hazard is raised by its call.
        self._at_once = binding.device.is_emulated
        is_gpu = not (binding.device.is_software or self._at_once)
        self.pace = Pace(math.inf if self._at_once else budget, adapts=is_gpu)
        self._ready: list[Prepared] = []
        self._dispatches: list[BoundDispatch] = []  # these come after `_ready`
        self._cost = 0.0
        self._names: deque[str] = deque(maxlen=_NAMED_OPS)
        self.idle = True
        self.lost: str | None = None
        self.monitor: Monitor | None = None

    def prepare(
        self, dispatches: Sequence[BoundDispatch], *, whole: bool = False
    ) -> list[Prepared]:
        """Record dispatches for `push_prepared`.

        With `whole`, a software driver, which no watchdog resets, gets one submission however
        long it runs.
        """
        free = whole and self._binding.device.is_software
        costs = [0.0 if free else dispatch.cost for dispatch in dispatches]
        prepared = []
        for run in schedule.runs(costs, self.pace.budget):
            batch = self.record(dispatches[run])
            if self.monitor is not None:
                batch = self.monitor.prepared(batch, dispatches[run])
            prepared.append(Prepared(batch, sum(costs[run])))
        return prepared

    def record(self, dispatches: Sequence[BoundDispatch]) -> Any:
        """Return the binding's batch for some dispatches."""
        with self.guarded():
            return self._binding.prepare(schedule.stages(dispatches))

    def push(self, name: str, dispatches: Sequence[BoundDispatch]) -> None:
        """Queue one op's dispatches, all or none. Call `relieve` when its records are made."""
        if not dispatches:
            return
        if self.monitor is not None:
            dispatches = self.monitor.queued(dispatches)
        self.idle = False
        self._names.append(name)
        for dispatch in dispatches:
            self._cost += dispatch.cost
        self._dispatches.extend(dispatches)

    def push_prepared(self, name: str, batches: Sequence[Prepared]) -> None:
        if not batches:
            return
        if self.monitor is not None:
            timed = self.monitor.replayed([each.batch for each in batches])
            batches = list(map(Prepared, timed, [each.cost for each in batches]))
        self._seal()
        self.idle = False
        self._names.append(name)
        for batch in batches:
            self._cost += batch.cost
        self._ready.extend(batches)

    def relieve(self) -> None:
        """Submit if it is time to."""
        pending = len(self._dispatches) + len(self._ready)
        if self._at_once or self.pace.is_due(self._cost, pending, replayed=bool(self._ready)):
            self.flush()

    def flush(self) -> None:
        self._seal()
        if not self._ready:
            return
        with self.guarded():
            for run in list(schedule.runs([batch.cost for batch in self._ready], self.pace.budget)):
                count = run.stop - run.start
                with Uninterrupted():
                    self._binding.submit([batch.batch for batch in self._ready[:count]])
                    self.pace.submitted(sum(batch.cost for batch in self._ready[:count]))
                    del self._ready[:count]
                with self.pace.blocked():
                    self._binding.throttle()
        self._cost = 0.0

    def wait(self) -> None:
        if not self.idle:
            self.flush()
            with self.guarded(), self.pace.blocked():
                self._binding.wait()
            self.pace.finished()
            self._names.clear()
            self.idle = True
            if self.monitor is not None:
                self.monitor.waited(is_idle=True)

    def read(self, buffer: Buffer, offset: int, size: int) -> Bytes:
        """Bytes as all queued work leaves them. Their copy goes behind it, so there is one wait."""
        self.flush()
        with self.guarded(), self.pace.blocked():
            data = self._binding.download(buffer, offset, size)
        self.wait()
        return data

    def _seal(self) -> None:
        if self._dispatches:
            dispatches, costs = self._dispatches, [each.cost for each in self._dispatches]
            batches = [
                Prepared(self.record(dispatches[run]), sum(costs[run]))
                for run in schedule.runs(costs, self.pace.budget)
            ]
            self._ready, self._dispatches = self._ready + batches, []

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A block that talks to the device. If that is lost, so is the engine."""
        try:
            yield
        except OutOfMemoryError:
            raise
        except DeviceError as error:
            self.lost = (
                f"{error}; the latest ops in flight were: {', '.join(self._names) or 'none'}. "
                "This engine's matrices are gone; make a new Engine"
            )
            raise DeviceError(self.lost) from error

"""The monitor of one engine, which times its dispatches and charges each event to a line."""

import functools
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from lapilli.base.errors import LapilliError
from lapilli.base.lru import Lru
from lapilli.engine.bindings.protocol import BoundDispatch, Timing
from lapilli.engine.call import diversion
from lapilli.engine.core import Core, caller
from lapilli.engine.dtypes import Array
from lapilli.engine.runtime.memory import Storage
from lapilli.engine.runtime.monitor import OnCall, Recording
from lapilli.engine.runtime.runtime import Runtime
from lapilli.profiling import process, traps
from lapilli.profiling.counts import DeviceUse, Line
from lapilli.profiling.process import ProcessProfile
from lapilli.profiling.sites import Site, Via, asks_for_matrix, current_site, place_of
from lapilli.profiling.trackers import UploadTracker

_SMALLEST_HASHED = 2**12  # bytes; smaller transfers cost what any op does
_SMALLEST_ROUND_TRIP = 2**14  # so that a batch norm's statistics do not count
_KEPT_READS, _KEPT_UPLOADS = 1024, 4096


def profile(core: Core) -> None:
    """Give a new engine its monitor."""
    if (shared := process.current()) is not None:
        core.runtime.report_to(EngineMonitor(shared, core.runtime))
        with shared.lock:
            advice = traps.of_engine(core.runtime.binding, is_observed=bool(core.global_observers))
            shared.advice.update((each.trap, each) for each in advice)
            shared.save()


class _Copy(NamedTuple):
    """A batch whose dispatches have timings of their own."""

    batch: Any
    dispatches: Sequence[BoundDispatch]


@dataclass
class _Replayable:
    """A prepared batch. A timing serves one run at a time, so each run in flight takes a copy."""

    plain: _Copy
    idle: list[_Copy] = field(default_factory=list)


class _Run(NamedTuple):
    """Queued dispatches whose timings have not been read."""

    timings: list[tuple[Line, Timing, bool]]  # the flag says that the kernel has never run
    returns: tuple[_Replayable, _Copy] | None


class EngineMonitor:
    """The `Monitor` of an engine. The engine's lock guards its state, and comes first."""

    def __init__(self, shared: ProcessProfile, runtime: Runtime) -> None:
        self._shared = shared
        self._runtime: Runtime = weakref.proxy(runtime)
        self._has_clock, self._is_software = runtime.binding.has_clock, runtime.device.is_software
        self._runs: deque[_Run] = deque()
        self._unused: set[int] = set()  # the ids of the pipelines that have not been queued
        self._read: Lru[bytes, bool] = Lru(_KEPT_READS)  # digests
        self._uploads: Lru[int, UploadTracker] = Lru(_KEPT_UPLOADS)  # by the copy's storage id
        self._build_seconds = 0.0  # of all runs that have been collected
        self._dispatches, self._cost = 0, 0.0  # since the last wait
        self._is_closing = False
        device, binding = runtime.device, runtime.binding.name
        with shared.lock:
            use = DeviceUse(device.name, device.type, binding, _clock(runtime))
            self._use = shared.devices.setdefault((device.name, binding), use)
            self._use.engines += 1
            self._use.unclosed_engines += 1
        self._on_worker_exit = functools.partial(_finish, weakref.ref(runtime))
        process.at_worker_exit(self._on_worker_exit)

    def queued(self, dispatches: Sequence[BoundDispatch]) -> Sequence[BoundDispatch]:
        if self._has_clock:  # a trace may have asked for timings too
            dispatches = [d if d.timing else d._replace(timing=Timing()) for d in dispatches]
        site = current_site()
        with self._shared.lock:
            is_own_op = site.via in (Via.DIRECT, Via.LAYERS)
            # A backward op counts for the line of its forward op.
            place = (place_of(caller()) if is_own_op else None) or site.place
            self._start(site, self._shared.line(place), dispatches)
            self._collect()
        return dispatches

    def prepared(self, batch: Any, dispatches: Sequence[BoundDispatch]) -> _Replayable:
        return _Replayable(_Copy(batch, dispatches))

    def replayed(self, batches: Sequence[_Replayable]) -> list[Any]:
        copies, site = [self._copy_of(batch) for batch in batches], current_site()
        with self._shared.lock:
            line = self._shared.line(site.place)
            for batch, copy in zip(batches, copies, strict=True):
                self._start(site, line, copy.dispatches, (batch, copy))
            self._collect()
        return [copy.batch for copy in copies]

    def blocked(self, seconds: float) -> None:
        if not self._is_closing:
            with self._shared.lock:
                # The building of pipelines counts for the lines of their ops instead.
                earlier = self._build_seconds
                self._collect()
                waited = max(seconds - (self._build_seconds - earlier), 0.0)
                self._shared.line(current_site().place).waited_seconds += waited

    def waited(self, *, is_idle: bool) -> None:
        site = current_site()
        with self._shared.lock:
            if not self._is_closing:
                self._shared.line(site.place).waits += 1
                evidence = self._shared.trackers[site].evidence
                evidence.waits += 1
                evidence.dispatches_waited_for += self._dispatches
                evidence.cost_waited_for += self._cost
            self._dispatches, self._cost = 0, 0.0
            self._collect(is_idle=is_idle)

    def uploaded(self, storage: Storage, data: Array) -> None:
        site = current_site()
        # What a front end uploads while it records are its constants.
        is_input = site.via in (Via.ONNX, Via.TORCH) and not diversion.is_recording
        is_hashed = (is_input or site.via is Via.DIRECT) and data.nbytes >= _SMALLEST_HASHED
        digest = xxhash.xxh3_128_digest(data.data) if is_hashed else None
        with self._shared.lock:
            line, tracker = self._shared.line(site.place), self._shared.trackers[site]
            line.uploads += 1
            line.uploaded_bytes += data.nbytes
            self._note_memory([line])
            if digest and self._read.get(digest):
                self._read.put(digest, False)
                tracker.evidence.round_trips.add(data.nbytes)
            elif digest:
                repeated = tracker.uploads_of(digest)
                repeated.note(storage, data.nbytes)
                repeated.is_operand = not asks_for_matrix()
                self._uploads.put(storage.id, repeated)
            self._shared.save_if_due()

    def written(self, storage: Storage) -> None:
        if (repeated := self._uploads.get(storage.id)) is not None:
            with self._shared.lock:
                repeated.is_written = True

    def read(self, storage: Storage, data: Array) -> None:
        site = current_site()
        if site.via in (Via.DIRECT, Via.ONNX, Via.TORCH) and data.nbytes >= _SMALLEST_ROUND_TRIP:
            self._read.put(xxhash.xxh3_128_digest(data.data), True)
        with self._shared.lock:
            line, tracker = self._shared.line(site.place), self._shared.trackers[site]
            line.reads += 1
            line.read_bytes += data.nbytes
            tracker.evidence.reads.add(data.nbytes)
            tracker.rereads.add((storage.id, storage.version), data.nbytes)
            self._shared.save_after_read()

    def built(self, pipeline: Any) -> None:
        self._unused.add(id(pipeline))
        with self._shared.lock:
            self._shared.line(current_site().place).kernels_built += 1

    def repacked(self, identity: Hashable, nbytes: int, *, has_room: bool) -> None:
        with self._shared.lock:
            tracker = self._shared.trackers[current_site()]
            repeats = tracker.displaced_repacks if has_room else tracker.unkept_repacks
            repeats.add(identity, nbytes)

    def recorded(self, recording: Recording) -> OnCall:
        return self._shared.note_recording(recording)

    def closing(self) -> None:
        """Finish the queued work, so that its time counts. That wait is none of the script's."""
        if self._is_closing:
            return
        self._is_closing = True
        try:
            if self._runtime.is_usable:
                with suppress(LapilliError):  # closing would not have raised it
                    self._runtime.queue.wait()
        finally:
            with self._shared.lock:
                self._collect(is_idle=True)
                self._note_memory([])
                self._use.unclosed_engines -= 1
                self._shared.save()

    def _copy_of(self, batch: _Replayable) -> _Copy:
        if not self._has_clock:
            return batch.plain
        if batch.idle:
            return batch.idle.pop()
        timed = [dispatch._replace(timing=Timing()) for dispatch in batch.plain.dispatches]
        return _Copy(self._runtime.queue.record(timed), timed)

    def _start(
        self,
        site: Site,
        caller_line: Line,
        dispatches: Sequence[BoundDispatch],
        returns: tuple[_Replayable, _Copy] | None = None,
    ) -> None:
        """Count dispatches for their own lines, or else for the caller's."""
        lines, timings = {"": caller_line}, []
        for dispatch in dispatches:
            if (line := lines.get(dispatch.source)) is None:
                place = place_of(dispatch.source)
                line = lines[dispatch.source] = self._shared.line(place) if place else caller_line
            line.dispatches += 1
            is_first = id(dispatch.pipeline) in self._unused
            self._unused.discard(id(dispatch.pipeline))
            if self._has_clock and dispatch.timing is not None:
                timings.append((line, dispatch.timing, is_first))
        cost = sum(dispatch.cost for dispatch in dispatches)
        self._shared.trackers[site].evidence.cost += cost
        self._dispatches += len(dispatches)
        self._cost += cost
        self._note_memory(list(lines.values()))
        if timings:
            self._runs.append(_Run(timings, returns))

    def _note_memory(self, lines: Sequence[Line]) -> None:
        memory, use = self._runtime.memory_use(), self._use
        use.peak_bytes = max(use.peak_bytes, memory.peak_bytes)
        use.peak_host_bytes = max(use.peak_host_bytes, memory.host_bytes)
        for line in lines:
            line.peak_bytes = max(line.peak_bytes, memory.live_bytes)

    def _collect(self, *, is_idle: bool = False) -> None:
        """Read the timings of the runs that have ended. Once the device is idle, no other will."""
        runs = self._runs
        while runs and (is_idle or all(timing.end is not None for _, timing, _ in runs[0].timings)):
            timings, returns = runs.popleft()
            for line, timing, is_first in timings:
                self._charge(line, timing, is_first=is_first)
            if returns is not None:
                for _, timing, _ in timings:
                    timing.start, timing.end, timing.first_use = None, None, False
                    timing.build_seconds = 0.0
                batch, copy = returns
                batch.idle.append(copy)
        self._shared.save_if_due()

    def _charge(self, line: Line, timing: Timing, *, is_first: bool) -> None:
        if timing.start is None or timing.end is None:
            return
        if timing.first_use and not is_first:  # the binding has built this kernel once more
            line.kernels_built += 1
            self._shared.rebuilt_pipelines += 1
        line.build_seconds += timing.build_seconds
        self._build_seconds += timing.build_seconds
        seconds = (timing.end - timing.start) / 1e9
        if self._is_software and (is_first or timing.first_use):
            line.first_run_seconds = (line.first_run_seconds or 0.0) + seconds
        else:
            line.device_seconds = (line.device_seconds or 0.0) + seconds


def _finish(reference: "weakref.ref[Runtime]") -> None:
    """Complete the profile of an engine that is still open when its worker ends."""
    if (runtime := reference()) is not None and runtime.monitor is not None:
        with runtime.lock:
            runtime.monitor.closing()


def _clock(runtime: Runtime) -> str:
    if runtime.device.is_emulated:
        return "emulated"
    if not runtime.binding.has_clock:
        return "none"
    return "device" if "timestamps" in runtime.device.features else "host"

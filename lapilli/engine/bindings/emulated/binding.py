"""The interpreter behind the bindings' protocol."""

import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lapilli.base.errors import (
    ArgumentError,
    LapilliError,
    LimitError,
    OutOfMemoryError,
    UnsupportedError,
)
from lapilli.engine.bindings.device import Device
from lapilli.engine.bindings.emulated import cards
from lapilli.engine.bindings.emulated.hazards import Hazard, error_for, hazard_of, listing
from lapilli.engine.bindings.emulated.lanes import Finding, Site
from lapilli.engine.bindings.emulated.memory import SPARE_BYTES
from lapilli.engine.bindings.emulated.pipeline import Pipeline
from lapilli.engine.bindings.emulated.poison import DEFAULT_POISON
from lapilli.engine.bindings.emulated.sources import SourceMap
from lapilli.engine.bindings.emulated.spirv import UnknownInstructionError
from lapilli.engine.bindings.emulated.traffic import Traffic
from lapilli.engine.bindings.emulated.watchdog import DispatchRefusedError, check_operations
from lapilli.engine.bindings.protocol import (
    Binding,
    BoundDispatch,
    Buffer,
    Bytes,
    DispatchOrigin,
    PipelineSource,
    Stages,
)

# What the interpreter may raise on a module that is not valid SPIR-V, as a trace may hold.
_MALFORMED = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError)


class Sample(NamedTuple):
    """The traffic of the first and the last workgroup of a dispatch."""

    origin: DispatchOrigin
    source: SourceMap
    workgroups: tuple[int, int, int]
    workgroup_size: int
    subgroup_size: int
    traffic: Traffic


@dataclass(eq=False)
class _Job:
    """A dispatch in the queue. If Ctrl-C breaks into it, it starts again from its `backup`."""

    dispatch: BoundDispatch
    origin: DispatchOrigin
    pipeline: Pipeline
    backup: Sequence[tuple[Bytes, Bytes]] = ()  # each written region, and its old bytes

    @staticmethod
    def of(dispatch: BoundDispatch) -> "_Job":
        origin = dispatch.origin
        if origin is None:
            raise ArgumentError("an emulated card needs the origin of each dispatch")
        regions = tuple(
            region._replace(size=min(region.size, extent))
            for region, extent in zip(dispatch.regions, origin.extents, strict=True)
        )
        return _Job(dispatch._replace(regions=regions), origin, dispatch.pipeline)

    @property
    def operations(self) -> float:
        """A dispatch's cost has a discount for matrix hardware, which the interpreter lacks."""
        return max(self.origin.flops, self.dispatch.cost)

    def save(self) -> None:
        pairs = zip(self.dispatch.regions, self.dispatch.writes, strict=True)
        written = [r.buffer.native[r.offset : r.offset + r.size] for r, writes in pairs if writes]
        self.backup = [(region, region.copy()) for region in written]

    def restore(self) -> None:
        for region, old in self.backup:
            region[:] = old

    def source_map(self) -> SourceMap:
        return SourceMap(self.pipeline.source.spirv, self.origin)


class EmulatedBinding:
    """Work runs on the caller's thread, when the engine throttles or waits. Nothing is timed.

    `poison` stands for undefined values. A change applies to later buffers and pipelines.
    """

    name = "emulated"
    runs_in_background = has_clock = False

    def __init__(self, device: Device) -> None:
        self.device = device
        self.submissions = 0
        self.poison = DEFAULT_POISON
        self._known_as_slow: set[tuple[str, str]] = set()  # ops, each with its kernel
        self._queue: deque[_Job] = deque()
        self._findings: list[tuple[_Job, list[Finding]]] = []
        self._collected: list[Hazard] | None = None
        self._samples: list[Sample] | None = None

    @contextmanager
    def collecting_hazards(self) -> Iterator[list[Hazard]]:
        """A block in which hazards go into the list that it gives, and are not raised."""
        outer, self._collected = self._collected, []
        try:
            yield self._collected
        finally:
            self._collected = outer

    @contextmanager
    def sampling_traffic(self) -> Iterator[list[Sample]]:
        """A block that counts the traffic of each dispatch, at any size.

        Only two workgroups of each run, so the ops' results are incomplete.
        """
        outer, self._samples = self._samples, []
        try:
            yield self._samples
        finally:
            self._samples = outer

    def allocate(self, size: int, *, host: bool = False) -> Buffer:
        try:
            return Buffer(size, np.full(size + SPARE_BYTES, self.poison.byte, np.uint8))
        except MemoryError:
            raise OutOfMemoryError(
                f"out of memory: this computer has no {size} more bytes for {self.device.name}"
            ) from None

    def free(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            buffer.native = None

    def upload(self, buffer: Buffer, data: Bytes) -> None:
        buffer.native[: len(data)] = data

    def download(self, buffer: Buffer, offset: int, size: int, after: int | None = None) -> Bytes:
        self.wait()
        data: Bytes = buffer.native[offset : offset + size].copy()
        return data

    def pipeline(self, source: PipelineSource) -> Pipeline:
        return Pipeline(source, self.device, cards.driver_subgroup_size(self.device), self.poison)

    def pipelines(self, sources: Sequence[PipelineSource]) -> dict[PipelineSource, Pipeline]:
        """Threads would gain nothing in Python."""
        return {}

    def prepare(self, stages: Stages) -> list[BoundDispatch]:
        """A stage runs backwards, so that a conflict that the scheduler missed spoils values."""
        return [dispatch for stage in stages for dispatch in reversed(stage)]

    def submit(self, batches: Sequence[Sequence[BoundDispatch]]) -> None:
        self._queue.extend([_Job.of(dispatch) for batch in batches for dispatch in batch])
        self.submissions += 1

    def throttle(self) -> None:
        self.wait()

    def wait(self) -> None:
        """Run the queue. A hazard is raised after all has run, as it would have on a card.

        A dispatch that cannot run writes nothing, and takes the rest of its op with it.
        """
        refusal = None
        while self._queue:
            job = self._queue[0]
            try:
                self._run(job)
            except (
                DispatchRefusedError,
                UnknownInstructionError,
                MemoryError,
                *_MALFORMED,
            ) as error:
                job.restore()
                later = list(self._queue)[1:]
                self._queue = deque(other for other in later if other.origin.fills_repack)
                refusal = refusal or self._explain(error, job)
            else:
                self._queue.popleft()
        hazards = self._take_hazards()
        if self._collected is not None:
            self._collected += hazards
        elif hazards:  # before a refusal, which may be their consequence
            raise error_for(hazards, self.device.name) from refusal
        if refusal:
            raise refusal

    def close(self) -> None:
        self._queue.clear()

    def _run(self, job: _Job) -> None:
        job.restore()
        alike = self._jobs_like(job)
        check_operations(sum(other.operations for other in alike))
        job.save()
        dispatch, pipeline = job.dispatch, job.pipeline
        with np.errstate(all="ignore"):
            kernel = pipeline.kernel
            if self._samples is None:
                batches = sum(kernel.count_batches(other.dispatch) for other in alike)
                findings = kernel.run(dispatch, batches, partial(self._warn_of_slowness, job))
            else:
                traffic = Traffic()
                findings = kernel.run_sample(dispatch, traffic)
                sizes = dispatch.workgroups, kernel.workgroup_size, pipeline.subgroup_size
                self._samples.append(Sample(job.origin, job.source_map(), *sizes, traffic))
        if findings:
            self._findings.append((job, findings))

    def _warn_of_slowness(self, job: _Job, seconds: float) -> None:
        op, kernel = job.origin.op, job.origin.kernel
        if (op, kernel) not in self._known_as_slow:
            self._known_as_slow.add((op, kernel))
            warnings.warn(
                f"{op}: on {self.device.name}, the kernel {kernel} will take {seconds:.0f} s or "
                "more to emulate; smaller inputs take less",
                stacklevel=1,
            )

    def _jobs_like(self, job: _Job) -> list[_Job]:
        """The work that counts towards the limits. A long op has many dispatches of one pipeline.

        A sample is short at any size, and a repack must run because the engine takes it as done.
        """
        if self._samples is not None or job.origin.fills_repack:
            return []
        return [other for other in self._queue if other.pipeline is job.pipeline]

    def _take_hazards(self) -> list[Hazard]:
        """The first hazard of each kind at each line of each kernel."""
        found, self._findings = self._findings, []
        sources: dict[tuple[str, Pipeline], SourceMap] = {}
        hazards: dict[tuple[str, ...], Hazard] = {}
        for job, findings in found:
            key = (job.origin.op, job.pipeline)
            if key not in sources:
                sources[key] = job.source_map()
            for finding in findings:
                hazard = hazard_of(finding, job.origin, sources[key])
                lines = sorted(hazard.lines)
                hazards.setdefault((hazard.op, hazard.kernel, hazard.kind, *lines), hazard)
        return list(hazards.values())

    def _explain(self, error: Exception, job: _Job) -> LapilliError:
        subject = f"{job.origin.op}: on {self.device.name}, the kernel {job.origin.kernel}"
        if isinstance(error, DispatchRefusedError):
            return LimitError(f"{subject} {error}{_where(job, error.site, 'the loop')}")
        if isinstance(error, MemoryError):
            return LimitError(f"{subject} needs more memory than this computer has")
        if isinstance(error, UnknownInstructionError):
            what, *site = error.args
            where = _where(job, tuple(site), "here")
            return UnsupportedError(f"{subject} uses {what}, which cannot be emulated{where}")
        result = UnsupportedError(f"{subject} cannot be interpreted ({error!r})")
        result.__cause__ = error
        return result


def _where(job: _Job, site: Site, remark: str) -> str:
    if not site:
        return ""
    source = job.source_map()
    return "\n" + listing(source.lines(site), source.text(site), remark)


def emulator_of(binding: Binding) -> EmulatedBinding:
    if not isinstance(binding, EmulatedBinding):
        raise ArgumentError(f"expected an emulated card, not {binding.device.name}")
    return binding

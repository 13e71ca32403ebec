"""An open device and all that lives on it."""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lapilli.base.errors import DeviceError, OutOfMemoryError
from lapilli.base.interrupts import Uninterrupted
from lapilli.base.lru import Lru
from lapilli.engine.bindings import open_binding
from lapilli.engine.bindings.device import Device
from lapilli.engine.bindings.loader import FORKED
from lapilli.engine.bindings.protocol import PipelineSource, Region, Timing
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.kernel import Kernel, Variant
from lapilli.engine.lowering.recipe import Dispatch, Recipe
from lapilli.engine.lowering.target import Target, can_unroll, check_supported
from lapilli.engine.runtime.compiler import Compiler
from lapilli.engine.runtime.executable import Executable
from lapilli.engine.runtime.features import usable_part
from lapilli.engine.runtime.hints import keeping_denormals, without_unrolling
from lapilli.engine.runtime.memory import MemoryUse, Pool, Storage
from lapilli.engine.runtime.monitor import Monitor
from lapilli.engine.runtime.origins import origins_of
from lapilli.engine.runtime.queue import Queue
from lapilli.engine.runtime.repacks import Claim, Repack, Repacks
from lapilli.engine.runtime.reports import (
    MOST_PENDING,
    Extent,
    Report,
    Reports,
    distinct,
    mark,
    raise_first,
    reports_of,
)

TRANSFER = Kernel("transfer")
_open: weakref.WeakSet["Runtime"] = weakref.WeakSet()


class Milestone(NamedTuple):
    """A point in the queue. The work before it can be read while later work runs."""

    submissions: int
    reports: list[Report]  # those that were pending


class Runtime:
    """Callers hold `lock` around every method."""

    def __init__(self, device: Device, binding: str) -> None:
        check_supported(device)
        self.lock = threading.RLock()
        self.compiler = Compiler()
        device = usable_part(device, binding, self.compiler)
        self.binding = open_binding(binding, device, self._transfer_kernel)
        self.device = self.binding.device
        self.target = self.target_for(self.device)
        self.unusable: str | None = None
        self.monitor: Monitor | None = None
        self.writes = 0  # counts writes to existing storages, so that one look shows any change
        self._executables: weakref.WeakKeyDictionary[Recipe, Executable] = (
            weakref.WeakKeyDictionary()
        )
        self._modules: Lru[Variant, bytes] = Lru(512)
        self._pipelines: Lru[PipelineSource, Any] = Lru(1024)
        self._unused: set[int] = set()
        try:
            self.queue = Queue(self.binding, self.target.submission_budget)
            self.pool = Pool(self.binding, self.queue.wait)
            # An integrated GPU needs this pool too, since the host cannot map its own one.
            self.host_pool = (
                self.pool
                if self.device.is_software
                else Pool(self.binding, self.queue.wait, host=True)
            )
            self.repacks = Repacks(self.pool)
            self.reports = Reports(self.binding)
            self._absent = self._zeroed_region()
        except BaseException:
            self.binding.close()
            raise
        _open.add(self)

    @property
    def is_usable(self) -> bool:
        return not (self.unusable or self.queue.lost)

    def report_to(self, monitor: Monitor) -> None:
        """Tell the monitor of all that happens. No work may have been prepared before."""
        self.monitor = self.queue.monitor = self.repacks.monitor = monitor
        self.queue.pace.on_blocked = monitor.blocked

    def target_for(self, device: Device) -> Target:
        target = Target.of(device)
        # A wheel carries only the modules that say `precise`.
        return target if self.compiler.path else replace(target, slow_precise=False)

    def check_usable(self, op: str) -> None:
        if self.unusable or self.queue.lost:
            raise DeviceError(f"{op}: {self.unusable or self.queue.lost}")

    def allocate(self, nbytes: int, op: str, *, idle: bool = False) -> Storage:
        """When the device is full, the repacked weights go first."""
        try:
            return Storage(nbytes, self.pool, idle=idle)
        except OutOfMemoryError as error:
            if not self.repacks.give_up_all():
                raise OutOfMemoryError(f"{op}: {error}") from None
        return self.allocate(nbytes, op, idle=idle)

    def memory_use(self) -> MemoryUse:
        use, host = self.pool.use(), self.host_pool.use()
        if self.host_pool is self.pool:
            return use
        return replace(use, host_bytes=host.live_bytes, host_budget_bytes=host.budget_bytes)

    def upload(self, array: Array, op: str, *, host: bool = False) -> Storage:
        """Make a storage with the bytes of a contiguous array, in host memory if `host`."""
        if self.queue.idle:
            self._settle()
        if host and self.host_pool is not self.pool:
            storage = Storage(array.nbytes, self.host_pool, idle=True)
        else:
            storage = self.allocate(array.nbytes, op, idle=True)
        if storage.region is not None:
            self._write(storage, array)
        return storage

    def overwrite(self, storage: Storage, array: Array, op: str, *, waits: bool = True) -> None:
        """Replace the start of a storage from the host, once the device has finished its work.

        A caller that knows that no unfinished work uses the storage need not wait.
        """
        self.check_usable(op)
        assert array.nbytes <= storage.nbytes
        if waits:
            self.queue.wait()
        self.note_write(storage)
        self._write(storage, array)

    def download(self, storage: Storage, layout: Layout) -> Array:
        """A view's values, unless they rest on a fault that a kernel reported."""
        view = layout.over(self.read_span(storage, layout))
        self.wait()
        if storage.marks:
            raise_first(reports_of(storage, Extent.of(layout)))
        return view if view.flags.c_contiguous and view.flags.aligned else view.copy()

    def milestone(self) -> Milestone:
        """Submit all queued work, and mark its end."""
        self.queue.flush()
        return Milestone(self.binding.submissions, self.reports.pending.copy())

    def download_at(self, storage: Storage, milestone: Milestone, op: str) -> Array:
        """The bytes of a storage in host memory that no work after the milestone writes."""
        self.check_usable(op)
        assert storage.region is not None
        buffer, offset, _ = storage.region
        with self.queue.guarded(), self.queue.pace.blocked():
            data = self.binding.download(buffer, offset, storage.nbytes, milestone.submissions)
            self.reports.collect_early(milestone.reports, milestone.submissions)
        if self.monitor is not None:
            self.monitor.waited(is_idle=False)
            self.monitor.read(storage, data)
        if storage.marks:
            raise_first(reports_of(storage, Extent(0, storage.nbytes, is_dense=True)))
        return data

    def read_span(self, storage: Storage, layout: Layout) -> Array:
        """The stretch of a storage that a view reaches. This raises no reported fault."""
        low, high = layout.byte_span
        if storage.region is None or low == high:
            return np.empty(0, layout.dtype)
        buffer, offset, _ = storage.region
        data = self.queue.read(buffer, offset + low, high - low)
        if self.monitor is not None:
            self.monitor.read(storage, data)
        return data.view(layout.dtype)

    def wait(self) -> None:
        self.queue.wait()
        self._settle()
        if self.reports.pending:
            self.reports.collect()

    def open_reports(self, count: int) -> list[Report]:
        """Reports for one push. No wait may come between this call and that."""
        if len(self.reports.pending) + count > MOST_PENDING:
            self.wait()
        return [self.reports.open() for _ in range(count)]

    def spirv(self, dispatch: Dispatch) -> bytes:
        variant = dispatch.variant
        if known := dispatch.spirv or self._modules.get(variant):
            return known
        with Uninterrupted():  # or a handler's TimeoutError would pass for the compiler's OSError
            return self._modules.put(variant, self.compiler.spirv(variant))

    def source(self, dispatch: Dispatch) -> PipelineSource:
        # Without the feature, only a device whose subgroups are always full gets such a kernel.
        size = dispatch.subgroup_size if "subgroup_size_control" in self.device.features else 0
        counts = len(dispatch.slots), len(dispatch.push)
        spirv = self.spirv(dispatch)
        if not can_unroll(self.device):
            spirv = without_unrolling(spirv)
        if "float16_denormals" in self.device.features:
            spirv = keeping_denormals(spirv)
        return PipelineSource(spirv, *counts, dispatch.constants, size)

    def compile_ahead(self, recipes: Iterable[Recipe]) -> None:
        """Run glslang on all cores for these recipes. Its errors are left for `executable`."""
        new = [recipe for recipe in recipes if recipe not in self._executables]
        wanted = dict.fromkeys(d.variant for recipe in new for d in recipe.dispatches)
        missing = [variant for variant in wanted if self._modules.get(variant) is None]
        for variant, spirv in self.compiler.several(missing).items():
            self._modules.put(variant, spirv)

    def build_ahead(self, recipes: Iterable[Recipe]) -> None:
        """Build these recipes' pipelines on all cores. Any error is left for `executable`."""
        new = [recipe for recipe in recipes if recipe not in self._executables]
        self.compile_ahead(new)
        dispatches = (d for recipe in new for d in recipe.dispatches)
        sources = dict.fromkeys(self.source(d) for d in dispatches if self._modules.get(d.variant))
        if missing := [source for source in sources if self._pipelines.get(source) is None]:
            for source, pipeline in self.binding.pipelines(missing).items():
                self._keep_pipeline(source, pipeline)

    def executable(self, recipe: Recipe) -> Executable:
        executable = self._executables.get(recipe)
        if executable is None:
            pipelines = [self._pipeline(self.source(d)) for d in recipe.dispatches]
            origins = origins_of(recipe, self.compiler) if self.device.is_emulated else {}
            executable = Executable(recipe, pipelines, self._absent, self._unused, origins)
            self._executables[recipe] = executable
        return executable

    def launch(
        self,
        recipe: Recipe,
        storages: Sequence[Storage | None],
        scalars: Mapping[str, Any],
        *,
        workspace: Storage | None = None,
        written: Sequence[Storage] = (),
        timings: list[Timing | None] | None = None,
    ) -> None:
        """Queue a recipe on the storages of its inputs and outputs, or raise and queue nothing.

        The versions of `written` rise. `timings` receives an entry for each dispatch: None where a
        kept repack made it needless.
        """
        executable, name = self.executable(recipe), recipe.op.contract.name
        held = [*storages, *[None] * len(recipe.extras)]
        for slot, extra in executable.temporaries.items():
            held[slot] = workspace or self.allocate(extra.nbytes, name)
        fresh, stale = self._hold_repacks(executable, held, name) if executable.packed else ((), ())
        regions = [storage.region if storage else None for storage in held]
        own = self.open_reports(1) if executable.faults else []
        for slot in executable.faults:
            regions[slot] = own[0].region
        dispatches = executable.dispatches(fresh) if fresh else recipe.dispatches
        clocks = None
        if timings is not None:
            clocks = {dispatch: Timing() for dispatch in dispatches}
            timings.extend(map(clocks.get, recipe.dispatches))
        bound = executable.bind(dispatches, regions, scalars, clocks)
        for storage in written:  # first, so that a signal cannot leave a repack looking fresh
            self.note_write(storage)
        if self.reports.any_open:
            with Uninterrupted() if written else nullcontext():  # or nobody has the outputs yet
                self.queue.push(name, bound)
                _pass_reports_on(recipe, storages, own)
        else:
            self.queue.push(name, bound)
        for repack, versions in stale:
            repack.versions = versions

    def note_write(self, storage: Storage) -> None:
        storage.version += 1
        self.writes += 1
        if self.monitor is not None:
            self.monitor.written(storage)

    def close(self) -> None:
        with self.lock:
            if self.unusable is not None:
                return
            try:
                if self.monitor is not None:
                    self.monitor.closing()
            finally:
                with Uninterrupted():
                    self.unusable = "the engine is closed; make a new Engine"
                    self.pool.close()
                    self.host_pool.close()
                    self.binding.close()

    def _write(self, storage: Storage, array: Array) -> None:
        assert storage.region is not None
        data = array.reshape(-1).view(np.uint8)
        with self.queue.guarded():
            self.binding.upload(storage.region.buffer, data)
        if self.monitor is not None:
            self.monitor.uploaded(storage, data)

    def _settle(self) -> None:
        self.pool.settle()
        self.host_pool.settle()

    def _transfer_kernel(self) -> PipelineSource:
        return PipelineSource(self.compiler.spirv(Variant(TRANSFER)), 2, 12, (0,))

    def _zeroed_region(self) -> Region:
        buffer = self.binding.allocate(16)
        self.binding.upload(buffer, np.zeros(16, np.uint8))
        return Region(buffer, 0, 16)

    def _pipeline(self, source: PipelineSource) -> Any:
        if (pipeline := self._pipelines.get(source)) is None:
            pipeline = self.binding.pipeline(source)
            self._keep_pipeline(source, pipeline)
        return pipeline

    def _keep_pipeline(self, source: PipelineSource, pipeline: Any) -> None:
        self._unused.add(id(self._pipelines.put(source, pipeline)))
        if self.monitor is not None:
            self.monitor.built(pipeline)

    def _hold_repacks(
        self, executable: Executable, held: list[Storage | None], op: str
    ) -> tuple[list[int], list[tuple[Repack, tuple[int, ...]]]]:
        """Fill in the packed slots. Gives those that are fresh, and the repacks that are not."""
        claims = [
            Claim(extra, [source for slot in extra.sources if (source := held[slot])])
            for extra in executable.packed.values()
        ]
        fresh, stale = [], []
        repacks = self.repacks.claim(claims)
        for slot, claim, repack in zip(executable.packed, claims, repacks, strict=True):
            if repack is None or repack.storage is None:
                held[slot] = self.allocate(claim.extra.nbytes, op)
                continue
            held[slot], versions = repack.storage, claim.versions
            if repack.versions == versions:
                fresh.append(slot)
            else:
                stale.append((repack, versions))
        return fresh, stale


def _pass_reports_on(
    recipe: Recipe, storages: Sequence[Storage | None], own: Sequence[Report]
) -> None:
    """Mark a launch's outputs with its own report and with those of its inputs."""
    reports = list(own)
    for storage, view in zip(storages, recipe.inputs, strict=False):
        if storage and view and storage.marks:
            reports += reports_of(storage, Extent.of(view))
    reports = distinct(reports)
    for storage, view in zip(storages[len(recipe.inputs) :], recipe.outputs, strict=True):
        if storage and view and (reports or storage.marks):
            mark(storage, Extent.of(view), reports)


def _disown_after_fork() -> None:
    for runtime in _open:
        runtime.lock = threading.RLock()
        runtime.unusable = FORKED
        # Destroying the parent's objects would wait for driver threads that the child lacks.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(runtime))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)

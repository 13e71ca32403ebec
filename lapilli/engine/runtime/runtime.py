"""An open device and all that lives on it. An `Engine` is the public face of one of these."""

import ctypes
import os
import threading
import weakref
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lapilli.base.errors import DeviceError, OutOfMemoryError, OutOfRangeError, UnsupportedError
from lapilli.base.interrupts import Uninterrupted
from lapilli.base.lru import Lru
from lapilli.engine.bindings import open_binding
from lapilli.engine.bindings.device import Device, disabled_features
from lapilli.engine.bindings.loader import FORKED
from lapilli.engine.bindings.protocol import PipelineSource, Region, Timing
from lapilli.engine.contract import REGISTRY
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.kernel import Kernel, Variant
from lapilli.engine.lowering.recipe import Extra, Recipe, Step
from lapilli.engine.runtime.compiler import Compiler
from lapilli.engine.runtime.memory import Packed, Pool, Storage
from lapilli.engine.runtime.queue import Queue

TRANSFER = Kernel("transfer")
_PACKED_PER_STORAGE = 64
_REQUIRED_BUFFERS = 8
_open: weakref.WeakSet["Runtime"] = weakref.WeakSet()


def fault_code(name: str) -> int:
    """How a kernel names its op in the fault buffer. Never zero."""
    return zlib.crc32(name.encode()) | 1


def check_storage_buffers(device: Device) -> None:
    if device.limits.storage_buffers < _REQUIRED_BUFFERS:
        raise UnsupportedError(
            f"{device.name} binds {device.limits.storage_buffers} storage buffers per "
            f"shader, and Lapilli needs {_REQUIRED_BUFFERS}"
        )


class Runtime:
    """Callers hold `lock` around every method."""

    def __init__(self, device: Device, binding: str) -> None:
        check_storage_buffers(device)
        self.lock = threading.RLock()
        self.compiler = Compiler()
        device = device.without([*disabled_features(), *self.compiler.lacking()])
        self.binding = open_binding(binding, device, self._transfer_kernel)
        self.device = self.binding.device
        self.unusable: str | None = None
        self.writes = 0  # counts writes to existing storages, so that one look shows any change
        self.faults_possible = False
        self._modules: Lru[Variant, bytes] = Lru(512)
        self._pipelines: Lru[tuple[Any, ...], Any] = Lru(1024)
        try:
            self.queue = Queue(self.binding)
            self.pool = Pool(self.binding, self.queue.wait)
            self.absent = self._zeroed_region()
            self.fault = self._zeroed_region()
        except BaseException:
            self.binding.close()
            raise
        _open.add(self)

    def check_usable(self, op: str) -> None:
        if self.unusable or self.queue.lost:
            raise DeviceError(f"{op}: {self.unusable or self.queue.lost}")

    def allocate(self, nbytes: int, op: str, *, idle: bool = False) -> Storage:
        try:
            return Storage(nbytes, self.pool, idle=idle)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{op}: {error}") from None

    def upload(self, array: Array, op: str) -> Storage:
        """A new storage with the bytes of a contiguous array."""
        if self.queue.idle:
            self.pool.settle()
        storage = self.allocate(array.nbytes, op, idle=True)
        if storage.region is not None:
            with self.queue.guarded():
                self.binding.upload(storage.region.buffer, array.reshape(-1).view(np.uint8))
        return storage

    def download(self, storage: Storage, layout: Layout) -> Array:
        self.synchronize()
        low, high = layout.byte_span
        if storage.region is None or low == high:
            return np.empty(layout.shape, layout.dtype)
        buffer, offset, _ = storage.region
        with self.queue.guarded():
            view = layout.over(self.binding.download(buffer, offset + low, high - low))
        return view if view.flags.c_contiguous and view.flags.aligned else view.copy()

    def synchronize(self) -> None:
        self.queue.wait()
        self.pool.settle()
        if self.faults_possible:
            self._raise_fault()

    def source(self, step: Step) -> PipelineSource:
        spirv = self._modules.get(step.variant)
        if spirv is None:
            spirv = self._modules.put(step.variant, self.compiler.spirv(step.variant))
        sizes = len(step.slots), len(step.push)
        return PipelineSource(spirv, *sizes, step.constants, step.subgroup_size)

    def compile_ahead(self, recipes: Iterable[Recipe]) -> None:
        """Run glslang on all cores for these recipes. Its errors are left for `build` to raise."""
        wanted = dict.fromkeys(step.variant for r in recipes if not r.ready for step in r.steps)
        missing = [variant for variant in wanted if self._modules.get(variant) is None]
        for variant, spirv in self.compiler.several(missing).items():
            self._modules.put(variant, spirv)

    def build(self, recipe: Recipe) -> None:
        """Give a recipe's steps their pipelines."""
        for step in recipe.steps:
            key = (step.variant, step.constants, step.subgroup_size)
            step.pipeline = self._pipelines.get(key)
            if step.pipeline is None:
                step.pipeline = self._pipelines.put(key, self.binding.pipeline(self.source(step)))
        recipe.ready = True

    def packed(self, extra: Extra, sources: Sequence[Storage], op: str) -> Packed:
        """The kept buffer for a "packed" extra. It lives with the first of its sources."""
        owner = sources[0]
        if owner.packed is None:
            owner.packed = {}
        key = (extra.tag, *(source.id for source in sources))
        if key not in owner.packed:
            if len(owner.packed) >= _PACKED_PER_STORAGE:
                del owner.packed[next(iter(owner.packed))]
            owner.packed[key] = Packed(self.allocate(extra.nbytes, op))
        return owner.packed[key]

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

        The versions of `written` rise. `timings` receives an entry for each step: None where a
        kept repack made it needless.
        """
        if not recipe.ready:
            self.build(recipe)
        name, absent = recipe.op.contract.name, self.absent
        regions = [(storage.region or absent) if storage else absent for storage in storages]
        held, stale, steps = [], [], recipe.steps
        for extra in recipe.extras:
            if extra.kind == "fault":
                self.faults_possible = True
                regions.append(self.fault)
                continue
            if extra.kind == "packed":
                sources = [source for slot in extra.sources if (source := storages[slot])]
                kept = self.packed(extra, sources, name)
                versions = tuple([source.version for source in sources])
                if kept.versions == versions:
                    steps = tuple([step for step in steps if step.packs != len(regions)])
                else:
                    stale.append((kept, versions))
                held.append(kept.storage)
            else:
                held.append(workspace or self.allocate(extra.nbytes, name))
            regions.append(held[-1].region or absent)
        regions.append(absent)
        if timings is None:
            commands = [step.bind(regions, scalars) for step in steps]
        else:
            clocks = {step: Timing() for step in steps}
            commands = [step.bind(regions, scalars, clocks[step]) for step in steps]
            timings.extend(map(clocks.get, recipe.steps))
        for storage in written:  # first, so that Ctrl-C cannot leave a repack looking fresh
            self.note_write(storage)
        if commands:
            self.queue.push(name, commands)
        for kept, versions in stale:
            kept.versions = versions

    def note_write(self, storage: Storage) -> None:
        storage.version += 1
        self.writes += 1

    def close(self) -> None:
        with self.lock:
            if self.unusable is None:
                with Uninterrupted():
                    self.unusable = "the engine is closed; make a new Engine"
                    self.pool.close()
                    self.binding.close()

    def _transfer_kernel(self) -> PipelineSource:
        return PipelineSource(self.compiler.spirv(Variant(TRANSFER)), 2, 12, (0,))

    def _zeroed_region(self) -> Region:
        buffer = self.binding.allocate(16)
        self.binding.upload(buffer, np.zeros(16, np.uint8))
        return Region(buffer, 0, 16)

    def _raise_fault(self) -> None:
        with self.queue.guarded():
            words = self.binding.download(self.fault.buffer, 0, 12)
            code, length = words.view(np.uint32)[[0, 2]]
            if code:
                self.binding.upload(self.fault.buffer, np.zeros(16, np.uint8))
        self.faults_possible = False
        if code:
            name = next((name for name in REGISTRY if fault_code(name) == code), "an op")
            raise OutOfRangeError(
                f"{name}: the index {words.view(np.int32)[1]} is out of range for {length} "
                "entries; the result holds zeros in its place"
            )


def _disown_after_fork() -> None:
    for runtime in _open:
        runtime.lock = threading.RLock()
        runtime.unusable = FORKED
        # Destroying the parent's objects would wait for driver threads that the child lacks.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(runtime))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)

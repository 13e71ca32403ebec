"""The binding protocol on Kompute.

Kompute has no barrier between dispatches, so each stage is a submission of its own. It ignores
Vulkan's result codes, so whatever could fail is checked before Kompute sees it, and the device
must show that it is still there before any result is believed. Its errors are RuntimeErrors, so
signals wait while it is called: what a handler raises must not pass for a lost device.
"""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lapilli.base.errors import DeviceError, OutOfMemoryError
from lapilli.base.integers import ceil_div
from lapilli.base.interrupts import Uninterrupted
from lapilli.engine.bindings.device import FEATURES, Device
from lapilli.engine.bindings.kompute import managers
from lapilli.engine.bindings.kompute.sequences import LONGEST_STAGE, Pipeline, Sequences, Stage
from lapilli.engine.bindings.protocol import (
    BoundDispatch,
    Buffer,
    Bytes,
    PipelineSource,
    Region,
    Stages,
    Timing,
)

# Kompute enables no device feature and binds whole buffers. Its timestamp pool is never reset,
# which Vulkan forbids, so dispatches are timed by the host's clock.
_USABLE = {
    "subgroup_arithmetic",
    "subgroup_shuffle",
    "unified_memory",
    "coherent_memory",
    "winograd",
}
_STAGING_BYTES = 16 * 2**20
_SPARE_ALLOCATIONS = 64  # the driver and the layers need some of their own
# A software driver's pipeline holds megabytes of compiler state, and a GPU's only its code.
_SOFTWARE_ALGORITHMS, _GPU_ALGORITHMS = 256, 2048
_TRANSFER_WORDS = 1024  # words that one workgroup of the transfer kernel moves


class _Submission(NamedTuple):
    stage: Stage
    timing: Timing | None


class KomputeBinding:
    name = "kompute"
    runs_in_background = False
    has_clock = True  # the host's

    def __init__(self, device: Device, transfer_kernel: PipelineSource) -> None:
        self._kp = managers.import_kp()
        # Kompute cannot ask for memory that is both mappable and fast for a GPU, nor use two heaps.
        local, host = device.hardware.local_bytes, device.hardware.host_bytes
        on_host = device.type == "integrated" and local < host
        mappable = device.is_software or on_host
        device = device.without(
            set(FEATURES) - _USABLE | (set() if mappable else {"unified_memory"})
        )
        self._mapped = "unified_memory" in device.features
        if device.type == "integrated":
            limits = replace(
                device.limits, memory_bytes=host if on_host and self._mapped else local
            )
            device = replace(device, limits=limits)
        self.device = device
        self.submissions = 0
        self._transfer = Pipeline(transfer_kernel)
        self._manager = managers.acquire(device)
        kept = _SOFTWARE_ALGORITHMS if device.is_software else _GPU_ALGORITHMS
        self._sequences = Sequences(self._kp, self._manager.native, kept)
        self._buffers: dict[Buffer, bool] = {}  # whether each is mapped
        self._staging: Buffer | None = None
        self._confirmed = 0  # how many submissions are known to have run
        self._backlog: deque[_Submission] = deque()
        try:
            self._pulse = self.allocate(16, host=True)
        except BaseException:
            self.close()
            raise

    def allocate(self, size: int, *, host: bool = False) -> Buffer:
        limit = self.device.limits.allocations
        if self._manager.allocations >= limit - _SPARE_ALLOCATIONS:
            raise OutOfMemoryError(
                f"out of memory: the device allows {limit} allocations, and Kompute makes one for "
                "each matrix; keep fewer matrices, or use binding='direct'"
            )
        types = self._kp.TensorTypes
        host = host or self._mapped
        try:
            kind = types.host if host else types.storage
            buffer = Buffer(
                size, self._manager.native.tensor_t(np.empty(size // 4, np.uint32), kind)
            )
        except (MemoryError, RuntimeError) as error:
            raise OutOfMemoryError(f"out of memory: no room for {size} bytes: {error}") from error
        self._buffers[buffer] = host
        self._manager.allocations += 1
        return buffer

    def free(self, buffers: Sequence[Buffer]) -> None:
        self._sequences.forget(set(buffers))
        for buffer in buffers:
            del self._buffers[buffer]
            buffer.native.destroy()
        self._manager.allocations -= len(buffers)

    def upload(self, buffer: Buffer, data: Bytes) -> None:
        if self._buffers[buffer]:
            _host_bytes(buffer)[: data.size] = data
            return
        staging = self._staging_buffer()
        for start in range(0, data.size, staging.size):
            piece = data[start : start + staging.size]
            _host_bytes(staging)[: piece.size] = piece
            self._move(staging, 0, buffer, start, piece.size)

    def download(self, buffer: Buffer, offset: int, size: int, after: int | None = None) -> Bytes:
        self.wait()
        if self._buffers[buffer]:
            return _host_bytes(buffer)[offset : offset + size].copy()
        staging = self._staging_buffer()
        lead = offset % 4  # the transfer kernel moves whole words
        data = np.empty(lead + size, np.uint8)
        for start in range(0, data.size, staging.size):
            piece = data[start : start + staging.size]
            self._move(buffer, offset - lead + start, staging, 0, piece.size)
            self._confirm()
            piece[:] = _host_bytes(staging)[: piece.size]
        return data[lead:]

    def pipeline(self, source: PipelineSource) -> Pipeline:
        return Pipeline(source)

    def pipelines(self, sources: Sequence[PipelineSource]) -> dict[PipelineSource, Pipeline]:
        """Kompute builds a pipeline only when it has the buffers."""
        return {}

    def prepare(self, stages: Stages) -> list[_Submission]:
        batch = []
        for stage in stages:
            if any(dispatch.timing for dispatch in stage):
                batch += [_Submission((d._replace(timing=None),), d.timing) for d in stage]
            else:
                starts = range(0, len(stage), LONGEST_STAGE)
                batch += [_Submission(tuple(stage[at : at + LONGEST_STAGE]), None) for at in starts]
        return batch

    def submit(self, batches: Sequence[list[_Submission]]) -> None:
        for batch in batches:
            self._backlog.extend(batch)

    def throttle(self) -> None:
        self.wait()  # Kompute runs nothing in the background

    def wait(self) -> None:
        while self._backlog:
            stage, timing = self._backlog[0]
            with Uninterrupted():
                built, before = self._sequences.algorithms_built, time.perf_counter_ns()
                sequence = self._sequences.of(stage)
                self._backlog.popleft()
                start = time.perf_counter_ns()
                self.submissions += 1
                self._evaluate(sequence)
                if timing:
                    timing.start, timing.end = start, time.perf_counter_ns()
                    if self._sequences.algorithms_built > built:
                        timing.first_use, timing.build_seconds = True, (start - before) / 1e9
        self._confirm()

    def close(self) -> None:
        self._backlog.clear()
        self._sequences.clear()
        self.free(list(self._buffers))
        managers.release(self._manager)

    def _confirm(self) -> None:
        """Have the device echo a word. Kompute would let a lost device pass for a finished one."""
        if self._confirmed != self.submissions:
            _host_bytes(self._pulse)[[0, 4]] = 1, 0
            with Uninterrupted():
                self._evaluate(self._copier(self._pulse, 0, self._pulse, 4, 4))
            if _host_bytes(self._pulse)[4] != 1:
                raise self._loss("it no longer runs what is submitted")
            self._confirmed = self.submissions

    def _evaluate(self, sequence: Any) -> None:
        try:
            sequence.eval()
        except RuntimeError as error:
            raise self._loss(str(error)) from error

    def _loss(self, how: str) -> DeviceError:
        self._manager.lost = True
        return DeviceError(f"the device was lost: {how}")

    def _staging_buffer(self) -> Buffer:
        if self._staging is None:
            with Uninterrupted():
                self._staging = self.allocate(_STAGING_BYTES, host=True)
        return self._staging

    def _move(self, source: Buffer, start: int, target: Buffer, place: int, size: int) -> None:
        self.submissions += 1
        with Uninterrupted():
            self._evaluate(self._copier(source, start, target, place, size))

    def _copier(self, source: Buffer, start: int, target: Buffer, place: int, size: int) -> Any:
        words = ceil_div(size, 4)
        dispatch = BoundDispatch(
            self._transfer,
            (Region(source, 0, source.size), Region(target, 0, target.size)),
            (False, True),
            np.array([start // 4, place // 4, words], np.uint32).tobytes(),
            (ceil_div(words, _TRANSFER_WORDS), 1, 1),
        )
        return self._sequences.of((dispatch,))


def _host_bytes(buffer: Buffer) -> Bytes:
    """A view of mapped memory. It must not leave this module: it dies with the tensor."""
    view: Bytes = buffer.native.data().view(np.uint8)
    return view

"""The Kompute binding.

Kompute has no barrier between dispatches, so each stage is a submission of its own. It ignores
Vulkan's result codes, so whatever could fail is checked before Kompute sees it, and the device
must show that it is still there before any result is believed.
"""

import logging
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lapilli.base.errors import DeviceError, MissingExtraError, OutOfMemoryError
from lapilli.base.interrupts import Uninterrupted
from lapilli.base.lru import Lru
from lapilli.engine.bindings.device import FEATURES, Device
from lapilli.engine.bindings.loader import Instance, exclusive
from lapilli.engine.bindings.protocol import (
    Buffer,
    Bytes,
    Command,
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
_TRANSFER_WORDS = 1024  # words that one workgroup of the transfer kernel moves


class _Pipeline:
    """What an algorithm is made from. Kompute builds one for each set of buffers."""

    def __init__(self, source: PipelineSource) -> None:
        self.spirv = source.spirv
        self.constants = np.array(source.constants, np.uint32)


class _Submission(NamedTuple):
    sequence: Any
    timing: Timing | None


def _import_kp() -> Any:
    root = logging.getLogger()
    guard = logging.NullHandler()  # kp calls basicConfig, which leaves a root with handlers alone
    root.addHandler(guard)
    try:
        import kp
    except ImportError as error:  # absent, or built against libraries that have since changed
        raise MissingExtraError(
            f"Kompute cannot be imported ({error}); use binding='direct', or build Lapilli's "
            "'kompute' extra with scripts/setup"
        ) from error
    finally:
        root.removeHandler(guard)
    return kp


def _check_visible(device: Device) -> None:
    """Kompute does not ask for portability drivers such as MoltenVK, and aborts with no driver."""
    try:
        Instance(portable=False).close()
    except DeviceError:
        raise DeviceError(f"Kompute cannot see {device.name}; use binding='direct'") from None


class KomputeBinding:
    name = "kompute"

    def __init__(self, device: Device, transfer_kernel: PipelineSource) -> None:
        self._kp = _import_kp()
        if sys.platform == "darwin":
            _check_visible(device)
        # Kompute cannot ask for memory that is both mappable and fast for a GPU.
        unusable = set(FEATURES) - _USABLE | (set() if device.is_software else {"unified_memory"})
        self.device = device.without(unusable)
        self.submissions = 0
        self._mapped = "unified_memory" in self.device.features
        self._transfer = _Pipeline(transfer_kernel)
        try:
            self._manager = self._kp.Manager(device.index)
        except RuntimeError as error:
            raise DeviceError(f"Kompute could not open {device.name}: {error}") from error
        if self._manager.get_device_properties()["device_name"] != device.name:
            self._manager.destroy()
            raise DeviceError(f"Kompute cannot see {device.name}; use binding='direct'")
        self._allocations = 0
        self._staging: Buffer | None = None
        self._pulse = self._tensor(16, self._kp.TensorTypes.host)
        self._confirmed = 0  # how many submissions are known to have run
        self._algorithms: Lru[tuple[Any, ...], Any] = Lru(2048)
        self._sequences: Lru[tuple[Command, ...], Any] = Lru(1024)
        self._backlog: deque[_Submission] = deque()

    def allocate(self, size: int) -> Buffer:
        limit = self.device.limits.allocations
        if self._allocations >= limit - _SPARE_ALLOCATIONS:
            raise OutOfMemoryError(
                f"out of memory: the device allows {limit} allocations, and Kompute makes one for "
                "each matrix; keep fewer matrices, or use binding='direct'"
            )
        types = self._kp.TensorTypes
        buffer = self._tensor(size, types.host if self._mapped else types.storage)
        self._allocations += 1
        return buffer

    def free(self, buffers: Sequence[Buffer]) -> None:
        gone = set(buffers)

        def uses_gone(regions: tuple[Region, ...]) -> bool:
            return any(region.buffer in gone for region in regions)

        self._sequences.discard(lambda stage: any(uses_gone(c.regions) for c in stage))
        self._algorithms.discard(lambda key: uses_gone(key[1]))
        for buffer in buffers:
            buffer.native.destroy()
        self._allocations -= len(buffers)

    def upload(self, buffer: Buffer, data: Bytes) -> None:
        if self._mapped:
            _host_bytes(buffer)[: data.size] = data
            return
        staging = self._staging_buffer()
        for start in range(0, data.size, staging.size):
            piece = data[start : start + staging.size]
            _host_bytes(staging)[: piece.size] = piece
            self._move(staging, 0, buffer, start, piece.size)

    def download(self, buffer: Buffer, offset: int, size: int) -> Bytes:
        if self._mapped:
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

    def pipeline(self, source: PipelineSource) -> _Pipeline:
        return _Pipeline(source)

    def prepare(self, stages: Stages) -> list[_Submission]:
        batch = []
        for stage in stages:
            if any(command.timing for command in stage):
                batch += [
                    _Submission(self._sequence((command._replace(timing=None),)), command.timing)
                    for command in stage
                ]
            else:
                batch.append(_Submission(self._sequence(tuple(stage)), None))
        return batch

    def submit(self, batches: Sequence[list[_Submission]]) -> None:
        for batch in batches:
            self._backlog.extend(batch)

    def throttle(self) -> None:
        self.wait()  # Kompute runs nothing in the background

    def wait(self) -> None:
        while self._backlog:
            with Uninterrupted():
                sequence, timing = self._backlog.popleft()
                start = time.perf_counter_ns()
                self.submissions += 1
                _evaluate(sequence)
                if timing:
                    timing.start, timing.end = start, time.perf_counter_ns()
        self._confirm()

    def close(self) -> None:
        self._backlog.clear()
        self._sequences.clear()
        self._algorithms.clear()
        self._staging = None
        with exclusive():
            self._manager.destroy()

    def _confirm(self) -> None:
        """Have the device echo a word. Kompute would let a lost device pass for a finished one."""
        if self._confirmed != self.submissions:
            _host_bytes(self._pulse)[[0, 4]] = 1, 0
            _evaluate(self._copier(self._pulse, 0, self._pulse, 4, 4))
            if _host_bytes(self._pulse)[4] != 1:
                raise DeviceError("the device was lost: it no longer runs what is submitted")
            self._confirmed = self.submissions

    def _tensor(self, size: int, kind: Any) -> Buffer:
        try:
            return Buffer(size, self._manager.tensor_t(np.empty(size // 4, np.uint32), kind))
        except (MemoryError, RuntimeError) as error:
            raise OutOfMemoryError(f"out of memory: no room for {size} bytes: {error}") from error

    def _sequence(self, stage: tuple[Command, ...]) -> Any:
        # A sequence cannot be recorded twice, so each distinct stage has its own.
        sequence = self._sequences.get(stage)
        if sequence is None:
            try:
                operations = [self._operation(command) for command in stage]
                sequence = self._manager.sequence()
                for operation in operations:
                    sequence.record(operation)
            except RuntimeError as error:
                raise DeviceError(f"Kompute could not build a pipeline: {error}") from error
            self._sequences.put(stage, sequence)
        return sequence

    def _operation(self, command: Command) -> Any:
        push = np.frombuffer(command.push, np.uint32)
        key = (command.pipeline, command.regions, command.workgroups)
        algorithm = self._algorithms.get(key)
        if algorithm is None:
            tensors = [region.buffer.native for region in command.regions]
            pipeline = command.pipeline
            algorithm = self._manager.algorithm(
                tensors, pipeline.spirv, command.workgroups, pipeline.constants, push
            )
            self._algorithms.put(key, algorithm)
        return self._kp.OpAlgoDispatch(algorithm, push)

    def _staging_buffer(self) -> Buffer:
        if self._staging is None:
            self._staging = self._tensor(_STAGING_BYTES, self._kp.TensorTypes.host)
        return self._staging

    def _move(self, source: Buffer, start: int, target: Buffer, place: int, size: int) -> None:
        self.submissions += 1
        _evaluate(self._copier(source, start, target, place, size))

    def _copier(self, source: Buffer, start: int, target: Buffer, place: int, size: int) -> Any:
        words = -(-size // 4)
        command = Command(
            self._transfer,
            (Region(source, 0, source.size), Region(target, 0, target.size)),
            (False, True),
            np.array([start // 4, place // 4, words], np.uint32).tobytes(),
            (-(-words // _TRANSFER_WORDS), 1, 1),
        )
        return self._sequence((command,))


def _evaluate(sequence: Any) -> None:
    try:
        sequence.eval()
    except RuntimeError as error:
        raise DeviceError(f"the device was lost: {error}") from error


def _host_bytes(buffer: Buffer) -> Bytes:
    """A view of mapped memory. It must not leave this module: it dies with the tensor."""
    view: Bytes = buffer.native.data().view(np.uint8)
    return view

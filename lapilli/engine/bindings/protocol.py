"""The narrow interface between the engine and a Vulkan library."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lapilli.engine.bindings.device import Device

Bytes = NDArray[np.uint8]
# With "buffer_addresses", a shader that has the capability finds the address of each of its regions
# in the push constants, from this byte on. The binding puts them there.
ADDRESS_CAPABILITY, ADDRESSES_AT, ADDRESSES_END = 5347, 128, 192


@dataclass(eq=False, slots=True)
class Buffer:
    """Device memory of `size` bytes, a multiple of 16. Only its binding looks at `native`."""

    size: int
    native: Any


class Region(NamedTuple):
    """The bytes that one binding of a dispatch can reach."""

    buffer: Buffer
    offset: int
    size: int


class PipelineSource(NamedTuple):
    spirv: bytes
    bindings: int
    push_bytes: int
    constants: tuple[int, ...]  # 32-bit words, by constant_id
    subgroup_size: int = 0  # full subgroups of this size; 0 leaves it to the driver


@dataclass(eq=False, slots=True)
class Timing:
    """When a dispatch ran, in nanoseconds from an arbitrary start. None until it has run."""

    start: int | None = None
    end: int | None = None
    first_use: bool = False  # of its pipeline, which a driver may compile only then
    build_seconds: float = 0.0  # before `start`, where a binding builds pipelines that late


@dataclass(frozen=True, eq=False)
class DispatchOrigin:
    """The op and the source that a dispatch comes from. Only an emulated card is told."""

    op: str
    kernel: str
    bindings: tuple[str, ...]  # their names, where the source is known
    extents: tuple[int, ...]  # for each binding, how many bytes of its region are the operand's
    fills_repack: bool  # later calls rely on its result, whatever becomes of this one
    files: Mapping[str, str]  # the GLSL, by file name
    debug_module: Callable[[], bytes] | None  # compiles it with lines and names, if it is known
    flops: float = 0.0  # its floating-point operations, where the lowering has counted them


class BoundDispatch(NamedTuple):
    """One dispatch, ready to run."""

    pipeline: Any
    regions: tuple[Region, ...]
    writes: tuple[bool, ...]
    push: bytes
    workgroups: tuple[int, int, int]
    cost: float = 0.0
    timing: Timing | None = None
    origin: DispatchOrigin | None = None
    source: str = ""  # in a profile, its file and line within a captured function


Stages = Sequence[Sequence[BoundDispatch]]
"""Dispatches with their hazards marked: none inside a stage, and a barrier after each stage."""


class Binding(Protocol):
    """One open device. The engine calls it from one thread at a time."""

    name: str
    device: Device
    runs_in_background: bool  # whether the device works on while the host does something else
    has_clock: bool  # whether it fills in a dispatch's `Timing`
    submissions: int  # how many times work went to the device's queue

    def allocate(self, size: int, *, host: bool = False) -> Buffer:
        """A buffer of undefined contents, or `OutOfMemoryError`.

        With `host` it is in memory that the host reads and writes without a submission.
        """

    def free(self, buffers: Sequence[Buffer]) -> None:
        """Destroy buffers that no unfinished work uses."""

    def upload(self, buffer: Buffer, data: Bytes) -> None:
        """Fill the start of a buffer that no unfinished work uses."""

    def download(self, buffer: Buffer, offset: int, size: int, after: int | None = None) -> Bytes:
        """A fresh copy of some of a buffer, as all submitted work leaves it.

        `after` is an earlier value of `submissions`, since which no work writes these bytes. The
        binding may then leave the later work running.
        """

    def pipeline(self, source: PipelineSource) -> Any:
        """A pipeline for `BoundDispatch`s. It is destroyed when nothing refers to it."""

    def pipelines(self, sources: Sequence[PipelineSource]) -> Mapping[PipelineSource, Any]:
        """Build these on all cores, where that gains. Any that is left out is for `pipeline`."""

    def prepare(self, stages: Stages) -> Any:
        """A batch that can be submitted any number of times."""

    def submit(self, batches: Sequence[Any]) -> None:
        """Queue batches behind all earlier ones, without waiting."""

    def throttle(self) -> None:
        """Wait, if too much is queued. Ctrl-C may break in, and loses nothing."""

    def wait(self) -> None:
        """Finish all queued work and fill in its timings. Ctrl-C loses nothing."""

    def close(self) -> None:
        """Release everything. Work that has not started may be dropped."""

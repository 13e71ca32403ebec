"""The records that a trace is made of. None of them refers to an open device.

The types of `Machine`'s and `Lowering`'s fields are also what the reader holds a file to.
"""

import functools
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from lapilli.base.errors import ArgumentError
from lapilli.engine.bindings.protocol import Timing
from lapilli.engine.contract import REGISTRY, Op
from lapilli.engine.dtypes import Array, DType
from lapilli.engine.layout import U32_MAX, Layout, Shape
from lapilli.trace.format.container import Ending
from lapilli.trace.format.patches import Values

PUSH_CODES = {"uint": "I", "int": "i", "float": "f"}
ARRAY = b"DATA"  # the kind of frame that holds values
NARROWED = "The recording was narrowed"  # how the note begins that says so
Word = Annotated[int, Meta(ge=0, le=U32_MAX)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]


@dataclass(frozen=True, eq=False)
class Machine:
    """The device, driver and software that one engine ran on."""

    device: str
    vendor: str
    type: str
    driver: str
    binding: str
    clock: Literal["device", "host"]  # whose clock the timings are by
    features: tuple[str, ...]
    limits: dict[str, int | tuple[int | tuple[int, ...], ...]]
    versions: dict[str, str]

    def __str__(self) -> str:
        return f"{self.device}, driver {self.driver}, through {self.binding}"

    @property
    def timed_by(self) -> str:
        if self.binding == "emulated":
            return "no clock, as the card is emulated"
        return f"the {self.clock}'s clock"


class StoredArray(NamedTuple):
    """Where an operand's elements are kept.

    With a `start`, the frame is a stretch of the storage from that element on, which all views
    of it share. Without, it has the operand's own elements in C order.
    """

    frame: Values
    start: int | None


@dataclass(frozen=True, slots=True, repr=False)
class Operand:
    """An input or output of an op: a view of a storage at one version."""

    layout: Layout
    storage: int
    version: int
    storage_bytes: int
    value: StoredArray | None = None

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def has_value(self) -> bool:
        return self.value is not None or 0 in self.shape

    @property
    def fills_storage(self) -> bool:
        return self.layout.size * self.dtype.itemsize == self.storage_bytes

    def numpy(self) -> Array:
        """The recorded elements, as a fresh array."""
        return self.view().copy()

    def view(self) -> Array:
        """The same without a second copy, and so read-only."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        if self.value is None:
            raise ArgumentError(f'numpy: the trace has no values for {self}; use values="all"')
        flat = np.frombuffer(self.value.frame.read(), self.dtype)
        if self.value.start is None:
            return flat.reshape(self.shape)
        return self.layout.over(flat[self.layout.span[0] - self.value.start :])


class ContractId(NamedTuple):
    name: str
    version: Word
    bound: str  # the error bound in words


@dataclass(frozen=True)
class BufferBinding:
    """One binding of a dispatch.

    `slot` counts through the op's inputs, its outputs, and then its lowering's scratch buffers.
    """

    name: str
    access: Annotated[str, Meta(pattern=r"^(read|write|read_write)\Z")]
    slot: Annotated[int, Meta(ge=-1)]
    offset: Word  # the byte of that buffer at which the binding starts
    present: bool  # false where it is only filled to satisfy Vulkan


@dataclass(frozen=True, eq=False)
class RecordedDispatch:
    """A dispatch as its lowering has it, before any call."""

    kernel: str
    defines: Mapping[str, str]
    spirv: Any = field(repr=False)  # bytes, or the `Frame` that holds them deflated
    bindings: tuple[BufferBinding, ...]
    push_types: Mapping[str, Annotated[str, Meta(pattern=r"^(uint|int|float)\Z")]]
    push: bytes
    constant_ids: Mapping[str, Word]
    constants: tuple[Word, ...]
    workgroups: tuple[Word, Word, Word]
    subgroup_size: Word
    flops: Amount
    cost: Amount


class Scratch(NamedTuple):
    kind: Annotated[str, Meta(pattern=r"^(temporary|packed|fault)\Z")]
    nbytes: Word


@dataclass(frozen=True, eq=False)
class Lowering:
    """All that the calls of one recipe have in common."""

    contract: ContractId
    attributes: Mapping[str, Any]
    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout | None, ...]
    choices: Mapping[str, str]
    scratch: tuple[Scratch, ...]
    dispatches: tuple[RecordedDispatch, ...]
    sliced: bool = False  # the dispatches are those of a larger call, which this was cut from
    recorded_op: Any = None  # the `Op`, in the process that recorded it; no file has one
    arithmetic: Mapping[str, Word | str] = field(default_factory=dict)

    @property
    def op(self) -> Op | None:
        """The op as this process knows it, if it does."""
        op: Op | None = self.recorded_op or REGISTRY.get(self.contract.name)
        return op if op and op.contract.version == self.contract.version else None


@dataclass(frozen=True)
class ComputeDispatch:
    """A dispatch as one call ran it. It owns no contract; the op that it serves does."""

    kernel: str
    buffers: tuple[BufferBinding, ...]
    push_constants: dict[str, int | float]
    specialization_constants: dict[str, int]
    workgroups: tuple[int, int, int]
    timing: Timing = field(repr=False)

    @property
    def seconds(self) -> float | None:
        """How long it ran, if it was timed."""
        start, end = self.timing.start, self.timing.end
        return None if start is None or end is None else (end - start) / 1e9


@dataclass(frozen=True, repr=False)
class SemanticDispatch:
    """One call of an op. An input or output that is absent or masked out is None."""

    index: int
    machine: Machine
    lowering: Lowering
    inputs: tuple[Operand | None, ...]
    outputs: tuple[Operand | None, ...]
    scalars: Mapping[str, Any]
    scope: str
    source: str
    parts: tuple["SemanticDispatch", ...] = ()
    timings: tuple[Timing | None, ...] = ()  # for each dispatch; None where it was needless
    pushes: tuple[bytes, ...] = ()  # for each dispatch, where the scalars are part of any

    def __hash__(self) -> int:
        return hash((self.index, self.lowering))

    def __repr__(self) -> str:
        return f"<SemanticDispatch {self.title}>"

    @property
    def contract(self) -> ContractId:
        return self.lowering.contract

    @property
    def attributes(self) -> dict[str, Any]:
        return {**self.lowering.attributes, **self.scalars}

    @property
    def arithmetic(self) -> dict[str, int | str]:
        """How its lowering departed from plain float32 sums, which its bound allows for."""
        return dict(self.lowering.arithmetic)

    @property
    def title(self) -> str:
        return f"op {self.index} {self.contract.name}" + (f" in {self.scope}" if self.scope else "")

    @functools.cached_property
    def dispatches(self) -> tuple[ComputeDispatch, ...]:
        """Those that ran. A repack whose result was kept from an earlier call is not among them."""
        dispatches = self.lowering.dispatches
        pushes = self.pushes or [dispatch.push for dispatch in dispatches]
        return tuple(
            _dispatch(dispatch, push, timing)
            for dispatch, push, timing in zip(dispatches, pushes, self.timings, strict=True)
            if timing is not None
        )

    @property
    def first_use(self) -> bool:
        """Whether one of its kernels ran for the first time, which may include compiling it."""
        return any(timing.first_use for timing in filter(None, self.timings))

    @property
    def seconds(self) -> float | None:
        """The time that its dispatches took, if they were timed."""
        total = 0
        for timing in filter(None, self.timings):
            if timing.start is None or timing.end is None:
                return None
            total += timing.end - timing.start
        return total / 1e9


@dataclass(frozen=True)
class Return:
    """What a call of a module or a model returned. Its operands have no values of their own."""

    after: int  # the number of ops that had run by then
    scope: str  # in which it ran
    children: tuple[str, ...] | None  # the names of a module's children; None if it is no module
    has_scope: bool  # whether it opened that scope itself, as a child does
    is_model: bool  # whether no other module was running around it
    names: tuple[str, ...]  # each result's position or key, such as "1.0" or "logits"
    results: tuple[Operand, ...]  # empty if a captured program no longer had them


@dataclass(eq=False)
class Log:
    """The contents of a trace."""

    machines: list[Machine] = field(default_factory=list)
    ops: list[SemanticDispatch] = field(default_factory=list)
    in_flight: list[SemanticDispatch] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ending: Ending = Ending.FINISHED
    replayed: bool = False
    name: str = ""  # of the file that it was read from
    returns: list[Return] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        return self.ending == Ending.FINISHED and not self.in_flight

    @property
    def is_narrowed(self) -> bool:
        """Whether the user chose to record only some of the program's ops."""
        return any(note.startswith(NARROWED) for note in self.notes)

    @property
    def values(self) -> str:
        """Which values it has: "all", "inputs" or "none"."""
        ops = self.ops + self.in_flight
        if any(output.value for op in ops for output in filter(None, op.outputs)):
            return "all"
        valued = any(operand.value for op in ops for operand in filter(None, op.inputs))
        return "inputs" if valued else "none"


class Lineage:
    """Which storages hold nothing but what the ops so far computed, and so need no values."""

    def __init__(self) -> None:
        self._versions: dict[int, int] = {}

    def knows(self, storage: int, version: int) -> bool:
        return self._versions.get(storage) == version

    def note(self, op: SemanticDispatch) -> None:
        for output in filter(None, op.outputs):
            if output.fills_storage or self.knows(output.storage, output.version - 1):
                self._versions[output.storage] = output.version


def _dispatch(dispatch: RecordedDispatch, push: bytes, timing: Timing) -> ComputeDispatch:
    codes = "".join(PUSH_CODES[kind] for kind in dispatch.push_types.values())
    return ComputeDispatch(
        dispatch.kernel,
        tuple(binding for binding in dispatch.bindings if binding.present),
        dict(zip(dispatch.push_types, struct.unpack(f"<{codes}", push), strict=True)),
        {name: dispatch.constants[number] for name, number in dispatch.constant_ids.items()},
        dispatch.workgroups,
        timing,
    )

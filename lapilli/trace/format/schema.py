"""The JSON inside a trace file's frames, version 1. Readers ignore fields that they do not know."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct, field

from lapilli.engine.layout import MAX_RANK, U32_MAX

MACHINE, SPIRV, LOWERING = b"MACH", b"SPRV", b"LOWR"
CALL, RESULT, ABANDONED, NOTE = b"CALL", b"DONE", b"DROP", b"NOTE"
REPLAYED = b"RPLY"
LARGEST_JSON = 16 * 2**20
DEEPEST_ATTRIBUTE = 64

Word = Annotated[int, Meta(ge=0, le=U32_MAX)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]  # an identity, or the position of a frame
Stride = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
TypeName = Annotated[str, Meta(pattern=r"^(float32|float16|bfloat16|int32|bool)\Z")]
PushType = Annotated[str, Meta(pattern=r"^(uint|int|float)\Z")]
ScratchKind = Annotated[str, Meta(pattern=r"^(temporary|packed|fault)\Z")]


class Machine(Struct):
    device: str
    vendor: str
    type: str
    driver: str
    binding: str
    clock: Literal["device", "host"]
    features: tuple[str, ...]
    limits: dict[str, int | tuple[int | tuple[int, ...], ...]]
    versions: dict[str, str]


class Layout(Struct):
    dtype: TypeName
    shape: Annotated[tuple[Word, ...], Meta(max_length=MAX_RANK)]
    strides: tuple[Stride, ...]
    offset: Word


class Binding(Struct):
    name: str
    access: Literal["read", "write", "read_write"]
    slot: Annotated[int, Meta(ge=-1)]
    offset: Word
    present: bool


class Dispatch(Struct):
    kernel: str
    defines: dict[str, str]
    spirv: Count
    bindings: tuple[Binding, ...]
    push_types: dict[str, PushType]
    push: tuple[Word, ...]
    constant_ids: dict[str, Word]
    constants: tuple[Word, ...]
    workgroups: tuple[Word, Word, Word]
    subgroup_size: Word
    flops: Amount
    cost: Amount


class Lowering(Struct):
    contract: str
    version: Word
    bound: str
    attributes: dict[str, Any]
    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout | None, ...]
    choices: dict[str, str]
    scratch: tuple[tuple[ScratchKind, Word], ...]
    dispatches: tuple[Dispatch, ...] = field(name="launches")
    sliced: bool
    arithmetic: dict[str, Word | str] = {}


class Operand(Struct, array_like=True):
    storage: Count
    version: Count
    storage_bytes: Word
    value: Count | None
    start: Word | None


class Call(Struct, omit_defaults=True):
    machine: Count
    lowering: Count
    scope: str
    source: str
    inputs: tuple[Operand | None, ...]
    outputs: tuple[Operand | None, ...]
    scalars: dict[str, Any] = {}
    pushes: tuple[tuple[Word, ...], ...] = ()
    parts: tuple["Call", ...] = ()


class Result(Struct):
    call: Count
    outputs: tuple[Operand | None, ...]
    timings: tuple[tuple[Count | None, Count | None] | None, ...]
    first_uses: tuple[Count, ...] = ()  # the dispatches whose kernels had not run before


@dataclass(frozen=True)
class Opaque:
    """An attribute that JSON cannot hold, of which only its text was kept."""

    text: str

    def __repr__(self) -> str:
        return self.text


def clean(text: str) -> str:
    """Without the lone surrogates that undecodable file names have."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def encode_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _encode(value, 0) for name, value in attributes.items()}


def decode_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _decode(value, 0) for name, value in attributes.items()}


def _encode(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, bool | np.bool_):
        return value if value is None else bool(value)
    if isinstance(value, str):
        return clean(str(value))
    if isinstance(value, numbers.Integral):
        return int(value) if -(2**63) <= int(value) < 2**63 else {"int": hex(int(value))}
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"float": str(float(value))}
    if isinstance(value, tuple | list) and depth < DEEPEST_ATTRIBUTE:
        return [_encode(item, depth + 1) for item in value]
    return {"text": clean(repr(value))}


def _decode(value: Any, depth: int) -> Any:
    match value:
        case list() if depth < DEEPEST_ATTRIBUTE:
            return tuple(_decode(item, depth + 1) for item in value)
        case {"int": str(digits)} if len(digits) <= 1024:
            return int(digits, 16)
        case {"float": "nan" | "inf" | "-inf" as word}:
            return float(word)
        case {"text": str(text)}:
            return Opaque(text)
        case list() | dict():
            raise ValueError("an attribute is of no known kind, or is nested too deeply")
    return value

"""The JSON inside a trace file's frames. Readers ignore fields that they do not know.

A machine and a lowering are stored as `records.py` declares them. An op is stored as two frames, a
`Call` before it runs and a `Result` after, so that a file shows what was in flight at a crash.
"""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from lapilli.engine.layout import MAX_RANK
from lapilli.trace.format.records import Word

MACHINE, SPIRV, LOWERING = b"MACH", b"SPRV", b"LOWR"
CALL, RESULT, ABANDONED, NOTE = b"CALL", b"DONE", b"DROP", b"NOTE"
REPLAYED, RETURN = b"RPLY", b"RTRN"
LARGEST_JSON = 16 * 2**20
DEEPEST_ATTRIBUTE = 64

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]  # an identity, or the position of a frame
Stride = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
TypeName = Annotated[str, Meta(pattern=r"^(float32|float16|bfloat16|int32|bool)\Z")]


class Layout(Struct):
    dtype: TypeName
    shape: Annotated[tuple[Word, ...], Meta(max_length=MAX_RANK)]
    strides: tuple[Stride, ...]
    offset: Word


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


class Return(Struct):
    scope: str
    children: tuple[str, ...] | None
    has_scope: bool
    is_model: bool
    names: tuple[str, ...]
    layouts: tuple[Layout, ...]
    results: tuple[Operand, ...]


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

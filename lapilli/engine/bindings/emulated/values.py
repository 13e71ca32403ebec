"""SPIR-V's types, and how the interpreter holds a value for many invocations at once.

A value's last axis has an entry for each invocation, or one entry if they all agree. A scalar has
no other axis. A vector has one more, and so has a lane's share of a cooperative matrix. Arrays,
structures and GLSL's matrices are tuples of values. No value is ever changed in place.

Integers are held as unsigned, because each instruction says how it reads them.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Value: TypeAlias = Any  # an Array, a tuple of values, or a pointer, as its SPIR-V type decides
Operation: TypeAlias = Callable[..., Value]
Kind = Literal["scalar", "vector", "array", "struct", "cooperative", "pointer", "void"]

_SIGNED = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@dataclass(eq=False, slots=True)
class Type:
    """A GLSL matrix counts as an array of its columns."""

    kind: Kind
    dtype: "np.dtype[Any]" = _UNSIGNED[4]  # of its scalars
    parts: Sequence["Type"] = ()  # a structure's members, or else the one type of its elements
    count: int = 0  # its elements, or a lane's share of them; 0 if it ends with its buffer
    size: int = 0  # in bytes, as are the next two
    stride: int = 0
    offsets: Sequence[int] = ()
    shape: tuple[int, ...] = ()  # the rows, columns and use of a cooperative matrix

    @property
    def element(self) -> "Type":
        return self.parts[0]

    def part(self, index: int) -> "Type":
        return self.parts[index if self.kind == "struct" else 0]

    def offset(self, index: int) -> int:
        return self.offsets[index] if self.kind == "struct" else index * self.stride


def from_bytes(type: Type, data: bytes, at: int = 0) -> Value:
    """The value that lies in `data`, the same for all invocations. Missing bytes are all ones."""
    if type.kind == "scalar":
        raw = data[at : at + type.size].ljust(type.size, b"\xff")
        return np.array([any(raw)]) if type.dtype == bool else np.frombuffer(raw, type.dtype)
    parts = [from_bytes(type.part(i), data, at + type.offset(i)) for i in range(type.count)]
    return tuple(parts) if type.kind in ("array", "struct") else np.stack(parts)


def blend(where: Array, new: Value, old: Value) -> Value:
    """Take `new` in the invocations that `where` marks, and `old` in the others."""
    if new is old:
        return new
    if type(new) is tuple:
        return tuple(blend(where, a, b) for a, b in zip(new, old, strict=True))
    if not isinstance(new, np.ndarray):  # a buffer reference
        return new.blended(where, old)
    return np.where(where, new, old)


def construct(type: Type, *parts: Value) -> Value:
    if type.kind in ("array", "struct"):
        return parts
    result = np.empty((type.count, max([part.shape[-1] for part in parts])), type.dtype)
    if type.kind == "cooperative":
        result[:] = parts[0]
        return result
    at = 0
    for part in parts:
        count = len(part) if part.ndim == 2 else 1
        result[at : at + count] = part
        at += count
    return result


def with_part(whole: Value, index: int, part: Value) -> Value:
    """A copy of a composite value with one of its parts replaced."""
    if type(whole) is tuple:
        return (*whole[:index], part, *whole[index + 1 :])
    result = np.empty((len(whole), max(whole.shape[1], len(part))), whole.dtype)
    result[:] = whole
    result[index] = part
    return result


def stack(components: Iterable[Array]) -> Array:
    """A vector of these scalars."""
    return np.stack(np.broadcast_arrays(*components))


def total(terms: Iterable[Array]) -> Array:
    """The sum of the terms in their order, rounded after each."""
    result: Array = functools.reduce(operator.add, terms)
    return result


def as_signed(value: Array) -> Array:
    return value.view(_SIGNED[value.itemsize])


def as_unsigned(value: Array) -> Array:
    return value.view(_UNSIGNED[value.itemsize])


def signed(operation: Callable[..., Array]) -> Callable[..., Array]:
    """The same operation, reading its integers as signed."""

    def on_signed(*values: Array) -> Array:
        result = operation(*map(as_signed, values))
        return as_unsigned(result) if result.dtype.kind == "i" else result

    return on_signed


def reinterpret(value: Array, dtype: Any) -> Array:
    """Each invocation's bytes as a vector of another type, with the lowest bits first."""
    by_invocation: Array = np.ascontiguousarray(np.atleast_2d(value).T)
    return by_invocation.view(np.dtype(dtype)).T


def bits_of(value: Array) -> Array:
    """The bits of each integer along a new last axis, the lowest first."""
    places = np.arange(8 * value.itemsize, dtype=value.dtype)
    bits: Array = (value[..., None] >> places) & np.ones(1, value.dtype)
    return bits

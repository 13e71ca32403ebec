"""The state of a value, which is what a program depends on in it."""

import collections
import enum
import marshal
import numbers
import pickle
import sysconfig
import types
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import xxhash

from lapilli.base.errors import CaptureError
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_BUILTIN_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_TABLE_ITEMS = 256  # a longer container of plain values is compared as a whole, by its digest
_PLAIN = frozenset({int, float, str, bytes, bool, type(None)})
SCALARS = (
    *(int, float, str, bytes, type(None), slice, range),
    *(enum.Enum, np.generic, np.dtype, numbers.Number),
)
_CODE = frozenset({type, types.FunctionType, types.ModuleType})  # most of what a search meets
DICT_ITEMS: type = type({}.items())
CONTAINERS: tuple[type, ...] = (
    *(list, tuple, set, frozenset, collections.deque, bytearray, dict),
    *(type({}.keys()), type({}.values()), DICT_ITEMS),
)
ITEMS = ("object", None)  # the state of an `Items` that is no table

# What a program depends on in a value: its kind, and details. The kinds are "matrix", "tracer",
# "data", "table", "container" and "object". The last two are searched further. Every call makes
# these, so they are plain tuples.
State = tuple[str, Any]


class Items(list[Any]):
    """The items of a container, listed so that a step can take one by its position."""


def class_member(kind: type, name: str) -> Any:
    """Return what a class or its bases define, or None. `hasattr` would run a descriptor's code."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def builtin_method(kind: type, name: str) -> Any:
    """Return the method of a builtin type, whatever a subclass has put in its place."""
    for base in kind.__mro__:
        if type(method := base.__dict__.get(name)) in _BUILTIN_METHODS:
            return method
    return None


def storage_ids(states: Iterable[State]) -> set[int]:
    return {details[0] for kind, details in states if kind in ("matrix", "tracer")}


def state_of(value: Any) -> State:
    kind = type(value)
    if kind is Items:
        if len(value) > _TABLE_ITEMS and _PLAIN.issuperset(map(type, value)):
            # Version 2 writes equal values alike, whichever of them are the same object.
            return "table", xxhash.xxh3_128_digest(marshal.dumps(list(value), 2))
        return ITEMS
    if kind is QuantizedMatrix:
        return state_of(value.words)
    if kind is Matrix:
        storage = value.storage
        return "tracer" if storage.is_tracer else "matrix", (storage.id, value.layout)
    if kind in _CODE:
        return "object", _identity(value)
    if issubclass(kind, SCALARS):
        if issubclass(kind, float | complex | np.inexact):  # as a text, NaN equals NaN
            return "data", (kind, builtin_method(kind, "__repr__")(value))
        return "data", (kind, value)
    if issubclass(kind, CONTAINERS):
        return "container", (id(value), kind, builtin_method(kind, "__len__")(value))
    if _is_array(kind):
        return "data", _digest(value)
    return "object", (*_identity(value), _buffer_digest(value))


def _is_array(kind: type) -> bool:
    """Whether it is an array or a data frame, of NumPy, PyTorch, pandas or another library."""
    if class_member(kind, "shape") is None:
        return False
    export = class_member(kind, "tolist") or class_member(kind, "to_numpy")
    if type(export) is types.FunctionType:
        return export.__code__.co_filename.startswith(LIBRARIES)
    return export is not None


def hashed_bytes(value: Any) -> int:
    """Return about how many bytes `state_of` hashes for a value."""
    if type(value) is Items:
        return 0 if state_of(value) == ITEMS else len(marshal.dumps(list(value), 2))
    if type(value) is Matrix or issubclass(type(value), (*SCALARS, *CONTAINERS)):
        return 0
    try:
        if _is_array(type(value)) and class_member(type(value), "nbytes"):
            return int(value.nbytes)
        with memoryview(value) as view:
            return view.nbytes
    except (BufferError, RuntimeError, TypeError, ValueError):  # a sparse tensor has no `nbytes`
        return 0


def _buffer_digest(value: Any) -> bytes | None:
    """Hash the bytes of an `array.array`, an `mmap` or any other buffer. Return None for others."""
    try:
        with memoryview(value) as view:
            return xxhash.xxh3_128_digest(view if view.c_contiguous else view.tobytes())
    except (BufferError, TypeError, ValueError):
        return None


def _digest(array: Any) -> Hashable:
    try:
        if class_member(type(array), "tobytes"):
            data = array.tobytes()
            return array.shape, getattr(array, "dtype", None), xxhash.xxh3_128_digest(data)
        return xxhash.xxh3_128_digest(pickle.dumps(array))  # this also serves sparse tensors
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError) as error:
        raise CaptureError(
            f"capture: the function can reach a {type(array).__name__} whose values cannot be "
            f"read, so a change to them would go unnoticed ({error}); pass it as a Matrix"
        ) from error


def _identity(value: Any) -> tuple[int, object]:
    """A new object may get a dead one's `id`, but not its weak reference."""
    return id(value), weakref.ref(value) if type(value).__weakrefoffset__ else type(value)

"""The state of a value, which is what a program depends on in it."""

import collections
import enum
import marshal
import numbers
import pickle
import types
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import xxhash

from lapilli.base.errors import CaptureError
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix

_TABLE_ITEMS = 256  # a longer container of plain values is compared as a whole, by its digest
_PLAIN = frozenset({int, float, str, bytes, bool, type(None)})
SCALARS = (
    *(int, float, str, bytes, type(None), slice, range),
    *(enum.Enum, np.generic, np.dtype, numbers.Number),
)
_CODE = frozenset({type, types.FunctionType, types.ModuleType})  # most of what a search meets
MAPPINGS = (dict, types.MappingProxyType)
DICT_ITEMS: type = type({}.items())
CONTAINERS: tuple[type, ...] = (
    *(list, tuple, set, frozenset, collections.deque, bytearray, *MAPPINGS),
    *(type({}.keys()), type({}.values()), DICT_ITEMS),
)
ITEMS = ("object", None)  # the state of an `Items` that is no table

# What a program depends on in a value: its kind, and details. The kinds are "matrix", "tracer",
# "data", "table" and "object", which is searched further. Every call makes these, so they are
# plain tuples.
State = tuple[str, Any]


class Items(list[Any]):
    """The items of a container, listed so that a step can take one by its position."""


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
        is_real = issubclass(kind, float | complex | np.inexact)
        return "data", (kind, repr(value) if is_real else value)  # so that NaN equals NaN
    if issubclass(kind, CONTAINERS):
        return "object", (id(value), kind, len(value))
    if hasattr(kind, "shape") and (hasattr(kind, "tolist") or hasattr(kind, "to_numpy")):
        # It is an array or a data frame, of NumPy, PyTorch, pandas or another library.
        return "data", _digest(value)
    return "object", (_identity(value), _buffer_digest(value))


def hashed_bytes(value: Any) -> int:
    """Return about how many bytes `state_of` hashes for a value."""
    if type(value) is Items:
        return 0 if state_of(value) == ITEMS else len(marshal.dumps(list(value), 2))
    if type(value) is Matrix or issubclass(type(value), (*SCALARS, *CONTAINERS)):
        return 0
    try:
        if hasattr(type(value), "tolist") and hasattr(type(value), "nbytes"):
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
        if hasattr(type(array), "tobytes"):
            data = array.tobytes()
            return array.shape, getattr(array, "dtype", None), xxhash.xxh3_128_digest(data)
        return xxhash.xxh3_128_digest(pickle.dumps(array))  # this also serves sparse tensors
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError) as error:
        raise CaptureError(
            f"capture: the function can reach a {type(array).__name__} whose values cannot be "
            f"read, so a change to them would go unnoticed ({error}); pass it as a Matrix"
        ) from error


def _identity(value: Any) -> Any:
    """A new object may get a dead one's `id`, but not its weak reference."""
    return id(value), weakref.ref(value) if type(value).__weakrefoffset__ else type(value)

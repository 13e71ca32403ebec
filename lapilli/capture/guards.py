"""Noticing that a captured function would now find other values outside itself.

A program holds the matrices and numbers that its function found while it was recorded. If a name
is later bound to others, as by `weight = weight - step` or `model.training = False`, a replay would
use the old ones. So the function's code is searched for the names that it loads, these are followed
through closures, globals, attributes and containers, and each call looks again at where they led.
"""

import dis
import enum
import functools
import sysconfig
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lapilli.capture import trees
from lapilli.engine.core import is_own_file
from lapilli.engine.matrix import Matrix, layout_of, storage_of
from lapilli.engine.quantized import QuantizedMatrix, words_of

_MOST_ITEMS = 4096  # of a container that is searched; a larger one is data, not a model's state
_MOST_OBJECTS = 50_000
_MOST_COMPARED = 2**16  # elements of an array that is compared by its contents
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SCALARS = (int, float, complex, str, bytes, type(None), enum.Enum, np.generic, np.dtype)
_ABSENT = object()

Reader = Callable[[Any, Any], Any]
Route = tuple[tuple[Reader, Hashable], ...]  # the steps from the function to a value


class _Names(NamedTuple):
    """What a function's code loads."""

    globals: frozenset[str]
    attributes: frozenset[str]  # and its constant texts, which may be keys or `getattr`'s names


class Guard:
    """Made before a function is recorded, and completed by `finish` afterwards.

    `roots` is the function and its arguments. No reference to them, or to what they hold, is kept.
    """

    def __init__(self, roots: tuple[Any, Any]) -> None:
        self._before = _Search(roots).states
        self._steps: list[tuple[int, Reader, Hashable]] = []  # each reads from an earlier one
        self._expected: list[tuple[int, Any]] = []

    def finish(self, roots: tuple[Any, Any]) -> None:
        places: dict[Route, int] = {(): 0}
        for route, state in _Search(roots).states.items():
            before = self._before.get(route, _ABSENT)
            if state[0] == "stand-in":
                if before is _ABSENT or before[0] == "stand-in":
                    continue
                # The function has rebound it. Recording again raises if it reads that matrix.
                state = before
            elif state[0] != "matrix" and state != before:
                continue  # the function's own bookkeeping, such as a count of its recordings
            for length in range(1, len(route) + 1):
                if route[:length] not in places:
                    self._steps.append((places[route[: length - 1]], *route[length - 1]))
                    places[route[:length]] = len(self._steps)
            self._expected.append((places[route], state))
        self._before = {}

    def holds(self, roots: tuple[Any, Any]) -> bool:
        if not self._steps:
            return True
        values: list[Any] = [roots]
        try:
            for source, read, key in self._steps:
                values.append(read(values[source], key))
        except (AttributeError, LookupError, TypeError, ValueError):
            return False
        return all(_state(values[place]) == state for place, state in self._expected)


class _Search:
    """`states` has what lies at the end of each route that the function's names can take."""

    def __init__(self, roots: tuple[Any, Any]) -> None:
        self.states: dict[Route, Any] = {}
        self._attributes = {"__call__", "__wrapped__"}
        self._package = _package_of(roots[0])
        known = 0
        # Lapilli's own models and front ends never rebind what their programs hold.
        while self._package != "lapilli" and known < len(self._attributes):
            known = len(self._attributes)  # a function that is found may load further names
            self._walk(roots)

    def _walk(self, roots: tuple[Any, Any]) -> None:
        pending: list[tuple[Route, Any]] = [(((_item, 0),), roots[0])]
        for index, argument in enumerate(_opaque_arguments(roots, None)):
            pending.append((((_opaque_arguments, None), (_item, index)), argument))
        seen = {id(holder) for _, holder in pending}
        for route, holder in pending:
            for read, key in self._steps_from(holder):
                try:
                    value = read(holder, key)
                except (AttributeError, ValueError):  # an empty slot or cell
                    continue
                state = _state(value)
                if state is not None:
                    self.states[(*route, (read, key))] = state
                is_leaf = state is not None and state[0] not in ("code", "container")
                if not is_leaf and id(value) not in seen and len(pending) < _MOST_OBJECTS:
                    seen.add(id(value))
                    pending.append(((*route, (read, key)), value))

    def _steps_from(self, holder: Any) -> Iterator[tuple[Reader, Hashable]]:
        kind = type(holder)
        if issubclass(kind, list | tuple | dict):
            if len(holder) <= _MOST_ITEMS:
                yield from ((_item, key) for key in self._keys(holder))
        elif kind is types.FunctionType:
            yield from self._steps_from_function(holder)
        elif kind is types.MethodType:
            yield from ((getattr, "__func__"), (getattr, "__self__"))
        elif kind is functools.partial:
            yield from ((getattr, "func"), (getattr, "args"), (getattr, "keywords"))
        elif kind is property:
            yield getattr, "fget"
        elif kind in (staticmethod, classmethod):
            yield getattr, "__func__"
        elif _package_of(kind) == "lapilli":
            if "__wrapped__" in getattr(holder, "__dict__", ()):  # a captured function
                yield _attribute, "__wrapped__"
        elif not issubclass(kind, types.ModuleType) or self._is_users(holder):
            names = sorted(self._attributes)
            yield from ((_attribute, n) for n in names if _attribute(holder, n) is not _ABSENT)

    def _keys(self, holder: Any) -> Iterator[Hashable]:
        """A dict's numbers and texts count only under the keys that the code spells out."""
        if not isinstance(holder, dict):
            return iter(range(len(holder)))
        return (
            key
            for key, value in holder.items()
            if isinstance(key, _SCALARS)
            if key in self._attributes or not isinstance(value, _SCALARS)
        )

    def _steps_from_function(self, function: Any) -> Iterator[tuple[Reader, Hashable]]:
        if "__wrapped__" in vars(function):
            yield _attribute, "__wrapped__"
        if not self._is_users(function):
            return
        names = _names(function.__code__)
        self._attributes |= names.attributes
        yield from ((_cell, index) for index in range(len(function.__closure__ or ())))
        yield from ((_global, name) for name in names.globals if name in function.__globals__)
        yield from ((getattr, "__defaults__"), (getattr, "__kwdefaults__"))

    def _is_users(self, item: Any) -> bool:
        """Whether a function or module is the program's own, and not of a library that it calls."""
        if isinstance(item, types.ModuleType):
            package, file = item.__name__.partition(".")[0], vars(item).get("__file__")
        else:
            package, file = _package_of(item), item.__code__.co_filename
        if file is None or is_own_file(file):
            return False
        return package == self._package or not file.startswith(_LIBRARIES)


def _state(value: Any) -> tuple[Any, ...] | None:
    """What a program depends on in a value, apart from what that holds. It starts with its kind."""
    kind = type(value)
    if kind is QuantizedMatrix:
        return _state(words_of(value))
    if kind is Matrix:
        storage = storage_of(value)
        return "stand-in" if storage.is_stand_in else "matrix", storage.id, layout_of(value)
    if issubclass(kind, _SCALARS):
        is_real = issubclass(kind, float | complex | np.inexact)
        return "scalar", kind, repr(value) if is_real else value  # NaN equals NaN, and 0.0 not -0.0
    if issubclass(kind, np.ndarray):
        contents = value.tobytes() if value.size <= _MOST_COMPARED else id(value)
        return "array", value.shape, value.dtype, contents
    if kind is types.FunctionType:
        return "code", value.__code__, value.__qualname__
    if issubclass(kind, list | tuple | dict):
        return "container", len(value)
    return None


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> _Names:
    loaded_globals, attributes = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            loaded_globals.add(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            attributes.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, str):
            attributes.add(constant)
        elif isinstance(constant, types.CodeType):
            inner = _names(constant)
            loaded_globals |= inner.globals
            attributes |= inner.attributes
    return _Names(frozenset(loaded_globals), frozenset(attributes))


def _package_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _opaque_arguments(roots: tuple[Any, Any], _: None) -> list[Any]:
    """The arguments that select a program by their identity, such as a model."""
    return [leaf for leaf in trees.leaves(roots[1]) if not isinstance(leaf, (Matrix, *_SCALARS))]


def _item(holder: Any, key: Any) -> Any:
    return holder.get(key, _ABSENT) if isinstance(holder, dict) else holder[key]


def _cell(function: Any, index: int) -> Any:
    return function.__closure__[index].cell_contents


def _global(function: Any, name: str) -> Any:
    return function.__globals__[name]


def _attribute(holder: Any, name: str) -> Any:
    """An attribute as it is stored, so that no property or other code of the user's runs."""
    own = getattr(holder, "__dict__", ()) if type(holder).__dictoffset__ else ()
    if name in own:
        return own[name]  # type: ignore[call-overload]
    for kind in type(holder).__mro__:
        if name in vars(kind):
            found = vars(kind)[name]
            is_slot = type(found) is types.MemberDescriptorType and "__slots__" in vars(kind)
            return getattr(holder, name, _ABSENT) if is_slot else found
    return _ABSENT

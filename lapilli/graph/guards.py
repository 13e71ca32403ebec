"""Noticing that a captured function would now find other values outside itself.

A program holds the matrices and numbers that its function found while it was recorded. If a name
is later bound to others, as by `weight = weight - step` or `model.training = False`, a replay would
use the old ones. So a guard searches all that the function can reach: the globals, closure
variables and attributes whose names its code reads, every item of a container, and the classes of
the objects that it finds. The code that it meets on the way adds its own names. Each call then
takes the same routes again, and compares what lies at their ends.
"""

import collections
import dis
import enum
import functools
import itertools
import math
import numbers
import operator
import sysconfig
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lapilli.engine.core import is_own_file
from lapilli.engine.matrix import Matrix, layout_of, storage_of
from lapilli.engine.quantized import QuantizedMatrix, words_of
from lapilli.graph import trees
from lapilli.graph.watching import Watchable

_MOST_ITEMS = 4096  # of a container that is searched; a larger one is data, not a model's state
_MOST_OBJECTS = 50_000
_MOST_COMPARED = 2**16  # elements of an array that is compared by its contents
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SCALARS = (
    *(int, float, str, bytes, type(None), slice, range),
    *(enum.Enum, np.generic, np.dtype, numbers.Number),
)
_MAPPINGS = (dict, types.MappingProxyType)
_CONTAINERS = (list, tuple, set, frozenset, collections.deque, bytearray, *_MAPPINGS)
# A library's own container, such as a UserDict, names in these methods where it keeps its items.
_ACCESSORS = ("__getitem__", "__iter__", "__getattr__")
# These often read every attribute, so that a mere count of steps would cause a new recording.
_UNSEARCHED_METHODS = ("__repr__", "__str__", "__eq__", "__getstate__")
_NOT_DENSE = ("is_meta", "is_sparse", "is_sparse_csr", "is_quantized", "is_nested")  # in PyTorch
_ABSENT = object()

Reader = Callable[[Any, Any], Any]
Route = tuple[tuple[Reader, Hashable], ...]  # the steps from the function to a value
# What a program depends on in a value: its kind, and details. The kinds are "matrix", "tracer",
# "data", and "object", which is searched further. Every call makes these, so they are plain tuples.
_State = tuple[str, Any]


class _Names(NamedTuple):
    """What a function's code loads."""

    globals: frozenset[str]
    attributes: frozenset[str]  # and its constant texts, which may be keys or `getattr`'s names


class _Items(list[Any]):
    """The items of a container, listed so that a route can take one by its position."""


class Guard:
    """A guard is made before its function is recorded, and completed by `finish` afterwards.

    `roots` is the function and its arguments. No reference to them, or to what they hold, is kept.
    """

    def __init__(self, roots: tuple[Any, Any]) -> None:
        self._before = _Search(roots).states
        # A step reads one value from an earlier one, given by its index. The roots have index 0.
        self._steps: list[tuple[int, Reader, Hashable]] = []
        self._expected: list[tuple[int, _State]] = []

    def finish(self, roots: tuple[Any, Any]) -> None:
        """Search again, now that the function has run, and decide what later calls must find."""
        indices: dict[Route, int] = {(): 0}
        for route, after in _Search(roots).states.items():
            expected = _expected_state(self._before.get(route), after)
            if expected is not None:
                self._expected.append((self._add_steps(route, indices), expected))
        self._before = {}

    def _add_steps(self, route: Route, indices: dict[Route, int]) -> int:
        """Return the index of the route's value. Routes that start alike share those steps."""
        for length in range(1, len(route) + 1):
            if route[:length] not in indices:
                self._steps.append((indices[route[: length - 1]], *route[length - 1]))
                indices[route[:length]] = len(self._steps)
        return indices[route]

    def holds(self, roots: tuple[Any, Any]) -> bool:
        if not self._steps:
            return True
        values: list[Any] = [roots]
        try:
            for source, read, key in self._steps:
                values.append(read(values[source], key))
        except (AttributeError, LookupError, TypeError, ValueError):
            return False
        return all(state_of(values[place]) == state for place, state in self._expected)


def _expected_state(before: _State | None, after: _State) -> _State | None:
    """Return what a replay needs of a value, from its states before and after the recording.

    A tracer is the matrix without values that an op returns while it is recorded. If the function
    has stored one, as by `total = total + x`, the old state is expected. That check fails, so the
    next call records again, and raises if it reads the tracer.
    """
    if after[0] == "tracer":
        return None if before is None or before[0] == "tracer" else before
    if after[0] == "matrix" or after == before:
        return after
    return None  # The function changes this value itself, as it would a count of its calls.


class _Search:
    """`states` has what lies at the end of each route that the function's names can take."""

    def __init__(self, roots: tuple[Any, Any]) -> None:
        self.states: dict[Route, _State] = {}
        self._attributes = {"__wrapped__"}
        self._package = _package_of(roots[0])
        known = 0
        # Lapilli's own models and front ends never rebind what their programs hold. One of its
        # containers, such as a `Sequential`, may hold the program's modules, though.
        owner = roots[0].__self__ if type(roots[0]) is types.MethodType else roots[0]
        is_searched = self._package != "lapilli" or _has_users_module(owner)
        while is_searched and known < len(self._attributes):
            known = len(self._attributes)  # a function that is found may load further names
            self._walk(roots)

    def _walk(self, roots: tuple[Any, Any]) -> None:
        pending: list[tuple[Route, Any]] = [(((operator.getitem, 0),), roots[0])]
        for index, argument in enumerate(_opaque_arguments(roots, None)):
            pending.append((((_opaque_arguments, None), (operator.getitem, index)), argument))
        seen = {id(holder) for _, holder in pending}
        for route, holder in pending:
            for read, key in self._steps_from(holder):
                try:
                    value = read(holder, key)
                except (AttributeError, ValueError):  # an empty slot or cell
                    continue
                state = None if type(value) is _Items else state_of(value)
                if state is not None:
                    self.states[(*route, (read, key))] = state
                is_leaf = state is not None and state[0] != "object"
                if not is_leaf and id(value) not in seen and len(pending) < _MOST_OBJECTS:
                    seen.add(id(value))
                    pending.append(((*route, (read, key)), value))

    def _steps_from(self, holder: Any) -> Iterator[tuple[Reader, Hashable]]:
        kind = type(holder)
        if issubclass(kind, Watchable):  # its `Watch` sees to its weights and to the other children
            self._attributes.add("forward")
            children = holder.named_children()
            yield from ((getattr, name) for name, child in children if _has_users_module(child))
        if kind is _Items:
            yield from ((operator.getitem, index) for index in range(len(holder)))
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
        elif issubclass(kind, type):
            yield from self._steps_from_class(holder)
        elif not issubclass(kind, types.ModuleType) or self._is_users(holder):
            if issubclass(kind, _CONTAINERS) and len(holder) <= _MOST_ITEMS:
                yield _items, None
            if kind not in _CONTAINERS:
                names = sorted(self._attributes)
                yield from ((_attribute, n) for n in names if _attribute(holder, n) is not _ABSENT)
                yield _class, None

    def _steps_from_class(self, kind: type) -> Iterator[tuple[Reader, Hashable]]:
        """Python calls special methods without naming them, and `super()` reaches every base."""
        for name, value in list(vars(kind).items()):
            is_function = type(value) is types.FunctionType
            if is_function and name in _ACCESSORS:
                self._attributes |= _names(value.__code__).attributes
            is_special = name.startswith("__") and name not in _UNSEARCHED_METHODS
            if name in self._attributes or (is_special and self._is_users_code(value)):
                yield _attribute, name
        if kind.__bases__ != (object,):
            yield getattr, "__bases__"

    def _is_users_code(self, value: Any) -> bool:
        """Whether a class's member is the program's own method, or wraps one."""
        if _attribute(value, "__wrapped__") is not _ABSENT:
            return True
        return type(value) is types.FunctionType and self._is_users(value)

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


def state_of(value: Any) -> _State:
    kind = type(value)
    if kind is QuantizedMatrix:
        return state_of(words_of(value))
    if kind is Matrix:
        storage = storage_of(value)
        return "tracer" if storage.is_stand_in else "matrix", (storage.id, layout_of(value))
    if issubclass(kind, _SCALARS):
        is_real = issubclass(kind, float | complex | np.inexact)
        return "data", (kind, repr(value) if is_real else value)  # so that NaN equals NaN
    if issubclass(kind, _CONTAINERS):
        return "object", (id(value), kind, len(value))
    if hasattr(kind, "tolist") and hasattr(kind, "shape"):  # NumPy's, PyTorch's or another's array
        is_dense = not any(getattr(value, flag, False) for flag in _NOT_DENSE)
        if is_dense and math.prod(value.shape) <= _MOST_COMPARED:
            array = value if issubclass(kind, np.ndarray) else np.array(value.tolist())
            return "data", (array.shape, array.dtype, array.tobytes())
        return "data", _identity(value)
    return "object", _identity(value)


def _identity(value: Any) -> Any:
    """A new object may get a dead one's `id`, but not its weak reference."""
    return id(value), weakref.ref(value) if type(value).__weakrefoffset__ else type(value)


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


def _has_users_module(value: Any) -> bool:
    """Whether this is a tree of modules in which some class is not Lapilli's."""
    if not issubclass(type(value), Watchable):
        return False
    children = (child for _, child in value.named_children())
    return _package_of(type(value)) != "lapilli" or any(map(_has_users_module, children))


def _opaque_arguments(roots: tuple[Any, Any], _: None) -> list[Any]:
    """The arguments that select a program by their identity, such as a model."""
    return [leaf for leaf in trees.leaves(roots[1]) if not isinstance(leaf, (Matrix, *_SCALARS))]


def _items(container: Any, _: None) -> _Items:
    if isinstance(container, _MAPPINGS):
        return _Items(itertools.chain.from_iterable(container.items()))
    return _Items(container)


def _class(holder: Any, _: None) -> type:
    return type(holder)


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

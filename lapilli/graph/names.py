"""Finding all that a function can reach by name, so that its guard can look there again.

The search follows the globals, closure variables and attributes whose names the function's code
reads, every item of a container, and the classes of the objects that it finds. The code that it
meets on the way adds its own names. It has no limit on size, and runs none of the user's code.
"""

import collections
import dataclasses
import enum
import functools
import itertools
import marshal
import numbers
import operator
import os
import pickle
import sysconfig
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import xxhash

from lapilli.base.errors import CaptureError
from lapilli.engine.core import is_own_file
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.graph import trees
from lapilli.graph.bytecode import loads_of, texts_in

_TABLE_ITEMS = 256  # a longer container of plain values is compared as a whole, by its digest
_PLAIN = frozenset({int, float, str, bytes, bool, type(None)})
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SCALARS = (
    *(int, float, str, bytes, type(None), slice, range),
    *(enum.Enum, np.generic, np.dtype, numbers.Number),
)
_CODE = frozenset({type, types.FunctionType, types.ModuleType})  # most of what a search meets
_MAPPINGS = (dict, types.MappingProxyType)
_DICT_ITEMS: type = type({}.items())
_CONTAINERS: tuple[type, ...] = (
    *(list, tuple, set, frozenset, collections.deque, bytearray, *_MAPPINGS),
    *(type({}.keys()), type({}.values()), _DICT_ITEMS),
)
# A library's own container, such as a UserDict, names in these methods where it keeps its items.
_ACCESSORS = ("__getitem__", "__iter__", "__getattr__")
# These often read every attribute, so that a mere count of steps would cause a new recording.
_UNSEARCHED_METHODS = ("__repr__", "__str__", "__eq__", "__getstate__")
_ABSENT = object()
_OUTDATED = ("outdated", None)  # a state that no value has
_ITEMS = ("object", None)  # the state of an `_Items` that is no table

Reader = Callable[[Any, Any], Any]
Roots = tuple[Any, Any]  # a function and its arguments
Result = TypeVar("Result")
# A step reads one value from an earlier one, which it gives by its number. The roots have number 0.
_Step = tuple[int, Reader, Hashable]
# What a program depends on in a value: its kind, and details. The kinds are "matrix", "tracer",
# "data", "table" and "object", which is searched further. Every call makes these, so they are
# plain tuples.
State = tuple[str, Any]


class Guarded:
    """What guards and gradients need of `nn.Module`, which they cannot import.

    The special names keep these methods out of the way of a model's own attributes.
    """

    def named_children(self) -> Iterator[tuple[str, "Guarded"]]:
        raise NotImplementedError

    def trainable_parameters(self) -> dict[str, Matrix]:
        raise NotImplementedError

    def __attribute_values__(self) -> dict[str, Any]:
        """Return the attributes by name, without giving any weight its initial values."""
        raise NotImplementedError

    def __weights__(self) -> list[Any]:
        """Return the module's own parameters and buffers, with None for those still unfilled."""
        raise NotImplementedError

    def __attribute_restorer__(self) -> Callable[[], None]:
        """Return a function that binds each attribute again to what it is now."""
        raise NotImplementedError


class _Items(list[Any]):
    """The items of a container, listed so that a step can take one by its position."""


@dataclasses.dataclass
class _OwnChange:
    """A value that the function itself changes, as its latest recording left it."""

    left: State


class History:
    """What all the recordings of one function share: their steps' numbers, and their own changes.

    A value that the function sets, such as a cache or a counter, must stay as the function's latest
    recording left it. So a change from outside is seen, but recording for a second shape, which
    raises the counter again, does not outdate the first program.
    """

    def __init__(self) -> None:
        self.numbers: dict[_Step, int] = {}
        self._changes: dict[int, _OwnChange] = {}

    def note_change(self, number: int, before: State | None, after: State) -> _OwnChange:
        """Return what replays must find at this step."""
        last = self._changes.get(number)
        if last is not None and before == last.left:
            last.left = after
            return last
        self._changes[number] = _OwnChange(after)
        return self._changes[number]


class Names:
    """The steps from a function to the values that its recording depends on, and their states."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.storages: set[int] = set()  # the ids of those that the function could reach afterwards
        self._steps: list[tuple[int, _Step, State | _OwnChange | None]] = []

    def around(self, roots: Roots, work: Callable[[], Result]) -> Result:
        """Search before and after `work` runs the function, and decide what calls must find."""
        numbers = self._history.numbers
        before = _Search(roots, numbers).states
        result = work()
        search = _Search(roots, numbers)
        after = search.states
        self.storages = storage_ids(after.values())
        needed = set()
        for step, number in reversed(numbers.items()):
            states = before.get(number), after.get(number)
            expected = self._expected(number, *states, is_used=search.is_used(number))
            if expected is not None or number in needed:
                needed.add(step[0])
                self._steps.append((number, step, expected))
        self._steps.reverse()
        return result

    def are_unchanged(self, roots: Roots) -> bool:
        return self._first_change({0: roots}) is None

    def changed(self, roots: Roots) -> str | None:
        """Return the name that leads to the first value that has changed, if one has."""
        values = {0: roots}
        number = self._first_change(values)
        return None if number is None else self._name(number, values)

    def hashed(self, roots: Roots) -> dict[str, int]:
        """Return the size of each array, buffer and table that every call hashes, by its name."""
        values: dict[int, Any] = {0: roots}
        self._first_change(values)
        sizes = collections.Counter[str]()
        for number, _, expected in self._steps:
            if expected is not None and (nbytes := _hashed_bytes(values.get(number))):
                sizes[self._name(number, values)] += nbytes
        return sizes

    def _name(self, number: int, values: dict[int, Any]) -> str:
        """Spell a step's value as the code does, such as `config.rate`. Items are left out."""
        steps, names = {each: step for each, step, _ in self._steps}, list[str]()
        while number:
            number, read, key = steps[number]
            if read is _global:
                return ".".join([str(key), *names])
            if read is _cell:
                return ".".join([values[number].__code__.co_freevars[key], *names])
            if read in (getattr, _attribute) and not str(key).startswith("__"):
                names.insert(0, str(key))
        return ".".join(names) or "a default or an argument's item"

    def _first_change(self, values: dict[int, Any]) -> int | None:
        """Take the steps, and add their values. Return the number of the first that has changed."""
        for number, (source, read, key), expected in self._steps:
            try:
                values[number] = value = read(values[source], key)
            except (AttributeError, LookupError, ReferenceError, TypeError, ValueError):
                return number
            state = expected.left if type(expected) is _OwnChange else expected
            if state is not None and state_of(value) != state:
                return number
        return None

    def _expected(
        self, number: int, before: State | None, after: State | None, *, is_used: bool
    ) -> State | _OwnChange | None:
        """Return what a replay needs of a value, from its states before and after the recording.

        If the function has stored a tracer, as by `total = total + x`, the old state is expected.
        That check fails, so the next call records again, and raises if it reads the tracer.

        If it changes a number or a flag that it also uses, as in `t += 1; beta**t`, its next call
        would record other ops, so this program serves only once.
        """
        if after is None:
            return None
        if after[0] == "tracer":
            return None if before is None or before[0] == "tracer" else before
        if after[0] in ("matrix", "table") or after == before:
            return after
        if after[0] == "data" and is_used:
            return _OUTDATED
        return self._history.note_change(number, before, after)


class _Search:
    """One search. `states` has what each step led to, by the step's number in `numbers`."""

    def __init__(self, roots: Roots, numbers: dict[_Step, int]) -> None:
        self.states: dict[int, State] = {}
        self._numbers = numbers
        self._attributes = {"__wrapped__"}
        self._used: set[str] = set()
        self._names: dict[int, object] = {}  # by which code would load each step's value
        function = _without_own_wrappers(roots[0])
        self._package = _package_of(function)
        known = 0
        # Lapilli's own models and front ends never rebind what their programs hold. One of its
        # containers, such as a `Sequential`, may hold the program's modules, though.
        owner = function.__self__ if type(function) is types.MethodType else function
        is_searched = self._package != "lapilli" or _has_users_module(owner)
        while is_searched and known < len(self._attributes):
            known = len(self._attributes)  # a function that is found may load further names
            self._walk(roots)

    def is_used(self, number: int) -> bool:
        """Whether some code that was found uses the value, by a name that it spells out."""
        name = self._names.get(number)
        return isinstance(name, str) and name in self._used

    def _number(self, *step: Any) -> int:
        return self._numbers.setdefault(step, len(self._numbers) + 1)

    def _walk(self, roots: Roots) -> None:
        pending = [(self._number(0, operator.getitem, 0), roots[0])]
        arguments = self._number(0, _opaque_arguments, None)
        for index, argument in enumerate(_opaque_arguments(roots, None)):
            pending.append((self._number(arguments, operator.getitem, index), argument))
        seen = {id(holder) for _, holder in pending}
        for source, holder in pending:
            for read, key in self._steps_from(holder):
                try:
                    value = read(holder, key)
                except (AttributeError, ReferenceError, ValueError):  # an empty slot, cell or proxy
                    continue
                number, state = self._number(source, read, key), state_of(value)
                if state[0] == "data":
                    self._names[number] = _name_of(holder, read, key)
                if state != _ITEMS:
                    self.states[number] = state
                if state[0] == "object" and id(value) not in seen:
                    seen.add(id(value))
                    pending.append((number, value))

    def _steps_from(self, holder: Any) -> Iterator[tuple[Reader, Hashable]]:
        kind = type(holder)
        if issubclass(kind, Guarded):  # it reports changes to its weights and other children itself
            self._attributes.add("forward")
            children = holder.named_children()
            yield from ((getattr, name) for name, child in children if _has_users_module(child))
        if kind is _Items:
            yield from ((operator.getitem, index) for index in range(len(holder)))
        elif kind is types.FunctionType:
            yield from self._steps_from_function(holder)
        elif kind is types.MethodType:
            yield from ((getattr, "__func__"), (getattr, "__self__"))
        elif kind in (types.BuiltinMethodType, types.MethodWrapperType):  # such as `table.get`
            yield getattr, "__self__"
        elif issubclass(kind, (weakref.ref, *weakref.ProxyTypes)):
            yield _referent, None
        elif holder is os:
            if not self._attributes.isdisjoint(("environ", "getenv")):
                yield getattr, "environ"
        elif kind is functools.partial:
            yield from ((getattr, "func"), (getattr, "args"), (getattr, "keywords"))
        elif kind is property:
            yield getattr, "fget"
        elif kind in (staticmethod, classmethod):
            yield getattr, "__func__"
        elif _package_of(kind) == "lapilli":
            yield from _steps_from_own(holder)
        elif issubclass(kind, type):
            yield from self._steps_from_class(holder)
        elif not issubclass(kind, types.ModuleType) or self._is_users(holder):
            if issubclass(kind, _CONTAINERS):
                yield _items, None
            if kind not in _CONTAINERS:
                names = sorted(self._attributes)
                yield from ((_attribute, n) for n in names if _attribute(holder, n) is not _ABSENT)
                yield _class, None

    def _steps_from_class(self, kind: type) -> Iterator[tuple[Reader, Hashable]]:
        """Python calls special methods without naming them, and `super()` reaches every base."""
        if "__match_args__" in self._attributes:
            self._attributes |= texts_in(vars(kind).get("__match_args__"))
        for name, value in list(vars(kind).items()):
            is_function = type(value) is types.FunctionType
            if is_function and name in _ACCESSORS:
                self._attributes |= loads_of(value.__code__).attributes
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
        yield from _steps_from_own(function)
        if function is os.getenv:
            yield _global, "environ"
        if not self._is_users(function):
            return
        names = loads_of(function.__code__)
        self._attributes |= names.attributes
        self._used |= names.used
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


def _steps_from_own(holder: Any) -> Iterator[tuple[Reader, Hashable]]:
    """Lapilli's own objects are not searched, but for what they hold of the user's.

    That is a wrapped function or, as `__held__`, an optimiser's parameters or a custom op's rule.
    """
    names = ("__wrapped__", "__held__")
    return ((_attribute, name) for name in names if _attribute(holder, name) is not _ABSENT)


def storage_ids(states: Iterable[State]) -> set[int]:
    return {details[0] for kind, details in states if kind in ("matrix", "tracer")}


def state_of(value: Any) -> State:
    kind = type(value)
    if kind is _Items:
        if len(value) > _TABLE_ITEMS and _PLAIN.issuperset(map(type, value)):
            # Version 2 writes equal values alike, whichever of them are the same object.
            return "table", xxhash.xxh3_128_digest(marshal.dumps(list(value), 2))
        return _ITEMS
    if kind is QuantizedMatrix:
        return state_of(value.words)
    if kind is Matrix:
        storage = value.storage
        return "tracer" if storage.is_tracer else "matrix", (storage.id, value.layout)
    if kind in _CODE:
        return "object", _identity(value)
    if issubclass(kind, _SCALARS):
        is_real = issubclass(kind, float | complex | np.inexact)
        return "data", (kind, repr(value) if is_real else value)  # so that NaN equals NaN
    if issubclass(kind, _CONTAINERS):
        return "object", (id(value), kind, len(value))
    if hasattr(kind, "tolist") and hasattr(kind, "shape"):  # NumPy's, PyTorch's or another's array
        return "data", _digest(value)
    return "object", (_identity(value), _buffer_digest(value))


def _hashed_bytes(value: Any) -> int:
    """Return about how many bytes `state_of` hashes for a value."""
    if type(value) is _Items:
        return 0 if state_of(value) == _ITEMS else len(marshal.dumps(list(value), 2))
    if type(value) is Matrix or issubclass(type(value), (*_SCALARS, *_CONTAINERS)):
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


def _name_of(holder: Any, read: Reader, key: Any) -> object:
    if read is _cell:
        return holder.__code__.co_freevars[key]
    if type(holder) is _Items:  # a dict's key comes before its value
        return holder[key - 1] if key % 2 else None
    return key


def _package_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _without_own_wrappers(function: Any) -> Any:
    """Return the function that `grad` or `checkpoint` was given."""
    while type(function) is types.FunctionType and is_own_file(function.__code__.co_filename):
        if "__wrapped__" not in vars(function):
            break
        function = vars(function)["__wrapped__"]
    return function


def _has_users_module(value: Any) -> bool:
    """Whether this is a tree of modules in which some class is not Lapilli's."""
    if not issubclass(type(value), Guarded):
        return False
    children = (child for _, child in value.named_children())
    return _package_of(type(value)) != "lapilli" or any(map(_has_users_module, children))


def _opaque_arguments(roots: Roots, _: None) -> list[Any]:
    """Return the arguments that select a program by their identity, such as a model."""
    return [leaf for leaf in trees.leaves(roots[1]) if not isinstance(leaf, (Matrix, *_SCALARS))]


def _items(container: Any, _: None) -> _Items:
    if isinstance(container, _MAPPINGS):
        return _Items(itertools.chain.from_iterable(container.items()))
    if issubclass(type(container), _DICT_ITEMS):  # its pairs are made anew each time
        return _Items(itertools.chain.from_iterable(container))
    return _Items(container)


def _referent(reference: Any, _: None) -> Any:
    if type(reference) in weakref.ProxyTypes:  # a proxy hands out its object's bound methods
        return reference.__repr__.__self__
    return weakref.ref.__call__(reference)


def _class(holder: Any, _: None) -> type:
    return type(holder)


def _cell(function: Any, index: int) -> Any:
    return function.__closure__[index].cell_contents


def _global(function: Any, name: str) -> Any:
    return function.__globals__[name]


def _attribute(holder: Any, name: str) -> Any:
    """Return an attribute as it is stored, so that no property or other code of the user's runs."""
    own = getattr(holder, "__dict__", ()) if type(holder).__dictoffset__ else ()
    if name in own:
        return own[name]  # type: ignore[call-overload]
    for kind in type(holder).__mro__:
        if name in vars(kind):
            found = vars(kind)[name]
            is_slot = type(found) is types.MemberDescriptorType and "__slots__" in vars(kind)
            return getattr(holder, name, _ABSENT) if is_slot else found
    return _ABSENT

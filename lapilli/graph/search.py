"""Finding all that a function can reach, so that its guard can look there again.

The search follows the globals, closure variables and attributes whose names the function's code
reads, every item of a container, and the classes of the objects that it finds. The code that it
meets on the way adds its own names. It has no limit on size, and runs none of the user's code.

Each object that is found has labels, which are the names that code may know it by. From them
`flows.py` tells whether its attributes may also be read by computed names, or by a library. The
names in a library's code apply only to that library's objects, and to what it reads from them.
"""

import collections
import contextvars
import functools
import operator
import os
import re
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from lapilli.engine.core import is_own_file
from lapilli.engine.matrix import Matrix
from lapilli.graph import readers
from lapilli.graph.authors import SERVICES, Authors, code_in, is_setting_or_helper, package_of
from lapilli.graph.bytecode import loads_of, texts_in
from lapilli.graph.flows import (
    ANY_TEXT,
    COMPUTED,
    PASSED,
    Fact,
    Flows,
    Use,
    drawn_from,
    result_of,
    self_of,
)
from lapilli.graph.interpretation import REPORTERS, facts_of
from lapilli.graph.readers import ABSENT, Reader, Roots, Step, attribute
from lapilli.graph.states import CONTAINERS, ITEMS, SCALARS, Items, State, class_member, state_of

_SMALL_WALK = 1024  # After this many objects, a walk stops if it is sure not to be the last one.
# These often read every attribute, so they are searched only if the object is compared or shown.
_CONVERSIONS = ("__repr__", "__str__", "__format__", "__eq__", "__getstate__")
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_COPIERS = ("asdict", "astuple", "copy", "deepcopy", "replace", "dumps")  # these read everything
_IMPORTERS = frozenset({"import_module", "__import__"})
_MAKERS = ("type", "__class__", "replace")  # code that uses these may make an object from another
# Python may call these methods of a library's object at any use.
_ACCESSORS = frozenset({"__getattr__", "__getattribute__", "__get__"})
# It may call these when the object is an operand.
_OPERATORS = frozenset(
    f"__{name}__"
    for names in (
        ("getitem", "missing", "iter", "next", "len", "contains"),
        ("bool", "float", "int", "index", "array", "neg"),
        ("add", "sub", "mul", "truediv", "pow", "matmul"),
        ("radd", "rsub", "rmul", "rtruediv", "rpow", "rmatmul"),
    )
    for name in names
)
_FUNCTIONS = (types.FunctionType, property, staticmethod, classmethod, functools.cached_property)

# Besides names, an object may have these labels.
_ROOT = "<captured>"  # the captured function itself
_PROPERTY = "<property>"  # a function that is called when an attribute is read
_OF_INSTANCE = "<class of an object>"
_NAMED_CLASS = "<named class>"  # code can reach it without an instance, and so may make one
_SETTING = "<setting>"  # a library's global data, whose objects may lead to all that it has made
_WHOLE = "<whole>"  # any attribute may be read, at any depth
_USED = "<used>"  # its value matters to some code, and so do those of its items
_READ_BY = "<read by> "  # and the package whose code reads it

Labels = frozenset[str]
_Edge = tuple[Reader, Hashable, Iterable[str]]  # a step, and the labels of the value it leads to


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


class Search:
    """One search. `states` has what each step led to, by the step's number in `numbers`.

    `used_steps` has those whose values some code may use, and does not merely count with or add to.
    """

    def __init__(self, roots: Roots, numbers: dict[Step, int]) -> None:
        self.states: dict[int, State] = {}
        self.used_steps: set[int] = set()
        self._numbers = numbers
        self._attributes = {"__wrapped__"}  # those that the user's code loads
        self._library_attributes: dict[str, set[str]] = collections.defaultdict(set)  # by package
        self._flows = Flows()
        self._flows.add([Fact(_ROOT, Use.CALLED)])
        self._library_callees = {"getattr", "vars", "format"}  # the labels of those that were found
        self._callee_names: tuple[object, set[str]] = None, set()  # a cache, with its version
        self._library_members: set[tuple[str, str]] = set()  # of modules, that libraries read
        self._stored: set[str] = set()  # the attributes that the user's code sets
        self._names: dict[Use, set[str]] = {use: set() for use in Use}  # in the user's code, by use
        self._library_used: set[str] = set()
        self._reporters = REPORTERS  # without the names that other functions go by
        self._other_callees: set[str] = set()  # the labels of those that may do more than report
        self._labels: dict[int, tuple[Any, Labels]] = {}  # by the id of the object that it holds
        # An object that is met again by another name may have been searched without that name's
        # uses. This counts those meetings, so that each leads to another walk.
        self._relabellings = 0
        function = _without_own_wrappers(roots[0])
        self._authors = Authors(package_of(function))
        # Lapilli's own models and front ends never rebind what their programs hold. One of its
        # containers, such as a `Sequential`, may hold the program's modules, though.
        owner = function.__self__ if type(function) is types.MethodType else function
        is_searched = package_of(function) != "lapilli" or _has_users_module(owner)
        known = 0
        while is_searched and known < self._knowledge():
            known = self._knowledge()  # what one walk finds may lead the next one further
            self._walk(roots)
            self._reporters -= self._flows.aliases(self._other_callees)
            if "getvalue" in self._attributes:  # the code may read its messages back
                self._reporters = frozenset()

    def _knowledge(self) -> int:
        """Return a number that grows whenever the search learns what could lead a walk further."""
        sets: list[Sized] = [self._attributes, self._library_callees, self._library_members]
        sets += [self._stored, self._library_used, REPORTERS - self._reporters]
        sets += self._library_attributes.values()
        return sum(map(len, sets)) + self._flows.size + self._relabellings

    def _number(self, *step: Any) -> int:
        return self._numbers.setdefault(step, len(self._numbers) + 1)

    def _walk(self, roots: Roots) -> None:
        pending: list[tuple[int, Any]] = []
        seen: set[int] = set()

        def meet(number: int, value: Any, labels: Labels) -> None:
            if issubclass(type(value), type) and _OF_INSTANCE not in labels:
                labels |= {_NAMED_CLASS}
            _, old = self._labels.get(id(value), (value, Labels()))
            self._labels[id(value)] = value, old | labels
            if id(value) not in seen:
                seen.add(id(value))
                pending.append((number, value))
            elif not labels <= old:
                self._relabellings += 1

        meet(self._number(0, operator.getitem, 0), roots[0], Labels({_ROOT}))
        arguments = self._number(0, readers.opaque_arguments, None)
        for index, argument in enumerate(readers.opaque_arguments(roots, None)):
            meet(self._number(arguments, operator.getitem, index), argument, Labels({PASSED}))
        known = self._knowledge()
        for count, (source, holder) in enumerate(pending):
            if count and count % _SMALL_WALK == 0 and known < self._knowledge():
                return  # It has learnt something, so another walk follows, and can take the rest.
            for read, key, names in self._edges(holder, self._labels[id(holder)][1]):
                try:
                    value = read(holder, key)
                except (AttributeError, ReferenceError, ValueError):  # an empty slot, cell or proxy
                    continue
                number, labels = self._number(source, read, key), Labels(names)
                state = self.states.get(number) or state_of(value)
                if self._is_used(value, _name_of(holder, read, key), labels):
                    self.used_steps.add(number)
                    labels |= {_USED} if labels - {_SETTING} else set()
                elif state[0] == "data" and read is attribute and self._is_idle(key, labels):
                    self.states.pop(number, None)
                    continue
                if state != ITEMS and not self._is_library_internal(value, labels):
                    self.states[number] = state
                if state[0] in ("object", "container") or _holds_objects(value):
                    meet(number, value, labels)

    def _is_used(self, value: Any, name: object, labels: Labels) -> bool:
        """Whether some code may use a value, by its name, by a computed one, or as an item."""
        if type(value) is Matrix or not labels.isdisjoint((_USED, COMPUTED, PASSED, _WHOLE)):
            return True
        if type(name) is not str:
            return bool(_readers_among(labels))
        if callable(value) and name in self._names[Use.CALLED]:
            return True
        names = {name} if issubclass(type(value), CONTAINERS) else {name, drawn_from(name)}
        return bool(
            names & self._names[Use.READ] or (names & self._library_used and _readers_among(labels))
        )

    def _is_idle(self, name: Hashable, labels: Labels) -> bool:
        """Whether an unused number was found only since a message or a method has its name."""
        is_mentioned = name in self._names[Use.REPORTED] or name in self._names[Use.CALLED]
        return is_mentioned and labels == {name}

    def _is_library_internal(self, value: Any, labels: Labels) -> bool:
        """Whether it is a library's code that only a library names, so that no call checks it."""
        if type(value) not in _FUNCTIONS or _names_among(labels) or not _readers_among(labels):
            return False
        is_closure = "<locals>" in getattr(value, "__qualname__", "")
        return not is_closure and not self._authors.is_users(value)

    def _edges(self, holder: Any, labels: Labels) -> Iterator[_Edge]:
        kind = type(holder)
        if labels == {_SETTING} and kind is not Items:
            if issubclass(kind, CONTAINERS):
                yield readers.items, None, labels
            return
        if issubclass(kind, Guarded):  # it reports changes to its weights and other children itself
            self._attributes.add("forward")
            is_list = package_of(kind) == "lapilli"  # a `ModuleList` stands for its items
            for name, child in holder.named_children():
                if _has_users_module(child):
                    yield getattr, name, {name, *labels} if is_list else {name, COMPUTED}
        if _OF_INSTANCE not in labels and self._authors.may_read_arguments(holder):
            self._library_callees |= _names_among(labels)
        elif _OF_INSTANCE not in labels and callable(holder) and package_of(holder) not in SERVICES:
            self._other_callees |= _names_among(labels)
        if kind is Items:
            yield from ((operator.getitem, index, labels) for index in range(len(holder)))
        elif kind is types.FunctionType:
            yield from self._edges_of_function(holder, labels)
        elif kind is types.MethodType:
            yield from ((getattr, "__func__", labels), (getattr, "__self__", labels))
        elif kind in (types.BuiltinMethodType, types.MethodWrapperType):  # such as `table.get`
            yield getattr, "__self__", labels
        elif issubclass(kind, (weakref.ref, *weakref.ProxyTypes, types.MappingProxyType)):
            yield readers.referent, None, labels
        elif kind is contextvars.ContextVar:
            yield readers.context_value, None, labels
        elif issubclass(kind, (functools.partial, functools.partialmethod)):
            is_handed = self._authors.may_read_arguments(holder.func)
            yield getattr, "func", labels
            for name in ("args", "keywords"):
                yield getattr, name, [PASSED, _WHOLE] if is_handed else [PASSED]
        elif kind in _FUNCTIONS:  # reading a property calls its function
            name = {property: "fget", functools.cached_property: "func"}.get(kind, "__func__")
            if name != "__func__" and labels:
                labels |= {_PROPERTY, _READ_BY + package_of(code_in(holder))}
            yield getattr, name, labels
            if kind is property and not self._stored.isdisjoint(labels):
                yield from ((getattr, name, labels) for name in ("fset", "fdel"))
        elif package_of(kind) == "lapilli":
            yield from _edges_of_own(holder, labels)
        elif issubclass(kind, type):
            yield from self._edges_of_class(holder, labels)
        elif issubclass(kind, types.ModuleType) and not self._authors.is_users(holder):
            yield from self._edges_of_library(holder, labels)
        elif kind in CONTAINERS or issubclass(kind, np.ndarray):
            yield readers.items, None, labels
        else:
            yield from self._edges_of_object(holder, labels)

    def _edges_of_object(self, holder: Any, labels: Labels) -> Iterator[_Edge]:
        classes, names = type(holder).__mro__[:-1], _names_among(labels)
        labels |= {self_of(kind.__name__) for kind in classes}
        uses = self._flows.uses(labels)
        for name in sorted(uses[Use.CONVERTED]):
            method = attribute(holder, name)
            if self._authors.is_users_method(method):
                yield attribute, name, [name]
            elif method is not attribute(object, name):
                labels |= {_WHOLE}
        if uses[Use.HANDED] and not uses[Use.HANDED].isdisjoint(self._library_callee_names()):
            labels |= {_WHOLE}
        packages = {package_of(kind) for kind in classes if self._authors.is_librarys(kind)}
        if not SERVICES.isdisjoint(packages):
            labels = Labels()
        elif len(packages) < len(classes):
            self._note_special_results(holder, names, uses[Use.MEMBER])
        if issubclass(type(holder), CONTAINERS):
            yield readers.items, None, labels
        if issubclass(type(holder), collections.defaultdict):
            yield readers.default_factory, None, labels
        yield from self._edges_by_name(holder, labels, classes, packages)
        yield readers.class_of, None, labels | {_OF_INSTANCE}

    def _note_special_results(self, holder: Any, names: set[str], members: set[str]) -> None:
        """Note the names of what an object's special methods return, as in `holder[key]`."""
        results = {"__getitem__": names, "__iter__": names, "__getattr__": members}
        results["__call__"] = results["forward"] = set(map(result_of, names))
        for method, targets in results.items():
            if class_member(type(holder), method) is not None:
                self._flows.add(Fact(result_of(method), Use.ASSIGNED, name) for name in targets)

    def _edges_of_class(self, kind: type, labels: Labels) -> Iterator[_Edge]:
        """Python calls special methods without naming them, and `super()` reaches every base."""
        if "__match_args__" in self._attributes:
            self._attributes |= texts_in(vars(kind).get("__match_args__"))
        used = self._names[Use.READ], self._names[Use.CALLED]
        is_made = _NAMED_CLASS in labels or any(names.intersection(_MAKERS) for names in used)
        skipped = _CONVERSIONS if is_made else _CONVERSIONS + _CONSTRUCTORS
        for name, value in list(vars(kind).items()):
            is_searched = name.startswith("__") and name not in skipped
            is_set = name in self._stored and class_member(type(value), "__set__") is not None
            if is_set or (is_searched and self._authors.is_users_method(value)):
                yield attribute, name, [name]
        package = package_of(kind)
        own_labels = Labels() if package == "lapilli" or package in SERVICES else labels
        packages = {package} if self._authors.is_librarys(kind) else set()
        yield from self._edges_by_name(kind, own_labels, (), packages)
        if "__subclasses__" in self._attributes and not packages and package != "builtins":
            yield readers.subclasses, None, [result_of("__subclasses__")]
        if kind.__bases__ != (object,):
            yield getattr, "__bases__", labels

    def _edges_by_name(
        self, holder: Any, labels: Labels, classes: Sequence[type], packages: set[str]
    ) -> Iterator[_Edge]:
        """Yield the attributes that may be read from an object with these classes and libraries."""
        uses, found = self._flows.uses(labels), collections.defaultdict[str, set[str]](set)
        present = set(readers.variables(holder)).union(*map(vars, classes))
        for name in self._attributes & present:
            value = attribute(holder, name)
            is_librarys = (
                packages and type(value) in _FUNCTIONS and not self._authors.is_users(value)
            )
            # A library's method is not called just because another object has one of that name.
            found[name] = set() if is_librarys and name not in uses[Use.MEMBER] else {name}
        if labels:
            for name, package in self._read_by_libraries(holder, labels, present, packages):
                found[name].add(_READ_BY + package)
                if type(attribute(holder, name)) not in _FUNCTIONS:
                    found[name] |= _names_of_part(labels, uses[Use.MEMBER])
        patterns = uses[Use.GETATTR] | ({ANY_TEXT} if uses[Use.VARS] or _WHOLE in labels else set())
        if patterns and (classes or not packages):
            pattern = "|".join(sorted(patterns))
            yield readers.attribute_names, pattern, ()
            for name in readers.matching(pattern, tuple(present)).splitlines():
                is_fetched = any(re.fullmatch(each, name) for each in uses[Use.GETATTR])
                if self._is_read_unnamed(attribute(holder, name), is_fetched=is_fetched):
                    found[name] |= {name, COMPUTED} | (labels & {_WHOLE})
        yield from ((attribute, name, found[name]) for name in sorted(found))

    def _read_by_libraries(
        self, holder: Any, labels: Labels, present: set[str], packages: set[str]
    ) -> Iterator[tuple[str, str]]:
        """Yield each attribute that a library's code may read, with that library's package."""
        uses, reading = self._flows.uses(labels), _readers_among(labels)
        for package in packages | reading:
            names = self._library_attributes[package] & present
            if package in packages:
                names |= _ACCESSORS & present
                names |= _OPERATORS & present if uses[Use.OPERAND] or reading else set()
                names |= {"__call__"} & present if uses[Use.CALLED] or reading else set()
            for name in names:
                is_dict = type(value := attribute(holder, name)) is dict  # `__pydantic_extra__`
                if not name.startswith("__") or is_dict or type(value) in _FUNCTIONS:
                    yield name, package

    def _is_read_unnamed(self, value: Any, *, is_fetched: bool) -> bool:
        """Whether to watch an attribute that no code names. Only `getattr` would find a method."""
        if type(value) not in _FUNCTIONS:
            return value is not ABSENT
        name = getattr(code_in(value), "__qualname__", ".").rpartition("<locals>.")[2]
        if "." not in name:
            return True  # it is no method, but a function that the object holds
        if type(value) in (property, functools.cached_property):
            return is_fetched or self._authors.is_users(value)
        return is_fetched and self._authors.is_users(value)

    def _edges_of_library(self, module: types.ModuleType, labels: Labels) -> Iterator[_Edge]:
        """Yield what code reads from a library's module, such as a function or a setting."""
        package = module.__name__.partition(".")[0]
        if package == "lapilli" or package in SERVICES:
            return
        variables = vars(module)
        for name in sorted(self._flows.uses(labels)[Use.MEMBER] & variables.keys()):
            if variables[name] is not sys.modules:
                yield attribute, name, [name]
        for owner, name in sorted(self._library_members):
            is_member = owner == module.__name__ and name in variables
            if is_member and is_setting_or_helper(name, variables[name], owner):
                yield attribute, name, _labels_of_global(variables[name], package)

    def _edges_of_function(self, function: Any, labels: Labels) -> Iterator[_Edge]:
        yield from _edges_of_own(function, labels)
        if function is os.getenv:
            yield readers.global_variable, "environ", [_READ_BY + "os"]
        if not self._authors.is_users(function):
            yield from self._edges_of_library_function(function, labels)
            return
        code = function.__code__
        loads = loads_of(code)
        self._attributes |= loads.attributes
        self._stored |= loads.stored
        facts = facts_of(code, self._reporters)
        self._flows.add(facts)
        for name, use, _ in facts:
            self._names[use].add(name)
        # What it returns goes by every name that the function has, or that its property has.
        names = _names_among(labels)
        results = [*map(result_of, names), *(names if _PROPERTY in labels else ())]
        self._flows.add(Fact(result_of(code.co_name), Use.ASSIGNED, name) for name in results)
        for index, name in enumerate(code.co_freevars):  # `super()` makes the cell `__class__`
            yield readers.cell, index, [_OF_INSTANCE if name == "__class__" else name]
        reads_any = not loads.globals.isdisjoint(("globals", "eval"))
        for name in list(function.__globals__) if reads_any else sorted(loads.globals):
            if name in loads.globals and name in function.__globals__:
                yield readers.global_variable, name, [name]
            elif reads_any and not name.startswith("__"):
                yield readers.global_variable, name, [name, COMPUTED]
        package = function.__globals__.get("__package__")
        for name in sorted(loads.imports):  # `import a.b` binds a, and an import may be relative
            modules = (name, name.partition(".")[0], f"{package}.{name}".rstrip("."))
            yield from ((readers.imported, each, [name]) for each in modules if each in sys.modules)
        if Fact("sys", Use.MEMBER, "modules") in facts or _IMPORTERS & (
            loads.globals | loads.attributes
        ):
            for name, module in list(sys.modules.items()):
                if name in loads.attributes or self._authors.is_users(module):
                    yield readers.imported, name, ["modules", *map(result_of, _IMPORTERS)]
        yield from ((getattr, name, [PASSED]) for name in ("__defaults__", "__kwdefaults__"))

    def _edges_of_library_function(self, function: Any, labels: Labels) -> Iterator[_Edge]:
        """Yield what a library's function holds, and note what it reads, if it may be called."""
        code, package = function.__code__, package_of(function)
        is_called = _readers_among(labels) or self._flows.uses(labels)[Use.CALLED]
        if not is_called or is_own_file(code.co_filename) or package in SERVICES:
            return
        loads, label = loads_of(code), [_READ_BY + package]
        self._library_attributes[package] |= loads.attributes
        self._library_used |= {name for name, use, _ in facts_of(code) if use is Use.READ}
        if code.co_name not in _ACCESSORS:  # those read the names that the user's code loads
            self._flows.add(_reads_of_self(function.__code__))
        for index, name in enumerate(code.co_freevars):
            yield readers.cell, index, [_OF_INSTANCE] if name == "__class__" else label
        if package not in sys.stdlib_module_names:  # whose globals are only caches and tables
            for name in sorted(loads.globals & function.__globals__.keys()):
                value = function.__globals__[name]
                if is_setting_or_helper(name, value, str(function.__globals__.get("__name__"))):
                    self._note_members(code, name, value, ())
                    yield readers.global_variable, name, _labels_of_global(value, package)

    def _note_members(
        self, code: types.CodeType, name: str, value: Any, path: tuple[str, ...]
    ) -> None:
        """Note what a library's code reads from a module that it reaches by `path` and `name`."""
        if issubclass(type(value), types.ModuleType) and name not in path:
            for owner, use, member in facts_of(code):
                if (owner, use) == (name, Use.MEMBER) and member in vars(value):
                    self._library_members.add((value.__name__, member))
                    self._note_members(code, member, vars(value)[member], (*path, name))

    def _library_callee_names(self) -> set[str]:
        """Return the names by which code may call a library, or what one returns to it."""
        if self._callee_names[0] != (version := (self._flows.size, len(self._library_callees))):
            results = map(result_of, self._library_callees)
            names = self._flows.aliases(self._library_callees)
            self._callee_names = version, names | self._flows.aliases(results, through_calls=False)
        return self._callee_names[1]


def _edges_of_own(holder: Any, labels: Labels) -> Iterator[_Edge]:
    """Lapilli's own objects are not searched, but for what they hold of the user's.

    That is a wrapped function or, as `__held__`, an optimiser's parameters or a custom op's rule.
    """
    names = ("__wrapped__", "__held__")
    return ((attribute, name, labels) for name in names if attribute(holder, name) is not ABSENT)


def _reads_of_self(code: types.CodeType) -> Iterator[Fact]:
    """Yield the ways in which a library's method reads attributes that it does not name."""
    for fact in facts_of(code):
        if not fact.name.startswith(self_of("")):
            continue
        if fact.use is Use.GETATTR:
            yield fact
        elif fact.use is Use.VARS or (fact.use is Use.HANDED and fact.detail in _COPIERS):
            yield Fact(fact.name, Use.HANDED, "vars")


def _holds_objects(data: Any) -> bool:
    """Whether a value that is compared as data has methods or items too, like an enum's member."""
    if issubclass(type(data), np.ndarray):
        return bool(np.asarray(data).dtype == object)
    return issubclass(type(data), SCALARS) and bool(type(data).__dictoffset__)


def _labels_of_global(value: Any, package: str) -> list[str]:
    """A library's helpers and modules are searched in turn, but of its data only the containers."""
    is_code = issubclass(type(value), (types.FunctionType, types.ModuleType))
    return [_READ_BY + package if is_code else _SETTING]


def _names_among(labels: Labels) -> set[str]:
    return {label for label in labels if not label.startswith("<")}


def _names_of_part(labels: Labels, members: set[str]) -> set[str]:
    """Return the names that the user's code may know an inner part of a library's object by.

    The library's code is not followed, so any part may be what `owner[key]`, `owner.member` or
    `owner.member()` gives. It gets the owner's names, and those of the `members` that code reads.
    """
    names = {name for name in _names_among(labels) if not name.startswith(self_of(""))}
    return names | members | set(map(result_of, members))


def _readers_among(labels: Labels) -> set[str]:
    """Return the packages whose code reads an object with these labels."""
    return {label.removeprefix(_READ_BY) for label in labels if label.startswith(_READ_BY)}


def _name_of(holder: Any, read: Reader, key: Any) -> object:
    if read is readers.cell:
        return holder.__code__.co_freevars[key]
    if type(holder) is Items:  # a dict's key comes before its value
        return holder[key - 1] if key % 2 else None
    return key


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
    return package_of(type(value)) != "lapilli" or any(map(_has_users_module, children))

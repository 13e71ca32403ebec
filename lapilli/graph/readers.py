"""The functions by which a guard reads one value from another. They run none of the user's code."""

import collections
import contextlib
import functools
import gc
import itertools
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from lapilli.engine.matrix import Matrix
from lapilli.graph import trees
from lapilli.graph.states import DICT_ITEMS, SCALARS, Items, builtin_method

ABSENT = object()
Reader = Callable[[Any, Any], Any]
Roots = tuple[Any, Any]  # a function and its arguments
# A step reads one value from an earlier one, which it gives by its number. The roots have number 0.
Step = tuple[int, Reader, Hashable]


def opaque_arguments(roots: Roots, _: None) -> list[Any]:
    """Return the arguments that select a program by their identity, such as a model."""
    return [leaf for leaf in trees.leaves(roots[1]) if not isinstance(leaf, (Matrix, *SCALARS))]


def items(container: Any, _: None) -> Items:
    kind = type(container)
    if issubclass(kind, dict):
        return Items(itertools.chain.from_iterable(builtin_method(kind, "items")(container)))
    if issubclass(kind, DICT_ITEMS):  # its pairs are made anew each time
        return Items(itertools.chain.from_iterable(container))
    if issubclass(kind, np.ndarray):
        return Items(np.asarray(container).flat)
    return Items(builtin_method(kind, "__iter__")(container))


def subclasses(kind: type, _: None) -> Items:
    """Return the number of a class's subclasses, which shows a new one, and then each of them."""
    found: list[type] = type.__subclasses__(kind)
    return Items([len(found), *found])


def default_factory(table: Any, _: None) -> Any:
    return vars(collections.defaultdict)["default_factory"].__get__(table)


def referent(reference: Any, _: None) -> Any:
    if type(reference) is types.MappingProxyType:
        return gc.get_referents(reference)[0]
    if type(reference) in weakref.ProxyTypes:  # a proxy hands out its object's bound methods
        return reference.__repr__.__self__
    return weakref.ref.__call__(reference)


def class_of(holder: Any, _: None) -> type:
    return type(holder)


def cell(function: Any, index: int) -> Any:
    return function.__closure__[index].cell_contents


def global_variable(function: Any, name: str) -> Any:
    return function.__globals__[name]


def imported(_: Any, name: str) -> Any:
    return sys.modules[name]


def context_value(variable: Any, _: None) -> Any:
    return variable.get(ABSENT)


def attribute(holder: Any, name: str) -> Any:
    """Return an attribute as it is stored, so that no property or other code of the user's runs."""
    own = variables(holder)
    if name in own:
        return own[name]
    for kind in type(holder).__mro__:
        if name in vars(kind):
            found = vars(kind)[name]
            if type(found) is not types.MemberDescriptorType or "__slots__" not in vars(kind):
                return found
            with contextlib.suppress(AttributeError):  # the slot is empty
                return found.__get__(holder)
            break
    return ABSENT


def attribute_names(holder: Any, pattern: str) -> str:
    """List the object's own attributes whose names match, as one text that shows a new one."""
    return matching(pattern, tuple(variables(holder)))


@functools.lru_cache(maxsize=1024)
def matching(pattern: str, names: tuple[object, ...]) -> str:
    """Return the names that match, one on each line. Special names are left out."""
    texts = (name for name in names if isinstance(name, str) and not name.startswith("__"))
    return "\n".join(name for name in texts if re.fullmatch(pattern, name))


def variables(holder: Any) -> Any:
    """Return an object's `__dict__`, without calling a `__getattribute__` of the user's."""
    kind = type(holder)
    if issubclass(kind, type):
        return type.__getattribute__(holder, "__dict__")
    base = threading.local if issubclass(kind, threading.local) else object
    try:
        has_dict = kind.__dictoffset__ or base is not object
        return base.__getattribute__(holder, "__dict__") if has_dict else ()
    except AttributeError:
        return ()

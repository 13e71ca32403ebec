"""The functions by which a guard reads one value from another. They run none of the user's code."""

import functools
import itertools
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from lapilli.engine.matrix import Matrix
from lapilli.graph import trees
from lapilli.graph.states import DICT_ITEMS, MAPPINGS, SCALARS, Items

ABSENT = object()
Reader = Callable[[Any, Any], Any]
Roots = tuple[Any, Any]  # a function and its arguments
# A step reads one value from an earlier one, which it gives by its number. The roots have number 0.
Step = tuple[int, Reader, Hashable]


def opaque_arguments(roots: Roots, _: None) -> list[Any]:
    """Return the arguments that select a program by their identity, such as a model."""
    return [leaf for leaf in trees.leaves(roots[1]) if not isinstance(leaf, (Matrix, *SCALARS))]


def items(container: Any, _: None) -> Items:
    if isinstance(container, MAPPINGS):
        return Items(itertools.chain.from_iterable(container.items()))
    if issubclass(type(container), DICT_ITEMS):  # its pairs are made anew each time
        return Items(itertools.chain.from_iterable(container))
    return Items(container)


def referent(reference: Any, _: None) -> Any:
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
            is_slot = type(found) is types.MemberDescriptorType and "__slots__" in vars(kind)
            return getattr(holder, name, ABSENT) if is_slot else found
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
    has_dict = type(holder).__dictoffset__ or issubclass(type(holder), threading.local)
    return getattr(holder, "__dict__", ()) if has_dict else ()

"""Reading a function's bytecode for the names that it loads, which tell a guard where to look."""

import dis
import functools
import types
from typing import Any, NamedTuple


class Loads(NamedTuple):
    """The names that a function's code loads."""

    globals: frozenset[str]
    attributes: frozenset[str]  # and its constant texts, which may be keys or `getattr`'s names
    stored: frozenset[str]  # the attributes that it sets or deletes, which may run a property
    imports: frozenset[str]


@functools.lru_cache(maxsize=4096)
def loads_of(code: types.CodeType) -> Loads:
    """Return what some code loads, with the functions that it defines."""
    loaded_globals, attributes, stored, imports = set(), set(), set(), set()
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            loaded_globals.add(name)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(name)
        elif instruction.opname in ("STORE_ATTR", "DELETE_ATTR"):
            stored.add(name)
        elif instruction.opname == "IMPORT_NAME":
            imports.add(name)
        elif instruction.opname == "MATCH_CLASS":
            attributes.add("__match_args__")
    for constant in code.co_consts:
        attributes |= texts_in(constant)
        if isinstance(constant, types.CodeType):
            inner = loads_of(constant)
            loaded_globals |= inner.globals
            attributes |= inner.attributes
            stored |= inner.stored
            imports |= inner.imports
    return Loads(*map(frozenset, (loaded_globals, attributes, stored, imports)))


def texts_in(constant: Any) -> set[str]:
    """Return a text, or those in a tuple, which is how `case Point(x=a)` names its attributes."""
    items = constant if isinstance(constant, tuple) else (constant,)
    return {item for item in items if isinstance(item, str)}

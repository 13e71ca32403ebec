"""Reading a function's bytecode for the names that it loads, which tell a guard where to look."""

import collections
import dis
import functools
import itertools
import types
from typing import Any, NamedTuple

_STORES = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")
_SHUFFLES = ("SWAP", "EXTENDED_ARG")


class Loads(NamedTuple):
    """The names that a function's code loads."""

    globals: frozenset[str]
    attributes: frozenset[str]  # and its constant texts, which may be keys or `getattr`'s names
    used: frozenset[str]  # all names and texts whose values it uses, beyond counting with `+=`
    imports: frozenset[str]


@functools.lru_cache(maxsize=4096)
def loads_of(code: types.CodeType) -> Loads:
    """Return what some code loads, with the functions that it defines."""
    loaded_globals, attributes, used, imports = set(), set(), set[str](), set()
    loads, previous = collections.Counter[str](), ""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _SHUFFLES]
    for instruction, following in itertools.pairwise(instructions):
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            loaded_globals.add(name)
            loads[name] += 1
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(name)
            loads[name] += 1
        elif instruction.opname == "LOAD_DEREF":
            loads[name] += 1
        elif instruction.opname == "LOAD_CONST" and isinstance(name, str):
            loads[name] += following.opname not in ("COPY", "STORE_SUBSCR")  # not `d["n"] += 1`
        elif instruction.opname == "IMPORT_NAME":
            imports.add(name)
        elif instruction.opname == "MATCH_CLASS":
            attributes.add("__match_args__")
        elif instruction.opname in _STORES and previous.endswith("="):
            loads[name] -= 1
        previous = instruction.argrepr if instruction.opname == "BINARY_OP" else ""
    for constant in code.co_consts:
        attributes |= texts_in(constant)
        if isinstance(constant, types.CodeType):
            inner = loads_of(constant)
            loaded_globals |= inner.globals
            attributes |= inner.attributes
            used |= inner.used
            imports |= inner.imports
    return Loads(*map(frozenset, (loaded_globals, attributes, used | set(+loads), imports)))


def texts_in(constant: Any) -> set[str]:
    """Return a text, or those in a tuple, which is how `case Point(x=a)` names its attributes."""
    items = constant if isinstance(constant, tuple) else (constant,)
    return {item for item in items if isinstance(item, str)}

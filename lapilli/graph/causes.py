"""Saying how a call differs from those that a captured function has programs for."""

import inspect
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lapilli.engine.runtime.monitor import Cause, CauseKind

FIRST = Cause("first", "it is called for the first time")
MODULE = Cause("module", "a module that it uses has changed")
SETTLING = Cause("other", "it has made state, which takes a second recording")
STRIDES = Cause("other", "it writes in place, and an argument has new strides")
_REASONS: dict[CauseKind, str] = {
    "shape": "has a new shape",
    "number": "is a new number",
    "argument": "is a new value",
    "other": "has a new element type or engine",
}


def changed_name(name: str | None) -> Cause:
    if name is None:
        return Cause("other", "its engine has been closed")
    return Cause("name", f"`{name}` has changed", name)


def new_arguments(function: Callable[..., Any], key: Any, known: Iterable[Any]) -> Cause:
    """Compare the `trees.signature` of a call with the most similar of the known ones."""
    new = _by_argument(key)
    comparisons = [list(_changed_arguments(new, _by_argument(old))) for old in known]
    if not comparisons:
        return FIRST
    nearest = min(comparisons, key=_distance)
    if not nearest:
        return STRIDES
    # A size that is passed beside a matrix changes with it, so a shape is named first.
    place, kind = min(nearest, key=lambda change: change[1] != "shape")
    name = _argument_name(function, place)
    return Cause(kind, f"{name} {_REASONS[kind]}", name)


def _distance(changes: list[tuple[int | str, CauseKind]]) -> tuple[int, int]:
    """Of two calls with as many changes, the nearer is the one whose arguments keep their types."""
    return len(changes), sum(kind in ("argument", "other") for _, kind in changes)


def _by_argument(key: Any) -> dict[int | str, Any]:
    """Split a signature into those of the arguments, by position or keyword.

    A call with keywords has the signature of the pair of a tuple and a dict. So has a call with
    just those two as its arguments, whose items then stand for the arguments.
    """
    _, _, items = key
    if [item[0] for item in items] != [tuple, dict]:
        return dict(enumerate(items))
    (_, _, positional), (_, names, keywords) = items
    by_keyword = zip((str(name) for _, name in names), keywords, strict=True)
    return dict([*enumerate(positional), *by_keyword])


def _changed_arguments(
    new: dict[int | str, Any], old: dict[int | str, Any]
) -> Iterator[tuple[int | str, CauseKind]]:
    for place in new | old:
        yield from ((place, kind) for kind in _changes(new.get(place), old.get(place)))


def _changes(new: Any, old: Any) -> Iterator[CauseKind]:
    """Yield the kind of each difference between two signatures."""
    if new == old:
        return
    if new is None or old is None:
        yield "argument"
    elif isinstance(new[0], tuple) and isinstance(old[0], tuple):  # the shapes of two matrices
        yield "shape" if new[0] != old[0] else "other"
    elif all(isinstance(s[0], type) and issubclass(s[0], numbers.Real) for s in (new, old)):
        yield "number"
    elif len(new) == 3 and new[:2] == old[:2] and len(new[2]) == len(old[2]):  # two containers
        for pair in zip(new[2], old[2], strict=True):
            yield from _changes(*pair)
    else:
        yield "argument"


def _argument_name(function: Callable[..., Any], place: int | str) -> str:
    if isinstance(place, str):
        return f"`{place}`"
    try:
        parameter = list(inspect.signature(function).parameters.values())[place]
    except (IndexError, TypeError, ValueError):
        return f"argument {place + 1}"
    is_named = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    return f"`{parameter.name}`" if is_named else f"argument {place + 1}"

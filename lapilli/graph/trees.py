"""The arguments and results of a captured function: matrices and other values, in containers."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from lapilli.base.errors import DTypeError, LimitError
from lapilli.engine.matrix import Matrix

Arguments = tuple[Sequence[Any], dict[str, Any]]  # positional, and by keyword
MAX_DEPTH = 64
_PLAIN = frozenset({int, str, bool, type(None)})


def signature(value: Any, matrices: list[Matrix], depth: int = 0) -> Any:
    """Return what selects a program: everything in `value` but its matrices' elements.

    The matrices are appended to `matrices`, in the order in which `mapped` meets them.
    """
    kind = type(value)
    if isinstance(value, Matrix):
        matrices.append(value)
        return value.shape, value.dtype, value.engine
    if kind in _PLAIN:
        return kind, value
    items = _items(value, depth)
    if items is None:
        return kind, _token(value)
    keys = tuple([(type(key), _token(key)) for key in value]) if isinstance(value, dict) else ()
    return kind, keys, tuple([signature(item, matrices, depth + 1) for item in items])


def mapped(value: Any, function: Callable[[Any], Any], depth: int = 0) -> Any:
    """Copy the containers of `value`, with `function(leaf)` in the place of each leaf."""
    items = _items(value, depth)
    if items is None:
        return function(value)
    new = [mapped(item, function, depth + 1) for item in items]
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(new)
    if isinstance(value, slice):
        return slice(*new)
    result = copy.copy(value)
    if isinstance(value, list):
        result[:] = new
    elif isinstance(value, dict):
        for key, item in zip(value, new, strict=True):
            result[key] = item
    else:
        for field, item in zip(dataclasses.fields(value), new, strict=True):
            object.__setattr__(result, field.name, item)
    return result


def leaves(value: Any, depth: int = 0) -> list[Any]:
    items = _items(value, depth)
    return (
        [value] if items is None else [leaf for item in items for leaf in leaves(item, depth + 1)]
    )


def elements_of(matrix: Matrix) -> Hashable:
    """Return a key that is equal for tied weights: views of the same elements, in any order."""
    return matrix.storage.id, matrix.size, matrix.layout.span


def children(value: Any) -> dict[Any, Any] | None:
    """Return what a container holds by key or by position, or None for a leaf."""
    items = _items(value, 0)
    if items is None:
        return None
    return dict(value) if isinstance(value, dict) else dict(enumerate(items))


def _items(value: Any, depth: int) -> Iterable[Any] | None:
    """Return what a container holds, or None for a leaf."""
    if depth > MAX_DEPTH:
        raise LimitError(
            f"capture: arguments and results may be nested {MAX_DEPTH} deep; "
            "does a container hold itself?"
        )
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    options = getattr(type(value), "__dataclass_params__", None)
    if options and options.eq:  # one that compares by identity is an object like any other
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None


def _token(value: Any) -> Any:
    """Return a key that differs wherever a function can tell values apart, as 0.0 from -0.0."""
    if isinstance(value, np.generic):
        return value.tobytes()
    if isinstance(value, float | complex):
        return repr(value)
    if isinstance(value, tuple):
        return tuple([(type(item), _token(item)) for item in value])
    if isinstance(value, set | frozenset):
        return frozenset([(type(item), _token(item)) for item in value])
    if hasattr(value, "__array__") or not isinstance(value, Hashable):
        raise DTypeError(
            f"capture: an argument must be a Matrix, a hashable value or a container of those, "
            f"not {type(value).__name__}; upload arrays with engine.matrix(array)"
        )
    return value

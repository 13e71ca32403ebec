"""Checks of the layers' constructor arguments."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

from lapilli.base.errors import ArgumentError

Sizes: TypeAlias = int | Sequence[int]


def size(value: Any, name: str, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r:.60}")
    return int(value)


def sizes(value: Sizes, axes: int, name: str, least: int = 1) -> tuple[int, ...]:
    """A size for each axis, from one for all or from one for each."""
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in (1, axes):
        raise ArgumentError(f"{name} must be one number or {axes}, not {value!r:.60}")
    return tuple([size(each, name, least) for each in values]) * (axes // len(values))

"""Checks that many ops share. Attributes are normalised here, since they key the plan cache."""

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lapilli.base.errors import ArgumentError, DTypeError, ShapeError
from lapilli.engine import dtypes
from lapilli.engine.call import upload_advice
from lapilli.engine.core import SharedSeed
from lapilli.engine.dtypes import FLOATS, DType
from lapilli.engine.layout import Shape, Spec, as_integers, resolve_axis
from lapilli.engine.matrix import Matrix


def matrix(value: Any, op: str, name: str = "x") -> Matrix:
    if not isinstance(value, Matrix):
        raise DTypeError(
            f"{op}: {name} must be a Matrix, not {type(value).__name__}; {upload_advice(value)}"
        )
    return value


def on_device(op: str, *operands: Any) -> tuple[Any, ...]:
    """The operands, with each array or list uploaded to the engine of the first Matrix."""
    if not any(isinstance(operand, np.ndarray | list) for operand in operands):
        return operands
    first = next((operand for operand in operands if isinstance(operand, Matrix)), operands[0])
    engine = matrix(first, op, "at least one operand").engine
    return tuple([engine.matrix(o) if isinstance(o, np.ndarray | list) else o for o in operands])


def axis(value: Any, rank: int, op: str) -> int:
    return resolve_axis(integer(value, op, "axis"), rank, op)


def axes(value: Any, rank: int, op: str) -> list[int]:
    """One axis or several, none of them twice."""
    given = as_integers(value, op, "axis")
    found = [resolve_axis(item, rank, op) for item in given]
    if len(set(found)) < len(found):
        raise ShapeError(f"{op}: axis {list(given)} names an axis twice")
    return found


def choice(value: Any, op: str, name: str, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        listing = ", ".join(map(repr, options))
        raise ArgumentError(f"{op}: {name} must be one of {listing}, not {value!r}")
    return str(value)


def seed(value: Any, op: str) -> int | SharedSeed | None:
    if isinstance(value, SharedSeed):
        return value
    if value is not None and integer(value, op, "seed", 0) >= 2**64:
        raise ArgumentError(f"{op}: seed must be below 2^64, not {value}")
    return None if value is None else int(value)


def element(value: ArrayLike, dtype: DType, op: str) -> float:
    """One value as the Python number that an element of this type would hold."""
    array = dtypes.convert(dtypes.as_array(value, op), dtype, op)
    return float(array) if dtype in FLOATS else int(array)


def integer(value: Any, op: str, name: str, least: int | None = None) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise DTypeError(f"{op}: {name} must be an integer, not {value!r}")
        value = operator.index(value)
    if least is not None and value < least:
        raise ArgumentError(f"{op}: {name} must be at least {least}, not {value}")
    return int(value)


def real(value: Any, op: str, name: str, low: float = -math.inf, high: float = math.inf) -> float:
    if type(value) is not float and not isinstance(value, int | float | np.integer | np.floating):
        raise DTypeError(f"{op}: {name} must be a number, not {value!r}")
    number = float(value) if -3.4e38 <= value <= 3.4e38 else math.nan
    if not low <= number <= high:
        span = f" from {low:g} to {high:g}" if high < math.inf else f", {low:g} or more"
        wanted = "a finite number" + (span if low > -math.inf else "")
        raise ArgumentError(f"{op}: {name} must be {wanted}, not {value}")
    return number


def rounding(round_inputs: Any, op: str) -> dict[str, bool]:
    """The attribute, only where it is set: stored traces and tuning keys do not have it."""
    return {"round_inputs": True} if flag(round_inputs, op, "round_inputs") else {}


def flag(value: Any, op: str, name: str) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise DTypeError(f"{op}: {name} must be True or False, not {value!r}")
    return bool(value)


def pair(value: Any, op: str, name: str, least: int) -> tuple[int, int]:
    """One integer for both of an image's axes, or one for each."""
    items = value if isinstance(value, list | tuple) else (value,)
    if len(items) not in (1, 2):
        raise ArgumentError(f"{op}: {name} must be an integer or a pair, not {value!r}")
    return integer(items[0], op, name, least), integer(items[-1], op, name, least)


def sides(padding: Any, op: str, *, may_be_negative: bool = False) -> tuple[int, ...]:
    """Return an image's padding as (top, left, bottom, right), from one, two or four numbers."""
    if isinstance(padding, list | tuple) and len(padding) == 4:
        least = None if may_be_negative else 0
        return tuple([integer(side, op, "padding", least) for side in padding])
    return pair(padding, op, "padding", 0) * 2


def wanted_outputs(mask: Any, op: str, results: dict[str, bool]) -> tuple[bool, ...]:
    """A backward op's `output_mask`. `results` says which of its results can be computed."""
    if mask is None:
        return tuple(results.values())
    if not isinstance(mask, list | tuple) or len(mask) != len(results):
        raise ArgumentError(
            f"{op}: output_mask needs one bool for each of {', '.join(results)}; got {mask!r}"
        )
    wanted = tuple(flag(entry, op, "each entry of output_mask") for entry in mask)
    for asked, (name, possible) in zip(wanted, results.items(), strict=True):
        if asked and not possible:
            raise ArgumentError(f"{op}: output_mask asks for {name}, but there is no weight")
    return wanted


def require(op: str, **specs: Spec | None) -> None:
    for name, spec in specs.items():
        if spec is None:
            raise DTypeError(f"{op}: {name} must be a Matrix, not None")


def floating(op: str, **specs: Spec | None) -> None:
    for name, spec in specs.items():
        if spec is not None and spec.dtype not in FLOATS:
            raise DTypeError(
                f"{op}: {name} is {spec}, but must be float32, float16 or bfloat16; use astype"
            )


def shaped(op: str, shape: Shape, why: str, **specs: Spec | None) -> None:
    for name, spec in specs.items():
        if spec is not None and spec.shape != shape:
            raise ShapeError(
                f"{op}: {name} has shape {list(spec.shape)}, but must be {list(shape)} ({why})"
            )

"""Elementwise functions of several operands: matrices, arrays or numbers, which broadcast."""

import math
from typing import Any

from lapilli.engine.dtypes import BOOL, FLOATS
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments
from lapilli.ops.elementwise.functions import Operand, elementwise


def add(a: Operand, b: Operand) -> Matrix:
    """`a + b`. Of bools, whether either is true."""
    return elementwise("add", a, b)


def subtract(a: Operand, b: Operand) -> Matrix:
    """`a - b`."""
    return elementwise("subtract", a, b)


def multiply(a: Operand, b: Operand) -> Matrix:
    """`a * b`."""
    return elementwise("multiply", a, b)


def power(a: Operand, b: Operand) -> Matrix:
    """`a ** b`."""
    return elementwise("power", a, b)


def floor_divide(a: Operand, b: Operand) -> Matrix:
    """`a // b`. An integer over zero gives zero."""
    return elementwise("floor_divide", a, b)


def remainder(a: Operand, b: Operand) -> Matrix:
    """`a % b`, which has the sign of b."""
    return elementwise("remainder", a, b)


def fmod(a: Operand, b: Operand) -> Matrix:
    """The remainder that has the sign of a."""
    return elementwise("fmod", a, b)


def minimum(a: Operand, b: Operand) -> Matrix:
    """The lesser of each pair; NaN if either is."""
    return elementwise("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Matrix:
    """The greater of each pair; NaN if either is."""
    return elementwise("maximum", a, b)


def arctan2(a: Operand, b: Operand) -> Matrix:
    """The angle of the point whose y is `a` and whose x is `b`, from -pi to pi."""
    return elementwise("arctan2", a, b)


def equal(a: Operand, b: Operand) -> Matrix:
    """`a == b`."""
    return elementwise("equal", a, b)


def not_equal(a: Operand, b: Operand) -> Matrix:
    """`a != b`."""
    return elementwise("not_equal", a, b)


def less(a: Operand, b: Operand) -> Matrix:
    """`a < b`."""
    return elementwise("less", a, b)


def less_equal(a: Operand, b: Operand) -> Matrix:
    """`a <= b`."""
    return elementwise("less_equal", a, b)


def greater(a: Operand, b: Operand) -> Matrix:
    """`a > b`."""
    return elementwise("greater", a, b)


def greater_equal(a: Operand, b: Operand) -> Matrix:
    """`a >= b`."""
    return elementwise("greater_equal", a, b)


def bitwise_and(a: Operand, b: Operand) -> Matrix:
    """`a & b` of bools or integers."""
    return elementwise("bitwise_and", a, b)


def bitwise_or(a: Operand, b: Operand) -> Matrix:
    """`a | b` of bools or integers."""
    return elementwise("bitwise_or", a, b)


def bitwise_xor(a: Operand, b: Operand) -> Matrix:
    """`a ^ b` of bools or integers."""
    return elementwise("bitwise_xor", a, b)


def divide(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Matrix:
    """`a / b`, in floats. With a `rounding_mode` of "trunc" or "floor", in the operands' type."""
    if rounding_mode is None:
        return elementwise("divide", a, b)
    if arguments.choice(rounding_mode, "divide", "rounding_mode", ("trunc", "floor")) == "floor":
        return floor_divide(a, b)
    operands = arguments.on_device("divide", a, b)
    if any(
        o.dtype in FLOATS if isinstance(o, Matrix) else not hasattr(o, "__index__")
        for o in operands
    ):
        return elementwise("trunc", elementwise("divide", *operands))
    return elementwise("quotient", *operands)


def clip(x: Matrix, a_min: Operand | None = None, a_max: Operand | None = None) -> Matrix:
    """Limit the values to a range, as `minimum(maximum(x, a_min), a_max)`. Either may be None.

    >>> ops.clip(x, 0, 6)
    """
    arguments.matrix(x, "clip")
    if a_min is None and a_max is None:
        return x.astype(x.dtype)
    # Floats stay with this op, whose gradient at a limit is whole. That of `maximum` is half.
    if not any(isinstance(o, Matrix) and o.dtype in FLOATS for o in (x, a_min, a_max)):
        if a_max is None and a_min is not None:
            return maximum(x, a_min)
        if a_min is None and a_max is not None:
            return minimum(x, a_max)
    low, high = -math.inf if a_min is None else a_min, math.inf if a_max is None else a_max
    return elementwise("clip", x, low, high)


def _logical(name: str, *operands: Any) -> Matrix:
    given = arguments.on_device(name, *operands)
    return elementwise(
        name, *(o if isinstance(o, Matrix) and o.dtype == BOOL else o != 0 for o in given)
    )


def logical_and(a: Operand, b: Operand) -> Matrix:
    """Whether both are not zero."""
    return _logical("bitwise_and", a, b)


def logical_or(a: Operand, b: Operand) -> Matrix:
    """Whether either is not zero."""
    return _logical("bitwise_or", a, b)


def logical_xor(a: Operand, b: Operand) -> Matrix:
    """Whether exactly one is not zero."""
    return _logical("bitwise_xor", a, b)

"""Arithmetic, comparison, logic and conversion."""

import functools
import math
from collections.abc import Callable

import numpy as np

from lapilli.base.errors import ArgumentError, LimitError
from lapilli.engine.dtypes import FLOAT32, INT32
from lapilli.engine.layout import broadcast_shapes
from lapilli.engine.matrix import Matrix
from lapilli.frontend.graph import Call
from lapilli.frontend.values import (
    FLOAT64,
    INT64,
    Data,
    apply,
    broadcast,
    cast,
    compact,
    is_float,
    widened,
)
from lapilli.onnx.operators.registry import operator

_elementwise = functools.partial(operator, folds=True, takes_numbers=True)
_OVERFLOWING = {"Add", "Sub", "Mul", "Sum", "Neg", "Abs", "BitwiseNot"}
_LOST_DIGITS = (
    "a double of 2^24 or more becomes an integer, but float32, which holds doubles on the device, "
    "has lost its last digits"
)
_SAME_NAMES = """
    Sign Floor Ceil Round Sqrt Reciprocal Exp Expm1 Log Log1p Erf Sin Cos Tan Sinh Cosh Tanh IsNaN
    Relu Sigmoid Softplus
"""
_UNARY = {
    "Neg": "negative",
    "Abs": "absolute",
    "Not": "logical_not",
    "BitwiseNot": "invert",
    **{name: f"arc{name[1:]}" for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    **{name: name.lower() for name in _SAME_NAMES.split()},
}
_BINARY = {
    "Add": "add",
    "Sum": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Min": "minimum",
    "Max": "maximum",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Equal": "equal",
    "And": "multiply",
    "Or": "add",
    "Xor": "not_equal",
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}


def _unary(function: str) -> Callable[[Data], Data]:
    return lambda x: apply(function, x)


def _variadic(function: str) -> Callable[..., Data]:
    return lambda *operands: functools.reduce(functools.partial(apply, function), operands)


for _table, _make in ((_UNARY, _unary), (_BINARY, _variadic)):
    for _name, _function in _table.items():
        _elementwise(_name, overflows=_name in _OVERFLOWING)(_make(_function))


@_elementwise("Div", overflows=True)
def divide(a: Data, b: Data, *, call: Call | None) -> Data:
    if is_float(a.dtype):
        return apply("divide", a, b)
    _check_divisor(a, b, call)
    return apply("quotient", a, b)


@_elementwise("Mod", choices={"fmod": (0, 1)})
def modulo(a: Data, b: Data, *, fmod: int, call: Call | None) -> Data:
    if not is_float(a.dtype):
        _check_divisor(a, b, call)
    return apply("fmod" if fmod else "remainder", a, b)


def _check_divisor(a: Data, b: Data, call: Call | None) -> None:
    if isinstance(b, np.ndarray) and not b.all():
        raise ArgumentError("it divides an integer by zero")
    if isinstance(b, Matrix) and call and a.size:
        call.require(b == 0, LimitError, "it divides an integer by zero")


@_elementwise("Pow", overflows=True)
def power(base: Data, exponent: Data) -> Data:
    if is_float(base.dtype) or not is_float(exponent.dtype):
        return apply("power", base, exponent)
    if isinstance(base, np.ndarray) and isinstance(exponent, np.ndarray):
        return apply("power", base.astype(float), exponent.astype(float))
    # The result is truncated, so one that is whole must not come out a rounding too low.
    exponent = cast(exponent, FLOAT32)
    estimate = apply("power", cast(base, FLOAT32), exponent)
    nearest = apply("round", estimate)
    close = apply("absolute", estimate - nearest) <= 2.0**-18 * apply("absolute", nearest)
    rough = cast(apply("where", close, nearest, estimate), INT64)
    whole = apply("equal", apply("absolute", apply("floor", exponent)), exponent)
    return apply("where", whole, apply("power", base, cast(exponent, INT64)), rough)


@operator("Mean", folds=True)
def mean(*operands: Data) -> Data:
    return apply("divide", _variadic("add")(*map(widened, operands)), len(operands))


@_elementwise("Clip")
def clip(x: Data, min: Data | float | None = None, max: Data | float | None = None) -> Data:
    if min is not None:
        x = apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


@_elementwise("IsInf")
def is_infinite(x: Data, *, detect_negative: int, detect_positive: int) -> Data:
    if detect_negative and detect_positive:
        return apply("equal", apply("absolute", x), math.inf)
    sought = math.inf if detect_positive else -math.inf if detect_negative else math.nan
    return apply("equal", x, sought)


@_elementwise("Where")
def where(condition: Data, a: Data, b: Data) -> Data:
    if isinstance(condition, np.ndarray) and not compact(condition).any():
        # Exporters clear the rows that a mask empties. Without that, attention is recognised.
        return broadcast(b, broadcast_shapes([condition.shape, a.shape, b.shape], "where"))
    return apply("where", condition, a, b)


_conversion = functools.partial(
    operator, folds=True, converts=True, overflows=True, ignores=("saturate", "round_mode", "to")
)


@_conversion("Identity")
@_conversion("CastLike", operands=1)
@_conversion("Cast", result_type=lambda node: node.attributes["to"])
def convert(x: Data, *, call: Call | None) -> Data:
    """The interpreter converts every result to its output's type, which leaves only a check."""
    if (
        isinstance(x, Matrix)
        and call
        and call.node.inputs[0].dtype == FLOAT64
        and call.dtype == INT32
    ):
        call.require(abs(x) >= 2.0**24, LimitError, _LOST_DIGITS)
    return x

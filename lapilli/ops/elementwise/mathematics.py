"""The contracts of `mathematics.glsl`. Their functions are in `unary.py` and `binary.py`."""

import functools
import math

import numpy as np

from lapilli.engine.contract import UNIT
from lapilli.engine.dtypes import Array
from lapilli.ops.elementwise.functions import Function, define


def _quotient(a: Array, b: Array) -> Array:
    """Rounds toward zero, as C does. A zero divisor gives zero."""
    return np.asarray((a - np.fmod(a, b)) // b)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _exponential_error(y: Array, x: Array) -> Array:
    return np.asarray((48 + 4 * np.minimum(np.abs(x), 89)) * UNIT * np.abs(y) + 2.0**-125)


def _angle_error(y: Array, x: Array) -> Array:
    return np.asarray(12 * UNIT * np.abs(y) + 2.0**-36 * np.minimum(np.abs(x), 1))


def _tangent_error(y: Array, x: Array) -> Array:
    return np.asarray(32 * UNIT * np.abs(y) + _angle_error(0 * y, x) * (1 + np.abs(y)) ** 2)


def _floored_error(y: Array, a: Array, b: Array) -> Array:
    return np.where(np.abs(y) < 2**19, 0, 16 * UNIT * np.abs(y))


_FLOORED = "exact below 2^19, and 16 * 2^-24 of a larger result"
_float = functools.partial(Function, arity=1, types="float")
_exponential = functools.partial(
    _float, error=_exponential_error, bound="(48 + 4 |x|) * 2^-24 of the result"
)
_hyperbolic = functools.partial(
    _float, error=lambda y, x: 2 * _exponential_error(y, x), bound="twice that of expm1"
)
_angle = functools.partial(_float, error=_angle_error, bound="12 * 2^-24 of the result, and 2^-36")
define(
    Function("absolute", 1, np.absolute, bools=False),
    Function("sign", 1, np.sign, bools=False),
    Function("minimum", 2, np.minimum),
    Function("maximum", 2, np.maximum),
    Function("fmod", 2, np.fmod, bools=False),
    Function("remainder", 2, np.remainder, bools=False),
    Function("quotient", 2, _quotient, "whole", bools=False),
    Function("floor_divide", 2, np.floor_divide, error=_floored_error, bools=False, bound=_FLOORED),
    Function("clip", 3, lambda x, low, high: np.minimum(np.maximum(x, low), high)),
    Function("leaky_relu", 2, lambda x, slope: np.where(x > 0, x, x * slope), "floats only"),
    Function("bitwise_and", 2, np.bitwise_and, "whole"),
    Function("bitwise_or", 2, np.bitwise_or, "whole"),
    Function("bitwise_xor", 2, np.bitwise_xor, "whole"),
    Function("isinf", 1, np.isinf, "test"),
    Function("isfinite", 1, np.isfinite, "test"),
    _float("trunc", compute=np.trunc),
    _float("rsqrt", compute=lambda x: 1 / np.sqrt(x), ulps=16),
    _float("log2", compute=np.log2, ulps=12),
    _float("log10", compute=np.log10, ulps=16),
    _float("floor", compute=np.floor),
    _float("ceil", compute=np.ceil),
    _float("round", compute=np.rint),
    _float("erf", compute=_erf, ulps=32),
    _float("log1p", compute=np.log1p, ulps=32),
    _exponential("expm1", compute=np.expm1),
    _exponential("softplus", compute=lambda x: np.logaddexp(x, 0)),
    _angle("sin", compute=np.sin),
    _angle("cos", compute=np.cos),
    _float("tan", compute=np.tan, error=_tangent_error, bound="that of sin over cos"),
    *(_float(name, compute=getattr(np, name), ulps=48) for name in ("arcsin", "arccos", "arctan")),
    Function("arctan2", 2, np.arctan2, "float", ulps=48),
    *(_hyperbolic(name, compute=getattr(np, name)) for name in ("sinh", "cosh")),
    *(_float(f"arc{n}h", compute=getattr(np, f"arc{n}h"), ulps=64) for n in ("sin", "cos", "tan")),
)

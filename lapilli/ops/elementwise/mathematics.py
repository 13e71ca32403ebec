"""Elementwise functions that ONNX models need. Apply them by name, with `elementwise`."""

import functools
import math

import numpy as np

from lapilli.base.errors import DTypeError
from lapilli.engine.contract import UNIT
from lapilli.engine.dtypes import INT32, Array
from lapilli.engine.layout import Spec
from lapilli.ops.elementwise.functions import Function, Kinds, define


class _IntegerFunction(Function):
    def infer(self, *specs: Spec | None, kinds: Kinds | None = None) -> Spec:
        result = super().infer(*specs, kinds=kinds)
        if result.dtype != INT32:
            raise DTypeError(f"{self.name}: takes integers, but its result would be {result}")
        return result


def _quotient(a: Array, b: Array) -> Array:
    """Rounds toward zero, as C does. A zero divisor gives zero."""
    return np.asarray((a - np.fmod(a, b)) // b)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _exponential_error(y: Array, x: Array) -> Array:
    return np.asarray((48 + 4 * np.minimum(np.abs(x), 89)) * UNIT * np.abs(y) + 2.0**-125)


def _angle_error(y: Array, x: Array) -> Array:
    return np.asarray(12 * UNIT * np.abs(y) + 2.0**-36 * np.minimum(np.abs(x), 1))


_float = functools.partial(Function, arity=1, types="float")
_exponential = functools.partial(
    _float, error=_exponential_error, bound="(48 + 4 |x|) * 2^-24 of the result"
)
_angle = functools.partial(_float, error=_angle_error, bound="12 * 2^-24 of the result, and 2^-36")
define(
    Function("absolute", 1, np.absolute, bools=False),
    Function("sign", 1, np.sign, bools=False),
    Function("minimum", 2, np.minimum),
    Function("maximum", 2, np.maximum),
    Function("fmod", 2, np.fmod, bools=False),
    Function("remainder", 2, np.remainder, bools=False),
    _IntegerFunction("quotient", 2, _quotient, bools=False),
    _float("floor", compute=np.floor),
    _float("ceil", compute=np.ceil),
    _float("round", compute=np.rint),
    _float("erf", compute=_erf, ulps=32),
    _float("log1p", compute=np.log1p, ulps=32),
    _exponential("expm1", compute=np.expm1),
    _exponential("softplus", compute=lambda x: np.logaddexp(x, 0)),
    _angle("sin", compute=np.sin),
    _angle("cos", compute=np.cos),
)

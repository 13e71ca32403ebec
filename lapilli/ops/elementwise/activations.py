"""Activations and the other functions of one matrix."""

import functools
import math
from typing import Any

import numpy as np

from lapilli.base.errors import ArgumentError
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Expected
from lapilli.engine.dtypes import Array
from lapilli.engine.matrix import Matrix
from lapilli.ops import bounds
from lapilli.ops.elementwise.functions import FUNCTIONS, Function, define

# What a GEMM can apply to its result, in the order of `activate` in activations.glsl.
ACTIVATIONS = (None, "relu", "gelu", "silu", "tanh", "gelu_tanh")


def relu(x: Matrix) -> Matrix:
    """max(x, 0)."""
    return _unary("relu", x)


def gelu(x: Matrix, approximate: str = "none") -> Matrix:
    """x times the normal distribution's integral up to x; "tanh" is the usual approximation."""
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return _unary("gelu" if approximate == "none" else "gelu_tanh", x)


def silu(x: Matrix) -> Matrix:
    """x * sigmoid(x)."""
    return _unary("silu", x)


def tanh(x: Matrix) -> Matrix:
    """The hyperbolic tangent."""
    return _unary("tanh", x)


def sigmoid(x: Matrix) -> Matrix:
    """1 / (1 + exp(-x))."""
    return _unary("sigmoid", x)


def exp(x: Matrix) -> Matrix:
    """e to the power of x."""
    return _unary("exp", x)


def log(x: Matrix) -> Matrix:
    """The natural logarithm: minus infinity at zero, and NaN below."""
    return _unary("log", x)


def sqrt(x: Matrix) -> Matrix:
    """The square root: NaN below zero."""
    return _unary("sqrt", x)


def _unary(name: str, x: Matrix) -> Matrix:
    return apply(FUNCTIONS[name].op, (x,))[0]


def activate(x: Matrix, activation: str) -> Matrix:
    """Apply one of `ACTIVATIONS` as an op of its own."""
    return _unary(activation, x)


def fused_activation(value: Any, op: str) -> str | None:
    """The `activation` argument of `linear` and `conv2d`."""
    if value is not None and (not isinstance(value, str) or value not in ACTIVATIONS[1:5]):
        raise ArgumentError(
            f"{op}: activation must be 'relu', 'gelu', 'silu', 'tanh' or None, not {value!r}"
        )
    return None if value is None else str(value)


def activated(x: Expected, activation: str | None) -> Expected:
    """The reference of a fused activation."""
    if activation is None:
        return x
    return bounds.through(lambda value: FUNCTIONS[activation].reference(np.asarray(value)), x)


def erfc(x: Array) -> Array:
    return np.fromiter(map(math.erfc, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu_tanh(x: Array) -> Array:
    return np.asarray(x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))


def _exp_error(y: Array, x: Array) -> Array:
    """Vulkan allows exp 3 + 2 |x| ulps, each of up to 2 UNIT. Below e^-87 it gives zero."""
    return np.asarray((16 + 4 * np.abs(x)) * UNIT * np.abs(y) + 2.0**-125 * (1 + np.abs(x)))


def _gelu_error(y: Array, x: Array) -> Array:
    return np.asarray(UNIT * (16 * np.abs(y) + 16 * np.minimum(np.abs(x), 16)))


_unary_float = functools.partial(Function, arity=1, types="float")
_gated = functools.partial(Function, arity=1, types="floats only")
_EXP = "(16 + 4 |x|) * 2^-24 of the result"
_GELU = "16 * 2^-24 of |x| plus the result"
define(
    Function("relu", 1, lambda x: np.maximum(x, 0), bools=False),
    _gated("gelu", compute=lambda x: x * erfc(-x / 2**0.5) / 2, error=_gelu_error, bound=_GELU),
    _gated("gelu_tanh", compute=_gelu_tanh, error=_gelu_error, bound=_GELU),
    _gated("silu", compute=lambda x: x * _sigmoid(x), error=_exp_error, bound=_EXP),
    _unary_float("sigmoid", compute=_sigmoid, error=_exp_error, bound=_EXP),
    _unary_float("exp", compute=np.exp, error=_exp_error, bound=_EXP),
    _unary_float("tanh", compute=np.tanh, ulps=32),
    _unary_float("log", compute=np.log, ulps=12),
    _unary_float("sqrt", compute=np.sqrt, ulps=10),
)

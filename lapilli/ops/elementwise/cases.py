"""Cases of the operators, the other functions, the copies and dropout."""

import functools
import math
import operator
from collections.abc import Callable
from math import inf, nan
from typing import Any

from lapilli.ops.case import Case, Input
from lapilli.ops.elementwise.functions import elementwise

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.1, -2.5, 3.0, 1e-20, 14, -14, 100, -100, 1e30, inf, -inf, nan]
_COLUMN, _ROW = Input((16, 1), values=SPECIAL), Input((16,), values=SPECIAL)
_ROUNDINGS = [
    1 + 3 / 4096,
    1 + 1 / 2048,
    1 + 3 / 256,
    1 + 1 / 256,
    70000,
    65519,
    3e-8,
    2.9e-8,
    5e-5,
]
_HALVES = Input((8,), values=[0.5, 1.5, 2.5, -0.5, -1.5, 0.49999997, 8388607.5, -8388609])
_NEAR_ZEROS = Input((64,), values=[n**3 * math.pi / 2 for n in range(64)])
_HUGE = Input((128,), values=[1.2345 * 2.0**n for n in range(128)])
_WIDE = Input((1016,), values=[*SPECIAL, *((n - 499.5) ** 3 / 1.39e6 for n in range(1000))])
_UNIT = Input((1016,), values=[*SPECIAL, *(math.sin(n) ** (1 + n % 2 * 4) for n in range(1000))])
_ANYWHERE = ["rsqrt", "log2", "log10", "trunc", "tan", "arctan", "isinf", "isfinite"]
_ANYWHERE += ["sinh", "cosh", "arcsinh", "arccosh"]
_DIVIDENDS = Input((8, 1), "int32", values=[0, 7, -7, 6, -6, 2**31 - 1, -(2**31), 16777217])
_DIVISORS = Input((6,), "int32", values=[1, 3, -3, 2, 2**31 - 1, -(2**31)])
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "negative": operator.neg,
}


def _operator(name: str, *operands: Any) -> Case:
    return Case(name, *operands, call=_OPERATORS[name])


def _function(name: str, *operands: Any) -> Case:
    return Case(name, *operands, call=functools.partial(elementwise, name))


def _astype(x: Input, dtype: str) -> Case:
    return Case("astype", x, dtype, call=lambda x, dtype: x.astype(dtype))


def _ints(*shape: int, low: int = -9) -> Input:
    return Input(shape, "int32", low=low, high=9)


CASES = [
    *(_operator(name, _COLUMN, _ROW) for name in _OPERATORS if name != "negative"),
    *(_operator(name, _ints(5, 7), _ints(7, low=1)) for name in _OPERATORS if name != "negative"),
    _operator("negative", _ROW),
    _operator("negative", _ints(9)),
    _operator("add", Input((33, 128)), Input((33, 128))),
    _operator("add", Input((2, 1, 3, 1, 5, 2)), Input((3, 1, 2, 1, 2), view="sliced")),
    _operator("add", Input((7, 5), "float16", "offset"), Input((7, 5), "float16", "transposed")),
    _operator("add", Input((3, 8), "float16"), Input((3, 1), "bfloat16")),
    _operator("add", Input((3, 8), "float16"), Input(())),
    _operator("add", Input((11,), "bool"), Input((11,), "bool")),
    _operator("add", Input((0, 3)), Input((3,))),
    _operator("add", _ints(9), 0.5),
    _operator("subtract", 1, Input((3, 5), "bfloat16")),
    _operator("multiply", Input((6, 4), "bool"), Input((6, 4))),
    _operator("multiply", _ints(9), 1000003),
    _operator("divide", 2, Input((13,), low=0.5)),
    _operator("power", Input((13,)), 2),
    _operator("power", Input((40,), low=0.01, high=50), Input((40,), low=-8, high=8)),
    _operator("less", Input((4,), "float16", values=[0.1, 0.2, 0, 1]), 0.1),
    *(
        Case(name, x)
        for name in ("relu", "gelu", "silu", "tanh", "sigmoid", "exp", "log", "sqrt")
        for x in (_ROW, Input((2000,), low=-12, high=12), Input((3, 7), "float16"))
    ),
    Case("gelu", _ROW, approximate="tanh"),
    Case("gelu", Input((2000,), low=-22, high=22), approximate="tanh"),
    Case("tanh", Input((2000,), low=-0.4, high=0.4)),
    Case("log", Input((2000,), low=0.9, high=1.1)),
    Case("exp", Input((2000,), low=-95, high=95)),
    Case("relu", _ints(9)),
    Case("sqrt", _ints(9, low=0)),
    Case("where", Input((5, 1), "bool"), Input((5, 7)), Input((7,), "float16")),
    Case("where", Input((16,), "bool"), _ROW, -inf),
    Case("where", Input((9,), "bool"), 1, 0),
    *(
        _astype(Input((9,), values=_ROUNDINGS), dtype)
        for dtype in ("float16", "bfloat16", "int32", "bool")
    ),
    _astype(_ROW, "float16"),
    _astype(_ROW, "bfloat16"),
    _astype(Input((5, 3), "bool", "transposed"), "float16"),
    _astype(Input((4, 8), "bfloat16"), "float32"),
    _astype(Input((6,), "int32", low=-2e9, high=2e9, view="sliced"), "int32"),
    Case("concat", [Input((2, 3)), Input((0, 3)), Input((4, 3), view="transposed")]),
    Case("concat", [Input((3, 3), "float16"), Input((3, 4), "float16")], axis=-1),
    Case("concat", [Input((3, 1), "bool"), Input((3, 2), "bool")], axis=1),
    Case("concat", [_ints(2, 2, 3), Input((2, 1, 3))], axis=1),
    *(_function(name, x) for name in ("absolute", "sign") for x in (_ROW, _DIVIDENDS)),
    *(_function(name, x) for name in ("floor", "ceil", "round") for x in (_ROW, _HALVES)),
    *(
        _function(name, *pair)
        for name in ("minimum", "maximum", "fmod", "remainder")
        for pair in ((_COLUMN, _ROW), (_DIVIDENDS, _DIVISORS))
    ),
    _function("quotient", _DIVIDENDS, _DIVISORS),
    _function("fmod", _HUGE, 0.75),
    _function("maximum", Input((3, 7), "float16", "transposed"), 0.25),
    *(
        _function(name, x)
        for name in ("erf", "log1p", "expm1", "softplus", "sin", "cos")
        for x in (_ROW, Input((2000,), low=-1, high=1), Input((2004,), low=-20, high=20))
    ),
    *(_function(name, x) for name in ("sin", "cos") for x in (_NEAR_ZEROS, _HUGE)),
    *(Case(name, _WIDE) for name in _ANYWHERE),
    *(Case(name, _UNIT) for name in ("arcsin", "arccos", "arctanh")),
    *(Case(name, _COLUMN, _ROW) for name in ("arctan2", "floor_divide")),
    Case("arctan2", Input((2000,)), Input((2000,))),
    Case("floor_divide", _DIVIDENDS, _DIVISORS),
    Case("floor_divide", Input((2000,), low=-99, high=99), 0.125),
    Case("clip", _COLUMN, _ROW, 2.5),
    Case("clip", _ints(3, 7), -2, 5),
    Case("leaky_relu", _ROW, 0.25),
    *(Case(f"bitwise_{name}", _DIVIDENDS, _DIVISORS) for name in ("and", "or", "xor")),
    Case("bitwise_xor", Input((3, 7), "bool"), True),
    Case("dropout", Input((33, 128)), 0.3, seed=2**63 + 12345),
    Case("dropout", Input((5, 7), "float16", "transposed"), 0.5, seed=1),
    Case("dropout", Input((9,), view="sliced"), 0.9, seed=0),
    Case("dropout", Input((3,), values=[1, inf, nan]), 1, seed=1),
    Case("dropout", Input((3, 3)), 0.5, training=False),
]

"""Cases of the elementwise functions that ONNX models need, and of running sums."""

import functools
import math
from typing import Any

from lapilli.cases.case import Case, Input
from lapilli.cases.elementwise import SPECIAL
from lapilli.ops.cumsum import cumsum
from lapilli.ops.elementwise import elementwise

_COLUMN, _ROW = Input((16, 1), values=SPECIAL), Input((16,), values=SPECIAL)
_HALVES = Input((8,), values=[0.5, 1.5, 2.5, -0.5, -1.5, 0.49999997, 8388607.5, -8388609])
_NEAR_ZEROS = Input((64,), values=[n**3 * math.pi / 2 for n in range(64)])
_HUGE = Input((128,), values=[1.2345 * 2.0**n for n in range(128)])
_DIVIDENDS = Input((8, 1), "int32", values=[0, 7, -7, 6, -6, 2**31 - 1, -(2**31), 16777217])
_DIVISORS = Input((6,), "int32", values=[1, 3, -3, 2, 2**31 - 1, -(2**31)])


def _function(name: str, *operands: Any) -> Case:
    return Case(name, *operands, call=functools.partial(elementwise, name))


def _cumsum(x: Input, axis: int, exclusive: bool = False) -> Case:
    return Case("cumsum", x, axis, exclusive=exclusive, call=cumsum)


CASES = [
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
    _cumsum(Input((3, 5, 7)), 1),
    _cumsum(Input((5, 129), view="sliced"), -1, exclusive=True),
    _cumsum(Input((2, 300, 3), "float16", "transposed"), 1),
    _cumsum(Input((3, 7), "bfloat16", "offset"), 0),
    _cumsum(Input((2, 131), "int32", low=-1e6, high=1e6), 1, exclusive=True),
    _cumsum(Input((70001,), low=0), 0),
    _cumsum(Input((0, 3)), 1),
]

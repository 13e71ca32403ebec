"""Cases of the reductions and of running sums."""

import functools
from math import inf, nan

from lapilli.ops.case import Case, Input

_cumsum = functools.partial(Case, "cumsum")
_ROWS = [[1, nan, 3, nan, inf], [-inf] * 5, [0.0, -0.0, -1, 0.0, -1], [-3, inf, 2, inf, -inf]]
_SPECIAL = Input((4, 5), values=_ROWS)
_EDGES = Input((2, 3), "int32", values=[[-(2**31)] * 3, [2**31 - 2, 2**31 - 1, -(2**31)]])

CASES = [
    Case("sum", Input((3, 5, 200), low=0), axis=-1),
    Case("sum", Input((3, 4, 5), view="transposed"), axis=(0, 2), keepdims=True),
    Case("sum", Input((7, 3), "bool"), axis=1),
    Case("sum", Input((33,), "int32", low=-5e7, high=5e7)),
    Case("sum", Input((3, 0)), axis=1),
    Case("sum", Input(()), axis=0),
    Case("mean", Input((9001,), "float16", "offset", low=0, high=100)),
    Case("mean", Input((300, 17), low=0), axis=0, keepdims=True),
    Case("mean", Input((0, 2)), axis=0),
    *(Case(kind, _SPECIAL, axis=1) for kind in ("sum", "max", "min", "argmax", "argmin")),
    *(Case(kind, _EDGES, axis=1) for kind in ("max", "min", "argmax", "argmin")),
    Case("max", Input((2, 3, 3), "bool", low=-9, high=1), axis=(1,)),
    Case("max", Input((4, 3), "bfloat16", low=-9, high=-1), axis=0),
    Case("argmax", Input((2, 4500), "int32", "sliced", low=0, high=3000)),
    Case("prod", Input((3, 37), low=0.5, high=1.6), axis=1),
    Case("prod", Input((2, 4), "int32", low=-9, high=9), axis=1),
    Case("any", _SPECIAL, axis=0),
    Case("any", Input((2, 9001), "bool", low=-9000, high=1), axis=1),
    Case("all", Input((3, 9001), "float16", values=[1] * 27002 + [0]), axis=1),
    *(Case(kind, Input((3, 0), "int32"), axis=1) for kind in ("any", "all")),
    *(Case(kind, _SPECIAL, axis=1) for kind in ("var", "logsumexp")),
    Case("var", Input((9001,), low=1e4 - 1, high=1e4 + 1), ddof=1),
    Case("var", Input((2, 0)), axis=1),
    Case("std", Input((300, 3, 17), "float16", "offset"), axis=(0, 1), keepdims=True),
    Case("logsumexp", Input((2, 9001), low=-200, high=200), axis=-1),
    Case("logsumexp", Input((7, 5), "int32", "transposed"), axis=0),
    _cumsum(Input((2, 1028), "bool"), 1),
    _cumsum(Input((3, 5, 7)), 1),
    _cumsum(Input((5, 129), view="sliced"), -1, exclusive=True),
    _cumsum(Input((2, 300, 3), "float16", "transposed"), 1),
    _cumsum(Input((3, 7), "bfloat16", "offset"), 0),
    _cumsum(Input((2, 131), "int32", low=-1e6, high=1e6), 1, exclusive=True),
    _cumsum(Input((70001,), low=0), 0),
    _cumsum(Input((0, 3)), 1),
]

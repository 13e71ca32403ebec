"""Cases of `attention`."""

import functools
from math import inf

from lapilli.ops.case import Case, Input

_case = functools.partial(Case, "attention")
_ADDED = [0, -inf, 1.5, -1e4, -inf] + [-inf] * 5 + [0.5, -2, 0, -inf, -3.4e38]

CASES = [
    _case(Input((2, 2, 37, 8)), Input((2, 2, 45, 8)), Input((2, 2, 45, 12))),
    _case(*[Input((2, 2, 70, 32))] * 3, Input((2, 1, 1, 70), "bool"), causal=True),
    _case(Input((1, 4, 19, 5)), Input((1, 2, 9, 5)), Input((1, 2, 9, 3)), causal=True, scale=0.7),
    _case(Input((3, 4)), Input((5, 4)), Input((5, 4)), Input((3, 5), values=_ADDED)),
    _case(Input((1, 1, 4)), Input((1, 300, 4)), Input((1, 300, 4)), Input((300,), "bool")),
    _case(Input((2, 33, 20)), Input((2, 48, 20), view="offset"), Input((2, 48, 132)), causal=True),
    _case(Input((2, 4)), Input((3, 4)), Input((3, 4), values=[1] * 8 + [inf, -inf, 0, 2])),
    _case(Input((1, 5, 133)), Input((1, 6, 133)), Input((1, 6, 141))),
    _case(
        Input((2, 3, 2, 9, 7), "float16", "transposed"),
        Input((3, 1, 11, 7), "bfloat16", "sliced"),
        Input((2, 1, 1, 11, 3), "float16", "offset"),
        Input((2, 1, 1, 9, 1), "bool"),
    ),
    _case(Input((0, 2, 3, 4)), Input((0, 2, 3, 4)), Input((0, 2, 3, 4))),
    _case(Input((2, 3, 4)), Input((2, 0, 4)), Input((2, 0, 4))),
]

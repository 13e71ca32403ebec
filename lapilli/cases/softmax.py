"""Cases of softmax and its logarithm."""

from math import inf, nan

from lapilli.cases.case import Case, Input
from lapilli.ops.softmax import log_softmax

_ROWS = [
    [-1e5, -1e5, -1e5, -1e5, -1e5],
    [3e38, 3e38, -3e38, 0, 1],
    [-inf, 1, -inf, 2, -inf],
    [-inf, -inf, -inf, -inf, -inf],
    [0, 1, 2, 3, inf],
    [0, nan, 2, 3, 4],
]
_SPECIAL = Input((6, 5), values=_ROWS)
_MASKED = [-inf] * 6000 + [index / 300 for index in range(3001)]  # whole segments have no weight

CASES = [
    Case("softmax", Input((3, 7, 128), low=-30, high=30)),
    Case("softmax", _SPECIAL),
    Case("softmax", Input((3, 37), "float16", "offset")),
    Case("softmax", Input((2, 50, 17), "bfloat16"), axis=1),
    Case("softmax", Input((1, 9001), values=_MASKED)),
    Case("softmax", Input((4, 1))),
    Case("softmax", Input(())),
    Case("softmax", Input((0, 3))),
    Case("log_softmax", Input((5, 5), values=[_ROWS[0], *_ROWS[2:]]), call=log_softmax),
    Case("log_softmax", Input((1100, 2), low=-200, high=200), axis=0, call=log_softmax),
]

"""Cases of the sorts."""

from lapilli.ops.case import Case, Input
from lapilli.ops.elementwise.cases import SPECIAL

_TIES = Input((2, 16), values=SPECIAL[::-1] + SPECIAL[-4:] * 4)
_EDGES = Input((5,), "int32", values=[2**31 - 1, -(2**31), 0, 2**31 - 1, -(2**31)])

CASES = [
    Case("sort", Input((3, 70, 5), "float16", "offset"), 1),
    Case("argsort", Input((2, 4500), "int32", "sliced", low=-99, high=99)),
    Case("argsort", _TIES, descending=True),
    Case("topk", _EDGES, 5, largest=False),
    Case("topk", Input((5, 1), "bool"), 1),
    Case("topk", Input((9001,), "bfloat16"), 37),
    Case("topk", Input((3, 4)), 0),
]

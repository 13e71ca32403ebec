"""Cases of embedding and the gathers."""

from lapilli.ops.case import Case, Input
from lapilli.ops.index.gather import gather, gather_elements


def _indices(*shape: int, low: int = 0, high: int = 7, view: str = "") -> Input:
    return Input(shape, "int32", view, low, high)


CASES = [
    Case("embedding", _indices(3, 11), Input((7, 384))),
    Case("embedding", _indices(5, 3, view="transposed"), Input((7, 5), "float16", "offset")),
    Case("embedding", _indices(), Input((7, 1100), view="transposed")),
    Case("embedding", _indices(0, 2), Input((7, 4))),
    Case("gather", Input((3, 7, 3), "bool"), _indices(2, 2, low=-7), axis=1, call=gather),
    Case("gather", _indices(5, 7, high=2**31 - 1), _indices(9, low=-7), axis=-1, call=gather),
    Case("gather_elements", Input((3, 7, 9)), _indices(2, 9, 6, low=-7), 1, call=gather_elements),
    Case("gather_elements", Input((4, 7), "bfloat16"), _indices(4, 3), -1, call=gather_elements),
]

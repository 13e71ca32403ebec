"""Cases of `conv2d`, of its transpose and of its weight's gradient."""

import functools
from typing import Any

from lapilli.ops.case import Case, Input
from lapilli.ops.conv.backward import conv2d_weight_backward

_conv = functools.partial(Case, "conv2d")
_transposed = functools.partial(Case, "conv_transpose2d")
_weight = functools.partial(Case, "conv2d_weight_backward", call=conv2d_weight_backward)
_HALF = "float16"


def _winograd(tile: int, *inputs: Input, **keywords: Any) -> Case:
    """With this tile on any device, at sizes for which it does not pay."""
    return _conv(*inputs, **keywords, choices={"winograd": str(tile)})


CASES = [
    _conv(Input((2, 8, 9, 11)), Input((18, 8, 3, 3)), Input((18,)), padding=1, activation="relu"),
    _conv(Input((1, 3, 17, 15)), Input((10, 3, 7, 7)), stride=2, padding=3),
    _conv(Input((2, 6, 5, 7)), Input((20, 6, 1, 1)), Input((20,))),
    _conv(Input((1, 5, 7, 7), view="transposed"), Input((3, 5, 1, 1)), stride=2),
    _conv(
        *(Input((2, 6, 9, 8), view="sliced"), Input((4, 3, 2, 3)), Input((4,))),
        stride=(2, 1),
        padding=(0, 2, 1, 0),
        dilation=(1, 2),
        groups=2,
    ),
    _conv(Input((1, 64, 4, 4)), Input((6, 32, 4, 4)), Input((6,)), padding="same", groups=2),
    _conv(
        *(Input((2, 14, 29, 27)), Input((136, 7, 3, 3)), Input((136,))),
        stride=2,
        padding=1,
        groups=2,
    ),
    _conv(Input((1, 35, 17, 15), _HALF), Input((68, 35, 1, 1))),
    _conv(Input((1, 8, 7, 5), _HALF), Input((12, 8, 3, 3), _HALF), Input((12,)), padding=1),
    _conv(
        Input((2, 6, 9, 7)),
        Input((20, 3, 3, 2), _HALF),
        Input((20,)),
        stride=2,
        groups=2,
        round_inputs=True,
    ),
    _conv(Input((2, 5, 9, 10)), Input((5, 1, 3, 3)), Input((5,)), padding=1, groups=5),
    _conv(
        *(Input((1, 3, 11, 13), "bfloat16", "offset"), Input((6, 1, 5, 3), _HALF, "transposed")),
        stride=2,
        padding=(2, 1),
        dilation=2,
        groups=3,
        activation="silu",
    ),
    _conv(Input((1, 64, 44, 44), low=0), Input((64, 64, 3, 3)), padding=1),
    _winograd(
        4,
        *(Input((2, 5, 9, 11), view="sliced"), Input((7, 5, 3, 3)), Input((7,))),
        padding=(0, 2, 1, 0),
        activation="relu",
    ),
    _winograd(2, Input((1, 9, 7, 8)), Input((64, 9, 3, 3), view="transposed"), padding=(1,) * 4),
    _winograd(4, Input((1, 16, 5, 6)), Input((32, 16, 3, 3)), padding=(1,) * 4),
    _conv(Input((1, 17, 3, 3)), Input((8, 17, 3, 3)), Input((8,)), dilation=(1, 2), padding=(0, 1)),
    *(
        _conv(
            *(Input((2, 8, 9, 8), dtype), Input((72, 8, 3, 3), dtype)),
            padding=1,
            choices={"gemm": tile},
        )
        for dtype, tile in ((_HALF, "cooperative-128x128"), ("float32", "tiled-128x64"))
    ),
    _conv(Input((0, 2, 4, 4)), Input((3, 2, 3, 3))),
    _transposed(Input((2, 4, 3, 5)), Input((4, 3, 3, 2)), Input((6,)), stride=2, groups=2),
    _transposed(
        *(Input((1, 3, 4, 4)), Input((3, 10, 2, 3))),
        stride=(3, 2),
        padding=(3, 1, -1, 0),
        dilation=(1, 2),
    ),
    _transposed(
        *(Input((1, 2, 3, 4), _HALF), Input((2, 1, 2, 5)), Input((2,))),
        stride=(3, 2),
        padding=(1, 3, -2, 0),
        groups=2,
    ),
    _weight(
        *(Input((3, 11, 5, 6)), Input((3, 5, 5, 6), view="transposed"), (3, 3)),
        padding=(1, 1, 1, 1),
        choices={"block": "small"},
    ),
    _weight(
        *(Input((3, 4, 7, 9), _HALF, "sliced"), Input((3, 10, 3, 3), _HALF), (3, 2)),
        stride=(2, 3),
        padding=(0, 1, 1, 0),
        dilation=(1, 2),
        groups=2,
    ),
    _weight(Input((2, 2, 6, 9)), Input((2, 4, 6, 7)), (2, 3), padding=(1, 0, 0, 0), groups=2),
]

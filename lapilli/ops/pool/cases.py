"""Cases of pooling and of its backward ops."""

from math import inf, nan
from typing import Any

from lapilli.engine.call import apply
from lapilli.engine.matrix import Matrix
from lapilli.ops.case import Case, Input
from lapilli.ops.pool import backward
from lapilli.ops.pool.pooling import AVG_POOL, MAX_POOL


def _any_padding(kind: str, x: Input, window: tuple[int, int], **keywords: Any) -> Case:
    """The contracts take more padding than the functions do, and stored traces have it."""

    def call(x: Matrix, window: tuple[int, int], **given: Any) -> Any:
        usual = {"kernel_size": window, "stride": window, "dilation": (1, 1), "ceil_mode": False}
        counted = {"count_include_pad": True} if kind == "avg" else {}
        return apply(AVG_POOL if kind == "avg" else MAX_POOL, (x,), usual | counted | given)[0]

    return Case(f"{kind}_pool", x, window, call=call, **keywords)


def _backward(op: str, *arguments: Any, window: tuple[int, int], **geometry: Any) -> Case:
    usual = {"stride": window, "padding": (0,) * 4, "dilation": (1, 1), "ceil_mode": False}
    keywords: dict[str, Any] = {"kernel_size": window, **usual, **geometry}
    return Case(op, *arguments, call=getattr(backward, op), **keywords)


_TIES = Input((1, 2, 40), values=[1, nan, nan, 1, *[-inf] * 4, *[0, 2] * 36])
_IMAGE = Input((2, 3, 9, 22))

CASES = [
    Case("max_pool2d", Input((2, 3, 9, 22), high=-1), 3, stride=2, padding=1),
    Case("max_pool2d", _IMAGE, (2, 3), stride=(3, 1), padding=1, dilation=(2, 3), ceil_mode=True),
    Case("max_pool2d", Input((1, 1, 6), values=[1, nan, nan, 1, -inf, -inf]), (1, 2)),
    Case("max_pool2d", Input((3, 5, 7), "float16", "transposed"), 2, ceil_mode=True),
    Case("max_pool2d", Input((1, 4, 6), "int32", low=-2e9, high=2e9), 2),
    Case("max_pool2d", Input((0, 2, 4, 4)), 2),
    Case("avg_pool2d", _IMAGE, 3, stride=2, padding=1, ceil_mode=True),
    Case("avg_pool2d", _IMAGE, (4, 3), padding=(2, 1), ceil_mode=True, count_include_pad=False),
    Case("avg_pool2d", Input((2, 5, 7, 7), "bfloat16", "sliced"), 7),
    Case("avg_pool2d", Input((1, 3, 70001), low=0), (2, 70000), stride=1),
    _any_padding("max", _IMAGE, (2, 2), padding=(0, 3, 2, 1)),
    _any_padding("avg", _IMAGE, (2, 3), stride=(1, 1), padding=(2, 0, 1, 4), dilation=(3, 2)),
    _backward("max_pool2d_indices", _TIES, window=(2, 2)),
    _backward("max_pool2d_indices", _TIES, window=(2, 37), stride=(1, 1)),
    _backward(
        "max_pool2d_backward",
        *(Input((1, 2, 3), "float16"), Input((1, 2, 3), "int32", values=[7, 7, 3, 7, 14, 11])),
        size=(3, 6),
        window=(3, 3),
        stride=(2, 2),
        padding=(1, 1, 1, 1),
    ),
    _backward(
        "avg_pool2d_backward",
        Input((2, 2, 4, 9), view="transposed"),
        size=(6, 9),
        window=(3, 5),
        stride=(2, 1),
        padding=(1, 2, 1, 2),
        ceil_mode=True,
        count_include_pad=False,
    ),
]

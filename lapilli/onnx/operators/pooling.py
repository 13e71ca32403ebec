"""The pools, and the local response norm."""

import math
from collections.abc import Sequence
from typing import Any

from lapilli.engine.dtypes import FLOAT32, FLOATS
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import Data, apply, cast
from lapilli.frontend.windows import Window, fully_padded, max_pool_indices, pool, pool_axis
from lapilli.onnx.operators.convolution import (
    AUTO_PADS,
    windows_over,
)
from lapilli.onnx.operators.registry import operator


@operator("MaxPool", choices={**AUTO_PADS, "storage_order": (0, 1)})
def max_pool(
    x: Matrix,
    *,
    storage_order: int = 0,
    outputs: Sequence[bool],
    ceil_mode: int = 0,
    **geometry: Any,
) -> tuple[Matrix, Data | None]:
    windows = windows_over(x, **geometry)
    x = x if x.dtype in FLOATS else cast(x, FLOAT32)  # Float32 holds the 8-bit integers exactly.
    y = pool("max", x, windows, ceil_mode=bool(ceil_mode))
    if not any(outputs[1:]):
        return y, None
    channels = values.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(windows))
    firsts: Data = channels * math.prod(x.shape[2:])
    return y, apply("add", max_pool_indices(x, y, windows, storage_order), firsts)


@operator(
    "AveragePool",
    choices=AUTO_PADS,
    note="`count_include_pad` counts the padding that `ceil_mode` adds only in a dilated window.",
)
def average_pool(
    x: Matrix, *, count_include_pad: int, ceil_mode: int = 0, **geometry: Any
) -> Matrix:
    windows = windows_over(x, **geometry)
    x = cast(x, FLOAT32) if len(windows) > 2 else x
    # PyTorch, whose exports must hold, does not count what ceil_mode adds as padding. ONNX's own
    # test case of a dilated window does, and PyTorch cannot export such a window.
    if count_include_pad and any(window.dilation > 1 for window in windows):
        return pool("avg", x, fully_padded(windows, x, ceil_mode), count_include_pad=True)
    return pool(
        "avg", x, windows, ceil_mode=bool(ceil_mode), count_include_pad=bool(count_include_pad)
    )


@operator("LpPool", choices=AUTO_PADS)
def norm_pool(x: Matrix, *, p: int, ceil_mode: int = 0, **geometry: Any) -> Matrix:
    windows = fully_padded(windows_over(x, **geometry), x, ceil_mode)
    means = pool("avg", _powers(x, p), windows, count_include_pad=True)
    return (means * float(math.prod(window.taps for window in windows))) ** (1 / p)


@operator("GlobalAveragePool")
def global_average_pool(x: Matrix) -> Data:
    return values.reduce("mean", x, range(2, x.ndim), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Matrix) -> Data:
    return values.reduce("max", x, range(2, x.ndim), keepdims=True)


@operator("GlobalLpPool")
def global_norm_pool(x: Matrix, *, p: int) -> Data:
    return apply("power", values.reduce("sum", _powers(x, p), range(2, x.ndim), True), 1 / p)


@operator("LRN")
def local_response_norm(x: Matrix, *, size: int, alpha: float, beta: float, bias: float) -> Matrix:
    x = cast(x, FLOAT32)
    window = Window(size, before=(size - 1) // 2, after=size // 2)
    means = pool_axis("avg", x * x, 1, window, count_include_pad=True)
    return x / (bias + alpha * means) ** beta


def _powers(x: Matrix, p: int) -> Matrix:
    return abs(cast(x, FLOAT32)) ** p

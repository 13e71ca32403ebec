"""The pools, over any number of axes. Each is separable, so further axes go one at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import FLOAT32, FLOATS
from lapilli.engine.matrix import Matrix
from lapilli.onnx import limits, values
from lapilli.onnx.operators.registry import operator
from lapilli.onnx.operators.windows import (
    AUTO_PADS,
    Window,
    auto_padded,
    given_windows,
    keywords_2d,
)
from lapilli.onnx.values import Data, apply, cast

Sizes = Sequence[int] | None


@operator("MaxPool", choices={**AUTO_PADS, "storage_order": (0, 1)})
def max_pool(
    x: Matrix,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    storage_order: int,
    outputs: Sequence[bool],
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    ceil_mode: int = 0,
) -> tuple[Matrix, Data | None]:
    windows = given_windows(x.shape, kernel_shape, strides, dilations, pads)
    windows = auto_padded(windows, x.shape[2:], auto_pad)
    x = x if x.dtype in FLOATS else cast(x, FLOAT32)  # only 8-bit integers, which it holds
    y = _pool("max", x, windows, ceil_mode=bool(ceil_mode))
    return y, _places_of_maxima(x, y, windows, storage_order) if any(outputs[1:]) else None


@operator(
    "AveragePool",
    choices=AUTO_PADS,
    note="`count_include_pad` counts what `ceil_mode` adds only in a dilated window",
)
def average_pool(
    x: Matrix,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    count_include_pad: int,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    ceil_mode: int = 0,
) -> Matrix:
    windows = given_windows(x.shape, kernel_shape, strides, dilations, pads)
    windows = auto_padded(windows, x.shape[2:], auto_pad)
    x = cast(x, FLOAT32) if len(windows) > 2 else x
    # Whether what ceil_mode adds counts as padding: not in PyTorch, whose exports must hold, but it
    # does in ONNX's own case of a dilated window, which PyTorch cannot export.
    if count_include_pad and max(dilations or [1]) > 1:
        return _pool("avg", x, _covered(windows, x, ceil_mode), count_include_pad=True)
    return _pool(
        "avg", x, windows, ceil_mode=bool(ceil_mode), count_include_pad=bool(count_include_pad)
    )


@operator("LpPool", choices=AUTO_PADS)
def norm_pool(
    x: Matrix,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    p: int,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    ceil_mode: int = 0,
) -> Matrix:
    windows = given_windows(x.shape, kernel_shape, strides, dilations, pads)
    windows = _covered(auto_padded(windows, x.shape[2:], auto_pad), x, ceil_mode)
    means = _pool("avg", _powers(x, p), windows, count_include_pad=True)
    return (means * float(math.prod(kernel_shape))) ** (1 / p)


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
    means = _pool_axis("avg", x * x, 1, window, count_include_pad=True)
    return x / (bias + alpha * means) ** beta


def _covered(windows: Sequence[Window], x: Matrix, ceil_mode: int) -> list[Window]:
    """Padded so far that every window counts all its taps."""
    covered = []
    for window, size in zip(windows, x.shape[2:], strict=True):
        end = (window.outputs(size, bool(ceil_mode)) - 1) * window.stride + window.reach
        covered.append(window._replace(after=max(window.after, end - window.before - size)))
    return covered


def _powers(x: Matrix, p: int) -> Matrix:
    sizes: Matrix = apply("absolute", cast(x, FLOAT32))
    return sizes**p


def _pool(kind: str, x: Matrix, windows: Sequence[Window], **options: Any) -> Matrix:
    if len(windows) == 2:
        return _pool_2d(kind, x, *windows, **options)
    for axis, window in enumerate(windows, start=2):
        x = _pool_axis(kind, x, axis, window, **options)
    return x


def _pool_2d(kind: str, x: Matrix, down: Window, across: Window, **options: Any) -> Matrix:
    pool: Any = ops.max_pool2d if kind == "max" else ops.avg_pool2d
    windows, taps = (down, across), (down.taps, across.taps)
    if all(max(window.before, window.after) <= window.taps // 2 for window in windows):
        return pool(x, taps, **(keywords_2d(down, across) | options))  # type: ignore[no-any-return]
    # The ops refuse a padding of more than half the window, so here it is written out.
    covered = _covered(windows, x, options.get("ceil_mode", False))
    sides = [(0, 0), (0, 0), *((window.before, window.after) for window in covered)]
    padded = ops.pad(cast(x, FLOAT32), sides, constant_values=-math.inf if kind == "max" else 0)
    y: Matrix = pool(padded, taps, **(keywords_2d(down, across) | {"padding": 0}))
    for axis, window in enumerate(windows, start=2):
        size = x.shape[axis]
        count = window.outputs(size, options.get("ceil_mode", False))
        y = values.along(y, axis, slice(count))
        if kind == "avg":
            low, high = (
                (-window.before, size + window.after) if options["count_include_pad"] else (0, size)
            )
            counted = ((window.places(count) >= low) & (window.places(count) < high)).sum(1)
            y = y * (window.taps / np.maximum(counted, 1)).reshape(-1, *[1] * (3 - axis))
    return y


def _pool_axis(kind: str, x: Matrix, axis: int, window: Window, **options: Any) -> Matrix:
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if inner == 1:
        y = _pool_2d(kind, x.reshape(outer, 1, 1, x.shape[axis]), Window(), window, **options)
    else:
        y = _pool_2d(kind, x.reshape(outer, 1, x.shape[axis], inner), window, Window(), **options)
    return y.reshape(values.resized(x.shape, axis, y.shape[3 if inner == 1 else 2]))


def _places_of_maxima(x: Matrix, y: Matrix, windows: Sequence[Window], by_columns: int) -> Data:
    """Each window's first greatest element, as an index into all of `x`."""
    sizes, counts = x.shape[2:], y.shape[2:]
    coordinates = []  # for each axis, over [*windows, *taps]
    for axis, (window, size, count) in enumerate(zip(windows, sizes, counts, strict=True)):
        places = window.places(count)
        inside = (places >= 0) & (places < size)
        if not inside.any(1).all():
            raise ShapeError(f"a window of axis {axis + 2} holds only padding, and has no index")
        # A tap in the padding repeats the window's first real one.
        places = np.where(inside, places, np.take_along_axis(places, inside.argmax(1)[:, None], 1))
        shape = [1] * 2 * len(sizes)
        shape[axis], shape[len(sizes) + axis] = places.shape
        coordinates.append(places.reshape(shape))
    limits.check_folded([*counts, *(window.taps for window in windows)])
    planes, area = math.prod(x.shape[:2]), math.prod(sizes)
    read, named = (
        np.asarray(np.ravel_multi_index(coordinates, sizes, order=order)).reshape(
            math.prod(counts), -1
        )
        for order in ("C", "F" if by_columns else "C")
    )
    best = ops.argmax(values.gather(x.reshape(planes, area), read, 1), -1)
    found = values.gather(
        named.ravel(), apply("add", best, np.arange(0, named.size, named.shape[1])), 0
    )
    firsts: Data = values.arange(planes)[:, None] * area
    return values.reshape(apply("add", found, firsts), y.shape)

"""Convolutions and their transposes over any number of axes, on the two-dimensional kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import Array
from lapilli.engine.matrix import Matrix
from lapilli.frontend import extents, values
from lapilli.frontend.windows import Window, keywords_2d


def convolve(
    x: Matrix,
    weight: Matrix,
    bias: Matrix | None,
    windows: Sequence[Window],
    groups: int,
    *,
    transposed: bool,
) -> Matrix:
    if len(windows) == 2:
        keywords: dict[str, Any] = {**keywords_2d(*windows), "groups": groups}
        if transposed:
            return ops.conv_transpose2d(x, weight, bias, **keywords)
        return ops.conv2d(x, weight, bias, round_inputs=x.dtype != weight.dtype, **keywords)
    if len(windows) == 1:
        row = convolve(
            x[:, :, None],
            weight[:, :, None],
            bias,
            [Window(), *windows],
            groups,
            transposed=transposed,
        )
        return row.reshape(*row.shape[:2], row.shape[3])
    # The first axis's taps join the channels, and its outputs join the batch.
    places = _sources(windows[0], x.shape[2], transposed)
    if transposed:
        weight = values.move_axis(weight, 2, 1)
        weight = weight.reshape(weight.shape[0] * weight.shape[1], *weight.shape[2:])
    else:
        weight = weight.reshape(len(weight), weight.shape[1] * weight.shape[2], *weight.shape[3:])
    y = convolve(_unfolded(x, places), weight, bias, windows[1:], groups, transposed=transposed)
    return values.move_axis(y.reshape(len(x), len(places), *y.shape[1:]), 1, 2)


def _sources(window: Window, size: int, transposed: bool) -> Array:
    """`[outputs, taps]`: the input that each tap meets, or `size` where it meets none."""
    cropped = window.spread(size) - window.before - window.after
    count = cropped if transposed else window.outputs(size)
    if count < 1:
        raise ShapeError(f"a window of {window.reach} leaves no output on an axis of {size}")
    if transposed:
        extents.check_folded([count, window.taps])
        spread = (
            np.arange(count)[:, None] + window.before - np.arange(window.taps) * window.dilation
        )
        places = np.where(spread % window.stride, -1, spread // window.stride)
    else:
        places = window.places(count)
    return np.where((places >= 0) & (places < size), places, size)


def _unfolded(x: Matrix, places: Array) -> Matrix:
    zeros = values.full(values.resized(x.shape, 2, 1), 0, x.dtype)
    taps = values.gather(ops.concat([x, values.beside(x, zeros)], 2), places, 2)
    outputs, count = places.shape
    return values.move_axis(taps, 2, 1).reshape(len(x) * outputs, x.shape[1] * count, *x.shape[3:])

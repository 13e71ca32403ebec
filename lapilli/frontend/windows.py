"""Convolutions and pools over any number of spatial axes, built on the two-dimensional ops."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import Data, apply, cast


class Window(NamedTuple):
    """A sliding window along one spatial axis. The defaults leave the axis as it is."""

    taps: int = 1  # the kernel's size
    stride: int = 1
    dilation: int = 1
    before: int = 0  # the padding
    after: int = 0

    @property
    def reach(self) -> int:
        """The length that one window covers."""
        return (self.taps - 1) * self.dilation + 1

    def outputs(self, size: int, ceil_mode: bool = False) -> int:
        room = self.before + size + self.after - self.reach
        if not ceil_mode:
            return room // self.stride + 1
        last = ceil_div(room, self.stride)
        return last + (last * self.stride < self.before + size)  # No window starts past the input.

    def span(self, count: int) -> int:
        """Return the length that `count` windows cover together."""
        return (count - 1) * self.stride + self.reach

    def coordinates(self, count: int) -> Array:
        """Return the input coordinate of each tap as `[count, taps]`. Some lie in the padding."""
        values.check_folded([count, self.taps])
        starts = np.arange(count)[:, None] * self.stride - self.before
        return np.asarray(starts + np.arange(self.taps) * self.dilation)

    def divisors(self, count: int, size: int, count_include_pad: bool) -> Array:
        """Return the number of taps that an average counts, for each of `count` windows."""
        low, high = (-self.before, size + self.after) if count_include_pad else (0, size)
        coordinates = self.coordinates(count)
        return np.asarray(((coordinates >= low) & (coordinates < high)).sum(1))


def _keywords_2d(down: Window, across: Window) -> dict[str, Any]:
    return {
        "stride": (down.stride, across.stride),
        "dilation": (down.dilation, across.dilation),
        "padding": (down.before, across.before, down.after, across.after),
    }


def convolve(
    x: Matrix,
    weight: Matrix,
    bias: Matrix | None,
    windows: Sequence[Window],
    groups: int,
    *,
    transposed: bool = False,
) -> Matrix:
    if len(windows) == 2:
        keywords: dict[str, Any] = {**_keywords_2d(*windows), "groups": groups}
        if transposed:
            return ops.conv_transpose2d(x, weight, bias, **keywords)
        return ops.conv2d(x, weight, bias, round_inputs=x.dtype != weight.dtype, **keywords)
    if len(windows) == 1:
        x, weight, windows = x[:, :, None], weight[:, :, None], [Window(), *windows]
        row = convolve(x, weight, bias, windows, groups, transposed=transposed)
        return row.reshape(*row.shape[:2], row.shape[3])
    # The first axis is unfolded: its taps join the channels, and its outputs join the batch.
    sources = _tap_sources(windows[0], x.shape[2], transposed)
    outputs, taps = sources.shape
    zeros = values.beside(x, values.full(values.resized(x.shape, 2, 1), 0, x.dtype))
    unfolded = values.move_axis(values.gather(ops.concat([x, zeros], 2), sources, 2), 2, 1)
    unfolded = unfolded.reshape(len(x) * outputs, x.shape[1] * taps, *x.shape[3:])
    if transposed:
        weight = values.move_axis(weight, 2, 1)
        weight = weight.reshape(weight.shape[0] * weight.shape[1], *weight.shape[2:])
    else:
        weight = weight.reshape(len(weight), weight.shape[1] * weight.shape[2], *weight.shape[3:])
    y = convolve(unfolded, weight, bias, windows[1:], groups, transposed=transposed)
    return values.move_axis(y.reshape(len(x), outputs, *y.shape[1:]), 1, 2)


def _tap_sources(window: Window, size: int, transposed: bool) -> Array:
    """Return `[outputs, taps]`: the input that each tap reads, or `size` where it reads none."""
    count = window.span(size) - window.before - window.after if transposed else window.outputs(size)
    if count < 1:
        raise ShapeError(f"a window of {window.reach} leaves no output on an axis of {size}")
    if transposed:
        offsets = Window(window.taps, 1, -window.dilation, -window.before).coordinates(count)
        sources = np.where(offsets % window.stride, -1, offsets // window.stride)
    else:
        sources = window.coordinates(count)
    return np.where((sources >= 0) & (sources < size), sources, size)


def fully_padded(windows: Sequence[Window], x: Matrix, ceil_mode: int) -> list[Window]:
    """Turn what `ceil_mode` adds into padding, so that every window has all its taps."""
    padded = []
    for window, size in zip(windows, x.shape[2:], strict=True):
        end = window.span(window.outputs(size, bool(ceil_mode)))
        padded.append(window._replace(after=max(window.after, end - window.before - size)))
    return padded


def pool(kind: str, x: Matrix, windows: Sequence[Window], **options: Any) -> Matrix:
    """Pool by "max" or "avg". Both are separable, so other ranks than two go an axis at a time.

    The last axis goes first, so that the first of equal maxima gets the gradient.
    """
    if len(windows) == 2:
        return _pool_2d(kind, x, *windows, **options)
    for axis, window in reversed(list(enumerate(windows, start=2))):
        x = pool_axis(kind, x, axis, window, **options)
    return x


def _pool_2d(kind: str, x: Matrix, down: Window, across: Window, **options: Any) -> Matrix:
    op: Any = ops.max_pool2d if kind == "max" else ops.avg_pool2d
    windows, taps = (down, across), (down.taps, across.taps)
    if all(max(window.before, window.after) <= window.taps // 2 for window in windows):
        return op(x, taps, **(_keywords_2d(down, across) | options))  # type: ignore[no-any-return]
    # The ops refuse a padding of more than half the window, so the input is padded here.
    ceil_mode = options.get("ceil_mode", False)
    sides = [(0, 0), (0, 0), *((w.before, w.after) for w in fully_padded(windows, x, ceil_mode))]
    padded = ops.pad(cast(x, FLOAT32), sides, constant_values=-math.inf if kind == "max" else 0)
    y: Matrix = op(padded, taps, **(_keywords_2d(down, across) | {"padding": 0}))
    for axis, window in enumerate(windows, start=2):
        count = window.outputs(x.shape[axis], ceil_mode)
        y = values.along(y, axis, slice(count))
        if kind == "avg":
            divisors = window.divisors(count, x.shape[axis], options["count_include_pad"])
            y = y * (window.taps / np.maximum(divisors, 1)).reshape(-1, *[1] * (3 - axis))
    return y


def pool_axis(kind: str, x: Matrix, axis: int, window: Window, **options: Any) -> Matrix:
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if inner == 1:
        y = _pool_2d(kind, x.reshape(outer, 1, 1, x.shape[axis]), Window(), window, **options)
    else:
        y = _pool_2d(kind, x.reshape(outer, 1, x.shape[axis], inner), window, Window(), **options)
    return y.reshape(values.resized(x.shape, axis, y.shape[3 if inner == 1 else 2]))


def max_pool_indices(x: Matrix, y: Matrix, windows: Sequence[Window], column_major: int) -> Data:
    """Return the flat index, within its channel, of each window's first greatest element."""
    sizes, counts = x.shape[2:], y.shape[2:]
    coordinates = []  # for each axis, broadcast over [*windows, *taps]
    for axis, (window, size, count) in enumerate(zip(windows, sizes, counts, strict=True)):
        taps = window.coordinates(count)
        inside = (taps >= 0) & (taps < size)
        if not inside.any(1).all():
            raise ShapeError(f"a window of axis {axis + 2} holds only padding, and has no index")
        # A tap in the padding repeats the window's first real one.
        taps = np.where(inside, taps, np.take_along_axis(taps, inside.argmax(1)[:, None], 1))
        shape = [1] * 2 * len(sizes)
        shape[axis], shape[len(sizes) + axis] = taps.shape
        coordinates.append(taps.reshape(shape))
    values.check_folded([*counts, *(window.taps for window in windows)])

    def flat_indices(order: Any) -> Array:
        indices = np.ravel_multi_index(coordinates, sizes, order=order)
        return np.reshape(indices, (math.prod(counts), -1))

    planes = x.reshape(math.prod(x.shape[:2]), math.prod(sizes))
    best_tap = ops.argmax(values.gather(planes, flat_indices("C"), 1), -1)
    reported = flat_indices("F" if column_major else "C")
    best = apply("add", best_tap, np.arange(0, reported.size, reported.shape[1]))
    return values.reshape(values.gather(reported.ravel(), best, 0), y.shape)

"""The pools, over any number of axes. Each is separable, so further axes go one at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import FLOAT32
from lapilli.engine.matrix import Matrix
from lapilli.frontend import extents, values
from lapilli.frontend.values import Data, apply, cast
from lapilli.frontend.windows import Window, keywords_2d


def covered(windows: Sequence[Window], x: Matrix, ceil_mode: int) -> list[Window]:
    """Padded so far that every window counts all its taps."""
    found = []
    for window, size in zip(windows, x.shape[2:], strict=True):
        end = window.spread(window.outputs(size, bool(ceil_mode)))
        found.append(window._replace(after=max(window.after, end - window.before - size)))
    return found


def pool(kind: str, x: Matrix, windows: Sequence[Window], **options: Any) -> Matrix:
    if len(windows) == 2:
        return _pool_2d(kind, x, *windows, **options)
    for axis, window in enumerate(windows, start=2):
        x = pool_axis(kind, x, axis, window, **options)
    return x


def _pool_2d(kind: str, x: Matrix, down: Window, across: Window, **options: Any) -> Matrix:
    op: Any = ops.max_pool2d if kind == "max" else ops.avg_pool2d
    windows, taps = (down, across), (down.taps, across.taps)
    if all(max(window.before, window.after) <= window.taps // 2 for window in windows):
        return op(x, taps, **(keywords_2d(down, across) | options))  # type: ignore[no-any-return]
    # The ops refuse a padding of more than half the window, so here it is written out.
    whole = covered(windows, x, options.get("ceil_mode", False))
    sides = [(0, 0), (0, 0), *((window.before, window.after) for window in whole)]
    padded = ops.pad(cast(x, FLOAT32), sides, constant_values=-math.inf if kind == "max" else 0)
    y: Matrix = op(padded, taps, **(keywords_2d(down, across) | {"padding": 0}))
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


def pool_axis(kind: str, x: Matrix, axis: int, window: Window, **options: Any) -> Matrix:
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if inner == 1:
        y = _pool_2d(kind, x.reshape(outer, 1, 1, x.shape[axis]), Window(), window, **options)
    else:
        y = _pool_2d(kind, x.reshape(outer, 1, x.shape[axis], inner), window, Window(), **options)
    return y.reshape(values.resized(x.shape, axis, y.shape[3 if inner == 1 else 2]))


def places_of_maxima(x: Matrix, y: Matrix, windows: Sequence[Window], by_columns: int) -> Data:
    """Each window's first greatest element, as an index into its own channel."""
    lengths, counts = x.shape[2:], y.shape[2:]
    coordinates = []  # for each axis, over [*windows, *taps]
    for axis, (window, size, count) in enumerate(zip(windows, lengths, counts, strict=True)):
        places = window.places(count)
        inside = (places >= 0) & (places < size)
        if not inside.any(1).all():
            raise ShapeError(f"a window of axis {axis + 2} holds only padding, and has no index")
        # A tap in the padding repeats the window's first real one.
        places = np.where(inside, places, np.take_along_axis(places, inside.argmax(1)[:, None], 1))
        shape = [1] * 2 * len(lengths)
        shape[axis], shape[len(lengths) + axis] = places.shape
        coordinates.append(places.reshape(shape))
    extents.check_folded([*counts, *(window.taps for window in windows)])
    planes, area = math.prod(x.shape[:2]), math.prod(lengths)
    read, named = (
        np.asarray(np.ravel_multi_index(coordinates, lengths, order=order)).reshape(
            math.prod(counts), -1
        )
        for order in ("C", "F" if by_columns else "C")
    )
    best = ops.argmax(values.gather(x.reshape(planes, area), read, 1), -1)
    found = values.gather(
        named.ravel(), apply("add", best, np.arange(0, named.size, named.shape[1])), 0
    )
    return values.reshape(found, y.shape)

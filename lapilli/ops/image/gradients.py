"""The gradient rules of resizing and of `grid_sample`."""

from functools import partial
from typing import Any

import numpy as np

from lapilli import ops
from lapilli.engine.dtypes import FLOAT32, INT32
from lapilli.engine.matrix import Matrix
from lapilli.ops.differentiation import Backward, Gradients, gradient, widened
from lapilli.ops.image.interpolate import (
    Axis,
    Filter,
    axes_of,
    filter_of,
    nearest_pixels,
    resampling,
    taps_of,
)

_ELEMENTS_AT_ONCE = 2**23  # of the taps' shares, unless one tap of each output is more


@gradient("interpolate")
def _interpolate(call: Backward, **attributes: Any) -> Gradients:
    grad = call.grad
    for place, axis in enumerate(axes_of(call.inputs[0].shape, **attributes), 2):
        if axis != Axis(axis.size, axis.size):
            grad = _spread_back(grad, place, axis, filter_of(**attributes))
    return [grad]


@gradient("resample")
def _resample(call: Backward, **attributes: Any) -> Gradients:
    axis, filter = resampling(call.inputs[0].shape, **attributes)
    return [_spread_back(call.grad, attributes["axis"], axis, filter)] if call.grad.size else []


def _spread_back(grad: Matrix, place: int, axis: Axis, filter: Filter) -> Matrix:
    """Share each output's gradient out among its taps' pixels, which depend on shapes alone."""
    before, after = grad.shape[:place], grad.shape[place + 1 :]
    total: Matrix = grad.engine.zeros((*before, axis.size, *after))
    if axis.taps == 1:
        return ops.scatter_add(total, nearest_pixels(axis), grad, place)
    pixels, weights = (table.T for table in taps_of(axis, filter))
    weights = weights.astype(FLOAT32).reshape(*weights.shape, *[1] * len(after))
    at_once = max(_ELEMENTS_AT_ONCE // max(grad.size, 1), 1)
    for first in range(0, axis.taps, at_once):
        taps = slice(first, first + at_once)
        shares = ops.expand_dims(widened(grad), place) * weights[taps]
        total = ops.scatter_add(total, pixels[taps], shares, place)
    return total


@gradient("grid_sample")
def _grid_sample(call: Backward, *, mode: str, **edges: Any) -> Gradients:
    if not call.grad.size:
        return []
    if mode == "nearest":
        return call.through(partial(_nearest, **edges))
    return call.through(partial(_filtered, is_cubic=mode == "bicubic", **edges))


def _pixels_at(x: Matrix, lines: Matrix, columns: Matrix) -> Matrix:
    """Return x's channels at whole coordinates `[N, ...]` as a last axis. Outside, they are 0."""
    images, channels, height, width = x.shape
    inside = (lines >= 0) & (lines < height) & (columns >= 0) & (columns < width)
    image = x.engine.arange(images).reshape(-1, *[1] * (inside.ndim - 1))
    rows = (image * height + lines.astype(INT32)) * width + columns.astype(INT32)
    table = widened(x).transpose(0, 2, 3, 1).reshape(-1, channels)
    return ops.where(inside[..., None], ops.take(table, ops.where(inside, rows, 0), 0), 0)


def _nearest(x: Matrix, grid: Matrix, **edges: Any) -> Matrix:
    """The op itself samples the pixels' coordinates, so that ties fall as they did."""
    lines, columns = np.indices(x.shape[2:], FLOAT32) + 1  # The padding's zeros then give -1.
    coordinates = ops.broadcast_to(x.engine.matrix([lines, columns]), (len(x), 2, *x.shape[2:]))
    chosen = ops.floor(ops.grid_sample(coordinates, grid, "nearest", **edges)) - 1
    return _pixels_at(x, chosen[:, 0], chosen[:, 1]).transpose(0, 3, 1, 2).astype(x.dtype)


def _filtered(x: Matrix, grid: Matrix, *, is_cubic: bool, **edges: Any) -> Matrix:
    """Compute `grid_sample` from other ops, with the slopes that PyTorch has at its kinks."""
    places = widened(grid)
    lines, down = _taps(places[..., 1], x.shape[2], is_cubic, **edges)
    columns, across = _taps(places[..., 0], x.shape[3], is_cubic, **edges)
    pixels = _pixels_at(x, lines[..., :, None], columns[..., None, :])
    weights = down[..., :, None] * across[..., None, :]
    return (pixels * weights[..., None]).sum((3, 4)).transpose(0, 3, 1, 2).astype(x.dtype)


def _taps(
    places: Matrix, size: int, is_cubic: bool, *, padding_mode: str, align_corners: bool
) -> tuple[Matrix, Matrix]:
    """Return the coordinates and the weights of each place's taps on one axis, as a last axis."""
    unit = (places[..., None] + 1) * 0.5
    centre = unit * (size - 1) if align_corners else unit * size - 0.5
    padded = partial(_padded, size=size, padding_mode=padding_mode, align_corners=align_corners)
    # A cubic pads each of its taps, and the linear filter pads the place itself.
    centre = centre if is_cubic else padded(centre)
    below = ops.floor(centre)
    t = centre - below
    if not is_cubic:
        return below + places.engine.arange(2), ops.concat([1 - t, t], -1)
    weights = [_outer_cubic(1 + t), _inner_cubic(t), _inner_cubic(1 - t), _outer_cubic(2 - t)]
    return padded(below + places.engine.arange(-1, 3)), ops.concat(weights, -1)


def _inner_cubic(distance: Matrix) -> Matrix:
    """Keys's cubic with a = -0.75, up to a distance of 1."""
    return (1.25 * distance - 2.25) * distance * distance + 1


def _outer_cubic(distance: Matrix) -> Matrix:
    return -0.75 * (distance - 1) * (distance - 2) * (distance - 2)


def _padded(at: Matrix, size: int, padding_mode: str, align_corners: bool) -> Matrix:
    """Move coordinates into the image. One that lands on its edge, or beyond it, has no slope."""
    if padding_mode == "zeros":
        return at
    if padding_mode == "reflection":
        edge = 0.0 if align_corners else 0.5
        span = max(size - 1 + 2 * edge, 1)
        far = at + edge
        at = abs(far - 2 * span * ops.floor(far / (2 * span) + 0.5)) - edge
    return ops.where(at <= 0, 0, ops.where(at >= size - 1, size - 1, at))

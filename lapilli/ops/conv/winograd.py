"""3 x 3 convolution by Winograd's F(4, 3) or F(2, 3), with 4 or 2.25 times fewer multiplications.

Tiles of the image and the filters are taken to 6 x 6 or 4 x 4 points, where the convolution is one
matrix product for each point. Its rounding errors are not those of the plain sum, so it declares
its tile as the arithmetic `winograd`, for which the contract has a bound.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.contract import UNIT
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.layout import Layout, Shape
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops import bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.linear.epilogue import Epilogue
from lapilli.ops.linear.gemm import gemm
from lapilli.ops.linear.tiling import Product
from lapilli.ops.overrides import Overridable

IMAGE = Kernel("winograd/image", "conv/winograd_image.comp")
FILTERS = Kernel("winograd/filters", "conv/winograd_filters.comp")
RESULT = Kernel("winograd/result", "conv/winograd_result.comp")
# The points of each tile size, besides infinity. These err less than the usual 0, ±1 and ±2.
POINTS = {4: (0, 0.625, -0.625, 1.5, -1.5), 2: (0, 1, -1)}
BOUND = "(channels / 2 + 32) * 2^-24 times the same algorithm on magnitudes, if that is more"
_TRANSFORM_ROUNDINGS = 24
_SKEW = 16  # elements between two points' matrices, which would else compete for a cache's sets


class Arrangement(NamedTuple):
    least_channels: int  # from which it pays
    least_tiles: int
    band_bytes: int  # of points at once, for the caches
    along_channels: bool  # whether the points are contiguous along the channels, or the tiles


@Overridable
def arrangement(b: Builder, y: Layout) -> Arrangement:
    return Arrangement(64, 32, 2**25, along_channels=not y.is_contiguous)


@Overridable
def filter_block(b: Builder, tiles: int, filters: int, channels: int) -> int:
    """How many filters lie interleaved, in the order of reading; 0 keeps each in a row."""
    return 0


@Overridable
def multiply(b: Builder, inputs: Layout, filters: Layout, sums: Layout) -> None:
    if sums.strides[-1] == 1:
        gemm(b, Product(inputs, filters, sums))
    else:
        gemm(b, Product(filters, inputs, sums.move_last(2)))


def tile_for(b: Builder, x: Layout, weight: Layout, y: Layout) -> int:
    """For a dense convolution with stride 1: the tile that is asked for or that pays, else 0."""
    (filters, channels, *window), (images, _, height, width) = weight.shape, y.shape
    possible = "winograd" in b.target.features and x.dtype == weight.dtype == FLOAT32
    # A tile that is not finite is summed term by term, in up to 32 iterations for each channel.
    if not possible or window != [3, 3] or 32 * channels > b.target.loop_cap:
        return 0
    asked, least = b.asked("winograd"), arrangement(b, y)
    for tile in POINTS:
        points, tiles = (tile + 2) ** 2, images * ceil_div(height, tile) * ceil_div(width, tile)
        fits = (
            4 * points * (filters * aligned(channels, 4) + _SKEW) <= b.target.limits.storage_range
        )
        large = min(filters, channels) >= least.least_channels and tiles >= least.least_tiles
        pays = large and points * tiles <= 0.6 * 9 * images * height * width
        if fits and (asked == str(tile) if asked else pays):
            return tile
    return 0


def _matrices(tile: int) -> tuple[Array, Array, Array]:
    """The transforms of the image, of a filter and of the products."""
    points = np.array(POINTS[tile], np.float64)
    others = [np.delete(points, index) for index in range(len(points))]
    image = [*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(points)[::-1]]
    divisors = np.prod(points[:, None] - others, axis=1, keepdims=True)
    taps = np.vstack([np.vander(points, 3, increasing=True) / divisors, np.eye(3)[-1]])
    products = np.vstack([np.vander(points, tile, increasing=True), np.eye(tile)[-1]])
    return np.array(image), taps, products.T


def error(padded: Array, weight: Array, tile: int) -> Array:
    """The error bound: the same algorithm on magnitudes, times the roundings along any one path."""
    sizes = _on_magnitudes(padded, weight, tile)
    summed = bounds.sum_error(weight.shape[1], sizes)
    return np.asarray(summed + _TRANSFORM_ROUNDINGS * UNIT * sizes)


def typical_error(padded: Array, weight: Array, tile: int, of_plain_sums: Array | float) -> Array:
    """The transforms round a few times, and the last one multiplies the sums' errors by up to 8."""
    return np.asarray(8 * of_plain_sums + 4 * UNIT * _on_magnitudes(padded, weight, tile))


def _on_magnitudes(padded: Array, weight: Array, tile: int) -> Array:
    def magnitudes(array: Array) -> Array:
        return np.nan_to_num(np.abs(bounds.wide(array)), nan=0, posinf=0)

    image, taps, products = map(np.abs, _matrices(tile))
    height, width = (size - 2 for size in padded.shape[2:])
    whole = np.pad(magnitudes(padded), [(0, 0), (0, 0), (0, -height % tile), (0, -width % tile)])
    tiles = np.lib.stride_tricks.sliding_window_view(whole, image.shape, axis=(2, 3))  # type: ignore[call-overload,unused-ignore]
    left = (image @ tiles[:, :, ::tile, ::tile] @ image.T).transpose(4, 5, 0, 2, 3, 1)
    right = (taps @ magnitudes(weight) @ taps.T).transpose(2, 3, 1, 0)
    sums = np.ascontiguousarray(left).reshape(*image.shape, -1, weight.shape[1]) @ right.copy()
    sums = sums.reshape(*left.shape[:-1], -1).transpose(2, 5, 3, 4, 0, 1)
    sizes = (products @ sums @ products.T).swapaxes(3, 4)
    return np.asarray(
        sizes.reshape(*sizes.shape[:2], aligned(height, tile), -1)[..., :height, :width]
    )


def lower(
    b: Builder, x: Layout, weight: Layout, y: Layout, epilogue: Epilogue, corner: Shape, tile: int
) -> None:
    """`corner` is the padding above and to the left. The residual has y's strides."""
    b.declare(winograd=tile)
    (images, filters, height, width), channels = y.shape, x.shape[1]
    down, across = ceil_div(height, tile), ceil_div(width, tile)
    count, size = images * down * across, b.group_size(128)
    taps = _taps(b, weight)
    arranged = arrangement(b, y)
    band = _band(arranged, count, 4 * (tile + 2) ** 2 * (channels + filters))
    packed = _filters(b, weight, taps, tile, band)
    inputs, products = (_points(b, arranged, tile, band, depth) for depth in (channels, filters))
    # The rows of a tile of 2 are no quads, whatever their alignment, so they are bound as strided.
    apart = 1 if y.is_contiguous else 3
    results = epilogue.results_along(y, apart if tile == 2 else 3)

    push = {"tiles_across": across, "tiles_down": down, "depth": channels}
    push |= {"out_height": height, "out_width": width}
    push |= dict(zip(("height", "width", "pad_top", "pad_left"), x.shape[2:] + corner, strict=True))
    push |= dict(zip(("x_image", "x_channel", "x_line", "x_step"), x.strides, strict=True))
    push |= dict(zip(("y_image", "y_channel", "y_line", "y_step"), y.strides, strict=True))

    def transform(
        kernel: Kernel, points: Layout, first: int, more: dict[str, Layout | None], **constants: int
    ) -> None:
        steps = ("point_step", "tile_step", "channel_step")
        own = dict(zip(steps, points.strides[:1] + points.strides[2:], strict=True))
        own |= {"first_tile": first, "tiles": points.shape[2], "channels": points.shape[3]}
        # The two kernels share one push block.
        own |= {f"{name}_offset": 0 for name in ("weight", *results) if name not in more}
        groups = ceil_div(math.prod(points.shape[2:]), size)
        constants |= {"GROUP_SIZE": size, "TILE": tile}
        b.dispatch(kernel, groups, {"x": x, "points": points, **more}, push | own, constants)

    for first in range(0, count, band):
        left, sums = (view.narrow(2, 0, min(band, count - first)) for view in (inputs, products))
        transform(IMAGE, left, first, {})
        multiply(b, left, packed, sums)
        transform(RESULT, sums, first, {"weight": taps, **results}, **epilogue.constants(False))


def _band(arranged: Arrangement, tiles: int, tile_bytes: int) -> int:
    """How many tiles go at once: few enough for the caches, and enough to reuse the filters."""
    return ceil_div(tiles, ceil_div(tiles, max(64, arranged.band_bytes // tile_bytes)))


def _points(b: Builder, arranged: Arrangement, tile: int, tiles: int, channels: int) -> Layout:
    """Scratch [points, 1, tiles, channels], contiguous along the axis that suits the device."""
    along_channels = arranged.along_channels
    rows, columns = (tiles, channels) if along_channels else (channels, tiles)
    view = _skewed(b.temporary(_room(tile, rows, columns)), rows, columns)
    return view if along_channels else view.move_last(2)


def _taps(b: Builder, weight: Layout) -> Layout:
    """The weight as a vector: of a strided view, a copy that is kept from call to call."""
    if not weight.is_contiguous:
        fill = functools.partial(strided.copy, b, weight)
        weight = b.packed("contiguous", [weight], weight.shape, weight.dtype, fill)
    return weight.view(weight.size)


def _filters(b: Builder, weight: Layout, taps: Layout, tile: int, tiles: int) -> Layout:
    """[points, blocks, filters, channels], kept from call to call."""
    filters, channels = weight.shape[:2]
    block = filter_block(b, tiles, filters, channels)

    def arranged(room: Layout) -> Layout:
        if not block:
            return _skewed(room, filters, channels)
        shape = (room.shape[0], filters // block, block, channels)
        return room._replace(shape=shape, strides=(room.strides[0], block * channels, 1, block))

    def fill(room: Layout) -> None:
        points, size = arranged(room), b.group_size()
        steps = ("point_step", "block_step", "filter_step", "channel_step")
        push = {"filters": filters, "block": points.shape[2], "channels": channels}
        push |= dict(zip(steps, points.strides, strict=True))
        buffers, constants = {"weight": taps, "points": room}, {"GROUP_SIZE": size, "TILE": tile}
        b.dispatch(FILTERS, ceil_div(filters * channels, size), buffers, push, constants)

    tag = ("winograd", filters, block)
    return arranged(b.packed(tag, [weight], _room(tile, filters, channels), FLOAT32, fill))


def _room(tile: int, rows: int, columns: int) -> Shape:
    return (tile + 2) ** 2, rows * aligned(columns, 4) + _SKEW


def _skewed(room: Layout, rows: int, columns: int) -> Layout:
    strides = (room.strides[0], 0, aligned(columns, 4), 1)
    return room._replace(shape=(room.shape[0], 1, rows, columns), strides=strides)

"""3 x 3 convolution by Winograd's F(4, 3) or F(2, 3), with 4 or 2.25 times fewer multiplications.

Tiles of the image and the filters are taken to 6 x 6 or 4 x 4 points, where the convolution is one
matrix product for each point. Its rounding errors are not those of the plain sum, so a call says in
its `winograd` attribute which tile it uses, and its contract has the matching bound.
"""

import functools
import math

import numpy as np

from lapilli.engine.bindings.device import Device
from lapilli.engine.contract import UNIT
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.layout import Layout, Shape
from lapilli.engine.lowering.builder import Builder, aligned
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops import bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.linear.epilogue import Epilogue
from lapilli.ops.linear.gemm import gemm
from lapilli.ops.software import strips

IMAGE = Kernel("winograd/image", "conv/winograd_image.comp")
FILTERS = Kernel("winograd/filters", "conv/winograd_filters.comp")
RESULT = Kernel("winograd/result", "conv/winograd_result.comp")
# The points of each tile size, besides infinity. These err less than the usual 0, ±1 and ±2.
POINTS = {4: (0, 0.625, -0.625, 1.5, -1.5), 2: (0, 1, -1)}
_MOST_CHANNELS = 2048  # lavapipe ends a shader's loops after 65,535 rounds in all
BOUND = "(channels / 2 + 32) * 2^-24 times the same algorithm on magnitudes, if that is more"
_TRANSFORM_ROUNDINGS = 24
_BLOCK = 32  # filters that a software driver takes at once
_SKEW = 16  # elements between two points' matrices, which would else compete for a cache's sets


def can_take(weight: Shape) -> bool:
    return weight[2:] == (3, 3) and weight[1] <= _MOST_CHANNELS


def tile_for(device: Device, weight: Shape, y: Shape) -> int:
    """The tile that pays for a dense float32 convolution with stride 1, or 0 if none does."""
    (filters, channels, _, _), (images, _, height, width) = weight, y
    least_channels, least_tiles = (32, 16) if device.is_software else (64, 32)
    wide = least_channels <= min(filters, channels)
    if "winograd" not in device.features or not can_take(weight) or not wide:
        return 0
    for tile in POINTS:
        points, tiles = (tile + 2) ** 2, images * -(-height // tile) * -(-width // tile)
        fits = 4 * points * (filters * aligned(channels, 4) + _SKEW) <= device.limits.storage_range
        if fits and tiles >= least_tiles and points * tiles <= 0.6 * 9 * images * height * width:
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
    sizes = sizes.reshape(*sizes.shape[:2], aligned(height, tile), -1)[..., :height, :width]
    return np.asarray(
        bounds.sum_error(weight.shape[1], sizes) + _TRANSFORM_ROUNDINGS * UNIT * sizes
    )


def lower(
    b: Builder, x: Layout, weight: Layout, y: Layout, epilogue: Epilogue, corner: Shape, tile: int
) -> None:
    """`corner` is the padding above and to the left."""
    (images, filters, height, width), channels = y.shape, x.shape[1]
    down, across = -(-height // tile), -(-width // tile)
    count, size = images * down * across, b.group_size(128)
    taps = _taps(b, weight)
    band = _band(b.device, count, 4 * (tile + 2) ** 2 * (channels + filters))
    packed = _filters(b, weight, taps, tile, band)
    inputs, products = (_points(b, tile, band, depth) for depth in (channels, filters))
    epilogue = epilogue.contiguous(b).like(y, y.offset)
    # The rows of a tile of 2 are no quads, whatever their alignment, so they are bound as strided.
    results = epilogue.results_along(y, 1 if tile == 2 else 3)

    push = {"tiles_across": across, "tiles_down": down, "depth": channels}
    push |= {"out_height": height, "out_width": width}
    push |= dict(zip(("height", "width", "pad_top", "pad_left"), x.shape[2:] + corner, strict=True))
    push |= dict(zip(("x_image", "x_channel", "x_line", "x_step"), x.strides, strict=True))

    def transform(
        kernel: Kernel, points: Layout, first: int, more: dict[str, Layout | None], **constants: int
    ) -> None:
        steps = ("point_step", "tile_step", "channel_step")
        own = dict(zip(steps, points.strides[:1] + points.strides[2:], strict=True))
        own |= {"first_tile": first, "tiles": points.shape[2], "channels": points.shape[3]}
        groups = -(-math.prod(points.shape[2:]) // size)
        constants |= {"GROUP_SIZE": size, "TILE": tile}
        b.dispatch(kernel, groups, {"x": x, "points": points, **more}, push | own, constants)

    for first in range(0, count, band):
        left, sums = (view.narrow(2, 0, min(band, count - first)) for view in (inputs, products))
        transform(IMAGE, left, first, {})
        if b.device.is_software:
            points, blocks, block, _ = packed.shape
            split = sums.view(points, sums.shape[2], blocks, block).permute((0, 2, 1, 3))
            gemm(b, left.broadcast_to((points, blocks, *left.shape[2:])), packed, split)
        else:
            gemm(b, packed, left, sums.move_last(2))
        transform(RESULT, sums, first, {"weight": taps, **results}, **epilogue.constants(False))


def _band(device: Device, tiles: int, tile_bytes: int) -> int:
    """How many tiles go at once: few enough for the caches, and enough to reuse the filters."""
    budget = 2**21 if device.is_software else 2**25
    return -(-tiles // -(-tiles // max(64, budget // tile_bytes)))


def _points(b: Builder, tile: int, tiles: int, channels: int) -> Layout:
    """Scratch [points, 1, tiles, channels], contiguous along the axis that suits the device."""
    along_channels = b.device.is_software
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
    """[points, blocks, filters, channels], kept from call to call.

    They lie in the order of reading for the GEMM in strips, and wherever a processor has so few
    tiles that it waits for the filters.
    """
    filters, channels = weight.shape[:2]
    forms = strips.tilings(b.device, tiles, filters, channels)
    block = forms[0].columns if forms else _BLOCK
    streamed = b.device.is_software and (bool(forms) or tiles < 32) and filters % block == 0

    def arranged(room: Layout) -> Layout:
        if not streamed:
            return _skewed(room, filters, channels)
        shape = (room.shape[0], filters // block, block, channels)
        return room._replace(shape=shape, strides=(room.strides[0], block * channels, 1, block))

    def fill(room: Layout) -> None:
        points, size = arranged(room), b.group_size()
        steps = ("point_step", "block_step", "filter_step", "channel_step")
        push = {"filters": filters, "block": points.shape[2], "channels": channels}
        push |= dict(zip(steps, points.strides, strict=True))
        buffers, constants = {"weight": taps, "points": room}, {"GROUP_SIZE": size, "TILE": tile}
        b.dispatch(FILTERS, -(-filters * channels // size), buffers, push, constants)

    tag = ("winograd", filters, streamed and block)
    return arranged(b.packed(tag, [weight], _room(tile, filters, channels), FLOAT32, fill))


def _room(tile: int, rows: int, columns: int) -> Shape:
    return (tile + 2) ** 2, rows * aligned(columns, 4) + _SKEW


def _skewed(room: Layout, rows: int, columns: int) -> Layout:
    strides = (room.strides[0], 0, aligned(columns, 4), 1)
    return room._replace(shape=(room.shape[0], 1, rows, columns), strides=strides)

"""Convolution by the GEMM in strips: the filters are its strips, and the output pixels its rows.

The image is first copied with its channels last and its padding in place. Each line of a window is
then one contiguous run, and the kernel has no edges to mind.
"""

import itertools
import math

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.layout import Layout, Shape
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops.bounds import LONGEST_CHAIN
from lapilli.ops.conv import backward, implicit
from lapilli.ops.conv.implicit import Convolution
from lapilli.ops.software import strips

PIXELS = Kernel("convolution/pixels", "software/conv_pixels.comp")
_CHANNELS_AT_ONCE = 64  # as in pixels.comp
_DEPTHS = (32, 24, 16)


@backward.block_elements.on_processors
def _block_elements(b: Builder) -> int:
    """The GEMM should find its operands in the cache."""
    return 2**20


@backward.depthwise_group_size.on_processors
def _depthwise_group_size(b: Builder) -> int:
    """Each invocation leaves sums to be merged, so a workgroup is one subgroup."""
    return b.target.limits.subgroup_size


@implicit.under_windows.on_processors
def _under_windows(b: Builder, conv: Convolution) -> None:
    # A GPU's trace may ask for its own way, or for a result with its channels last.
    if not conv.y.is_contiguous or (b.asked("gemm") or "").startswith(("tiled", "cooperative")):
        implicit.under_windows.usual(b, conv)
    elif not _in_strips(b, conv):
        _gathered(b, conv)


def _gathered(b: Builder, conv: Convolution) -> None:
    """The GEMM finds each pixel where it lies."""
    pixels, (_, _, channels, *window) = conv.pixels, conv.weight.shape
    padded = channels if window == [1, 1] else aligned(channels, 4)
    filters = implicit.taps_first(b, conv.weight, padded)
    implicit.by_filters(b, conv, filters, pixels, conv.image(pixels, "WINDOW_WIDTH"))


def _in_strips(b: Builder, conv: Convolution) -> bool:
    x, (_, weight, y, epilogue, geometry, padding, _) = conv.pixels, conv
    (images, groups, *_), (_, filters, _, *window), out = x.shape, weight.shape, y.shape[2:]
    stride, dilation, spread = (geometry.get(n, (1, 1)) for n in ("STRIDE", "DILATION", "SPREAD"))
    if window == [1, 1] and spread == (1, 1) and not any(padding):  # skipped pixels are not copied
        x = x.select((..., *(slice(None, None, step) for step in stride), slice(None)))
        stride = (1, 1)
    pixels_in_run = window[1] if dilation[1] == 1 else 1
    channels, depth = _channels_and_depth(x.shape[-1], pixels_in_run)
    sides = [(out[i] - 1) * stride[i] + (window[i] - 1) * dilation[i] + 1 for i in (0, 1)]
    shape, m, k = (images, groups, *sides, channels), math.prod(out), math.prod(window) * channels

    own = {
        tiling.name: tiling
        for tiling in strips.tilings(b.target, m, filters, k)
        if strips.fits(b.target, shape, (groups, aligned(filters, tiling.columns), k))
    }
    if not own or k > LONGEST_CHAIN:
        return False
    # Wide strides, dilations or padding can make the copy larger than the product.
    pays = y.size * k >= max(strips.WORTHWHILE, 16 * math.prod(shape))
    pays = pays and not b.asked("gemm")  # by a device that did not have this choice
    tiling = own.get(b.choose("windows", [*own, "gathered"] if pays else ["gathered", *own]))
    if tiling is None:
        return False

    taps_first = weight.move_last(2).select(None)
    packed = strips.pack(b, taps_first, channels, tiling.columns, keep=True)
    image = _staged(b, x, shape, padding, spread)
    line, pixel = image.strides[2:4]
    y = y.view(images, groups, filters, m).move_last(2)
    push = {"m": m, "n": filters, "k": k, "k_per_split": k, "splits": 1, "inner_batches": groups}
    push |= dict(zip(("y_outer", "y_inner", "y_row", "y_step"), y.strides, strict=True))
    push |= {"y_split": 0, "inner_features": filters, "out_width": out[1]}
    push |= {"a_line": stride[0] * line, "a_row": stride[1] * pixel}
    push |= {"run": pixels_in_run * channels, "runs_across": window[1] // pixels_in_run}
    push |= {"run_down": dilation[0] * line, "run_across": dilation[1] * pixel}
    constants = {"DEPTH": depth, "WINDOW": True, **epilogue.constants(by_row=False)}
    finish = epilogue.for_view(y, y.offset).in_groups(groups)
    strips.dispatch(b, tiling, image, packed, y, finish, push, constants)
    return True


def _channels_and_depth(least: int, pixels: int) -> tuple[int, int]:
    """The channels to pad a pixel to, and the steps in a round, which must divide a run."""
    if least * pixels <= strips.DEEPEST:
        return least, least * pixels
    pairs = itertools.product(range(least, least + min(_DEPTHS)), _DEPTHS)
    return next((channels, depth) for channels, depth in pairs if channels * pixels % depth == 0)


def _staged(b: Builder, x: Layout, shape: Shape, padding: Shape, spread: Shape) -> Layout:
    image, size = b.temporary(shape), b.group_size()
    images, groups, height, width, channels = shape
    push = {"pixels": height * width, "width": width, "channels": channels, "inner_planes": groups}
    push |= dict(zip(("x_outer", "x_inner", "x_line", "x_row", "x_step"), x.strides, strict=True))
    push |= dict(zip(("x_height", "x_width", "x_channels"), x.shape[2:], strict=True))
    b.dispatch(
        PIXELS,
        images * groups * ceil_div(channels, _CHANNELS_AT_ONCE) * ceil_div(height * width, size),
        {"x": x, "y": image},
        {**push, "pad_top": padding[0], "pad_left": padding[1]},
        {"GROUP_SIZE": size, "SPREAD_Y": spread[0], "SPREAD_X": spread[1]},
    )
    return image

"""Convolution as an implicit GEMM, with paths for 1 x 1, 3 x 3 and depthwise."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.layout import Layout, Shape
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops.conv import winograd
from lapilli.ops.elementwise import strided
from lapilli.ops.linear.epilogue import Epilogue
from lapilli.ops.linear.gemm import gemm
from lapilli.ops.linear.tiling import Image, Product
from lapilli.ops.overrides import Overridable

DEPTHWISE = Kernel("convolution/depthwise", "conv/depthwise.comp")
Pair = tuple[int, int]
Sides = tuple[int, ...]  # top, left, bottom, right
_WIDEST_SPAN = 40  # pixels that the depthwise kernel holds in registers


def window_reach(weight: Sequence[int], dilation: Pair) -> list[int]:
    """The height and width that a dilated window covers."""
    return [(size - 1) * step + 1 for size, step in zip(weight[2:], dilation, strict=True)]


def lower_conv2d(
    b: Builder,
    x: Layout,
    weight: Layout,
    y: Layout,
    epilogue: Epilogue,
    *,
    stride: Pair,
    padding: Sides,
    dilation: Pair,
    groups: int,
) -> None:
    dense = (*stride, *dilation, groups) == (1, 1, 1, 1, 1)
    tile = winograd.tile_for(b, x, weight, y) if dense else 0
    if tile and b.choose("conv", ["winograd", "gemm"]) == "winograd":
        winograd.lower(b, x, weight, y, epilogue, padding[:2], tile)
        return
    filters, channels, height, width = weight.shape
    span = 3 * stride[1] + (width - 1) * dilation[1] + 1
    depthwise = channels == 1 and filters <= 4 * groups and max(span, height) <= _WIDEST_SPAN
    if depthwise and b.choose("conv", ["depthwise", "gemm"]) == "depthwise":
        _depthwise(b, x, weight, y, epilogue.contiguous(b), stride, padding, dilation)
        return
    grouped = weight.view(groups, filters // groups, channels, height, width)
    geometry = {"STRIDE": stride, "DILATION": dilation}
    _implicit_gemm(b, x, grouped, y, epilogue, geometry, padding)


def lower_plain(
    b: Builder,
    x: Layout,
    weight: Layout,
    bias: Layout | None,
    y: Layout,
    *,
    activation: str | None,
    **geometry: Any,
) -> None:
    lower_conv2d(b, x, weight, y, Epilogue(bias, activation=activation), **geometry)


def lower_transposed(
    b: Builder,
    x: Layout,
    weight: Layout,
    bias: Layout | None,
    y: Layout,
    *,
    stride: Pair,
    padding: Sides,
    dilation: Pair,
    groups: int,
) -> None:
    grouped = weight.view(groups, weight.shape[0] // groups, *weight.shape[1:])
    flipped = grouped.permute((0, 2, 1, 3, 4)).select(np.s_[..., ::-1, ::-1])
    reach = window_reach(weight.shape, dilation) * 2
    sides = tuple(size - 1 - crop for size, crop in zip(reach, padding, strict=True))
    _implicit_gemm(
        b, x, flipped, y, Epilogue(bias), {"SPREAD": stride, "DILATION": dilation}, sides
    )


def _implicit_gemm(
    b: Builder,
    x: Layout,
    weight: Layout,
    y: Layout,
    epilogue: Epilogue,
    geometry: dict[str, Pair],
    padding: Sides,
) -> None:
    """`weight` is [groups, filters, channels, height, width]."""
    groups, filters, channels, window_height, window_width = weight.shape
    images, _, height, width = x.shape
    right = x.view(images, groups, channels, height, width).move_last(2)
    pointwise = window_height == window_width == 1
    unmoved = pointwise and not any(padding) and all(p == (1, 1) for p in geometry.values())
    dense = right.reshape((images, groups, height * width, channels)) if unmoved else None
    epilogue = epilogue.contiguous(b)
    if not dense and by_other_means(b, right, weight, y, epilogue, geometry, padding):
        return
    left = weight.view(groups, filters, channels) if pointwise else _taps_first(b, weight)
    push = {"channels": channels, "height": height, "width": width, "out_width": y.shape[3]}
    constants = {"WINDOW_WIDTH": window_width, "PAD_TOP": padding[0], "PAD_LEFT": padding[1]}
    for name, (down, across) in geometry.items():
        constants |= {f"{name}_Y": down, f"{name}_X": across}
    image = None if dense else Image({**push, "b_line": right.strides[2]}, constants)
    y = y.view(images, groups, filters, y.shape[2] * y.shape[3])
    epilogue = epilogue.like(y, y.offset)
    left = left.broadcast_to((images, *left.shape))
    gemm(b, Product(left, dense or right, y, epilogue, by_row=True, image=image))


@Overridable
def by_other_means(
    b: Builder,
    x: Layout,
    weight: Layout,
    y: Layout,
    epilogue: Epilogue,
    geometry: Mapping[str, Shape],
    padding: Shape,
) -> bool:
    """Lower the convolution and give True, or leave it to the GEMM that finds each pixel.

    x is [images, groups, height, width, channels], weight [groups, filters, channels, height,
    width], and the epilogue is contiguous.
    """
    return False


def _taps_first(b: Builder, weight: Layout) -> Layout:
    """The filters as rows that run over taps and, inside each, channels padded to whole quads."""
    groups, filters, channels, height, width = weight.shape
    shape = (groups, filters, height, width, aligned(channels, 4))

    def fill(target: Layout) -> None:
        strided.copy_padded(b, weight.move_last(2), target)

    packed = b.packed("taps-first", [weight], shape, weight.dtype, fill)
    return packed.view(groups, filters, math.prod(shape[2:]))


def _depthwise(
    b: Builder,
    x: Layout,
    weight: Layout,
    y: Layout,
    epilogue: Epilogue,
    stride: Pair,
    padding: Sides,
    dilation: Pair,
) -> None:
    images, channels, out_height, out_width = y.shape
    quads, size = images * channels * out_height * ceil_div(out_width, 4), b.group_size()
    push = {"quads": quads, "channels": channels, "multiplier": channels // x.shape[1]}
    push |= dict(zip(("height", "width"), x.shape[2:], strict=True))
    push |= dict(zip(("x_image", "x_channel", "x_line", "x_step"), x.strides, strict=True))
    push |= {"out_height": out_height, "out_width": out_width, "window_height": weight.shape[2]}
    push |= {"pad_top": padding[0], "pad_left": padding[1]}
    push |= {"stride_y": stride[0], "dilation_y": dilation[0]}
    constants = {"WINDOW_WIDTH": weight.shape[3], "STRIDE_X": stride[1], "DILATION_X": dilation[1]}
    extras = epilogue.like(y, y.offset).buffers()
    b.dispatch(
        DEPTHWISE,
        ceil_div(quads, size),
        {"x": x, "weight": strided.flat(b, weight), "y": y, **extras},
        push,
        {"GROUP_SIZE": size, **constants, **epilogue.constants(by_row=True)},
        flops=2.0 * y.size * math.prod(weight.shape[2:]),
    )

"""Convolution in which each output channel reads one input channel."""

import functools
import math

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.layout import Layout, Shape
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops.elementwise import strided
from lapilli.ops.linear.epilogue import Epilogue

BY_LINES = Kernel("convolution/depthwise", "conv/depthwise.comp")
BY_CHANNELS = Kernel("convolution/depthwise_channels", "conv/depthwise_channels.comp")
_WIDEST_SPAN = 40  # pixels that an invocation holds in registers


def suits(weight: Layout, groups: int, stride: Shape, dilation: Shape) -> bool:
    filters, channels, height, width = weight.shape
    span = 3 * stride[1] + (width - 1) * dilation[1] + 1
    return channels == 1 and filters <= 4 * groups and max(span, height) <= _WIDEST_SPAN


def lower(
    b: Builder,
    x: Layout,
    weight: Layout,
    y: Layout,
    epilogue: Epilogue,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
) -> None:
    """The epilogue's residual has y's strides."""
    (images, channels, out_height, out_width), size = y.shape, b.group_size()
    push = {"channels": channels, "multiplier": channels // x.shape[1]}
    push |= dict(zip(("height", "width"), x.shape[2:], strict=True))
    push |= dict(zip(("x_image", "x_channel", "x_line", "x_step"), x.strides, strict=True))
    push |= {"out_height": out_height, "out_width": out_width, "window_height": weight.shape[2]}
    push |= {"pad_top": padding[0], "pad_left": padding[1]}
    push |= {"stride_y": stride[0], "dilation_y": dilation[0]}
    constants = {"WINDOW_WIDTH": weight.shape[3], "STRIDE_X": stride[1], "DILATION_X": dilation[1]}
    constants |= {"GROUP_SIZE": size, **epilogue.constants(by_row=y.is_contiguous)}
    quads = images * out_height * ceil_div(out_width, 4)
    if y.is_contiguous:
        kernel, quads = BY_LINES, quads * channels
        buffers = {"x": x, "weight": strided.flat(b, weight), **epilogue.results_along(y, 3)}
    else:
        kernel, quads = BY_CHANNELS, quads * ceil_div(channels, 4)
        taps = weight.move_last(0)
        fill = functools.partial(strided.copy_padded, b, taps)
        shape = (*taps.shape[:-1], aligned(channels, 4))
        packed = b.packed("channels-last", [weight], shape, weight.dtype, fill)
        buffers = {"x": x.move_last(1), "weight": packed, **epilogue.results_along(y, 1)}
        constants["MULTIPLIED"] = push["multiplier"] > 1
    flops = 2.0 * y.size * math.prod(weight.shape[2:])
    b.dispatch(
        kernel, ceil_div(quads, size), buffers, {**push, "quads": quads}, constants, flops=flops
    )

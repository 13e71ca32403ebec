"""The gradient of a convolution's weight, which is a long sum with a small result.

The input's gradient is a convolution too, and needs no op of its own.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from lapilli.base.errors import ShapeError
from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, Array, DType
from lapilli.engine.layout import Layout, Shape, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.conv import depthwise
from lapilli.ops.conv.convolution import CONV2D
from lapilli.ops.conv.lowering import Pair, Sides
from lapilli.ops.elementwise import strided
from lapilli.ops.linear import cooperative
from lapilli.ops.linear.epilogue import Epilogue
from lapilli.ops.linear.gemm import gemm
from lapilli.ops.linear.tiling import Product
from lapilli.ops.overrides import Overridable
from lapilli.ops.reduce.reductions import reduce_rows

UNFOLD = Kernel("convolution/unfold", "conv/unfold.comp")
DEPTHWISE = Kernel("convolution/depthwise_weights", "conv/depthwise_weights.comp")
_MOST_TAPS = 12  # of a window's line, which one invocation takes at once
_FEWEST_ROWS = 32  # of the GEMM, below which the window's lines are unfolded too
_FEWEST_PIXELS = 512  # of a block, so that its sum repays a pass over the result
_SKEW = 16  # elements between two rows of an operand, which would else compete for a cache's sets


def conv2d_weight_backward(
    x: Matrix,
    grad: Matrix,
    window: Pair,
    *,
    stride: Pair = (1, 1),
    padding: Sides = (0, 0, 0, 0),
    dilation: Pair = (1, 1),
    groups: int = 1,
) -> Matrix:
    """Return the float32 gradient of `conv2d`'s weight, whose last two axes are `window`."""
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return apply(WEIGHT_BACKWARD, (x, grad), {"window": window, **geometry})[0]


def _infer(x: Spec, grad: Spec, *, window: Pair, **geometry: Any) -> Spec:
    op = "conv2d_weight_backward"
    arguments.require(op, x=x, grad=grad)
    arguments.floating(op, x=x, grad=grad)
    if x.ndim != 4 or grad.ndim != 4:
        raise ShapeError(f"{op}: x {list(x.shape)} and grad {list(grad.shape)} both need rank 4")
    weight = Spec((grad.shape[1], x.shape[1] // geometry["groups"], *window))
    y: Any = CONV2D.contract.infer(x, weight, None, activation=None, **geometry)
    arguments.shaped(op, y.shape, "that of conv2d's result", grad=grad)
    return weight


def _reference(
    x: Array,
    grad: Array,
    *,
    window: Pair,
    stride: Pair,
    padding: Sides,
    dilation: Pair,
    groups: int,
    matrix_units: str = "",
) -> Expected:
    top, left, bottom, right = padding
    padded = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)])
    (images, filters, height, width), channels = grad.shape, x.shape[1] // groups
    terms = images * height * width
    grads = grad.swapaxes(0, 1).reshape(groups, filters // groups, terms)
    both = np.empty((2, filters, channels, *window))
    for down, across in np.ndindex(*window):
        met = padded[:, :, down * dilation[0] :: stride[0], across * dilation[1] :: stride[1]]
        pixels = met[:, :, :height, :width].swapaxes(0, 1).reshape(groups, channels, terms)
        sums = bounds.product(grads, pixels.swapaxes(1, 2), matrix_units)
        both[..., down, across] = np.array(sums).reshape(2, filters, channels)
    return Expected(*both)


class _Geometry(NamedTuple):
    window: Pair
    stride: Pair
    padding: Sides
    dilation: Pair
    groups: int

    def push(self, x: Layout, line: int = 0, column: int = 0) -> dict[str, int]:
        """Return what both kernels take, for outputs that start at this line and column."""
        push = dict(zip(("x_image", "x_channel", "x_line", "x_step"), x.strides, strict=True))
        push |= {"height": x.shape[2], "width": x.shape[3]}
        push |= {"stride_y": self.stride[0], "dilation_y": self.dilation[0]}
        push["pad_top"] = self.padding[0] - line * self.stride[0]
        push["pad_left"] = self.padding[1] - column * self.stride[1]
        return push

    def constants(self, taps: int) -> dict[str, int]:
        return {"TAPS": taps, "STRIDE_X": self.stride[1], "DILATION_X": self.dilation[1]}


def _lower(b: Builder, x: Layout, grad: Layout, dweight: Layout, **attributes: Any) -> None:
    conv = _Geometry(**attributes)
    suited = depthwise.suits(dweight, conv.groups, conv.stride, conv.dilation)
    if not grad.size:
        strided.zero(b, dweight)
    elif suited and b.choose("conv", ["depthwise", "gemm"]) == "depthwise":
        _depthwise(b, x, grad, dweight, conv)
    else:
        _by_gemm(b, x, grad, dweight, conv)


def _depthwise(b: Builder, x: Layout, grad: Layout, dweight: Layout, conv: _Geometry) -> None:
    (images, filters, height, width), (taps_y, taps_x) = grad.shape, conv.window
    quads, size = images * height * ceil_div(width, 4), depthwise_group_size(b)
    # A deep sum makes few partial results, as long as there are workgroups enough for the device.
    filling = quads * filters * taps_y // (4 * size * b.target.saturation)
    depth = min(max(filling, 8), 256)
    parts = size * ceil_div(quads, size * depth)
    sums = b.temporary((1, dweight.size, parts))
    push = {"quads": quads, "depth": depth, "parts": parts, "taps_y": taps_y, **conv.push(x)}
    push |= {"multiplier": filters // x.shape[1], "out_height": height, "out_width": width}
    names = ("grad_image", "grad_channel", "grad_line", "grad_step")
    b.dispatch(
        DEPTHWISE,
        filters * taps_y * parts // size,
        {"x": x, "grad": grad, "y": sums},
        push | dict(zip(names, grad.strides, strict=True)),
        {"GROUP_SIZE": size, **conv.constants(taps_x)},
        flops=2.0 * grad.size * taps_y * taps_x,
    )
    reduce_rows(b, "sum", sums, dweight)


@Overridable
def depthwise_group_size(b: Builder) -> int:
    return 64


@Overridable
def block_elements(b: Builder) -> int:
    """The number of elements that the two operands of one block's GEMM should not exceed."""
    return 2**23


def _block_shape(b: Builder, grad: Layout, per_pixel: int) -> Shape:
    """Return the images, lines and columns of the outputs that one GEMM sums over."""
    room = b.target.limits.storage_range // 16 // per_pixel
    budget = block_elements(b) // per_pixel
    pixels = max(1, min(max(budget, _FEWEST_PIXELS), room))
    if b.asked("block") == "small":  # so that a small case can have several
        pixels = 16
    images, _, height, width = grad.shape
    shape = []
    for length in (aligned(width, 4), height, images):
        shape.append(ceil_div(length, ceil_div(length, max(pixels, 1))))
        pixels //= length
    return tuple(reversed(shape))


def _by_gemm(b: Builder, x: Layout, grad: Layout, dweight: Layout, conv: _Geometry) -> None:
    """Unfold x in blocks of bounded size, and add up each block's product with the gradient.

    A block's pixels are ordered by line first. With a stride of 1, each line of the window then
    meets the same copy at another offset, so only the window's columns have to be unfolded.
    """
    (filters, channels, taps_y, taps_x), groups = dweight.shape, conv.groups
    shared = conv.stride[0] == 1 and channels * taps_x >= _FEWEST_ROWS
    block = _block_shape(b, grad, filters + x.shape[1] * taps_x)
    if not shared or (taps_y - 1) * conv.dilation[0] > 2 * block[1]:
        shared, block = False, _block_shape(b, grad, filters + x.shape[1] * taps_x * taps_y)
    shifts, unfolded_lines = (taps_y, 1) if shared else (1, taps_y)
    halo, rows = (shifts - 1) * conv.dilation[0], channels * unfolded_lines * taps_x

    dtype = cooperative.operand_type(b.target, x, grad, round_inputs=False) or FLOAT32
    line = block[0] * _padded_width(block[0] | 1, block[2], dtype)
    unfolded = b.temporary((groups * rows, (block[1] + halo) * line + _SKEW), dtype)
    grads = b.temporary((filters, block[1] * line + _SKEW), dtype)
    sizes = (grad.shape[0], *grad.shape[2:])
    corners = list(itertools.product(*map(range, (0, 0, 0), sizes, block)))
    sums = [b.temporary((shifts, groups, rows, filters // groups)) for _ in corners[:2]]

    for number, (image, top, left) in enumerate(corners):
        part = grad.select(np.s_[image:, :, top:, left:])
        part = part.select(np.s_[: block[0], :, : block[1], : block[2]]).permute((1, 2, 0, 3))
        _, lines, images, columns = part.shape
        width = _padded_width(images, columns, dtype)
        k = lines * images * width
        right = grads.narrow(1, 0, k)
        strided.copy_padded(b, part, right.view(filters, lines, images, width))
        target = unfolded.narrow(1, 0, (lines + halo) * images * width)
        taps = target.view(x.shape[1], unfolded_lines, taps_x, lines + halo, images, width)
        _unfold(b, x.narrow(0, image, images), taps, conv, (top, left), columns)

        first = unfolded.narrow(1, 0, k).view(1, groups, rows, k)
        shifted = first._replace(
            shape=(shifts, groups, rows, k),
            strides=(conv.dilation[0] * images * width * shared, *first.strides[1:]),
        )
        right = right.view(groups, filters // groups, k)
        factors, y = [shifted, right.broadcast_to((shifts, *right.shape))], sums[number % 2]
        # A software driver repacks the right factor, which should be the smaller one.
        if shifts == 1 and rows < filters // groups:
            factors, y = factors[::-1], y.move_last(2)
        earlier = Epilogue(residual=sums[(number - 1) % 2] if number else None)
        gemm(b, Product(factors[0], factors[1], y, earlier.for_view(y, y.offset)))
        b.keep_choices()

    total = sums[(len(corners) - 1) % 2]
    by_channel = total.view(shifts, groups, channels, rows // channels, filters // groups)
    ordered = by_channel.permute((1, 4, 2, 0, 3))
    strided.copy(b, ordered, dweight.view(*ordered.shape))


def _padded_width(images: int, columns: int, dtype: DType) -> int:
    """Return the width at which one line of all images fills whole loads of 16 bytes."""
    return aligned(columns, 8 if dtype.itemsize == 2 and images % 2 else 4)


def _unfold(b: Builder, x: Layout, y: Layout, conv: _Geometry, corner: Pair, columns: int) -> None:
    """Fill y `[channels, taps_y, taps_x, lines, images, width]`, from the output at `corner`."""
    channels, taps_y, taps_x, lines, images, width = y.shape
    taps = max(count for count in range(1, _MOST_TAPS + 1) if taps_x % count == 0)
    quads = lines * images * width // 4
    size, rows = b.group_size(64), y.view(channels * taps_y * taps_x, 4 * quads)
    push = {"quads": quads, "across": width // 4, "images": images, "taps_y": taps_y}
    push |= {"runs_x": taps_x // taps, "out_width": columns, "y_tap": rows.strides[0]}
    b.dispatch(
        UNFOLD,
        math.prod(y.shape[:3]) // taps * ceil_div(quads, size),
        {"x": x, "y": rows},
        push | conv.push(x, *corner),
        {"GROUP_SIZE": size, **conv.constants(taps)},
    )


WEIGHT_BACKWARD = register(
    Contract(
        "conv2d_weight_backward",
        _infer,
        _reference,
        bounds.PRODUCT_BOUND,
        arithmetics=("matrix_units",),
    ),
    _lower,
)

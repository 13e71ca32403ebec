"""Convolution over `[N, C, H, W]`: an implicit GEMM, with paths for 1 x 1, 3 x 3 and depthwise."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lapilli.base.errors import ArgumentError, LimitError, ShapeError
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder, aligned
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.conv import winograd as by_winograd
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.activations import activated, fused_activation
from lapilli.ops.linear.epilogue import Epilogue
from lapilli.ops.linear.gemm import Window, gemm
from lapilli.ops.software import windows

DEPTHWISE = Kernel("convolution/depthwise", "conv/depthwise.comp")
Pair = tuple[int, int]
Sides = tuple[int, ...]  # top, left, bottom, right
_WIDEST_SPAN = 40  # pixels that the depthwise kernel holds in registers


def conv2d(
    x: Matrix,
    weight: Matrix,
    bias: Matrix | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    activation: str | None = None,
) -> Matrix:
    """Convolve x `[N, C, H, W]` with weight `[out, C / groups, height, width]`, in x's type.

    `padding` is a number, a pair, `(top, left, bottom, right)`, "valid", or "same" (with stride 1).

    >>> ops.conv2d(x, weight, bias, padding=1, activation="relu")
    """
    attributes = _geometry("conv2d", stride, dilation, groups)
    attributes["padding"] = _padding(padding, weight, attributes)
    attributes["activation"] = fused_activation(activation, "conv2d")
    attributes["winograd"] = _winograd_tile(x, weight, attributes)
    result: Matrix = apply(CONV2D, (x, weight, bias), attributes)[0]
    return result


def conv_transpose2d(
    x: Matrix,
    weight: Matrix,
    bias: Matrix | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: Sequence[int] = (0, 0, 0, 0),
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Matrix:
    """The transpose of `conv2d`, with weight `[C, out / groups, height, width]`.

    `padding` crops the four sides of the full result, and a negative one extends it.
    """
    op = "conv_transpose2d"
    attributes = _geometry(op, stride, dilation, groups)
    attributes["padding"] = tuple(arguments.integer(side, op, "padding") for side in padding)
    result: Matrix = apply(CONV_TRANSPOSE2D, (x, weight, bias), attributes)[0]
    return result


def _geometry(op: str, stride: Any, dilation: Any, groups: Any) -> dict[str, Any]:
    return {
        "stride": arguments.pair(stride, op, "stride", 1),
        "dilation": arguments.pair(dilation, op, "dilation", 1),
        "groups": arguments.integer(groups, op, "groups", 1),
    }


def _padding(padding: Any, weight: Matrix, geometry: dict[str, Any]) -> Sides:
    if isinstance(padding, list | tuple) and len(padding) == 4:
        return tuple(arguments.integer(side, "conv2d", "padding", 0) for side in padding)
    if not isinstance(padding, str):
        return arguments.pair(padding, "conv2d", "padding", 0) * 2
    if padding not in ("same", "valid"):
        raise ArgumentError(f"conv2d: padding as text is 'same' or 'valid', not {padding!r}")
    if padding == "same" and geometry["stride"] != (1, 1):
        raise ArgumentError(
            f"conv2d: padding 'same' needs stride 1, not {geometry['stride']}; give the four sides"
        )
    if padding == "valid" or not isinstance(weight, Matrix) or weight.ndim != 4:
        return (0, 0, 0, 0)  # a bad weight is the contract's to report
    down, across = (reach - 1 for reach in _reach(weight.shape, geometry["dilation"]))
    return down // 2, across // 2, down - down // 2, across - across // 2


def _winograd_tile(x: Matrix, weight: Matrix, geometry: dict[str, Any]) -> int:
    """Operands that make no sense get 0, and are the contract's to report."""
    usable = all(isinstance(m, Matrix) and m.ndim == 4 and m.dtype == FLOAT32 for m in (x, weight))
    if not usable or not _is_plain(geometry["stride"], geometry["dilation"], geometry["groups"]):
        return 0
    top, left, bottom, right = geometry["padding"]
    y = (x.shape[0], weight.shape[0], x.shape[2] + top + bottom - 2, x.shape[3] + left + right - 2)
    return by_winograd.tile_for(x.engine._planner.device, weight.shape, y)


def _is_plain(stride: Pair, dilation: Pair, groups: int) -> bool:
    return (*stride, *dilation, groups) == (1, 1, 1, 1, 1)


def _reach(weight: Sequence[int], dilation: Pair) -> list[int]:
    """The height and width that a dilated window covers."""
    return [(size - 1) * step + 1 for size, step in zip(weight[2:], dilation, strict=True)]


def _check_operands(op: str, x: Spec, weight: Spec, bias: Spec | None, groups: int) -> str:
    arguments.require(op, x=x, weight=weight)
    arguments.floating(op, x=x, weight=weight, bias=bias)
    both = f"(x {list(x.shape)}, weight {list(weight.shape)}, groups {groups})"
    if x.ndim != 4 or weight.ndim != 4:
        raise ShapeError(f"{op}: x [N, C, H, W] and weight both need rank 4 {both}")
    if 0 in x.shape[1:] or 0 in weight.shape:
        raise ShapeError(f"{op}: only the batch may be empty {both}")
    if weight.shape[0] % groups:
        raise ShapeError(f"{op}: the groups do not divide weight's first axis {both}")
    return both


def _result(
    op: str, x: Spec, bias: Spec | None, channels: int, sizes: list[int], extents: list[int]
) -> Spec:
    arguments.shaped(op, (channels,), "one for each output channel", bias=bias)
    if max(extents) >= 2**31:
        raise LimitError(f"{op}: the padded image, {extents}, does not fit 32-bit indices")
    return Spec((x.shape[0], channels, *sizes), x.dtype)


def _infer(
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    *,
    stride: Pair,
    padding: Sides,
    dilation: Pair,
    groups: int,
    activation: str | None,
    winograd: int = 0,
) -> Spec:
    both = _check_operands("conv2d", x, weight, bias, groups)
    if x.shape[1] != weight.shape[1] * groups:
        raise ShapeError(
            f"conv2d: x has {x.shape[1]} channels but weight expects {weight.shape[1] * groups} "
            f"{both}; weight is [out, in / groups, height, width]"
        )
    padded = [x.shape[2 + axis] + padding[axis] + padding[2 + axis] for axis in (0, 1)]
    reach = _reach(weight.shape, dilation)
    sizes = [(padded[axis] - reach[axis]) // stride[axis] + 1 for axis in (0, 1)]
    if min(sizes) < 1:
        raise ShapeError(f"conv2d: the window {reach} exceeds the padded image {padded} {both}")
    fits = by_winograd.can_take(weight.shape) and _is_plain(stride, dilation, groups)
    if winograd and not (winograd in by_winograd.POINTS and fits):
        raise ArgumentError(f"conv2d: Winograd's tile of {winograd} does not apply {both}")
    return _result("conv2d", x, bias, weight.shape[0], sizes, padded)


def _infer_transposed(
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    *,
    stride: Pair,
    padding: Sides,
    dilation: Pair,
    groups: int,
) -> Spec:
    op = "conv_transpose2d"
    both = _check_operands(op, x, weight, bias, groups)
    if x.shape[1] != weight.shape[0]:
        raise ShapeError(f"{op}: x and weight's first axis have different channels {both}")
    reach = _reach(weight.shape, dilation)
    full = [(x.shape[2 + axis] - 1) * stride[axis] + reach[axis] for axis in (0, 1)]
    sizes = [full[axis] - padding[axis] - padding[2 + axis] for axis in (0, 1)]
    if min(sizes) < 1:
        raise ShapeError(f"{op}: the padding {padding} crops all of {full} away {both}")
    extents = [size + sum(map(abs, padding)) for size in full]
    return _result(op, x, bias, weight.shape[1] * groups, sizes, extents)


def _correlate(
    padded: Array, weight: Array, bias: Array | None, stride: Pair, dilation: Pair, groups: int
) -> Expected:
    reach = tuple(_reach(weight.shape, dilation))
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, axis=(2, 3))  # type: ignore[call-overload,unused-ignore]
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    images, _, height, width = windows.shape[:4]
    depth = math.prod(weight.shape[1:])
    columns = windows.transpose(0, 1, 4, 5, 2, 3).reshape(images, groups, depth, height * width)
    value, error = bounds.product(weight.reshape(groups, -1, depth), columns)
    shape = (images, len(weight), height, width)
    sums = Expected(value.reshape(shape), np.reshape(error, shape))
    return bounds.plus(sums, None if bias is None else bias[:, None, None])


def _reference(
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    stride: Pair,
    padding: Sides,
    dilation: Pair,
    groups: int,
    activation: str | None,
    winograd: int = 0,
) -> Expected:
    top, left, bottom, right = padding
    padded = np.pad(bounds.wide(x), [(0, 0), (0, 0), (top, bottom), (left, right)])
    value, error = _correlate(padded, weight, bias, stride, dilation, groups)
    if winograd:
        error = np.fmax(
            error, by_winograd.error(padded, weight, winograd) + 4 * UNIT * np.abs(value)
        )
    return activated(Expected(value, error), activation)


def _reference_transposed(
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    stride: Pair,
    padding: Sides,
    dilation: Pair,
    groups: int,
) -> Expected:
    height, width = ((x.shape[2 + axis] - 1) * stride[axis] + 1 for axis in (0, 1))
    spread = np.zeros((*x.shape[:2], height, width))
    spread[:, :, :: stride[0], :: stride[1]] = x
    reach = _reach(weight.shape, dilation) * 2
    sides = [size - 1 - crop for size, crop in zip(reach, padding, strict=True)]
    top, left, bottom, right = (max(side, 0) for side in sides)
    padded = np.pad(spread, [(0, 0), (0, 0), (top, bottom), (left, right)])
    top, left, bottom, right = (min(side, 0) for side in sides)
    padded = padded[:, :, -top : bottom or None, -left : right or None]
    flipped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)[..., ::-1, ::-1]
    filters = flipped.reshape(-1, *flipped.shape[2:])
    return _correlate(padded, filters, bias, (1, 1), dilation, groups)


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
    winograd: int = 0,
) -> None:
    if winograd and b.choose("conv", ["winograd", "gemm"]) == "winograd":
        by_winograd.lower(b, x, weight, y, epilogue, padding[:2], winograd)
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


def _lower(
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


def _lower_transposed(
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
    reach = _reach(weight.shape, dilation) * 2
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
    if not dense and windows.lower(b, right, weight, y, epilogue, geometry, padding):
        return
    left = weight.view(groups, filters, channels) if pointwise else _taps_first(b, weight)
    push = {"channels": channels, "height": height, "width": width, "out_width": y.shape[3]}
    constants = {"WINDOW_WIDTH": window_width, "PAD_TOP": padding[0], "PAD_LEFT": padding[1]}
    for name, (down, across) in geometry.items():
        constants |= {f"{name}_Y": down, f"{name}_X": across}
    window = None if dense else Window({**push, "b_line": right.strides[2]}, constants)
    y = y.view(images, groups, filters, y.shape[2] * y.shape[3])
    epilogue = epilogue.like(y, y.offset)
    left = left.broadcast_to((images, *left.shape))
    gemm(b, left, dense or right, y, epilogue, by_row=True, window=window)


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
    quads, size = images * channels * out_height * -(-out_width // 4), b.group_size()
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
        -(-quads // size),
        {"x": x, "weight": strided.flat(b, weight), "y": y, **extras},
        push,
        {"GROUP_SIZE": size, **constants, **epilogue.constants(by_row=True)},
        flops=2.0 * y.size * math.prod(weight.shape[2:]),
    )


BOUND = f"{bounds.SUM_BOUND}; with `winograd`, {by_winograd.BOUND}"
CONV2D = register(Contract("conv2d", _infer, _reference, BOUND), _lower)
CONV_TRANSPOSE2D = register(
    Contract("conv_transpose2d", _infer_transposed, _reference_transposed, bounds.SUM_BOUND),
    _lower_transposed,
)

"""Convolution over `[N, C, H, W]` and its transpose: the functions and their contracts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lapilli.base.errors import ArgumentError, LimitError, ShapeError
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Shape, Spec
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds, typical
from lapilli.ops.conv import lowering, transposed
from lapilli.ops.conv import winograd as by_winograd
from lapilli.ops.conv.lowering import Pair, Sides, window_reach
from lapilli.ops.elementwise.activations import activated, fused_activation

_WINDOW_ELEMENTS = 2**21  # at a time, in the reference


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
    round_inputs: bool = False,
) -> Matrix:
    """Convolve x `[N, C, H, W]` with weight `[out, C / groups, height, width]`, in x's type.

    `padding` is a number, a pair, `(top, left, bottom, right)`, "valid", or "same" (with stride 1).
    `activation` and `round_inputs` are as for `linear`. The weight is repacked once, and again
    after it is written.

    >>> ops.conv2d(x, weight, bias, padding=1, activation="relu")
    """
    attributes = _geometry("conv2d", stride, dilation, groups)
    attributes["padding"] = _padding(padding, weight, attributes)
    attributes["activation"] = fused_activation(activation, "conv2d")
    attributes |= arguments.rounding(round_inputs, "conv2d")
    return apply(CONV2D, (x, weight, bias), attributes)[0]


def conv1d(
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
    """`conv2d` over one axis: x is `[N, C, length]`, and weight `[out, C / groups, taps]`.

    `padding` is a number, `(left, right)`, "valid" or "same".
    """
    x, weight = arguments.matrix(x, "conv1d"), arguments.matrix(weight, "conv1d", "weight")
    if x.ndim != 3 or weight.ndim != 3:
        raise ShapeError(
            f"conv1d: x [N, C, length] and weight both need rank 3 (x {list(x.shape)}, weight "
            f"{list(weight.shape)})"
        )

    def along(value: Any, name: str) -> tuple[int, int]:
        lone = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
        return 1, arguments.integer(lone, "conv1d", name, 1)

    if not isinstance(padding, str):
        left, right = arguments.pair(padding, "conv1d", "padding", 0)
        padding = (0, left, 0, right)
    return conv2d(
        x[:, :, None],
        weight[:, :, None],
        bias,
        stride=along(stride, "stride"),
        padding=padding,
        dilation=along(dilation, "dilation"),
        groups=groups,
        activation=activation,
    )[:, :, 0]


def conv_transpose2d(
    x: Matrix,
    weight: Matrix,
    bias: Matrix | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Matrix:
    """Compute the transpose of `conv2d`, with a weight `[C, out / groups, height, width]`.

    `padding` crops the full result. It is a number, a pair, or `(top, left, bottom, right)`, and a
    negative value extends its side. `output_padding` extends the bottom and the right.

    >>> ops.conv_transpose2d(x, weight, stride=2, padding=1, output_padding=1)
    """
    op = "conv_transpose2d"
    attributes = _geometry(op, stride, dilation, groups)
    sides = arguments.sides(padding, op, may_be_negative=True)
    more = arguments.pair(output_padding, op, "output_padding", 0)
    if any(
        n >= max(*rest)
        for n, *rest in zip(more, attributes["stride"], attributes["dilation"], strict=True)
    ):
        raise ArgumentError(f"{op}: output_padding {more} must be below the stride or the dilation")
    attributes["padding"] = (*sides[:2], sides[2] - more[0], sides[3] - more[1])
    return apply(CONV_TRANSPOSE2D, (x, weight, bias), attributes)[0]


def _geometry(op: str, stride: Any, dilation: Any, groups: Any) -> dict[str, Any]:
    return {
        "stride": arguments.pair(stride, op, "stride", 1),
        "dilation": arguments.pair(dilation, op, "dilation", 1),
        "groups": arguments.integer(groups, op, "groups", 1),
    }


def _padding(padding: Any, weight: Matrix, geometry: dict[str, Any]) -> Sides:
    if not isinstance(padding, str):
        return arguments.sides(padding, "conv2d")
    if padding not in ("same", "valid"):
        raise ArgumentError(f"conv2d: padding as text is 'same' or 'valid', not {padding!r}")
    if padding == "same" and geometry["stride"] != (1, 1):
        raise ArgumentError(
            f"conv2d: padding 'same' needs stride 1, not {geometry['stride']}; give the four sides"
        )
    if padding == "valid" or not isinstance(weight, Matrix) or weight.ndim != 4:
        return (0, 0, 0, 0)  # a bad weight is the contract's to report
    down, across = (reach - 1 for reach in window_reach(weight.shape, geometry["dilation"]))
    return down // 2, across // 2, down - down // 2, across - across // 2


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
    round_inputs: bool = False,
) -> Spec:
    both = _check_operands("conv2d", x, weight, bias, groups)
    if x.shape[1] != weight.shape[1] * groups:
        raise ShapeError(
            f"conv2d: x has {x.shape[1]} channels but weight expects {weight.shape[1] * groups} "
            f"{both}; weight is [out, in / groups, height, width]"
        )
    padded = [x.shape[2 + axis] + padding[axis] + padding[2 + axis] for axis in (0, 1)]
    reach = window_reach(weight.shape, dilation)
    sizes = [(padded[axis] - reach[axis]) // stride[axis] + 1 for axis in (0, 1)]
    if min(sizes) < 1:
        raise ShapeError(f"conv2d: the window {reach} exceeds the padded image {padded} {both}")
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
    reach = window_reach(weight.shape, dilation)
    full = [(x.shape[2 + axis] - 1) * stride[axis] + reach[axis] for axis in (0, 1)]
    sizes = [full[axis] - padding[axis] - padding[2 + axis] for axis in (0, 1)]
    if min(sizes) < 1:
        raise ShapeError(f"{op}: the padding {padding} crops all of {full} away {both}")
    extents = [size + sum(map(abs, padding)) for size in full]
    return _result(op, x, bias, weight.shape[1] * groups, sizes, extents)


def _correlate(
    padded: Array,
    weight: Array,
    bias: Array | None,
    stride: Pair,
    dilation: Pair,
    groups: int,
    **arithmetic: str,
) -> Expected:
    reach = tuple(window_reach(weight.shape, dilation))
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, axis=(2, 3))  # type: ignore[call-overload,unused-ignore]
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    images, _, height, width = windows.shape[:4]
    depth = math.prod(weight.shape[1:])
    columns = windows.transpose(0, 1, 4, 5, 2, 3).reshape(images, groups, depth, height * width)
    value, error = bounds.product(weight.reshape(groups, -1, depth), columns, **arithmetic)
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
    round_inputs: bool = False,
    winograd: int = 0,
    **arithmetic: str,
) -> Expected:
    top, left, bottom, right = padding
    padded = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)])

    def of_band(band: Array) -> Expected:
        value, error = _correlate(band, weight, bias, stride, dilation, groups, **arithmetic)
        if winograd and typical.mode.sums:
            error = by_winograd.typical_error(band, weight, winograd, error)
        elif winograd:
            own = by_winograd.error(band, weight, winograd) + 4 * UNIT * np.abs(value)
            error = np.fmax(error, own)
        return activated(Expected(value, error), activation)

    return _in_bands(of_band, padded, weight.shape, stride, dilation)


def _in_bands(
    reference: Callable[[Array], Expected],
    padded: Array,
    weight: Shape,
    stride: Pair,
    dilation: Pair,
) -> Expected:
    """Some lines of output at a time, in whole Winograd tiles, since the windows take much room."""
    reach = window_reach(weight, dilation)[0]
    height, line = (padded.shape[2] - reach) // stride[0] + 1, padded[:, :, 0].size
    step = 4 * max(_WINDOW_ELEMENTS // max(4 * line * weight[2] * weight[3], 1), 1)
    both: Array | None = None
    for start in range(0, height, step):
        band = reference(padded[:, :, start * stride[0] : (start + step - 1) * stride[0] + reach])
        if both is None:
            both = np.empty((2, *band.value.shape[:2], height, band.value.shape[3]))
        both[0, :, :, start : start + step], both[1, :, :, start : start + step] = band
    assert both is not None
    return Expected(*both)


def _reference_transposed(
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    stride: Pair,
    padding: Sides,
    dilation: Pair,
    groups: int,
    matrix_units: str = "",
) -> Expected:
    height, width = ((x.shape[2 + axis] - 1) * stride[axis] + 1 for axis in (0, 1))
    spread = np.zeros((*x.shape[:2], height, width))
    spread[:, :, :: stride[0], :: stride[1]] = x
    reach = window_reach(weight.shape, dilation) * 2
    sides = [size - 1 - crop for size, crop in zip(reach, padding, strict=True)]
    top, left, bottom, right = (max(side, 0) for side in sides)
    padded = np.pad(spread, [(0, 0), (0, 0), (top, bottom), (left, right)])
    top, left, bottom, right = (min(side, 0) for side in sides)
    padded = padded[:, :, -top : bottom or None, -left : right or None]
    flipped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)[..., ::-1, ::-1]
    filters = flipped.reshape(-1, *flipped.shape[2:])

    def of_band(band: Array) -> Expected:
        return _correlate(band, filters, bias, (1, 1), dilation, groups, matrix_units=matrix_units)

    return _in_bands(of_band, padded, filters.shape, (1, 1), dilation)


_BOUND = f"{bounds.PRODUCT_BOUND}; under Winograd's arithmetic, {by_winograd.BOUND}"
CONV2D = register(
    Contract(
        "conv2d", _infer, _reference, _BOUND, arithmetics=("winograd", *bounds.PRODUCT_ARITHMETICS)
    ),
    lowering.lower_plain,
)
CONV_TRANSPOSE2D = register(
    Contract(
        "conv_transpose2d",
        _infer_transposed,
        _reference_transposed,
        bounds.PRODUCT_BOUND,
        arithmetics=("matrix_units",),
    ),
    transposed.lower,
)

"""Which way a convolution goes: Winograd's, the depthwise kernels, or an implicit GEMM."""

from collections.abc import Sequence
from typing import Any

from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.ops.conv import depthwise, implicit, winograd
from lapilli.ops.conv.implicit import Convolution
from lapilli.ops.linear.epilogue import Epilogue

Pair = tuple[int, int]
Sides = tuple[int, ...]  # top, left, bottom, right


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
    round_inputs: bool = False,
) -> None:
    """y is contiguous, or has its channels last."""
    epilogue = epilogue.in_memory_order_of(b, y).for_view(y, y.offset)
    dense = (*stride, *dilation, groups) == (1, 1, 1, 1, 1)
    tile = winograd.tile_for(b, x, weight, y) if dense else 0
    if tile and b.choose("conv", ["winograd", "gemm"]) == "winograd":
        winograd.lower(b, x, weight, y, epilogue, padding[:2], tile)
    else:
        lower_sums(b, x, weight, y, epilogue, stride, padding, dilation, groups, round_inputs)


def lower_sums(
    b: Builder,
    x: Layout,
    weight: Layout,
    y: Layout,
    epilogue: Epilogue,
    stride: Pair,
    padding: Sides,
    dilation: Pair,
    groups: int,
    round_inputs: bool = False,
) -> None:
    """Lower a convolution by one of the ways that add up its terms as they are."""
    filters, channels, height, width = weight.shape
    suited = depthwise.suits(weight, groups, stride, dilation)
    if suited and b.choose("conv", ["depthwise", "gemm"]) == "depthwise":
        depthwise.lower(b, x, weight, y, epilogue, stride, padding, dilation)
        return
    grouped = weight.view(groups, filters // groups, channels, height, width)
    geometry = {"STRIDE": stride, "DILATION": dilation}
    implicit.lower(b, Convolution(x, grouped, y, epilogue, geometry, padding, round_inputs))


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

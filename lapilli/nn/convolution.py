"""Convolutional and pooling layers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from lapilli import ops
from lapilli.base.errors import ArgumentError, ShapeError, UnsupportedError
from lapilli.engine.dtypes import FLOAT32
from lapilli.engine.engine import Engine
from lapilli.engine.matrix import Matrix
from lapilli.nn.arguments import Sizes, size, sizes
from lapilli.nn.module import Module
from lapilli.nn.parameters import fan_in_uniform, parameter

_PAD_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Convolution(Module):
    _axes: ClassVar[int]
    weight: Matrix
    bias: Matrix | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Engine | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.in_channels = size(in_channels, "in_channels")
        self.out_channels = size(out_channels, "out_channels")
        self.kernel_size = sizes(kernel_size, self._axes, "kernel_size")
        self.stride = sizes(stride, self._axes, "stride")
        self.dilation = sizes(dilation, self._axes, "dilation")
        self.groups = size(groups, "groups")
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"groups is {groups}, which must divide {in_channels} and {out_channels} channels"
            )
        if padding_mode not in _PAD_MODES:
            known = ", ".join(_PAD_MODES)
            raise ArgumentError(f"padding_mode is {padding_mode!r:.60}; expected one of {known}")
        if isinstance(padding, str) and padding not in ("valid", "same"):
            raise ArgumentError(f"padding is {padding!r:.60}; expected 'valid', 'same' or sizes")
        if padding == "same" and max(self.stride) > 1:
            raise ArgumentError(f"padding='same' needs a stride of 1, not {stride}")
        self.padding_mode = padding_mode
        self.padding = (
            padding if isinstance(padding, str) else sizes(padding, self._axes, "padding", 0)
        )
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        initial = partial(fan_in_uniform, math.prod(shape[1:]))
        self.weight = parameter(shape, initial, device, dtype)
        self.bias = parameter(shape[:1], initial, device, dtype) if bias else None

    def forward(self, x: Matrix) -> Matrix:
        if x.ndim == self._axes + 1:  # one sample, without its batch axis
            return self.forward(x[None])[0]
        margins = self._margins()
        if self.padding_mode != "zeros":
            x = ops.pad(x, [(0, 0), (0, 0), *margins], _PAD_MODES[self.padding_mode])
            margins = [(0, 0)] * self._axes
        before, after = zip(*margins, strict=True)
        convolve = ops.conv1d if self._axes == 1 else ops.conv2d
        return convolve(
            x,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=(*before, *after),
            dilation=self.dilation,
            groups=self.groups,
        )

    def _margins(self) -> list[tuple[int, int]]:
        """The padding before and after each axis."""
        if not isinstance(self.padding, str):
            return [(each, each) for each in self.padding]
        if self.padding == "valid":
            return [(0, 0)] * self._axes
        spans = [d * (k - 1) for k, d in zip(self.kernel_size, self.dilation, strict=True)]
        return [(span // 2, span - span // 2) for span in spans]


class Conv1d(_Convolution):
    """A convolution of x `[N, in_channels, length]`."""

    _axes = 1


class Conv2d(_Convolution):
    """A convolution of x `[N, in_channels, height, width]`."""

    _axes = 2


class _Pool(Module):
    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool
    ) -> None:
        self.kernel_size: Any = sizes(kernel_size, 2, "kernel_size")
        self.stride: Any = sizes(kernel_size if stride is None else stride, 2, "stride")
        self.padding: Any = sizes(padding, 2, "padding", 0)
        self.ceil_mode = ceil_mode


class MaxPool2d(_Pool):
    """The greatest value in each window of x `[N, C, height, width]`."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        if return_indices:
            raise UnsupportedError("MaxPool2d: return_indices is not supported")
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation: Any = sizes(dilation, 2, "dilation")

    def forward(self, x: Matrix) -> Matrix:
        return ops.max_pool2d(
            x,
            self.kernel_size,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            ceil_mode=self.ceil_mode,
        )


class AvgPool2d(_Pool):
    """The mean of each window of x `[N, C, height, width]`."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        if divisor_override == 0:
            raise ArgumentError("divisor_override must not be 0")
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, x: Matrix) -> Matrix:
        means = ops.avg_pool2d(
            x,
            self.kernel_size,
            stride=self.stride,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
            count_include_pad=self.count_include_pad and self.divisor_override is None,
        )
        if self.divisor_override is None:
            return means
        counts = []  # of the elements in each window, along each axis
        for axis in (-2, -1):
            starts = np.arange(means.shape[axis]) * self.stride[axis] - self.padding[axis]
            ends = np.minimum(starts + self.kernel_size[axis], x.shape[axis])
            counts.append(ends - np.maximum(starts, 0))
        factors = x.engine.matrix(np.outer(*counts) / self.divisor_override)
        return ops.multiply(means, factors).astype(x.dtype)


class AdaptiveAvgPool2d(Module):
    """It averages x `[N, C, height, width]` to `output_size`. A size of None keeps that axis."""

    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        pair = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
        if len(pair) != 2:
            raise ArgumentError(f"output_size must be one number or 2, not {output_size!r:.60}")
        self.output_size = tuple([n if n is None else size(n, "output_size") for n in pair])

    def forward(self, x: Matrix) -> Matrix:
        if x.ndim not in (3, 4) or 0 in x.shape[-2:]:
            raise ShapeError(
                f"AdaptiveAvgPool2d: expected [N, C, height, width], got {list(x.shape)}"
            )
        means = x if x.dtype == FLOAT32 else x.astype(FLOAT32)
        for count in reversed(self.output_size):  # the width, and then the height
            means = _window_means(means, count or means.shape[-1]).swapaxes(-1, -2)
        return means.astype(x.dtype)


def _window_means(x: Matrix, count: int) -> Matrix:
    """The means of `count` windows that cover the last axis. They overlap unless they divide it."""
    length = x.shape[-1]
    if length % count == 0:
        return ops.mean(x.reshape(*x.shape[:-1], count, length // count), -1)
    bounds = [(i * length // count, math.ceil((i + 1) * length / count)) for i in range(count)]
    return ops.stack([ops.mean(x[..., start:end], -1) for start, end in bounds], -1)

"""Convolutions and the STFT, and the attributes of a sliding window, which pools share."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lapilli import ops
from lapilli.base.errors import ArgumentError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import cast, number
from lapilli.frontend.windows import Window, convolve
from lapilli.onnx.operators.activations import FUSED
from lapilli.onnx.operators.registry import contributed, operator

Sizes = Sequence[int] | None
AUTO_PADS = {"auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


def windows_over(
    x: Matrix,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
) -> list[Window]:
    """Check a convolution's or a pool's attributes, and return a window for each spatial axis."""
    rank = len(kernel_shape)
    if not rank or x.ndim != rank + 2:
        raise ShapeError(
            f"a kernel {list(kernel_shape)} needs an input [N, C] and {rank or 'some'} more axes, "
            f"not {list(x.shape)}"
        )
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads or [0] * 2 * rank
    lengths_fit = len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    if not lengths_fit or min(*kernel_shape, *strides, *dilations) < 1 or min(pads) < 0:
        raise ArgumentError(
            f"the kernel {list(kernel_shape)}, strides {strides}, dilations {dilations} and pads "
            f"{pads} must fit each other, and only pads may be zero"
        )
    windows = list(map(Window, kernel_shape, strides, dilations, pads[:rank], pads[rank:]))
    if auto_pad != "NOTSET":
        for axis, (window, size) in enumerate(zip(windows, x.shape[2:], strict=True)):
            missing = max(window.span(ceil_div(size, window.stride)) - size, 0)
            windows[axis] = _padded_by(window, 0 if auto_pad == "VALID" else missing, auto_pad)
    return windows


def _padded_by(window: Window, total: int, auto_pad: str) -> Window:
    """Split padding evenly. An odd element goes to the end for SAME_UPPER, else to the start."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return window._replace(before=before, after=total - before)


def _windows_of(
    x: Matrix, weight: Matrix, kernel_shape: Sizes = None, **geometry: Any
) -> list[Window]:
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise ShapeError(f"kernel_shape is {kernel_shape}, but the weight is {list(weight.shape)}")
    return windows_over(x, weight.shape[2:], **geometry)


@operator("Conv", choices=AUTO_PADS)
def conv(
    x: Matrix, weight: Matrix, bias: Matrix | None = None, *, group: int = 1, **geometry: Any
) -> Matrix:
    return convolve(x, weight, bias, _windows_of(x, weight, **geometry), group)


@operator("ConvTranspose", choices=AUTO_PADS)
def conv_transpose(
    x: Matrix,
    weight: Matrix,
    bias: Matrix | None = None,
    *,
    auto_pad: str,
    group: int,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    **geometry: Any,
) -> Matrix:
    stated = _windows_of(x, weight, **geometry)
    extras = output_padding or [0] * len(stated)
    targets = output_shape[-len(stated) :] if output_shape else [None] * len(stated)
    windows = []
    for window, size, extra, target in zip(stated, x.shape[2:], extras, targets, strict=True):
        full = window.span(size) + extra
        if target is None and auto_pad != "NOTSET":
            target = full if auto_pad == "VALID" else size * window.stride
        if target is not None:
            window = _padded_by(window, max(full - target, 0), auto_pad)
            extra += max(target - full, 0)
        windows.append(window._replace(after=window.after - extra))
    return convolve(x, weight, bias, windows, group, transposed=True)


@contributed("FusedConv", choices={"activation": FUSED, **AUTO_PADS})
def fused_conv(
    x: Matrix,
    weight: Matrix,
    bias: Matrix | None = None,
    residual: Matrix | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Matrix:
    y = conv(x, weight, bias, **geometry)
    y = y if residual is None else y + residual
    return FUSED[activation](y, *activation_params) if activation else y


@operator("STFT", host=("frame_step", "frame_length"))
def short_time_transform(
    signal: Matrix,
    frame_step: Array,
    window: Matrix | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int,
) -> Matrix:
    """Convolve the signal with each frequency's cosine and sine."""
    signal = signal[..., None] if signal.ndim == 2 else signal
    if signal.ndim != 3 or signal.shape[2] not in (1, 2):
        raise ShapeError(f"the signal {list(signal.shape)} must be [batch, length, 1 or 2]")
    usual = signal.shape[1] if window is None else window.size
    length = usual if frame_length is None else number(frame_length, "frame_length")
    bins = length // 2 + 1 if onesided else length
    basis = values.beside(signal, _waves(bins, length)[:, : signal.shape[2]])
    basis = basis if window is None else basis * cast(window, FLOAT32)
    sums = ops.conv1d(cast(signal, FLOAT32).mT, basis, stride=number(frame_step, "frame_step"))
    return sums.mT.reshape(len(signal), -1, bins, 2)


@functools.lru_cache(maxsize=2)
def _waves(bins: int, length: int) -> Array:
    """Return the filters `[bins * 2, 2, length]` from a complex signal to each complex bin."""
    values.check_folded((bins, 4, length))
    angles = 2 * np.pi / length * (np.outer(np.arange(bins), np.arange(length)) % length)
    cos, sin = np.cos(angles).round(14), np.sin(angles).round(14)
    waves = np.array([[cos, sin], [-sin, cos]], np.float32) + np.float32(0)
    return waves.transpose(2, 0, 1, 3).reshape(2 * bins, 2, length)

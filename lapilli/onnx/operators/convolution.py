"""Conv and ConvTranspose."""

from collections.abc import Sequence

from lapilli.base.errors import ShapeError
from lapilli.engine.matrix import Matrix
from lapilli.frontend.windows import convolve
from lapilli.onnx.operators.registry import operator
from lapilli.onnx.operators.windows import (
    AUTO_PADS,
    auto_padded,
    given_windows,
    padded_by,
)

Sizes = Sequence[int] | None


@operator("Conv", choices=AUTO_PADS)
def conv(
    x: Matrix,
    weight: Matrix,
    bias: Matrix | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sizes = None,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
) -> Matrix:
    windows = given_windows(x.shape, _kernel(weight, kernel_shape), strides, dilations, pads)
    windows = auto_padded(windows, x.shape[2:], auto_pad)
    return convolve(x, weight, bias, windows, group)


@operator("ConvTranspose", choices=AUTO_PADS)
def conv_transpose(
    x: Matrix,
    weight: Matrix,
    bias: Matrix | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sizes = None,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
) -> Matrix:
    given = given_windows(x.shape, _kernel(weight, kernel_shape), strides, dilations, pads)
    extras = output_padding or [0] * len(given)
    targets = output_shape[-len(given) :] if output_shape else [None] * len(given)
    windows = []
    for window, size, extra, target in zip(given, x.shape[2:], extras, targets, strict=True):
        full = window.span(size) + extra
        if target is None and auto_pad != "NOTSET":
            target = full if auto_pad == "VALID" else size * window.stride
        if target is not None:
            window = padded_by(window, max(full - target, 0), auto_pad)
            extra += max(target - full, 0)
        windows.append(window._replace(after=window.after - extra))
    return convolve(x, weight, bias, windows, group, transposed=True)


def _kernel(weight: Matrix, declared: Sizes) -> Sequence[int]:
    if declared and tuple(declared) != weight.shape[2:]:
        raise ShapeError(f"kernel_shape is {declared}, but the weight is {list(weight.shape)}")
    return weight.shape[2:]

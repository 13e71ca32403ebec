"""Convolutions, and their gradients, which are convolutions too."""

from collections.abc import Sequence

from lapilli import Matrix
from lapilli.frontend.windows import Window, convolve
from lapilli.torch.aten.rules import Sizes, each_axis, maps


def _windows(weight: Matrix, stride: Sizes, padding: Sizes, dilation: Sizes) -> list[Window]:
    columns = (each_axis(sizes, weight.ndim - 2) for sizes in (stride, dilation, padding, padding))
    return [Window(*column) for column in zip(weight.shape[2:], *columns, strict=True)]


@maps("convolution", floats=True, weights=[1])
def convolution(
    x: Matrix,
    weight: Matrix,
    bias: Matrix | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Matrix:
    windows = _windows(weight, stride, padding, dilation)
    if transposed:
        extras = zip(windows, each_axis(output_padding, len(windows)), strict=True)
        windows = [window._replace(after=window.after - extra) for window, extra in extras]
    return convolve(x, weight, bias, windows, groups, transposed=transposed)


@maps("convolution_backward", floats=True, weights=[2])
def convolution_backward(
    grad: Matrix,
    x: Matrix,
    weight: Matrix,
    bias_shape: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Matrix | None, Matrix | None, Matrix]:
    windows = _windows(weight, stride, padding, dilation)
    dbias = grad.sum([0, *range(2, grad.ndim)])
    if not x.size:
        return x, x.engine.zeros(weight.shape), dbias
    dx = dweight = None
    if wanted[0] and transposed:
        dx = _cropped(convolve(grad, weight, None, windows, groups), x.shape)
    elif wanted[0]:
        sizes = zip(windows, grad.shape[2:], x.shape[2:], strict=True)
        back = [w._replace(after=w.span(count) - w.before - size) for w, count, size in sizes]
        dx = convolve(grad, weight, None, back, groups, transposed=True)
    if wanted[1]:
        large, small = (grad, x) if transposed else (x, grad)
        dweight = _cropped(_correlated(large, small, windows, groups), weight.shape)
    return dx, dweight, dbias


def _correlated(large: Matrix, small: Matrix, windows: Sequence[Window], groups: int) -> Matrix:
    """Compute the weight's gradient as a convolution over the batch, with `small` as its kernel."""
    batch, channels, *rest = large.shape
    by_group = large.reshape(batch, groups, channels // groups, *rest).swapaxes(0, 2)
    swapped = [
        w._replace(taps=count, stride=w.dilation, dilation=w.stride)
        for w, count in zip(windows, small.shape[2:], strict=True)
    ]
    images = by_group.reshape(channels // groups, groups * batch, *rest)
    sums = convolve(images, small.swapaxes(0, 1), None, swapped, groups)
    return sums.swapaxes(0, 1)


def _cropped(x: Matrix, shape: Sizes) -> Matrix:
    return x[tuple(map(slice, shape))]

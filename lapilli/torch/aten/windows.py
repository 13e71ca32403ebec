"""Convolutions and pools, and their gradients."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lapilli import Matrix, ops
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.frontend import values
from lapilli.frontend.graph import Call
from lapilli.frontend.values import cast
from lapilli.frontend.windows import Window, convolve, max_pool_indices, pool
from lapilli.torch.aten.gradients import gradients_of
from lapilli.torch.aten.rules import Sizes, each_axis, maps


def _windows(rank: int, taps: Sizes, stride: Sizes, padding: Sizes, dilation: Any) -> list[Window]:
    columns = (taps, stride or taps, dilation, padding, padding)
    return list(map(Window, *(each_axis(column, rank) for column in columns)))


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
    windows = _windows(weight.ndim - 2, weight.shape[2:], stride, padding, dilation)
    if transposed:
        extras = zip(windows, each_axis(output_padding, len(windows)), strict=True)
        windows = [window._replace(after=window.after - extra) for window, extra in extras]
    return convolve(x, weight, bias, windows, groups, transposed=transposed)


@maps("convolution_backward", floats=True, weights=[2])
def convolution_backward(
    grad: Matrix, x: Matrix, weight: Matrix, bias_shape: Sizes | None, *rest: Any
) -> Sequence[Matrix | None]:
    *geometry, wanted = rest
    # The weight may be stored in 16 bits, but its gradient has the model's type.
    inputs = (x, cast(weight, x.dtype), x.engine.zeros(grad.shape[1], x.dtype))
    if not x.size:
        return [ops.zeros_like(each) for each in inputs]
    return gradients_of(lambda *each: convolution(*each, *geometry), grad, *inputs, wanted=wanted)


def _rank(call: Call) -> int:
    return 3 if "3d" in call.node.name else 2


def _batched(x: Matrix, call: Call) -> Matrix:
    return x if x.ndim == _rank(call) + 2 else x[None]


def _unbatched(y: Matrix, x: Matrix) -> Matrix:
    return y if y.ndim == x.ndim else y[0]


@maps("max_pool2d_with_indices max_pool3d_with_indices", floats=True)
def max_pool(x: Matrix, *geometry: Any, call: Call) -> tuple[Matrix, Matrix | None]:
    windows, images = _windows(_rank(call), *geometry[:4]), _batched(x, call)
    y = pool("max", images, windows, ceil_mode=geometry[4])
    if not call.uses(1):
        return _unbatched(y, x), None
    indices = values.beside(x, max_pool_indices(images, y, windows, 0)) if y.size else y
    return _unbatched(y, x), _unbatched(indices, x)


def _divisors(windows: Sequence[Window], x: Matrix, y: Matrix, count_include_pad: bool) -> Array:
    """Return the number of taps that each window of an average counts."""
    counts = [
        window.divisors(y.shape[axis], x.shape[axis], count_include_pad)
        for axis, window in enumerate(windows, -len(windows))
    ]
    return np.asarray(functools.reduce(np.multiply.outer, counts), np.float32)


@maps("avg_pool2d avg_pool3d", floats=True)
def average_pool(x: Matrix, *geometry: Any, call: Call) -> Matrix:
    taps, stride, padding, ceil_mode, count_include_pad, divisor = geometry
    windows = _windows(_rank(call), taps, stride, padding, 1)
    y = pool(
        "avg", _batched(x, call), windows, ceil_mode=ceil_mode, count_include_pad=count_include_pad
    )
    y = _unbatched(y, x)
    return y if divisor is None else y * (_divisors(windows, x, y, count_include_pad) / divisor)


@maps("lapilli::max_pool_backward")
def max_pool_backward(grad: Matrix, x: Matrix, rank: int, *geometry: Any) -> Any:
    windows = _windows(rank, *geometry[:4])

    def forward(x: Matrix) -> Matrix:
        images = x if x.ndim == rank + 2 else x[None]
        return _unbatched(pool("max", images, windows, ceil_mode=geometry[4]), x)

    return gradients_of(forward, grad, x)[0]


@maps("avg_pool2d_backward avg_pool3d_backward")
def average_pool_backward(grad: Matrix, x: Matrix, *geometry: Any, call: Call) -> Any:
    return gradients_of(lambda x: average_pool(x, *geometry, call=call), grad, x)[0]


def _members(size: int, count: int) -> Array:
    """Return a mask `[count, size]` of the elements in each window of an adaptive pool."""
    ends = [
        (window * size // count, ceil_div((window + 1) * size, count)) for window in range(count)
    ]
    first, last = np.array(ends).T[..., None]
    return np.asarray((np.arange(size) >= first) & (np.arange(size) < last))


def _gathered(x: Matrix, axis: int, members: Array, fill: float) -> Matrix:
    """Gather each window along a new axis after `axis`, and pad it to the longest with `fill`."""
    indices = np.argsort(~members, 1, kind="stable")[:, : members.sum(1).max()]
    real = np.take_along_axis(members, indices, 1).reshape(*indices.shape, *[1] * (-1 - axis))
    taken = ops.take(x, indices, axis)
    return taken if real.all() else ops.where(real, taken, fill)


def _lengths(members: Array, axis: int) -> Array:
    return np.asarray(members.sum(1), np.float32).reshape(-1, *[1] * (-1 - axis))


@maps("_adaptive_avg_pool2d _adaptive_avg_pool3d", floats=True)
def adaptive_average_pool(x: Matrix, counts: Sizes, *, call: Call) -> Matrix:
    y = cast(x, FLOAT32)
    for axis, count in enumerate(each_axis(counts, _rank(call)), -_rank(call)):
        members = _members(y.shape[axis], count)
        y = _gathered(y, axis, members, 0).sum(axis) / _lengths(members, axis)
    return y


@maps("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def adaptive_average_pool_backward(grad: Matrix, x: Matrix, *, call: Call) -> Any:
    if not grad.size:
        return ops.zeros_like(x)
    counts = grad.shape[-_rank(call) :]
    return gradients_of(lambda x: adaptive_average_pool(x, counts, call=call), grad, x)[0]


@maps("adaptive_max_pool2d adaptive_max_pool3d", floats=True)
def adaptive_max_pool(x: Matrix, counts: Sizes, *, call: Call) -> tuple[Matrix, Matrix]:
    """The last axis goes first, so that the first of equal elements wins."""
    sizes, counts = x.shape[-_rank(call) :], each_axis(counts, _rank(call))
    if not x.size or 0 in counts:
        return (x.engine.zeros((*x.shape[: -len(counts)], *counts)),) * 2
    indices = ops.broadcast_to(x.engine.arange(math.prod(sizes)).reshape(sizes), x.shape)
    for axis in range(-1, -len(sizes) - 1, -1):
        members = _members(sizes[axis], counts[axis])
        windows, named = (
            _gathered(x, axis, members, -math.inf),
            _gathered(indices, axis, members, 0),
        )
        best = windows.argmax(axis, keepdims=True)
        x, indices = windows.max(axis), ops.take_along_axis(named, best, axis).squeeze(axis)
    return x, indices


@maps("adaptive_max_pool2d_backward adaptive_max_pool3d_backward")
@maps("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def max_pool_backward_by_indices(grad: Matrix, x: Matrix, *rest: Any, call: Call) -> Matrix:
    """The last argument has the index, within its plane, that each window chose."""
    planes = math.prod(x.shape[: -_rank(call)])
    zeros, indices, grad = (
        each.reshape(planes, -1) for each in (ops.zeros_like(x), rest[-1], grad)
    )
    return ops.scatter_add(zeros, indices, grad, 1).reshape(x.shape)

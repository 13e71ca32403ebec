"""Convolutions and pools, and their gradients."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lapilli import Matrix, ops
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.frontend import values
from lapilli.frontend.graph import Call
from lapilli.frontend.scattering import scatter_along
from lapilli.frontend.values import cast
from lapilli.frontend.windows import Window, convolve, max_pool_indices, pool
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
    windows = _windows(weight.ndim - 2, weight.shape[2:], stride, padding, dilation)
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


def _scatter_taps(
    x: Matrix, counts: Sizes, windows: Sequence[Window], gradient: Callable[[Sizes], Matrix]
) -> Matrix:
    """Return x's gradient, to which each tap of the windows adds its own where it lies."""
    outer, sizes = x.shape[: -len(windows)], x.shape[-len(windows) :]
    triples = list(zip(windows, counts, sizes, strict=True))
    total = x.engine.zeros((*outer, *(max(w.span(c), w.before + n) for w, c, n in triples)))
    for tap in itertools.product(*(range(window.taps) for window in windows)):
        starts = (t * window.dilation for t, window in zip(tap, windows, strict=True))
        key = (
            slice(s, s + c * w.stride, w.stride)
            for s, (w, c, _) in zip(starts, triples, strict=True)
        )
        view = total[..., *key]
        view.assign(view + gradient(tap))
    return total[..., *(slice(w.before, w.before + n) for w, _, n in triples)]  # type: ignore[no-any-return]


@maps("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def max_pool_backward(grad: Matrix, x: Matrix, *geometry: Any, call: Call) -> Matrix:
    windows, chosen = _windows(_rank(call), *geometry[:4]), geometry[5]
    sizes, counts = x.shape[-len(windows) :], grad.shape[-len(windows) :]

    def gradient(tap: Sizes) -> Matrix:
        """A tap in the padding may match, but is cropped."""
        along = (w.coordinates(c)[:, t] for w, c, t in zip(windows, counts, tap, strict=True))
        indices = np.ravel_multi_index(np.ix_(*along), sizes, mode="clip")
        return ops.where(chosen == indices, grad, 0)

    return _scatter_taps(x, counts, windows, gradient)


@maps("avg_pool2d_backward avg_pool3d_backward")
def average_pool_backward(grad: Matrix, x: Matrix, *geometry: Any, call: Call) -> Matrix:
    taps, stride, padding, _, count_include_pad, divisor = geometry
    windows = _windows(_rank(call), taps, stride, padding, 1)
    gradient = grad / (divisor or _divisors(windows, x, grad, count_include_pad))
    return _scatter_taps(x, grad.shape[-len(windows) :], windows, lambda tap: gradient)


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
def adaptive_average_pool_backward(grad: Matrix, x: Matrix, *, call: Call) -> Matrix:
    if not grad.size:
        return ops.zeros_like(x)
    for axis in range(-_rank(call), 0):
        members = _members(x.shape[axis], grad.shape[axis])
        grad = _gathered(grad / _lengths(members, axis), axis, members.T, 0).sum(axis)
    return grad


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
def adaptive_max_pool_backward(grad: Matrix, x: Matrix, indices: Matrix, *, call: Call) -> Matrix:
    planes = math.prod(x.shape[: -_rank(call)])
    zeros, indices = ops.zeros_like(x).reshape(planes, -1), indices.reshape(planes, -1)
    return scatter_along(zeros, indices, grad.reshape(planes, -1), 1, "add").reshape(x.shape)

"""The backward ops of pooling. Their `geometry` is the attributes of the pool's contract."""

import math
from typing import Any

import numpy as np

from lapilli.base.errors import DTypeError, LimitError
from lapilli.base.integers import power_of_two
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import INT32, Array
from lapilli.engine.layout import Layout, Shape, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.pool import pooling
from lapilli.ops.pool.pooling import Axis, axes_of, infer_pool
from lapilli.ops.reduce import teams

INDICES_KERNEL = Kernel("pool_indices", "pool/indices.comp")
BACKWARD_KERNEL = Kernel("pool_backward", "pool/backward.comp")
_MOST_COVERS = (
    2**15
)  # One invocation loops over them, which must stay under a software driver's cap.
_FEW_COVERS = 9  # These need no loop.


def max_pool2d_indices(x: Matrix, **geometry: Any) -> Matrix:
    """Return the index in its plane of the element that each window chooses, or -1 if it has none.

    As in PyTorch, that is the first of the greatest elements, or else the last NaN.
    """
    return apply(MAX_POOL_INDICES, (x,), geometry)[0]


def max_pool2d_backward(grad: Matrix, indices: Matrix, *, size: Shape, **geometry: Any) -> Matrix:
    """Return the gradient of planes of this `size`. An index outside its window gives none."""
    return apply(MAX_POOL_BACKWARD, (grad, indices), {"size": size, **geometry})[0]


def avg_pool2d_backward(grad: Matrix, *, size: Shape, **geometry: Any) -> Matrix:
    """Return the gradient of planes of this `size`."""
    return apply(AVG_POOL_BACKWARD, (grad,), {"size": size, **geometry})[0]


def _infer_indices(x: Spec, **geometry: Any) -> Spec:
    op = "max_pool2d_indices"
    y = infer_pool(op, x, **geometry)
    arguments.floating(op, x=x)
    down, across = axes_of(x.shape, **geometry)
    if down.reads * across.reads > pooling.LONGEST_WINDOW or down.size * across.size >= 2**31:
        raise LimitError(
            f"{op}: a window of {[down.reads, across.reads]} may hold {pooling.LONGEST_WINDOW} "
            f"elements, and a plane of x {list(x.shape)} fewer than 2^31"
        )
    return Spec(y.shape, INT32)


def _coordinates(axis: Axis) -> tuple[Array, Array]:
    """Return the coordinates `[outputs, reads]` of the taps, and whether each meets the input."""
    taps = axis.taps_before(0)[:, None] + np.arange(axis.reads)
    starts = np.arange(axis.outputs)[:, None] * axis.stride - axis.before
    inside = taps < axis.taps_before(axis.size)[:, None]
    return np.where(inside, starts + taps * axis.dilation, 0), inside


def _reference_indices(x: Array, **geometry: Any) -> Expected:
    (lines, down), (columns, across) = map(_coordinates, axes_of(x.shape, **geometry))
    x, shape = bounds.wide(x), (*x.shape[:-2], len(lines), len(columns))
    best, chosen = np.full(shape, -np.inf), np.full(shape, -1)
    for line, inside in zip(lines.T, down.T, strict=True):
        counts = inside[:, None, None] & across
        values = np.where(counts, x[..., line, :][..., columns], -np.inf)
        top, is_nan = values.max(-1), np.isnan(values)
        last_nan = columns.shape[1] - 1 - is_nan[..., ::-1].argmax(-1)
        tap = np.where(np.isnan(top), last_nan, values.argmax(-1))
        wins = counts.any(-1) & ((top > best) | np.isnan(top) | (chosen < 0))
        index = line[:, None] * x.shape[-1] + columns[np.arange(len(columns)), tap]
        best, chosen = np.where(wins, top, best), np.where(wins, index, chosen)
    return Expected(chosen)


def _lower_indices(b: Builder, x: Layout, y: Layout, **geometry: Any) -> None:
    down, across = axes_of(x.shape, **geometry)
    planes, area = math.prod(y.shape[:-2]), down.reads * across.reads
    x, y = strided.reshaped(b, x, planes, 1, *x.shape[-2:]), y.view(planes, *y.shape[-2:])
    if area > pooling.longest_lone_window(b):
        size = min(power_of_two(area // 8), teams.largest_team(b.target))
        workers = teams.Teams(size, max(size, 64), across.outputs, 1)
    else:
        strips = b.choose("pool", pooling.whole_window_ways(b)) == "strips"
        workers = teams.Teams(1, b.group_size(), across.outputs, pooling.STRIP if strips else 1)
    side = max(down.reads, across.reads)
    constants = {"DILATED": max(down.dilation, across.dilation) > 1, "SMALL": side * (side <= 3)}
    push, cost = down.push("y") | across.push("x"), 8.0 * y.size * area
    teams.dispatch(b, INDICES_KERNEL, workers, {"y": y, "x": x}, push, constants, flops=cost)


def _infer_backward(op: str, grad: Spec, *, size: Shape, **geometry: Any) -> Spec:
    arguments.require(op, grad=grad)
    arguments.floating(op, grad=grad)
    x = Spec((*grad.shape[:-2], *size), grad.dtype)
    arguments.shaped(
        op, infer_pool(op, x, **geometry).shape, "that of the pool's result", grad=grad
    )
    down, across = axes_of(size, **geometry)
    if (covers := down.covers(1) * across.covers(4)) > _MOST_COVERS:
        raise LimitError(
            f"{op}: up to {covers} windows overlap in x {list(x.shape)}, and the limit is "
            f"{_MOST_COVERS}; use a longer stride or a shorter window"
        )
    return x


def _infer_max(grad: Spec, indices: Spec, **attributes: Any) -> Spec:
    op = "max_pool2d_backward"
    x = _infer_backward(op, grad, **attributes)
    arguments.require(op, indices=indices)
    arguments.shaped(op, grad.shape, "the shape of grad", indices=indices)
    if indices.dtype != INT32:
        raise DTypeError(f"{op}: indices is {indices}, but must be int32")
    return x


def _infer_average(grad: Spec, **attributes: Any) -> Spec:
    return _infer_backward("avg_pool2d_backward", grad, **attributes)


def _with_bound(sums: Array, magnitudes: Array, down: Axis, across: Axis) -> Expected:
    terms = down.covers(1) * across.covers(1)
    return Expected(sums, (terms / 2 + 8) * UNIT * np.nan_to_num(magnitudes, posinf=0))


def _is_tap(places: Array, axis: Axis) -> Array:
    """Say whether each coordinate `[..., outputs]` is one that its output's window reads."""
    taps, inside = _coordinates(axis)
    return np.asarray(((places[..., None] == taps) & inside).any(-1))


def _reference_max(grad: Array, indices: Array, *, size: Shape, **geometry: Any) -> Expected:
    planes, grad = math.prod(grad.shape[:-2]), bounds.wide(grad)
    down, across = axes_of(size, **geometry)
    lines, columns = np.divmod(indices, size[1])
    inside = _is_tap(lines.swapaxes(-1, -2), down).swapaxes(-1, -2) & _is_tap(columns, across)
    indices = np.where(inside, indices, -1)
    chosen = indices.reshape(planes, math.prod(grad.shape[-2:]))
    both = np.zeros((2, planes, math.prod(size) + 1))  # The last element takes the index -1.
    for total, terms in zip(both, (grad, np.abs(grad)), strict=True):
        np.add.at(total, (np.arange(planes)[:, None], chosen), terms.reshape(chosen.shape))
    sums, magnitudes = both[..., :-1].reshape(2, *grad.shape[:-2], *size)
    return _with_bound(sums, magnitudes, down, across)


def _reference_average(grad: Array, *, size: Shape, **geometry: Any) -> Expected:
    down, across = axes_of(size, **geometry)
    both = np.stack([bounds.wide(grad), np.abs(bounds.wide(grad))])
    for axis in (across, down):
        places, inside = _coordinates(axis)
        counts = axis.taps_before(axis.counted[1]) - axis.taps_before(axis.counted[0])
        shares, total = both / np.maximum(counts, 1), np.zeros((*both.shape[:-1], axis.size))
        np.add.at(total.T, places[inside], shares.T[inside.nonzero()[0]])
        both = total.swapaxes(-1, -2)
    return _with_bound(both[0], both[1], down, across)


def _covers_of_quads(axis: Axis) -> int:
    """Return the most windows that span any of four neighbours that start at a multiple of 4."""
    starts = axis.before + np.arange(0, min(axis.size, 4 * axis.stride), 4)
    spans = (starts + 3) // axis.stride - (starts - axis.extent) // axis.stride
    return min(axis.outputs, int(spans.max()))


def _lower_backward(
    b: Builder, grad: Layout, indices: Layout | None, dx: Layout, *, size: Shape, **geometry: Any
) -> None:
    down, across = axes_of(size, **geometry)
    planes = math.prod(dx.shape[:-2])
    shape = (planes, 1, *grad.shape[-2:])
    if indices:  # The kernel reads both at one place.
        grad, indices = strided.contiguous(b, grad), strided.contiguous(b, indices).view(*shape)
    grad = strided.reshaped(b, grad, *shape)
    views = {"dx": dx.view(planes, *size), "grad": grad, "chosen": indices}
    constants = {"STRIDE_Y": down.stride, "STRIDE_X": across.stride}
    constants["DILATED"] = max(down.dilation, across.dilation) > 1
    covers_x = _covers_of_quads(across)
    covers = down.covers(1) * covers_x
    if 0 < covers <= _FEW_COVERS:
        constants |= {"COVERS_Y": down.covers(1), "COVERS_X": covers_x}
    push = {**down.push("y"), **across.push("x"), "outputs_y": down.outputs}
    push["outputs_x"] = across.outputs
    push = {name: value for name, value in push.items() if name in BACKWARD_KERNEL.interface.push}
    workers = teams.spread(b, across.size, 1 if covers > 256 else None)
    cost = 4.0 * dx.size * covers
    teams.dispatch(b, BACKWARD_KERNEL, workers, views, push, constants, flops=cost)


def _lower_average(b: Builder, grad: Layout, dx: Layout, **attributes: Any) -> None:
    _lower_backward(b, grad, None, dx, **attributes)


_BOUND = "(n / 2 + 8) * 2^-24 times the sum of the magnitudes that the n covering windows give"
MAX_POOL_INDICES = register(
    Contract("max_pool2d_indices", _infer_indices, _reference_indices, "exact"), _lower_indices
)
MAX_POOL_BACKWARD = register(
    Contract("max_pool2d_backward", _infer_max, _reference_max, _BOUND), _lower_backward
)
AVG_POOL_BACKWARD = register(
    Contract("avg_pool2d_backward", _infer_average, _reference_average, _BOUND), _lower_average
)

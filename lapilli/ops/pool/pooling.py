"""Max and average pooling over the last two axes."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from lapilli.base.errors import ArgumentError, DTypeError, LimitError, ShapeError
from lapilli.base.integers import ceil_div, power_of_two
from lapilli.engine.call import apply
from lapilli.engine.contract import Expected, register_shared
from lapilli.engine.dtypes import BOOL, FLOAT32, INT32, Array
from lapilli.engine.layout import Layout, Shape, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.overrides import Overridable
from lapilli.ops.reduce import teams

Pair = int | tuple[int, int]
Padding = Pair | tuple[int, int, int, int]
KERNEL = Kernel("pool", "pool/pool.comp")
LONGEST_WINDOW = 128 * bounds.LONGEST_CHAIN  # what the least team that a device must have can add
_FURTHEST = 2**30  # the shader adds two coordinates in an int32
STRIP = 8


def max_pool2d(
    x: Matrix,
    kernel_size: Pair,
    *,
    stride: Pair | None = None,
    padding: Padding = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Matrix:
    """The greatest value in each window of `x` `[N, C, H, W]` or `[C, H, W]`; NaN if it has one.

    `stride` is the window's size unless given. `padding` is a number, a pair, or (top, left,
    bottom, right), and at most half the window.

    >>> ops.max_pool2d(x, 3, stride=2, padding=1)
    """
    attributes = _attributes("max_pool2d", kernel_size, stride, padding, dilation, ceil_mode)
    return apply(MAX_POOL, (x,), attributes)[0]


def avg_pool2d(
    x: Matrix,
    kernel_size: Pair,
    *,
    stride: Pair | None = None,
    padding: Padding = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Matrix:
    """Return the mean of each window. The windows are those of `max_pool2d`.

    Padding counts as zeros unless `count_include_pad` is false. With `ceil_mode` a window may reach
    beyond the padding, and that part never counts.
    """
    attributes = _attributes("avg_pool2d", kernel_size, stride, padding, dilation, ceil_mode)
    counted = arguments.flag(count_include_pad, "avg_pool2d", "count_include_pad")
    return apply(AVG_POOL, (x,), {**attributes, "count_include_pad": counted})[0]


def _attributes(
    op: str, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> dict[str, Any]:
    window = arguments.pair(kernel_size, op, "kernel_size", 1)
    sides = arguments.sides(padding, op)
    if any(side > size // 2 for side, size in zip(sides, window * 2, strict=True)):
        raise ArgumentError(
            f"{op}: padding {list(sides)} must be at most half of kernel_size {list(window)}"
        )
    return {
        "kernel_size": window,
        "stride": window if stride is None else arguments.pair(stride, op, "stride", 1),
        "padding": sides,
        "dilation": arguments.pair(dilation, op, "dilation", 1),
        "ceil_mode": arguments.flag(ceil_mode, op, "ceil_mode"),
    }


@dataclass(frozen=True)
class Axis:
    """The windows along one axis of `size` elements. The defaults leave the axis as it is."""

    size: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    ceil_mode: bool = False
    counts_padding: bool = False

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        room = self.before + self.size + self.after - self.extent
        if not self.ceil_mode:
            return room // self.stride + 1
        last = ceil_div(room, self.stride)
        return last + (last * self.stride < self.before + self.size)  # none starts past the input

    @property
    def counted(self) -> tuple[int, int]:
        """The coordinates whose taps count in an average's divisor."""
        return (-self.before, self.size + self.after) if self.counts_padding else (0, self.size)

    @property
    def reads(self) -> int:
        """The most taps of one window that meet the input."""
        return min(self.taps, ceil_div(self.size, self.dilation))

    def covers(self, length: int) -> int:
        """The most windows that span any of `length` neighbours."""
        return min(self.outputs, ceil_div(self.extent + length - 1, self.stride))

    def taps_before(self, edge: int) -> Array:
        """For each window, how many of its taps lie before a coordinate."""
        starts = np.arange(self.outputs, dtype=np.int64) * self.stride - self.before
        return np.asarray(np.clip(-((starts - edge) // self.dilation), 0, self.taps))

    def push(self, suffix: str) -> dict[str, int]:
        names = ("size", "taps", "stride", "dilation", "before")
        fields = {name: getattr(self, name) for name in names}
        fields["counted_from"], fields["counted_to"] = self.counted
        return {f"{name}_{suffix}": value for name, value in fields.items()}


def axes_of(
    shape: Shape,
    *,
    kernel_size: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    ceil_mode: bool,
    count_include_pad: bool = False,
) -> list[Axis]:
    columns = zip(shape[-2:], kernel_size, stride, dilation, padding[:2], padding[2:], strict=True)
    axis = functools.partial(Axis, ceil_mode=ceil_mode, counts_padding=count_include_pad)
    return [axis(*column) for column in columns]


def infer_pool(op: str, x: Spec, **attributes: Any) -> Spec:
    arguments.require(op, x=x)
    if op == "avg_pool2d":
        arguments.floating(op, x=x)
    elif x.dtype == BOOL:
        raise DTypeError(f"{op}: is not defined for bool matrices; use astype")
    if x.ndim not in (3, 4) or 0 in x.shape[-3:]:
        raise ShapeError(
            f"{op}: x has shape {list(x.shape)}, but must be [N, C, H, W] or [C, H, W], "
            "in which only N may be 0"
        )
    axes = axes_of(x.shape, **attributes)
    for name, axis in zip(("height", "width"), axes, strict=True):
        padded = axis.before + axis.size + axis.after
        if axis.outputs < 1:
            raise ShapeError(
                f"{op}: a window that spans {axis.extent} leaves no output in the padded {name} "
                f"of {padded} (x {list(x.shape)})"
            )
        if axis.reads > LONGEST_WINDOW or max(padded, axis.extent, axis.stride) >= _FURTHEST:
            raise LimitError(
                f"{op}: the padded {name} is {padded}, the window {axis.taps} and the stride "
                f"{axis.stride}; a window may read {LONGEST_WINDOW} elements along an axis, and "
                f"each length must be below {_FURTHEST}"
            )
    return Spec((*x.shape[:-2], axes[0].outputs, axes[1].outputs), x.dtype)


def _slide(x: Array, axis: Axis, combine: np.ufunc, neutral: float) -> Array:
    """Combine the taps of each window along the last axis, then swap the last two axes."""
    first, last = axis.taps_before(0), axis.taps_before(axis.size)
    starts = np.arange(axis.outputs, dtype=np.int64) * axis.stride - axis.before
    result = np.full((*x.shape[:-1], axis.outputs), neutral, np.float64)
    block = max(1, 2**22 // max(result.size, 1))  # taps at a time, to bound the memory
    for tap in range(0, axis.reads, block):
        taps = first[:, None] + np.arange(tap, min(tap + block, axis.reads))
        values = x[..., np.clip(starts[:, None] + taps * axis.dilation, 0, axis.size - 1)]
        result = combine(
            result, combine.reduce(np.where(taps < last[:, None], values, neutral), -1)
        )
    return result.swapaxes(-1, -2)


def _reference(op: str, x: Array, **attributes: Any) -> Expected:
    down, across = axes_of(x.shape, **attributes)

    def pooled(values: Array, combine: np.ufunc, neutral: float) -> Array:
        return _slide(_slide(values, across, combine, neutral), down, combine, neutral)

    values = bounds.wide(x)
    if op == "max_pool2d":
        return Expected(pooled(values, np.maximum, -(2**31) if x.dtype == INT32 else -np.inf))
    counts = [a.taps_before(a.counted[1]) - a.taps_before(a.counted[0]) for a in (down, across)]
    divisor = np.maximum(np.outer(*counts), 1)
    magnitude = pooled(np.abs(np.nan_to_num(values, posinf=0, neginf=0)), np.add, 0)
    error = bounds.sum_error(down.reads * across.reads + 16, magnitude) / divisor
    overflows = magnitude > np.finfo(FLOAT32).max
    return Expected(pooled(values, np.add, 0) / divisor, np.where(overflows, np.inf, error))


def _lower(op: str, b: Builder, x: Layout, y: Layout, **attributes: Any) -> None:
    down, across = axes_of(x.shape, **attributes)
    planes = y.size // (down.outputs * across.outputs)
    x, y = strided.reshaped(b, x, planes, *x.shape[-2:]), y.view(planes, *y.shape[-2:])
    way = b.choose("pool", _ways(b, down, across))
    if way != "separable":
        strip = STRIP if way == "strips" else 1
        _dispatch(b, op, x, y, down, across, teams.Teams(1, b.group_size(), y.shape[2], strip))
        return
    halfway = b.temporary(
        (planes, down.size, across.outputs), INT32 if x.dtype == INT32 else FLOAT32
    )
    _along_rows(b, op, x, halfway, across)
    _along_rows(b, op, halfway.move_last(1), y.move_last(1), down)


@Overridable
def whole_window_ways(b: Builder) -> list[str]:
    return ["outputs", "strips"]


@Overridable
def longest_lone_window(b: Builder) -> int:
    """The most taps that one invocation takes without a team."""
    return 32


def _ways(b: Builder, down: Axis, across: Axis) -> list[str]:
    area = down.reads * across.reads
    whole = whole_window_ways(b)
    if area > teams.LONGEST_LOOP:
        return ["separable"]
    return ["separable", *whole] if area > 256 else [*whole, "separable"]


def _along_rows(b: Builder, op: str, x: Layout, y: Layout, across: Axis) -> None:
    """Pool along the last axis alone. A team shares a long window."""
    size = 1
    if across.reads > longest_lone_window(b):
        size = min(power_of_two(across.reads // 8), teams.largest_team(b.target))
    workers = teams.Teams(size, max(size, 64), y.shape[2], 1)
    _dispatch(b, op, x, y, Axis(x.shape[1]), across, workers)


def _dispatch(
    b: Builder, op: str, x: Layout, y: Layout, down: Axis, across: Axis, workers: teams.Teams
) -> None:
    side = max(down.reads, across.reads)
    constants = {
        "MAXIMUM": op == "max_pool2d",
        "DILATED": max(down.dilation, across.dilation) > 1,
        "SMALL": side if side <= 3 and workers.size == 1 else 0,
    }
    push = down.push("y") | across.push("x")
    cost = 8.0 * y.size * down.reads * across.reads
    views = {"y": y, "x": x.view(x.shape[0], 1, *x.shape[1:])}
    teams.dispatch(b, KERNEL, workers, views, push, constants, flops=cost)


MAX_POOL = register_shared("max_pool2d", infer_pool, _reference, _lower)
AVG_POOL = register_shared(
    "avg_pool2d", infer_pool, _reference, _lower, f"{bounds.SUM_BOUND}, over n"
)

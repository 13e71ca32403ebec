"""The lowering of a transposed convolution.

With a stride of s, only every s-th tap of the window meets a pixel. The outputs that have the same
remainder by s, which is their phase, meet the same taps. So they are an ordinary convolution with a
smaller window, and nothing has to be multiplied by the zeros between spread-out pixels.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from lapilli.base.integers import ceil_div
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.ops.conv import implicit
from lapilli.ops.conv.implicit import Convolution
from lapilli.ops.conv.lowering import Pair, Sides, lower_sums, window_reach
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.functions import FUNCTIONS
from lapilli.ops.linear.epilogue import PLAIN, Epilogue

_PLUS_BIAS = FUNCTIONS["add"].source(None, floats=True)  # an expression that wheels carry
_WORTHWHILE = 2**22  # multiply-adds, below which the phases do not repay their dispatches


class _Phases(NamedTuple):
    """Neighbouring phases of one axis, which one convolution computes as so many filters."""

    first: int
    phases: int
    outputs: int  # of each phase
    first_tap: int  # that the first phase meets; each further phase starts one tap later
    taps: int
    before: int  # that convolution's padding, which may be negative


def lower(
    b: Builder,
    x: Layout,
    weight: Layout,
    bias: Layout | None,
    y: Layout,
    *,
    stride: Pair,
    padding: Sides,
    dilation: Pair,
    groups: int,
) -> None:
    grouped = weight.view(groups, weight.shape[0] // groups, *weight.shape[1:])
    filters = grouped.permute((0, 2, 1, 3, 4))
    if dilation == (1, 1) != stride:
        is_large = y.size * math.prod(filters.shape[2:]) >= _WORTHWHILE
        ways = ["phases", "spread"] if is_large else ["spread", "phases"]
        if b.choose("transposed", ways) == "phases":
            axes = map(_phases, y.shape[2:], weight.shape[2:], stride, padding)
            for down, across in itertools.product(*axes):
                _lower_phases(b, x, filters, bias, y, stride, down, across)
                b.keep_choices()
            return
    reach = window_reach(weight.shape, dilation) * 2
    sides = tuple(size - 1 - crop for size, crop in zip(reach, padding, strict=True))
    flipped, geometry = (
        filters.select(np.s_[..., ::-1, ::-1]),
        {"SPREAD": stride, "DILATION": dilation},
    )
    implicit.lower(b, Convolution(x, flipped, y, Epilogue(bias).contiguous(b), geometry, sides))


def _phases(size: int, window: int, stride: int, crop: int) -> list[_Phases]:
    """Group the phases of an axis of `size` outputs. There are at most four groups."""

    def kind(phase: int) -> tuple[int, int, int]:
        shift, first_tap = divmod(phase + crop, stride)
        return ceil_div(size - phase, stride), max(ceil_div(window - first_tap, stride), 0), shift

    groups = []
    for (outputs, taps, shift), members in itertools.groupby(range(min(stride, size)), kind):
        first, *others = members
        first_tap = (first + crop) % stride
        groups.append(_Phases(first, 1 + len(others), outputs, first_tap, taps, taps - 1 - shift))
    return groups


def _split(view: Layout, stride: Pair, *axes: tuple[int, int, int]) -> Layout:
    """View each of the last two axes as `[steps, phases]`. An axis is (start, steps, phases)."""
    shape, strides, offset = list(view.shape[:-2]), list(view.strides[:-2]), view.offset
    for unit, step, (start, steps, phases) in zip(view.strides[-2:], stride, axes, strict=True):
        shape += [steps, phases]
        strides += [unit * step, unit]
        offset += unit * start
    return view._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)


def _lower_phases(
    b: Builder,
    x: Layout,
    filters: Layout,
    bias: Layout | None,
    y: Layout,
    stride: Pair,
    down: _Phases,
    across: _Phases,
) -> None:
    axes = (down, across)
    target = _split(y, stride, *((axis.first, axis.outputs, axis.phases) for axis in axes))
    bias = bias and bias.view(bias.size, 1, 1, 1, 1)
    if not (down.taps and across.taps):  # These outputs lie in the gaps between the windows.
        if bias:
            strided.copy(b, bias, target)
        else:
            strided.zero(b, target)
        return
    taps = _split(filters, stride, *((axis.first_tap, axis.taps, axis.phases) for axis in axes))
    flipped = taps.permute((0, 1, 4, 6, 2, 3, 5)).select(np.s_[..., ::-1, ::-1])
    weight = strided.reshaped(b, flipped, math.prod(flipped.shape[:4]), *flipped.shape[4:])
    sums = b.temporary((y.shape[0], weight.shape[0], down.outputs, across.outputs))
    after = (
        axis.outputs + axis.taps - 1 - axis.before - size
        for axis, size in zip(axes, x.shape[2:], strict=True)
    )
    padding = (down.before, across.before, *after)
    lower_sums(b, x, weight, sums, PLAIN, (1, 1), padding, (1, 1), filters.shape[0])
    by_phase = sums.view(*y.shape[:2], down.phases, across.phases, *sums.shape[2:])
    interleaved = by_phase.permute((0, 1, 4, 2, 5, 3))
    if bias:
        strided.evaluate(b, _PLUS_BIAS, [interleaved, bias], target)
    else:
        strided.copy(b, interleaved, target)

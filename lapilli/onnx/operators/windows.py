"""The geometry that convolutions and pools share, one spatial axis at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lapilli.base.errors import ArgumentError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import Array
from lapilli.onnx import limits, values

AUTO_PADS = {"auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


class Window(NamedTuple):
    """The defaults leave an axis as it is."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def padded_by(self, total: int, auto_pad: str) -> "Window":
        """The odd one of `total` goes at the end for SAME_UPPER, and else at the start."""
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)

    def outputs(self, size: int, ceil_mode: bool = False) -> int:
        room = self.before + size + self.after - self.reach
        if not ceil_mode:
            return room // self.stride + 1
        last = ceil_div(room, self.stride)
        return last + (last * self.stride < self.before + size)  # none starts past the input

    def places(self, count: int) -> Array:
        """`[count, taps]`: the coordinate of each tap of each window, padding included."""
        limits.check_folded([count, self.taps])
        starts = values.arange(count)[:, None] * self.stride - self.before
        return np.asarray(starts + values.arange(self.taps) * self.dilation)


def given_windows(
    shape: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
) -> list[Window]:
    rank = len(kernel)
    if not rank or len(shape) != rank + 2:
        raise ShapeError(
            f"a kernel {list(kernel)} needs an input [N, C] and {rank or 'some'} more axes, "
            f"not {list(shape)}"
        )
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank) or (
        min(*kernel, *strides, *dilations) < 1 or min(pads) < 0
    ):
        raise ArgumentError(
            f"the kernel {list(kernel)}, strides {strides}, dilations {dilations} and pads {pads} "
            "must fit each other, and only pads may be zero"
        )
    columns = zip(kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Window(*column) for column in columns]


def auto_padded(windows: Sequence[Window], sizes: Sequence[int], auto_pad: str) -> list[Window]:
    def needed(window: Window, size: int) -> int:
        last_start = (ceil_div(size, window.stride) - 1) * window.stride
        return 0 if auto_pad == "VALID" else max(last_start + window.reach - size, 0)

    if auto_pad == "NOTSET":
        return list(windows)
    pairs = zip(windows, sizes, strict=True)
    return [window.padded_by(needed(window, size), auto_pad) for window, size in pairs]


def keywords_2d(down: Window, across: Window) -> dict[str, Any]:
    return {
        "stride": (down.stride, across.stride),
        "dilation": (down.dilation, across.dilation),
        "padding": (down.before, across.before, down.after, across.after),
    }

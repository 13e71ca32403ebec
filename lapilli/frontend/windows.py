"""The geometry that convolutions and pools share, one spatial axis at a time."""

from typing import Any, NamedTuple

import numpy as np

from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import Array
from lapilli.frontend import extents, values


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

    def outputs(self, size: int, ceil_mode: bool = False) -> int:
        room = self.before + size + self.after - self.reach
        if not ceil_mode:
            return room // self.stride + 1
        last = ceil_div(room, self.stride)
        return last + (last * self.stride < self.before + size)  # none starts past the input

    def spread(self, size: int) -> int:
        """How far `size` windows reach together, as in a transposed convolution."""
        return (size - 1) * self.stride + self.reach

    def places(self, count: int) -> Array:
        """`[count, taps]`: the coordinate of each tap of each window, padding included."""
        extents.check_folded([count, self.taps])
        starts = values.arange(count)[:, None] * self.stride - self.before
        return np.asarray(starts + values.arange(self.taps) * self.dilation)


def keywords_2d(down: Window, across: Window) -> dict[str, Any]:
    return {
        "stride": (down.stride, across.stride),
        "dilation": (down.dilation, across.dilation),
        "padding": (down.before, across.before, down.after, across.after),
    }

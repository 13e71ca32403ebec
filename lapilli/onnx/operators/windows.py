"""The windows that a convolution's or a pool's attributes describe."""

from collections.abc import Sequence

from lapilli.base.errors import ArgumentError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.frontend.windows import Window

AUTO_PADS = {"auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


def padded_by(window: Window, total: int, auto_pad: str) -> Window:
    """The odd one of `total` goes at the end for SAME_UPPER, and else at the start."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return window._replace(before=before, after=total - before)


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
    return [padded_by(window, needed(window, size), auto_pad) for window, size in pairs]

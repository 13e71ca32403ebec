"""Sampling an image at given places."""

import itertools
from typing import Any

import numpy as np

from lapilli.base.errors import LimitError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.image.filters import CUBIC, LINEAR, NEAREST, weights_at

KERNEL = Kernel("grid_sample", "image/grid_sample.comp")
_FILTERS = {"nearest": NEAREST, "bilinear": LINEAR, "bicubic": CUBIC}
_PADDINGS = ("zeros", "border", "reflection")  # in the kernel's order


def grid_sample(
    x: Matrix,
    grid: Matrix,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Matrix:
    """Sample x `[N, C, H, W]` at the points in grid `[N, height, width, 2]`.

    A point is (x, y), and each runs from -1 to 1 across the image. A point that is not finite gives
    NaN. `mode` is "bilinear", "nearest" or "bicubic", and `padding_mode` is "zeros", "border" or
    "reflection".
    """
    op = "grid_sample"
    attributes = {
        "mode": arguments.choice(mode, op, "mode", _FILTERS),
        "padding_mode": arguments.choice(padding_mode, op, "padding_mode", _PADDINGS),
        "align_corners": arguments.flag(align_corners or False, op, "align_corners"),
    }
    return apply(GRID_SAMPLE, (x, grid), attributes)[0]


def _infer(x: Spec, grid: Spec, **attributes: Any) -> Spec:
    arguments.require("grid_sample", x=x, grid=grid)
    arguments.floating("grid_sample", x=x, grid=grid)
    if x.ndim != 4 or grid.shape[::3] != (x.shape[0], 2) or grid.ndim != 4 or 0 in x.shape[2:]:
        raise ShapeError(
            f"grid_sample: x {list(x.shape)} must be [N, C, H, W] with some pixels, and grid "
            f"{list(grid.shape)} must be [N, height, width, 2]"
        )
    if max(x.shape[2:]) >= 2**22:
        raise LimitError(f"grid_sample: the sides of x {list(x.shape)} must be shorter than 2^22")
    return Spec((*x.shape[:2], *grid.shape[1:3]), x.dtype)


def _padded(at: Array, size: int, padding_mode: str, align_corners: bool) -> Array:
    if padding_mode == "reflection":
        edge = 0.0 if align_corners else 0.5
        span = max(size - 1 + 2 * edge, 1)
        at = span - np.abs(np.abs(at + edge) % (2 * span) - span) - edge
    return at if padding_mode == "zeros" else at.clip(0, size - 1)


def _sampled(x: Array, centres: list[Array], kind: int, **edges: Any) -> Expected:
    """At a row and a column for each pixel. The error is that of the sum alone."""
    taps = []
    for centre, size in zip(centres, x.shape[2:], strict=True):
        centre = centre if kind == CUBIC else _padded(centre, size, **edges)
        if kind == NEAREST:
            taps.append([(np.round(centre), np.ones(1))])
            continue
        places = [np.floor(centre) + step for step in range(1 - kind, 1 + kind)]
        padded = [_padded(at, size, **edges) if kind == CUBIC else at for at in places]
        taps.append(
            [(p, weights_at(kind, at - centre)) for p, at in zip(padded, places, strict=True)]
        )
    framed = np.pad(x.transpose(1, 0, 2, 3), [(0, 0), (0, 0), (1, 1), (1, 1)])
    images, value, error = np.arange(len(x))[:, None, None], np.zeros(1), np.zeros(1)
    for (row, down), (column, across) in itertools.product(*taps):
        pairs = zip((row, column), x.shape[2:], strict=True)
        pixels = framed[:, images, *(at.clip(-1, n).astype(np.int64) + 1 for at, n in pairs)]
        value, error = value + pixels * down * across, error + 32 * UNIT * np.abs(pixels)
    return Expected(value.swapaxes(0, 1), error.swapaxes(0, 1) * (kind != NEAREST))


def _reference(x: Array, grid: Array, *, mode: str, **edges: Any) -> Expected:
    x, finite = bounds.wide(x), np.isfinite(bounds.wide(grid)).all(-1)[:, None]
    units = (np.nan_to_num(bounds.wide(grid)).clip(-1e6, 1e6) + 1) / 2
    centres, slips = [], []
    for unit, size in zip((units[..., 1], units[..., 0]), x.shape[2:], strict=True):
        centres.append(unit * (size - 1) if edges["align_corners"] else unit * size - 0.5)
        slips.append(8 * UNIT * (np.abs(unit) + 1) * size)
    value, error = _sampled(x, centres, _FILTERS[mode], **edges)
    moved = np.zeros(1)
    for signs in itertools.product((-1, 1), repeat=2):
        missed = [c + sign * slip for c, sign, slip in zip(centres, signs, slips, strict=True)]
        other = _sampled(x, missed, _FILTERS[mode], **edges).value
        moved = np.maximum(moved, np.where(other == value, 0, np.abs(other - value)))
    error = np.nan_to_num(error + 2 * moved, nan=np.inf, posinf=np.inf)
    if edges["padding_mode"] == "reflection":  # far out, float32 has no place within the image
        error = np.where((np.maximum(*slips) > 0.1)[:, None], np.inf, error)
    return Expected(np.where(finite, value, np.nan), np.where(finite, error, 0))


def _lower(
    b: Builder,
    x: Layout,
    grid: Layout,
    y: Layout,
    *,
    mode: str,
    padding_mode: str,
    align_corners: bool,
) -> None:
    (images, channels, height, width), pixels = x.shape, y.shape[2] * y.shape[3]
    grid, size = strided.reshaped(b, grid, images, pixels, 2), b.group_size()
    run = max(1, min(32, channels, y.size // (4 * size * b.target.saturation)))
    push = {"images": images, "channels": channels, "pixels": pixels, "run": run}
    push |= {"height": height, "width": width}
    for name, view in (("x", x), ("grid", grid)):
        push |= {f"{name}_step{axis}": step for axis, step in enumerate(view.strides)}
    constants = {"GROUP_SIZE": size, "FILTER": _FILTERS[mode], "CORNERS": align_corners}
    constants["PADDING"] = _PADDINGS.index(padding_mode)
    groups, flops = (
        ceil_div(images * ceil_div(channels, run) * pixels, size),
        16.0 * 4 ** _FILTERS[mode],
    )
    b.dispatch(
        KERNEL, groups, {"x": x, "grid": grid, "y": y}, push, constants, flops=flops * y.size
    )


_BOUND = "32 * 2^-24 of each tap's pixel, and what an error of 16 * 2^-24 of the image's side moves"
GRID_SAMPLE = register(Contract("grid_sample", _infer, _reference, _BOUND), _lower)

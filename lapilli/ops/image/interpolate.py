"""Resizing signals, images and volumes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lapilli.base.errors import ArgumentError, LimitError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.layout import Layout, Shape, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.image.filters import CUBIC, LINEAR, NEAREST, weights_at

KERNEL = Kernel("interpolate", "image/interpolate.comp")
_FILTERS = {"nearest": NEAREST, "nearest-exact": NEAREST, "linear": LINEAR, "cubic": CUBIC}
_RANKED_MODES = {"bilinear": (4, "linear"), "trilinear": (5, "linear"), "bicubic": (4, "cubic")}
_MOST_TAPS = 2048  # of one axis of `interpolate`
_MOST_RESAMPLE_TAPS = 2**15  # Its single loop must stay under a software driver's cap.
_FEW_TAPS = 16  # for each output; more are quicker in a pass for each axis


def interpolate(
    x: Matrix,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    *,
    antialias: bool = False,
) -> Matrix:
    """Resize the one to three axes after `[N, C]` to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear" or "cubic"; "bilinear", "trilinear" and
    "bicubic" also say how many axes there are. `antialias` widens the filter of an axis that
    shrinks, as Pillow does.

    >>> ops.interpolate(images, (224, 224), mode="bilinear", antialias=True)
    """
    op, lengths = "interpolate", arguments.matrix(x, "interpolate").shape[2:]
    arguments.choice(mode, op, "mode", [*_FILTERS, *_RANKED_MODES])
    rank, general = _RANKED_MODES.get(mode, (x.ndim, mode))
    if rank != x.ndim or not 3 <= rank <= 5:
        wanted = f"{rank - 2} axes in the mode {mode!r}" if rank != x.ndim else "one to three axes"
        raise ShapeError(f"{op}: x {list(x.shape)} must be [N, C] and then {wanted}")
    if (size is None) == (scale_factor is None):
        raise ArgumentError(f"{op}: needs either size or scale_factor")
    if _FILTERS[general] == NEAREST and (align_corners or antialias):
        raise ArgumentError(f"{op}: the mode {mode!r} takes no align_corners and no antialias")
    given: Any = size if scale_factor is None else scale_factor
    each = list(given) if isinstance(given, list | tuple) else [given] * len(lengths)
    if len(each) != len(lengths):
        raise ShapeError(f"{op}: {given} must have an entry for each of the axes {list(lengths)}")
    if scale_factor is None:
        sizes, scales = [arguments.integer(n, op, "size") for n in each], None
    else:
        scales = tuple([arguments.real(scale, op, "scale_factor", 0) for scale in each])
        sizes = [math.floor(length * scale) for length, scale in zip(lengths, scales, strict=True)]
    attributes = {
        "size": tuple(sizes),
        "scales": scales,
        "mode": general,
        "align_corners": arguments.flag(align_corners or False, op, "align_corners"),
        "antialias": arguments.flag(antialias, op, "antialias"),
    }
    return apply(INTERPOLATE, (x,), attributes)[0]


def resample(
    x: Matrix,
    size: int,
    step: float,
    start: float = 0.0,
    axis: int = -1,
    *,
    mode: str = "linear",
    filter_scale: float = 1.0,
    cubic_a: float = -0.75,
    exclude_outside: bool = False,
) -> Matrix:
    """Sample one axis at the `size` coordinates `start + i * step`, where pixel k lies at k.

    `mode` is "linear" or "cubic", and `cubic_a` is the coefficient of Keys's cubic. A
    `filter_scale` above 1 widens the filter, which antialiases. Beyond the ends of the axis, the
    edge pixel repeats; with `exclude_outside`, those taps get no weight instead. The weights are
    normalised to add up to 1, unless they are all 0.

    >>> ops.resample(audio, 16000, 44100 / 16000, filter_scale=44100 / 16000)
    """
    op = "resample"
    attributes = {
        "size": arguments.integer(size, op, "size", 0),
        "step": arguments.real(step, op, "step"),
        "start": arguments.real(start, op, "start"),
        "axis": arguments.axis(axis, arguments.matrix(x, op).ndim, op),
        "mode": arguments.choice(mode, op, "mode", ("linear", "cubic")),
        "filter_scale": arguments.real(filter_scale, op, "filter_scale", 1),
        "cubic_a": arguments.real(cubic_a, op, "cubic_a", -4, 4),
        "exclude_outside": arguments.flag(exclude_outside, op, "exclude_outside"),
    }
    return apply(RESAMPLE, (x,), attributes)[0]


class Axis(NamedTuple):
    """Output i samples the input at (i + early) * ratio + late. The defaults change nothing."""

    size: int
    outputs: int
    taps: int = 1
    ratio: float = 1.0
    early: float = 0.0
    late: float = 0.0
    narrowing: float = 1.0  # of distances, which widens the filter


class Filter(NamedTuple):
    kind: int
    cubic_a: float
    exclude_outside: bool


def filter_of(*, mode: str, antialias: bool, **geometry: Any) -> Filter:
    """PyTorch antialiases with Pillow's filter."""
    return Filter(_FILTERS[mode], -0.5 if antialias else -0.75, antialias)


def resampling(x: Shape, *, axis: int, mode: str, **options: Any) -> tuple[Axis, Filter]:
    kind, scale = _FILTERS[mode], options["filter_scale"]
    taps, step, start = 2 * math.ceil(kind * scale), options["step"], options["start"]
    sampled = Axis(x[axis], options["size"], taps, step, 0.0, start, 1 / scale)
    return sampled, Filter(kind, options["cubic_a"], options["exclude_outside"])


def axes_of(
    shape: Shape,
    *,
    size: Shape,
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool,
    antialias: bool,
) -> list[Axis]:
    axes = []
    for place, (old, new) in enumerate(zip(shape[2:], size, strict=True)):
        ratio = 1 / scales[place] if scales else old / new
        if align_corners:
            ratio = (old - 1) / (new - 1) if new > 1 else 0.0
        if _FILTERS[mode] == NEAREST:
            # PyTorch does not look at the scale of an axis that keeps or doubles its size.
            ratio = old / new if mode == "nearest" and new in (old, 2 * old) else ratio
            axes.append(Axis(old, new, 1, ratio, 0.5 * (mode == "nearest-exact")))
        elif old == new and (mode == "linear" or ratio == 1):
            axes.append(Axis(old, new))
        else:
            stretch, shift = max(ratio * antialias, 1.0), 0.5 * (antialias or not align_corners)
            taps = 2 * math.ceil(_FILTERS[mode] * stretch)
            axes.append(Axis(old, new, taps, ratio, shift, -shift, 1 / stretch))
    return axes


def _infer(x: Spec, *, size: Shape, mode: str, **attributes: Any) -> Spec:
    if _FILTERS[mode] != NEAREST:
        arguments.floating("interpolate", x=x)
    if min(*size, *x.shape[2:]) < 1:
        raise ShapeError(f"interpolate: cannot take the axes {list(x.shape[2:])} to {list(size)}")
    axes = axes_of(x.shape, size=size, mode=mode, **attributes)
    if max(axis.taps for axis in axes) > _MOST_TAPS or max(*size, *x.shape[2:]) >= 2**23:
        raise LimitError(
            f"interpolate: in taking {list(x.shape[2:])} to {list(size)}, an axis must be shorter "
            f"than 2^23, and an output may cover {_MOST_TAPS} of its pixels; go in two steps"
        )
    return Spec((*x.shape[:2], *size), x.dtype)


def _infer_resample(x: Spec, **attributes: Any) -> Spec:
    arguments.floating("resample", x=x)
    sampled, axis = resampling(x.shape, **attributes)[0], attributes["axis"]
    if not sampled.size:
        raise ShapeError(f"resample: the axis {axis} of x {list(x.shape)} has no pixel to sample")
    farthest = abs(sampled.late) + abs(sampled.ratio) * sampled.outputs
    if max(sampled.outputs, farthest) >= 2**24 or sampled.taps > _MOST_RESAMPLE_TAPS:
        raise LimitError(
            f"resample: the size {sampled.outputs} and the coordinates, up to {farthest:g}, must "
            f"be below 2^24, and the filter's {sampled.taps} taps at most {_MOST_RESAMPLE_TAPS}"
        )
    return Spec((*x.shape[:axis], sampled.outputs, *x.shape[axis + 1 :]), x.dtype)


def _centres(axis: Axis) -> Array:
    return np.asarray((np.arange(axis.outputs) + axis.early) * axis.ratio + axis.late)


def nearest_pixels(axis: Axis) -> Array:
    """Return each output's pixel on an axis of one tap. PyTorch too finds it in float32."""
    places = np.float32(axis.ratio) * (np.arange(axis.outputs) + axis.early).astype("f4")
    return np.asarray(places.astype(np.int64).clip(0, axis.size - 1))


def taps_of(
    axis: Axis, filter: Filter, spare: int = 0, slip: Array | float = 0.0
) -> tuple[Array, Array]:
    """Return the pixel and the weight of each output's taps, as `[outputs, taps]`.

    There are `spare` more taps on each side, and the weights are for coordinates off by `slip`.
    """
    centres, reach = _centres(axis), axis.taps // 2 + spare
    pixels = np.floor(centres)[:, None] + np.arange(1 - reach, 1 + reach)
    inside = pixels.clip(0, axis.size - 1).astype(np.int64)
    distances = (pixels - (centres + slip)[:, None]) * axis.narrowing
    raw = weights_at(filter.kind, distances, filter.cubic_a)
    raw = raw * (pixels == inside) if filter.exclude_outside else raw
    total = raw.sum(-1, keepdims=True)
    return inside, np.asarray(raw / np.where(total == 0, 1, total))


def _filtered(x: Expected, axis: Axis, filter: Filter) -> Expected:
    """Filter the last axis. A coordinate's rounding error moves the result toward a neighbour's."""

    def weights(slip: Array) -> Array:
        return taps_of(axis, filter, 1, slip)[1]

    inside, exact = taps_of(axis, filter, 1)
    near = x.value[..., inside]
    slip = 4 * UNIT * (np.abs(_centres(axis)) + max(1, 2 * abs(axis.late)))
    used = np.where(exact != 0, near, 0)
    moved = np.maximum(np.abs(weights(slip) - exact), np.abs(weights(-slip) - exact))
    rounding = UNIT * (16 * axis.narrowing + (axis.taps + 16) * np.abs(exact))
    inherited = np.broadcast_to(x.error, x.value.shape)[..., inside] * (np.abs(exact) + moved)
    error = (np.abs(near) * (2 * moved + rounding) + inherited).sum(-1)
    return Expected((used * exact).sum(-1), np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def _reference_resample(x: Array, **attributes: Any) -> Expected:
    lines = Expected(np.moveaxis(bounds.wide(x), attributes["axis"], -1))
    result = _filtered(lines, *resampling(x.shape, **attributes))
    return Expected(*(np.moveaxis(np.asarray(part), -1, attributes["axis"]) for part in result))


def _reference(x: Array, **attributes: Any) -> Expected:
    result = Expected(bounds.wide(x), np.zeros(x.shape))
    for axis in axes_of(x.shape, **attributes):
        result = Expected(*(np.moveaxis(np.asarray(part), 2, -1) for part in result))
        if axis.taps > 1:
            result = _filtered(result, axis, filter_of(**attributes))
        else:
            pixels = nearest_pixels(axis)
            result = Expected(*(np.asarray(part)[..., pixels] for part in result))
    return result


def _lower(b: Builder, x: Layout, y: Layout, **attributes: Any) -> None:
    axes, filter = axes_of(x.shape, **attributes), filter_of(**attributes)
    joined = len(axes) > 1 and axes[-1].taps * axes[-2].taps <= _FEW_TAPS
    passes = [[place] for place in range(len(axes) - 2 * joined)]
    passes += [[len(axes) - 2, len(axes) - 1]] * joined
    for places in passes:
        first, shape = places[0] + 2, list(x.shape)
        shape[first : first + len(places)] = [axes[place].outputs for place in places]
        dtype = x.dtype if filter.kind == NEAREST else FLOAT32
        result = y if places is passes[-1] else b.temporary(tuple(shape), dtype)
        _dispatch(b, x, result, first, [axes[place] for place in places], filter)
        x = result


def _lower_resample(b: Builder, x: Layout, y: Layout, **attributes: Any) -> None:
    sampled, filter = resampling(x.shape, **attributes)
    _dispatch(b, x, y, attributes["axis"], [sampled], filter)


def _dispatch(
    b: Builder, x: Layout, y: Layout, first: int, axes: list[Axis], filter: Filter
) -> None:
    """Resize the axis `first` of x, or its last two. The kernel always takes two."""
    if len(axes) == 1:
        after = math.prod(x.shape[first + 1 :])
        axes = [Axis(1, 1), *axes] if after == 1 else [*axes, Axis(after, after)]
    x = strided.reshaped(b, x, math.prod(x.shape[:first]), *(axis.size for axis in axes))
    constants = {"FILTER": filter.kind, "EXCLUDE_OUTSIDE": filter.exclude_outside}
    constants["NORMALIZE"] = filter.exclude_outside or any(axis.narrowing != 1 for axis in axes)
    down, across = (axis.outputs for axis in axes)
    quads, (size, iterations) = x.shape[0] * down * ceil_div(across, 4), strided.group_shape(b)
    push: dict[str, float] = {"quads": quads, "down": down, "across": across}
    push["cubic_a"] = filter.cubic_a
    push |= {f"x_step{place}": step for place, step in enumerate(x.strides)}
    taps = axes[0].taps * axes[1].taps
    iterations = 1 if taps > _FEW_TAPS else iterations
    for name, axis in zip("yx", axes, strict=True):
        push |= {f"{key}_{name}": v for key, v in axis._asdict().items() if key != "outputs"}
        constants[f"TAPS_{name.upper()}"] = axis.taps if axis.taps <= 4 else 0
    constants |= {"GROUP_SIZE": size, "ITERATIONS": iterations}
    buffers = {"x": x, "y": y.view(x.shape[0], down, across)}
    groups = ceil_div(quads, size * iterations)
    b.dispatch(KERNEL, groups, buffers, push, constants, flops=16.0 * taps * y.size)


_FILTER_BOUND = (
    "a few 2^-24 of each pixel that an output covers, and what an error of 4 * 2^-24 of its "
    "coordinates moves"
)
_BOUND = f"exact for the nearest pixel; else {_FILTER_BOUND}"
INTERPOLATE = register(Contract("interpolate", _infer, _reference, _BOUND), _lower)
RESAMPLE = register(
    Contract("resample", _infer_resample, _reference_resample, _FILTER_BOUND), _lower_resample
)

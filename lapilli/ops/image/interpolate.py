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
_MOST_TAPS = 2048  # of one axis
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
    result: Matrix = apply(INTERPOLATE, (x,), attributes)[0]
    return result


class _Axis(NamedTuple):
    """Output i samples the input at (i + early) * ratio + late. The defaults change nothing."""

    size: int
    outputs: int
    taps: int = 1
    ratio: float = 1.0
    early: float = 0.0
    late: float = 0.0
    narrowing: float = 1.0  # of distances, which widens the filter


def _axes(
    shape: Shape,
    *,
    size: Shape,
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool,
    antialias: bool,
) -> list[_Axis]:
    axes = []
    for place, (old, new) in enumerate(zip(shape[2:], size, strict=True)):
        ratio = 1 / scales[place] if scales else old / new
        if align_corners:
            ratio = (old - 1) / (new - 1) if new > 1 else 0.0
        if _FILTERS[mode] == NEAREST:
            # PyTorch does not look at the scale of an axis that keeps or doubles its size.
            ratio = old / new if mode == "nearest" and new in (old, 2 * old) else ratio
            axes.append(_Axis(old, new, 1, ratio, 0.5 * (mode == "nearest-exact")))
        elif old == new and (mode == "linear" or ratio == 1):
            axes.append(_Axis(old, new))
        else:
            stretch, shift = max(ratio * antialias, 1.0), 0.5 * (antialias or not align_corners)
            taps = 2 * math.ceil(_FILTERS[mode] * stretch)
            axes.append(_Axis(old, new, taps, ratio, shift, -shift, 1 / stretch))
    return axes


def _infer(x: Spec, *, size: Shape, mode: str, **attributes: Any) -> Spec:
    if _FILTERS[mode] != NEAREST:
        arguments.floating("interpolate", x=x)
    if min(*size, *x.shape[2:]) < 1:
        raise ShapeError(f"interpolate: cannot take the axes {list(x.shape[2:])} to {list(size)}")
    axes = _axes(x.shape, size=size, mode=mode, **attributes)
    if max(axis.taps for axis in axes) > _MOST_TAPS or max(*size, *x.shape[2:]) >= 2**23:
        raise LimitError(
            f"interpolate: in taking {list(x.shape[2:])} to {list(size)}, an axis must be shorter "
            f"than 2^23, and an output may cover {_MOST_TAPS} of its pixels; go in two steps"
        )
    return Spec((*x.shape[:2], *size), x.dtype)


def _filtered(x: Expected, axis: _Axis, kind: int, antialias: bool) -> Expected:
    """Along the last axis. A place that float32 misses moves the result toward a neighbour's."""
    centres = (np.arange(axis.outputs) + axis.early) * axis.ratio + axis.late
    pixels = np.floor(centres)[:, None] + np.arange(-axis.taps // 2, axis.taps // 2 + 2)
    inside = pixels.clip(0, axis.size - 1).astype(np.int64)

    def weights(slip: Array | float) -> Array:
        distances = (pixels - (centres + slip)[:, None]) * axis.narrowing
        found = weights_at(kind, distances, -0.5 if antialias else -0.75)
        found = found * (pixels == inside) if antialias else found
        return np.asarray(found / found.sum(-1, keepdims=True))

    near, exact, slip = x.value[..., inside], weights(0.0), 4 * UNIT * (np.abs(centres) + 1)
    used = np.where(exact != 0, near, 0)
    moved = np.maximum(np.abs(weights(slip) - exact), np.abs(weights(-slip) - exact))
    rounding = UNIT * (16 * axis.narrowing + (axis.taps + 16) * np.abs(exact))
    inherited = np.broadcast_to(x.error, x.value.shape)[..., inside] * (np.abs(exact) + moved)
    error = (np.abs(near) * (2 * moved + rounding) + inherited).sum(-1)
    return Expected((used * exact).sum(-1), np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def _reference(x: Array, **attributes: Any) -> Expected:
    result = Expected(bounds.wide(x), np.zeros(x.shape))
    for axis in _axes(x.shape, **attributes):
        result = Expected(*(np.moveaxis(np.asarray(part), 2, -1) for part in result))
        if axis.taps > 1:
            result = _filtered(result, axis, _FILTERS[attributes["mode"]], attributes["antialias"])
        else:  # in float32, as PyTorch finds them
            places = np.float32(axis.ratio) * (np.arange(axis.outputs) + axis.early).astype("f4")
            pixels = places.astype(np.int64).clip(0, axis.size - 1)
            result = Expected(*(np.asarray(part)[..., pixels] for part in result))
    return result


def _lower(b: Builder, x: Layout, y: Layout, **attributes: Any) -> None:
    axes, kind = _axes(x.shape, **attributes), _FILTERS[attributes["mode"]]
    joined = len(axes) > 1 and axes[-1].taps * axes[-2].taps <= _FEW_TAPS
    passes = [[place] for place in range(len(axes) - 2 * joined)]
    passes += [[len(axes) - 2, len(axes) - 1]] * joined
    for places in passes:
        first, shape = places[0] + 2, list(x.shape)
        shape[first : first + len(places)] = [axes[place].outputs for place in places]
        dtype = x.dtype if kind == NEAREST else FLOAT32
        result = y if places is passes[-1] else b.temporary(tuple(shape), dtype)
        pair, after = [axes[place] for place in places], math.prod(x.shape[first + 1 :])
        if len(pair) == 1:
            pair = [_Axis(1, 1), *pair] if after == 1 else [*pair, _Axis(after, after)]
        source = strided.reshaped(b, x, math.prod(x.shape[:first]), *(axis.size for axis in pair))
        _dispatch(b, source, result, pair, {"FILTER": kind, "ANTIALIAS": attributes["antialias"]})
        x = result


def _dispatch(
    b: Builder, x: Layout, y: Layout, axes: Sequence[_Axis], constants: dict[str, int]
) -> None:
    down, across = (axis.outputs for axis in axes)
    quads, (size, iterations) = x.shape[0] * down * ceil_div(across, 4), strided.group_shape(b)
    push: dict[str, float] = {"quads": quads, "down": down, "across": across}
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


_BOUND = "exact for the nearest pixel; else a few 2^-24 of each pixel that an output covers, and "
_BOUND += "what an error of 4 * 2^-24 of its coordinates moves"
INTERPOLATE = register(Contract("interpolate", _infer, _reference, _BOUND), _lower)

"""Resize and Upsample, which go one axis at a time, and GridSample."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lapilli import ops
from lapilli.base.errors import ArgumentError, LimitError, ShapeError, UnsupportedError
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import is_float
from lapilli.onnx.elements import NUMPY_TYPES
from lapilli.onnx.operators.registry import Signature, operator

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_MAX_LENGTH = 2**24
_FILTERS = {"linear": "bilinear", "cubic": "bicubic"}
_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": tuple(_ROUNDINGS),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "coordinate_transformation_mode": (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ),
}


class _Axis(NamedTuple):
    size: int
    length: int  # its new size
    scale: float
    start: float = 0.0  # the region of interest, as fractions of the axis
    end: float = 1.0


def _check_type(node: Signature) -> str | None:
    mode, dtype = node.attributes["mode"], NUMPY_TYPES[node.types[0]]
    antialias = node.attributes.get("antialias")
    plain_bytes = mode == "linear" and dtype.itemsize == 1 and not antialias
    if mode == "nearest" or is_float(dtype) or plain_bytes:
        return None
    return f"of {dtype} in mode {mode!r}{' with antialias' if antialias else ''}"


_TRAITS: dict[str, Any] = {
    "choices": _CHOICES,
    "check": _check_type,
    "note": "Integers need mode `nearest`. Bytes may also use `linear`, which truncates.",
}


@operator("Resize", host=("roi", "scales", "sizes"), **_TRAITS)
def resize(
    x: Matrix,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    mode: str,
    version: int,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    axes: Sequence[int] | None = None,
) -> Matrix:
    if version < 11:  # where the second input is the scales
        roi, scales = None, roi
    truncates = mode != "nearest" and not is_float(x.dtype)
    x = x if mode == "nearest" else values.cast(x, FLOAT32)
    chosen = values.axes_of(axes or range(x.ndim), x.ndim)
    targets = _targets([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None and roi.size:
        starts, ends = roi.astype(float).reshape(2, len(chosen))
        regions = zip(targets, starts, ends, strict=True)
        targets = [target._replace(start=start, end=end) for target, start, end in regions]
    for axis, target in sorted(zip(chosen, targets, strict=True), key=lambda pair: pair[1].scale):
        if target == _Axis(target.size, target.size, 1.0):
            continue
        if not target.length:
            x = values.along(x, axis, slice(0))
            continue
        _check_length(target.length)
        coordinates = _coordinates(target, coordinate_transformation_mode)
        if mode == "nearest":
            rounding = _ROUNDINGS["ceil" if version < 11 and target.scale < 1 else nearest_mode]
            # A coordinate that should be whole, or halfway, must not round by the scale's error.
            nearest = rounding(coordinates.astype(FLOAT32)).clip(0, target.size - 1)
            x = values.gather(x, nearest.astype(np.int64), axis)
        else:
            step = (coordinates[-1] - coordinates[0]) / max(target.length - 1, 1)
            x = ops.resample(
                *(x, target.length, step, coordinates[0], axis),
                mode=mode,
                filter_scale=max(1 / target.scale, 1) if antialias else 1,
                cubic_a=cubic_coeff_a,
                exclude_outside=bool(exclude_outside),
            )
        outside = (coordinates < 0) | (coordinates > target.size - 1)
        if coordinate_transformation_mode == "tf_crop_and_resize" and outside.any():
            outside = outside.reshape(-1, *[1] * (x.ndim - 1 - axis))
            x = ops.where(values.beside(x, outside), extrapolation_value, x)
    # Storing the result truncates it, so one that is whole must not be a rounding too small.
    return x * (1 + 2.0**-20) if truncates else x


@operator("Upsample", host=("scales",), **_TRAITS)
def upsample(x: Matrix, scales: Array | Sequence[float], *, mode: str) -> Matrix:
    return resize(x, np.asarray(scales, np.float32), mode=mode, version=10)


def _targets(
    shape: Sequence[int], scales: Array | None, sizes: Array | None, policy: str
) -> list[_Axis]:
    stated = [each for each in (scales, sizes) if each is not None and each.size]
    if len(stated) != 1 or stated[0].shape != (len(shape),):
        raise ShapeError(f"it needs either scales or sizes, with one for each of {list(shape)}")
    if 0 in shape[1:] or not np.all((stated[0] >= 0) & np.isfinite(stated[0])):
        raise ArgumentError(f"it cannot take {list(shape)} to {stated[0].tolist()}")
    if stated[0] is scales:  # in float32, as ONNX Runtime does: 10 * 0.7 is 7, and not 6.9999999
        pairs = zip(shape, stated[0], strict=True)
        return [_Axis(n, math.floor(np.float32(n) * scale), float(scale)) for n, scale in pairs]
    counts = values.integers(stated[0])
    ratios = [count / size if size else 1.0 for count, size in zip(counts, shape, strict=True)]
    if policy == "stretch":
        return [_Axis(*column) for column in zip(shape, counts, ratios, strict=True)]
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [_Axis(size, math.floor(size * ratio + 0.5), ratio) for size in shape]


def _check_length(length: int) -> None:
    if length > _MAX_LENGTH:
        raise LimitError(f"one axis would have {length} elements, and the limit is {_MAX_LENGTH}")


def _coordinates(axis: _Axis, mode: str) -> Array:
    """Return where each output element lies on the input's axis."""
    steps, last = np.arange(axis.length, dtype=np.float64), axis.size - 1
    if mode in ("align_corners", "tf_crop_and_resize"):
        if axis.length == 1:
            return steps + (mode != "align_corners") * (axis.start + axis.end) * last / 2
        return axis.start * last + steps * (axis.end - axis.start) * last / (axis.length - 1)
    if mode == "asymmetric" or (mode == "pytorch_half_pixel" and axis.length == 1):
        return steps / axis.scale
    centres = (steps + 0.5) / axis.scale
    if mode == "half_pixel_symmetric":
        centres += (axis.size - axis.length / axis.scale) / 2
    return centres if mode == "tf_half_pixel_for_nn" else centres - 0.5


@operator("GridSample", note="It takes images, but not volumes.")
def grid_sample(
    x: Matrix, grid: Matrix, *, align_corners: int, mode: str, padding_mode: str
) -> Matrix:
    if x.ndim != 4:
        raise UnsupportedError(f"it samples images [N, C, H, W], and {list(x.shape)} is none")
    return ops.grid_sample(x, grid, _FILTERS.get(mode, mode), padding_mode, bool(align_corners))

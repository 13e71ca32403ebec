"""Resize and Upsample: along each axis, a gather by indices and weights that the host works out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lapilli import ops
from lapilli.base.errors import ArgumentError, LimitError, ShapeError
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import is_float
from lapilli.onnx.elements import NUMPY_TYPES
from lapilli.onnx.operators.registry import Signature, operator

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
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
_FEW_TAPS = 4  # up to this many are added one by one, which capture fuses


class _Axis(NamedTuple):
    size: int
    length: int  # its new size
    scale: float
    start: float = 0.0  # the region of interest, as fractions of the axis
    end: float = 1.0


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinates: str
    rounding: str
    cubic_a: float
    antialias: bool
    exclude_outside: bool
    extrapolation: float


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
    "note": "Integers in mode `nearest`, and bytes also in `linear`, which truncates",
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
    x = values.cast(x, FLOAT32) if truncates else x
    chosen = values.axes_of(axes or range(x.ndim), x.ndim)
    targets = _targets([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None and roi.size:
        starts, ends = roi.astype(float).reshape(2, len(chosen))
        regions = zip(targets, starts, ends, strict=True)
        targets = [target._replace(start=start, end=end) for target, start, end in regions]
    for axis, target in sorted(zip(chosen, targets, strict=True), key=lambda pair: pair[1].scale):
        rounding = "ceil" if version < 11 and target.scale < 1 else nearest_mode
        method = _Method(
            mode,
            coordinate_transformation_mode,
            rounding,
            cubic_coeff_a,
            bool(antialias),
            bool(exclude_outside),
            extrapolation_value,
        )
        if target != _Axis(target.size, target.size, 1.0):
            x = _resample(x, axis, target, method)
    # Storing the result truncates it, so one that is whole must not be a rounding too small.
    return x * (1 + 2.0**-20) if truncates else x


@operator("Upsample", host=("scales",), **_TRAITS)
def upsample(x: Matrix, scales: Array | Sequence[float], *, mode: str) -> Matrix:
    return resize(x, np.asarray(scales, np.float32), mode=mode, version=10)


def _targets(
    shape: Sequence[int], scales: Array | None, sizes: Array | None, policy: str
) -> list[_Axis]:
    given = [each for each in (scales, sizes) if each is not None and each.size]
    if len(given) != 1 or given[0].shape != (len(shape),):
        raise ShapeError(f"it needs either scales or sizes, with one for each of {list(shape)}")
    if 0 in shape[1:] or not np.all((given[0] >= 0) & np.isfinite(given[0])):
        raise ArgumentError(f"it cannot take {list(shape)} to {given[0].tolist()}")
    if given[0] is scales:  # in float32, as ONNX Runtime does: 10 * 0.7 is 7, and not 6.9999999
        pairs = zip(shape, given[0], strict=True)
        return [_Axis(n, math.floor(np.float32(n) * scale), float(scale)) for n, scale in pairs]
    counts = values.integers(given[0])
    ratios = [count / size if size else 1.0 for count, size in zip(counts, shape, strict=True)]
    if policy == "stretch":
        return [_Axis(*column) for column in zip(shape, counts, ratios, strict=True)]
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [_Axis(size, math.floor(size * ratio + 0.5), ratio) for size in shape]


def _resample(x: Matrix, axis: int, target: _Axis, method: _Method) -> Matrix:
    if not target.length:
        return values.along(x, axis, slice(0))
    _check_weights(target.length)
    places = _places(target, method.coordinates)
    after = (1,) * (x.ndim - 1 - axis)
    if method.mode == "nearest":
        # A place that should be whole, or halfway, must not round by the error of the scale.
        nearest = _ROUNDINGS[method.rounding](places.astype(FLOAT32))
        y: Matrix = values.gather(x, nearest.clip(0, target.size - 1).astype(np.int64), axis)
    else:
        indices, weights = _taps(places, target, method)
        terms = values.gather(x, indices, axis)
        factors = values.beside(x, weights.astype(FLOAT32).reshape(*weights.shape, *after))
        y = _weighted_sum(terms, factors, axis)
    outside = (places < 0) | (places > target.size - 1)
    if method.coordinates == "tf_crop_and_resize" and outside.any():
        y = ops.where(values.beside(y, outside.reshape(-1, *after)), method.extrapolation, y)
    return y


def _check_weights(count: int) -> None:
    if count > 2**24:
        raise LimitError(f"one axis needs {count} weights, and the limit is {2**24}")


def _places(axis: _Axis, coordinates: str) -> Array:
    """Where each output element lies on the input's axis."""
    steps, last = np.arange(axis.length, dtype=np.float64), axis.size - 1
    if coordinates in ("align_corners", "tf_crop_and_resize"):
        if axis.length == 1:
            return steps + (coordinates != "align_corners") * (axis.start + axis.end) * last / 2
        return axis.start * last + steps * (axis.end - axis.start) * last / (axis.length - 1)
    if coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and axis.length == 1):
        return steps / axis.scale
    centres = (steps + 0.5) / axis.scale
    if coordinates == "half_pixel_symmetric":
        centres += (axis.size - axis.length / axis.scale) / 2
    return centres if coordinates == "tf_half_pixel_for_nn" else centres - 0.5


def _taps(places: Array, axis: _Axis, method: _Method) -> tuple[Array, Array]:
    """Indices and weights, each `[taps, outputs]`. Antialiasing stretches the filter."""
    narrowing = min(axis.scale, 1.0) if method.antialias else 1.0
    radius = math.ceil((1 if method.mode == "linear" else 2) / narrowing)
    _check_weights(2 * radius * axis.length)
    indices = np.floor(places) + np.arange(1 - radius, radius + 1)[:, None]
    distance = np.abs(indices - places) * narrowing
    if method.mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        a = method.cubic_a
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
    if method.exclude_outside:
        weights = np.where((indices >= 0) & (indices < axis.size), weights, 0)
    totals = weights.sum(0)
    return indices.clip(0, axis.size - 1).astype(np.int64), weights / np.where(totals, totals, 1)


def _weighted_sum(terms: Matrix, weights: Matrix, axis: int) -> Matrix:
    if len(weights) > _FEW_TAPS:
        return ops.sum(terms * weights, axis)
    first, *others = (values.along(terms, axis, tap) * row for tap, row in enumerate(weights))
    return sum(others, first)

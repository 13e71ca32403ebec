"""Operators that read and write by index: slices, gathers, scatters, padding and triangles."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lapilli import ops
from lapilli.base.errors import ArgumentError, ShapeError
from lapilli.engine.dtypes import Array
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.scattering import REDUCTIONS, scatter_along, scatter_rows
from lapilli.frontend.values import (
    INT64,
    Data,
    Integers,
    along,
    apply,
    axes_of,
    integers,
    number,
    resized,
)
from lapilli.onnx.narrow import ROWS, Narrow
from lapilli.onnx.operators.registry import operator


@operator("Slice", host=("starts", "ends", "axes", "steps"), folds=True)
def slice_of(
    x: Data,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Data:
    firsts = integers(starts)
    chosen = axes_of(range(len(firsts)) if axes is None else axes, x.ndim)
    strides = [1] * len(firsts) if steps is None else integers(steps)
    for axis, start, end, step in zip(chosen, firsts, integers(ends), strides, strict=True):
        if not step:
            raise ArgumentError(f"the steps {strides} hold a zero")
        # Going backwards from before the axis, ONNX starts at its first element; Python is empty.
        x = along(x, axis, slice(max(start, -x.shape[axis]), end, step))
    return x


@operator(
    "Gather",
    folds=True,
    takes_numbers=True,
    narrow=lambda attributes: {} if attributes["axis"] else {0: ROWS},
)
def gather(x: Data | Narrow, indices: Data, *, axis: int) -> Data:
    if isinstance(x, Narrow):
        return x.rows(
            indices if isinstance(indices, Matrix) else x.pieces[0].engine.matrix(indices)
        )
    return values.gather(x, indices, axis)


@operator("GatherElements", folds=True)
def gather_elements(x: Data, indices: Data, *, axis: int) -> Data:
    return values.gather_elements(x, indices, axis)


@operator("GatherND", folds=True)
def gather_by_tuples(x: Data, indices: Data, *, batch_dims: int = 0) -> Data:
    table, rows = _as_table(x, indices, batch_dims)
    return values.gather(table, rows, 0)


def _as_table(x: Data, indices: Data, batch_dims: int) -> tuple[Data, Data]:
    """Return `x` as a table, and the row of it that each tuple of indices names."""
    batch, end = x.shape[:batch_dims], batch_dims + indices.shape[-1]
    if not 0 <= batch_dims < min(indices.ndim, end) or end > x.ndim:
        raise ShapeError(f"the indices {list(indices.shape)} do not address {list(x.shape)}")
    if indices.shape[:batch_dims] != batch:
        raise ShapeError(f"{list(indices.shape)} and {list(x.shape)} differ in their batch axes")
    step = math.prod(x.shape[batch_dims:end])
    firsts = values.arange(math.prod(batch)) * step
    rows: Data = firsts.reshape(batch + (1,) * (indices.ndim - 1 - batch_dims))
    for place, size in enumerate(x.shape[batch_dims:end]):
        step //= size or 1
        # Looking each coordinate up wraps a negative one, and reports one that is out of range.
        offsets = values.gather(values.arange(size) * step, along(indices, -1, place), 0)
        rows = apply("add", offsets, rows)
    return values.reshape(x, (math.prod(x.shape[:end]), *x.shape[end:])), rows


_SCATTER: dict[str, Any] = {
    "choices": {"reduction": ("none", "mean", *REDUCTIONS)},
    "overflows": True,
    "indices": [1],
}


@operator("ScatterND", **_SCATTER)
def scatter_by_tuples(
    x: Matrix, indices: Matrix, updates: Matrix, *, reduction: str = "none"
) -> Matrix:
    if updates.shape != indices.shape[:-1] + x.shape[indices.shape[-1] :]:
        raise ShapeError(
            f"the updates {list(updates.shape)} do not fit the indices {list(indices.shape)} into "
            f"{list(x.shape)}"
        )
    table, rows = (values.beside(x, each) for each in _as_table(x, indices, 0))
    return scatter_rows(table, rows, updates, reduction).reshape(x.shape)


@operator("Scatter", **_SCATTER)
@operator("ScatterElements", **_SCATTER)
def scatter_elements(
    x: Matrix, indices: Matrix, updates: Matrix, *, axis: int, reduction: str = "none"
) -> Matrix:
    if indices.shape != updates.shape:
        raise ShapeError(
            f"the indices {list(indices.shape)} and updates {list(updates.shape)} differ"
        )
    return scatter_along(x, indices, updates, axis, reduction)


@operator("TensorScatter", choices={"mode": ("linear", "circular")})
def write_to_cache(
    cache: Matrix, update: Matrix, starts: Matrix | None = None, *, axis: int, mode: str
) -> Matrix:
    engine, result = cache.engine, cache.copy()
    lines, new = (values.move_axis(each, axis, 1) for each in (result, update))
    places = engine.arange(new.shape[1]) + (0 if starts is None else starts[:, None])
    places = places % lines.shape[1] if mode == "circular" else places
    lines[engine.arange(len(cache))[:, None], places] = new
    return result


@operator("OneHot", host=("depth",), folds=True)
def one_hot(indices: Data, depth: Array, off_and_on: Data, *, axis: int, version: int) -> Data:
    count, axis = int(number(depth, "depth")), values.axis_of(axis, indices.ndim + 1)
    if off_and_on.shape != (2,):
        raise ShapeError(f"values must be [off, on], but has shape {list(off_and_on.shape)}")
    indices = values.cast(indices, INT64).reshape(*indices.shape[:axis], 1, *indices.shape[axis:])
    places = values.arange(count).reshape(count, *[1] * (indices.ndim - 1 - axis))
    hot = apply("equal", indices, places)
    if version >= 11:
        hot = apply("add", hot, apply("equal", indices, places - count))
    return apply("where", hot, along(off_and_on, 0, 1), along(off_and_on, 0, 0))


@operator("Trilu", host=("k",), folds=True)
def triangle(x: Data, k: Array | None = None, *, upper: int) -> Data:
    rows, columns = x.shape[-2:]
    shift = 0 if k is None else max(-rows, min(number(k, "k"), columns))
    if isinstance(x, Matrix):
        return ops.triu(x, shift) if upper else ops.tril(x, shift)
    values.check_folded(x.shape)
    return np.triu(x, shift) if upper else np.tril(x, shift)


@operator(
    "Pad",
    host=("pads", "axes"),
    folds=True,
    choices={"mode": ("constant", "reflect", "edge", "wrap")},
)
def pad(
    x: Data,
    pads: Integers,
    value: Data | float | None = None,
    axes: Integers | None = None,
    *,
    mode: str = "constant",
) -> Data:
    amounts = integers(pads)
    chosen: Sequence[int] = range(x.ndim) if axes is None else axes_of(axes, x.ndim)
    if len(amounts) != 2 * len(chosen):
        raise ShapeError(f"the pads {amounts} must have two entries for each of {len(chosen)} axes")
    if value is None or isinstance(value, float) or not value.size:
        value = np.array(value if isinstance(value, float) else 0, x.dtype)
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        if mode == "constant":
            x = _pad_with(x, axis, before, after, values.reshape(value, ()))
        elif before or after:
            x = values.gather(x, _padded_indices(x.shape[axis], before, after, mode), axis)
    return x


def _pad_with(x: Data, axis: int, before: int, after: int, fill: Data) -> Data:
    """Pad one axis with a constant. A negative amount crops."""
    size = x.shape[axis]
    length = before + size + after
    if length < 0:
        raise ShapeError(f"the pads {before} and {after} crop more than an axis of {size}")
    kept = along(x, axis, slice(max(-before, 0), max(size + min(after, 0), 0)))
    lead = min(max(before, 0), length)
    trail = length - lead - kept.shape[axis]
    if not lead and not trail:
        return kept
    first, last = (values.broadcast(fill, resized(x.shape, axis, n)) for n in (lead, trail))
    return values.concat([first, kept, last], axis)


def _padded_indices(size: int, before: int, after: int, mode: Any) -> Array:
    """Return the index that each element comes from. As in ONNX Runtime, cropping comes first."""
    start, count = max(-before, 0), size + min(before, 0) + min(after, 0)
    if count < 1:
        raise ShapeError(f"mode {mode!r} has no element left to repeat on an axis of {size}")
    values.check_folded([before + size + after])
    return np.pad(np.arange(start, start + count), (max(before, 0), max(after, 0)), mode)

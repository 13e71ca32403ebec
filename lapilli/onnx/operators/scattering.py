"""Operators that write to the places that indices name."""

import math
from typing import Any

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import INT32
from lapilli.engine.matrix import Matrix
from lapilli.onnx import values
from lapilli.onnx.elements import is_float
from lapilli.onnx.operators.indexing import addressed
from lapilli.onnx.operators.registry import operator

_JOINS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_TRAITS: dict[str, Any] = {"choices": {"reduction": ("none", "mean", *_JOINS)}, "overflows": True}


def _written(table: Matrix, rows: Matrix, updates: Matrix, reduction: str) -> Matrix:
    """A copy of `table` with one update for each of `rows`, which are not negative."""
    if reduction == "mean":
        counts = _written(ops.ones_like(table), rows, ops.ones_like(updates), "add")
        sums = _written(table, rows, updates, "add")
        return sums / counts if is_float(table.dtype) else sums // counts
    result, rows = table.copy(), rows.reshape(-1)
    updates = values.cast(updates, table.dtype).reshape(len(rows), *table.shape[1:])
    if reduction != "none" and updates.size:
        # Sorted, a row's updates are neighbours. The last gathers them all, and its write wins.
        order, join = ops.argsort(rows), getattr(ops, _JOINS[reduction])
        rows, updates = ops.take(rows, order), ops.take(updates, order, 0)
        for reach in (2**step for step in range((len(rows) - 1).bit_length())):
            same = (rows[reach:] == rows[:-reach]).reshape(-1, *[1] * (table.ndim - 1))
            joined = ops.where(same, join(updates[:-reach], updates[reach:]), updates[reach:])
            updates = ops.concat([updates[:reach], joined])
        updates = join(ops.take(table, rows, 0), updates)
    result[rows] = updates
    return result


@operator("ScatterND", **_TRAITS)
def scatter_by_tuples(
    x: Matrix, indices: Matrix, updates: Matrix, *, reduction: str = "none"
) -> Matrix:
    if updates.shape != indices.shape[:-1] + x.shape[indices.shape[-1] :]:
        raise ShapeError(
            f"the updates {list(updates.shape)} do not fit the indices {list(indices.shape)} into "
            f"{list(x.shape)}"
        )
    table, rows = (values.beside(x, each) for each in addressed(x, values.cast(indices, INT32), 0))
    return _written(table, rows, updates, reduction).reshape(x.shape)


@operator("Scatter", **_TRAITS)
@operator("ScatterElements", **_TRAITS)
def scatter_elements(
    x: Matrix, indices: Matrix, updates: Matrix, *, axis: int, reduction: str = "none"
) -> Matrix:
    if indices.shape != updates.shape:
        raise ShapeError(
            f"the indices {list(indices.shape)} and updates {list(updates.shape)} differ"
        )
    places = x.engine.arange(math.prod(x.shape)).reshape(x.shape)
    rows = values.gather_elements(places, values.cast(indices, INT32), axis)
    return _written(x.reshape(-1), values.beside(x, rows), updates, reduction).reshape(x.shape)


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

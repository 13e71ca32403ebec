"""Operators that write to the places that indices name."""

from typing import Any

from lapilli.base.errors import ShapeError
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.scattering import REDUCTIONS, scatter_along, scatter_rows
from lapilli.onnx.operators.indexing import addressed
from lapilli.onnx.operators.registry import operator

_TRAITS: dict[str, Any] = {
    "choices": {"reduction": ("none", "mean", *REDUCTIONS)},
    "overflows": True,
    "indices": [1],
}


@operator("ScatterND", **_TRAITS)
def scatter_by_tuples(
    x: Matrix, indices: Matrix, updates: Matrix, *, reduction: str = "none"
) -> Matrix:
    if updates.shape != indices.shape[:-1] + x.shape[indices.shape[-1] :]:
        raise ShapeError(
            f"the updates {list(updates.shape)} do not fit the indices {list(indices.shape)} into "
            f"{list(x.shape)}"
        )
    table, rows = (values.beside(x, each) for each in addressed(x, indices, 0))
    return scatter_rows(table, rows, updates, reduction).reshape(x.shape)


@operator("Scatter", **_TRAITS)
@operator("ScatterElements", **_TRAITS)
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

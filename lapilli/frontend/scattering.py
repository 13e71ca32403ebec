"""Scatters that reduce the updates which go to one place, and the scan that they are built on."""

from collections.abc import Callable

from lapilli import ops
from lapilli.engine.dtypes import BOOL
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import along, is_float

REDUCTIONS = {"add": ops.add, "mul": ops.multiply, "max": ops.maximum, "min": ops.minimum}


def scan(parts: list[Matrix], axis: int, combine: Callable[..., list[Matrix]]) -> list[Matrix]:
    """Combine each element with all before it, in Hillis and Steele's steps of doubling distance.

    An element has a value in each of `parts`. `combine` takes the earlier's, and then the later's.
    """
    for step in range(max(parts[0].shape[axis] - 1, 0).bit_length()):
        earlier = [along(part, axis, slice(-(2**step))) for part in parts]
        later = [along(part, axis, slice(2**step, None)) for part in parts]
        pairs = zip(parts, combine(*earlier, *later), strict=True)
        parts = [ops.concat([along(old, axis, slice(2**step)), new], axis) for old, new in pairs]
    return parts


def _is_sum(reduction: str, x: Matrix) -> bool:
    """Whether `ops.scatter_add` does the work. To add bools is to ask whether any is true."""
    return reduction == "add" and x.dtype != BOOL


def scatter_rows(table: Matrix, rows: Matrix, updates: Matrix, reduction: str) -> Matrix:
    """Return a copy of `table` with one update for each of `rows`, which are not negative."""
    if reduction == "mean":
        counts = scatter_rows(ops.ones_like(table), rows, ops.ones_like(updates), "add")
        sums = scatter_rows(table, rows, updates, "add")
        return sums / counts if is_float(table.dtype) else sums // counts
    rows = rows.reshape(-1)
    updates = values.cast(updates, table.dtype).reshape(len(rows), *table.shape[1:])
    if _is_sum(reduction, table):
        return ops.scatter_add(table, rows, updates)
    result = table.copy()
    if reduction != "none" and updates.size:
        # Sorted, a row's updates are neighbours. The last gathers them all, and its write wins.
        order, reduce = ops.argsort(rows), REDUCTIONS[reduction]
        rows, updates = ops.take(rows, order), ops.take(updates, order, 0)

        def combine(earlier: Matrix, later: Matrix) -> list[Matrix]:
            same_row = rows[: len(earlier)] == rows[-len(later) :]
            same_row = same_row.reshape(-1, *[1] * (table.ndim - 1))
            return [ops.where(same_row, reduce(earlier, later), later)]

        updates = reduce(ops.take(table, rows, 0), scan([updates], 0, combine)[0])
    result[rows] = updates
    return result


def scatter_along(x: Matrix, indices: Matrix, updates: Matrix, axis: int, reduction: str) -> Matrix:
    """Return a copy of `x` with the updates at `indices` along one axis, as `torch.scatter`."""
    if _is_sum(reduction, x):
        return ops.scatter_add(x, indices, values.cast(updates, x.dtype), axis)
    flat_indices = x.engine.arange(x.size).reshape(x.shape)
    rows = values.beside(x, values.gather_elements(flat_indices, indices, axis))
    return scatter_rows(x.reshape(-1), rows, updates, reduction).reshape(x.shape)

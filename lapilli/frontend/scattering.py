"""Writes by index that may also add up, or otherwise join, what goes to one place."""

from lapilli import ops
from lapilli.engine.dtypes import INT32
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.wide import is_float

JOINS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def written(table: Matrix, rows: Matrix, updates: Matrix, reduction: str) -> Matrix:
    """A copy of `table` with one update for each of `rows`, which are not negative."""
    if reduction == "mean":
        counts = written(ops.ones_like(table), rows, ops.ones_like(updates), "add")
        sums = written(table, rows, updates, "add")
        return sums / counts if is_float(table.dtype) else sums // counts
    result, rows = table.copy(), rows.reshape(-1)
    updates = values.cast(updates, table.dtype).reshape(len(rows), *table.shape[1:])
    if reduction != "none" and updates.size:
        # Sorted, a row's updates are neighbours. The last gathers them all, and its write wins.
        order, join = ops.argsort(rows), getattr(ops, JOINS[reduction])
        rows, updates = ops.take(rows, order), ops.take(updates, order, 0)
        for reach in (2**step for step in range((len(rows) - 1).bit_length())):
            same = (rows[reach:] == rows[:-reach]).reshape(-1, *[1] * (table.ndim - 1))
            joined = ops.where(same, join(updates[:-reach], updates[reach:]), updates[reach:])
            updates = ops.concat([updates[:reach], joined])
        updates = join(ops.take(table, rows, 0), updates)
    result[rows] = updates
    return result


def written_along(x: Matrix, indices: Matrix, updates: Matrix, axis: int, reduction: str) -> Matrix:
    """A copy of `x`, with each update at its index on one axis and at its own place on the rest."""
    places = x.engine.arange(x.size).reshape(x.shape)
    rows = values.gather_elements(places, values.cast(indices, INT32), axis)
    return written(x.reshape(-1), values.beside(x, rows), updates, reduction).reshape(x.shape)

"""New matrices from the elements of others, composed of views and one copy."""

import math
from collections.abc import Sequence

import numpy as np

from lapilli.base.errors import ShapeError
from lapilli.engine import dtypes
from lapilli.engine.layout import Spec, as_shape
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments
from lapilli.ops.elementwise.copies import concat, copy, several
from lapilli.ops.shape.views import Integers, broadcast_to, expand_dims, ravel


def concatenate(matrices: Sequence[Matrix], axis: int | None = 0) -> Matrix:
    """Join matrices along an axis, as `concat` does. With `axis=None`, each is flattened first."""
    if axis is None:
        return concat([ravel(matrix) for matrix in several(matrices, "concatenate")])
    return concat(matrices, axis)


def stack(matrices: Sequence[Matrix], axis: int = 0) -> Matrix:
    """Join matrices of one shape along a new axis."""
    given = [arguments.matrix(m, "stack", "each entry") for m in several(matrices, "stack")]
    for index, matrix in enumerate(given):
        if matrix.shape != given[0].shape:
            raise ShapeError(
                f"stack: matrix {index} has shape {list(matrix.shape)} and matrix 0 has "
                f"{list(given[0].shape)}, but they must be alike"
            )
    axis = arguments.axis(axis, given[0].ndim + 1, "stack")
    return concat([expand_dims(matrix, axis) for matrix in given], axis)


def flatten(x: Matrix, start_axis: int = 0, end_axis: int = -1) -> Matrix:
    """Return a copy with the axes from `start_axis` to `end_axis` merged into one.

    Use `reshape` if you want a view.
    """
    shape = arguments.matrix(x, "flatten").shape or (1,)
    first, last = (arguments.axis(axis, len(shape), "flatten") for axis in (start_axis, end_axis))
    if first > last:
        raise ShapeError(f"flatten: start_axis {start_axis} comes after end_axis {end_axis}")
    return copy(x).reshape(*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])


def repeat(x: Matrix, repeats: Integers, axis: int | None = None) -> Matrix:
    """Repeat each element along an axis, or of the flattened `x` if there is none.

    `repeats` is one count for all elements, or a count for each.
    """
    if axis is None:
        x, axis = ravel(arguments.matrix(x, "repeat")), 0
    axis = arguments.axis(axis, arguments.matrix(x, "repeat").ndim, "repeat")
    counts, length = dtypes.as_array(repeats, "repeat"), x.shape[axis]
    whole = counts.dtype.kind in "iub" or not counts.size
    if not whole or counts.shape not in ((), (1,), (length,)) or (counts < 0).any():
        raise ShapeError(
            f"repeat: repeats must be a count of 0 or more, or one for each of {length} elements, "
            f"not {repeats!r}"
        )
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if counts.size != 1:
        Spec((*before, sum(counts.tolist()), *after), x.dtype).check_u32("repeat", "the result")
        return x[(slice(None),) * axis + (np.arange(length).repeat(counts.astype(np.int64)),)]
    count = int(counts.item())
    spread = broadcast_to(expand_dims(x, axis + 1), (*before, length, count, *after))
    return copy(spread).reshape(*before, length * count, *after)


def tile(x: Matrix, reps: Integers) -> Matrix:
    """Repeat the whole of `x` along each axis, as often as `reps` says.

    If `reps` is shorter than x's shape, it applies to the last axes.
    """
    counts = as_shape(reps, "tile")
    rank = max(arguments.matrix(x, "tile").ndim, len(counts))
    counts, shape = ((1,) * (rank - len(given)) + given for given in (counts, x.shape))
    pairs = list(zip(counts, shape, strict=True))
    source = [n for count, size in pairs for n in ((size,) if count == 1 else (1, size))]
    target = [n for count, size in pairs for n in ((size,) if count == 1 else (count, size))]
    tiled = copy(broadcast_to(x.reshape(source), target))
    return tiled.reshape([count * size for count, size in pairs])

"""The ways in which an array of the reference may lie in a matrix of ours, and their distance."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Shape

MOST_PERMUTED_AXES = 5
_MASKED = 1e30  # Masks write either infinity or the type's largest number.
_CLEARLY_NEARER, _PLAINLY_RIGHT = 0.5, 1e-3


class Arrangement(NamedTuple):
    """The reference's values, as they would lie in our matrix."""

    expected: Array
    window: slice | None = None  # of our flattened elements, if the others are padding
    note: str = ""  # tells the user what was passed over or reordered

    def of(self, ours: Array) -> Array:
        """The part of our values that `expected` stands for."""
        return ours.reshape(-1)[self.window or slice(None)].reshape(self.expected.shape)


def arrangements(shape: Shape, theirs: Array, is_padded: bool) -> Iterator[Arrangement]:
    """Yield the arrangements that the two shapes allow, the plainest first.

    Equal shapes mean equal layouts, so that a square result that is transposed is a difference.
    The sizes must be equal too, unless the trace `is_padded`.
    """
    ours, size = squeezed(shape), math.prod(shape)
    if size != theirs.size:
        if is_padded:
            yield from _with_other_rows(shape, theirs)
        return
    note = f"Ours is {list(shape)}, which is the reference's {list(theirs.shape)} in another order."
    theirs = theirs.squeeze()
    if ours == theirs.shape or _regroups(ours, theirs.shape):
        yield Arrangement(theirs.reshape(shape))
    if ours == theirs.shape or max(len(ours), theirs.ndim) > MOST_PERMUTED_AXES:
        return
    for axes in _other_orders(theirs.ndim):
        if _regroups(ours, (moved := theirs.transpose(axes)).shape):
            yield Arrangement(moved.reshape(shape), note=note)
    for axes in _other_orders(len(ours)):
        moved_shape = tuple(ours[axis] for axis in axes)
        if moved_shape != theirs.shape and _regroups(moved_shape, theirs.shape):
            yield Arrangement(
                theirs.reshape(moved_shape).transpose(np.argsort(axes)).reshape(shape), note=note
            )
    if not _regroups(ours, theirs.shape):
        yield Arrangement(theirs.reshape(shape))


def nearest(
    ours: Array, theirs: Array, is_padded: bool = False
) -> tuple[float, Arrangement] | None:
    """The arrangement that fits best, with its distance. A plainer one wins unless it is worse."""
    best: tuple[float, Arrangement] | None = None
    for each in arrangements(ours.shape, theirs, is_padded):
        apart = distance(each.of(ours), each.expected)
        if best is None or apart < _CLEARLY_NEARER * best[0]:
            best = apart, each
        if apart < _PLAINLY_RIGHT:
            break
    return best


def distance(ours: Array, theirs: Array) -> float:
    """The norm of the difference, over that of `theirs`. It is infinite at a one-sided NaN."""
    x, y = (np.asarray(array, np.float64).reshape(-1) for array in (ours, theirs))
    x_is_number, y_is_number = np.abs(x) < _MASKED, np.abs(y) < _MASKED
    if not (both := x_is_number & y_is_number).all():
        signs = np.sign(x[~both]), np.sign(y[~both])
        if (x_is_number != y_is_number).any() or not np.array_equal(*signs, equal_nan=True):
            return math.inf
        x, y = x[both], y[both]
    return float(np.linalg.norm(x - y) / (np.linalg.norm(y) or np.linalg.norm(x) or 1.0))


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _other_orders(rank: int) -> Iterator[tuple[int, ...]]:
    return itertools.islice(itertools.permutations(range(rank)), 1, None)


def _regroups(first: Shape, second: Shape) -> bool:
    """Whether splitting some axes and merging neighbours leads from one shape to the other."""
    cuts = sorted({cut for s in (first, second) for cut in itertools.accumulate(s, operator.mul)})
    return all(later % earlier == 0 for earlier, later in itertools.pairwise(cuts))


def _with_other_rows(shape: Shape, theirs: Array) -> Iterator[Arrangement]:
    """Ours may have rows of padding at either end, or only the last tokens, as logits do."""
    size, width = math.prod(shape), theirs.shape[-1] if theirs.ndim else 0
    if width < 2 or shape[-1:] != (width,) or not theirs.size:
        return
    rows = theirs.reshape(-1, width)
    count = size // width
    if count < len(rows):
        note = f"Ours has only the last {count} of the reference's {len(rows)} rows."
        yield Arrangement(rows[-count:].reshape(shape), note=note)
    else:
        note = f"{count - len(rows)} of our {count} rows were taken for padding."
        yield Arrangement(rows, slice(size - theirs.size, None), note)
        yield Arrangement(rows, slice(theirs.size), note)

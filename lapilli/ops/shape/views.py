"""Other views of a matrix's storage. They record no op."""

import itertools
from collections.abc import Sequence

from lapilli.base.errors import ShapeError
from lapilli.engine.layout import Spec, as_integers, as_shape
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments

Integers = int | Sequence[int]


def reshape(x: Matrix, shape: Integers) -> Matrix:
    """Return the same elements in another shape, as a view where possible. One size may be -1."""
    return arguments.matrix(x, "reshape").reshape(shape)


def ravel(x: Matrix) -> Matrix:
    """Return the elements as one vector, which is a view where possible."""
    return arguments.matrix(x, "ravel").reshape(x.size)


def transpose(x: Matrix, axes: Sequence[int] | None = None) -> Matrix:
    """A view with its axes in the given order; reversed if none is given."""
    return arguments.matrix(x, "transpose").transpose(axes)


def swapaxes(x: Matrix, axis1: int, axis2: int) -> Matrix:
    """A view with two axes exchanged."""
    order = list(range(arguments.matrix(x, "swapaxes").ndim))
    first, second = (arguments.axis(axis, x.ndim, "swapaxes") for axis in (axis1, axis2))
    order[first], order[second] = second, first
    return x.transpose(order)


def moveaxis(x: Matrix, source: Integers, destination: Integers) -> Matrix:
    """Return a view with the axes `source` moved to `destination`. The others keep their order."""
    rank = arguments.matrix(x, "moveaxis").ndim
    moved, places = (arguments.axes(given, rank, "moveaxis") for given in (source, destination))
    if len(moved) != len(places):
        raise ShapeError(f"moveaxis: the axes {source} need one place each, not {destination}")
    order = [axis for axis in range(rank) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return x.transpose(order)


def squeeze(x: Matrix, axis: Integers | None = None) -> Matrix:
    """A view without the given axes of size 1, or without all of them."""
    ones = [place for place, size in enumerate(arguments.matrix(x, "squeeze").shape) if size == 1]
    dropped = ones if axis is None else arguments.axes(axis, x.ndim, "squeeze")
    if not set(dropped) <= set(ones):
        raise ShapeError(f"squeeze: axis {axis} of {list(x.shape)} does not have size 1")
    return x[tuple([0 if place in dropped else slice(None) for place in range(x.ndim)])]


def expand_dims(x: Matrix, axis: Integers) -> Matrix:
    """A view with a new axis of size 1 at each given place."""
    rank = arguments.matrix(x, "expand_dims").ndim + len(as_integers(axis, "expand_dims", "axis"))
    new = arguments.axes(axis, rank, "expand_dims")
    return x[tuple([None if place in new else slice(None) for place in range(rank)])]


def broadcast_to(x: Matrix, shape: Integers) -> Matrix:
    """A view that repeats `x` along new axes and those of size 1. It cannot be written."""
    view, sizes = arguments.matrix(x, "broadcast_to").layout, as_shape(shape, "broadcast_to")
    pairs = zip(reversed(x.shape), reversed(sizes), strict=False)
    if x.ndim > len(sizes) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ShapeError(f"broadcast_to: {list(x.shape)} does not broadcast to {list(sizes)}")
    Spec(sizes, x.dtype).check_u32("broadcast_to", "the result")
    return x.with_layout(view.broadcast_to(sizes))


def flip(x: Matrix, axis: Integers | None = None) -> Matrix:
    """A view with the given axes, or all, in reverse."""
    rank = arguments.matrix(x, "flip").ndim
    flipped = range(rank) if axis is None else arguments.axes(axis, rank, "flip")
    return x[tuple([slice(None, None, -1 if place in flipped else 1) for place in range(rank)])]


def split(x: Matrix, indices_or_sections: Integers, axis: int = 0) -> list[Matrix]:
    """Split an axis into that many equal parts, or at the given indices. The parts are views.

    >>> q, k, v = ops.split(qkv, 3, axis=-1)
    """
    axis = arguments.axis(axis, arguments.matrix(x, "split").ndim, "split")
    length = x.shape[axis]
    if isinstance(indices_or_sections, Sequence) or getattr(indices_or_sections, "ndim", None):
        cuts = [arguments.integer(cut, "split", "an index") for cut in indices_or_sections]  # type: ignore[union-attr]
    else:
        parts = arguments.integer(indices_or_sections, "split", "the number of parts", 1)
        if length % parts:
            raise ShapeError(
                f"split: an axis of {length} has no {parts} equal parts; as in NumPy, the argument "
                "is the number of parts or a list of the places to cut, and not a size"
            )
        cuts = [length // parts * part for part in range(1, parts)]
    before = (slice(None),) * axis
    return [x[(*before, slice(*ends))] for ends in itertools.pairwise([0, *cuts, length])]

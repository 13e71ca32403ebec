"""`x[key]` and `x[key] = value` with arrays, lists, matrices or masks, by NumPy's rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lapilli.base.errors import AxisError, DTypeError, OutOfRangeError, ShapeError
from lapilli.engine import dtypes
from lapilli.engine.call import diversion
from lapilli.engine.dtypes import BOOL, INT32
from lapilli.engine.layout import Shape, broadcast_shapes, is_basic
from lapilli.engine.matrix import Matrix
from lapilli.ops.elementwise.copies import infer_assign
from lapilli.ops.index import entries, masks
from lapilli.ops.index.gather import index_matrix, take
from lapilli.ops.shape.joins import stack
from lapilli.ops.shape.views import moveaxis


class _Selection(NamedTuple):
    view: Matrix  # after the key's basic part, with the axes that `picks` index in front
    picks: list[Matrix]  # int32 indices and masks
    counts: list[int | None]  # for each mask, its true elements, if the host knows
    before: int  # how many of the other axes come before the picked entries in the result


def get_item(x: Matrix, key: Any) -> Matrix:
    selection = _select(x, key)
    view, indices = _as_indices(selection, None)
    before = selection.before
    if len(indices) == 1:
        return take(moveaxis(view, 0, before), indices[0], before)
    picked = entries.pick(view, indices)
    rank = picked.ndim - view.ndim + len(indices)
    return moveaxis(picked, range(rank), range(before, before + rank))


def set_item(x: Matrix, key: Any, value: Matrix) -> None:
    selection = _select(x, key)
    view, (first, *others), _, before = selection
    rest = view.shape[sum(pick.ndim if pick.dtype == BOOL else 1 for pick in selection.picks) :]
    # The value's size along the last axis of the entries, which is a mask's one axis.
    length = (1, *value.shape)[max(0, value.ndim - len(rest) + before)]
    if first.dtype == BOOL and not others and length == 1:
        same = _arranged(value, (1,), rest, before)[(None,) * (first.ndim - 1)]
        masks.assign_where(view, same, first[(..., *[None] * len(rest))])
        return
    view, indices = _as_indices(selection, length)
    shape = broadcast_shapes([index.shape for index in indices], "index")
    entries.scatter(view, _arranged(value, shape, rest, before), indices)


def _arranged(value: Matrix, shape: Shape, rest: Shape, before: int) -> Matrix:
    """A value that broadcasts to `x[key]`, with the entries' axes moved to the front."""
    wanted = (*rest[:before], *shape, *rest[before:])
    infer_assign(value.layout.spec, shape=wanted, dtype=value.dtype.name)
    sizes = ((1,) * len(wanted) + value.shape)[value.ndim :]
    return moveaxis(value.reshape(sizes), range(before, before + len(shape)), range(len(shape)))


def _select(x: Matrix, key: Any) -> _Selection:
    items = [_classified(item) for item in (key if isinstance(key, tuple) else (key,))]
    # Integers count among the picks here: those that a slice parts put their entries first.
    places = [
        i for i, item in enumerate(items) if not isinstance(item, slice) and _width(item) >= 0
    ]
    adjacent = places == list(range(places[0], places[-1] + 1))
    missing = x.ndim - sum(max(_width(item), 0) for item in items)
    gaps = sum(item is Ellipsis for item in items)
    if missing < 0 or gaps > 1:
        raise OutOfRangeError(f"index: the key has too many indices for the shape {list(x.shape)}")

    basic: list[Any] = []
    axes: list[int] = []
    picks, counts = [], []
    for item in items:
        axis = sum(entry is not None for entry in basic)
        if is_basic(item):
            basic += [slice(None)] * missing if item is Ellipsis else [item]
            continue
        kept = sum(entry is None or isinstance(entry, slice) for entry in basic)
        picks.append(_on_device(item, x, axis))
        if item.dtype == BOOL:
            counts.append(None if isinstance(item, Matrix) else int(item.sum()))
        basic += [slice(None)] * _width(item) or [None]  # a lone bool masks a new axis
        axes += range(kept, kept + max(_width(item), 1))
    view = moveaxis(x[tuple(basic)], axes, range(len(axes)))
    return _Selection(view, picks, counts, axes[0] if adjacent else 0)


def _classified(item: Any) -> Any:
    """A basic index as it is, and any other as a Matrix or an array of integers or bools."""
    if is_basic((item,)):
        return item
    try:
        found = item if isinstance(item, Matrix) else dtypes.as_array(item, "index")
    except DTypeError:
        found = None
    if isinstance(found, np.ndarray) and not found.size and not isinstance(item, np.ndarray):
        return found.astype(INT32)
    if found is None or found.dtype.kind not in "iub":
        kind = type(item).__name__ if found is None else found.dtype.name
        raise DTypeError(
            f"index: expected integers, slices, None, ..., or arrays of integers or bools, "
            f"not {kind}"
        )
    return found


def _width(item: Any) -> int:
    """How many axes an item indexes; -1 for None and `...`."""
    if item is None or item is Ellipsis:
        return -1
    return int(item.ndim) if not is_basic((item,)) and item.dtype == BOOL else 1


def _on_device(item: Any, x: Matrix, axis: int) -> Matrix:
    if item.dtype != BOOL:
        return index_matrix(item, x, axis, "index")
    if item.shape != x.shape[axis : axis + item.ndim]:
        raise OutOfRangeError(
            f"index: a mask of shape {list(item.shape)} does not match {list(x.shape)} from axis "
            f"{axis} on"
        )
    mask: Matrix = item if isinstance(item, Matrix) else x.engine.matrix(item)
    return mask if mask.ndim else mask[None]


def _as_indices(selection: _Selection, length: int | None) -> tuple[Matrix, Sequence[Matrix]]:
    """With indices in each mask's place. A write's `length` tells their number in a capture."""
    view, indices, counts = selection.view, [], iter(selection.counts)
    # As in NumPy, a mask with one true element broadcasts against the key's other indices.
    sizes = [p.shape[-1] for p in selection.picks if p.dtype != BOOL and p.ndim]
    sizes += filter(None, selection.counts)
    if length == 1:
        length = max([1, *sizes])
    uncounted = []
    for pick in selection.picks:
        if pick.dtype != BOOL:
            indices.append(pick)
            continue
        count, broadcasts = next(counts), False
        if count is None and diversion.is_recording and length not in (None, 1):
            count, broadcasts = length, length in sizes or selection.counts.count(None) > 1
            uncounted.append(pick)
        if count is None:
            count = masks.count_true(pick, "x[mask]")
        axis = len(indices)
        shape = (*view.shape[:axis], pick.size, *view.shape[axis + pick.ndim :])
        if view.layout.reshape(shape) is None:
            indices += masks.coordinates(pick, count, broadcasts=broadcasts)
        else:
            view = view.reshape(shape)
            indices.append(masks.flat_true(pick, count, broadcasts=broadcasts))
    if len(uncounted) > 1 and length and length not in sizes:
        # They cannot all broadcast. This adds zeros that report a fault unless one has the length.
        most = stack([mask.sum() for mask in uncounted]).max()
        places = view.engine.arange(length)
        indices[0] = indices[0] + (masks.flat_true(places < most, length) - places)
    try:
        broadcast_shapes([index.shape for index in indices], "index")
    except ShapeError as error:
        raise AxisError(*error.args) from None  # NumPy raises an IndexError
    return view, indices

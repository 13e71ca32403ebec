"""Reading and writing the entries that index matrices name: one for each of x's first axes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from lapilli.base.errors import LimitError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import INT32, Array
from lapilli.engine.layout import Layout, Spec, broadcast_shapes, collapse
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.reports import fault_code
from lapilli.ops import bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.copies import apart, check_writable, converted, infer_assign
from lapilli.ops.index.gather import check_indices
from lapilli.ops.reduce import teams

LOCATE, MOVE = Kernel("index/locate"), Kernel("index/move")
LAST_WRITERS = Kernel("index/last_writers")
FEW_WRITES = 64  # each can afford to look at all the later ones


def pick(x: Matrix, indices: Sequence[Matrix]) -> Matrix:
    """`x[*indices]`."""
    return apply(INDEX, (x, *indices))[0]


def scatter(x: Matrix, value: Matrix, indices: Sequence[Matrix]) -> None:
    """`x[*indices] = value`. Of the writes to one entry, the last stays."""
    check_writable(x, value)
    apply(SCATTER, (x, *(apart(operand, x) for operand in (value, *indices))), out=(x,))


def _infer_index(x: Spec, *indices: Spec) -> Spec:
    if not 0 < len(indices) <= x.ndim:
        raise ShapeError(f"index: {len(indices)} indices do not suit the shape {list(x.shape)}")
    shape = broadcast_shapes([index.shape for index in indices], "index")
    for index, entries in zip(indices, x.shape, strict=False):
        check_indices("index", Spec(shape, index.dtype), entries)
    return Spec((*shape, *x.shape[len(indices) :]), x.dtype)


def _infer_scatter(x: Spec, value: Spec, *indices: Spec) -> Spec:
    infer_assign(value, shape=_infer_index(x, *indices).shape, dtype=x.dtype.name)
    return x


def _flat_entries(x: Array, indices: Sequence[Array]) -> Array:
    """Each entry's number among all of x's, or -1 where an index is bad."""
    wide, sizes = np.broadcast_arrays(*indices), x.shape[: len(indices)]
    flat, good = np.zeros(wide[0].shape, np.int64), np.ones(wide[0].shape, bool)
    for index, size in zip(wide, sizes, strict=True):
        good &= (-size <= index) & (index < size)
        flat = flat * size + index.astype(np.int64) % (size or 1)
    return np.where(good, flat, -1)


def _with_spare_entry(x: Array, axes: int) -> Array:
    rows = bounds.wide(x).reshape(math.prod(x.shape[:axes]), *x.shape[axes:])
    return np.concatenate([rows, np.zeros((1, *rows.shape[1:]))])


def _reference_index(x: Array, *indices: Array) -> Expected:
    return Expected(np.asarray(_with_spare_entry(x, len(indices))[_flat_entries(x, indices)]))


def _reference_scatter(x: Array, value: Array, *indices: Array) -> Expected:
    rows, flat = _with_spare_entry(x, len(indices)), _flat_entries(x, indices)
    values = np.empty((*flat.shape, *rows.shape[1:]))
    values[...] = converted(value, x.dtype.name).value
    entries, last = np.unique(flat.ravel()[::-1], return_index=True)
    rows[entries] = values.reshape(flat.size, *rows.shape[1:])[::-1][last]
    return Expected(rows[:-1].reshape(x.shape))


def _lower_index(b: Builder, x: Layout, *views: Layout) -> None:
    _move(b, x, views[-1], views[:-1], scatters=False)


def _lower_scatter(b: Builder, x: Layout, value: Layout, *views: Layout) -> None:
    *indices, y = views
    named = _infer_index(y.spec, *(index.spec for index in indices))
    if not named.size:
        return
    value = value.view(*value.shape[max(0, value.ndim - named.ndim) :])
    _move(b, y, value.broadcast_to(named.shape), indices, scatters=True)


def _move(
    b: Builder, indexed: Layout, dense: Layout, indices: Sequence[Layout], *, scatters: bool
) -> None:
    axes, (low, high) = len(indices), indexed.span
    if high - low >= 2**31:
        raise LimitError(f"{b.name}: the indexed matrix must span fewer than 2^31 elements")
    shape, rest = dense.shape[: dense.ndim - indexed.ndim + axes], indexed.shape[axes:]
    count, fault = math.prod(shape), b.fault()
    vectors = [strided.reshaped(b, index.broadcast_to(shape), count) for index in indices]
    direct = axes == 1 and (count <= FEW_WRITES or not scatters)
    places = vectors[0] if direct else _located(b, indexed, vectors, fault)
    if scatters and not direct and count > 1:
        places = _last_writers(b, places)
    push = {"count": count, **axis_push(b, indexed, 0)}
    shared = {"places": places.view(1, 1, count), "fault": fault.view(1, 1, 4)}
    for part, rows in _grids(indexed, strided.reshaped(b, dense, count, *rest), axes):
        # The grid's own view comes first, and the indexed one is shared by all its columns.
        views = dict(zip("xy" if scatters else "yx", (rows, part), strict=True)) | shared
        workers = teams.spread(b, rows.shape[-1])
        teams.dispatch(b, MOVE, workers, views, push, {"SCATTER": scatters, "DIRECT": direct})


def axis_push(b: Builder, indexed: Layout, axis: int) -> dict[str, int]:
    sizes = {"entries": indexed.shape[axis], "entry_step": indexed.strides[axis]}
    return {**sizes, "fault_code": fault_code(b.name)}


def _located(b: Builder, indexed: Layout, indices: Sequence[Layout], fault: Layout) -> Layout:
    places, size = b.temporary(indices[0].shape, INT32), b.group_size()
    for axis, index in enumerate(indices):
        buffers = {"indices": index, "places": places, "fault": fault}
        push = {
            "count": index.size,
            "indices_step": index.strides[0],
            **axis_push(b, indexed, axis),
        }
        constants = {"GROUP_SIZE": size, "FIRST": not axis}
        b.dispatch(LOCATE, ceil_div(index.size, size), buffers, push, constants)
    return places


def _last_writers(b: Builder, places: Layout) -> Layout:
    bits, size = (2 * places.size - 1).bit_length(), b.group_size()
    table, kept = b.temporary((1 << bits,), INT32), b.temporary(places.shape, INT32)
    strided.zero(b, table)
    push, groups = {"count": places.size, "slot_bits": bits}, ceil_div(places.size, size)
    for result in (None, kept):
        buffers = {"places": places, "table": table, "kept": result}
        b.dispatch(LAST_WRITERS, groups, buffers, push, {"GROUP_SIZE": size})
    return kept


def _grids(indexed: Layout, dense: Layout, axes: int) -> list[tuple[Layout, Layout]]:
    """Pairs `[lines, 1, *entries, width]` and `[lines, count, width]` that cover both."""
    views, heads = (indexed, dense), (axes, 1)
    tails = collapse(
        [
            v._replace(shape=v.shape[n:], strides=v.strides[n:])
            for v, n in zip(views, heads, strict=True)
        ]
    )
    nearest = min(map(abs, indexed.strides[:axes]))
    # Where entries are nearer in memory than their own elements, neighbours take an entry each.
    lone = tails[0].ndim == 1 and indexed.shape[axes - 1] > 1 and abs(tails[0].strides[0]) > nearest
    tails = [t.select((*[None] * max(2 - t.ndim - lone, 0), ..., *[None] * lone)) for t in tails]
    if math.prod(tails[0].shape[:-2]) > strided.MOST_PIECES:
        raise LimitError(f"index: the axes {list(tails[0].shape)} do not merge; index a copy")
    grids = []
    for outer in itertools.product(*map(range, tails[0].shape[:-2])):
        part, rows = (
            tail._replace(
                shape=(tail.shape[0], *view.shape[:n], tail.shape[1]),
                strides=(tail.strides[0], *view.strides[:n], tail.strides[1]),
            )
            for view, n, tail in zip(views, heads, (t.select(outer) for t in tails), strict=True)
        )
        grids.append((part.select((slice(None), None)), rows))
    return grids


INDEX = register(Contract("index", _infer_index, _reference_index), _lower_index)
SCATTER = register(
    Contract("scatter", _infer_scatter, _reference_scatter),
    _lower_scatter,
    updates=True,
    fault="assign: the index {0} is out of range for {1} entries, so the target lacks that write",
)

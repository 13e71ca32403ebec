"""Running sums along an axis."""

import math

import numpy as np

from lapilli.base.errors import DTypeError
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import BOOL, FLOAT32, INT32, Array
from lapilli.engine.layout import Layout, Spec, resolve_axis
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided

_KERNEL = Kernel("cumsum", "reduce/cumsum.comp")
_CHUNK = 128  # elements that one invocation adds up
_LONGEST_PATH = 8 * _CHUNK  # a term meets two chunks at each of at most four levels


def cumsum(x: Matrix, axis: int, *, exclusive: bool = False) -> Matrix:
    """Each element's sum with those before it on `axis`; `exclusive` leaves the element out."""
    attributes = {
        "axis": arguments.integer(axis, "cumsum", "axis"),
        "exclusive": arguments.flag(exclusive, "cumsum", "exclusive"),
    }
    result: Matrix = apply(CUMSUM, (x,), attributes)[0]
    return result


def running_sums(x: Array, axis: int, exclusive: bool) -> Array:
    sums = np.cumsum(x, axis)
    if exclusive:
        sums = np.roll(sums, 1, axis)
        np.moveaxis(sums, axis, 0)[:1] = 0
    return sums


def _infer(x: Spec, *, axis: int, exclusive: bool) -> Spec:
    resolve_axis(axis, x.ndim, "cumsum")
    if x.dtype == BOOL:
        raise DTypeError(f"cumsum: x is {x}, but must hold numbers; use astype")
    return x


def _reference(x: Array, *, axis: int, exclusive: bool) -> Expected:
    if x.dtype == INT32:
        return Expected(running_sums(x.astype(np.int64), axis, exclusive).astype(INT32))
    x = bounds.wide(x)
    magnitude = running_sums(np.abs(x), axis, exclusive)
    additions = min(x.shape[axis], _LONGEST_PATH) + 8
    return Expected(running_sums(x, axis, exclusive), additions * UNIT * magnitude)


def _lower(b: Builder, x: Layout, y: Layout, *, axis: int, exclusive: bool) -> None:
    axis %= x.ndim
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    _scan(b, strided.reshaped(b, x, *shape).move_last(1), y.view(*shape).move_last(1), exclusive)


def _scan(b: Builder, x: Layout, y: Layout, exclusive: bool) -> None:
    """A long row takes its chunks' totals, scans those, and starts each chunk from the result."""
    outer, inner, length = x.shape
    chunks = ceil_div(length, _CHUNK)
    carry = None
    if chunks > 1:
        dtype = INT32 if x.dtype == INT32 else FLOAT32
        totals, carry = (b.temporary((outer, inner, chunks), dtype) for _ in range(2))
        _walk(b, {"x": x, "totals": totals}, False)
        _scan(b, totals, carry, True)
    _walk(b, {"x": x, "carry": carry, "y": y}, exclusive)


def _walk(b: Builder, views: dict[str, Layout | None], exclusive: bool) -> None:
    assert views["x"] is not None
    outer, inner, length = views["x"].shape
    chunks = ceil_div(length, _CHUNK)
    count, size = outer * inner * chunks, b.group_size(64)
    push = {"count": count, "inner": inner, "chunks": chunks, "chunk": _CHUNK, "width": length}
    for name in "xy":
        if view := views.get(name):
            push |= {f"{name}_step{axis}": step for axis, step in enumerate(view.strides)}
    b.dispatch(
        _KERNEL, ceil_div(count, size), views, push, {"GROUP_SIZE": size, "EXCLUSIVE": exclusive}
    )


_BOUND = "(min(n, 1024) + 8) * 2^-24 times the sum of the terms' magnitudes, on an axis of n"
CUMSUM = register(Contract("cumsum", _infer, _reference, _BOUND), _lower)

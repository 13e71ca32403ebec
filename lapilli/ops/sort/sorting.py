"""Stable sorts along an axis. NaN counts as the greatest value, and both zeros as equal."""

from typing import Any, NamedTuple

import numpy as np

from lapilli.base.errors import LimitError, ShapeError
from lapilli.base.integers import ceil_div, power_of_two
from lapilli.engine.call import apply
from lapilli.engine.contract import Expected, register_shared
from lapilli.engine.dtypes import INT32, Array
from lapilli.engine.layout import Layout, Spec, resolve_axis
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.overrides import Overridable

BLOCKS, MERGE = Kernel("sort/blocks"), Kernel("sort/merge")
_RESULTS = {"sort": ("values",), "argsort": ("indices",), "topk": ("values", "indices")}
_LONGEST_SPANS = {"shared": 1024, "registers": 8}


class TopK(NamedTuple):
    values: Matrix
    indices: Matrix


def sort(x: Matrix, axis: int | None = -1, *, descending: bool = False) -> Matrix:
    """Sort the values along an axis, or flattened if `axis` is None. NaN counts as the greatest."""
    return _whole("sort", x, axis, descending)


def argsort(x: Matrix, axis: int | None = -1, *, descending: bool = False) -> Matrix:
    """Return the int32 indices that would sort `x` along an axis. Equal values keep their order."""
    return _whole("argsort", x, axis, descending)


def topk(x: Matrix, k: int, axis: int = -1, largest: bool = True) -> TopK:
    """Return the `k` greatest values along an axis, sorted, and their int32 indices.

    With `largest=False` it returns the least. Equal values keep their order.

    >>> values, indices = ops.topk(logits, 5)
    """
    attributes = {
        "axis": arguments.integer(axis, "topk", "axis"),
        "descending": arguments.flag(largest, "topk", "largest"),
        "k": arguments.integer(k, "topk", "k", 0),
    }
    return TopK(*apply(SORTS["topk"], (x,), attributes))


def _whole(op: str, x: Matrix, axis: int | None, descending: bool) -> Matrix:
    if axis is None:
        x, axis = arguments.matrix(x, op).reshape(x.size), 0
    attributes = {
        "axis": arguments.integer(axis, op, "axis"),
        "descending": arguments.flag(descending, op, "descending"),
    }
    return apply(SORTS[op], (x,), attributes)[0]


def _infer(op: str, x: Spec, *, axis: int, descending: bool, k: int | None = None) -> list[Spec]:
    shape, axis = list(x.shape), resolve_axis(axis, x.ndim, op)
    if shape[axis] >= 2**30:
        raise LimitError(f"{op}: axis {axis} of {shape} must be shorter than 2^30")
    if k is not None and k > shape[axis]:
        raise ShapeError(f"{op}: k is {k}, but axis {axis} of {shape} has only {shape[axis]}")
    shape[axis] = shape[axis] if k is None else k
    return [Spec(shape, x.dtype if name == "values" else INT32) for name in _RESULTS[op]]


def _reference(
    op: str, x: Array, *, axis: int, descending: bool, k: int | None = None
) -> list[Expected]:
    x = bounds.wide(x)
    keys = np.nan_to_num(x, nan=np.inf)  # infinity becomes the greatest finite float64
    order = np.argsort(-keys if descending else keys, axis, kind="stable")
    order = order if k is None else order.take(np.arange(k), axis)
    results = {"values": np.take_along_axis(x, order, axis), "indices": order}
    return [Expected(results[name]) for name in _RESULTS[op]]


@Overridable
def ways(b: Builder, width: int) -> tuple[list[str], int]:
    """Where the first runs are sorted, and how many entries an invocation then merges."""
    return (["registers", "shared"] if width <= 8 else ["shared", "registers"]), 8


def _lower(
    op: str, b: Builder, x: Layout, *outputs: Layout, axis: int, descending: bool, **others: Any
) -> None:
    x = strided.rows_along(b, x, axis)
    results = {
        n: strided.rows_along(b, y, axis) for n, y in zip(_RESULTS[op], outputs, strict=True)
    }
    y, (lines, columns, width) = next(iter(results.values())), x.shape
    rows, wanted, (places, stretch) = lines * columns, y.shape[2], ways(b, width)
    place = b.choose("sort", places)
    span = min(max(power_of_two(width), 2), _LONGEST_SPANS[place])
    spans = [span << level for level in range((ceil_div(width, span) - 1).bit_length() + 1)]
    sizes = [2 * rows * ceil_div(width, span) * min(wanted, span) for span in spans[:-1]]
    scratch = [b.temporary((max(sizes[turn::2]),), INT32) for turn in range(min(len(sizes), 2))]

    push = {"rows": rows, "columns": columns, "width": width}
    for name, view in (("x", x), ("y", y)):
        push |= dict(zip([f"{name}_step{end}" for end in (0, 1, "")], view.strides, strict=True))
    for level, span in enumerate(spans):
        runs, kept = ceil_div(width, span), min(wanted, span)
        push |= {"span": span, "runs": runs, "kept": kept, "kept_before": min(wanted, span // 2)}
        buffers = {"x": x, **(results if runs == 1 else {"merged": scratch[level % 2]})}
        if level:
            size = b.group_size(128)
            groups = ceil_div(rows * runs * ceil_div(kept, stretch), size)
            buffers["sorted"] = scratch[(level - 1) % 2]
            b.dispatch(MERGE, groups, buffers, push, {"GROUP_SIZE": size, "STRETCH": stretch})
        else:
            constants = _network(b, span, alone=place == "registers") | {"DESCENDING": descending}
            groups, compared = ceil_div(rows * runs * span, constants["BLOCK"]), constants["STEPS"]
            b.dispatch(BLOCKS, groups, buffers, push, constants, flops=16.0 * x.size * compared)


def _network(b: Builder, span: int, *, alone: bool) -> dict[str, int]:
    size, levels = b.group_size(64 if alone else 256), span.bit_length() - 1
    return {
        "GROUP_SIZE": size,
        "SPAN": span,
        "BLOCK": span * size if alone else max(span, 2 * size),
        "STEPS": levels * (levels + 1) // 2,
        "ALONE": alone,
    }


SORTS = {op: register_shared(op, _infer, _reference, _lower) for op in _RESULTS}

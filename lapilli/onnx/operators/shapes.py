"""Operators that make tensors, or read or rearrange shapes. On the device most are views."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from lapilli import ops
from lapilli.base.errors import ArgumentError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.layout import broadcast_shapes
from lapilli.frontend import values
from lapilli.frontend.graph import Call
from lapilli.frontend.values import (
    INT64,
    Data,
    Integers,
    axes_of,
    axis_of,
    integers,
    number,
    resized,
)
from lapilli.onnx.operators.registry import Signature, operator


@operator("Constant", note="Sparse values and strings are not supported.")
def constant() -> None:
    """The importer reads the value itself."""


@operator(
    "If",
    host=("condition",),
    folds=True,
    note="The graph is cut here if the condition is computed.",
)
def select(condition: Array, chosen: Data | None, other: Data | None) -> Data | None:
    """Pick one output of an If. The importer has put both branches into the graph."""
    return chosen if number(condition, "the condition") else other


@operator("Shape", folds=True, reads_shape=True)
def shape_of(x: Data, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], INT64)


@operator("Size", folds=True, reads_shape=True)
def size_of(x: Data) -> Array:
    return np.array(x.size, INT64)


def _asked_type(node: Signature) -> int:
    return int(node.attributes.get("dtype") or (*node.types, TensorProto.FLOAT)[0])


@operator("EyeLike", folds=True, reads_shape=True, result_type=_asked_type, ignores=("dtype",))
def eye_like(x: Data, *, k: int) -> Data:
    rows, columns = x.shape
    ones: Array = values.arange(rows)[:, None] + k
    return values.apply("equal", ones, values.arange(columns))


def _fill_type(node: Signature) -> int:
    return (
        int(node.attributes["value"].element) if "value" in node.attributes else TensorProto.FLOAT
    )


@operator("ConstantOfShape", host=("shape",), folds=True, result_type=_fill_type)
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    fill = np.zeros((), FLOAT32) if value is None else value.reshape(())
    return values.broadcast(fill, integers(shape))


@operator("Range", host=("start", "limit", "delta"), folds=True, ignores=("stash_type",))
def range_of(start: Array, limit: Array, delta: Array) -> Array:
    first, last, step = number(start, "start"), number(limit, "limit"), number(delta, "delta")
    if not step:
        raise ArgumentError("delta is zero")
    count = -((first - last) // step) if isinstance(step, int) else math.ceil((last - first) / step)
    return np.asarray(first + step * values.arange(max(count, 0)))


def _random(
    x: Data | None = None,
    *,
    call: Call,
    shape: Sequence[int] = (),
    seed: float | None = None,
    **distribution: float,
) -> Data:
    bits = None if seed is None else int(np.float32(seed).view(np.uint32))
    size = tuple(shape) if x is None else x.shape
    if "mean" in distribution:
        mean, scale = distribution["mean"], distribution["scale"]
        return ops.random.normal(mean, scale, size, seed=bits, engine=call.engine)
    low, high = distribution["low"], distribution["high"]
    return ops.random.uniform(low, high, size, seed=bits, engine=call.engine)


_RANDOM_NOTE = "The numbers are Lapilli's own. With a seed, every run gives the same ones."
for _name in ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"):
    operator(_name, result_type=_asked_type, ignores=("dtype",), note=_RANDOM_NOTE)(_random)


@operator("Reshape", host=("shape",), folds=True)
def reshape(x: Data, shape: Array, *, allowzero: int = 0) -> Data:
    sizes = integers(shape)
    if not allowzero:
        sizes = [size or x.shape[axis_of(axis, x.ndim)] for axis, size in enumerate(sizes)]
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known > 0 and x.size % known == 0:
        sizes[sizes.index(-1)] = x.size // known
    if min(sizes, default=0) < 0:
        raise ShapeError(f"{list(x.shape)} has {x.size} elements, which do not fill {sizes}")
    return values.reshape(x, sizes)


@operator("Flatten", folds=True)
def flatten(x: Data, *, axis: int) -> Data:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return values.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@operator("Squeeze", host=("axes",), folds=True)
def squeeze(x: Data, axes: Integers | None = None) -> Data:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = ones if axes is None or not integers(axes) else axes_of(axes, x.ndim)
    if not set(dropped) <= set(ones):
        raise ShapeError(f"the axes {dropped} of {list(x.shape)} must each have size 1")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze", host=("axes",), folds=True)
def unsqueeze(x: Data, axes: Integers) -> Data:
    shape = list(x.shape)
    for axis in sorted(axes_of(axes, x.ndim + len(integers(axes)))):
        shape.insert(axis, 1)
    return values.reshape(x, shape)


@operator("Transpose", folds=True)
def transpose(x: Data, *, perm: Sequence[int] | None = None) -> Data:
    return x.transpose(list(range(x.ndim))[::-1] if perm is None else perm)


@operator("Expand", host=("shape",), folds=True)
def expand(x: Data, shape: Array) -> Data:
    return values.broadcast(x, broadcast_shapes([x.shape, tuple(integers(shape))], "broadcast"))


@operator("Tile", host=("repeats",), folds=True)
def tile(x: Data, repeats: Array) -> Data:
    counts = integers(repeats)
    if len(counts) != x.ndim:
        raise ShapeError(f"the repeats {counts} must have one entry for each of {list(x.shape)}")
    for axis, count in enumerate(counts):
        shape, size = x.shape, x.shape[axis]
        spread = values.reshape(x, resized(shape, axis, 1, size))
        spread = values.broadcast(spread, resized(shape, axis, count, size))
        x = values.reshape(spread, resized(shape, axis, count * size))
    return x


@operator("Concat", folds=True)
def concat(*parts: Data, axis: int) -> Data:
    return parts[0] if len(parts) == 1 else values.concat(parts, axis)


@operator("Split", host=("split",), folds=True)
def split_into(
    x: Data,
    split: Integers | None = None,
    *,
    axis: int,
    outputs: Sequence[bool],
    num_outputs: int | None = None,
) -> list[Data]:
    length, count = x.shape[axis_of(axis, x.ndim)], num_outputs or len(outputs)
    if split is not None:
        sizes = integers(split)
    elif num_outputs is None:
        sizes = [length // count] * count
    else:  # only the last part may be smaller
        most = ceil_div(length, count)
        sizes = [most] * (len(outputs) - 1) + [length - most * (count - 1)]
    if sum(sizes) != length or len(sizes) != len(outputs) or min(sizes) < 0:
        raise ShapeError(f"an axis of {length} does not split into {len(outputs)} parts of {sizes}")
    ends = np.cumsum(sizes).tolist()
    return [values.along(x, axis, slice(end - n, end)) for end, n in zip(ends, sizes, strict=True)]


_BLOCK_MODES: dict[str, Any] = {"choices": {"mode": ("DCR", "CRD")}, "folds": True}


@operator("DepthToSpace", **_BLOCK_MODES)
def depth_to_space(x: Data, *, blocksize: int, mode: str = "DCR") -> Data:
    images, channels, height, width = x.shape
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    parts = (*block, depth) if mode == "DCR" else (depth, *block)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    moved = values.reshape(x, (images, *parts, height, width)).transpose(order)
    return values.reshape(moved, (images, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth", **_BLOCK_MODES)
def space_to_depth(x: Data, *, blocksize: int, mode: str = "DCR") -> Data:
    images, channels, height, width = x.shape
    down, across = height // blocksize, width // blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = values.reshape(x, (images, channels, down, blocksize, across, blocksize))
    return values.reshape(blocks.transpose(order), (images, channels * blocksize**2, down, across))

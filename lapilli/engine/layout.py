"""Shapes, and where the elements of a view lie in its storage. Nothing here touches data."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from lapilli.base.errors import (
    AxisError,
    DTypeError,
    LimitError,
    OutOfRangeError,
    ShapeError,
)
from lapilli.engine import dtypes
from lapilli.engine.dtypes import Array, DType

Shape = tuple[int, ...]
MAX_RANK = 32
U32_MAX = 2**32 - 1
_MOST_INTEGERS = 1024  # data passed in the place of a shape is not read to its end


def as_integers(values: Any, op: str, name: str) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    try:
        several = isinstance(values, Iterable) and getattr(values, "ndim", 1) != 0
        items = itertools.islice(values, _MOST_INTEGERS + 1) if several else (values,)
        integers = tuple(map(operator.index, items))
    except TypeError:
        raise DTypeError(f"{op}: {name} must be one or more integers, not {values!r}") from None
    if len(integers) > _MOST_INTEGERS:
        raise LimitError(f"{op}: {name} is far too long; the limit on rank is {MAX_RANK}")
    return integers


def as_shape(shape: int | Sequence[int], op: str) -> Shape:
    sizes = as_integers(shape, op, "the shape")
    if len(sizes) > MAX_RANK:
        raise LimitError(f"{op}: rank {len(sizes)} is above the limit of {MAX_RANK}")
    if any(size < 0 for size in sizes):
        raise ShapeError(f"{op}: the shape {list(sizes)} has a negative size")
    return sizes


def resolve_axis(axis: int, rank: int, op: str) -> int:
    if not -rank <= axis < rank:
        raise AxisError(f"{op}: axis {axis} is out of range for rank {rank}")
    return axis % rank


def broadcast_shapes(shapes: Sequence[Shape], op: str) -> Shape:
    try:
        rank = max(map(len, shapes), default=0)
        columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
        return tuple(size for column in columns for (size,) in [set(column) - {1} or {1}])
    except ValueError:
        listing = " and ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(f"{op}: the shapes {listing} do not broadcast") from None


@dataclass(frozen=True, init=False)
class Spec:
    """A shape and an element type: all that planning needs to know of a matrix."""

    shape: Shape
    dtype: DType

    def __init__(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> None:
        object.__setattr__(self, "shape", as_shape(shape, "Spec"))
        object.__setattr__(self, "dtype", dtypes.resolve(dtype, "Spec"))

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype.name!r})"

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def check_u32(self, op: str, name: str) -> None:
        if math.prod(size or 1 for size in self.shape) * self.dtype.itemsize > U32_MAX:
            raise LimitError(
                f"{op}: {name} ({self}) is too large: every count, index and byte size must fit "
                f"32 bits (at most {U32_MAX}); split the work"
            )


class Layout(NamedTuple):
    """A strided view, counted in elements. Inside a lowering, `slot` says of which buffer."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int
    dtype: DType
    slot: int = -1

    @staticmethod
    def dense(shape: Shape, dtype: DType, offset: int = 0, slot: int = -1) -> "Layout":
        strides, step = [], 1
        for size in reversed(shape):
            strides.append(step)
            step *= size or 1
        return Layout(shape, tuple(reversed(strides)), offset, dtype, slot)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        step = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size != 1 and stride != step:
                return not self.size
            step *= size
        return True

    @property
    def repeats(self) -> bool:
        """Whether it shows an element more than once, as a broadcast view does."""
        return any(n > 1 and not step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def span(self) -> tuple[int, int]:
        """The lowest element that the view reaches, and one past the highest."""
        if 0 in self.shape:
            return 0, 0
        low = high = self.offset
        for size, step in zip(self.shape, self.strides, strict=True):
            if step < 0:
                low += (size - 1) * step
            else:
                high += (size - 1) * step
        return low, high + 1

    @property
    def byte_span(self) -> tuple[int, int]:
        low, high = self.span
        return low * self.dtype.itemsize, high * self.dtype.itemsize

    def over(self, span: Array) -> Array:
        """This view of a flat host array that holds the elements of its `span`."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        width = self.dtype.itemsize
        start = (self.offset - self.span[0]) * width
        strides = [step * width for step in self.strides]
        return np.ndarray(self.shape, self.dtype, span.view(np.uint8), start, strides)

    def permute(self, axes: Sequence[int]) -> "Layout":
        return self._replace(
            shape=tuple(self.shape[axis] for axis in axes),
            strides=tuple(self.strides[axis] for axis in axes),
        )

    def move_last(self, *axes: int) -> "Layout":
        """The view with these axes at the end; `move_last(-2)` swaps the last two."""
        moved = [axis % self.ndim for axis in axes]
        return self.permute([axis for axis in range(self.ndim) if axis not in moved] + moved)

    def narrow(self, axis: int, start: int, length: int) -> "Layout":
        shape = list(self.shape)
        shape[axis] = length
        return self._replace(shape=tuple(shape), offset=self.offset + start * self.strides[axis])

    def broadcast_to(self, shape: Shape) -> "Layout":
        """The caller has checked that the shapes broadcast."""
        kept = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=(0,) * (len(shape) - self.ndim) + tuple(kept))

    def reshape(self, shape: Shape) -> "Layout | None":
        """The same elements in a shape of equal size, or None if strides cannot express it."""
        if self.size <= 1:
            return Layout.dense(shape, self.dtype, self.offset if self.size else 0, self.slot)
        (merged,) = collapse([self])
        runs = list(zip(merged.shape, merged.strides, strict=True))
        strides, left, step = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, step = runs.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return self._replace(shape=shape, strides=tuple(reversed(strides)))

    def view(self, *shape: int) -> "Layout":
        """`reshape` where it is known to be possible."""
        reshaped = self.reshape(shape)
        assert reshaped is not None, (self, shape)
        assert reshaped.size == self.size, (self, shape)
        return reshaped

    def select(self, key: Any) -> "Layout":
        """NumPy's basic indexing."""
        shape, strides, offset, axis = [], [], self.offset, 0
        for item in _expand_key(key, self.shape):
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            size, step = self.shape[axis], self.strides[axis]
            if isinstance(item, slice):
                picked = _slice_range(item, size)
                shape.append(len(picked))
                strides.append(step * picked.step if len(picked) > 1 else step)
                offset += step * picked.start
            elif -size <= item < size:
                offset += step * (item % size)
            else:
                raise OutOfRangeError(
                    f"index: {item} is out of range for axis {axis} of {list(self.shape)}"
                )
            axis += 1
        as_shape(shape, "index")
        offset = 0 if 0 in shape else offset
        return self._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)


def collapse(layouts: Sequence[Layout]) -> list[Layout]:
    """Views of one shape, with as few axes as all their strides allow."""
    shape: list[int] = []
    columns: list[tuple[int, ...]] = []
    for axis, size in enumerate(layouts[0].shape):
        if size == 1:
            continue
        column = tuple(layout.strides[axis] for layout in layouts)
        if columns and columns[-1] == tuple(step * size for step in column):
            shape[-1] *= size
            columns[-1] = column
        else:
            shape.append(size)
            columns.append(column)
    return [
        layout._replace(shape=tuple(shape), strides=tuple(column[index] for column in columns))
        for index, layout in enumerate(layouts)
    ]


def is_basic(key: Any) -> bool:
    """Whether an index has only integers, slices, None and `...`, and so gives a view."""
    for item in key if isinstance(key, tuple) else (key,):
        basic = item is None or item is Ellipsis or isinstance(item, int | slice | np.integer)
        if not basic or isinstance(item, bool):
            return False
    return True


def _slice_range(item: slice, size: int) -> range:
    try:
        return range(*item.indices(size))
    except TypeError:
        raise DTypeError(f"index: a slice takes integers, not {item}") from None
    except ValueError:
        raise ShapeError("index: a slice's step cannot be zero") from None


def _expand_key(key: Any, shape: Shape) -> list[int | slice | None]:
    """One entry for each axis, and a None for each new one."""
    items = list(key) if isinstance(key, tuple) else [key]
    missing = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    gaps = [place for place, item in enumerate(items) if item is Ellipsis]
    if missing < 0 or len(gaps) > 1:
        raise OutOfRangeError(f"index: {key!r} has too many indices for the shape {list(shape)}")
    gap = gaps[0] if gaps else len(items)
    items[gap : gap + 1] = [slice(None)] * missing
    return [int(item) if isinstance(item, np.integer) else item for item in items]

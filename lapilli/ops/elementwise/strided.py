"""The lowering of every elementwise op, and the copies that other lowerings need."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from lapilli.base.errors import LimitError
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import FLOATS, DType
from lapilli.engine.layout import Layout, collapse
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.recipe import Scalar
from lapilli.ops.overrides import Overridable

ELEMENTWISE = Kernel("elementwise", "elementwise/elementwise.comp")
OPERANDS = "abcd"
_AXES = 4
MOST_PIECES = 4096
COPY, FROM_FLOATS, FROM_INTS, ZEROS = "BITS(a)", "RESULT(FLOATS(a))", "RESULT(INTS(a))", "uvec4(0)"
FILL = "uvec4(push.scalar0)"


def evaluate(
    b: Builder,
    expression: str,
    inputs: Sequence[Layout | None],
    y: Layout,
    scalars: Mapping[str, Scalar | int] | None = None,
    *,
    masked: bool = False,
) -> None:
    """Fill `y` with an expression of `elementwise.comp` over inputs that broadcast to it.

    If `masked`, the second input says which elements to write.
    """
    if y.size:
        named = {n: v.broadcast_to(y.shape) for n, v in zip(OPERANDS, inputs, strict=False) if v}
        order = sorted(range(y.ndim), key=lambda axis: -abs(y.strides[axis]))  # as y lies in memory
        views = {name: view.permute(order) for name, view in {**named, "y": y}.items()}
        _dispatch(b, expression, views, scalars or {}, masked)


def _dispatch(
    b: Builder,
    expression: str,
    named: dict[str, Layout],
    scalars: Mapping[str, Scalar | int],
    masked: bool,
) -> None:
    views = collapse(list(named.values()))
    shape = views[0].shape
    pieces: list[tuple[int, int, int]] = []
    if len(shape) > _AXES:
        if math.prod(sorted(shape)[:-_AXES]) > MOST_PIECES:
            raise LimitError(
                f"{b.name}: these views have {len(shape)} axes that do not merge ({list(shape)}), "
                f"which would take more than {MOST_PIECES} dispatches; transpose in several steps"
            )
        axis = shape.index(min(shape))
        pieces = [(axis, index, 1) for index in range(shape[axis])]
    elif "buffer_offsets" in b.target.features and (large := [v for v in views if not b.fits(v)]):
        axis = max(range(len(shape)), key=lambda axis: abs(large[0].strides[axis]) * shape[axis])
        half = shape[axis] // 8 * 4 or shape[axis] // 2
        pieces = [(axis, 0, half), (axis, half, shape[axis] - half)]
    for piece in pieces:
        parts = {name: view.narrow(*piece) for name, view in zip(named, views, strict=True)}
        _dispatch(b, expression, parts, scalars, masked)
    if pieces:
        return

    sizes = (1,) * (_AXES - len(shape)) + shape
    quads = math.prod(sizes[:-1]) * ceil_div(sizes[-1], 4)
    push: dict[str, int | Scalar] = {"quads": quads, "scalar0": 0, "scalar1": 0, **scalars}
    push |= {f"size{axis}": sizes[axis] for axis in range(1, _AXES)}
    for name, view in zip(named, views, strict=True):
        steps = (0,) * (_AXES - len(shape)) + view.strides
        push |= {f"{name}_step{axis}": step for axis, step in enumerate(steps)}
    size, iterations = group_shape(b)
    b.dispatch(
        ELEMENTWISE,
        ceil_div(quads, size * iterations),
        dict(zip(named, views, strict=True)),
        push,
        {
            "GROUP_SIZE": size,
            "ITERATIONS": iterations,
            "RANK": max(1, len(shape)),
            "MASKED": masked,
        },
        defines={"EXPRESSION": expression},
    )


@Overridable
def group_shape(b: Builder) -> tuple[int, int]:
    """A workgroup's invocations, and the quads that each takes."""
    return b.group_size(), 1


def copy(b: Builder, source: Layout, target: Layout) -> None:
    """Copy, broadcasting and converting the type as needed."""
    evaluate(b, conversion(source.dtype, target.dtype), [source], target)


def conversion(source: DType, target: DType) -> str:
    return COPY if source == target else FROM_FLOATS if source in FLOATS else FROM_INTS


def bits_of(value: float, dtype: DType) -> int:
    """A number as an element of that type."""
    with np.errstate(over="ignore"):
        return int(np.asarray(value).astype(dtype).view(f"u{dtype.itemsize}"))


def fill(b: Builder, target: Layout, value: float | Scalar) -> None:
    bits = value if isinstance(value, Scalar) else bits_of(value, target.dtype)
    evaluate(b, FILL, [], target, {"scalar0": bits})


def around(b: Builder, view: Layout, axis: int) -> Layout:
    """The view as `[before the axis, the axis, after it]`."""
    axis %= view.ndim
    before, after = math.prod(view.shape[:axis]), math.prod(view.shape[axis + 1 :])
    return reshaped(b, view, before, view.shape[axis], after)


def rows_along(b: Builder, view: Layout, axis: int) -> Layout:
    """The view as a grid of rows that run along the axis."""
    parts = around(b, view, axis)
    return parts.permute((2, 0, 1) if parts.shape[2] == 1 else (0, 2, 1))


def zero(b: Builder, target: Layout | None) -> None:
    if target is not None:
        evaluate(b, ZEROS, [], target)


def copy_padded(b: Builder, source: Layout, target: Layout) -> None:
    """Copy into a target with a longer last axis, and fill the rest of that with zeros."""
    axis, length = source.ndim - 1, source.shape[-1]
    zero(b, target.narrow(axis, length, target.shape[-1] - length))
    copy(b, source, target.narrow(axis, 0, length))


def distinct(view: Layout, axes: int) -> Layout:
    """The view with a length of 1 along those of its first axes that only repeat it."""
    return view.select(tuple(slice(None if stride else 1) for stride in view.strides[:axes]))


def padded(b: Builder, view: Layout, length: int, dtype: DType) -> Layout:
    """A temporary copy whose last axis is contiguous, and filled up to `length` with zeros."""
    source = distinct(view, view.ndim - 1)
    target = b.temporary((*source.shape[:-1], length), dtype)
    copy_padded(b, source, target)
    return target.broadcast_to((*view.shape[:-1], length))


def contiguous(b: Builder, view: Layout) -> Layout:
    """The view itself if it is contiguous, else a temporary copy."""
    return view.view(*view.shape) if view.is_contiguous else _copied(b, view)


def flat(b: Builder, view: Layout | None) -> Layout | None:
    """An optional input as a contiguous vector."""
    return view and contiguous(b, view).view(view.size)


def reshaped(b: Builder, view: Layout, *shape: int) -> Layout:
    """The view in another shape, through a temporary copy if its strides do not allow it."""
    return view.reshape(shape) or _copied(b, view).view(*shape)


def _copied(b: Builder, view: Layout) -> Layout:
    target = b.temporary(view.shape, view.dtype)
    copy(b, view, target)
    return target

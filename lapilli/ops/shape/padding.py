"""`pad` and `roll`: a matrix shifted along its axes, with a rule for what lies outside it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lapilli.base.errors import ArgumentError, LimitError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine import dtypes
from lapilli.engine.call import apply
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Layout, Spec, as_integers
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.recipe import Scalar
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.functions import where
from lapilli.ops.shape.views import Integers, ravel

KERNEL = Kernel("pad", "shape/pad.comp")
MODES = ("constant", "edge", "reflect", "symmetric", "wrap")  # in the kernel's order
_PYTORCH_MODES = {"replicate": "edge", "circular": "wrap"}
_AXES = 4
Widths = tuple[tuple[int, int], ...]


def pad(
    x: Matrix, pad_width: ArrayLike, mode: str = "constant", *, constant_values: float = 0
) -> Matrix:
    """Return `x` with padding before and after each axis.

    `pad_width` is a number, a pair `(before, after)`, or one such pair for each axis, starting with
    the first. `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".

    >>> ops.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect")
    """
    rank, widths = arguments.matrix(x, "pad").ndim, dtypes.as_array(pad_width, "pad")
    if isinstance(mode, str) and mode in _PYTORCH_MODES:
        raise ArgumentError(f"pad: the mode {mode!r} is called {_PYTORCH_MODES[mode]!r} here")
    fits = widths.ndim <= 2 and all(
        size in (1, wanted) for size, wanted in zip(widths.shape[::-1], (2, rank), strict=False)
    )
    if not fits or widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ShapeError(
            f"pad: pad_width must be a count, a pair, or a pair for each axis of {list(x.shape)}, "
            f"as in NumPy, and none negative; got {widths.tolist()}"
        )
    if constant_values.ndim if isinstance(constant_values, Matrix) else np.ndim(constant_values):
        raise ArgumentError(f"pad: constant_values must be one number, not {constant_values!r}")
    attributes = {
        "widths": tuple(map(tuple, np.broadcast_to(widths, (rank, 2)).tolist())),
        "mode": arguments.choice(mode, "pad", "mode", MODES),
    }
    if isinstance(constant_values, Matrix):  # it stays on the device, and keeps its gradient
        padded = pad(x, pad_width, mode)
        is_inside = pad(x.engine.ones(x.shape, "bool"), pad_width, mode)
        return where(is_inside, padded, constant_values.astype(x.dtype))
    value = arguments.element(constant_values, x.dtype, "pad")
    return apply(PAD, (x,), attributes, {"value": value})[0]


def roll(x: Matrix, shift: Integers, axis: Integers | None = None) -> Matrix:
    """Shift the elements along the given axes, or of the flattened `x`, wrapping round the end."""
    if axis is None:
        return roll(ravel(arguments.matrix(x, "roll")), shift, 0).reshape(x.shape)
    shifts, axes = as_integers(shift, "roll", "shift"), as_integers(axis, "roll", "axis")
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll: the shifts {list(shifts)} do not match the axes {list(axes)}")
    totals = [0] * arguments.matrix(x, "roll").ndim
    for by, along in zip(*np.broadcast_arrays(np.array(shifts, object), axes), strict=True):
        totals[arguments.axis(along, x.ndim, "roll")] += by
    moves = tuple([total % (size or 1) for total, size in zip(totals, x.shape, strict=True)])
    return apply(ROLL, (x,), {"shifts": moves})[0]


def _infer(op: str, x: Spec, *, widths: Widths, mode: str) -> Spec:
    shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    if mode != "constant" and any(new and not n for new, n in zip(shape, x.shape, strict=True)):
        raise ShapeError(f"{op}: the mode {mode!r} cannot extend an empty axis of {list(x.shape)}")
    if max(shape, default=0) >= 2**30:
        raise LimitError(f"{op}: each axis of {shape} must be shorter than 2^30")
    return Spec(shape, x.dtype)


def _reference(x: Array, *, widths: Widths, mode: Any, value: float) -> Expected:
    padded = bounds.wide(x)
    for axis, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        places = np.arange(-before, size + after)
        if mode == "constant":
            sides = [(0, 0)] * axis + [(before, after)] + [(0, 0)] * (x.ndim - 1 - axis)
            padded = np.pad(padded, sides, constant_values=value)
        elif mode in ("edge", "wrap"):
            padded = padded.take(places, axis, mode="clip" if mode == "edge" else "wrap")
        else:
            mirror = np.arange(size)[::-1] if mode == "symmetric" else np.arange(size - 2, 0, -1)
            padded = padded.take(np.r_[:size, mirror].take(places, mode="wrap"), axis)
    return Expected(padded)


class _Axis(NamedTuple):
    length: int
    before: int = 0
    after: int = 0

    @property
    def moves(self) -> bool:
        return bool(self.before or self.after)


def _merged(shape: Sequence[int], widths: Widths) -> list[_Axis]:
    """Neighbouring axes that stay as they are count as one."""
    axes: list[_Axis] = []
    for axis in (_Axis(size, *pair) for size, pair in zip(shape, widths, strict=True)):
        if axes and not axes[-1].moves and not axis.moves:
            axis = _Axis(axes.pop().length * axis.length)
        axes.append(axis)
    return axes


def _lower(b: Builder, x: Layout, y: Layout, *, widths: Widths, mode: str) -> None:
    fill = Scalar("value", lambda value: strided.bits_of(value, y.dtype))
    axes = _merged(x.shape, widths)
    if not x.size:
        strided.fill(b, y, fill)
    elif not any(axis.moves for axis in axes):
        strided.copy(b, x, y)
    elif len(axes) > _AXES:  # the last axis that moves goes first, alone
        last = max(place for place, pair in enumerate(widths) if any(pair))
        own = tuple([pair if place == last else (0, 0) for place, pair in enumerate(widths)])
        shape = _infer(b.name, x.spec, widths=own, mode=mode).shape
        halfway = b.temporary(shape, x.dtype)
        _lower(b, x, halfway, widths=own, mode=mode)
        _lower(b, halfway, y, widths=(*widths[:last], (0, 0), *widths[last + 1 :]), mode=mode)
    else:
        _dispatch(b, x, y, axes, mode, fill if mode == "constant" else 0)


def _dispatch(
    b: Builder, x: Layout, y: Layout, axes: list[_Axis], mode: str, fill: Scalar | int
) -> None:
    rank, axes = len(axes), [_Axis(1)] * (_AXES - len(axes)) + axes
    x = strided.reshaped(b, x, *(axis.length for axis in axes))
    y = y.view(*map(sum, axes))
    quads = math.prod(y.shape[:-1]) * ceil_div(y.shape[-1], 4)
    push: dict[str, Any] = {"quads": quads, "fill": fill}
    push |= {f"size{place}": y.shape[place] for place in range(1, _AXES)}
    for place, (length, before, _) in enumerate(axes):
        push |= {f"length{place}": length, f"before{place}": before}
        push[f"x_step{place}"] = x.strides[place]
    size, iterations = strided.group_shape(b)
    constants = {"GROUP_SIZE": size, "ITERATIONS": iterations, "MODE": MODES.index(mode)}
    constants |= {"RANK": rank, "IN_STEP": axes[-1].before % 4 == axes[-1].length % 4 == 0}
    b.dispatch(KERNEL, ceil_div(quads, size * iterations), {"x": x, "y": y}, push, constants)


def _as_padding(shifts: Sequence[int]) -> dict[str, Any]:
    return {"widths": tuple([(shift, -shift) for shift in shifts]), "mode": "wrap"}


PAD = register(
    Contract("pad", functools.partial(_infer, "pad"), _reference, scalars=("value",)), _lower
)
ROLL = register(
    Contract(
        "roll",
        lambda x, shifts: _infer("roll", x, **_as_padding(shifts)),
        lambda x, shifts: _reference(x, **_as_padding(shifts), value=0),
    ),
    lambda b, x, y, shifts: _lower(b, x, y, **_as_padding(shifts)),
)

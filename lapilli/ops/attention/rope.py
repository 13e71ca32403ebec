"""Rotary position embeddings."""

import math

import numpy as np
from numpy.typing import ArrayLike

from lapilli.base.errors import DTypeError, LimitError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import BOOL, FLOAT32, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.reports import fault_code
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided

KERNEL = Kernel("attention/rope")
_MOST_PAIRS = 2**13  # their number times the first 11 bits of a step is exact in float32


def rope(
    x: Matrix,
    positions: Matrix | ArrayLike,
    *,
    base: float = 10000.0,
    frequencies: Matrix | ArrayLike | None = None,
    interleaved: bool = False,
) -> Matrix:
    """Turn each pair of x `[..., length, width]` by its row's position times the pair's frequency.

    `positions` broadcasts to `[..., length]`. Pair i has the frequency `base ** (-2 * i / width)`,
    unless `frequencies` gives them; with fewer than width / 2 of those, the rest of a row stays as
    it is. A pair is an element of each half, as in transformers, or with `interleaved` two
    neighbours.

    >>> ops.rope(q, engine.arange(length))
    """
    engine = arguments.matrix(x, "rope").engine
    given = [
        value if value is None or isinstance(value, Matrix) else engine.matrix(value)
        for value in (positions, frequencies)
    ]
    attributes = {
        "base": arguments.real(base, "rope", "base", 1, 1e30),
        "interleaved": arguments.flag(interleaved, "rope", "interleaved"),
    }
    result: Matrix = apply(ROPE, (x, *given), attributes)[0]
    return result


def _infer(
    x: Spec, positions: Spec, frequencies: Spec | None, *, base: float, interleaved: bool
) -> Spec:
    arguments.require("rope", positions=positions)
    arguments.floating("rope", x=x, frequencies=frequencies)
    if x.ndim < 2 or (frequencies is None and x.shape[-1] % 2):
        raise ShapeError(f"rope: x {list(x.shape)} must be [..., length, width], of an even width")
    if positions.dtype == BOOL:
        raise DTypeError(f"rope: positions is {positions}, but must hold numbers")
    rows, most = x.shape[:-1], x.shape[-1] // 2
    pairs = zip(reversed(positions.shape), reversed(rows), strict=False)
    if positions.ndim > len(rows) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ShapeError(
            f"rope: positions {list(positions.shape)} does not broadcast to the rows {list(rows)} "
            "of x; for x [batch, heads, length, width], give [length] or [batch, 1, length]"
        )
    if frequencies is not None and (frequencies.ndim != 1 or not 0 < frequencies.size <= most):
        raise ShapeError(
            f"rope: frequencies {list(frequencies.shape)} must be a vector of 1 to {most}, one for "
            f"each pair of x {list(x.shape)}"
        )
    if most > _MOST_PAIRS:
        raise LimitError(f"rope: the width of x {list(x.shape)} may be at most {2 * _MOST_PAIRS}")
    return x


def _reference(
    x: Array, positions: Array, frequencies: Array | None, *, base: float, interleaved: bool
) -> Expected:
    pairs = x.shape[-1] // 2 if frequencies is None else len(frequencies)
    rates = base ** (-np.arange(pairs) / pairs) if frequencies is None else bounds.wide(frequencies)
    angles = bounds.wide(positions.astype(FLOAT32))[..., None] * rates
    slip = UNIT * ((6 if frequencies is None else 1) * np.abs(angles) + 16)
    first = np.s_[..., : 2 * pairs : 2] if interleaved else np.s_[..., :pairs]
    second = np.s_[..., 1 : 2 * pairs : 2] if interleaved else np.s_[..., pairs : 2 * pairs]
    value, error = x.astype(np.float64), np.zeros(x.shape)
    a, b, sine, cosine = value[first], value[second], np.sin(angles), np.cos(angles)
    error[first] = error[second] = np.nan_to_num(slip * (np.abs(a) + np.abs(b)), posinf=np.inf)
    value[first], value[second] = a * cosine - b * sine, b * cosine + a * sine
    return Expected(value, error)


def _lower(
    b: Builder,
    x: Layout,
    positions: Layout,
    frequencies: Layout | None,
    y: Layout,
    *,
    base: float,
    interleaved: bool,
) -> None:
    *planes, length, width = x.shape
    turned = 2 * frequencies.size if frequencies else width
    shape = (math.prod(planes[:-1]), math.prod(planes[-1:]), length)
    positions = strided.reshaped(b, positions.broadcast_to(x.shape[:-1]), *shape)
    x, y = strided.reshaped(b, x, *shape, width), y.view(*shape, width)
    if interleaved or width % (turned // 2):  # or else the kernel copies the rest of a row
        strided.copy(b, *(view.narrow(3, turned, width - turned) for view in (x, y)))
        x, y = (view.narrow(3, 0, turned) for view in (x, y))
    turn(b, x, positions, frequencies, y, base=base, interleaved=interleaved)


def turn(
    b: Builder,
    x: Layout,
    positions: Layout,
    frequencies: Layout | None,
    y: Layout,
    places: Layout | None = None,
    *,
    base: float,
    interleaved: bool,
) -> None:
    """Of `[batch, heads, rows, width]`. With `places`, those say where in y each row goes."""
    shape, pairs = x.shape[:3], frequencies.size if frequencies else x.shape[3] // 2
    length = shape[2]
    size, rows = b.group_size(), shape[0] * length * ceil_div(pairs, 4)
    runs = min(shape[1], ceil_div(4 * size * b.target.saturation, rows))
    run = 1 if positions.strides[1] else min(ceil_div(shape[1], runs), 32)
    step = -math.log2(base) / pairs
    digits, exponent = math.frexp(step)
    octaves = math.ldexp(round(digits * 2**11), exponent - 11)
    push: dict[str, float] = dict(zip(("batch", "heads", "rows"), shape, strict=True))
    push |= {"run": run, "pairs": pairs, "octaves": octaves, "more_octaves": step - octaves}
    push |= {
        "x_step": x.strides[3],
        "frequencies_step": frequencies.strides[0] if frequencies else 0,
    }
    for name, view in (("x", x), ("y", y), ("positions", positions)):
        push |= {f"{name}_step{axis}": view.strides[axis] for axis in range(3)}
    parts = push["parts"] = x.shape[3] // pairs
    row = (2 * pairs,) if interleaved else (parts, pairs)
    x, y = (view.view(*view.shape[:3], *row) for view in (x, y))
    buffers = {"x": x, "positions": positions, "frequencies": frequencies, "y": y}
    buffers |= {"places": places, "fault": places and b.fault()}
    push |= {"entries": y.shape[2], "entry_step": y.strides[2], "fault_code": fault_code(b.name)}
    push["places_step"] = places.strides[0] if places else 0
    groups = ceil_div(rows * ceil_div(shape[1], run), size)
    b.dispatch(KERNEL, groups, buffers, push, {"GROUP_SIZE": size, "INTERLEAVED": interleaved})


_BOUND = "(16 + 6 |angle|) * 2^-24 of the pair's magnitudes; 16 + |angle| with given frequencies"
ROPE = register(Contract("rope", _infer, _reference, _BOUND), _lower)

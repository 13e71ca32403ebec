"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lapilli.base.errors import DTypeError, LimitError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import BOOL, FLOAT32, Array
from lapilli.engine.layout import Layout, Shape, Spec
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
    """Apply rotary position embeddings to x `[..., length, head_dim]`.

    Each pair of elements is rotated by its row's position times the pair's frequency. `positions`
    broadcasts to `[..., length]`. Pair i has the frequency `base ** (-2 * i / head_dim)`, unless
    you give `frequencies`. If there are fewer than head_dim / 2 of those, the rest of each row
    stays as it is. A pair has one element from each half, as in transformers, or with `interleaved`
    two neighbouring elements.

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
    return apply(ROPE, (x, *given), attributes)[0]


def rotate(x: Matrix, cos: Matrix, sin: Matrix, *, interleaved: bool = False) -> Matrix:
    """Rotate each pair of x `[..., head_dim]` as `rope` does, but by angles from your own tables.

    `cos` and `sin` broadcast to `[..., pairs]`. With fewer than head_dim / 2 pairs, the rest of
    each row stays as it is.

    >>> ops.rotate(q, cos_cache[positions], sin_cache[positions])
    """
    attributes = {"interleaved": arguments.flag(interleaved, "rotate", "interleaved")}
    return apply(ROTATE, (x, cos, sin), attributes)[0]


def _infer_rotate(x: Spec, cos: Spec, sin: Spec, *, interleaved: bool) -> Spec:
    arguments.require("rotate", x=x, cos=cos, sin=sin)
    arguments.floating("rotate", x=x, cos=cos, sin=sin)
    arguments.shaped("rotate", cos.shape, "that of cos", sin=sin)
    fits = 0 < cos.ndim <= x.ndim and 0 < 2 * cos.shape[-1] <= x.shape[-1]
    if not fits or not _broadcasts(cos.shape[:-1], x.shape[:-1]):
        raise ShapeError(
            f"rotate: cos {list(cos.shape)} must broadcast to the rows of x {list(x.shape)}, and "
            "have an entry for each pair, up to half of a row"
        )
    return x


def _broadcasts(shape: Shape, rows: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(rows), strict=False)
    return len(shape) <= len(rows) and all(size in (1, wanted) for size, wanted in pairs)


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
    if not _broadcasts(positions.shape, rows):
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
    return _rotated(x, np.cos(angles), np.sin(angles), slip, interleaved)


def _reference_rotate(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Expected:
    cos, sin = bounds.wide(cos), bounds.wide(sin)
    return _rotated(x, cos, sin, 4 * UNIT * np.maximum(np.abs(cos), np.abs(sin)), interleaved)


def _rotated(x: Array, cos: Array, sin: Array, slip: Array, interleaved: bool) -> Expected:
    """Rotate the pairs. `slip` is the error allowed, relative to a pair's magnitudes."""
    pairs = cos.shape[-1]
    first = np.s_[..., : 2 * pairs : 2] if interleaved else np.s_[..., :pairs]
    second = np.s_[..., 1 : 2 * pairs : 2] if interleaved else np.s_[..., pairs : 2 * pairs]
    value, error = x.astype(np.float64), np.zeros(x.shape)
    a, b = value[first], value[second]
    error[first] = error[second] = np.nan_to_num(slip * (np.abs(a) + np.abs(b)), posinf=np.inf)
    value[first], value[second] = a * cos - b * sin, b * cos + a * sin
    return Expected(value, error)


def _lower(
    b: Builder, x: Layout, positions: Layout, frequencies: Layout | None, y: Layout, **options: Any
) -> None:
    rows = x.shape[:-1]
    pairs = frequencies.size if frequencies else x.shape[-1] // 2
    x, y = _by_heads(b, x, y, pairs, options["interleaved"])
    positions = strided.reshaped(b, positions.broadcast_to(rows), *x.shape[:3])
    turn(b, x, positions, frequencies, y, **options)


def _lower_rotate(
    b: Builder, x: Layout, cos: Layout, sin: Layout, y: Layout, *, interleaved: bool
) -> None:
    rows, pairs = x.shape[:-1], cos.shape[-1]
    x, y = _by_heads(b, x, y, pairs, interleaved)
    tables = {}
    for name, table in (("cos_table", cos), ("sin_table", sin)):
        if not table.is_contiguous:  # The kernel has one set of strides for both.
            source, table = table, b.temporary(table.shape, table.dtype)
            strided.copy(b, source, table)
        tables[name] = strided.reshaped(b, table.broadcast_to((*rows, pairs)), *x.shape[:3], pairs)
    _dispatch(b, x, y, pairs, tables["cos_table"].strides, tables, {}, interleaved)


def _by_heads(
    b: Builder, x: Layout, y: Layout, pairs: int, interleaved: bool
) -> tuple[Layout, Layout]:
    """View x and y as `[batch, heads, rows, width]`, and copy what the kernel leaves out."""
    *planes, length, width = (1, *x.shape)
    shape = (math.prod(planes[:-1]), math.prod(planes[-1:]), length, width)
    x, y = strided.reshaped(b, x, *shape), y.view(*shape)
    if not interleaved and width % pairs == 0:
        return x, y
    strided.copy(b, *(view.narrow(3, 2 * pairs, width - 2 * pairs) for view in (x, y)))
    return x.narrow(3, 0, 2 * pairs), y.narrow(3, 0, 2 * pairs)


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
    """Rotate x `[batch, heads, rows, width]` into y. `places` has each row's slot in a cache y."""
    pairs = frequencies.size if frequencies else x.shape[3] // 2
    push = frequency_settings(base, pairs, frequencies)
    push["places_step"] = places.strides[0] if places else 0
    buffers = {"positions": positions, "frequencies": frequencies}
    buffers |= {"places": places, "fault": places and b.fault()}
    _dispatch(b, x, y, pairs, positions.strides, buffers, push, interleaved)


def frequency_settings(base: float, pairs: int, frequencies: Layout | None) -> dict[str, float]:
    """Return the push constants of `frequencies.glsl`."""
    step = -math.log2(base) / pairs
    digits, exponent = math.frexp(step)
    octaves = math.ldexp(round(digits * 2**11), exponent - 11)
    push = {"octaves": octaves, "more_octaves": step - octaves}
    push["frequencies_step"] = frequencies.strides[0] if frequencies else 0
    return push


def _dispatch(
    b: Builder,
    x: Layout,
    y: Layout,
    pairs: int,
    angle_strides: Shape,
    buffers: Mapping[str, Layout | None],
    angle_push: Mapping[str, float],
    interleaved: bool,
) -> None:
    batch, heads, length, _ = x.shape
    size, per_run = b.group_size(), batch * length * ceil_div(pairs, 4)
    runs = min(heads, ceil_div(4 * size * b.target.saturation, per_run))
    run = 1 if angle_strides[1] else min(ceil_div(heads, runs), 32)  # heads that share their angles
    push: dict[str, float] = {"octaves": 0.0, "more_octaves": 0.0, **angle_push}
    push |= {"batch": batch, "heads": heads, "rows": length, "run": run, "pairs": pairs}
    for name, strides in (("x", x.strides), ("y", y.strides), ("angle", angle_strides)):
        push |= {f"{name}_step{axis}": strides[axis] for axis in range(3)}
    push |= {"x_step": x.strides[3], "entries": y.shape[2], "entry_step": y.strides[2]}
    push["fault_code"] = fault_code(b.name)
    parts = push["parts"] = x.shape[3] // pairs
    row = (2 * pairs,) if interleaved else (parts, pairs)
    x, y = (view.view(*view.shape[:3], *row) for view in (x, y))
    groups = ceil_div(per_run * ceil_div(heads, run), size)
    constants = {"GROUP_SIZE": size, "INTERLEAVED": interleaved}
    b.dispatch(KERNEL, groups, {"x": x, "y": y, **buffers}, push, constants)


_BOUND = "(16 + 6 |angle|) * 2^-24 of the pair's magnitudes; 16 + |angle| with given frequencies"
ROPE = register(Contract("rope", _infer, _reference, _BOUND), _lower)
_ROTATE_BOUND = "4 * 2^-24 of the pair's magnitudes, times the larger of cos and sin"
ROTATE = register(
    Contract("rotate", _infer_rotate, _reference_rotate, _ROTATE_BOUND), _lower_rotate
)

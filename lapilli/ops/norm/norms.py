"""LayerNorm, RMSNorm, GroupNorm and InstanceNorm: one kernel, and a contract for each."""

from typing import Any

import numpy as np

from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Expected, register_shared
from lapilli.engine.dtypes import CODES, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.norm.rows import Grid, Rows, checked_axes, rows_of
from lapilli.ops.overrides import Overridable
from lapilli.ops.reduce import teams

KERNEL = Kernel("norm", "norm/norm.comp")
_FLOAT32 = np.finfo(np.float32)
_BOUND = (
    "each statistic as a float32 sum of the row's n elements, measured from its first "
    "((min(n, 8192) / 2 + 8) * 2^-24 of their magnitudes), carried through to the result"
)


def layer_norm(
    x: Matrix,
    weight: Matrix | None = None,
    bias: Matrix | None = None,
    *,
    eps: float = 1e-5,
    begin_axis: int = -1,
) -> Matrix:
    """Normalise over `begin_axis` and all later axes, whose shape `weight` and `bias` have.

    >>> ops.layer_norm(x, weight, bias)  # x [batch, length, 768], weight and bias [768]
    """
    return _call("layer_norm", (x, weight, bias), eps, begin_axis=begin_axis)[0]


def rms_norm(
    x: Matrix, weight: Matrix | None = None, *, eps: float = 1e-6, begin_axis: int = -1
) -> Matrix:
    """x / sqrt(mean(x^2) + eps) * weight, over `begin_axis` and all later axes."""
    return _call("rms_norm", (x, weight), eps, begin_axis=begin_axis)[0]


def group_norm(
    x: Matrix,
    groups: int,
    weight: Matrix | None = None,
    bias: Matrix | None = None,
    *,
    eps: float = 1e-5,
) -> Matrix:
    """Normalise each group of channels of each sample of `x` `[N, C, ...]`. Parameters are `[C]`.

    >>> ops.group_norm(x, 32, weight, bias)
    """
    return _call("group_norm", (x, weight, bias), eps, groups=groups)[0]


def instance_norm(
    x: Matrix, weight: Matrix | None = None, bias: Matrix | None = None, *, eps: float = 1e-5
) -> Matrix:
    """Normalise each channel of each sample of `x` `[N, C, length, ...]`. Parameters are `[C]`."""
    return _call("instance_norm", (x, weight, bias), eps)[0]


def layer_norm_with_stats(
    x: Matrix,
    weight: Matrix | None = None,
    bias: Matrix | None = None,
    *,
    eps: float = 1e-5,
    begin_axis: int = -1,
) -> tuple[Matrix, Matrix, Matrix]:
    """Return `layer_norm`'s result, and the float32 `mean` and `rstd` for its backward op.

    `rstd` is `1 / sqrt(variance + eps)`. Both have the shape of the axes before `begin_axis`.
    """
    y, mean, rstd = _call("layer_norm_with_stats", (x, weight, bias), eps, begin_axis=begin_axis)
    return y, mean, rstd


def rms_norm_with_stats(
    x: Matrix, weight: Matrix | None = None, *, eps: float = 1e-6, begin_axis: int = -1
) -> tuple[Matrix, Matrix]:
    """Return `rms_norm`'s result, and the float32 `rstd` for its backward op.

    `rstd` is `1 / sqrt(mean(x^2) + eps)`, in the shape of the axes before `begin_axis`.
    """
    y, rstd = _call("rms_norm_with_stats", (x, weight), eps, begin_axis=begin_axis)
    return y, rstd


def group_norm_with_stats(
    x: Matrix,
    groups: int,
    weight: Matrix | None = None,
    bias: Matrix | None = None,
    *,
    eps: float = 1e-5,
) -> tuple[Matrix, Matrix, Matrix]:
    """Return `group_norm`'s result, and the float32 `mean` and `rstd`, each `[N, groups]`."""
    y, mean, rstd = _call("group_norm_with_stats", (x, weight, bias), eps, groups=groups)
    return y, mean, rstd


def instance_norm_with_stats(
    x: Matrix, weight: Matrix | None = None, bias: Matrix | None = None, *, eps: float = 1e-5
) -> tuple[Matrix, Matrix, Matrix]:
    """Return `instance_norm`'s result, and the float32 `mean` and `rstd`, each `[N, C]`."""
    y, mean, rstd = _call("instance_norm_with_stats", (x, weight, bias), eps)
    return y, mean, rstd


def _call(
    op: str, inputs: tuple[Matrix | None, ...], eps: float, **axes: int
) -> tuple[Matrix, ...]:
    attributes = {"eps": arguments.real(eps, op, "eps", 0), **checked_axes(op, axes)}
    return apply(NORMS[op], inputs, attributes)


def _returned(op: str, rows: Rows, y: Any, mean: Any, rstd: Any) -> Any:
    if not op.endswith("_with_stats"):
        return y
    return (y, mean, rstd) if rows.centred else (y, rstd)


def _infer(
    op: str, x: Spec, weight: Spec | None, bias: Spec | None = None, *, eps: float, **axes: int
) -> Any:
    arguments.require(op, x=x)
    rows = rows_of(op, x.shape, **axes)
    rows.check_parameters(op, x, weight=weight, bias=bias)
    return _returned(op, rows, x, Spec(rows.statistics_shape), Spec(rows.statistics_shape))


def _reference(
    op: str, x: Array, weight: Array | None, bias: Array | None = None, *, eps: float, **axes: int
) -> Any:
    rows = rows_of(op, x.shape, **axes)
    mean, rstd, normal = _normalised(rows, rows.of_x(x), eps)
    scale = rows.of_parameter(weight, 1.0)
    value = normal.value * scale + rows.of_parameter(bias, 0.0)
    error = (normal.error + 4 * UNIT * np.abs(normal.value)) * np.abs(scale) + UNIT * np.abs(value)
    shapes = (x.shape, rows.statistics_shape, rows.statistics_shape)
    results = [
        Expected(np.reshape(result.value, shape), np.reshape(result.error, shape))
        for result, shape in zip((Expected(value, error), mean, rstd), shapes, strict=True)
    ]
    return _returned(op, rows, *results)


def _normalised(rows: Rows, x: Array, eps: float) -> tuple[Expected, Expected, Expected]:
    """The mean, the rstd, and (x - mean) * rstd."""

    def average(values: Array) -> Array:
        return np.asarray(values.sum((2, 3), keepdims=True) / rows.width)

    mean = average(x) if rows.centred else np.zeros_like(x[:, :, :1, :1])
    distance = np.abs(x - x[:, :, :1, :1]) if rows.centred else np.zeros_like(mean)
    drift = bounds.sum_error(rows.width, average(distance))
    variance = average((x - mean) ** 2)
    rstd = 1 / np.sqrt(variance + eps)
    doubt = bounds.sum_error(rows.width, variance + eps) + 2 * drift * np.sqrt(variance)
    relative = (doubt + 4 * float(_FLOAT32.tiny)) * rstd**2 + 8 * UNIT
    # Nothing is promised where the squares overflow float32, or vanish with no eps beside them.
    overflows = variance * rows.width > float(_FLOAT32.max) / 4
    relative = np.where(overflows | (relative > 0.5), np.inf, relative)
    normal = (x - mean) * rstd
    error = (drift + 2 * UNIT * distance) * rstd + relative * np.abs(normal)
    return Expected(mean, drift), Expected(rstd, relative * rstd), Expected(normal, error)


def lower_norm(
    b: Builder,
    op: str,
    x: Layout,
    weight: Layout | None,
    bias: Layout | None,
    y: Layout,
    mean: Layout | None = None,
    rstd: Layout | None = None,
    *,
    residual: Layout | None = None,
    eps: float,
    **axes: int,
) -> None:
    """The norm whose contract is named `op`, given that op's attributes.

    With a `residual` it normalises x + residual, broadcast to y's shape and rounded to y's type.
    """
    rows = rows_of(op, y.shape, **axes)
    weighted = weight is not None or bias is not None
    grid = Grid(b, rows, x.broadcast_to(y.shape), weighted=weighted)
    inputs = {
        "x": grid.x,
        "residual": grid.elements(residual and residual.broadcast_to(y.shape)),
        "weight": grid.parameter(weight),
        "bias": grid.parameter(bias),
    }
    outputs = {"y": grid.elements(y), "mean": grid.statistic(mean), "rstd": grid.statistic(rstd)}
    rounds = rows_per_team(b, grid, rows) if weighted else 1
    constants = {
        "MAPPING": grid.mapping,
        "CENTRED": rows.centred,
        "SUM_TYPE": CODES[y.dtype],
        "ROUNDS": rounds > 1,
    }
    push = {**grid.push, "eps": eps}
    workers = grid.teams if residual else teams.for_sums(b, grid.teams, grid.x)
    teams.measure_and_apply(b, KERNEL, workers, inputs, outputs, push, constants, rounds=rounds)


@Overridable
def rows_per_team(b: Builder, grid: Grid, rows: Rows) -> int:
    """A GPU has the weights in its cache, and needs its registers for more teams."""
    return 1


def _lower(op: str, b: Builder, *views: Any, **attributes: Any) -> None:
    if op.startswith("rms_norm"):
        x, weight, y, *statistics = views
        views = (x, weight, None, y, None, *statistics)
    lower_norm(b, op, *views, **attributes)


NORMS = {
    norm + suffix: register_shared(norm + suffix, _infer, _reference, _lower, _BOUND)
    for norm in ("layer_norm", "rms_norm", "group_norm", "instance_norm")
    for suffix in ("", "_with_stats")
}

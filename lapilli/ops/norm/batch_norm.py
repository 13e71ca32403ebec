"""BatchNorm with running statistics."""

import numpy as np

from lapilli.base.errors import ShapeError
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.reduce import teams

KERNEL = Kernel("batch_norm", "norm/batch_norm.comp")


def batch_norm(
    x: Matrix,
    running_mean: Matrix,
    running_var: Matrix,
    weight: Matrix | None = None,
    bias: Matrix | None = None,
    *,
    eps: float = 1e-5,
) -> Matrix:
    """Normalise `x` `[N, C, ...]` with stored statistics. The other matrices are `[C]`.

    >>> ops.batch_norm(x, running_mean, running_var, weight, bias)
    """
    attributes = {"eps": arguments.real(eps, "batch_norm", "eps", 0)}
    return apply(BATCH_NORM, (x, running_mean, running_var, weight, bias), attributes)[0]


def _infer(
    x: Spec, mean: Spec, variance: Spec, weight: Spec | None, bias: Spec | None, *, eps: float
) -> Spec:
    arguments.require("batch_norm", x=x, running_mean=mean, running_var=variance)
    if x.ndim < 2 or not x.shape[1]:
        raise ShapeError(
            f"batch_norm: x has shape {list(x.shape)}, but must be [N, C, ...] with C at least 1"
        )
    vectors = {"running_mean": mean, "running_var": variance, "weight": weight, "bias": bias}
    arguments.floating("batch_norm", x=x, **vectors)
    why = f"one value for each channel of x {list(x.shape)}"
    arguments.shaped("batch_norm", x.shape[1:2], why, **vectors)
    return x


def _reference(x: Array, *vectors: Array | None, eps: float) -> Expected:
    mean, variance, weight, bias = (
        absent if vector is None else bounds.wide(vector).reshape(-1, *[1] * (x.ndim - 2))
        for vector, absent in zip(vectors, np.array([0.0, 1.0, 1.0, 0.0]), strict=True)
    )
    scaled = (bounds.wide(x) - mean) / np.sqrt(variance + eps) * weight
    return bounds.plus(Expected(scaled, 12 * UNIT * np.abs(scaled)), bias)


def _lower(
    b: Builder,
    x: Layout,
    mean: Layout,
    variance: Layout,
    weight: Layout | None,
    bias: Layout | None,
    y: Layout,
    *,
    eps: float,
) -> None:
    samples, channels = x.shape[:2]
    inner = x.size // (samples * channels)
    along = inner == 1
    shape = (1, samples, channels) if along else (samples, channels, inner)
    views: dict[str, Layout | None] = {"x": strided.reshaped(b, x, *shape), "y": y.view(*shape)}
    vectors = {"mean": mean, "variance": variance, "weight": weight, "bias": bias}
    for name, vector in vectors.items():
        flat = strided.flat(b, vector)
        views[name] = flat and flat.view(*((1, 1, channels) if along else (1, channels, 1)))
    teams.dispatch(b, KERNEL, teams.spread(b, shape[2]), views, {"eps": eps}, {"ALONG": along})


BATCH_NORM = register(
    Contract("batch_norm", _infer, _reference, "16 * 2^-24 of the result before the bias"),
    _lower,
    in_place=True,
)

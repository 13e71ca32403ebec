"""Rows scaled to a length of one."""

import numpy as np

from lapilli.base.errors import ArgumentError
from lapilli.engine.call import apply
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Layout, Spec, resolve_axis
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.reduce import teams

KERNEL = Kernel("normalize", "norm/normalize.comp")


def normalize(x: Matrix, p: float = 2, axis: int = -1, eps: float = 1e-12) -> Matrix:
    """Divide `x` by its norm along an axis, or by `eps` if that is greater.

    The norm is the Euclidean one if `p` is 2, and the sum of magnitudes if `p` is 1.

    >>> ops.normalize(embeddings)
    """
    if arguments.real(p, "normalize", "p") not in (1, 2):
        raise ArgumentError(f"normalize: p must be 1 or 2, not {p}; the axis is the third argument")
    attributes = {
        "p": int(p),
        "axis": arguments.integer(axis, "normalize", "axis"),
        "eps": arguments.real(eps, "normalize", "eps", 0),
    }
    return apply(NORMALIZE, (x,), attributes)[0]


def _infer(x: Spec, *, p: int, axis: int, eps: float) -> Spec:
    arguments.floating("normalize", x=x)
    resolve_axis(axis, x.ndim, "normalize")
    return x


def _reference(x: Array, *, p: int, axis: int, eps: float) -> Expected:
    x, count = bounds.wide(x), x.shape[axis]
    total = (np.abs(x) ** p).sum(axis, keepdims=True)
    length = np.maximum(total ** (1 / p), eps)
    flushed = np.nan_to_num(count * 2.0**-126 / length**p)  # terms that float32 cannot hold
    error = np.abs(np.nan_to_num(x / length)) * (bounds.sum_error(count + 32, np.ones(1)) + flushed)
    return Expected(x / length, np.where(np.isfinite(total) & (total > 1e37), np.inf, error))


def _lower(b: Builder, x: Layout, y: Layout, *, p: int, axis: int, eps: float) -> None:
    x, y = (strided.rows_along(b, view, axis) for view in (x, y))
    workers = teams.choose(b, x, hold=True)
    teams.measure_and_apply(
        b, KERNEL, workers, {"x": x}, {"y": y}, {"eps": eps}, {"SQUARED": p == 2}
    )


_BOUND = "(min(n, 8192) / 2 + 24) * 2^-24 of the result"
NORMALIZE = register(Contract("normalize", _infer, _reference, _BOUND), _lower, in_place=True)

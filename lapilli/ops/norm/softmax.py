"""softmax and its logarithm."""

import numpy as np

from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Expected, register_shared
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Layout, Spec, resolve_axis
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.reduce import teams

KERNEL = Kernel("softmax", "norm/softmax.comp")


def softmax(x: Matrix, axis: int = -1) -> Matrix:
    """Return `exp(x) / sum(exp(x))` along an axis.

    Minus infinity gives 0, but a row that holds nothing else gives NaN.

    >>> probabilities = ops.softmax(logits)
    """
    attributes = {"axis": arguments.integer(axis, "softmax", "axis")}
    return apply(SOFTMAX, (x,), attributes)[0]


def log_softmax(x: Matrix, axis: int = -1) -> Matrix:
    """The logarithm of `softmax`, finite even where that rounds to zero."""
    attributes = {"axis": arguments.integer(axis, "log_softmax", "axis")}
    return apply(LOG_SOFTMAX, (x,), attributes)[0]


def _infer(op: str, x: Spec, *, axis: int) -> Spec:
    arguments.require(op, x=x)
    arguments.floating(op, x=x)
    resolve_axis(axis, max(x.ndim, 1), op)
    return x


def _reference(op: str, x: Array, *, axis: int) -> Expected:
    rows = np.atleast_1d(bounds.wide(x))
    below = rows - rows.max(axis, keepdims=True, initial=-np.inf)
    total = np.exp(below).sum(axis, keepdims=True)
    share = np.exp(below) / total
    # Vulkan's exp errs in proportion to its argument, and a running sum is rescaled as it goes.
    depth = np.nan_to_num(-below, posinf=0)
    own = (16 + 6 * depth) * UNIT
    shared = np.nansum(share * own, axis, keepdims=True)
    shared += bounds.sum_error(rows.shape[axis], np.asarray(4.0))
    if op == "log_softmax":
        value, error = below - np.log(total), shared + UNIT * (2 * depth + 8 * np.log(total))
    else:
        value, error = share, share * (own + shared) + 2.0**-125
    return Expected(value.reshape(x.shape), np.nan_to_num(error).reshape(x.shape))


def _lower(op: str, b: Builder, x: Layout, y: Layout, *, axis: int) -> None:
    x, y = (strided.rows_along(b, view.view(*view.shape or (1,)), axis) for view in (x, y))
    workers = teams.choose(b, x, hold=True)
    constants = {"LOGARITHM": op == "log_softmax"}
    teams.measure_and_apply(b, KERNEL, workers, {"x": x}, {"y": y}, None, constants)


_BOUND = "about (2 min(n, 8192) + 64 + 6 (max - x)) * 2^-24"
SOFTMAX = register_shared(
    "softmax", _infer, _reference, _lower, f"{_BOUND} of the result", in_place=True
)
LOG_SOFTMAX = register_shared("log_softmax", _infer, _reference, _lower, _BOUND, in_place=True)

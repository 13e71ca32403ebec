"""Dropout. Its mask depends on the seed and each element's index alone, never on the device."""

import numpy as np

from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import U32_MAX, Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.recipe import Scalar
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import philox, strided

KERNEL = Kernel("dropout", "elementwise/dropout.comp")


def dropout(x: Matrix, p: float, *, training: bool = True, seed: int | None = None) -> Matrix:
    """Zero each element with probability `p`, and scale the rest by 1 / (1 - p).

    A `seed` (0 to 2^64 - 1) gives the same mask on every device. Without one, each call draws its
    own from the engine. Unless `training`, the result is a copy.

    >>> ops.dropout(x, 0.1, seed=7)
    """
    attributes = {
        "p": arguments.real(p, "dropout", "p", 0, 1),
        "training": arguments.flag(training, "dropout", "training"),
    }
    key = arguments.seed(seed, "dropout")
    if key is None and not (training and 0 < p < 1):
        key = 0  # there is no mask, so nothing is taken from the engine's stream
    return apply(DROPOUT, (x,), attributes, {"seed": key})[0]


def _threshold(p: float) -> int:
    return min(round(p * 2**32), U32_MAX)


def _infer(x: Spec, *, p: float, training: bool) -> Spec:
    arguments.require("dropout", x=x)
    arguments.floating("dropout", x=x)
    return x


def _reference(x: Array, *, p: float, training: bool, seed: int) -> Expected:
    if not training or p == 0:
        return Expected(bounds.wide(x))
    if p == 1:
        return Expected(np.zeros(x.shape))
    words = philox.words(x.size, seed).reshape(-1)[: x.size].reshape(x.shape)
    dropped = words < _threshold(p)
    value = np.asarray(np.divide(x, 1 - p, dtype=np.float64))
    value[dropped] = 0
    error = np.abs(value, np.zeros(x.shape), where=np.isfinite(value))
    return Expected(value, np.multiply(error, 2 * UNIT, error))


def _lower(b: Builder, x: Layout, y: Layout, *, p: float, training: bool) -> None:
    if not training or p == 0:
        strided.copy(b, x, y)
    elif p == 1:
        strided.zero(b, y)
    else:
        _drop(b, strided.reshaped(b, x, x.size), y.view(y.size), p, 0)


def _drop(b: Builder, x: Layout, y: Layout, p: float, start: int) -> None:
    half = x.size // 8 * 4
    if half and "buffer_offsets" in b.target.features and not (b.fits(x) and b.fits(y)):
        for first, length in ((0, half), (half, x.size - half)):
            _drop(b, x.narrow(0, first, length), y.narrow(0, first, length), p, start + first)
        return
    push: dict[str, float | Scalar] = {
        "size": x.size,
        "first_quad": start // 4,
        **philox.SEED_PUSH,
        "threshold": _threshold(p),
        "x_step": x.strides[0],
        "scale": 1 / (1 - p),
    }
    size = b.group_size()
    groups = ceil_div(x.size, 4 * size)
    b.dispatch(KERNEL, groups, {"x": x, "y": y}, push, {"GROUP_SIZE": size})


DROPOUT = register(
    Contract("dropout", _infer, _reference, "an exact mask; 2 * 2^-24 of what is kept", ("seed",)),
    _lower,
    in_place=True,
    seed="seed",
)

"""The elementwise ops in NumPy, for folding a model's constants."""

import math
from collections.abc import Callable

import numpy as np

from lapilli.engine.dtypes import Array


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(a**b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, a ** np.abs(b))


_NOT_IN_NUMPY: dict[str, Callable[..., Array]] = {
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "power": _power,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}


def function(name: str) -> Callable[..., Array]:
    return _NOT_IN_NUMPY.get(name) or getattr(np, name)

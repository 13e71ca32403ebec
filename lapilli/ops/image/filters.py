"""The references' side of `filters.glsl`."""

import numpy as np

from lapilli.engine.dtypes import Array

NEAREST, LINEAR, CUBIC = range(3)


def weights_at(kind: int, distance: Array, a: float = -0.75) -> Array:
    d = np.abs(distance)
    if kind == LINEAR:
        return np.asarray(np.maximum(1 - d, 0))
    outer = a * (d - 1) * (np.minimum(d, 2) - 2) ** 2
    return np.where(d < 1, ((a + 2) * d - (a + 3)) * d**2 + 1, outer)

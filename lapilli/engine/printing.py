"""A matrix's values as text, in NumPy's style and under its print options."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lapilli.engine.dtypes import BFLOAT16, FLOAT32, Array
from lapilli.engine.layout import Layout

_CHEAP_BYTES = 2**20  # reading this much costs about as much as the wait for it
Read = Callable[[Layout], Array]


def text(view: Layout, read: Read, **options: Any) -> str:
    """`np.array2string`, which reads no more of a large matrix than the corners that it shows."""
    settings = np.get_printoptions()
    if view.size > settings["threshold"]:
        array, options = _corners(view, read, settings["edgeitems"]), {**options, "threshold": 0}
    else:
        array = read(view)
    return np.array2string(array.astype(FLOAT32) if array.dtype == BFLOAT16 else array, **options)


def _corners(view: Layout, read: Read, edge: int) -> Array:
    """Each long axis keeps its ends, and one more entry that the ellipsis will hide."""
    kept = [
        list(range(size)) if size <= 2 * edge else [*range(edge + 1), *range(size - edge, size)]
        for size in view.shape
    ]
    low, high = view.byte_span
    if max(high - low, view.size) <= _CHEAP_BYTES:
        return np.asarray(read(view)[np.ix_(*kept)])
    axis = max(range(view.ndim), key=lambda axis: abs(view.strides[axis]) * (view.shape[axis] > 1))
    parts = [_corners(view.select((*[slice(None)] * axis, i)), read, edge) for i in kept[axis]]
    return np.stack(parts, axis)

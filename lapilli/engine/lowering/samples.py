"""Seeded inputs for any call, on which the tuner and the first-use check run its kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lapilli.engine.contract import Op
from lapilli.engine.dtypes import BOOL, FLOATS, Array
from lapilli.engine.layout import Spec


def sample_inputs(
    op: Op, specs: Sequence[Spec | None], attributes: Mapping[str, Any]
) -> list[Array | None]:
    """An array for each input. `op.sample` gives those that random numbers would not suit."""
    special = op.sample(*specs, **attributes) if op.sample else {}
    random = np.random.default_rng(0)

    def sample(place: int, spec: Spec) -> Array:
        if place in special:
            return special[place]
        if spec.dtype == BOOL:  # a mask keeps most keys
            return np.asarray(random.random(spec.shape) < 0.9)
        if spec.dtype not in FLOATS:  # beside other inputs it may be an index, and zero is valid
            return random.integers(0, 1 if len(specs) > 1 else 3, spec.shape, spec.dtype)
        low = 0.25 if spec.ndim == 1 else -1.0  # a vector may be a variance
        return np.asarray(random.uniform(low, 1.0, spec.shape)).astype(spec.dtype)

    return [None if spec is None else sample(place, spec) for place, spec in enumerate(specs)]

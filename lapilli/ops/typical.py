"""The error that float32 sums typically have on given data, which is far below their bound.

Inside `expected`, the references take it from here in the bound's place. It is measured, since
constant terms or one huge term err hundreds of times more than random ones.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from lapilli.engine.contract import UNIT
from lapilli.engine.dtypes import Array

_SAMPLES = 128  # of a product's sums
_MARGIN = 3
_TRUNCATED_STEP = 8  # terms that matrix hardware adds at least, before it may truncate
_LANES = 32


class _Mode(threading.local):
    sums: str | None = None


mode = _Mode()


@contextmanager
def expected(sums: str = "float32") -> Iterator[None]:
    """With "float16", the error is that of sums in that type over 32 lanes, and has no margin."""
    mode.sums = sums
    try:
        yield
    finally:
        mode.sums = None


def share(a: Array, b: Array, *, truncating: bool) -> float:
    """For `a @ b`, the error as a share of the sum of the terms' magnitudes."""
    terms = _sampled_terms(a, b)
    sizes = np.abs(terms).sum(1)
    usable = (sizes > 0) & (sizes < 1e38)
    terms, sizes = terms[usable], sizes[usable]
    if not terms.size:
        return 0.0
    if mode.sums == "float16":
        lanes = _in_lanes(terms, _LANES)
        errors = lanes.astype(np.float16).cumsum(1, np.float16)[:, -1] - lanes.sum(1)
        return float(np.sqrt(np.mean((errors.sum(1) / sizes) ** 2)))
    worst = np.zeros(len(terms))
    for count in (1, 4, _LANES):
        lanes = _in_lanes(terms, count)
        exact = lanes.cumsum(1)
        errors = np.abs(lanes.astype(np.float32).cumsum(1, np.float32) - exact).max(1).sum(1)
        if truncating:
            errors += UNIT * np.abs(exact).sum((1, 2)) / _TRUNCATED_STEP
        worst = np.maximum(worst, errors)
    return float(_MARGIN * (worst / sizes).max() + 2 * UNIT)


def _in_lanes(terms: Array, count: int) -> Array:
    padded = np.pad(terms, [(0, 0), (0, -terms.shape[1] % count)])
    return padded.reshape(len(terms), -1, count)


def _sampled_terms(a: Array, b: Array) -> Array:
    a, b = np.atleast_2d(a), b if b.ndim > 1 else b[:, None]
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if 0 in (*batch, *a.shape, *b.shape):
        return np.zeros((0, 0))
    a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b.swapaxes(-1, -2)))
    random = np.random.default_rng(0)
    *plane, row, column = (random.integers(n, size=_SAMPLES) for n in (*a.shape[:-1], b.shape[-2]))
    return np.asarray(a[(*plane, row)] * b[(*plane, column)])

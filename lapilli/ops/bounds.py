"""Pieces of the float64 references and their error bounds."""

from collections.abc import Callable

import numpy as np

from lapilli.engine.contract import UNIT, Expected
from lapilli.engine.dtypes import Array, resolve
from lapilli.ops import typical

# No kernel adds more terms than this into one accumulator, short of running out of workspace.
LONGEST_CHAIN = 8192
SUM_BOUND = "(min(n, 8192) / 2 + 8) * 2^-24 times the sum of the n terms' magnitudes"
PRODUCT_ARITHMETICS = ("matrix_units", "rounded")  # each has the 16-bit type as its value
PRODUCT_BOUND = f"{SUM_BOUND}; twice that on matrix units, plus what any rounding of operands moves"


def wide(array: Array) -> Array:
    return np.asarray(array, np.float64)


def sum_error(terms: int, magnitude: Array) -> Array:
    """How far a float32 sum may stray, in any order, given the sum of its terms' magnitudes.

    Each addition errs by at most UNIT times its partial sum, and a partial sum averages half of
    the whole. Cancellation does not tighten the bound, so it raises no alarm.
    """
    return np.asarray((min(terms, LONGEST_CHAIN) / 2 + 8) * UNIT * magnitude)


def product(a: Array, b: Array, matrix_units: str = "", rounded: str = "") -> Expected:
    """`a @ b`, under the arithmetics in `PRODUCT_ARITHMETICS`."""
    a, b = wide(a), wide(b)
    sizes = np.abs(a) @ np.abs(b)
    # Matrix units may truncate each addition, which errs twice as far as rounding.
    error = sum_error(a.shape[-1], sizes) * (2 if matrix_units else 1)
    if typical.mode.sums:
        error = typical.share(a, b, truncating=bool(matrix_units)) * sizes
    if rounded:
        lost = _lost(a, rounded) @ np.abs(b) + np.abs(a) @ _lost(b, rounded)
        error = error + np.nan_to_num(lost, nan=np.inf, posinf=np.inf)
    return Expected(a @ b, error)


def _lost(array: Array, dtype: str) -> Array:
    """What rounding takes from each element: infinity where it overflows."""
    narrow = array.astype(np.float32).astype(resolve(dtype, "the arithmetic rounded"))
    return np.where(np.isfinite(array), np.abs(array - wide(narrow)), 0)


def plus(first: Expected, term: Array | None) -> Expected:
    if term is None:
        return first
    value = first.value + wide(term)
    return Expected(value, first.error + 2 * UNIT * (np.abs(first.value) + np.abs(value)))


def through(function: Callable[[Array], Expected], x: Expected) -> Expected:
    """An elementwise function of an uncertain value: its own error, and how far `x`'s moves it."""
    centre = function(x.value)
    moved = [np.abs(function(x.value + sign * x.error).value - centre.value) for sign in (-1, 1)]
    return Expected(centre.value, centre.error + np.maximum(*moved))

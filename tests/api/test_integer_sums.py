"""An integer sum, product or running sum has NumPy's value, or raises when it is read."""

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from tests.api.helpers import assert_same

MOST, LEAST = 2**31 - 1, -(2**31)
# Rows for one invocation, for a team, and for several teams whose results are merged.
WIDTHS = [6, 700, 70_001]


def spread(values, width, filler):
    """A row with these values far apart."""
    row = np.full(width, filler, np.int64)
    row[np.linspace(0, width - 1, len(values)).astype(int)] = values
    return row


def assert_right_or_refused(matrix, exact):
    if np.min(exact) >= LEAST and np.max(exact) <= MOST:
        assert_same(matrix, np.array(exact, np.int64))
        return
    for _ in range(2):
        with pytest.raises(lp.LimitError, match="does not fit int32"):
            matrix.numpy()


@pytest.mark.parametrize("width", WIDTHS)
def test_sums(one_engine, width):
    for values in (
        [MOST, MOST, LEAST, -5],
        [MOST - 1, 1],
        [MOST, 1],
        [LEAST + 1, -1],
        [LEAST, -1],
        [MOST, MOST, 2],
        [LEAST, LEAST],
        [1, 2, MOST],
    ):
        row = spread(values, width, 0)
        x = one_engine.matrix(row)
        assert_right_or_refused(x.sum(), row.sum())
        assert_right_or_refused(x.cumsum(), row.cumsum())
        assert_right_or_refused(ops.cumsum(x, exclusive=True), row.cumsum() - row)


@pytest.mark.parametrize("width", WIDTHS)
def test_products(one_engine, width):
    for values in (
        [2**16, 2**15],
        [2**16, 2**15, -1],
        [-(2**16), 2**15, -1],
        [2**16, 2**16],
        [2**16, 2**16, 2**16, 2**16, 3],
        [MOST, MOST, MOST, 0],
        [-46341, 46340, -1],
        [46341, 46341],
    ):
        row = spread(values, width, 1)
        assert_right_or_refused(one_engine.matrix(row).prod(), row.astype(object).prod())


def test_the_error_names_the_sum_also_under_capture(engine):
    frame = engine.matrix(np.full((300, 300), 200, np.uint8)) * 1000
    for total in (ops.sum, lp.capture(ops.sum)):
        assert_same(total(frame, axis=0), np.full(300, 60_000_000))
        with pytest.raises(lp.LimitError, match="sum: the result 18,000,000,000 does not fit"):
            float(total(frame) / frame.size)

"""What the contracts promise beyond one right result: tight bounds, and the same bits each time."""

import numpy as np
import pytest

from lapilli.conformance import runner
from lapilli.conformance.table import all_cases
from lapilli.engine.contract import excess
from lapilli.engine.dtypes import FLOATS
from lapilli.ops.case import Case, Input

X, IMAGE, ROW = Input((67, 96)), Input((2, 6, 28, 25)), Input((9001,))
SUMMED_BY_MANY = [
    Case("sum", ROW),
    Case("softmax", ROW),
    Case("layer_norm_with_stats", ROW),
    Case("layer_norm_backward", X, Input((96,)), X, Input((67,)), Input((67,))),
    Case("group_norm_backward", IMAGE, 2, Input((6,)), IMAGE, Input((2, 2)), Input((2, 2))),
    Case("linear_backward", Input((3000, 8)), Input((8, 8)), Input((3000, 8))),
]


@pytest.mark.parametrize("case", all_cases(), ids=str)
def test_a_fault_of_one_percent_breaks_the_bound(one_engine, case):
    request = runner.request_of(one_engine, case)
    recipe = next(runner.recipes(request, one_engine._runtime.target, case.choices))
    expectations = runner.expectation(request).under(recipe.arithmetic)
    for output, expected in zip(recipe.outputs, expectations, strict=True):
        if output is None or output.dtype not in FLOATS:
            continue
        with np.errstate(over="ignore"):
            exact, faulty = (np.asarray(expected.value * by, output.dtype) for by in (1.0, 1.01))
        assert excess(exact, expected).max(initial=0) <= 1
        if np.nan_to_num(exact.astype(np.float64), posinf=0, neginf=0).any():
            assert excess(faulty, expected).max() > 1


@pytest.mark.parametrize("case", SUMMED_BY_MANY, ids=str)
def test_results_repeat_bit_for_bit(one_engine, case):
    arguments, keywords = case.fill(lambda _, array: one_engine.matrix(array))

    def bits():
        results = case.call(*arguments, **keywords)
        return [r.numpy().tobytes() for r in (results if isinstance(results, tuple) else [results])]

    first = bits()
    assert all(bits() == first for _ in range(10))

"""A baseline that skipped its work would flatter or wrong every ratio."""

import pytest

from lapilli.bench import baselines, roofline
from lapilli.conformance import runner
from lapilli.ops.case import Case, Input

CASES = [
    Case("plain_linear", Input((9, 13)), Input((7, 13)), call=baselines.plain_linear),
    Case(
        "multiply_add",
        *(Input((baselines.LANES,), low=-0.02, high=0.02), 3, 2),
        call=baselines.multiply_add,
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_baseline_computes_what_it_is_credited_with(one_engine, case):
    request = runner.request_of(one_engine, case)
    (recipe,) = runner.recipes(request, one_engine._runtime.target)
    assert runner.attempt(request, recipe, runner.expectation(request)).fault is None


def test_the_roofline_puts_each_row_at_its_rate_and_intensity():
    limits = {"flops_per_second": 100e9, "bytes_per_second": 10e9}
    rows = [
        {"name": "at the limit", "flops": 100e9, "bytes": 1e9, "seconds": 1.0},
        {"name": "a copy", "flops": 0, "bytes": 1e9, "seconds": 1.0},
        {"name": "slow", "flops": 1e9, "bytes": 1e9, "seconds": 1.0},
    ]
    _, top, *_, bottom, _, ticks = roofline.draw(limits, rows).splitlines()
    assert roofline.marks(rows) == {"at the limit": "a", "slow": "b"}
    assert (top.split()[0], top.index("a")) == ("100.0", ticks.index("100"))
    assert (bottom.split()[0], bottom.index("b")) == ("1.0", ticks.index(" 1 ") + 1)

"""When work is submitted, on a clock that the test moves."""

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.engine.runtime.pace import MOST_PENDING, Pace

GUESS = 1e11


def budget_after(*bursts, adapts=True):
    """Each burst is a cost, the host's seconds, and the seconds that it then waits."""
    now = [100.0]
    pace = Pace(GUESS, adapts=adapts, clock=lambda: now[0])
    for cost, busy, waiting in bursts:
        pace.submitted(cost)
        now[0] += busy
        with pace.blocked():
            now[0] += waiting
        pace.finished()
    return pace.budget


@pytest.mark.parametrize(
    ("bursts", "budget"),
    [
        ([(1e12, 0.01, 0.09)], 1e12),
        ([(1e12, 0, 0.5), (1e12, 0, 0.05)], 2e11),  # the slowest counts
        ([(1e12, 0, 1e-6)], 32 * GUESS),
        ([(1e11, 0, 0.2)], 5e10),
        ([(1e12, 60, 0.01)], GUESS),  # the host was slow, not the card
        ([(1e6, 0, 0.01)], GUESS),  # too little to tell
    ],
)
def test_the_budget_is_a_tenth_of_a_second_of_the_card(bursts, budget):
    assert budget_after(*bursts) == pytest.approx(budget)
    assert budget_after(*bursts, adapts=False) == GUESS


def test_the_first_submissions_are_short_and_grow():
    pace, lengths = Pace(GUESS, adapts=True), []
    assert pace.is_due(1, 1, replayed=True)
    assert pace.is_due(GUESS / 100, 1, replayed=False)
    for _ in range(7):
        lengths.append(next(n for n in range(999) if pace.is_due(0, n, replayed=False)))
        pace.submitted(1)
    assert lengths == [8, 16, 32, 64, 128, MOST_PENDING, MOST_PENDING]
    pace.finished()
    assert pace.is_due(0, 8, replayed=False)


def test_a_read_through_staging_memory_waits_once(monkeypatch):
    monkeypatch.setenv("LAPILLI_DISABLE", "unified_memory")
    with lp.Engine(binding="direct") as engine:
        context, waits = engine._runtime.binding._context, []
        y = ops.relu(engine.matrix([-1.0, 2.0]))

        class Counting:
            def __getattr__(self, name, lib=context.lib):
                def waiting(*arguments):
                    waits.append(lib.vkWaitForFences(*arguments))
                    return waits[-1]

                return waiting if name == "vkWaitForFences" else getattr(lib, name)

        context.lib = Counting()
        np.testing.assert_array_equal(y.numpy(), [0, 2])
        assert waits.count(0) == 1  # the others are slices of it, which timed out

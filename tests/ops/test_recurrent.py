"""The recurrent ops beyond their cases: their limits, captured programs and first-use check."""

import numpy as np
import pytest

import lapilli as lp
from lapilli.conformance import first_use, probes, runner
from lapilli.engine.lowering.samples import sample_inputs
from lapilli.ops.case import Input
from lapilli.ops.recurrent import cases
from lapilli.ops.recurrent.delta_rule import LONGEST_CALL, WIDEST_KEY
from lapilli.trace.analysis.axes import specs_of
from tests.ops.lowerings import MAIN_CARDS, check_lowerings, recipes_for, target_of

CONVOLUTION = cases.convolution([(0, 1, 5)], 6, 8, 4)
DELTA_RULE = cases.delta_rule([(0, 1, 5)], 6, (2, 4), (8, 5))


@pytest.mark.thorough
def test_the_longest_call_with_the_widest_keys_is_within_the_drivers_cap_on_loops(one_engine):
    case = cases.delta_rule([(0, 1, LONGEST_CALL)], LONGEST_CALL, (1, 1), (WIDEST_KEY, 4))
    request = runner.request_of(one_engine, case)
    check_lowerings(case, request, runner.recipes(request, one_engine._runtime.target))


@pytest.mark.parametrize("case", [CONVOLUTION, DELTA_RULE], ids=lambda case: case.op)
def test_a_captured_call_stores_its_state_and_can_be_repeated(one_engine, case):
    (states, *others), _ = case.fill(lambda _, array: one_engine.matrix(array))
    before = states.numpy()
    expected, after = case.call(states, *others).numpy(), states.numpy()
    assert (before != after).any(tuple(range(1, before.ndim))).tolist() == [0, 1, 0, 0, 0]

    program = lp.capture(lambda *inputs: case.call(states, *inputs) * 2)
    for _ in range(2):
        states[...] = before
        np.testing.assert_array_equal(program(*others).numpy(), 2 * expected)
        np.testing.assert_array_equal(states.numpy(), after)
    with one_engine.record() as trace:
        np.testing.assert_array_equal(program(*others).numpy(), 2 * expected)
    assert trace.check().ok


@pytest.mark.parametrize(
    ("case", "place", "wrong", "error", "words"),
    [
        (CONVOLUTION, 0, Input((5, 4, 8)), lp.ShapeError, r"must be \[5, 3, 8\]"),
        (CONVOLUTION, 0, Input((5, 3, 8), "float16"), lp.DTypeError, "must be float32"),
        (CONVOLUTION, 2, Input((8, 9)), lp.LimitError, "9 taps"),
        (CONVOLUTION, 4, Input((2, 3), "int32"), lp.ShapeError, r"must be \[1, 3\]"),
        (DELTA_RULE, 1, Input((1, 6, 68)), lp.ShapeError, "key_heads divides heads"),
        (DELTA_RULE, 1, Input((1, 1025, 52)), lp.LimitError, "at most 1024"),
        (DELTA_RULE, 0, Input((5, 4, 8, 10)), lp.LimitError, "a key has 10 elements"),
        (DELTA_RULE, 4, Input((2,)), lp.ShapeError, "a_log has shape"),
    ],
)
def test_a_call_that_cannot_be_is_refused_by_name(one_engine, case, place, wrong, error, words):
    arguments, _ = case.fill(lambda _, array: one_engine.matrix(array))
    arguments[place] = one_engine.matrix(wrong.array(np.random.default_rng(0)))
    with pytest.raises(error, match=words):
        case.call(*arguments)


@pytest.mark.parametrize("card", MAIN_CARDS)
def test_the_first_use_check_runs_a_real_models_pipeline_on_a_state_that_it_stores(card):
    real = cases.delta_rule([(0, 1, 512)], 512, (16, 32), (128, 128))
    recipe, target = next(recipes_for(card, real)), target_of(card)
    (dispatch,) = first_use.doubtful_dispatches(recipe, target)
    probe = probes.probe_for(recipe, target, [dispatch])
    assert list(map(probes.pipeline_of, probe.dispatches)) == [probes.pipeline_of(dispatch)]
    assert probes.cost_of(probe) <= probes.LARGEST_COST
    states, *_, slots = sample_inputs(probe.op, specs_of(probe.inputs), {})
    ((source, written, tokens),) = slots.tolist()
    assert {source, written} <= set(range(len(states)))
    assert tokens > 32

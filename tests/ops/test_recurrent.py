"""The recurrent ops beyond their cases: their limits, captured programs, probes and gradients."""

from functools import partial

import numpy as np
import pytest
import torch

import lapilli as lp
from lapilli.conformance import first_use, probes, runner
from lapilli.engine.lowering.samples import sample_inputs
from lapilli.ops.case import Input
from lapilli.ops.recurrent import cases
from lapilli.ops.recurrent.chunked import CHUNK_SIZE
from lapilli.ops.recurrent.delta_rule import LONGEST_CALL, WIDEST_KEY
from lapilli.trace.analysis.axes import specs_of
from tests.ops.lowerings import MAIN_CARDS, check_lowerings, recipes_for, target_of
from tests.ops.oracles import ORACLES

CONVOLUTION = cases.convolution([(0, 1, 5)], 6, 8, 4)
DELTA_RULE = cases.delta_rule([(0, 1, 5)], 6, (2, 4), (8, 5))
LONGEST = [
    cases.delta_rule([(0, 1, LONGEST_CALL)], LONGEST_CALL, (1, 1), (WIDEST_KEY, 4)),
    cases.scan(1, LONGEST_CALL // CHUNK_SIZE, CHUNK_SIZE, WIDEST_KEY, 4),
]


@pytest.mark.thorough
@pytest.mark.parametrize("case", LONGEST, ids=lambda case: case.op)
def test_the_longest_call_with_the_widest_keys_is_within_the_drivers_cap_on_loops(one_engine, case):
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


def chained_loss(delta_rule, states, qkv, a, b, a_log, dt_bias, slots, cut):
    """Run two calls, of which the second goes on from the states that the first stored."""
    total = 0
    for part, own_slots in zip((np.s_[:, :cut], np.s_[:, cut:]), slots, strict=True):
        states, y = delta_rule(states, qkv[part], a[part], b[part], a_log, dt_bias, own_slots)
        total = total + (y * y).sum()
    return total + states.sum()


@pytest.mark.thorough
def test_gradients_flow_through_the_chunks_of_a_call_and_from_call_to_call(emulated):
    """Of the three heads, one hardly decays, and one keeps so little that a's gradient is tiny."""
    engine = emulated(MAIN_CARDS[0])
    case, cut = cases.delta_rule([(0, 0, 0)] * 2, 200, (1, 3), (8, 5)), 130
    (*arrays, _), _ = case.fill(lambda _, array: array)
    arrays[4], arrays[5] = np.float32([-6, -1, 1.5]), np.float32([0, 0, 5])
    slots = np.int32([[(0, 1, cut), (0, 2, 61)], [(1, 3, 70), (2, 4, 70)]])

    def ours(states, *others):
        states = states.copy()
        return states, case.call(states, *others)

    gradients = lp.grad(partial(chained_loss, ours), argnums=tuple(range(6)))(
        *map(engine.matrix, arrays), list(map(engine.matrix, slots)), cut
    )
    leaves = [torch.tensor(array).double().requires_grad_() for array in arrays]
    loss = chained_loss(ORACLES["gated_delta_rule"], *leaves, torch.tensor(slots), cut)
    exact = [grad.numpy() for grad in torch.autograd.grad(loss, leaves)]
    for gradient, wanted in zip(gradients, exact, strict=True):
        np.testing.assert_allclose(gradient.numpy(), wanted, atol=2e-5 * np.abs(wanted).max())
    da, wanted = gradients[2].numpy()[..., 2], exact[2][..., 2]
    assert 0 < np.abs(wanted).max() < 1e-4 * np.abs(exact[2]).max()
    np.testing.assert_allclose(da, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.thorough
@pytest.mark.parametrize("case", [CONVOLUTION, DELTA_RULE], ids=lambda case: case.op)
def test_nan_in_the_padding_reaches_no_gradient(emulated, case):
    engine = emulated(MAIN_CARDS[0])
    (*floats, slots), _ = case.fill(lambda _, array: engine.matrix(array))
    floats = [x for x in floats if x is not None]
    by_token = [x for x in floats if x.shape[:2] == (1, 6)]
    for x in by_token:
        x[:, 0] = np.nan

    def loss(states, *others):
        bias = [None] if case is CONVOLUTION else []
        return case.call(states.copy(), *others, *bias, slots).sum()

    for gradient in lp.grad(loss, argnums=tuple(range(len(floats))))(*floats):
        assert np.isfinite(gradient.numpy()).all()
        assert gradient.numpy().any()

"""The expert ops beyond the case table: their reads, odd routings, large stacks and bad input."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import lapilli as lp
from lapilli import Spec, ops
from lapilli.conformance import runner
from lapilli.conformance.model_calls import expert_calls
from lapilli.engine.bindings.emulated import cards
from lapilli.engine.bindings.emulated.binding import emulator_of
from lapilli.engine.bindings.emulated.traffic import SECTOR
from lapilli.ops.experts import lowering
from lapilli.ops.experts.backward import expert_weight_gradient
from tests.engine.profiles import CARD
from tests.ops.lowerings import recipes_for
from tests.ops.oracles import experts as oracles

EXPERTS, OUT, IN = 6, 12, 64
WEIGHT = np.random.default_rng(0).standard_normal((EXPERTS, OUT, IN), np.float32)


def inputs(tokens, top_k=2):
    random = np.random.default_rng(tokens)
    indices = np.argsort(random.random((tokens, EXPERTS)))[:, :top_k].astype(np.int32)
    return random.standard_normal((tokens, IN), np.float32), indices


def products(engine, x, indices, weight=WEIGHT):
    return ops.expert_linear(*map(engine.matrix, (x, weight, indices))).numpy()


def expected(x, indices, weight=WEIGHT):
    return np.einsum("ti,tsoi->tso", x.astype(np.float64), weight[indices])


@pytest.fixture(params=["driver", "card"])
def anywhere(request, emulated):
    """The machine's driver always groups the tokens, and a card does so only for a prompt."""
    return (
        emulated("amd-rdna3") if request.param == "card" else request.getfixturevalue("one_engine")
    )


@pytest.mark.parametrize("which", [0, 1], ids=["gate and up", "down"])
def test_a_token_reads_only_its_experts_bytes(emulated, which):
    engine, case = emulated("amd-rdna3"), expert_calls("q4_k", 1, 64, 256, 256)[which]
    arguments, keywords = case.fill(lambda _, array: engine.matrix(array))
    with emulator_of(engine.core.runtime.binding).sampling_traffic() as samples:
        case.call(*arguments, **keywords)
    (sample,) = samples
    sectors = sum(
        sample.traffic.least_sectors(memory, kind)
        for memory, kind in sample.traffic.buffers
        if sample.source.name(memory) in ("weight", "up")
    )
    read = SECTOR * sectors / 2 * math.prod(sample.workgroups)  # two workgroups are sampled
    one_expert = 256 * 144 * (2 - which)  # a row is one block of 144 bytes
    assert read == 8 * one_expert


@pytest.mark.parametrize("tokens", [1, 40])
def test_experts_that_nobody_chose_do_not_touch_the_result(anywhere, tokens):
    x, weight = inputs(tokens)[0], WEIGHT.copy()
    indices = np.tile(np.int32([4, 1]), (tokens, 1))
    weight[[0, 2, 3, 5]] = np.nan
    np.testing.assert_allclose(
        products(anywhere, x, indices, weight), expected(x, indices), atol=1e-4
    )


@pytest.mark.parametrize(
    ("card", "kernel"),
    [
        ("nvidia-ampere", "gemm/cooperative"),
        ("amd-rdna2", "quantized/integer_dots"),
        ("least", "gemm/tiled"),
    ],
)
def test_a_prompt_goes_through_the_cards_own_product(card, kernel):
    for case in expert_calls("q4_k", 512, 128, 2048, 768):
        recipe = next(recipes_for(card, case))
        assert {d.variant.kernel.name for d in recipe.dispatches if d.flops} == {kernel}


def test_results_do_not_depend_on_the_order_of_the_batch(anywhere):
    (x, indices), order = inputs(40), np.random.default_rng(0).permutation(40)
    x[0] = np.nan  # the unused rows of a tile read this one
    plain, shuffled = products(anywhere, x, indices), products(anywhere, x[order], indices[order])
    np.testing.assert_array_equal(shuffled, plain[order])
    np.testing.assert_allclose(plain, expected(x, indices), atol=1e-4)


def test_the_routing_that_needs_the_most_tiles_fits(anywhere):
    """Each expert has one pair more than fills its tiles, whatever their size."""
    indices = np.repeat(np.arange(EXPERTS, dtype=np.int32), [65, 1, 1, 1, 1, 1])[:, None]
    x = inputs(len(indices))[0]
    np.testing.assert_allclose(products(anywhere, x, indices), expected(x, indices), atol=1e-4)


@pytest.mark.parametrize("tokens", [1, 12])
def test_a_stack_that_no_binding_can_reach_is_taken_in_ranges(tokens):
    card = CARD["amd-rdna3"]
    card = replace(card, limits=replace(card.limits, storage_range=WEIGHT.nbytes // 2 - 1024))
    x, indices = inputs(tokens, top_k=EXPERTS)
    with lp.Engine(cards.emulate(card)) as engine:
        np.testing.assert_allclose(products(engine, x, indices), expected(x, indices), atol=1e-4)


def test_one_captured_program_serves_every_routing(engine):
    weight, recordings = lp.quantize(WEIGHT.reshape(-1, IN), "q8_0", engine=engine), []
    values = weight.dequantize().numpy().reshape(WEIGHT.shape)

    @lp.capture
    def mixture(x):
        recordings.append(x)
        scores, indices = ops.route(x[:, :EXPERTS], 2)
        hidden = ops.expert_glu(x, weight, weight, indices, activation="relu", num_experts=EXPERTS)
        return (hidden * scores[..., None]).sum(1)

    for x in inputs(3)[0][:, None]:
        best = np.argsort(-x[:, :EXPERTS])[:, :2]
        shares = np.exp(x[0, best[0]]) / np.exp(x[0, best[0]]).sum()
        wanted = shares @ np.maximum(expected(x, best, values), 0) ** 2
        np.testing.assert_allclose(mixture(engine.matrix(x)).numpy(), wanted, atol=1e-3)
    assert len(recordings) == 1


@pytest.mark.parametrize(("tokens", "bad"), [(1, EXPERTS), (40, -1)])
def test_an_index_out_of_range_is_an_error_and_no_stray_read(anywhere, tokens, bad):
    x, indices = inputs(tokens)
    spoiled = indices.copy()
    spoiled[-1, 1] = bad
    with pytest.raises(lp.OutOfRangeError, match=f"expert_linear: the index {bad} .* 6 experts"):
        products(anywhere, x, spoiled)
    np.testing.assert_allclose(products(anywhere, x, indices), expected(x, indices), atol=1e-4)


def test_a_faulty_expert_kernel_fails_its_first_use_check(monkeypatch, tmp_path):
    monkeypatch.setenv("LAPILLI_VERIFY", "on")
    monkeypatch.setenv("LAPILLI_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(runner, "save_reduced", lambda *given: None)  # which is slow to emulate
    # This takes the first expert for all, so a probe whose indices are all zero would pass.
    right = "return expert_of(pair);"
    wrong = f"\n#ifdef SUBGROUP_ARITHMETIC\nreturn 0u;\n#else\n{right}\n#endif\n"
    monkeypatch.setitem(vars(lowering.LINEAR), "text", lowering.LINEAR.text.replace(right, wrong))
    x, indices = inputs(2)
    with lp.Engine("emulated:amd-rdna3") as engine, pytest.warns(match="experts/linear .*failed"):
        result = products(engine, x, indices)
    np.testing.assert_allclose(result, expected(x, indices), atol=1e-4)


X, STACK, INDICES = Spec((3, 8)), Spec((4, 5, 8)), Spec((3, 2), "int32")


@pytest.mark.parametrize(
    ("op", "arguments", "options", "message"),
    [
        (ops.route, [X, 9], {}, "top_k is 9, but there are 8 experts"),
        (ops.route, [Spec((1, 1025)), 1], {}, "1025 experts, and the limit is 1024"),
        (ops.route, [STACK, 1], {}, r"must be \[tokens, experts\]"),
        (ops.expert_linear, [X, Spec((20, 8)), INDICES], {}, "give num_experts"),
        (ops.expert_linear, [X, STACK, INDICES], {"num_experts": 3}, "does not hold 3 experts"),
        (ops.expert_linear, [Spec((3, 7)), STACK, INDICES], {}, "x has 7 features"),
        (ops.expert_linear, [Spec((3, 4, 8)), STACK, INDICES], {}, r"indices of \[3, 2\]"),
        (ops.expert_linear, [X, STACK, Spec((3, 2))], {}, "must be int32"),
        (ops.expert_linear, [X, STACK, INDICES], {"sigmoid_scores": True}, "there are no scores"),
        (ops.expert_glu, [X, STACK, Spec((4, 6, 8)), INDICES], {}, "up has 4 of 6"),
        (ops.expert_glu, [X, STACK, Spec((4, 5, 8), "float16"), INDICES], {}, "one type"),
    ],
)
def test_bad_arguments_are_named(one_engine, op, arguments, options, message):
    with pytest.raises(lp.LapilliError, match=f"{op.__name__}: .*{message}"):
        one_engine.plan(op, *arguments, **options)


@pytest.mark.thorough
def test_one_captured_gradient_serves_every_routing(emulated):
    engine = emulated("amd-rdna3")
    quantized = lp.quantize(WEIGHT.reshape(-1, IN), "q8_0", engine=engine)
    values, recordings = quantized.dequantize().numpy().reshape(WEIGHT.shape), []

    @lp.capture
    @partial(lp.grad, argnums=(0, 1))
    def gradients(x, weight):
        recordings.append(x)
        scores, indices = ops.route(x[:, :EXPERTS], 2)
        first = ops.expert_linear(x, quantized, indices, scores=scores, num_experts=EXPERTS)
        return (first * ops.expert_linear(x, weight, indices, scores=scores)).sum()

    for x in inputs(6)[0].reshape(2, 3, IN):
        rows, weight = (torch.tensor(array).double().requires_grad_() for array in (x, WEIGHT))
        scores, indices = oracles.route(rows[:, :EXPERTS], 2)
        first = oracles.linear(rows, torch.tensor(values).double(), indices, scores=scores)
        (first * oracles.linear(rows, weight, indices, scores=scores)).sum().backward()
        dx, dweight = gradients(engine.matrix(x), engine.matrix(WEIGHT))
        np.testing.assert_allclose(dx.numpy(), rows.grad, atol=1e-3)
        np.testing.assert_allclose(dweight.numpy(), weight.grad, atol=1e-4)
    assert len(recordings) == 1


def weight_gradient(engine, x, indices):
    """Return the gradient for a result's gradient that is the start of x, and the exact one."""
    exact = np.zeros(WEIGHT.shape)
    np.add.at(exact, indices % EXPERTS, (x[:, :OUT, None] * x[:, None].astype(float))[:, None])
    rows = engine.matrix(x)
    dweight = expert_weight_gradient(rows[:, :OUT], rows, engine.matrix(indices), EXPERTS)
    return dweight.numpy(), exact


def test_a_weights_gradient_sums_more_pairs_than_one_dispatch_takes(one_engine):
    x, indices = inputs(4200)
    indices[:, 0] = indices[:4100, 1] = 3  # one expert has all the pairs of the first dispatch
    np.testing.assert_allclose(*weight_gradient(one_engine, x, indices), rtol=1e-4, atol=0.01)


def test_a_weights_gradient_that_no_binding_can_reach_is_taken_in_ranges():
    card = CARD["amd-rdna3"]
    card = replace(card, limits=replace(card.limits, storage_range=WEIGHT.nbytes // 2 - 1024))
    with lp.Engine(cards.emulate(card)) as engine:
        np.testing.assert_allclose(*weight_gradient(engine, *inputs(12)), atol=1e-5)


def test_a_weights_gradient_reports_an_index_out_of_range(anywhere):
    x, indices = inputs(3)
    indices[1, 1] = -1
    with pytest.raises(lp.OutOfRangeError, match=r"the index -1 .* 6 experts"):
        weight_gradient(anywhere, x, indices)


def test_a_plan_takes_stacks_of_two_axes(one_engine):
    x, indices = inputs(3)
    bias = np.arange(EXPERTS * OUT, dtype=np.float32)
    arrays = x, WEIGHT.reshape(-1, IN), indices, bias
    specs = (Spec(array.shape, array.dtype) for array in arrays)
    plan = one_engine.plan(ops.expert_linear, *specs, num_experts=EXPERTS)
    wanted = expected(x, indices) + bias.reshape(EXPERTS, OUT)[indices]
    np.testing.assert_allclose(plan.run(*map(one_engine.matrix, arrays)).numpy(), wanted, atol=1e-4)

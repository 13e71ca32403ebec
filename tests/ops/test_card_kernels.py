"""What the cards' kernels do beyond the case table: skipped blocks, NaN and rounded inputs."""

import numpy as np
import pytest

from lapilli import ops
from lapilli.conformance import runner
from lapilli.engine.contract import excess
from lapilli.engine.lowering.target import Target
from lapilli.ops.attention import tiles as attention_tiles
from lapilli.ops.case import Case, Input
from tests import glslang
from tests.engine.profiles import CARD


def half(*shape, **keywords):
    return Input(shape, "float16", **keywords)


@pytest.fixture
def card(emulated, dtype):
    if dtype == "float16" and "cooperative_matrix" in glslang.missing_features():
        glslang.skip_if_any(["attention/cooperative"])
    return emulated("amd-rdna3")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("queries", [1, 20])
def test_keys_that_the_mask_hides_in_whole_blocks_are_never_read(card, dtype, queries):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((2, n, 16)) for n in (queries, 400, 400))
    keep = np.arange(400) < 100
    wanted = ops.attention(*(card.matrix(x, dtype) for x in (q, k[:, :100], v[:, :100])))
    v[:, 128:] = np.nan
    with card.record() as trace:
        y = ops.attention(*(card.matrix(x, dtype) for x in (q, k, v)), card.matrix(keep))
    np.testing.assert_allclose(y.numpy(), wanted.numpy(), atol=2e-3 if dtype == "float16" else 1e-6)
    assert trace.check().ok


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("queries", [3, 20])
def test_a_score_that_is_no_number_spoils_its_own_query_alone(card, dtype, queries):
    q, k = np.ones((queries, 16)), np.ones((64, 16))
    q[0, 3], q[1, 3] = np.nan, np.inf
    y = ops.attention(*(card.matrix(x, dtype) for x in (q, k, k))).numpy()
    assert np.isnan(y[:2]).all()
    np.testing.assert_allclose(y[2:], 1, rtol=1e-3)


def test_the_heads_that_share_a_key_head_are_one_workgroups_rows():
    case = Case("attention", half(1, 32, 1, 128), *[half(1, 4, 4096, 128)] * 2)
    recipe = next(runner.recipes(runner.request_of(None, case), Target.of(CARD["amd-rdna3"])))
    decode, _ = recipe.dispatches
    assert decode.variant.kernel is attention_tiles.DECODE
    assert decode.workgroups == (4 * 4096 // 128, 1, 1)


@pytest.mark.parametrize("asked", [False, True])
def test_float32_is_rounded_only_where_the_caller_asks(asked):
    case = Case("linear", Input((64, 64)), half(64, 64), round_inputs=asked)
    recipes = runner.recipes(runner.request_of(None, case), Target.of(CARD["amd-rdna3"]))
    declared = {tuple(recipe.arithmetic) for recipe in recipes}
    assert declared == ({(), ("matrix_units", "rounded")} if asked else {()})


def test_the_bound_of_a_rounded_product_is_no_wider_than_its_rounding():
    random = np.random.default_rng(0)
    x, weight = (
        random.standard_normal((8, 64), np.float32),
        random.standard_normal((8, 64)).astype("float16"),
    )

    def worst(dtype, **arithmetic):
        contract = runner.request_of(None, Case("linear", half(8, 64), half(8, 64))).op.contract
        (expected,) = contract.expect([x, weight, None], {"activation": None}, arithmetic)
        y = x.astype(dtype).astype(np.float32) @ weight.astype(np.float32).T
        return excess(y, expected).max()

    assert worst("float16", rounded="float16") <= 1 < worst("float16", matrix_units="float16")
    assert worst("bfloat16", rounded="float16") > 1

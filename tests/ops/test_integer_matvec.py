"""The quantised matrix-vector kernel with integer dot products, on emulated cards."""

import numpy as np
import pytest

from lapilli import ops
from lapilli.conformance import model_calls
from lapilli.engine.bindings.emulated.binding import emulator_of
from lapilli.engine.bindings.emulated.traffic import SECTOR
from lapilli.ops.case import Input
from lapilli.ops.quantized import cases
from lapilli.ops.quantized.formats import FORMATS
from tests import glslang
from tests.ops.lowerings import MAIN_CARDS, recipes_for
from tests.ops.oracles.quantized import dequantized


@pytest.fixture
def card(emulated):
    glslang.skip_if_any({"integer_dot"} & set(glslang.missing_features()))
    return emulated(MAIN_CARDS[0])


def product(engine, format, x, n):
    """Return the product with a random weight, and that weight's values."""
    blocks = FORMATS[format].random_blocks(n, x.shape[1]).reshape(n, -1)
    weight = engine.quantized(blocks, format, (n, x.shape[1]))
    y = ops.linear(engine.matrix(x, "float32"), weight, round_inputs=True)
    return y.numpy(), dequantized(blocks, format)


def exact_in_8_bits(m, k):
    """Return rows that rounding leaves as they are, with a scale of its own for each group."""
    random = np.random.default_rng(0)
    quants = random.integers(-127, 128, (m, k // 32, 32))
    quants[..., 5] = 127
    return (quants * random.uniform(0.5, 2, (m, k // 32, 1))).reshape(m, k)


@pytest.mark.parametrize(
    ("format", "m", "k"),
    [
        *((name, 2, 1280) for name in ("q4_0", "q4_k", "q5_k", "q6_k", "q8_0", "mxfp4", "q2_k")),
        ("q4_k", 7, 4096),
    ],
)
def test_only_the_rounding_of_x_is_lost(card, format, m, k):
    x = exact_in_8_bits(m, k)
    y, weight = product(card, format, x, 6)
    expected = x @ weight.T
    np.testing.assert_allclose(y, expected, atol=2e-5 * np.abs(expected).max())


def test_an_element_that_is_not_finite_spoils_its_own_row_alone(card):
    x = exact_in_8_bits(4, 64)
    x[0, 3], x[1, 40], x[2] = np.nan, -np.inf, 0
    y, weight = product(card, "q4_0", x, 4)
    assert not np.isfinite(y[:2]).any()
    np.testing.assert_allclose(y[2:], x[2:] @ weight.T, rtol=1e-4)


@pytest.mark.parametrize(("format", "least"), [("q4_0", 1), ("q8_0", 1), ("q4_k", 0.8)])
def test_loads_fill_their_sectors_and_shared_memory_has_no_conflicts(card, format, least):
    """Q4_K's blocks are four sectors and a half long."""
    with emulator_of(card.core.runtime.binding).sampling_traffic() as samples:
        product(card, format, exact_in_8_bits(1, 2048), 64)
    (sample,) = samples
    used = {
        sample.source.name(memory): cost.distinct_bytes / (SECTOR * cost.sectors)
        for (memory, _), cost in sample.traffic.buffers.items()
    }
    assert used["a"] == 1
    assert used["b"] >= least
    assert {cost.passes / cost.phases for cost in sample.traffic.shared.values()} == {1}


@pytest.mark.parametrize(
    ("m", "k", "n", "dispatches"),
    [(1, 14336, 4096, 1), (2, 4096, 4096, 1), (8, 4096, 4096, 2), (1, 4096, 128256, 2)],
)
@pytest.mark.parametrize("name", MAIN_CARDS)
def test_workgroups_round_x_themselves_only_where_that_is_cheap(name, m, k, n, dispatches):
    recipe = next(recipes_for(name, model_calls.quantized("q4_k", m, k, n)))
    assert len(recipe.dispatches) == dispatches
    assert dict(recipe.arithmetic) == {"integer_dots": 8}


def test_x_is_rounded_only_where_the_caller_asks():
    case = cases.linear("q4_0", Input((1, 64)), cases.words("q4_0", 4, 64))
    assert not any(recipe.arithmetic for recipe in recipes_for(MAIN_CARDS[0], case))

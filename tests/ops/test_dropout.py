"""Dropout's generator and its seeds."""

import numpy as np
import pytest

from lapilli import ops
from lapilli.ops.elementwise.philox import philox

# Counter, key and result, from the known answers that Philox's authors publish with Random123.
KNOWN = [
    ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([2**32 - 1] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        0x299F31D0_A4093822,
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.fixture
def ones(one_engine):
    return one_engine.matrix(np.ones((256, 256), np.float32))


@pytest.mark.parametrize(("counter", "key", "words"), KNOWN)
def test_the_reference_generator_is_philox(counter, key, words):
    assert philox(np.array([counter]), key).tolist() == [words]


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_a_share_of_p_is_dropped_and_the_rest_scaled(ones, p):
    y = ops.dropout(ones, p, seed=5).numpy()
    assert abs((y == 0).mean() - p) < 4 * np.sqrt(p * (1 - p) / y.size)
    np.testing.assert_allclose(y[y != 0], 1 / (1 - p), rtol=1e-7)


def test_the_mask_depends_on_the_seed_and_the_index_alone(ones):
    def mask(x, seed):
        return ops.dropout(x, 0.5, seed=seed).numpy().ravel() != 0

    for x in (ones, ones.T, ones.reshape(-1), ones.astype("float16")):
        np.testing.assert_array_equal(mask(x, 1), mask(ones, 1))
    for seed in (2, 1 + 2**32):
        assert 0.48 < (mask(ones, seed) == mask(ones, 1)).mean() < 0.52


def test_each_call_without_a_seed_draws_one_and_records_it(one_engine, ones):
    with one_engine.record(values="none") as trace:
        first, second = ops.dropout(ones, 0.5).numpy(), ops.dropout(ones, 0.5).numpy()
    assert (first != second).any()
    seed = trace.ops[1].attributes["seed"]
    np.testing.assert_array_equal(ops.dropout(ones, 0.5, seed=seed).numpy(), second)


@pytest.mark.parametrize(("p", "training"), [(0, True), (0.5, False), (1, False)])
def test_with_nothing_to_drop_the_result_is_a_copy(ones, p, training):
    y = ops.dropout(ones, p, training=training)
    ones.assign(np.float32(7))
    np.testing.assert_array_equal(y.numpy(), 1)

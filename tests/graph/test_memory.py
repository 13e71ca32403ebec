"""Blocks that live together never share bytes, and programs share one arena."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lapilli as lp
from lapilli import ops
from lapilli.engine.bindings.device import Device, Limits
from lapilli.engine.lowering.target import Target
from lapilli.graph import memory
from lapilli.graph.graph import Block
from lapilli.graph.program import footprints

MEBIBYTE = 2**20
LIVES = st.lists(
    st.tuples(st.integers(1, 3000), st.integers(0, 12), st.integers(0, 5)), max_size=25
)


def device(*features, **limits):
    return Target.of(Device(0, "card", "", "discrete", "", Limits(**limits), frozenset(features)))


@pytest.mark.parametrize(
    "card",
    [device(), device("buffer_offsets"), device("buffer_offsets", allocation_bytes=4096)],
    ids=["whole buffers", "offsets", "small allocations"],
)
@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(drawn=LIVES)
def test_a_plan_keeps_live_blocks_apart_and_within_the_limits(card, drawn):
    lives = {Block(size): (first, first + length) for size, first, length in drawn}
    places, sizes = memory.plan(lives, card)
    for block, (buffer, offset, size) in places.items():
        assert block.nbytes <= size
        assert offset + size <= sizes[buffer] <= card.largest_buffer
        assert offset % 256 == 0 if card.features else offset == 0
    for a, b in itertools.combinations(lives, 2):
        if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]:
            low, high = sorted([places[a], places[b]])
            assert low.buffer != high.buffer or low.offset + low.size <= high.offset
    assert sum(sizes) >= memory.largest_live_set(lives)


def test_the_largest_live_set_counts_a_block_from_its_first_use_to_its_last():
    a, b, c, weight = Block(100), Block(20), Block(90), Block(1000, storage=object())
    assert memory.largest_live_set(memory.lives([[a], [a, b, weight], [b, c], [c]])) == 120


def softmaxes(x):
    for _ in range(10):
        x = ops.softmax(x)
    return x


def test_a_long_chain_takes_two_blocks(binding):
    with lp.Engine(binding=binding) as engine:
        fast = lp.capture(softmaxes)
        fast(engine.zeros((1024, 256)))
        (footprint,) = footprints(engine)
        assert footprint.arena == footprint.live == 2 * MEBIBYTE
        assert engine.memory().peak_bytes == 4 * MEBIBYTE  # with the argument and the result


def test_programs_share_their_memory_and_give_it_back(binding):
    with lp.Engine(binding=binding) as engine:
        small, large = lp.capture(softmaxes), lp.capture(softmaxes)

        def held_after(function, rows):
            np.testing.assert_allclose(function(engine.zeros((rows, 256))).numpy(), 1 / 256, 1e-5)
            return engine.memory().live_bytes

        alone = held_after(small, 64)
        assert [held_after(large, rows) for rows in (1024, 768, 512)] == [2 * MEBIBYTE] * 3
        assert held_after(small, 64) == 2 * MEBIBYTE
        del large
        assert held_after(small, 64) == alone
        del small
        assert engine.memory().live_bytes == 0


def test_an_arena_may_pass_the_storage_range():
    array = np.arange(3001, dtype=np.float32)
    with lp.Engine(binding="direct") as engine:
        limits = dataclasses.replace(engine.device.limits, storage_range=4096)
        engine.core.planner.pose(Target.of(dataclasses.replace(engine.device, limits=limits)))
        y = lp.capture(lambda x: ops.concat([x * 2 + 1, x]))(engine.matrix(array)).numpy()
    np.testing.assert_array_equal(y, np.concatenate([array * 2 + 1, array]))

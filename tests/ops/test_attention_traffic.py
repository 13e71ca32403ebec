"""How the attention kernels use an emulated card's memory, in their first and last workgroups."""

import numpy as np
import pytest

from lapilli import ops
from lapilli.bench import workloads
from lapilli.engine.bindings.emulated.binding import emulator_of
from lapilli.engine.bindings.emulated.traffic import SECTOR
from tests import glslang


def sampled(engine, work):
    with emulator_of(engine.core.runtime.binding).sampling_traffic() as samples:
        work()
    return samples


def reads(sample):
    """Return what the reads of each buffer cost, by its name."""
    costs = sample.traffic.buffers.items()
    return {sample.source.name(memory): cost for (memory, kind), cost in costs if kind == "read"}


def check_coalesced_and_free_of_conflicts(sample, cache):
    for name in ("k",) if cache == "q8_0" else ("k", "v"):  # q8_0 is all read through k
        cost = reads(sample)[name]
        assert cost.cache_lines <= 4 * cost.requests  # 32 lanes of 16 bytes fill four
        # A request for q8_0's scales uses a part of its sectors.
        assert cost.distinct_bytes >= (0.8 if cache == "q8_0" else 1) * SECTOR * cost.sectors
    passes = {cost.passes / cost.phases for cost in sample.traffic.shared.values()}
    assert passes == {1}


@pytest.mark.parametrize(
    ("cache", "queries"), [("plain", 1), ("float16", 1), ("q8_0", 1), ("float16", 8)]
)
def test_decoding_is_coalesced_and_free_of_bank_conflicts(emulated, cache, queries):
    engine = emulated("nvidia-ampere")
    if cache == "plain":
        workload = workloads.attention("float16", (1, 32, 1, 128), (1, 8, 128, 128))
    else:
        workload = workloads.paged(cache, queries, 128, 128)
    (sample,) = sampled(engine, workload.prepare(engine)[0])
    assert sample.origin.kernel == "attention/decode"
    check_coalesced_and_free_of_conflicts(sample, cache)


@pytest.mark.parametrize("cache", ["float16", "q8_0"])
def test_a_prompt_on_matrix_hardware_is_coalesced_and_free_of_bank_conflicts(emulated, cache):
    if "cooperative_matrix" in glslang.missing_features():
        glslang.skip_if_any(["attention/cooperative"])
    engine = emulated("nvidia-ampere")
    (sample,) = sampled(engine, workloads.paged(cache, 64, 64, 64).prepare(engine)[0])
    assert sample.origin.kernel == "attention/cooperative"
    check_coalesced_and_free_of_conflicts(sample, cache)


def attend_to_a_cache(engine, q_shape, keys, capacity):
    """Return the samples of attention and of its merge, for a cache that is partly full."""
    q, cache = (engine.matrix(np.ones(shape, np.float32)) for shape in (q_shape, (capacity, 8)))
    lengths = engine.matrix(np.int32([keys]))
    return sampled(engine, lambda: ops.attention(q, cache, cache, key_lengths=lengths))


def test_the_merge_reads_only_the_splits_that_hold_keys(emulated):
    def bytes_read(keys):
        _, merge = attend_to_a_cache(emulated("nvidia-ampere"), (1, 8), keys, 768)
        return reads(merge)["partial"].asked_bytes

    # Each of two invocations reads the count, and then an output and the statistics of each split.
    assert [bytes_read(keys) for keys in (64, 65, 768)] == [32 * (1 + 2 * n) for n in (1, 2, 6)]


def test_a_prompt_that_fills_the_card_is_not_split_by_the_caches_capacity(emulated):
    attention, _ = attend_to_a_cache(emulated("amd-apu"), (16, 16, 8), 256, 40_000)
    # The first workgroup takes all the keys, and the last, of a later split, loads nothing.
    assert reads(attention)["k"].asked_bytes == 256 * 8 * 4
    assert reads(attention)["q"].asked_bytes == 16 * 8 * 4

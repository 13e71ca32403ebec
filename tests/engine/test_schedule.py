"""Hazards, batches and the length of submissions."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lapilli as lp
from lapilli.engine.bindings.protocol import BoundDispatch, Buffer, Region
from lapilli.engine.lowering import target
from lapilli.engine.runtime import schedule

BUFFERS = [Buffer(8, None), Buffer(8, None)]
REGIONS = st.builds(Region, st.sampled_from(BUFFERS), st.integers(0, 4), st.integers(1, 4))
ACCESSES = st.lists(st.tuples(REGIONS, st.booleans()), min_size=1, max_size=3)
QUICK = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def touched(dispatch, *, only_writes):
    return {
        (buffer, byte)
        for (buffer, start, size), writes in zip(dispatch.regions, dispatch.writes, strict=True)
        for byte in range(start, start + size)
        if writes or not only_writes
    }


def conflict(*pair):
    return any(
        touched(a, only_writes=True) & touched(b, only_writes=False)
        for a, b in itertools.permutations(pair)
    )


@QUICK
@given(st.lists(ACCESSES, max_size=10))
def test_each_dispatch_runs_just_after_the_last_that_it_conflicts_with(program):
    dispatches = [
        BoundDispatch(index, *zip(*accesses, strict=True), b"", (1, 1, 1))
        for index, accesses in enumerate(program)
    ]
    stages = schedule.stages(dispatches)
    assert sorted(c.pipeline for stage in stages for c in stage) == list(range(len(dispatches)))
    levels = {c.pipeline: level for level, stage in enumerate(stages) for c in stage}
    for index, dispatch in enumerate(dispatches):
        earlier = [levels[c.pipeline] for c in dispatches[:index] if conflict(c, dispatch)]
        assert levels[index] == max(earlier, default=-1) + 1


@QUICK
@given(st.lists(st.integers(0, 15)))
def test_runs_keep_order_and_budget(costs):
    runs = [costs[run] for run in schedule.runs(costs, 10)]
    assert list(itertools.chain(*runs)) == costs
    assert all(len(run) == 1 or sum(run) <= 10 for run in runs)
    assert all(sum(run) + later[0] > 10 for run, later in itertools.pairwise(runs))


@pytest.mark.parametrize(("chained", "on_kompute"), [(False, 1), (True, 10)])
def test_only_a_read_submits_and_only_hazards_split(engine, chained, on_kompute):
    results = [engine.matrix([0.0])]
    engine.synchronize()
    before = engine._runtime.binding.submissions
    for _ in range(10):
        results.append(results[-1 if chained else 0] + 1)
    assert engine._runtime.binding.submissions == before
    engine.synchronize()
    made = engine._runtime.binding.submissions - before
    assert made == (on_kompute if engine.binding == "kompute" else 1)
    assert results[-1].numpy() == (10 if chained else 1)


def test_a_long_op_is_cut_into_short_submissions(binding, monkeypatch):
    monkeypatch.setattr(target, "_SIZES", {})
    monkeypatch.setattr(target, "_OTHER_SIZE", (2, 1e7))
    values = np.arange(1_000_000, dtype=np.float32)
    with lp.Engine(binding=binding) as engine:
        x = engine.matrix(values)
        before = engine._runtime.binding.submissions
        y = x + 1
        assert engine._runtime.binding.submissions >= before + 4
        assert np.array_equal(y.numpy(), values + 1)


def test_a_random_program_of_views_and_writes_gives_numpys_result(engine):
    random = np.random.default_rng(0)
    arrays = [random.integers(-9, 9, 64).astype(np.int32) for _ in range(4)]
    matrices = [engine.matrix(array) for array in arrays]
    for _ in range(300):
        a, b, c = random.integers(4, size=3)
        first, second = (slice(start, start + 32) for start in 4 * random.integers(8, size=2))
        match random.integers(4):
            case 0:
                arrays[a], matrices[a] = arrays[b] + arrays[c], matrices[b] + matrices[c]
            case 1:
                arrays[a][first] = arrays[b][second].copy()
                matrices[a][first].assign(matrices[b][second])
            case 2:
                arrays[a][first] = random.integers(-9, 9, 32)
                matrices[a][first].assign(arrays[a][first])
            case 3 if a == b == c:
                assert np.array_equal(matrices[a].numpy(), arrays[a])
    assert np.array_equal([matrix.numpy() for matrix in matrices], arrays)

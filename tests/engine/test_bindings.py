"""Barriers, transfers, windows, timestamps and the pipeline cache."""

import os
import threading

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.engine.bindings.direct.memory import Slab
from lapilli.engine.bindings.direct.pipelines import Pipelines
from lapilli.engine.call import layouts
from lapilli.engine.runtime import schedule
from lapilli.ops.elementwise.functions import FUNCTIONS
from tests.conftest import VALIDATING
from tests.engine.fault_layer import DISCRETE


@pytest.mark.skipif(not VALIDATING, reason="LAPILLI_TEST_VALIDATION=0")
def test_the_validation_layer_catches_a_missing_barrier(binding, monkeypatch, capfd):
    with lp.Engine(binding=binding) as engine:
        x = engine.matrix([1.0])
        (x + 1 + 1).numpy()
        assert capfd.readouterr().out == ""
        monkeypatch.setattr(schedule, "stages", lambda commands: [list(commands)])
        (x + 1 + 1).numpy()
    assert "SYNC-HAZARD-READ-AFTER-WRITE" in capfd.readouterr().out


def test_results_do_not_depend_on_the_subgroup_size(engine):
    size = engine.device.limits.subgroup_size
    assert size == int(os.environ.get("LAPILLI_TEST_SUBGROUP", size))  # the matrix got its way
    product = engine.matrix(np.ones((65, 128))) @ engine.matrix(np.ones((128, 45)))
    assert (product.numpy() == 128).all()
    assert np.allclose(ops.softmax(engine.zeros((1, 1000))).numpy(), 0.001, rtol=1e-6, atol=0)


def round_trips(engine, large):
    small = np.arange(1001, dtype=np.float32)
    x = engine.matrix(small)
    assert np.array_equal((x + 1)[3:].numpy(), small[3:] + 1)
    for dtype in (np.float16, np.bool_):  # reads that start and end inside a word
        assert np.array_equal(engine.matrix(small, dtype)[3:-3].numpy(), small.astype(dtype)[3:-3])
    queued = [engine.matrix(small + step) + 1 for step in range(80)]
    assert [float(matrix[0]) for matrix in queued] == list(range(1, 81))
    values = np.arange(large, dtype=np.int32)
    assert np.array_equal(engine.matrix(values)[1:].numpy(), values[1:])


def test_staging_and_flushing_can_be_forced(binding, monkeypatch):
    monkeypatch.setenv("LAPILLI_DISABLE", "unified_memory,coherent_memory")
    with lp.Engine(binding=binding) as engine:
        assert "unified_memory" not in engine.device.features
        before = engine._runtime.binding.submissions
        engine.matrix([1.0])
        assert engine._runtime.binding.submissions == before + 1
        round_trips(engine, 9_000_001)  # more than either binding's staging buffer


@pytest.mark.parametrize("kind", [0, DISCRETE], ids=["mapped", "staged"])
def test_memory_that_is_not_coherent_is_flushed_and_invalidated(layer, kind):
    layer.incoherent, layer.device_type = True, kind
    with lp.Engine(binding="direct") as engine:
        assert ("unified_memory" in engine.device.features) == (kind != DISCRETE)
        round_trips(engine, 100_001)


def test_a_buffer_is_not_destroyed_under_its_upload(monkeypatch):
    monkeypatch.setenv("LAPILLI_DISABLE", "unified_memory")
    monkeypatch.setenv("LAPILLI_MEMORY_LIMIT", "1")
    with lp.Engine(binding="direct") as engine:
        engine.matrix(np.ones(200_000, np.float32))
        assert engine.matrix(np.ones(100_000, np.float32)).numpy().all()


def test_a_block_joins_its_holes_in_any_order():
    random = np.random.default_rng(0)
    block, taken = Slab(None, 4096, None, None, [(0, 4096)]), {}
    for _ in range(2000):
        size, alignment = int(random.integers(1, 600)), 1 << int(random.integers(7))
        start = block.carve(size, alignment)
        if start is not None:
            assert start % alignment == 0
            assert start + size <= block.size
            assert all(end <= start or start + size <= low for low, end in taken.items())
            taken[start] = start + size
        elif taken:
            start = int(random.choice(list(taken)))
            block.give_back(start, taken.pop(start))
    for start, end in taken.items():
        block.give_back(start, end)
    assert block.holes == [(0, 4096)]


def test_matrices_past_the_storage_range_are_bound_in_pieces(layer):
    layer.storage_range = 2**16
    values = np.random.default_rng(0).integers(-3, 4, (1030, 64)).astype(np.float32)
    with lp.Engine(binding="direct") as engine:
        large = engine.matrix(values)
        assert np.array_equal((large + large[-1]).numpy(), values + values[-1])
        assert np.array_equal(ops.linear(large[-3:], large).numpy(), values[-3:] @ values.T)
        rows = [1029, 0, 600]
        assert np.array_equal(ops.embedding(engine.matrix(rows), large).numpy(), values[rows])
        large[::-1, 3].assign(np.arange(1030))
        assert np.array_equal(large.numpy()[::-1, 3], np.arange(1030))


def test_without_offsets_the_storage_range_is_a_limit_that_names_the_way_out(layer, monkeypatch):
    layer.storage_range = 2**16
    monkeypatch.setenv("LAPILLI_DISABLE", "buffer_offsets")
    with lp.Engine(binding="direct") as engine:
        assert engine.zeros(2**14).numpy().size == 2**14
        with pytest.raises(lp.LimitError, match=r"storage-buffer range of 65536.*split it"):
            engine.zeros(2**14 + 1)
        with pytest.raises(lp.LimitError, match="add: the result"):
            engine.zeros((200, 1)) + engine.zeros(200)


def timings_of(engine, x):
    runtime, timings = engine._runtime, []
    recipe = engine.core.planner.recipe(FUNCTIONS["add"].op, layouts([x, x]), {})
    for _ in range(2):
        runtime.launch(recipe, [x.storage] * 3, {}, timings=timings)
    engine.synchronize()
    return timings


def test_dispatches_are_timed_in_order(engine):
    first, second = timings_of(engine, engine.zeros(100_000))
    assert first.start < first.end <= second.start < second.end


def test_without_timestamps_work_still_runs(monkeypatch):
    monkeypatch.setenv("LAPILLI_DISABLE", "timestamps")
    with lp.Engine(binding="direct") as engine:
        x = engine.matrix([1.0])
        assert [timing.start for timing in timings_of(engine, x)] == [None, None]
        assert x.numpy() == 4


def test_a_programs_pipelines_are_built_by_other_threads_and_stored_before_the_engine_closes(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("LAPILLI_CACHE_DIR", str(tmp_path))
    builders, build = [], Pipelines.build

    def noting(self, source):
        builders.append(threading.current_thread())
        return build(self, source)

    with lp.Engine(binding="direct") as engine:
        x = engine.matrix([[1.0, -2.0]])
        monkeypatch.setattr(Pipelines, "build", noting)
        y = lp.capture(lambda x: lp.ops.softmax(x * 0).cumsum(1))(x)
        assert y.numpy().tolist() == [[0.5, 1.0]]
        assert len(builders) >= 3
        assert threading.current_thread() not in builders[:3]
        assert len(list((tmp_path / "pipelines").iterdir())) == 1


def test_the_pipeline_cache_is_stored_reused_and_not_trusted(layer, tmp_path, monkeypatch):
    monkeypatch.setenv("LAPILLI_CACHE_DIR", str(tmp_path))

    def bytes_given():
        with lp.Engine(binding="direct") as engine:
            assert engine.zeros(1).numpy() == 0
        return layer.cache_bytes_given

    assert bytes_given() == 0
    assert bytes_given() >= 32  # the size of the header
    (file,) = (tmp_path / "pipelines").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert bytes_given() == 0

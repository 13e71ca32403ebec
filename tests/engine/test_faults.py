"""Faults injected below the binding, by a Vulkan layer."""

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from tests.conftest import require
from tests.engine.fault_layer import DISCRETE, INTEGRATED

MIB = 2**20


def mebibytes(engine, count):
    return engine.empty(count * MIB // 4)


def fill_up(engine, held):
    for _ in range(5000):
        held.append(mebibytes(engine, 1))


def test_a_full_device_raises_and_the_engine_goes_on(layer, binding):
    layer.heap_bytes = 40 * MIB
    with lp.Engine(binding=binding) as engine:
        kept, held = engine.matrix([1.0, 2.0]) + 1, []
        with pytest.raises(lp.OutOfMemoryError, match=r"empty: out of memory.*device offers"):
            fill_up(engine, held)
        assert len(held) >= 32
        with pytest.raises(MemoryError, match="add: out of memory"):
            held[0] + 1
        assert kept.numpy().tolist() == [2, 3]
        held.clear()
        large = mebibytes(engine, 30)  # fits only when the pool has given its small buffers back
        large[-2:].assign(kept)
        assert large[-2:].numpy().tolist() == [2, 3]


def test_engines_share_the_devices_budget(layer, binding):
    layer.heap_bytes = 100 * MIB
    with lp.Engine(binding=binding) as second:
        with lp.Engine(binding=binding) as first:
            held = mebibytes(first, 20), mebibytes(first, 8)
            with pytest.raises(lp.OutOfMemoryError, match="device offers"):
                mebibytes(second, 64)
        assert mebibytes(second, 24).size == 3 * held[1].size


@pytest.mark.parametrize("carve_out", [8, 80])
def test_an_integrated_gpu_with_a_small_heap_goes_on_in_host_memory(layer, binding, carve_out):
    layer.device_type, layer.carve_out = INTEGRATED, carve_out * MIB
    with lp.Engine(binding=binding) as engine:
        held = [engine.matrix(np.full(2 * MIB, value, np.float32)) for value in range(14)]
        assert [float(x[-1] + held[1][0]) for x in held] == list(range(1, 15))
        assert (layer.local_bytes > 0) == (binding == "direct" and carve_out == 80)


def test_kompute_keeps_a_bounded_number_of_pipelines(layer, monkeypatch):
    require("kompute")
    monkeypatch.setattr("lapilli.engine.bindings.kompute.binding._SOFTWARE_ALGORITHMS", 40)
    with lp.Engine(binding="kompute") as engine:
        parts = [engine.matrix([float(value)]) for value in range(200)]
        engine.zeros(200).numpy()
        before, join = layer.objects, lp.capture(ops.concat)
        assert ops.concat(parts).numpy().tolist() == list(range(200))
        assert layer.objects - before < 41 * 7  # an algorithm is six Vulkan objects
        assert [join(parts[:50]).numpy().tolist() for _ in range(2)] == [list(range(50))] * 2


def test_the_pool_gives_back_when_the_driver_refuses(layer):
    layer.room_bytes = 40 * MIB  # far less than the heap, as when another program holds the rest
    with lp.Engine(binding="direct") as engine:
        kept = engine.matrix([1.0, 2.0])
        mebibytes(engine, 30)
        assert engine.memory().pooled_bytes == 30 * MIB
        held = mebibytes(engine, 20)
        assert engine.memory().pooled_bytes == 0
        with pytest.raises(lp.OutOfMemoryError, match=r"add: .*VK_ERROR_OUT_OF_DEVICE_MEMORY"):
            held + 1
        assert (kept + 1).numpy().tolist() == [2, 3]


def test_an_engine_that_has_no_room_to_open_leaves_nothing(layer):
    layer.room_bytes = 1
    with pytest.raises(lp.OutOfMemoryError):
        lp.Engine(binding="direct")


def test_the_limit_on_allocations_is_kept(layer, binding):
    layer.allocations = 80
    with lp.Engine(binding=binding) as engine:
        before, held = layer.allocated_bytes, []
        if binding == "direct":
            held = [engine.empty(4) for _ in range(200)]
            assert layer.allocated_bytes == before
        else:
            with pytest.raises(lp.OutOfMemoryError, match=r"80 allocations.*binding='direct'"):
                fill_up(engine, held)
        held.clear()
        assert (engine.matrix([1.0]) + 1).numpy() == 2


def test_a_submission_that_finds_no_memory_is_made_again(layer):
    with lp.Engine(binding="direct") as engine:
        x = engine.matrix([1.0])
        x.assign(x + 1)
        layer.failing_submits = 1
        with pytest.raises(lp.OutOfMemoryError, match="submit"):
            x.numpy()
        assert x.numpy() == 2


def test_a_pipeline_that_finds_no_memory_is_built_again(layer):
    with lp.Engine(binding="direct") as engine:
        x = engine.matrix([1.0])
        layer.failing_pipelines = 1
        with pytest.raises(lp.OutOfMemoryError, match="pipeline"):
            x + 1
        assert (x + 1).numpy() == 2


def test_a_lost_device_names_the_ops_in_flight_and_a_new_engine_works(layer, binding):
    with lp.Engine(binding=binding) as engine:
        x = engine.matrix([1.0, -2.0])
        (x * 2).numpy()
        y = ops.relu(x + 1)
        layer.lose_at = 1
        with pytest.raises(lp.DeviceError, match=r"device was lost.*in flight were: add, relu\."):
            y.numpy()
        for use in (x.numpy, lambda: x + 1, lambda: engine.matrix([1]), engine.synchronize):
            with pytest.raises(lp.DeviceError, match="make a new Engine"):
                use()
        with lp.Engine(binding=binding) as another:
            assert (another.matrix([1.0]) + 1).numpy() == 2


@pytest.mark.parametrize("submission", [1, 2, 3])
def test_a_loss_at_any_point_of_a_staged_round_trip_is_seen(layer, binding, submission):
    layer.device_type = DISCRETE
    with lp.Engine(binding=binding) as engine:
        layer.lose_at = submission
        with pytest.raises(lp.DeviceError, match="device was lost"):
            (engine.matrix(np.ones(4)) + 1).numpy()
        with pytest.raises(lp.DeviceError, match="make a new Engine"):
            engine.zeros(1)


def test_the_default_engine_is_made_anew_after_a_loss(layer, monkeypatch):
    monkeypatch.setattr("lapilli.engine.engine._default", None)
    with lp.default_engine() as lost:
        assert lp.default_engine() is lost
        layer.lose_at = 1
        with pytest.raises(lp.DeviceError):
            lost.zeros(1).numpy()
        with lp.default_engine() as engine:
            assert engine.zeros(1).numpy() == 0


def test_too_few_storage_buffers_are_refused(layer, binding):
    layer.storage_buffers = 4
    with pytest.raises(lp.UnsupportedError, match=r"binds 4 storage buffers.*needs 8"):
        lp.Engine(binding=binding)

import dataclasses
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lapilli as lp
from lapilli import ops
from tests.trace import programs
from tests.trace.programs import names, random


def test_an_op_is_recorded_with_its_contract_scope_and_source(healthy):
    op = healthy.ops[programs.NORM]
    assert names(healthy) == ["linear", "layer_norm", "multiply", "add"]
    assert (op.index, op.scope, op.attributes["eps"], op.parts) == (1, "block/norm", 1e-5, ())
    assert [item.shape for item in op.inputs] == [(2, 12, 16), (16,), (16,)]
    file, line = op.source.rsplit(":", 1)
    with open(file) as source:
        assert "ops.layer_norm(" in source.readlines()[int(line) - 1]
    with pytest.raises(dataclasses.FrozenInstanceError):
        op.scope = "elsewhere"


def test_a_dispatch_names_its_buffers_and_constants(engine):
    x = engine.matrix(random(8))
    with engine.record("none") as trace:
        x * 2.0
        x * 3.0
    first, second = (op.dispatches[0] for op in trace.ops)
    assert (first.kernel, first.workgroups) == ("elementwise", (1, 1, 1))
    assert [(b.name, b.access) for b in first.buffers] == [("a", "read"), ("y", "write")]
    bits = [dispatch.push_constants["scalar1"] for dispatch in (first, second)]
    assert np.array(bits, np.uint32).view(np.float32).tolist() == [2.0, 3.0]
    assert first.specialization_constants["RANK"] == 1
    assert [op.attributes["b"] for op in trace.ops] == [2.0, 3.0]


def test_timings_are_there_when_the_block_ends(engine):
    trace = programs.recorded(engine, "none")
    assert all(dispatch.seconds > 0 for op in trace.ops for dispatch in op.dispatches)
    clock = "device" if "timestamps" in engine.device.features else "host"
    assert (trace.machines[0].device, trace.machines[0].clock) == (engine.device.name, clock)


def test_values_are_those_that_each_op_saw(engine):
    start = random(4, 4)
    x = engine.matrix(start)
    with engine.record() as trace:
        x.T + 1
        x[1:3, ::-2].assign(np.float32(7))
        y = x + 1
    assert_array_equal(trace.ops[0].inputs[0].numpy(), start.T)
    assert_array_equal(trace.ops[1].outputs[0].numpy(), np.full((2, 2), 7))
    assert_array_equal(trace.ops[2].inputs[0].numpy(), x.numpy())
    assert_array_equal(trace.ops[2].outputs[0].numpy(), y.numpy())


def test_inputs_keeps_only_what_the_ops_did_not_compute(one_engine):
    trace = programs.recorded(one_engine, "inputs")
    assert [item.has_value for item in trace.ops[3].inputs] == [False, True]
    with pytest.raises(lp.ArgumentError, match=r"no values for float32\[2, 12, 16\]"):
        trace.ops[0].outputs[0].numpy()


def test_a_trace_holds_the_ops_of_the_thread_that_records_it(engine):
    together = threading.Barrier(4)

    def work(number):
        x = engine.matrix(np.full(8, number, np.float32))
        if number == 0:  # this one is not recorded at all
            together.wait()
            return [x * 2 for _ in range(20)]
        with engine.record() as trace, engine.scope(f"thread {number}"):
            together.wait()
            for _ in range(10 * number):
                x + 1
        return trace

    with ThreadPoolExecutor(4) as pool:
        traces = list(pool.map(work, range(4)))
    for number, trace in enumerate(traces[1:], start=1):
        seen = [(op.contract.name, op.scope, op.outputs[0].numpy()[0]) for op in trace.ops]
        assert seen == [("add", f"thread {number}", number + 1)] * (10 * number)


def test_recordings_nest_and_an_op_that_raises_records_nothing(one_engine):
    x = one_engine.matrix(random(8))
    with one_engine.record("none") as outer:
        x + 1
        with one_engine.record() as inner:
            with pytest.raises(lp.ShapeError):
                x + x[:3]
            x * 2
    x - 1
    assert (names(outer), names(inner)) == (["add", "multiply"], ["multiply"])


def test_a_captured_program_is_recorded_with_the_parts_of_its_fused_ops(one_engine, reloaded):
    fast = lp.capture(lambda x: ops.relu(x * 2 + 1))
    x = one_engine.matrix(random(8))
    fast(x)
    with one_engine.record() as trace:
        fast(x)
    (op,) = reloaded(trace).ops
    assert [part.contract.name for part in op.parts] == ["multiply", "add", "relu"]
    assert len(reloaded(trace).replay(one_engine).check().passed) == 1


def test_recording_leaves_a_bad_index_for_the_programs_own_read(one_engine):
    table, indices = one_engine.matrix(random(3, 4)), one_engine.matrix([1, 9])
    with one_engine.record() as trace:
        y = ops.embedding(indices, table)
    with pytest.raises(lp.OutOfRangeError, match="index 9"):
        y.numpy()
    assert "index 9" in trace.replay(one_engine).notes[0]
    one_engine.synchronize()


def test_a_trace_keeps_no_matrix_and_outlives_its_engine():
    with lp.Engine() as engine:
        with engine.record() as trace:
            engine.matrix(random(8)) + 1
        assert engine.memory().live_bytes == 0
    gone = weakref.ref(engine)
    del engine
    gc.collect()
    assert gone() is None
    assert trace.check().ok


def test_a_lost_device_leaves_the_op_in_flight(layer, binding):
    with lp.Engine(binding=binding) as engine:
        x = engine.matrix(random(8))
        with engine.record() as trace:
            x + 1
            layer.lose_at = 1
            with pytest.raises(lp.DeviceError):
                x * 2
    assert (names(trace), trace.in_flight[0].contract.name) == (["add"], "multiply")
    assert not trace.complete


def test_unknown_values_are_refused(one_engine):
    with pytest.raises(lp.ArgumentError, match="'outputs'; expected one of all, inputs, none"):
        one_engine.record("outputs")

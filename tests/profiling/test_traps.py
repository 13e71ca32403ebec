"""Each trap is planted and found, and the same script gets no advice once it is mended."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import lapilli as lp
from lapilli import nn, ops
from lapilli.engine.call import apply
from lapilli.profiling import traps
from tests.conftest import require
from tests.engine.test_repacks import HEAD
from tests.profiling.marks import check_trap

MIB = 2**20
SMALL = np.ones(8, np.float32)


def floats(nbytes):
    return np.arange(nbytes // 4, dtype=np.float32)


def test_an_array_as_an_operand(profiled):
    def script(engine, is_mended):
        array = floats(MIB // 8)
        x, operand = engine.matrix(array), engine.matrix(array) if is_mended else array
        for _ in range(12):
            x + operand  # here

    check_trap(
        profiled,
        script,
        "repeated-upload",
        "same 128 KiB array 12 times, 1.5 MiB in all",
        "with lp.matrix",
    )


def test_a_matrix_that_is_made_again_in_each_round(profiled):
    def script(engine, is_mended):
        array = floats(MIB // 8)
        for _ in range(1 if is_mended else 12):
            x = engine.matrix(array)  # here
            x + 1

    check_trap(profiled, script, "repeated-upload", "make the matrix once, before the loop")


@pytest.mark.parametrize(("rounds", "words"), [(12, "36 times, 4.5 MiB"), (4, "12 times, 1.5 MiB")])
def test_advice_counts_all_processes(profiled, rounds, words):
    def script(engine):
        array = floats(MIB // 8)
        x, shift = engine.matrix(array), lp.capture(lambda x, by: x + by)
        for _ in range(rounds):
            x + array
        for step in range(rounds + 1):
            shift(x, step / 2)

    uploads, recordings = profiled(script, processes=3).advice
    assert f"same 128 KiB array {words} in all" in uploads.text
    assert f"again {3 * rounds} times in {3 * rounds + 3} calls" in recordings.text


def test_what_each_process_must_do_once_is_no_trap(profiled):
    def script(engine):
        function = lp.capture(lambda x: x + 1)
        engine.matrix(floats(MIB))
        for length in (8, 16, 32):
            function(engine.matrix(floats(length)))

    assert profiled(script, processes=20).advice == []


def test_each_way_to_ask_for_a_matrix_is_told_from_an_operand(profiled):
    def script(engine):
        array = floats(MIB // 8)
        for _ in range(12):
            lp.from_dlpack(array, engine=engine)
            lp.quantize(np.ones((512, 256), np.float32), "q8_0", engine=engine)
            ops.add(engine.zeros(1), array)

    remedies = [each.text.partition("; ")[2].split()[0] for each in profiled(script).advice]
    assert remedies == ["make", "make", "upload"]


def test_accumulators_and_batches_are_no_repeated_uploads(profiled):
    def script(engine):
        zeros, add_one = np.zeros(MIB // 32, np.float32), lp.capture(lambda x: x.assign(x + 1))
        for _ in range(12):
            total = engine.matrix(zeros)
            total += 1
            add_one(engine.matrix(zeros))
            for batch in range(4):
                engine.matrix(zeros + batch)

    assert profiled(script).advice == []


def test_a_numpy_number_after_a_call_with_a_matrix(profiled):
    def script(engine, is_mended):
        shift, x = lp.capture(lambda x, by: x + by), engine.matrix(SMALL)
        shift(x, engine.matrix(1.0))
        for step in range(12):
            shift(x, engine.matrix(step / 2) if is_mended else np.float32(step / 2))  # here

    check_trap(profiled, script, "changing-number", "`by` is a new number")


def test_a_result_that_is_read_and_uploaded_again(profiled):
    def script(engine, is_mended):
        x = engine.matrix(floats(MIB // 8))
        for _ in range(12):
            x = x + 1 if is_mended else engine.matrix(x.numpy()) + 1  # here

    check_trap(profiled, script, "round-trip", "12 results", "1.5 MiB")


def test_reading_element_by_element(profiled):
    def script(engine, is_mended):
        x = engine.matrix(floats(512))
        x = x.numpy() if is_mended else x
        assert sum(float(x[index]) for index in range(128)) == 127 * 64  # here

    check_trap(profiled, script, "piecewise-read", "127 times")


def test_a_read_in_each_round_of_a_loop(profiled):
    def script(engine, is_mended):
        x, total = engine.matrix(SMALL), 0
        for index in range(100):
            total = total + ((x + index)[0] if is_mended else float((x + index)[0]))  # here
        assert float(total) == 5050

    check_trap(profiled, script, "read-in-loop", "100 times")


def test_a_changing_number(profiled):
    def script(engine, is_mended):
        shift, x = lp.capture(lambda x, by: x + by), engine.matrix(SMALL)
        for step in range(12):
            shift(x, by=engine.matrix(step / 2) if is_mended else step / 2)  # here

    check_trap(profiled, script, "changing-number", "11 times in 12 calls", "`by`")


def test_a_changing_shape(profiled):
    def script(engine, is_mended):
        function = lp.capture(lambda tokens, length: tokens + length)
        for length in range(1, 19):
            length = 8 * -(-length // 8) if is_mended else length
            function(engine.matrix(floats(4 * length)), length)  # here

    check_trap(profiled, script, "changing-shape", "17 times", "`tokens` has a new shape")


def test_a_new_object_as_an_argument(profiled):
    class Options:
        shift = 1

    def script(engine, is_mended):
        function, x = lp.capture(lambda x, options: x + options.shift), engine.matrix(SMALL)
        for options in [Options()] * 12 if is_mended else [Options() for _ in range(12)]:
            function(x, options)  # here

    check_trap(profiled, script, "changing-argument", "`options`")


def test_a_weight_that_is_bound_anew(profiled):
    def script(engine, is_mended):
        state = SimpleNamespace(weight=engine.matrix(SMALL))
        function = lp.capture(lambda: state.weight + 1)
        for _ in range(12):
            new = function()  # here
            if is_mended:
                state.weight[...] = new
            else:
                state.weight = new

    check_trap(profiled, script, "changing-name", "`state.weight` has changed")


def test_a_module_that_counts_its_calls(profiled):
    class Counting(nn.Module):
        def forward(self, x):
            self.step += 1
            return x + self.step

    def script(engine, is_mended):
        module, x = Counting(), engine.matrix(SMALL)
        module.step = engine.matrix(0.0) if is_mended else 0
        function = lp.capture(module)
        for _ in range(12):
            function(x)  # here

    check_trap(profiled, script, "changing-module", "11 times")


def test_capture_inside_the_loop(profiled):
    def add_one(x):
        return x + 1

    def script(engine, is_mended):
        x, function = engine.matrix(SMALL), lp.capture(add_one)
        for _ in range(12):
            function = function if is_mended else lp.capture(add_one)
            function(x)  # here

    check_trap(profiled, script, "capture-in-loop", "add_one 12 times")


def test_arguments_that_overlap(profiled):
    def script(engine, is_mended):
        function, x = lp.capture(lambda x, y: x.assign(y + 1)), engine.matrix(SMALL)
        y = engine.matrix(SMALL) if is_mended else x
        for _ in range(10):
            function(x, y)  # here

    check_trap(profiled, script, "uncaptured-call", "10 times")


def test_a_large_array_that_a_captured_function_can_reach(profiled):
    def script(engine, is_mended):
        data = engine.matrix(floats(MIB)) if is_mended else floats(MIB)
        function, x = lp.capture(lambda x: x + data[:8]), engine.matrix(SMALL)
        for _ in range(10):
            function(x)  # here

    check_trap(profiled, script, "hashed-data", "1 MiB in each of 10 calls", "`data`")


def test_large_state_as_an_argument(profiled):
    def script(engine, is_mended):
        state = engine.matrix(floats(4 * MIB))
        passed = lp.capture(lambda state: state[:8].assign(state[8:16]))
        closed_over = lp.capture(lambda: state[:8].assign(state[8:16]))
        for _ in range(11):
            closed_over() if is_mended else passed(state)  # here

    check_trap(profiled, script, "copied-argument", "11 calls", "8 MiB")


def test_two_layouts_of_a_weight_in_turn(profiled):
    def script(engine, is_mended):
        weight = engine.matrix(floats(1024))
        for form in sorted("ab" * 10) if is_mended else "ab" * 10:
            apply(HEAD, (weight,), {"form": form})  # here

    check_trap(profiled, script, "alternating-repack", "18 times, 18 KiB")


def test_repacks_that_have_no_room(profiled, monkeypatch):
    monkeypatch.setenv("LAPILLI_MEMORY_LIMIT", "0.5")

    def script(engine, is_mended):
        weight, other = (engine.matrix(floats(150_000)) for _ in range(2))
        if is_mended:
            del other
        for _ in range(10):
            apply(HEAD, (weight,), {"form": "a"})  # here

    check_trap(profiled, script, "unkept-repack", "9 times")


@pytest.mark.thorough
def test_more_buffers_than_kompute_keeps_pipelines_for(profiled):
    def script(engine):
        for x in [engine.matrix(SMALL) for _ in range(260)]:
            x += 1

    require("kompute")
    slow = profiled(script, binding="kompute")
    assert "kompute-pipelines" in [each.trap for each in slow.advice]
    assert sum(line.kernels_built for line in slow.lines) == 260
    assert profiled(script).advice == []


def test_a_check_that_was_left_on(profiled, monkeypatch):
    def script(engine):
        x = engine.matrix(SMALL)
        for _ in range(120):
            x + 1

    monkeypatch.setenv("LAPILLI_CHECK", "finite")
    assert [each.trap for each in profiled(script).advice] == ["traced"]
    monkeypatch.delenv("LAPILLI_CHECK")
    assert profiled(script).advice == []


def test_kompute_on_a_gpu(one_engine):
    gpu = replace(one_engine.device, type="discrete")
    kompute = SimpleNamespace(name="kompute", device=gpu, runs_in_background=False)
    direct = SimpleNamespace(name="direct", device=gpu, runs_in_background=True)
    assert [each.trap for each in traps.of_engine(kompute, is_observed=False)] == ["slow-binding"]
    assert list(traps.of_engine(direct, is_observed=False)) == []


def test_a_software_driver_beside_a_gpu(profiled, one_engine):
    (use,) = profiled(lambda engine: None).devices
    software, gpu = (replace(one_engine.device, type=kind) for kind in ("cpu", "discrete"))
    use.type = "cpu"
    assert [each.trap for each in traps.of_devices([use], [software, gpu])] == ["software-driver"]
    assert list(traps.of_devices([use], [software])) == []
    use.type = "discrete"
    assert list(traps.of_devices([use], [software, gpu])) == []


def test_work_that_only_looks_like_a_trap_gets_no_advice(profiled):
    def script(engine):
        zeros, x = np.zeros(MIB // 32, np.float32), engine.matrix(SMALL)
        states = [engine.matrix(zeros) for _ in range(12)]
        for batch in range(12):
            (states[0] + (zeros + batch)).numpy()
        for layer in [lp.capture(lambda x: x + 1) for _ in range(12)]:
            layer(x)
        shift = lp.capture(lambda x, by: x + by)
        for step in range(120):
            float(shift(x, step // 10)[0] + 1 + 1)
        for _ in range(20):
            repr(states[0].reshape(8, 8, -1))

    assert profiled(script).advice == []


@pytest.mark.thorough
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_training_loop_that_reads_each_loss_gets_no_advice(profiled, is_captured):
    def script(engine):
        model = nn.Linear(2, 3).to(engine)
        optimizer = lp.optim.AdamW(model, lr=0.01)

        def step(x, targets):
            loss, grads = lp.value_and_grad(lambda m: ops.mean((m(x) - targets) ** 2))(model)
            optimizer.step(grads)
            return loss

        step, losses = lp.capture(step) if is_captured else step, []
        x, targets = map(engine.matrix, (np.eye(8, 2), np.eye(8, 3)))
        for number in range(110):
            optimizer.lr = 0.01 * 0.99**number
            losses.append(float(step(x, targets)))
        assert losses[-1] < losses[0]

    assert profiled(script).advice == []

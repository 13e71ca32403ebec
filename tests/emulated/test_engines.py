"""An emulated card as users meet it: choosing one, its limits, and what it never claims."""

import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lapilli as lp
from lapilli import ops
from lapilli.cli.main import main
from lapilli.engine.bindings.emulated import cards, pipeline, watchdog
from scripts.stubs import drivers
from tests.emulated.user_ops import define, mirror, racing_mirror

NAMES = [*drivers.CARDS, "amd-windows", "intel-windows", "apple"]


def is_usable(engine):
    return (engine.matrix([1.0, 2.0]) + 1).numpy().tolist() == [2, 3]


@pytest.mark.parametrize("name", NAMES)
def test_each_card_opens_by_its_name_and_computes(name):
    x = np.random.default_rng(0).standard_normal((20, 32)).astype("f2")
    with lp.Engine(f"emulated:{name}") as engine:
        assert (engine.binding, engine.device.name) == ("emulated", f"emulated:{name}")
        assert engine.device.limits == cards.described()[name].limits
        y = ops.linear(engine.matrix(x), engine.matrix(x)).numpy()
    assert_allclose(y, x.astype("f4") @ x.T.astype("f4"), rtol=2**-10, atol=1e-4)


def test_the_environment_chooses_a_card_whatever_binding_it_names(monkeypatch):
    monkeypatch.setenv("LAPILLI_DEVICE", " Emulated:AMD-RDNA3")
    monkeypatch.setenv("LAPILLI_BINDING", "kompute")
    with lp.Engine() as engine, lp.Engine(engine.device, engine.binding) as again:
        assert again.device.name == "emulated:amd-rdna3"
    with lp.Engine(binding="direct") as engine:
        assert engine.binding == "emulated"
    with pytest.raises(lp.ArgumentError, match="emulated:amd-rdna3 has its own"):
        lp.Engine(binding="kompute")


def test_no_emulated_card_is_chosen_unless_it_is_named():
    assert not any(device.is_emulated for device in lp.devices())
    with pytest.raises(lp.ArgumentError, match="needs an emulated card"):
        lp.Engine(binding="emulated")


@pytest.mark.parametrize(
    "name", ["amd-rdna3", "emulate:amd-rdna3", "emulated:amd_rdna3", "Emulated-AMD-RDNA3"]
)
def test_a_name_that_is_nearly_a_cards_gets_a_suggestion(name):
    with pytest.raises(lp.DeviceError, match=r"matches .* Did you mean emulated:amd-rdna3\?$"):
        lp.Engine(name)


def test_a_subgroup_size_that_the_card_lacks_is_refused():
    with pytest.raises(lp.DeviceError, match="'8', and emulated:amd-rdna3 has 32 or 64"):
        lp.Engine("emulated:amd-rdna3:8")


def test_without_a_driver_the_cards_are_mentioned(monkeypatch):
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(name, "no-such-driver.json")
    program = """
import lapilli.cli.main
lapilli.cli.main.main(["doctor"])
lapilli.Engine()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert cards.ADVICE in done.stdout
    assert cards.ADVICE in done.stderr


@pytest.mark.parametrize("name", ["emulated", "emulated:", "emulated:amd"])
def test_an_unknown_card_is_refused_with_the_list(name):
    with pytest.raises(lp.DeviceError, match=r"one of amd-gcn, .* apple"):
        lp.Engine(name)


def test_the_command_says_that_the_cards_exist_and_lists_them(capsys):
    assert main(["devices"]) == 0
    assert "emulated:amd-rdna3" in capsys.readouterr().out
    assert main(["devices", "--emulated", "--json"]) == 0
    listed = {card["name"] for card in json.loads(capsys.readouterr().out)}
    assert listed == {f"emulated:{name}" for name in NAMES}


def test_it_needs_no_vulkan_library():
    program = """
import sys
sys.modules["vulkan"] = sys.modules["kp"] = None  # so that importing either fails
from lapilli.cli.main import main
sys.exit(main(["doctor", "--device", "emulated:nvidia-ampere"]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "gave the right result" in done.stdout


def test_plans_and_captured_programs_run(emulated):
    engine, x = emulated("intel-arc-b"), np.arange(256.0).reshape(2, 128)
    program = lp.capture(lambda x: ops.relu(mirror(x) - 100) * 2)
    for _ in range(3):
        assert_array_equal(program(engine.matrix(x)).numpy(), 2 * np.maximum(x[:, ::-1] - 100, 0))
    plan = engine.plan(ops.sum, lp.Spec((2, 128)), axis=1)
    assert_array_equal(plan.run(engine.matrix(x)).numpy(), x.sum(1))


def test_a_bad_index_is_reported_as_on_a_card(emulated):
    engine = emulated("amd-rdna3")
    with pytest.raises(lp.OutOfRangeError):
        ops.embedding(engine.matrix([7]), engine.matrix(np.ones((3, 4)))).numpy()


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_the_commands_that_time_refuse_it(command, capsys):
    assert main([command, "--device", "emulated:amd-rdna3"]) == 2
    assert "says nothing about the card's" in capsys.readouterr().err


def test_no_time_is_stored_or_shown(monkeypatch, tmp_path):
    monkeypatch.setenv("LAPILLI_TUNE", "on")
    with lp.Engine("emulated:amd-rdna3") as engine, engine.record() as trace:
        ops.linear(engine.matrix(np.ones((20, 32))), engine.matrix(np.ones((20, 32))))
        assert not engine.core.planner.tuning.path.exists()
    trace.save(tmp_path / "run.lptrace")
    trace = lp.Trace.load(tmp_path / "run.lptrace")
    assert [op.seconds for op in trace.ops] == [None]
    assert "timed by no clock" in trace.show()
    assert " ms" not in trace.show() + str(trace)
    trace.export(tmp_path / "run.json")
    assert "queue (no clock" in (tmp_path / "run.json").read_text()


def test_an_unknown_instruction_is_named_with_its_line(emulated):
    engine = emulated("amd-rdna3")
    header = "#extension GL_EXT_shader_realtime_clock : require"
    op = define("clocked", "uint t = 0u;\nt = clockRealtime2x32EXT().x;\ny_store(i, t);", header)
    with pytest.raises(lp.UnsupportedError, match=r"clocked: .* OpReadClockKHR.*\n  body:2"):
        op(engine.matrix([1.0]))
    assert is_usable(engine)


def test_a_kernel_must_keep_to_the_cards_limits(emulated):
    body = "tile[LANE] = x_load(i); y_store(i, tile[LANE]);"
    roomy = define("roomy", body, "shared float tile[10000];")
    assert roomy(emulated("amd-rdna3").matrix([5.0])).numpy() == [5]
    with pytest.raises(lp.LimitError, match="40000 bytes of shared memory, and the card has 32768"):
        roomy(emulated("amd-windows").matrix([5.0]))
    header = "#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require"
    narrow = define("narrow", "y_store(i, float16_t(x_load(i)) * 1.0hf);", header)
    with pytest.raises(lp.LimitError, match="float16"):
        narrow(emulated("amd-gcn").matrix([5.0]))


def test_a_loop_that_never_ends_is_stopped_at_its_line_and_writes_nothing(emulated, monkeypatch):
    monkeypatch.setattr(watchdog, "MOST_INSTRUCTIONS", 20_000)
    engine = emulated("amd-rdna3")
    op = define("endless", "y_store(i, 1.0);\nfor (uint k = 9u; k >= 0u; k--) {}")
    out = engine.zeros(4)
    with pytest.raises(lp.LimitError, match=r"endless: .* still in a loop .*\n  body:2"):
        engine.plan(op, lp.Spec((4,))).run(engine.ones(4), out=out)
    assert not out.numpy().any()
    assert is_usable(engine)


def test_a_product_of_hours_is_refused_before_it_starts(emulated):
    engine = emulated("nvidia-ampere")
    x = ops.broadcast_to(engine.ones((1, 2**17)), (2**11, 2**17))
    with pytest.raises(lp.LimitError, match=r"linear: .* has about 1.1e\+12 operations"):
        ops.linear(x, x)
    assert is_usable(engine)


def test_operations_on_matrix_hardware_count_in_full(emulated):
    engine = emulated("nvidia-ampere")
    x = engine.matrix(np.zeros((5120, 5120), "f2"))
    with pytest.raises(lp.LimitError, match=r"has about 2.7e\+11 operations"):
        x @ x


def test_a_slow_kernel_is_announced_once(emulated, monkeypatch):
    monkeypatch.setattr(watchdog, "_SETTLING_SECONDS", 0)
    monkeypatch.setattr(watchdog, "SLOW_SECONDS", -1)
    op, x = define("slow", "y_store(i, x_load(i));"), emulated("apple").matrix(np.ones(50_000))
    with pytest.warns(UserWarning, match=r"slow: .* will take \d+ s or more") as said:
        assert op(op(x)).numpy().all()
    assert len(said) == 1


def test_a_dispatch_of_hours_is_refused_after_a_sample(emulated, monkeypatch):
    monkeypatch.setattr(watchdog, "_SETTLING_SECONDS", 0.1)
    engine = emulated("intel-iris-xe")
    body = "float t = 0.0; for (uint k = 0u; k < 500u; k++) t += sin(t + float(i)); y_store(i, t);"
    op = define("long", body, invocations=lambda x: 2**30)
    with pytest.raises(lp.LimitError, match=r"long: .* would take more than 10 minutes"):
        op(engine.matrix([1.0]))
    assert is_usable(engine)


def test_ctrl_c_in_the_middle_of_an_update_in_place_loses_nothing(emulated, monkeypatch):
    engine, run_batch, calls = emulated("amd-rdna3"), pipeline.LoadedKernel._run_batch, []
    x = engine.matrix(np.arange(100_000.0))

    def interrupted(*arguments):
        run_batch(*arguments)
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(pipeline.LoadedKernel, "_run_batch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        x += 1
    assert_array_equal(x.numpy(), np.arange(100_000.0) + 1)


def test_a_hazard_is_reported_without_lines_once_the_compiler_is_gone():
    with lp.Engine("emulated:amd-rdna3") as engine:
        x = engine.matrix(np.arange(128.0))
        with pytest.raises(lp.CheckError, match="body:3"):
            racing_mirror(x)
        engine._runtime.compiler.path = None
        with pytest.raises(
            lp.CheckError, match=r"(?s)race.*instruction \d+.*glslang was not found"
        ):
            racing_mirror(x)

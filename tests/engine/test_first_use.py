"""A kernel with a planted fault gives way to the next lowering, once and for all."""

import os
import subprocess
import sys
import textwrap
import threading
import warnings

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.conformance import first_use, probes, runner
from lapilli.conformance.model_calls import MODEL_CALLS
from lapilli.conformance.table import all_cases
from lapilli.engine.bindings import verdicts
from lapilli.engine.bindings.emulated import cards
from lapilli.engine.bindings.verdicts import Verdicts
from lapilli.engine.call import layouts
from lapilli.engine.lowering.lower import lower
from lapilli.engine.lowering.target import Target
from lapilli.ops.attention import tiles as attention_tiles
from lapilli.ops.linear import cooperative
from lapilli.ops.norm import softmax
from lapilli.ops.quantized import gemm as quantized_gemm
from lapilli.ops.quantized import unpack
from lapilli.ops.quantized.formats import FORMATS
from tests.engine.profiles import CARD

X = np.random.default_rng(0).standard_normal((6, 300)).astype(np.float32)
SOFTMAX = np.exp(X) / np.exp(X).sum(1, keepdims=True)
SUM = "v = subgroup_reduce(v);"
FAULTS = {"wrong": "v = subgroup_reduce(v + v);", "unbuilt": "v = no_such_function(v);"}
MAIN = "void main() {"


@pytest.fixture(autouse=True)
def cold(monkeypatch, tmp_path, one_engine):
    if "subgroup_arithmetic" not in one_engine.device.features:
        pytest.skip("the fault is planted in a subgroup's sum")
    monkeypatch.setenv("LAPILLI_VERIFY", "on")
    monkeypatch.setenv("LAPILLI_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(verdicts, "_said", set())


def plant(monkeypatch, right, wrong, kernel=softmax.KERNEL):
    assert right in kernel.text
    monkeypatch.setitem(vars(kernel), "text", kernel.text.replace(right, wrong))


def softmax_on(engine):
    return ops.softmax(engine.matrix(X)).numpy()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_gives_way_with_one_warning_and_a_trace(
    binding, monkeypatch, tmp_path, fault
):
    plant(monkeypatch, SUM, FAULTS[fault])
    with lp.Engine(binding=binding) as engine, pytest.warns(UserWarning, match="softmax") as said:
        results = [softmax_on(engine), ops.softmax(engine.matrix(X[:2])).numpy()]
    np.testing.assert_allclose(results[0], SOFTMAX, rtol=1e-5)
    np.testing.assert_allclose(results[1], SOFTMAX[:2], rtol=1e-5)
    (message,) = [str(w.message) for w in said if "first-use" in str(w.message)]
    assert "without subgroup_arithmetic" in message
    if fault == "wrong":
        (path,) = (tmp_path / "faults").iterdir()
        trace = lp.Trace.load(path)
        assert (str(path) in message, len(trace.ops), trace.check().ok) == (True, 1, False)
    else:
        assert "no_such_function" in message

    monkeypatch.setattr(runner, "attempt", None)  # the verdict is remembered
    with lp.Engine(binding=binding) as engine, warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(softmax_on(engine), SOFTMAX, rtol=1e-5)


@pytest.mark.parametrize("way", ["captured", "planned", "recorded"])
@pytest.mark.filterwarnings("ignore:the kernel softmax")
def test_every_way_to_run_an_op_is_guarded(monkeypatch, way):
    plant(monkeypatch, SUM, FAULTS["wrong"])
    with lp.Engine() as engine:
        x = engine.matrix(X)
        if way == "recorded":
            with engine.record() as trace:
                y = ops.softmax(x)
            assert [op.inputs[0].shape for op in trace.ops] == [X.shape]
        elif way == "planned":
            y = engine.plan(ops.softmax, lp.Spec(X.shape)).run(x)
        else:
            y = lp.capture(ops.softmax)(x)
        np.testing.assert_allclose(y.numpy(), SOFTMAX, rtol=1e-5)


def test_the_check_can_be_switched_off(monkeypatch):
    plant(monkeypatch, SUM, FAULTS["wrong"])
    monkeypatch.setenv("LAPILLI_VERIFY", "off")
    with lp.Engine() as engine:
        assert not np.allclose(softmax_on(engine), SOFTMAX, rtol=1e-2)


def test_a_sound_kernel_is_tried_once(monkeypatch):
    attempts, attempt = [], runner.attempt
    monkeypatch.setattr(runner, "attempt", lambda *given: attempts.append(given) or attempt(*given))
    for _ in range(2):
        with lp.Engine() as engine:
            np.testing.assert_allclose(softmax_on(engine), SOFTMAX, rtol=1e-5)
    assert len(attempts) == 1


@pytest.mark.filterwarnings("ignore:the kernel softmax")
def test_a_kernel_that_is_wrong_every_way_is_an_error_at_each_call(monkeypatch):
    plant(monkeypatch, "return floatBitsToUint(v);", "return floatBitsToUint(v * 1.01);")
    for _ in range(2):  # the second engine has only the stored verdicts
        with lp.Engine() as engine:
            for _ in range(2):
                with pytest.raises(lp.CheckError, match=r"softmax .*break the bound.*no other way"):
                    softmax_on(engine)
            assert (engine.matrix([1.0]) + 1).numpy() == 2


def test_running_out_of_memory_is_not_held_against_a_kernel(layer):
    with lp.Engine(binding="direct") as engine, warnings.catch_warnings(action="error"):
        layer.failing_pipelines = 1
        with pytest.raises(lp.OutOfMemoryError):
            softmax_on(engine)
        np.testing.assert_allclose(softmax_on(engine), SOFTMAX, rtol=1e-5)
        assert Verdicts(engine.device.name, engine.device.driver).faults() == []


@pytest.mark.parametrize("name", ["this", "amd-rdna3", "nvidia-ampere", "intel-arc-b", "amd-rdna2"])
def test_the_probe_of_a_models_call_is_small_and_has_its_very_pipelines(engines, name):
    target, probed = Target.of(CARD.get(name, engines("direct").device)), 0
    for case in MODEL_CALLS:
        request = runner.request_of(None, case)
        recipe = lower(request.op, target, layouts(request.inputs), request.attributes)
        if doubtful := first_use.doubtful_dispatches(recipe, target):
            probe, probed = probes.probe_for(recipe, target, doubtful), probed + 1
            pipelines = set(map(probes.pipeline_of, probe.dispatches))
            # On lavapipe, Winograd's last product has a tile that only the whole batch leaves over.
            if name != "this" or "winograd" not in recipe.arithmetic:
                assert set(map(probes.pipeline_of, doubtful)) <= pipelines, str(case)
            assert probes.cost_of(probe) <= probes.LARGEST_COST, str(case)
    assert probed > 30


@pytest.mark.thorough
def test_no_sound_kernel_of_the_case_table_fails_its_probe():
    """Each is probed whole, as a fallback is, so that every op must suit its sample inputs."""
    with lp.Engine("emulated:amd-rdna3") as engine, warnings.catch_warnings(action="error"):
        planner, probed = engine.core.planner, set()
        for case in all_cases():
            request = runner.request_of(None, case)
            recipe = lower(request.op, planner.target, layouts(request.inputs), request.attributes)
            if recipe.choices or first_use.doubtful_dispatches(recipe, planner.target):
                assert not planner.faulty_features(recipe, planner.target, True), str(case)
                probed.add(request.op.contract.name)
    assert probed > {"attention", "nonzero", "quantized_linear", "fused_projections"}


def _half(*shape):
    return lp.Spec(shape, "float16")


def _quantized_product(engine, format):
    weight = engine.quantized(FORMATS[format].random_blocks(4, 256), format, (4, 256))
    with engine.record("none") as trace:
        ops.linear(engine.ones((1, 256)), weight)
    return trace


# A fault in one specialization of a kernel, a call that has it, and a like call that has not.
SPECIAL_FAULTS = {
    "tile": (
        cooperative.COOPERATIVE,
        "TILE_M == 128u && TILE_N == 128u",
        lambda engine: engine.plan(ops.linear, _half(4096, 64), _half(4096, 64)),
        lambda engine: engine.plan(ops.linear, _half(64, 64), _half(64, 64)),
    ),
    "head width": (
        attention_tiles.COOPERATIVE,
        "KEY_VEC4S == 32u",
        lambda engine: engine.plan(ops.attention, *[_half(1, 40, 128)] * 3),
        lambda engine: engine.plan(ops.attention, *[_half(1, 40, 64)] * 3),
    ),
    "block format": (
        quantized_gemm.MATVEC,
        "FORMAT == Q6_K",
        lambda engine: _quantized_product(engine, "q6_k"),
        lambda engine: _quantized_product(engine, "q4_k"),
    ),
}


@pytest.mark.parametrize("kind", SPECIAL_FAULTS)
def test_a_fault_of_one_tile_head_width_or_format_is_found_on_a_large_card(monkeypatch, kind):
    kernel, condition, faulty, sound = SPECIAL_FAULTS[kind]
    condition = f"(SUBGROUPS && {condition})" if kind == "block format" else condition
    switch = (
        "#ifdef SUBGROUP_ARITHMETIC\n#define SUBGROUPS true\n#else\n#define SUBGROUPS false\n#endif"
    )
    plant(monkeypatch, MAIN, f"{switch}\n{MAIN} if ({condition}) return;", kernel)
    monkeypatch.setattr(runner, "save_reduced", lambda *given: None)  # which is slow to emulate
    with lp.Engine("emulated:amd-rdna3") as engine:
        if "cooperative_matrix" not in engine.device.features:
            pytest.skip("this glslang predates cooperative matrices")
        with warnings.catch_warnings(action="error"):
            sound(engine)
        with pytest.warns(UserWarning, match=f"{kernel.name} .*failed its first-use check"):
            faulty(engine)


def test_a_gpu_with_wrong_integer_dots_multiplies_a_row_in_floats(monkeypatch):
    plant(monkeypatch, "dot4(u.w, v.w, 0)", "dot4(u.w, v.z, 0)", quantized_gemm.MATVEC)
    monkeypatch.setattr(runner, "save_reduced", lambda *given: None)
    with lp.Engine("emulated:amd-rdna3") as engine:
        if "integer_dot" not in engine.device.features:
            pytest.skip("this glslang predates integer dot products")
        weight = engine.quantized(FORMATS["q4_k"].random_blocks(9, 256), "q4_k", (9, 256))
        x = engine.matrix(np.linspace(-1, 1, 256)[None])
        with pytest.warns(UserWarning, match="Such calls run without integer_dot"):
            y = ops.linear(x, weight, round_inputs=True)
        np.testing.assert_array_equal(y.numpy(), ops.linear(x, weight).numpy())


def test_a_gpu_that_flushes_tiny_scales_gives_an_error_and_no_zeros(monkeypatch):
    flushing = "#define unpackHalf2x16(w) (unpackHalf2x16(w) * step(6e-5, abs(unpackHalf2x16(w))))"
    plant(monkeypatch, "#define HALF(", f"{flushing}\n#define HALF(", unpack.KERNEL)
    with lp.Engine(cards.emulate(CARD["amd-gcn"].without(["float16_denormals"]))) as engine:
        weight = engine.quantized(FORMATS["q6_k"].random_blocks(2, 256, 0.02), "q6_k", (2, 256))
        with pytest.raises(lp.CheckError, match=r"unpack in dequantize .*got -?0\.0"):
            weight.dequantize()


def test_a_gpu_that_misreads_a_code_book_gives_an_error(monkeypatch):
    plant(monkeypatch, "4u * i, grid[i])", "4u * i, grid[i / 2u])", unpack.KERNEL)
    with lp.Engine("emulated:amd-rdna3") as engine:
        weight = engine.quantized(FORMATS["iq3_s"].random_blocks(2, 256), "iq3_s", (2, 256))
        with pytest.raises(lp.CheckError, match="unpack in dequantize failed its first-use check"):
            weight.dequantize()


def test_a_probe_that_loses_the_device_turns_its_feature_off(layer):
    with lp.Engine(binding="direct") as engine:
        x = engine.matrix(X)
        layer.lose_at = 1
        with pytest.raises(
            lp.DeviceError, match=r"new Engine, which will not try the kernel softmax"
        ):
            ops.softmax(x)
    with pytest.warns(UserWarning, match="stays off .*device was lost.*delete (.*)") as said:
        engine = lp.Engine(binding="direct")
    with engine:
        assert "subgroup_arithmetic" not in engine.device.features
        np.testing.assert_allclose(softmax_on(engine), SOFTMAX, rtol=1e-5)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*stays off")  # it is said once
        lp.Engine(binding="direct").close()
    os.remove(str(said[-1].message).rpartition("delete ")[2])
    with lp.Engine(binding="direct") as engine:
        assert "subgroup_arithmetic" in engine.device.features


def test_earlier_work_that_loses_the_device_is_not_held_against_a_probe(layer):
    with lp.Engine(binding="direct") as engine:
        y = engine.matrix(X) + 1
        layer.lose_at = 1
        with pytest.raises(lp.DeviceError, match="add"):
            ops.softmax(y)
    with lp.Engine(binding="direct") as engine:
        assert "subgroup_arithmetic" in engine.device.features


@pytest.mark.parametrize("way", ["eager", pytest.param("captured", marks=pytest.mark.thorough)])
def test_a_probe_that_kills_the_process_is_not_tried_at_the_next_start(way):
    script = """
        import os, sys, lapilli as lp
        from lapilli.engine.bindings.direct.pipelines import Pipelines

        build = Pipelines.build
        def crashing(self, source):  # as a driver's compiler that cannot take a subgroup's sum
            if (2 << 16 | 17).to_bytes(4, "little") + (63).to_bytes(4, "little") in source.spirv:
                os._exit(99)
            return build(self, source)
        Pipelines.build = crashing
        x = lp.Engine(binding="direct").ones((6, 300))
        run = lambda x: getattr(lp.ops, sys.argv[1])(x, axis=1)
        run = lp.capture(run) if sys.argv[2] == "captured" else run
        print(round(float(run(x).numpy().sum())))
    """

    def start(op):
        command = [sys.executable, "-c", textwrap.dedent(script), op, way]
        return subprocess.run(command, capture_output=True, text=True)

    assert start("softmax").returncode == 99
    second = start("sum")  # another kernel with that feature must not be tried either
    assert (second.returncode, second.stdout) == (0, "1800\n")
    assert "subgroup_arithmetic stays off" in second.stderr
    assert "an earlier process died during a check of the kernel softmax" in second.stderr


@pytest.mark.skipif(os.name == "nt", reason="Windows has no fork")
def test_a_process_that_is_asked_to_end_is_not_taken_for_a_crash():
    script = """
        import os, signal
        from lapilli.engine.bindings.verdicts import Verdicts

        stored = Verdicts("card", "driver")
        for stop in (signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
            if os.fork() == 0:
                signal.signal(signal.SIGHUP, signal.SIG_DFL)
                with stored.risking("float16", "a trial"):
                    signal.raise_signal(stop)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.wait()[1]), bool(stored.fatal("float16")), end=" ")
    """
    printed = subprocess.check_output([sys.executable, "-uc", textwrap.dedent(script)], text=True)
    assert printed == "-15 False -1 False -9 True "


def test_a_probe_that_is_still_running_or_was_interrupted_is_not_taken_for_a_crash():
    stored, seen = Verdicts("card", "driver"), []
    other = threading.Thread(target=lambda: seen.append(stored.fatal("float16")))

    def interrupted_trial():
        with stored.risking("float16", "a trial"):
            other.start()
            other.join(0.2)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted_trial()
    other.join()
    assert seen == [None]
    assert stored.fatal("float16") is None


def test_the_check_works_with_no_place_for_its_verdicts(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LAPILLI_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with lp.Engine() as engine:
        np.testing.assert_allclose(softmax_on(engine), SOFTMAX, rtol=1e-5)

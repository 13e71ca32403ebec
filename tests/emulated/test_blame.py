"""An exact replay on an emulated card says whether the kernel or the driver is at fault."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.cli.main import main
from lapilli.engine.bindings.emulated import cards
from lapilli.engine.bindings.emulated.binding import emulator_of
from lapilli.engine.contract import REGISTRY
from lapilli.engine.runtime.compiler import Compiler
from tests import glslang
from tests.emulated.user_ops import define, define_mirror, racing_mirror
from tests.trace.faults import WRONG_EPS, broken

STORED = Path(__file__).parents[1] / "trace" / "data"
X = np.random.default_rng(0).standard_normal((4, 128))


@pytest.fixture
def sent(tmp_path):
    """Saves a trace as if a real card had recorded it, and returns the file's path."""

    def save(trace, name="Radeon Pro W9999", **changes):
        log = trace.log
        machine = replace(log.machines[0], device=name, binding="direct", **changes)
        recorded = [replace(op, machine=machine) for op in log.ops]
        lp.Trace(replace(log, machines=[machine], ops=recorded)).save(tmp_path / "sent.lptrace")
        return tmp_path / "sent.lptrace"

    return save


def recorded(engine, work):
    """Record as a real card would, which says nothing of a hazard."""
    with emulator_of(engine._runtime.binding).collecting_hazards(), engine.record() as trace:
        work(engine.matrix(X))
    return trace


def with_faulty_norm(engine):
    with broken(engine, WRONG_EPS, contract="layer_norm"):
        return recorded(engine, lambda x: ops.relu(ops.layer_norm(x + 1)))


def test_a_sound_kernel_that_failed_on_the_card_blames_the_driver(emulated, sent, capsys):
    path = sent(with_faulty_norm(emulated("amd-rdna3")))
    assert main(["trace", "replay", str(path), "--exact"]) == 1
    said = capsys.readouterr().out
    assert "poses as Radeon Pro W9999" in said
    assert "The driver is at fault in op 1 layer_norm" in said


def test_a_race_blames_the_kernel_though_the_card_forgave_it(emulated, sent, capsys, tmp_path):
    path = sent(recorded(emulated("nvidia-ampere"), lambda x: racing_mirror(x + 1) * 2))
    assert lp.Trace.load(path).check().ok
    options = ["--exact", "--device", "emulated", "--json", "-o", str(tmp_path / "again.lptrace")]
    assert main(["trace", "replay", str(path), *options]) == 1
    report = json.loads(capsys.readouterr().out)
    (failure,) = report["failures"]
    assert (report["culprit"], report["passed"], failure["index"]) == ("kernel", 2, 1)
    assert failure["hazards"][0]["events"][0]["lines"] == ["body:3"]
    assert len(lp.Trace.load(tmp_path / "again.lptrace").ops) == 3


def test_wrong_arithmetic_blames_the_kernel(one_engine):
    doubling = define("doubling", "y_store(i, 2.0 * x_load(i));")
    with one_engine.record() as trace:
        doubling(one_engine.matrix(X))
    report = trace.blame()
    assert (report.culprit, report.first_failure, report.ok) == ("kernel", trace.ops[0], False)
    assert "The kernel is at fault in op 0 doubling" in str(report)
    assert not report.faults[0].advice


def blamed_in_flight(engine, op, x=X):
    """Blame an op that was running when its program ended, so that it is a suspect."""
    with engine.record() as trace:
        op(engine.matrix(x))
    log = trace.log
    (fault,) = lp.Trace(replace(log, ops=[], in_flight=log.ops)).blame().faults
    return fault


@pytest.mark.parametrize(
    ("card", "lanes", "culprit"),
    [
        ("amd-rdna3", "gl_SubgroupSize", "driver"),
        ("apple", "gl_SubgroupSize", "driver"),
        ("intel-iris-xe", "gl_SubgroupSize", "kernel"),
        ("intel-iris-xe", "subgroupAdd(1u)", "driver"),
    ],
)
def test_to_trust_the_subgroup_size_is_a_fault_only_on_intel(emulated, card, lanes, culprit):
    header = """#extension GL_KHR_shader_subgroup_arithmetic : require
        #extension GL_KHR_shader_subgroup_shuffle_relative : require"""
    body = f"""float v = 1.0; uint lanes = {lanes};
        for (uint k = lanes / 2u; k > 0u; k >>= 1) v += subgroupShuffleDown(v, k);
        y_store(i, x_load(i) * (subgroupElect() ? v / float(lanes) : 1.0));"""
    fault = blamed_in_flight(emulated(card), define("trusting", body, header))
    assert fault.culprit == culprit
    said = "may run 8 lanes in a subgroup while gl_SubgroupSize says 32" in str(fault)
    assert said == (culprit == "kernel")


@pytest.mark.parametrize(
    ("body", "x", "conditions"),
    [
        ("float m; y_store(i, max(m, x_load(i)));", X, "of 64, "),
        ("float m, v = x_load(i); y_store(i, m > v ? m : v);", abs(X), "large and positive"),
        ("float m, v = x_load(i); y_store(i, m < v ? m : v);", -abs(X), "large and negative"),
        ("if (i > 3u) y_store(i, x_load(i));", X < 9, "that are zero"),
    ],
)
def test_a_result_that_depends_on_an_undefined_value_blames_the_kernel(
    emulated, body, x, conditions
):
    fault = blamed_in_flight(emulated("amd-rdna3"), define("careless", body), x)
    assert (fault.culprit, conditions in fault.emulated) == ("kernel", True)
    assert "a value that Vulkan leaves undefined" in str(fault)


def test_an_op_in_flight_is_judged(emulated):
    log = recorded(emulated("amd-rdna3"), ops.layer_norm).log
    (fault,) = lp.Trace(replace(log, ops=[], in_flight=log.ops)).blame().faults
    assert (fault.culprit, fault.on_card) == ("driver", "it was running when the program ended")


def test_a_program_that_dies_of_a_hazard_leaves_a_trace_that_shows_it(tmp_path, monkeypatch):
    program = """
import lapilli as lp
op = lp.define_op("collide", inputs=["x"], reference=lambda x: x, body="y_store(0, x_load(i));")
op(lp.matrix([1.0, 2.0]))
"""
    monkeypatch.setenv("LAPILLI_DEVICE", "emulated:apple")
    monkeypatch.setenv("LAPILLI_TRACE", str(tmp_path / "run.lptrace"))
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "collide: buffer race" in done.stderr
    monkeypatch.delenv("LAPILLI_TRACE")
    report = lp.Trace.load(tmp_path / "run.lptrace").blame()
    assert report.culprit == "kernel"
    assert "the kernel's source is not known here" in str(report)


def test_the_command_points_to_python_for_a_custom_op(emulated, sent, capsys, monkeypatch):
    path = sent(recorded(emulated("amd-rdna3"), define("forgotten", "y_store(i, x_load(i));")))
    monkeypatch.delitem(REGISTRY, "forgotten")
    assert main(["trace", "replay", str(path), "--exact"]) == 2
    assert "define the op, and then call `lp.Trace.load(path).blame()`" in capsys.readouterr().err


def test_lines_come_from_todays_source_where_it_has_changed(emulated, sent):
    path = sent(recorded(emulated("amd-rdna3"), define_mirror("mended", "")))
    define_mirror("mended", "\nbarrier();")
    (hazard,) = lp.Trace.load(path).blame().faults[0].hazards
    assert hazard.lines == ("body:4", "body:2")
    assert "approximate" in hazard.caveat


@pytest.mark.parametrize(
    ("card", "dtype", "kernel"),
    [("amd-rdna4", "bfloat16", "gemm/cooperative"), ("amd-rdna2", "q4_0", "integer_dots")],
)
def test_matrix_hardware_replays_with_no_compiler(emulated, sent, monkeypatch, card, dtype, kernel):
    glslang.skip_if_any(glslang.missing_features())
    engine, x = emulated(card), np.tile(X, (8, 1))
    if dtype == "q4_0":
        operands = engine.matrix(x), lp.quantize(engine.matrix(x), dtype)
    else:
        operands = engine.matrix(x, dtype), engine.matrix(x, dtype)
    trace = recorded(engine, lambda _: ops.linear(*operands, round_inputs=True))
    assert any(kernel in dispatch.kernel for dispatch in trace.ops[-1].dispatches)
    path = sent(trace)
    monkeypatch.setenv("LAPILLI_GLSLANG", "no-such-compiler")
    assert Compiler().path is None
    assert lp.Trace.load(path).blame().ok


def test_a_software_drivers_own_kernels_replay(one_engine):
    """On lavapipe 26 these read through buffer addresses."""
    x = one_engine.matrix(np.tile(X, (8, 1)))
    with one_engine.record() as trace:
        ops.softmax(ops.linear(x, x) / 100)
        ops.linear(x[:1], x)
    report = trace.blame()
    assert report.passed == trace.ops, str(report)


@pytest.mark.parametrize(
    ("name", "culprit", "passed"),
    [("version-1", "driver", 0), ("version-1-winograd", None, 2), ("version-2", None, 4)],
)
def test_the_traces_of_earlier_releases_are_judged(name, culprit, passed):
    report = lp.Trace.load(STORED / f"{name}.lptrace").blame()
    assert (report.culprit, len(report.passed), report.unchecked) == (culprit, passed, [])


@pytest.mark.parametrize("limit", [{"subgroup_size": 0}, {"shared_bytes": (1, 2)}])
def test_damaged_limits_are_refused(emulated, sent, limit):
    trace = recorded(emulated("amd-rdna3"), ops.relu)
    path = sent(trace, limits=trace.machines[0].limits | limit)
    with pytest.raises(lp.FormatError, match="replay: the recorded"):
        lp.Trace.load(path).blame()


def test_a_card_that_is_none_of_ours_keeps_its_own_subgroup_size(sent):
    like = cards.described()["amd-gcn"]
    limits = replace(like.limits, subgroup_size=128, subgroup_sizes=(128, 128))
    adreno = replace(like, name="Adreno", vendor="Qualcomm", limits=limits)
    header = "#extension GL_KHR_shader_subgroup_arithmetic : require"
    body = "y_store(i, x_load(i) * subgroupAdd(1.0) / 128.0);"
    with lp.Engine(cards.emulate(adreno)) as engine:
        path = sent(recorded(engine, define("wide", body, header)), "Adreno")
    assert lp.Trace.load(path).blame().ok

"""A kernel with a planted fault gives way to the next lowering, once and for all."""

import warnings

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.conformance import first_use, runner
from lapilli.engine.lowering.target import Target
from lapilli.ops.norm import softmax
from tests.engine.profiles import CARD
from tests.engine.test_profiles import lowerings

X = np.random.default_rng(0).standard_normal((6, 300)).astype(np.float32)
SOFTMAX = np.exp(X) / np.exp(X).sum(1, keepdims=True)
SUM = "v = subgroup_reduce(v);"
FAULTS = {"wrong": "v = subgroup_reduce(v + v);", "unbuilt": "v = no_such_function(v);"}


@pytest.fixture(autouse=True)
def cold(monkeypatch, tmp_path, one_engine):
    if "subgroup_arithmetic" not in one_engine.device.features:
        pytest.skip("the fault is planted in a subgroup's sum")
    monkeypatch.delenv("LAPILLI_VERIFY")
    monkeypatch.setenv("LAPILLI_CACHE_DIR", str(tmp_path))


def plant(monkeypatch, right, wrong):
    assert right in softmax.KERNEL.text
    monkeypatch.setitem(vars(softmax.KERNEL), "text", softmax.KERNEL.text.replace(right, wrong))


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
    (path,) = (tmp_path / "faults").iterdir()
    (message,) = [str(w.message) for w in said if "first-use" in str(w.message)]
    assert "without subgroup_arithmetic" in message
    assert str(path) in message
    trace = lp.Trace.load(path)
    assert len(trace.ops) == 1
    assert trace.check().ok == (fault == "unbuilt")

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


def test_a_fault_that_the_feature_does_not_cause_is_not_held_against_it(monkeypatch, tmp_path):
    plant(monkeypatch, "return floatBitsToUint(v);", "return floatBitsToUint(v * 1.01);")
    with lp.Engine() as engine, pytest.warns(UserWarning, match="doctor --full"):
        softmax_on(engine)
    assert not (tmp_path / "verdicts").exists()


@pytest.mark.parametrize("name", ["this", "amd-rdna4", "nvidia-ampere", "intel-arc-b", "apple"])
def test_each_kernel_with_an_optional_feature_has_a_probe(engines, name):
    target = Target.of(CARD.get(name, engines("direct").device))
    used = {
        d.variant for recipes in lowerings(target).values() for r in recipes for d in r.dispatches
    }
    guarded = [variant for variant in used if first_use.feature_of(variant)]
    assert guarded
    assert [variant for variant in guarded if not first_use.probe_for(variant, target, {})] == []

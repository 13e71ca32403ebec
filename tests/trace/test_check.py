import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from tests.trace import frames, programs
from tests.trace.faults import WRONG_EPS, broken, wrong_constant
from tests.trace.programs import NORM, random


def test_a_healthy_run_passes(healthy):
    report = healthy.check()
    assert (report.ok, report.first_failure, len(report.passed)) == (True, None, 4)
    assert "Judged the recorded outputs" in str(report)


def test_an_error_is_blamed_where_it_starts_and_not_where_it_spreads(healthy, faulty, reloaded):
    assert not np.allclose(programs.result(faulty), programs.result(healthy), atol=1e-4)
    report = reloaded(faulty).check()
    assert (report.ok, [op.index for op in report.failures]) == (False, [NORM])
    worst, op = report.worst[NORM], report.first_failure
    assert worst.actual == op.outputs[0].numpy()[worst.element]
    assert worst.expected == pytest.approx(
        healthy.ops[NORM].outputs[0].numpy()[worst.element], 1e-4
    )
    for words in (
        "op 1 layer_norm in block/norm",
        op.source,
        "kernel   norm",
        str(list(worst.element)),
    ):
        assert words in str(report)


def test_the_first_nan_from_finite_inputs_is_named(one_engine):
    x = one_engine.matrix([1.0, 0.0, 2.0, 3.0])
    with one_engine.record() as trace:
        x + float("inf")
        one_engine.matrix([np.nan, 1, 1, 1]) + 1
        (x / x) + 1
    report = trace.check()
    assert (report.ok, report.first_nonfinite.index) == (True, 2)
    assert "as its contract allows: op 2 divide" in str(report)


def test_a_nan_that_the_contract_does_not_give_is_a_failure(one_engine):
    with broken(one_engine, wrong_constant("eps", -1e9), contract="layer_norm"):
        report = programs.recorded(one_engine).check()
    assert report.failures == [report.first_nonfinite]
    assert report.document()["first_failure"]["worst"]["actual"] == "nan"


def test_without_outputs_a_replay_is_judged(one_engine, reloaded):
    trace = reloaded(programs.faulty(one_engine, "inputs"))
    report = trace.check(one_engine)
    assert (report.ok, report.replayed) == (True, True)
    assert "Judged a replay's outputs" in str(report)
    with broken(one_engine, WRONG_EPS, contract="layer_norm"):
        assert trace.check(one_engine).first_failure.scope == "block/norm"


def test_without_values_nothing_passes(one_engine):
    report = programs.recorded(one_engine, "none").check()
    assert (report.ok, report.first_failure, len(report.unchecked)) == (False, None, 4)
    assert "Unchecked, as the values of its outputs were not recorded: op 0, 1, 2, 3" in str(report)


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("contract", "theirs", "the contract theirs (version 1) is not known here"),
        ("version", 2, "the contract add (version 2) is not known here"),
        ("attributes", {"later": 1}, "it has no reference"),
    ],
)
def test_an_op_of_an_unknown_contract_is_unchecked(healthy, key, value, reason):
    report = lp.Trace.load(frames.edited(healthy, b"LOWR", [key], value)).check()
    assert ([op.index for op in report.unchecked], len(report.passed)) == ([3], 3)
    assert reason in str(report)


def test_a_live_check_raises_at_the_op_and_leaves_the_engine_usable(monkeypatch, binding):
    monkeypatch.setenv("LAPILLI_CHECK", "1")
    with lp.Engine(binding=binding) as engine:
        with broken(engine, WRONG_EPS, contract="layer_norm"):
            with pytest.raises(
                lp.CheckError, match=r"(?s)layer_norm in block/norm.*programs.py.*expected"
            ):
                programs.block(engine)
            with pytest.raises(lp.CheckError):
                lp.capture(ops.layer_norm)(engine.matrix(random(2, 12, 16)))
        trace = programs.recorded(engine)
        with broken(engine, WRONG_EPS, contract="layer_norm"):  # a replay reports, and goes on
            assert trace.replay(engine).check().first_failure.index == NORM

"""Where a NaN or an infinity comes from."""

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.cli.main import main
from tests.trace.programs import random


def masked_overflow(engine, size=300.0):
    """Ops 0 to 2 make a mask, and op 3 overflows at [2, 1]."""
    keep, x = engine.matrix([1, 1, 1, 0], "float16"), np.ones((4, 8), np.float16)
    weight = x.copy()
    x[2, 5] = weight[1, 5] = size
    mask = (1 - keep) * -60000.0 * 2.0
    return ops.softmax(ops.linear(engine.matrix(x), engine.matrix(weight)) + mask)


def checked(engine, program, *arguments):
    with engine.record() as trace:
        program(*arguments)
    return trace.check()


def test_a_mask_does_not_hide_the_overflow_that_reaches_the_result(one_engine):
    report = checked(one_engine, masked_overflow, one_engine)
    assert ([op.index for op in report.non_finite], report.first_nonfinite.index) == ([3, 2], 2)
    assert [entry["reaches_result"] for entry in report.document()["non_finite"]] == [True, False]
    for words in ("[2, 1] is inf", "90007", "from 1 to 300", "65504", "input 0 is -60000"):
        assert words in str(report)


def test_an_overflow_is_found_beside_infinities_that_were_there(one_engine):
    x = one_engine.matrix([-np.inf, 1, 60000], "float16")
    report = checked(one_engine, lambda: (x + x) + 1)
    assert [(o.op.index, o.beginning.element) for o in report.origins] == [(0, (2,))]


def test_a_row_that_is_all_masked_begins_a_nan(one_engine):
    x = one_engine.matrix(random(2, 4))
    keep = one_engine.matrix([[True], [False]])
    report = checked(one_engine, lambda: ops.softmax(ops.where(keep, x, -np.inf)) * 2)
    assert [op.contract.name for op in report.non_finite] == ["softmax"]


def test_in_a_fused_op_the_part_is_named(one_engine):
    x = one_engine.matrix([1.0, 50.0], "float16")
    report = checked(one_engine, lp.capture(lambda x: ops.exp(x * 2.0) - 1.0), x)
    assert report.non_finite[0].contract.name == "fused_elementwise"
    assert "exp, number 2 of 3" in str(report)


def test_a_weight_that_already_holds_one_is_named_once(one_engine):
    weight = one_engine.matrix(np.where(np.eye(4), np.nan, 1))
    report = checked(
        one_engine, lambda: ops.linear(ops.linear(one_engine.ones((2, 4)), weight), weight)
    )
    assert report.non_finite == []
    assert str(report).count("input 1 of op 1 linear, float32[4, 4], already holds 4 NaN") == 1
    assert len(report.document()["non_finite_inputs"]) == 1


def test_a_live_check_stops_at_the_op_but_not_at_a_mask(monkeypatch):
    monkeypatch.setenv("LAPILLI_CHECK", "finite")
    with lp.Engine(binding="direct") as engine:
        with pytest.raises(lp.CheckError, match=r"(?s)linear makes a NaN or an infinity.*\[2, 1\]"):
            masked_overflow(engine)
        assert masked_overflow(engine, 1.0).numpy()[0, 3] == 0
        with pytest.raises(lp.CheckError, match=r"(?s)relu is given.*1 NaN"):
            ops.relu(engine.matrix([np.nan]))


def test_reduce_goes_to_the_overflow_and_keeps_it(one_engine, tmp_path):
    with one_engine.record() as trace:
        masked_overflow(one_engine)
    trace.save(tmp_path / "run.lptrace")
    assert main(["trace", "reduce", str(tmp_path / "run.lptrace")]) == 0
    (op,) = lp.Trace.load(tmp_path / "run.reduced.lptrace").check().non_finite
    assert (op.contract.name, op.inputs[0].shape) == ("linear", (1, 8))

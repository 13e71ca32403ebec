import numpy as np

import lapilli as lp
from tests.trace import frames, programs
from tests.trace.faults import broken, wrong_constant
from tests.trace.programs import NORM, random


def test_equal_runs_do_not_part(one_engine, healthy):
    report = healthy.diff(programs.recorded(one_engine))
    assert (report.ok, report.first_failure, report.growth) == (True, None, [])


def test_runs_part_at_the_broken_op_and_the_difference_is_followed(healthy, faulty):
    report = healthy.diff(faulty)
    assert (report.ok, report.failures) == (False, [healthy.ops[NORM]])
    assert [step.index for step in report.growth] == [1, 2, 3]
    gap = np.abs(programs.result(healthy).astype(float) - programs.result(faulty)).max()
    assert report.growth[-1].largest == gap
    assert "the contract is broken in B" in str(report)
    assert "the contract is broken in A" in str(faulty.diff(healthy))


def test_rounding_that_later_ops_magnify_is_no_parting(one_engine):
    def run():
        with one_engine.record() as trace:
            (one_engine.matrix(np.full(8, 3.0)) / 3.0 - 1.0) * 1e9
        return trace

    next_float = int(np.float32(3).view(np.uint32)) + 1
    with broken(one_engine, wrong_constant("scalar1", next_float), contract="divide"):
        nudged = run()
    report = run().diff(nudged)
    assert report.ok
    assert report.growth[0].largest < 1e-6 < 10 < report.growth[-1].largest


def test_runs_that_were_given_other_inputs_part_where_those_enter(one_engine, healthy):
    report = healthy.diff(programs.recorded(one_engine, seed=9))
    assert report.first_failure.index == 0
    assert "given other values for input 0" in str(report)


def test_runs_part_at_another_number_another_op_or_an_early_end(one_engine):
    x = one_engine.matrix(random(8))

    def run(program):
        with one_engine.record() as trace:
            program(x + 1)
        return trace

    base = run(lambda y: y * 2)
    for other, reason in [
        (run(lambda y: y * 3), "B was called with b=3"),
        (run(lambda y: y + 2), "B calls add"),
        (run(lambda y: y), "B ends before it"),
    ]:
        report = base.diff(other)
        assert report.first_failure is base.ops[1]
        assert reason in str(report)
    assert run(lambda y: y).diff(base).first_failure is base.ops[1]


def test_a_nan_in_one_run_alone_is_a_parting(one_engine, healthy):
    with broken(one_engine, wrong_constant("eps", -1e9), contract="layer_norm"):
        report = healthy.diff(programs.recorded(one_engine))
    assert [op.index for op in report.failures] == [NORM]
    assert report.document()["growth"][0]["largest"] == "inf"


def test_what_cannot_be_compared_is_unchecked(one_engine, healthy, faulty):
    report = healthy.diff(programs.recorded(one_engine, "none"))
    assert (report.ok, len(report.unchecked)) == (False, 4)
    a, b = (lp.Trace.load(frames.edited(t, b"LOWR", ["version"], 2)) for t in (healthy, faulty))
    assert [op.index for op in a.diff(b).unchecked] == [3]


def test_a_result_that_is_read_and_uploaded_again_is_no_parting(one_engine):
    def run():
        with one_engine.record() as trace:
            read = (one_engine.matrix(random(8)) / 3.0).numpy()
            one_engine.matrix(read[2:] * 10) * 100.0
        return trace

    next_float = int(np.float32(3).view(np.uint32)) + 1
    with broken(one_engine, wrong_constant("scalar1", next_float), contract="divide"):
        nudged = run()
    report = run().diff(nudged)
    assert (report.ok, [step.index for step in report.growth]) == (True, [0, 1])

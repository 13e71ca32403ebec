import runpy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lapilli as lp
from lapilli import ops
from tests.trace import frames, programs
from tests.trace.faults import WRONG_EPS, broken, dropped_tail, one_percent
from tests.trace.programs import NORM, names, random


def shapes(trace):
    return [item.shape for item in trace.ops[0].inputs if item]


def test_on_the_faulty_card_each_smaller_case_is_run_again(one_engine, reloaded):
    with broken(one_engine, WRONG_EPS, contract="layer_norm"):
        small = reloaded(programs.recorded(one_engine).reduce(NORM))
        assert not small.replay(one_engine).check().ok
    assert (names(small), shapes(small)) == (["layer_norm"], [(1, 1, 16), (16,), (16,)])
    assert (small.check().first_failure.index, small.ops[0].scope) == (0, "block/norm")
    assert "was run again" in str(small)
    assert small.replay(one_engine, exact=True).check().ok


def test_shrinking_stops_where_the_fault_goes(one_engine):
    with broken(one_engine, WRONG_EPS, when=lambda recipe: recipe.inputs[0].size >= 5 * 16):
        with one_engine.record() as trace:
            ops.layer_norm(one_engine.matrix(random(24, 16)))
        assert shapes(trace.reduce(0)) == [(6, 16)]


def test_elsewhere_the_recorded_values_are_sliced_and_it_says_so(faulty, reloaded, one_engine):
    small, original = reloaded(reloaded(faulty).reduce(NORM)), faulty.ops[NORM]
    batch, row, _ = faulty.check().worst[NORM].element
    assert_array_equal(
        small.ops[0].outputs[0].numpy()[0, 0], original.outputs[0].numpy()[batch, row]
    )
    assert shapes(small)[0] == (1, 1, 16)
    assert small.ops[0].dispatches[0].push_constants == original.dispatches[0].push_constants
    assert "slices of the recorded values" in str(small.check())
    assert not small.check().ok
    with pytest.raises(lp.UnsupportedError, match="larger call it was cut from"):
        small.replay(one_engine, exact=True)


def test_slicing_keeps_the_rows_that_are_wrong(one_engine):
    x = one_engine.matrix(random(512, 16, seed=7))
    with broken(one_engine, dropped_tail, contract="add"), one_engine.record() as trace:
        x + x[:, ::-1]
    small = trace.reduce(0)
    assert (shapes(small), small.check().ok) == ([(1, 16), (1, 16)], False)
    assert (small.ops[0].inputs[0].numpy() == x.numpy()[256:]).all(axis=1).any()


def test_an_axis_that_the_result_depends_on_is_never_sliced(one_engine):
    with broken(one_engine, WRONG_EPS, contract="layer_norm"), one_engine.record() as trace:
        ops.layer_norm(one_engine.matrix(random(1, 20_000)))
    small = trace.reduce(0)
    assert shapes(small) == [(1, 20_000)]
    assert "cannot be sliced" in small.notes[0]


def test_a_large_weight_shrinks_along_its_outputs(one_engine, tmp_path):
    x, weight, bias = (one_engine.matrix(random(*s)) for s in ((2, 12, 16), (4096, 16), (4096,)))
    with broken(one_engine, one_percent, contract="linear"), one_engine.record() as trace:
        ops.linear(x, weight, bias)
    small = trace.reduce(0)
    assert (shapes(small), small.check().ok) == ([(1, 1, 16), (512, 16), (512,)], False)


def test_a_reduced_trace_holds_nothing_of_the_storage_around_a_view(one_engine, tmp_path):
    array = random(4, 16)
    with one_engine.record() as trace:
        (one_engine.matrix(array) * 1.0)[1] + 1
    small = trace.reduce(1)
    small.save(tmp_path / "t")
    assert [row.tobytes() in (tmp_path / "t").read_bytes() for row in array[:2]] == [False, True]
    assert small.check().ok
    assert "keeps its size" in small.notes[0]


def test_a_trace_of_inputs_is_replayed_to_reach_the_op(one_engine, reloaded):
    trace = reloaded(programs.recorded(one_engine, "inputs"))
    with broken(one_engine, WRONG_EPS, contract="layer_norm"):
        small = trace.reduce(NORM, one_engine)
    assert (shapes(small)[0], small.check().ok) == ((1, 1, 16), False)


@pytest.mark.parametrize(("index", "error"), [(4, lp.OutOfRangeError), (None, lp.DTypeError)])
def test_a_bad_index_is_refused(healthy, index, error):
    with pytest.raises(error, match="reduce"):
        healthy.reduce(index)


def test_the_script_fails_on_the_faulty_card_alone(faulty, tmp_path, monkeypatch, one_engine):
    scope = '"""\nraise RuntimeError\u2028\r"""'
    stored = frames.frames_of(faulty.reduce(NORM))
    place = [kind for kind, _ in stored].index(b"CALL")
    lp.Trace.load(frames.with_value(stored, place, ["scope"], scope)).script(tmp_path / "bug.py")
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(tmp_path / "bug.py"), run_name="__main__")
    card = lp.Engine()
    monkeypatch.setattr(lp, "Engine", lambda: card)
    with broken(card, WRONG_EPS, contract="layer_norm"), pytest.raises(SystemExit, match="1"):
        runpy.run_path(str(tmp_path / "bug.py"), run_name="__main__")


def test_an_output_that_sums_over_the_rows_is_dropped_when_they_are_sliced(one_engine, reloaded):
    x, weight, grad = (one_engine.matrix(random(*s)) for s in ((12, 16), (16, 16), (12, 16)))
    with one_engine.record() as trace:
        ops.linear_backward(x, weight, grad, output_mask=(True, False, True))
    stored, dx = frames.frames_of(trace), trace.ops[0].outputs[0].numpy()
    place = [data for _, data in stored].index(dx.tobytes())
    dx[7] = np.inf
    small = lp.Trace.load(frames.replaced(stored, place, dx.tobytes())).reduce(0, one_engine)
    assert shapes(small) == [(1, 16), (16, 16), (1, 16)]
    assert [output and output.has_value for output in small.ops[0].outputs] == [True, None, False]
    assert not reloaded(small).check().ok

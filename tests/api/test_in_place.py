"""`+=` and the other augmented assignments write where NumPy's do."""

import operator
from types import SimpleNamespace

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from tests.api.helpers import assert_close, assert_same, numbered

WHOLE = ["iadd", "isub", "imul", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"]


@pytest.mark.parametrize("name", [*WHOLE, "itruediv", "imatmul"])
def test_each_operator_writes_through_a_view(one_engine, name):
    dtype = np.int32 if name in WHOLE else np.float32
    expected, other = numbered((4, 4)).astype(dtype), numbered((2, 2)).astype(dtype)
    x = one_engine.matrix(expected)
    view = x[1:3, ::2]
    assert getattr(operator, name)(view, one_engine.matrix(other)) is view
    getattr(operator, name)(expected[1:3, ::2], other)
    assert_close(x, expected)


def momentum(x):
    for parameter, velocity in zip(x[:2], x[2:], strict=True):
        velocity *= 2
        velocity += 1
        parameter -= velocity


def overlapping(x):
    x[1:] += x[:-1]
    x += x.T
    x -= x[0]
    x += x


def indexed(x):
    x[1] += 5
    x[0, 0] -= 7
    x[[0, 2, 0], [1, 1, 1]] += 100


def through_an_intermediate(x):
    y = x * 2
    row, before = y[0], y + 0
    y += 1
    row *= 3
    y -= x
    x[...] = y + before + row


def through_an_odd_view(x):
    tail = x.reshape(-1)[1:]
    tail += 1


@pytest.mark.parametrize("mode", ["eager", "argument", "closure"])
@pytest.mark.parametrize(
    ("steps", "dtype"),
    [
        *(
            (steps, "float32")
            for steps in (momentum, overlapping, indexed, through_an_intermediate)
        ),
        (through_an_odd_view, "float16"),
    ],
)
def test_updates_give_numpys_values(one_engine, steps, dtype, mode):
    expected = numbered((4, 4)).astype(dtype)
    x = one_engine.matrix(expected)
    captured, closure = lp.capture(steps), lp.capture(lambda: steps(x))
    run = {"eager": lambda: steps(x), "argument": lambda: captured(x), "closure": closure}[mode]
    run()
    with one_engine.record() as trace:
        run()
    steps(expected)
    steps(expected)
    assert_same(x, expected)
    assert trace.check().ok
    assert trace.diff(trace.replay(one_engine)).ok


def test_a_captured_attribute_counts_every_call(one_engine):
    state = SimpleNamespace(n=one_engine.zeros((), "int32"))

    @lp.capture
    def count():
        state.n += 1
        return state.n

    assert [int(count()) for _ in range(3)] == [1, 2, 3]


def test_state_that_each_replay_would_make_anew_is_refused(one_engine):
    state = SimpleNamespace()

    @lp.capture
    def count():
        state.n = one_engine.zeros(())
        state.n += 1

    with pytest.raises(lp.CaptureError, match="both makes and keeps"):
        count()


def test_an_updated_intermediate_still_fuses(one_engine):
    weight = one_engine.matrix(np.eye(4))

    @lp.capture
    def block(x):
        y = ops.linear(x, weight)
        y += x
        return y

    with one_engine.record() as trace:
        assert_same(block(weight), 2 * np.eye(4))
    assert [op.contract.name for op in trace.ops] == ["fused_linear"]


def test_the_type_stays(one_engine):
    x = one_engine.matrix([1, 2], "float16")
    x += one_engine.matrix([0.5, 0.25])
    assert x.dtype == lp.float16
    assert x.tolist() == [1.5, 2.25]


@pytest.mark.parametrize(
    ("values", "update", "other", "error", "message"),
    [
        ([1, 2], operator.iadd, 0.5, lp.DTypeError, r"\+=: the result is float32.*int32"),
        ([1, 2], operator.itruediv, 2, lp.DTypeError, "x = x / y"),
        ([True, False], operator.iadd, 1, lp.DTypeError, "the result is int32.*bool"),
        ([1.0, 2.0], operator.imul, np.ones((1, 2)), lp.ShapeError, r"\[1, 2\].*\[2\]"),
        ([[1.0, 2.0]], operator.imatmul, np.ones((2, 1)), lp.ShapeError, r"@=.*\[1, 1\]"),
    ],
)
def test_a_result_that_does_not_fit_is_refused(one_engine, values, update, other, error, message):
    x = one_engine.matrix(values)
    with pytest.raises(error, match=message):
        update(x, other)
    assert x.tolist() == values


def test_a_broadcast_view_is_not_updated(one_engine):
    view = ops.broadcast_to(one_engine.zeros(2), (3, 2))
    with pytest.raises(lp.ArgumentError, match="broadcast view"):
        view += 1

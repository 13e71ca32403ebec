"""Mistakes in and around a captured function are named, change nothing, and leave it usable."""

import inspect
import types

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops


@pytest.fixture
def x(one_engine):
    return one_engine.matrix([2.0])


@pytest.mark.parametrize("read", [lp.Matrix.numpy, bool, float, int])
def test_reading_a_value_names_the_line(x, read):
    @lp.capture
    def function(x):
        return read(x + 1)

    line = inspect.getsourcelines(function)[1] + 2
    with pytest.raises(lp.CaptureError, match=rf"test_errors\.py:{line}: .* reads a value"):
        function(x)
    assert float(x + 1) == 3


def test_a_bad_op_raises_where_it_is_called_and_nothing_has_run(x):
    @lp.capture
    def function(x):
        x.assign(0)
        return ops.linear(x, x)

    for _ in range(2):
        with pytest.raises(lp.ShapeError, match="linear") as raised:
            function(x)
        assert "function" in [entry.name for entry in raised.traceback]
    assert float(x) == 2


def test_a_matrix_that_leaks_out_has_no_values(x):
    leaked = []
    lp.capture(lambda x: leaked.append(x + 1))(x)
    warm = lp.capture(ops.relu)
    warm(x)
    closing_over = lp.capture(lambda y: y + leaked[0])
    for use in (lp.Matrix.numpy, ops.relu, warm, lp.capture(ops.relu), lambda _: closing_over(x)):
        with pytest.raises(lp.CaptureError, match="made inside a captured function"):
            use(leaked[0])


@pytest.mark.parametrize(
    "wrap", [lambda y: types.SimpleNamespace(y=y), lambda y: {y}, lambda y: (v for v in [y])]
)
def test_results_in_an_unknown_container_are_refused(x, wrap):
    with pytest.raises(lp.CaptureError, match="use tuples, lists, dicts or dataclasses"):
        lp.capture(lambda x: wrap(x + 1))(x)


@pytest.mark.parametrize("value", [np.ones(1), bytearray(1), [{"deep": np.ones(1)}]])
def test_an_argument_that_cannot_select_a_program_is_refused(x, value):
    with pytest.raises(lp.DTypeError, match=r"not (ndarray|bytearray); upload"):
        lp.capture(lambda x, other: x)(x, value)


def test_a_container_that_holds_itself_is_refused(x):
    loop = [x]
    loop.append(loop)
    with pytest.raises(lp.LimitError, match="nested"):
        lp.capture(len)(loop)


def test_only_a_function_can_be_captured():
    with pytest.raises(lp.DTypeError, match="expected a function"):
        lp.capture(3)


def test_one_program_runs_on_one_engine(x):
    with lp.Engine(binding="direct") as other, pytest.raises(lp.EngineMismatchError):
        lp.capture(lambda a, b: (a + 1, b + 1))(x, other.matrix([1.0]))


def test_a_replay_without_memory_writes_nothing(binding, monkeypatch):
    monkeypatch.setenv("LAPILLI_MEMORY_LIMIT", "4")
    with lp.Engine(binding=binding) as engine:
        calls = engine.zeros(1)

        @lp.capture
        def function(x):
            calls.assign(calls + 1)
            return x + 1

        x, kept = engine.zeros(2**17), []
        with pytest.raises(lp.OutOfMemoryError, match="function"):
            kept.extend(function(x) for _ in range(100))
        assert float(calls) == len(kept) > 0
        kept.clear()
        for size in (2**18 + 2**12, 2**19):  # the result finds no room, and then the arena
            with pytest.raises(lp.OutOfMemoryError):
                function(engine.zeros(size))
            assert engine.memory().live_bytes < 2**21
        assert function(x).numpy().min() == 1

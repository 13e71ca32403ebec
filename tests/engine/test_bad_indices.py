"""A bad index reaches the callers whose results depend on it, and nobody else."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops

TABLE = np.arange(8, dtype=np.float32).reshape(4, 2) + 1


@pytest.fixture(params=["eager", "captured"])
def look_up(request, engine):
    table = engine.matrix(TABLE)

    def function(indices):
        return ops.embedding(indices, table) * 2

    run = lp.capture(function) if request.param == "captured" else function
    yield lambda index: run(engine.matrix([index]))
    engine.synchronize()  # nothing is left for the next test


def on_another_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def raises_for(index):
    return pytest.raises(lp.OutOfRangeError, match=f"embedding: the index {index} is out of range")


def test_another_thread_reads_its_own_result_first(engine, look_up):
    bad = look_up(99)
    assert on_another_thread(lambda: look_up(1).numpy().tolist()) == [[6, 8]]
    on_another_thread(engine.synchronize)
    with raises_for(99):
        bad.numpy()


def test_every_read_by_any_route_raises(engine, look_up, tmp_path):
    bad = look_up(99)
    routes = [
        lp.Matrix.numpy,
        lp.Matrix.tolist,
        np.asarray,
        np.from_dlpack,
        np.sum,
        repr,
        lambda x: float(x[0, 1]),
        lambda x: copy.copy(x).numpy(),
        lambda x: lp.capture(lambda y: y + 1)(x).numpy(),
        lambda x: x[x > 0],
        lambda x: lp.save(tmp_path / "x.safetensors", {"x": x}),
    ]
    for read in routes * 2:
        with raises_for(99):
            read(bad)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrap", [lambda function: function, lp.capture], ids=["eager", "captured"])
def test_only_the_rows_that_rest_on_it_raise_and_only_until_they_are_overwritten(one_engine, wrap):
    table, state = one_engine.matrix(TABLE), one_engine.zeros((3, 2))

    @wrap
    def store(index):
        state[1] = ops.embedding(index, table)

    store(one_engine.matrix(7))
    state[0] += 1
    assert wrap(lambda: state[0] + state[2])().tolist() == [1, 1]
    state[1, :1] = 5
    for read in (state.numpy, wrap(lambda: state[1] * 0)().numpy):
        with raises_for(7):
            read()
    store(one_engine.matrix(0))
    assert state.tolist() == [[1, 1], [1, 2], [0, 0]]


def test_a_captured_calls_unrelated_results_and_state_stay_usable(engine):
    table, steps = engine.matrix(TABLE), engine.zeros(())

    @lp.capture
    def step(first, second):
        steps[...] += 1
        return ops.embedding(first, table), ops.embedding(second, table), first * 2

    bad, good, doubled = step(engine.matrix(9), engine.matrix(1))
    assert (good.tolist(), int(doubled), float(steps)) == ([3, 4], 18, 1)
    with raises_for(9):
        bad.numpy()


def test_a_target_that_lacks_a_write_raises_until_it_is_overwritten(one_engine):
    x = one_engine.zeros(3)
    x[one_engine.matrix([0, 3])] = 1
    for _ in range(2):
        with pytest.raises(lp.OutOfRangeError, match="assign: the index 3"):
            x.numpy()
        x += 1
    x[...] = 2
    assert x.tolist() == [2, 2, 2]


def test_one_bad_row_outlasts_very_many_later_writes(one_engine):
    table, rows = one_engine.matrix(TABLE), one_engine.zeros((200, 2))
    bad, good = (ops.embedding(one_engine.matrix(index), table) for index in (5, 0))
    for row in range(200):
        rows[row] = bad if row == 3 else good
    assert rows[100].tolist() == [1, 2]
    with raises_for(5):
        rows[3].numpy()


def test_it_follows_the_result_through_later_ops_and_to_other_threads(engine, look_up):
    state = engine.zeros((2, 2))
    state[:1].assign(look_up(-1))
    state[1:].assign(5)
    later = lp.capture(lambda: state + 1)() + 1
    for read in (lambda: on_another_thread(later.numpy), later.numpy):
        with raises_for(-1):
            read()
    state.assign(1)
    assert on_another_thread(state.numpy).all()


def test_each_of_many_results_in_flight_has_its_own_verdict(look_up):
    indices = [index if index % 25 == 24 else index % 4 for index in range(80)]
    for index, result in reversed([(index, look_up(index)) for index in indices]):
        if index < 4:
            assert np.array_equal(result.numpy()[0], 2 * TABLE[index])
        else:
            with raises_for(index):
                result.numpy()


def test_one_whose_result_is_never_read_is_raised_by_its_threads_synchronize(engine, look_up):
    look_up(4)
    assert look_up(0).numpy().all()
    with raises_for(4):
        engine.synchronize()

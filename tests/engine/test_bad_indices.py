"""A bad index reaches the callers whose results depend on it, and nobody else."""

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
    assert bad.numpy().tolist() == [[0, 0]]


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

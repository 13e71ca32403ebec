"""Whatever a signal's handler raises, and wherever, the engine goes on with right values."""

import collections
import gc
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from tests.interrupting import interruptions

# Python drops an exception that lands in a generator which is being collected.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def is_unlocked(engine):
    def try_lock():
        lock = engine.core.lock
        return lock.acquire(blocking=False) and (lock.release() or True)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(try_lock).result()


@pytest.mark.parametrize("disabled", ["", "unified_memory"], ids=["mapped", "staged"])
def test_no_op_is_lost_or_repeated(binding, disabled, monkeypatch):
    monkeypatch.setenv("LAPILLI_DISABLE", disabled)
    with lp.Engine(binding=binding) as engine:
        pair, done, before = engine.zeros(2), [], 1

        def work():
            pair[...] += engine.matrix([1.0, 2.0])
            done.append(True)
            pair.numpy()

        work()
        for _ in interruptions(work, 300):
            assert is_unlocked(engine)
            first, second = pair.numpy()
            assert second == 2 * first
            assert first - before in ((1,) if done else (0, 1))
            before = first
            done.clear()


def test_no_buffer_leaks_and_no_finalizer_swallows_the_exception(engine, monkeypatch):
    x, dropped = engine.ones(2), []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: dropped.append(repr(report.object)))

    def live_bytes():
        engine.synchronize()
        gc.collect()
        return engine.memory().live_bytes

    (x + 1).numpy()
    before = live_bytes()
    collections.deque(interruptions(lambda: (x + 1).numpy(), 1000), maxlen=0)
    assert live_bytes() == before
    assert [place for place in dropped if not place.startswith("<generator")] == []


@pytest.mark.parametrize("stage", ["recording", "replaying"])
def test_a_captured_call_happens_wholly_or_not_at_all(engine, stage):
    table, index = engine.matrix([[1.0, 2.0]]), engine.matrix(0)
    total, calls = engine.zeros(2), engine.zeros(())

    def step(index):
        total[...] += ops.embedding(index, table)
        calls[...] += 1
        return total * 1

    captured = [lp.capture(step)]

    def work():
        if stage == "recording":
            captured[0] = lp.capture(step)
        captured[0](index).numpy()

    work()
    for _ in interruptions(work, 60):
        assert is_unlocked(engine)
        count = float(calls)
        assert total.tolist() == [count, 2 * count]
        assert captured[0](index).tolist() == [count + 1, 2 * count + 2]


def test_a_bad_result_stays_unreadable_until_its_overwrite_is_queued(one_engine):
    table = one_engine.matrix(np.ones((1, 2)))
    bad = ops.embedding(one_engine.matrix(5), table)
    x = bad.copy()
    for _ in interruptions(lambda: x.assign(table[0]), 1000):
        try:
            values = x.tolist()
        except lp.OutOfRangeError:
            continue
        assert values == [1, 1]
        x.assign(bad)


def test_ctrl_c_breaks_into_a_wait_and_the_work_is_finished_later(layer, binding):
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with lp.Engine(binding=binding) as engine:
            x = engine.matrix([0.0])
            for _ in range(200):
                x = x + 1
            before, layer.interrupt_at = layer.submissions, 1
            with pytest.raises(KeyboardInterrupt):
                engine.synchronize()
            assert layer.submissions == before + 1
            assert not engine._runtime.queue.idle
            assert x.numpy() == 200
    finally:
        signal.signal(signal.SIGINT, outer)

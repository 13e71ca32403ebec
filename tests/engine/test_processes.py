"""Threads, forks and the interpreter's exit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import lapilli as lp
from lapilli import ops


def in_threads(count, work):
    start = threading.Barrier(count)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, range(count)))


def linears(engine, number, count):
    x, weight = engine.matrix(np.full((4, 4), float(number))), engine.matrix(np.ones((4, 4)))
    return {value for _ in range(count) for value in ops.linear(x, weight).numpy().flat}


def test_threads_share_a_cold_engine(binding, tmp_path, monkeypatch):
    monkeypatch.setenv("LAPILLI_CACHE_DIR", str(tmp_path))
    with lp.Engine(binding=binding) as engine:
        found = in_threads(8, lambda number: linears(engine, number, 200))
    assert found == [{4 * number} for number in range(8)]


def test_threads_have_engines_of_their_own(python, binding):
    # Not under validation: older layers do not lock their table of instances against lookups.
    said = python(
        """
        import lapilli as lp
        from tests.engine.test_processes import in_threads, linears

        def work(number):
            with lp.Engine() as engine:
                return linears(engine, number, 20) == {4 * number}

        print(in_threads(4, work), len(set(in_threads(4, lambda _: lp.default_engine()))))
        """,
        LAPILLI_BINDING=binding,
        VK_INSTANCE_LAYERS="",
    )
    assert said == "[True, True, True, True] 1\n"


def test_a_trace_and_a_scope_belong_to_their_thread(one_engine):
    x, together = one_engine.matrix([1.0]), threading.Barrier(3)

    def work(number):
        with one_engine.record("none") as trace, one_engine.scope(str(number)):
            for _ in range(5):
                together.wait()
                x + 1
        return [op.scope for op in trace.ops]

    assert in_threads(3, work) == [[str(number)] * 5 for number in range(3)]


def test_a_forked_child_is_told_to_spawn_and_the_parent_goes_on(python, binding, forking):
    said = python(
        """
        import os, sys, threading, warnings, lapilli as lp
        warnings.simplefilter("ignore", DeprecationWarning)
        engine = lp.default_engine()
        x = engine.matrix([1.0]) + 1
        x.numpy()
        queued, held, done = x + 1, threading.Event(), threading.Event()

        def hold():  # as a thread does that is inside an op
            with engine._runtime.lock:
                held.set()
                done.wait()

        threading.Thread(target=hold).start()
        held.wait()
        if os.fork() == 0:
            for use in (lambda: x + 1, x.numpy, lp.Engine, lp.devices, lp.default_engine):
                try:
                    use()
                except lp.DeviceError as error:
                    print("'spawn'" in str(error))
            engine.close()
            sys.exit(7)
        done.set()
        print(os.waitstatus_to_exitcode(os.wait()[1]), queued.numpy())
        """,
        LAPILLI_BINDING=binding,
    )
    assert said == "True\n" * 5 + "7 [3.]\n"


def test_the_interpreter_exits_cleanly_with_engines_open(python, binding):
    said = python(
        """
        import atexit, threading, lapilli as lp
        atexit.register(lambda: print("bye"))
        first, second, closed = lp.Engine(), lp.Engine(), lp.Engine()
        step = lp.capture(lambda x: x + 1)
        orphan = step(step(closed.zeros(4)))
        closed.close()
        cycle = [first.zeros(4), step]
        cycle.append(cycle)
        x = step(second.zeros(100_000))
        for _ in range(400):
            x = x + 1

        def serve():
            try:
                while True:
                    (cycle[0] + 1).numpy()
                    serving.set()
            except lp.DeviceError:
                pass

        serving = threading.Event()
        threading.Thread(target=serve, daemon=True).start()
        serving.wait()
        """,
        LAPILLI_BINDING=binding,
    )
    assert said == "bye\n"

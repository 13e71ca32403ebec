"""LAPILLI_TRACE."""

import signal
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

import lapilli as lp
from lapilli.cli.main import main
from lapilli.trace.format.container import Container
from tests.trace import programs
from tests.trace.faults import WRONG_EPS, broken
from tests.trace.programs import names, random

START = """
import os, signal, sys
import lapilli as lp
engine = lp.Engine()
x = engine.matrix([1.0, 2.0, 3.0, 4.0]) + 1
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("LAPILLI_TRACE", str(tmp_path / "run.lptrace"))
    return tmp_path / "run.lptrace"


def python(rest):
    script = START + textwrap.dedent(rest)
    return subprocess.run([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True)


def test_an_unchanged_program_is_recorded_though_it_never_closes_its_engine(path):
    assert python("lp.capture(lambda y: y * 2)(x)").returncode == 0
    trace = lp.Trace.load(path)
    assert (names(trace), trace.complete, trace.check().ok) == (["add", "multiply"], True, True)
    assert programs.result(trace).tolist() == [4, 6, 8, 10]


def test_a_killed_program_leaves_its_ops_and_names_the_one_in_flight(one_engine, path, reloaded):
    process = python("""
        engine._runtime.binding.submit = lambda batches: os.kill(os.getpid(), signal.SIGKILL)
        with engine.scope("fatal"):
            x * 2
    """)
    assert process.returncode == -signal.SIGKILL
    trace = lp.Trace.load(path)
    assert (names(trace), trace.complete, len(trace.check().passed)) == (["add"], False, 1)
    assert "did not finish" in trace.show()
    assert "In flight: op 1 multiply in fatal" in str(reloaded(trace))
    assert programs.result(reloaded(trace.reduce(1)).replay(one_engine)).tolist() == [4, 6, 8, 10]


def test_a_lost_device_names_its_op_and_a_new_engine_goes_on(layer, path, binding):
    with lp.Engine(binding=binding) as engine:
        x = engine.matrix(random(8)) + 1
        layer.lose_at = 1
        with pytest.raises(lp.DeviceError):
            x * 2
    with lp.Engine(binding=binding) as engine:
        engine.matrix(random(8)) + 1
    trace = lp.Trace.load(path)
    assert (names(trace), trace.in_flight[0].contract.name) == (["add", "add"], "multiply")
    assert "device was lost" in trace.notes[0]
    assert "did not finish" not in str(trace)


def test_engines_and_threads_share_the_file(path):
    def work(number):
        engine = engines[number % 2]
        x = engine.matrix(random(8, seed=number))
        with engine.scope(str(number)):
            for _ in range(10):
                x = x + 1

    with lp.Engine() as first, lp.Engine(binding="direct") as second:
        engines = first, second
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        assert not lp.Trace.load(path).complete
    trace = lp.Trace.load(path)
    assert sorted(op.scope for op in trace.ops) == sorted("0123" * 10)
    assert (trace.complete, len(trace.machines), len(trace.check().passed)) == (True, 2, 40)


def test_a_second_process_records_beside_the_first(path):
    with lp.Engine() as engine:
        engine.matrix(random(8)) * 2
        assert "another process is recording" in python("").stderr
    (other,) = set(path.parent.iterdir()) - {path}
    assert [names(lp.Trace.load(file)) for file in (path, other)] == [["multiply"], ["add"]]


def test_a_forked_child_that_exits_leaves_the_file_alone(path, forking):
    python("""
        if os.fork() == 0:
            sys.exit()
        os.wait()
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert not lp.Trace.load(path).complete


def test_recording_stops_at_its_limit_with_a_warning(path, monkeypatch):
    monkeypatch.setenv("LAPILLI_TRACE_LIMIT", "0.25")

    def count_to(end):
        x = engine.zeros(4096)
        for _ in range(end):
            x = x + 1
        return x.numpy()[0]

    with lp.Engine() as engine, pytest.warns(UserWarning, match="limit of 0.25 MiB") as warned:
        assert count_to(40) == 40
    trace = lp.Trace.load(path)
    assert (len(warned), trace.complete, trace.in_flight, trace.check().ok) == (1, False, [], False)
    assert "0 failed, 0 unchecked, and the rest of the run was not recorded" in str(trace.check())
    assert main(["trace", "check", str(path)]) == 2
    assert 2**17 < path.stat().st_size <= 2**18
    assert "LAPILLI_TRACE_LIMIT" in str(trace)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"SCOPE": "block/n*"}, ["layer_norm"] * 2),
        ({"OPS": "3:5"}, ["add", "linear"]),
        ({"SCOPE": "block", "OPS": "7:"}, ["add"]),
    ],
)
def test_a_recording_can_be_narrowed(path, monkeypatch, limits, expected):
    for name, value in limits.items():
        monkeypatch.setenv(f"LAPILLI_TRACE_{name}", value)
    with lp.Engine(binding="direct") as engine:
        programs.block(engine), programs.block(engine)
    trace = lp.Trace.load(path)
    assert (names(trace), trace.check().ok) == (expected, True)
    assert "narrowed" in str(trace.check())


def test_a_narrowing_that_can_match_nothing_says_so(path, monkeypatch):
    monkeypatch.setenv("LAPILLI_TRACE_SCOPE", "typo")
    assert "no op matched" in python("").stderr
    monkeypatch.setenv("LAPILLI_TRACE_OPS", "5:2")
    with pytest.raises(lp.ArgumentError, match="START:STOP"):
        lp.Engine()


def test_a_full_disk_ends_the_recording_and_not_the_program(path, monkeypatch):
    write = Container._write

    def write_until_full(self, position, *pieces):
        write(self, position, pieces[0])
        if position:
            raise OSError(28, "No space left on device")

    with lp.Engine() as engine:
        x = engine.matrix([1.0]) + 1
        monkeypatch.setattr(Container, "_write", write_until_full)
        with pytest.warns(UserWarning, match="No space left"):
            assert (x + 1 + 1).numpy() == 4
    trace = lp.Trace.load(path)
    assert (names(trace), "stopped early" in str(trace)) == (["add"], True)


def test_values_go_to_disk_and_not_to_memory(path):
    with lp.Engine() as engine:
        x = engine.matrix(random(2**18)) + 1
        tracemalloc.start()
        try:
            for _ in range(40):
                x = x + 1
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 4 * 2**20 < 40 * 2**20 < path.stat().st_size


def test_the_op_at_which_a_live_check_raises_is_in_the_file(path, monkeypatch):
    monkeypatch.setenv("LAPILLI_CHECK", "1")
    with (
        lp.Engine() as engine,
        broken(engine, WRONG_EPS, contract="layer_norm"),
        pytest.raises(lp.CheckError),
    ):
        programs.block(engine)
    assert lp.Trace.load(path).check().first_failure.contract.name == "layer_norm"


def test_an_op_that_could_not_be_queued_is_not_in_flight(layer, path):
    with lp.Engine(binding="direct") as engine:
        x = engine.matrix(random(8))
        layer.failing_pipelines = 1
        with pytest.raises(lp.DeviceError):
            x + 1
        x * 2
    trace = lp.Trace.load(path)
    assert (names(trace), trace.complete) == (["multiply"], True)


def test_an_earlier_trace_is_replaced_but_no_other_file(path, healthy, monkeypatch):
    path.write_text("print('my script')")
    with pytest.raises(lp.ArgumentError, match="exists and is not a trace"):
        lp.Engine()
    assert path.read_text() == "print('my script')"
    healthy.save(path)
    lp.Engine().close()
    assert lp.Trace.load(path).ops == []
    monkeypatch.setenv("LAPILLI_TRACE", str(path.parent / "missing" / "run.lptrace"))
    with pytest.raises(lp.ArgumentError, match=r"LAPILLI_TRACE: cannot write.*No such file"):
        lp.Engine()

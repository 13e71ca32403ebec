"""What a profile counts, for which line, and that it leaves the work as it was."""

import gc
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.engine.bindings.direct.batches import BatchWriter
from lapilli.graph.program import footprints
from lapilli.profiling import counts, engines, report, sites, trackers
from tests.profiling.marks import by_mark

SMALL = np.ones(8, np.float32)


def three_lines(engine):
    x = engine.matrix(np.ones(256, np.float32))  # upload
    for _ in range(5):
        x = x + 1  # compute
    assert np.mean(x) == 6  # read


def test_each_cost_goes_to_its_line(profiled, binding):
    profile = profiled(three_lines, binding=binding)
    upload, compute, read = map(by_mark(profile).get, ("upload", "compute", "read"))
    assert len(profile.lines) == 3
    assert (upload.uploaded_bytes, upload.dispatches, upload.peak_bytes) == (1024, 0, 1024)
    assert (compute.dispatches, compute.waits, compute.peak_bytes) == (5, 0, 2048)
    assert compute.kernels_built == {"direct": 1, "kompute": 2}[binding]  # x has two buffers
    assert compute.device_seconds > 0
    assert (compute.build_seconds > 0, read.build_seconds) == (binding == "kompute", 0)
    assert (read.read_bytes, read.waits, read.device_seconds) == (1024, 1, None)
    assert read.waited_seconds > 0
    assert profile.devices[0].peak_bytes == 2048
    assert ("host's clock" in " ".join(report.notes(profile))) == (binding == "kompute")


@pytest.mark.parametrize(
    ("device", "words"), [("emulated:amd-rdna3", "emulated card"), (None, "has no timestamps")]
)
def test_no_time_is_given_where_none_is_measured(profiled, monkeypatch, device, words):
    monkeypatch.setenv("LAPILLI_DISABLE", "timestamps")
    profile = profiled(three_lines, device=device)
    line = by_mark(profile)["compute"]
    assert (line.dispatches, line.device_seconds, line.first_run_seconds) == (5, None, None)
    assert f"{words}, so there is no device time" in " ".join(report.notes(profile))


def test_a_replay_stays_whole_and_counts_for_the_functions_lines(profiled, binding):
    @lp.capture
    def function(x):
        return x + 1  # inside

    def script(engine):
        x, negated = engine.matrix(SMALL), lp.capture(ops.negative)
        negated(x)  # first
        for _ in range(20):
            x = function(x)  # call
        assert negated(x).tolist() == [-21] * 8  # second
        assert len(footprints(engine)) == 2  # an observer would have made them run op by op

    lines = by_mark(profiled(script, binding=binding))
    assert (lines["inside"].dispatches, lines["call"].dispatches) == (20, 40)
    assert (lines["call"].captures, lines["call"].recaptures) == (1, [])
    assert lines["first"].dispatches == lines["second"].dispatches == 3
    assert lines["inside"].device_seconds > 0


def test_every_replay_in_flight_is_timed(profiled, monkeypatch):
    read_timings = BatchWriter.read_timings

    def a_second_each(writer, batch):
        read_timings(writer, batch)
        for timing in batch.timings:
            timing.end = timing.start + 10**9

    def script(engine):
        function, x = lp.capture(ops.negative), engine.matrix(SMALL)
        for _ in range(100):
            function(x)  # call

    monkeypatch.setattr(BatchWriter, "read_timings", a_second_each)
    line = by_mark(profiled(script))["call"]
    assert line.device_seconds + (line.first_run_seconds or 0) == line.dispatches == 300


def test_a_backward_op_counts_for_its_forward_ops_line(profiled):
    def loss(x):
        return ops.negative(x)[0]  # forward

    lines = by_mark(profiled(lambda engine: lp.grad(loss)(engine.matrix(SMALL))))
    assert lines["forward"].dispatches > 1


def test_all_threads_and_engines_count(profiled):
    def work(x):
        for _ in range(50):
            x + 1  # work

    def script(engine):
        with lp.Engine(binding="direct") as other:
            matrices = [each.matrix(SMALL) for each in (engine, engine, other)]
            threads = [threading.Thread(target=work, args=(x,)) for x in matrices]
            threads.append(threading.Thread(target=ops.negative, args=matrices[:1]))
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    profile = profiled(script)
    assert by_mark(profile)["work"].dispatches == 150
    assert [line.dispatches for line in profile.lines if not line.line] == [1]
    assert profile.devices[0].engines == 2


@pytest.mark.thorough
def test_memory_does_not_grow_with_the_run(profiled, monkeypatch):
    monkeypatch.setattr(trackers, "_KEPT", 16)
    monkeypatch.setattr(engines, "_KEPT_READS", 16)
    in_the_profiler = tracemalloc.Filter(True, "*/lapilli/profiling/*")

    def script(engine):
        function, used = lp.capture(lambda x: x + 1), []
        for step in range(300):
            (function(engine.matrix(np.full(4096, step, np.float32))) + 1).numpy()
            if step == 50:
                tracemalloc.start()
            if step in (99, 299):
                gc.collect()
                own = tracemalloc.take_snapshot().filter_traces([in_the_profiler])
                used.append(sum(trace.size for trace in own.traces))
        tracemalloc.stop()
        assert used[0] > 0
        assert used[1] - used[0] < 8 * 200  # less than a pointer for each step

    profiled(script)


def test_each_package_says_whether_its_work_gets_advice():
    packages = {file.parent.name for file in Path(lp.__file__).parent.glob("*/__init__.py")}
    assert packages == {name for name in sites.PARTS if "/" not in name}


@pytest.mark.parametrize(
    ("file", "is_users"),
    [("<stdin>", True), ("<python-input-3>", True), ("<string>", False), ("<frozen os>", False)],
)
def test_typed_code_is_the_users_and_generated_code_is_not(profiled, file, is_users):
    def script(engine):
        exec(compile("engine.matrix([1.0])", file, "exec"), {"engine": engine})

    (line,) = profiled(script).lines
    assert line.file == (file if is_users else __file__)


def test_a_long_table_keeps_each_columns_leaders_and_the_total():
    lines = [counts.Line("/a.py", number, dispatches=number) for number in range(1, 41)]
    lines[0].read_bytes = 2048
    profile = counts.Profile([counts.DeviceUse("card", "discrete", "direct", "device")], lines, [])
    rows = [row.split() for row in report.text(counts.merged([profile] * 2), 1).splitlines()]
    assert ["/a.py:1", "2", "4", "KiB"] in rows
    assert ["(31", "more", "lines)", "1,054"] in rows
    assert ["total", "1,640", "4", "KiB"] in rows

import json
from dataclasses import replace

import pytest

import lapilli as lp
from lapilli.engine.bindings.protocol import Timing
from lapilli.trace.format.records import Log
from tests.trace.programs import random


def slices(trace, folder):
    trace.export(folder / "t.json")
    events = json.loads((folder / "t.json").read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X"]


def nesting(events):
    """Each dispatch's way down through the slices that hold it, as a viewer works it out."""
    found, holders = [], []
    for event in events:
        start, end = (round(1000 * time) for time in (event["ts"], event["ts"] + event["dur"]))
        holders = [(name, until) for name, until in holders if until > start]
        assert all(end <= until for _, until in holders)
        holders.append((event["name"], end))
        if event["cat"] == "dispatch":
            found.append([name for name, _ in holders[:-1]])
    return found


def test_a_trace_prints_as_a_table(healthy):
    header, _, row, *_ = str(healthy).splitlines()
    assert header.split() == ["#", "op", "scope", "call", "kernels", "time"]
    assert row.split()[:3] == ["1", "layer_norm", "block/norm"]


def test_show_is_a_tree_by_scope_with_the_time_by_contract(healthy):
    _, tree, summary = healthy.show().split("\n\n")
    starts = ["block", "  mix", "    0 linear", "  norm", "    1 layer_norm", "  2 mul", "  3 add"]
    assert all(line.startswith(s) for line, s in zip(tree.splitlines(), starts, strict=True))
    row = next(line for line in summary.splitlines() if line.startswith("linear"))
    assert f" {healthy.ops[0].seconds * 1e3:,.3f} ms" in row


def test_show_filters_and_opens_up_dispatches(healthy):
    shown = healthy.show(scope="*/no*", dispatches=True)
    assert ("eps=" in shown, "x (read)" in shown, "linear" in shown) == (True, True, False)
    assert "1 layer_norm" in healthy.show(scope="block")
    assert "layer_norm" not in healthy.show(contract="add")


def test_a_scope_cannot_steer_the_terminal(one_engine):
    with one_engine.record() as trace, one_engine.scope("\x1b[2Jnew\nline"):
        one_engine.matrix(random(8)) + 1
    assert all("\\x1b[2Jnew\\nline" in shown for shown in (str(trace), trace.show()))


def test_export_nests_scopes_ops_and_dispatches_at_their_times(healthy, tmp_path):
    events = slices(healthy, tmp_path)
    assert list(dict.fromkeys(map(tuple, nesting(events)))) == [
        ("block", "mix", "linear"),
        ("block", "norm", "layer_norm"),
        ("block", "multiply"),
        ("block", "add"),
    ]
    first, last = healthy.ops[0].dispatches[0].timing, healthy.ops[-1].dispatches[0].timing
    assert events[-1]["ts"] == pytest.approx((last.start - first.start) / 1e3)
    assert events[-1]["dur"] == pytest.approx((last.end - last.start) / 1e3)


def test_export_nests_work_that_was_reordered_overlapped_or_not_timed(healthy, tmp_path):
    timings = [Timing(500, 900), Timing(100, 600), Timing(), Timing(100, 100)]
    ops = [
        replace(healthy.ops[-1], index=index, scope=f"s{index % 2}", timings=(timing,))
        for index, timing in enumerate(timings)
    ]
    found = nesting(slices(lp.Trace(Log(healthy.machines, ops)), tmp_path))
    assert [path[0] for path in found] == ["s1", "s1", "s0", "s0"]

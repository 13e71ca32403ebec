import json
import zlib
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lapilli as lp
from lapilli import ops
from lapilli.engine import call
from lapilli.engine.contract import REGISTRY
from lapilli.engine.lowering.lower import alternatives, lower
from lapilli.engine.runtime.executable import Executable
from lapilli.ops.elementwise import strided
from tests.trace import frames, programs
from tests.trace.programs import names, random, result


@pytest.fixture
def doubled(one_engine):
    x = one_engine.matrix(random(8))
    with one_engine.record() as trace:
        x + 1
        x * 2
    return trace


def test_a_replay_gives_the_same_run_on_any_binding(engine, healthy, reloaded):
    again = reloaded(healthy, values="inputs").replay(engine)
    assert [(op.scope, op.source) for op in again.ops] == [(o.scope, o.source) for o in healthy.ops]
    assert again.diff(healthy).ok
    assert "a replay's outputs" in reloaded(again).check().judged


def test_a_replay_feeds_each_op_with_its_own_results(one_engine, healthy, faulty):
    assert_array_equal(result(faulty.replay(one_engine)), result(healthy))


@pytest.mark.parametrize("exact", [False, True])
def test_writes_into_views_are_replayed_in_order(one_engine, reloaded, exact):
    outside, x = one_engine.matrix(random(4, 4)), one_engine.matrix(random(4, 4, seed=1))
    with one_engine.record("inputs") as trace:
        inside = x + 1
        inside[1:3, ::-2].assign(x[:2, :2])
        outside[1:3, ::-2].assign(inside[:2, :2])
        x.T.assign(outside)
        y = inside + x
    assert not trace.ops[-1].inputs[0].has_value
    assert_array_equal(result(reloaded(trace).replay(one_engine, exact=exact)), y.numpy())


def test_inputs_get_their_strides_back(one_engine, reloaded):
    view = one_engine.matrix(random(6, 6))[4:0:-1, 1::2].T
    with one_engine.record() as trace:
        view + 1
    (op,) = reloaded(trace).replay(one_engine).ops
    assert op.dispatches[0].push_constants == trace.ops[0].dispatches[0].push_constants
    assert_array_equal(op.outputs[0].numpy(), view.numpy() + 1)


def test_a_seed_that_the_engine_drew_is_replayed(one_engine, reloaded):
    with one_engine.record("inputs") as trace:
        y = ops.dropout(one_engine.matrix(np.ones(64)), 0.5)
    for exact in (False, True):
        assert_array_equal(result(reloaded(trace).replay(one_engine, exact=exact)), y.numpy())


def test_a_replay_holds_only_the_matrices_that_it_still_needs(one_engine):
    with one_engine.record("inputs") as trace:
        y = one_engine.matrix(random(1024))
        for _ in range(50):
            y = y + 1
    with lp.Engine() as engine:
        trace.replay(engine)
        assert engine.memory().live_bytes == 0
        assert engine.memory().peak_bytes <= 4 * 4096


def test_same_kernels_makes_the_recorded_choices(one_engine, healthy, reloaded):
    op = healthy.ops[programs.NORM]
    inputs = tuple(one_engine.matrix(item.numpy()) for item in op.inputs)

    def build(choices):
        arguments = one_engine._runtime.target, call.layouts(inputs), op.attributes
        return lower(REGISTRY["layer_norm"], *arguments, choices=choices)

    default, other, *_ = alternatives(build)
    with one_engine.record() as trace, one_engine._runtime.lock:
        call.run(one_engine, other, inputs, {})
    replays = [reloaded(trace).replay(one_engine, same_kernels=same) for same in (False, True)]
    assert [again.ops[0].lowering.choices for again in replays] == [default.choices, other.choices]
    report = replays[0].diff(trace)
    assert (report.ok, list(report.other_kernels)) == (True, [0])


def test_a_trace_without_values_cannot_be_replayed(one_engine):
    with pytest.raises(lp.ArgumentError, match="no values for the inputs of op 0 linear"):
        programs.recorded(one_engine, "none").replay(one_engine)


def test_the_files_own_spirv_runs_only_when_asked(one_engine, doubled):
    stored = frames.frames_of(doubled)
    adder = json.loads(next(data for kind, data in stored if kind == b"LOWR"))
    path, module = ["launches", 0, "spirv"], adder["launches"][0]["spirv"]
    swapped, x = lp.Trace.load(frames.edited(doubled, b"LOWR", path, module)), random(8)
    assert_array_equal(result(swapped.replay(one_engine)), x * 2)
    assert_array_equal(result(swapped.replay(one_engine, exact=True)), x + 2)


def test_an_unknown_contract_replays_only_exactly(one_engine, doubled):
    trace = lp.Trace.load(frames.edited(doubled, b"LOWR", ["contract"], "theirs"))
    with pytest.raises(lp.UnsupportedError, match=r"op 1 theirs.*not known here.*exact"):
        trace.replay(one_engine)
    again = trace.replay(one_engine, exact=True)
    assert (names(again), len(again.check().unchecked)) == (["add", "theirs"], 1)
    assert_array_equal(result(again), result(doubled))


def test_an_exact_replay_runs_the_repack_that_the_recorded_call_skipped(one_engine, reloaded):
    def repacking(b, x, y):
        kept = b.packed("copy", [x], x.shape, x.dtype, lambda to: strided.copy(b, x, to))
        strided.copy(b, kept, y)

    op, x = replace(REGISTRY["negative"], lower=repacking), one_engine.matrix(random(8, seed=5))
    call.apply(op, (x,))
    with one_engine.record() as trace:
        call.apply(op, (x,))
    again = reloaded(trace).replay(one_engine, exact=True)
    assert [len(run.ops[0].dispatches) for run in (trace, again)] == [1, 2]
    assert_array_equal(result(again), x.numpy())


@pytest.mark.parametrize(
    ("path", "value", "exact", "error", "message"),
    [
        (["outputs", 0, "shape"], [4], False, lp.FormatError, "not its contract's"),
        (["attributes", "kinds"], 7, False, lp.FormatError, "not a valid call"),
        (["launches", 0, "bindings"], [], True, lp.FormatError, "declares 5 bindings"),
        (["launches", 0, "bindings", 4, "slot"], 0, True, lp.FormatError, "is no output"),
        (["launches", 0, "bindings", 0, "offset"], 256, True, lp.FormatError, "byte 256 of 32"),
        (["launches", 0, "workgroups", 1], 2**31, True, lp.UnsupportedError, "workgroups"),
        (["launches", 0, "constants", 8], 2**20, True, lp.UnsupportedError, "invocations"),
        (["launches", 0, "subgroup_size"], 3, True, lp.UnsupportedError, "subgroup"),
    ],
)
def test_nothing_runs_until_the_whole_file_is_checked(
    one_engine, doubled, monkeypatch, path, value, exact, error, message
):
    trace = lp.Trace.load(frames.edited(doubled, b"LOWR", path, value))
    monkeypatch.setattr(Executable, "bind", lambda *_: pytest.fail("a dispatch was queued"))
    with pytest.raises(error, match=f"op 1 multiply.*{message}"):
        trace.replay(one_engine, exact=exact)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda code: b"\x00" * 20, "not SPIR-V"),
        (lambda code: code[:20] + b"\x00" * 8, "has a length of 0"),
        (lambda code: code[:20], "no compute entry point"),
    ],
)
def test_a_broken_module_never_reaches_the_driver(one_engine, doubled, spoil, message):
    stored = frames.frames_of(doubled)
    place = [kind for kind, _ in stored].index(b"SPRV")
    module = zlib.compress(spoil(zlib.decompress(stored[place][1])))
    trace = lp.Trace.load(frames.replaced(stored, place, module))
    with pytest.raises(lp.FormatError, match=message):
        trace.replay(one_engine, exact=True)


def test_an_exact_replay_names_the_feature_that_the_engine_lacks(healthy, monkeypatch):
    used = {"WIDE_ACCESS": "int64", "SUBGROUP_ARITHMETIC": "subgroup_arithmetic"}
    dispatches = [dispatch for op in healthy.ops for dispatch in op.lowering.dispatches]
    features = [used[name] for dispatch in dispatches for name in dispatch.defines if name in used]
    if not features:
        pytest.skip("this device ran without optional features")
    monkeypatch.setenv("LAPILLI_DISABLE", "all")
    with lp.Engine() as engine, pytest.raises(lp.UnsupportedError, match=features[0]):
        healthy.replay(engine, exact=True)

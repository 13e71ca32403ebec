import json
import math
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.cli.main import main
from lapilli.models import TextGenerator
from lapilli.onnx import InferenceSession
from lapilli.trace.analysis import effects
from lapilli.trace.format.records import Log
from tests.models import decoders
from tests.trace import programs
from tests.trace.programs import random


def network(engine, dtype="float32", *, captured=False):
    """In layer 1 a large shift costs 16 bits their digits. The norms then take it away again."""
    weights = [engine.matrix(random(32, 32, seed=n) / 6, dtype) for n in range(3)]

    def forward(x):
        x = x.astype(dtype) if dtype != "float32" else x
        for number, weight in enumerate(weights):
            with engine.scope(f"layers.{number}"):
                x = ops.gelu(ops.linear(x, weight))
                x = ops.layer_norm(x + 200.0 if number == 1 else x)
        return x

    x = engine.matrix(random(8, 32, seed=9))
    with engine.record() as trace:
        (lp.capture(forward) if captured else forward)(x)
    return trace


def test_layers_have_their_error_and_cosine_across_casts_and_fusions(one_engine):
    exact, half = network(one_engine), network(one_engine, "float16", captured=True)
    assert programs.names(exact) != programs.names(half)
    report = exact.drift(half)
    assert [row.layer for row in report.layers] == ["layers.0", "layers.1", "layers.2"]
    x, y = (programs.result(trace).astype(float).ravel() for trace in (exact, half))
    assert report.layers[-1].error == pytest.approx(np.linalg.norm(x - y) / np.linalg.norm(x))
    assert report.layers[-1].cosine == pytest.approx(x @ y / np.linalg.norm(x) / np.linalg.norm(y))
    assert exact.drift(exact).worst is None


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("turned", [False, True])
def test_the_op_that_adds_the_error_is_ranked_above_those_that_inherit_it(
    one_engine, captured, turned
):
    weights = [random(32, 32, seed=n) / 6 for n in range(4)]

    def run(spoiled):
        given = [
            lp.quantize(w, "q4_0", engine=one_engine) if n == spoiled else one_engine.matrix(w)
            for n, w in enumerate(weights)
        ]

        def forward(x):
            for weight in given:  # no scope and no shape tells them apart
                x = ops.tanh(ops.linear(x.T.T, weight) * 3.0)
            return x

        with one_engine.record() as trace:
            (lp.capture(forward) if captured and spoiled else forward)(
                one_engine.matrix(random(16, 32))
            )
        return trace

    a, b = (run(None), run(1))[:: -1 if turned else 1]
    report = a.drift(b)
    first, second = report.ranked[:2]
    assert report.worst is first.op
    assert (first.op if turned else first.other).contract.name == "quantized_linear"
    assert first.added > 1000 * second.added
    assert report.rows[-1].error > first.error


def relative(changed, plain):
    return np.linalg.norm(changed - plain) / np.linalg.norm(plain)


def runs(engine, program, errors):
    """A plain run, and one in which `spoil(name, x)` scales x by 1 plus the error of that name."""

    def run(chosen):
        def spoil(name, x):
            with engine.scope(name):
                return x * (1.0 + chosen.get(name, 0.0))

        with engine.record() as trace:
            program(spoil, engine.matrix(random(8, 32)))
        return trace

    return run({}), run(errors)


def test_ops_are_ranked_by_their_effect_on_the_results(one_engine):
    def program(spoil, x):
        amplified = (spoil("amplified", x + 100.0) - 100.0) * 2.0
        return amplified + spoil("near zero", x * 1e-6) + spoil("plain", x)

    errors = {"amplified": 1e-3, "near zero": 0.5, "plain": 1e-2}
    a, b = runs(one_engine, program, errors)
    report = a.drift(b)
    rows = {row.scope: row for row in report.rows}
    assert [row.scope for row in report.ranked[:2]] == ["amplified", "plain"]
    assert report.worst.scope == report.document()["worst"]["scope"] == "amplified"
    assert rows["near zero"].added == pytest.approx(0.5)
    assert rows["near zero"].effect < 1e-6
    for name in ("amplified", "plain"):
        alone = map(programs.result, runs(one_engine, program, {name: errors[name]})[::-1])
        assert rows[name].measured
        assert rows[name].effect == pytest.approx(relative(*alone), rel=1e-3)


def test_a_long_run_finds_a_small_error_that_only_its_last_op_amplifies(one_engine, monkeypatch):
    weight = one_engine.matrix(random(256, 32, seed=1) / 6)
    first_row = one_engine.matrix(np.eye(8, 1))

    def program(spoil, x):
        for number in range(40):
            branch = ops.tanh(ops.linear(x, weight)[:, :32])
            rows = first_row * 1e-2 if number == 2 else 1 - first_row
            x = x + spoil(f"{number}", branch * rows) * 0.05
        return ops.tanh((x - one_engine.matrix(random(8, 32))) * (first_row * 1000 + 1))

    a, b = runs(one_engine, program, {f"{number}": 0.01 for number in range(40)})
    monkeypatch.setattr(effects, "_BUDGET_FLOPS", 0)
    report = a.drift(b)
    rows = {row.scope: row for row in report.rows}
    assert (report.worst.scope, report.ranked[0].measured) == ("2", True)
    estimate = next(row for row in report.ranked if not row.measured)
    for name, tolerance in (("2", 0.01), (estimate.scope, 0.5)):
        alone = map(programs.result, runs(one_engine, program, {name: 0.01})[::-1])
        assert rows[name].effect == pytest.approx(relative(*alone), tolerance)


def test_an_infinity_is_blamed_only_if_it_reaches_a_result(one_engine):
    def run(dtype, size):
        keep, x = one_engine.matrix([1, 1, 1, 0], dtype), one_engine.matrix([1, 2, 3, size], dtype)
        with one_engine.record() as trace:
            ops.softmax(x + (1 - keep) * -60000.0 * 2.0) + ops.exp(x)
        return trace

    masked = run("float32", 4).drift(run("float16", 4))
    assert [(row.added, row.effect) for row in masked.rows if row.op.index == 2] == [(math.inf, 0)]
    assert masked.ranked[0].effect < 1e-2
    for a, b in (("float32", "float16"), ("float16", "float32")):
        first = run(a, 20).drift(run(b, 20)).ranked[0]
        assert (first.op.contract.name, first.effect) == ("exp", math.inf)


def test_an_error_is_followed_through_a_write_in_place(one_engine):
    def program(spoil, x):
        cache = one_engine.zeros((64, 32))
        cache[:8].assign(spoil("kept", x))
        cache[4:12].assign(x)
        return ops.exp(cache[:16])

    a, b = runs(one_engine, program, {"kept": 0.01})
    first = a.drift(b).ranked[0]
    assert first.scope == "kept"
    assert first.effect == pytest.approx(relative(programs.result(b), programs.result(a)), 1e-3)


def test_an_effect_is_an_estimate_past_an_op_that_has_no_reference(one_engine):
    def unknown(trace):
        *rest, last = trace.ops
        lowering = replace(last.lowering, contract=last.contract._replace(version=99))
        return lp.Trace(Log(trace.machines, [*rest, replace(last, lowering=lowering)]))

    a, b = map(unknown, runs(one_engine, lambda spoil, x: ops.exp(spoil("x", x)), {"x": 0.25}))
    first, last = a.drift(b).rows
    assert (first.effect, first.measured) == (pytest.approx(0.25), False)
    assert math.isnan(last.effect)


def test_onnx_nodes_are_paired_with_modules(one_engine):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[8, 32] x, float[32, 32] w, float[32] b) => (float[8, 32] y) {
            product = MatMul(x, w)
            biased = Add(product, b)
            y = Softmax(biased)
        }""")
    for node, module in zip(model.graph.node, ("dense", "dense", "act"), strict=True):
        node.name = f"/model/layers.0/{module}/{node.op_type}"
    x, weight, bias = random(8, 32), random(32, 32, seed=1) / 6, random(32, seed=2)
    session = InferenceSession(model.SerializeToString(), engine=one_engine)
    with one_engine.record() as exported:
        session.run(None, {"x": x, "w": weight, "b": bias})
    with one_engine.record() as ported:
        with one_engine.scope("layers.0.dense"):
            y = ops.linear(*map(one_engine.matrix, (x, weight.T * 1.01, bias)))
        with one_engine.scope("layers.0.act"):
            ops.softmax(y)
    report = ported.drift(exported)
    assert [row.scope for row in report.rows] == ["layers.0.dense", "layers.0.act"]
    assert report.worst.scope == "layers.0.dense"
    assert [row.layer for row in exported.drift(ported).layers] == ["model.layers.0"]


def test_a_modules_last_ops_are_paired_in_equal_scopes_and_the_rest_are_named(one_engine):
    x, weight, bias = map(one_engine.matrix, (random(8, 32), random(4, 32), random(4)))
    with one_engine.record() as a, one_engine.scope("head"):
        x @ weight.T + bias
    with one_engine.record() as b, one_engine.scope("head"):
        ops.linear(x, weight, bias)
    report = a.drift(b)
    assert [(row.op.index, row.other.index) for row in report.rows] == [(1, 0)]
    assert "Ops of A with no partner: 0 matmul in head." in str(report)
    assert report.notes == []


@pytest.mark.parametrize(
    "log", [lambda y: y.mean(), lambda y: y.mean(axis=-1).sum() / 3], ids=["mean", "staged"]
)
def test_a_value_that_is_only_logged_is_a_result(one_engine, log):
    def program(spoil, x):
        x = ops.layer_norm(spoil("sensitive", x + 1.0) * x + spoil("near zero", x * 1e-6))
        with one_engine.scope("last"):
            log(ops.layer_norm(x.reshape(32, 8)))

    a, b = runs(one_engine, program, {"near zero": 0.5})
    assert a.drift(b).ranked[0].effect < 1e-5

    def shifted(spoil, x):
        program(lambda name, y: spoil(name, y + 50.0) - 50.0, x)

    a, b = runs(one_engine, shifted, {"sensitive": 0.01})
    report = a.drift(b)
    first, last = report.results
    assert (first.contract.name, first.scope, last) == ("layer_norm", "last", a.ops[-1])
    y, other = (trace.ops[first.index].outputs[0].numpy() for trace in (a, b))
    assert report.worst.scope == "sensitive"
    assert report.ranked[0].effect == pytest.approx(relative(other, y), rel=1e-2)
    assert f"results come from: {first.index} layer_norm in last" in str(report)


@pytest.mark.parametrize("kind", ["floats", "cast", "ids"])
def test_different_inputs_are_named_and_blamed_on_no_op(one_engine, kind):
    weight = one_engine.matrix(random(32, 32, seed=5) / 6)

    def run(seed):
        x = one_engine.matrix([seed, 3] if kind == "ids" else random(8, 32, seed=seed))
        with one_engine.record() as trace:
            x = x.astype("float16").astype("float32") if kind == "cast" and seed else x
            ops.tanh((ops.take(weight, x, axis=0) if kind == "ids" else x) @ weight)
        return trace

    for report in (run(0).drift(run(1)), run(1).drift(run(0))):
        assert [each.op.index for each in report.different_inputs] == [0]
        assert str(report).startswith("The runs' inputs differ")
        assert report.rows[-1].error > 0.5
        assert max(row.added for row in report.rows) < 1e-3


def test_twins_are_told_apart_by_what_they_are_computed_from(one_engine):
    x = one_engine.matrix(random(8))

    def run(order):
        with one_engine.record() as trace:
            both = ops.exp(x), ops.tanh(x)
            [ops.relu(both[place]) for place in order]
        return trace

    assert [row.other.index for row in run([0, 1]).drift(run([1, 0])).rows] == [0, 1, 3, 2]


def test_a_quantised_decoder_adds_its_error_in_its_products(one_engine, tmp_path):
    folder, traces = decoders.tiny_decoder(tmp_path), []
    for quantize in (None, "q4_0"):
        model = TextGenerator.from_pretrained(folder, one_engine, quantize=quantize, context=32)
        with one_engine.record() as trace:
            model.logits(list(range(3, 19)))
        traces.append(trace)
    report = traces[0].drift(traces[1])
    assert [row.layer for row in report.layers] == [
        "embed_tokens",
        "layers.0",
        "layers.1",
        "norm",
        "lm_head",
    ]
    for row in report.rows:
        names = [part.contract.name for part in row.other.parts or [row.other]]
        assert (row.added > 0.01) == any("quantized" in name for name in names), row.op
        assert row.cosine > 0.8, row.op
    assert report.notes == []


def test_rotated_queries_are_paired_whether_or_not_their_cache_write_is_fused(one_engine, tmp_path):
    folder, traces = decoders.tiny_decoder(tmp_path), []
    for dtype in ("float32", "q8_0"):
        model = TextGenerator.from_pretrained(folder, one_engine, cache_dtype=dtype, context=32)
        with one_engine.record() as trace:
            model.logits(list(range(3, 19)))
        traces.append(trace)
    for a, b in (traces, traces[::-1]):
        rows = a.drift(b).rows
        names = [{row.op.contract.name, row.other.contract.name} for row in rows]
        assert names.count({"rope", "fused_rope_write"}) == 2
        assert max(row.error for row in rows) < 0.05
        assert a.drift(b).notes == []


def test_diff_points_to_drift_which_prints_both_tables(one_engine, tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("float32", "float16")]
    for path in paths:
        network(one_engine, path[-7:]).save(path)
    assert main(["trace", "diff", *paths]) == 1
    assert "lapilli trace drift" in capsys.readouterr().out
    assert main(["trace", "drift", *paths]) == 0
    assert {"cosine", "effect", "adds", "layers.2"} <= set(capsys.readouterr().out.split())
    assert main(["trace", "drift", *paths, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["rows"]) == 10


def test_runs_that_cannot_be_compared_say_why(one_engine, healthy):
    with pytest.raises(lp.ArgumentError, match="B has no outputs"):
        healthy.drift(programs.recorded(one_engine, "none"))
    with pytest.raises(lp.ArgumentError, match="no result of A has a partner"):
        healthy.drift(network(one_engine))


def recorded(engine, program, shape):
    x = engine.matrix(random(*shape))
    with engine.record() as trace:
        program(x)
    return trace


def pooled(x):
    """Only the first op depends on the number of tokens."""
    return ops.tanh(ops.exp(ops.relu(x.mean(axis=0))))


@pytest.mark.parametrize(
    ("program", "ours", "theirs"),
    [
        (lambda x: ops.relu(ops.relu(x)[:4]), (8, 32), (4, 32)),  # sizes that agree by chance
        (lambda x: ops.exp(ops.relu(x)), (2, 8, 4), (4, 4, 4)),
        (lambda x: pooled(ops.relu(x.astype("float16"))), (8, 32), (4, 32)),
        (pooled, (8, 32), (4, 32)),
        (lambda x: ops.relu(x.engine.matrix(random(3, 32)) @ x.T).T, (8, 32), (4, 32)),
    ],
)
def test_runs_of_different_shapes_are_refused_with_the_shapes(one_engine, program, ours, theirs):
    a, b = (recorded(one_engine, program, shape) for shape in (ours, theirs))
    with pytest.raises(lp.ArgumentError, match=r"different shapes.*8.*\] in A.*4.*\] in B"):
        a.drift(b)


def test_shapes_that_differ_for_harmless_reasons_are_compared(one_engine):
    def last_rows(count):
        return lambda x: ops.exp(ops.tanh(ops.relu(x)).reshape(8, 32)[-count:])

    a = recorded(one_engine, last_rows(8), (8, 32))
    report = a.drift(recorded(one_engine, last_rows(1), (2, 4, 32)))
    assert [row.error for row in report.rows] == [0, 0]


@pytest.mark.thorough
def test_a_decoders_runs_are_compared_as_long_as_their_padded_prompts_have_one_length(
    one_engine, tmp_path, capsys
):
    folder = decoders.tiny_decoder(tmp_path)

    def run(context, length):
        model = TextGenerator.from_pretrained(folder, one_engine, context=context)
        with one_engine.record() as trace:
            model.logits(list(range(3, 3 + length)))
        return trace

    a = run(32, 16)
    assert a.drift(run(64, 16)).notes == []
    padded = a.drift(run(32, 8))
    assert padded.different_inputs
    assert max(row.added for row in padded.rows) < 1e-3
    a.save(tmp_path / "a")
    run(32, 30).save(tmp_path / "long")
    assert main(["trace", "drift", str(tmp_path / "a"), str(tmp_path / "long")]) == 2
    assert (
        "reads int32[16] in A, but its counterpart reads int32[32] in B" in capsys.readouterr().err
    )

import json

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.cli.main import main
from lapilli.models import TextGenerator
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


def test_diff_points_to_drift_which_prints_both_tables(one_engine, tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("float32", "float16")]
    for path in paths:
        network(one_engine, path[-7:]).save(path)
    assert main(["trace", "diff", *paths]) == 1
    assert "lapilli trace drift" in capsys.readouterr().out
    assert main(["trace", "drift", *paths]) == 0
    assert {"cosine", "adds", "layers.2"} <= set(capsys.readouterr().out.split())
    assert main(["trace", "drift", *paths, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["rows"]) == 10


def test_runs_that_cannot_be_compared_say_why(one_engine, healthy):
    with pytest.raises(lp.ArgumentError, match="B has no outputs"):
        healthy.drift(programs.recorded(one_engine, "none"))
    with pytest.raises(lp.ArgumentError, match="no result of A has a partner"):
        healthy.drift(network(one_engine))

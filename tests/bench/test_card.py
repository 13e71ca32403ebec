import json
import math
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from lapilli.bench import baselines, workloads
from lapilli.bench.card import decoder, networks, run, trials
from lapilli.bench.card.peer import Peer
from lapilli.cli.main import main
from lapilli.models.families import bert, resnet
from tests.trace.faults import broken, one_percent, wrong_constant

LIMITS = {"float32": 1e10, "matrix": None, "bandwidth": 1e10}
WORKLOADS = [
    workloads.linear("bfloat16", 40, 64, 24),
    workloads.attention("float32", *[(2, 2, 40, 8)] * 2, causal=True),
    workloads.attention("float32", (2, 4, 1, 8), (2, 2, 40, 8)),
    workloads.conv2d("float32", (2, 4, 6, 6), 8, 3),
    *(workloads.rowwise(op, "float32", (70, 32)) for op in ("layer_norm", "rms_norm", "softmax")),
]
SMALL = [trials.op_trial(workload) for workload in WORKLOADS]


def measured(engine, chosen, peer=None, seconds=3600):
    return list(run.measure_trials(engine, chosen, LIMITS, peer, 1, time.monotonic() + seconds))


def assert_close(ours, theirs, share):
    theirs = theirs.float().numpy()
    np.testing.assert_allclose(
        ours.numpy().astype(np.float32), theirs, atol=share * abs(theirs).max()
    )


@pytest.mark.parametrize("trial", SMALL, ids=lambda trial: trial.name)
def test_pytorch_is_timed_on_the_same_work(one_engine, trial):
    ready = trial.prepare(one_engine)
    assert_close(
        ready.work(), ready.in_pytorch(Peer("cpu"))(), 1e-2 if "16" in trial.dtype else 1e-4
    )
    (result,) = measured(one_engine, [trial], Peer("cpu"))
    assert result["verdict"] == "right"
    assert result["pytorch_seconds"] > 0


def test_pytorchs_networks_are_ours(one_engine):
    random, peer = np.random.default_rng(0), Peer("cpu")
    network = resnet.ResNet(resnet.ResNetConfig(resnet.BOTTLENECK, (2, 1, 1, 1), 3, 10))
    arrays = networks.fill_randomly(network, one_engine, "float32")
    pixels = random.standard_normal((1, 3, 32, 32), np.float32)
    assert_close(network(one_engine.matrix(pixels)), peer.resnet(arrays, pixels)(), 1e-4)

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_heads": 4, "num_layers": 2}
    config = bert.BertConfig(vocab_size=999, max_position_embeddings=16, **sizes)
    network, ids = bert.Bert(config), random.integers(0, 999, (2, 9))
    arrays, tokens = networks.fill_randomly(network, one_engine, "float32"), one_engine.matrix(ids)
    assert_close(network(tokens, tokens >= 0, None), peer.bert(arrays, ids, config)(), 1e-4)


def test_a_wrong_result_is_called_wrong(one_engine):
    with broken(one_engine, wrong_constant("eps", 0.05), contract="layer_norm"):
        assert [result["verdict"] for result in measured(one_engine, SMALL[4:6])] == [
            "WRONG",
            "right",
        ]


def test_a_token_counts_the_weights_that_it_reads_and_is_checked(one_engine):
    assert decoder.decoder_trial(decoder.LLAMA).nbytes == pytest.approx(6.607e9 * 18 / 32, rel=1e-3)
    sizes = {"hidden_size": 128, "intermediate_size": 160, "vocab_size": 99}
    small = replace(decoder.LLAMA_7B, num_heads=2, num_kv_heads=1, **sizes)
    trial = decoder.decoder_trial(decoder.Shape("small", small).with_layers(2))
    assert measured(one_engine, [trial], Peer("cpu"))[0]["verdict"] == "right"
    with broken(one_engine, one_percent, contract="fused_projections"):
        assert measured(one_engine, [trial])[0]["verdict"] == "WRONG"


@pytest.mark.parametrize(("gib", "layers"), [(8, 13), (24, 40)])
def test_a_mixture_of_experts_is_cut_to_the_card_and_counts_its_active_weights(gib, layers):
    card = SimpleNamespace(
        device=SimpleNamespace(is_software=False),
        memory=lambda: SimpleNamespace(budget_bytes=gib * 2**30),
    )
    _, trial = decoder.decoder_trials(card)
    source = decoder.QWEN.with_layers(layers).source()
    assert trial.name == decoder.QWEN.with_layers(layers).name
    assert source.weight_bytes() < (gib - 1) * 2**30
    if layers == 40:  # the model's name gives its weights: 35 billion, of which 3 are active
        assert round(sum(math.prod(t.shape) for t in source.tensors.values()) / 1e9) == 35
        assert trial.flops / 2 == pytest.approx(3e9, rel=0.03)


def test_no_trial_starts_without_the_time_to_end(one_engine):
    (result,) = measured(one_engine, SMALL[:1], seconds=1)
    assert result["verdict"] == "skipped: no time left"


def test_an_interrupted_run_prints_what_it_has(monkeypatch, capsys):
    def interrupt(engine):
        raise KeyboardInterrupt

    monkeypatch.setattr(
        run, "trials_for", lambda *_: [SMALL[0], trials.Trial("", "", 1, 1, interrupt)]
    )
    assert main(["bench", "--card", "--rounds", "1"]) == 130
    text = capsys.readouterr().out
    assert "| linear 40x64x24 | bfloat16 |" in text
    assert "cut short" in text


def test_a_row_is_a_share_of_its_limit(capsys):
    assert main(["bench", "--card", "softmax", "--rounds", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (row,) = report["rows"]
    assert row["verdict"] == "right"
    assert row["share_of_limit"] == pytest.approx(
        row["bytes"] / row["seconds"] / report["limits"]["bandwidth"]
    )


def test_the_matrix_limit_does_the_work_that_it_counts(engines):
    engine = engines("direct")
    if "cooperative_matrix" not in engine.device.features:
        pytest.skip("the device has no matrix hardware")
    target = engine._runtime.target
    m, n, _ = target.limits.cooperative_shapes[0]
    y = baselines.matrix_products(engine.matrix([0, 1, 2, 3, 1, 1.0]), 3, 5).numpy()
    sums = y.size // target.lanes * m * n
    np.testing.assert_array_equal(2 * sums * (y - 6), baselines.matrix_products_flops(target, 3, 5))

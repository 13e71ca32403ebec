import json
import math
import os
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from lapilli import ArgumentError
from lapilli.bench import baselines, report, workloads
from lapilli.bench.card import decoder, llama_cpp, loads, networks, run, trials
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


@pytest.mark.parametrize(
    "load", [loads.Load("", 20, is_prompt=True), loads.BATCH, loads.Load("", 40)], ids=str
)
def test_a_load_does_the_rows_that_it_counts_at_every_call(one_engine, load):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 99, "head_dim": 16}
    config = replace(decoder.LLAMA_7B, num_layers=2, num_heads=2, num_kv_heads=1, **sizes)
    work = load.work(decoder.Shape("small", config).source(), one_engine)
    work()
    with one_engine.record("none") as trace:
        work(), work()
    rows = [op.outputs[0].shape[0] for op in trace.ops if op.contract.name == "quantized_embedding"]
    assert rows == ([32, 1] if load.is_prompt else [load.rows]) * 2  # a chunk is padded


def test_a_card_gets_as_many_layers_of_llama_8b_as_it_can_fill_in_time():
    card = SimpleNamespace(
        device=SimpleNamespace(is_software=False),
        memory=lambda: SimpleNamespace(budget_bytes=12 * 2**30),
    )
    prompt, batch, long = decoder.llama_8b_trials(card, 30e12)
    assert prompt.flops == pytest.approx(2 * 512 * 31 * 218.1e6, rel=0.01)
    assert batch.flops == pytest.approx(2 * 8 * 7.505e9, rel=0.01)
    assert long.nbytes - batch.nbytes == (4096 - 8) * 128 * 2**10  # the cache, in float16
    assert decoder.llama_8b_trials(card, 2e12)[2].name.endswith("4,096, 4 of its layers")


def test_a_long_context_is_not_filled_without_the_time(one_engine):
    (result,) = measured(one_engine, [replace(SMALL[0], setup_flops=1e12)], seconds=300)
    assert result["verdict"] == "skipped: no time left"


# It prints the fields that we read as llama.cpp 9222 does, and goes wrong on a long context.
LLAMA_BENCH = """#!{python}
import json, sys, time
if "-d" in sys.argv:
    {trouble}
row = dict(build_number=9222, backends="Vulkan", gpu_info="A card", cpu_info="A processor")
print(json.dumps(row | dict(n_gen=int(sys.argv[sys.argv.index("-n") + 1]), samples_ns=[64e6])))
"""


@pytest.mark.skipif(os.name == "nt", reason="the program is a script with a shebang")
@pytest.mark.parametrize(
    ("trouble", "seconds", "said"),
    [
        ("sys.exit('no memory')", 60, "failed on a token after 4,096 with status 1: no memory"),
        ("print('a table'); sys.exit()", 60, "gave no result for a token after 4,096"),
        pytest.param("time.sleep(60)", 5, "did not finish", marks=pytest.mark.thorough),
    ],
)
def test_llama_bench_keeps_its_results_when_a_later_test_goes_wrong(
    tmp_path, monkeypatch, trouble, seconds, said
):
    monkeypatch.setenv("PATH", str(tmp_path))
    every = [loads.TOKEN, loads.PROMPT, loads.BATCH, loads.LONG]
    assert llama_cpp.measure(tmp_path, every) == ({}, "llama-bench was not found on the PATH")
    program = tmp_path / "llama-bench"
    program.write_text(LLAMA_BENCH.format(python=sys.executable, trouble=trouble))
    program.chmod(0o755)
    theirs = llama_cpp.measure(tmp_path, every, seconds)
    assert theirs.seconds == pytest.approx({loads.TOKEN: 0.002, loads.PROMPT: 0.064})
    assert theirs.said.startswith(f"llama.cpp 9222 (Vulkan) on A card; it {said}")


def test_a_gguf_file_must_exist_and_needs_the_card_option(tmp_path, capsys):
    path = str(tmp_path / "absent.gguf")
    assert main(["bench", "--gguf", path]) == main(["bench", "--card", "--gguf", path]) == 2
    first, *_, second = capsys.readouterr().err.splitlines()
    assert "--gguf needs --card" in first
    assert f"there is no file {path}" in second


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


def test_a_whole_name_picks_one_row_and_every_name_must_match():
    every = [trials.Trial(name, "", 1, 1, None) for name in ("a token", "a token of 8", "norm")]
    assert report.matching(every, ["a token"]) == every[:1]
    assert report.matching(every, ["token"]) == every[:2]
    with pytest.raises(ArgumentError, match="no row matches zzz; the rows are a token; a token of"):
        report.matching(every, ["norm", "zzz"])

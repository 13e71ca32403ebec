"""`compare_conversion`, on sound GGUF files and on faults that are planted in quantised ones."""

import json
import shutil

import numpy as np
import pytest
import torch

import lapilli as lp
from lapilli import ops
from lapilli.cli.main import main
from lapilli.models import TextGenerator, compare_conversion
from lapilli.models.activations import ACTIVATIONS
from tests.models import converter, decoders
from tests.models.decoders import KINDS
from tests.models.references import edit_json

PROMPT = "It is about ab."
FAMILIES = ["llama", "qwen3", "qwen3_moe", "granitemoe", "gemma3", "gemma4", "gpt-oss", "smollm3"]
FAMILIES += ["ministral3", "qwen3.5", "lfm2", "phi3"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return decoders.tiny_decoder(tmp_path_factory.mktemp("original"))


@pytest.fixture(scope="module")
def exact(folder, tmp_path_factory):
    return decoders.to_gguf(folder, tmp_path_factory.mktemp("converted") / "exact.gguf")


@pytest.fixture
def planted(exact, tmp_path):
    """Gives a file in Q4_0, after `change(metadata, tensors)`."""

    def plant(change=lambda metadata, tensors: None):
        return decoders.rewritten(exact, tmp_path / "planted.gguf", change, "Q4_0")

    return plant


def setting(key, value):
    return lambda metadata, tensors: metadata.update({key: value})


def tensor(name, change):
    return lambda metadata, tensors: tensors.update({name: change(tensors[name])})


def swapping(first, second):
    return lambda _, tensors: tensors.update({first: tensors[second], second: tensors[first]})


def swap_tokens(metadata, tensors):
    tokens = metadata["tokenizer.ggml.tokens"]
    tokens[200], tokens[201] = tokens[201], tokens[200]


def unpermuted(rows):
    return rows.reshape(4, 16, 2, -1).swapaxes(1, 2).reshape(rows.shape)


def without_a_row(rows):
    return rows * (np.arange(len(rows)) != 7)[:, None]


# For each fault: how to plant it, and the kind, the stage and some words of its first finding.
FAULTS = {
    "swapped": (
        swapping("blk.1.ffn_gate.weight", "blk.1.ffn_up.weight"),
        ("weights", "layers.1", "ffn_up.weight (layers.1.mlp.up_proj.weight) are swapped"),
    ),
    "base": (
        setting("llama.rope.freq_base", 11000.0),
        ("settings", "layers.0", "rotary base rope.theta is 11000 in the file and 10000"),
    ),
    "unpermuted": (
        tensor("blk.1.attn_q.weight", unpermuted),
        ("weights", "layers.1", "was not permuted for the rotary embedding"),
    ),
    "epsilon": (
        setting("llama.attention.layer_norm_rms_epsilon", 1e-5),
        ("settings", "layers.0", "epsilon rms_norm_eps is 1e-05 in the file and 1e-06"),
    ),
    "template": (
        setting("tokenizer.chat_template", decoders.TEMPLATE.replace("assistant:", "assistant: ")),
        ("template", "", "another prompt"),
    ),
    "context": (
        setting("llama.context_length", 4),
        ("settings", "", "context length is 4 in the file and 256 in the original"),
    ),
    "vocabulary": (swap_tokens, ("tokenizer", "", "differs at 2 of its ids: the first, 200,")),
}
MORE_FAULTS = {
    "layers swapped": (
        swapping("blk.0.attn_norm.weight", "blk.1.attn_norm.weight"),
        ("weights", "layers.0", "are swapped"),
    ),
    "transposed": (
        tensor("blk.0.attn_output.weight", np.transpose),
        ("weights", "layers.0", "transposed"),
    ),
    "scaled": (
        tensor("blk.1.ffn_down.weight", lambda rows: rows * 1.08),
        ("weights", "layers.1", "constant factor of 1.0"),
    ),
    "one added": (
        tensor("output_norm.weight", lambda values: values + 1),
        ("weights", "lm_head", "constant offset of 1."),
    ),
    "a row lost": (
        tensor("token_embd.weight", without_a_row),
        ("weights", "embed_tokens", "in 1 of its 260 rows, first in row 7"),
    ),
    "NaN": (
        tensor("blk.1.ffn_norm.weight", lambda values: values * np.nan),
        ("weights", "layers.1", "holds a NaN"),
    ),
    "a far window": (
        setting("llama.attention.sliding_window", 200),
        ("settings", "", "matters only in longer texts"),
    ),
    "start token": (setting("tokenizer.ggml.add_bos_token", False), ("tokenizer", "", "adds [1]")),
    "end token": (
        setting("tokenizer.ggml.eos_token_id", 50),
        ("tokenizer", "", "ends an answer at the id 50"),
    ),
    "no template": (
        lambda metadata, _: metadata.pop("tokenizer.chat_template"),
        ("template", "", "has no chat template"),
    ),
}


def test_quantisation_is_told_to_be_noise_and_measured(one_engine, folder, exact, planted):
    report = compare_conversion(exact, folder, one_engine, prompt=PROMPT)
    assert report.ok, str(report)
    assert report.kl_divergence < 1e-8
    assert report.top_agreement == 1
    report = compare_conversion(path := planted(), folder, one_engine, prompt=PROMPT)
    assert report.ok, str(report)
    assert not report.notes
    assert [row.scope for row in report.rows] == ["embed_tokens", "layers.0", "layers.1", "lm_head"]
    assert all(0.8 < row.weight_error / row.predicted < 1.25 for row in report.rows)
    assert 0.05 < report.rows[2].added < report.rows[2].error

    model = TextGenerator.from_pretrained(path, one_engine, cache_dtype="float32")
    ids = model.tokenize(PROMPT)
    ours, theirs = (
        torch.tensor(x).log_softmax(-1) for x in (model.logits(ids), decoders.logits(folder, ids))
    )
    expected = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    assert report.kl_divergence == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize(
    "fault", [*FAULTS, *(pytest.param(name, marks=pytest.mark.thorough) for name in MORE_FAULTS)]
)
def test_a_fault_in_a_quantised_file_is_named(one_engine, folder, planted, fault):
    change, (kind, scope, words) = (FAULTS | MORE_FAULTS)[fault]
    report = compare_conversion(planted(change), folder, one_engine, prompt=PROMPT)
    assert not report.ok, str(report)
    assert {each.kind for each in report.failures} == {kind}
    assert report.first_failure.scope == scope
    assert words in report.first_failure.cause
    assert "broken" in str(report)
    assert json.dumps(report.document(), allow_nan=False)


def test_a_longer_context_is_only_noted(one_engine, folder, planted):
    path = planted(setting("llama.context_length", 512))
    report = compare_conversion(path, folder, one_engine, prompt=PROMPT)
    assert report.ok, str(report)
    assert "context length is 512 in the file and 256" in report.notes[0]


def test_an_encoder_is_said_to_be_the_wrong_reference(one_engine, exact, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(lp.ArgumentError, match=r"is the wrong model.*'bert'"):
        compare_conversion(exact, tmp_path, one_engine)


def test_a_fault_of_ours_is_not_blamed_on_the_file(one_engine, folder, exact, monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "silu", ops.relu)
    report = compare_conversion(exact, folder, one_engine, prompt=PROMPT)
    assert [(each.kind, each.scope) for each in report.failures] == [("engine", "layers.0")]
    assert not report.ok
    assert "no verdict" in str(report)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", FAMILIES)
def test_what_llama_cpp_converts_is_sound(one_engine, tmp_path, kind):
    folder = decoders.tiny_decoder(tmp_path, kind, sizes=decoders.DISTINCT_SIZES)
    if KINDS[kind].model_type == "phi3":  # without this the converter wants a SentencePiece file
        edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    flags = KINDS[kind].conversions[-1]
    path = converter.convert(folder, tmp_path / "model.gguf", *flags, "--outtype", "q8_0")
    report = compare_conversion(path, folder, one_engine, prompt=PROMPT)
    assert report.ok, str(report)
    assert 0 < report.rows[1].added < 0.1


@pytest.mark.thorough
def test_the_command_and_its_exit_statuses(folder, exact, planted, tmp_path, capsys):
    def run(model, reference, *words):
        status = main(["compare", str(model), "--reference", str(reference), *words])
        return status, *capsys.readouterr()

    status, out, _ = run(exact, folder, "--prompt", PROMPT)
    assert status == 0
    assert "KL divergence" in out
    assert "is sound" in out
    other = decoders.tiny_decoder(tmp_path / "other", num_hidden_layers=1)
    status, out, _ = run(exact, other, "--json")
    assert (status, json.loads(out)["first_failure"]["kind"]) == (1, "architecture")
    for words, said in [
        ((exact, exact), "is a GGUF file"),
        ((tmp_path / "missing.gguf", folder), "is missing"),
        ((exact, tmp_path / "missing"), "no such folder"),
        ((exact, folder, "--prompt", "x" * 300), "301 tokens, but may have 256"),
    ]:
        status, _, error = run(*words)
        assert status == 2
        assert said in error


@pytest.mark.thorough
def test_an_original_without_a_tokenizer_is_said_to_have_none(one_engine, folder, exact, tmp_path):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    report = compare_conversion(exact, bare, one_engine, prompt=PROMPT)
    assert report.ok
    assert "NOT compared" in str(report)

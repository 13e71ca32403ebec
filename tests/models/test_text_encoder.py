import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

import lapilli as lp
from lapilli.models import TextEncoder
from tests.models import references
from tests.models.references import TINY_LENGTH, edit_json, write_json, write_modules

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat", "", "Élan [PAD] vital 猫", "many words " * 400, "a text of middling length"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return references.tiny_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def assert_agrees(folder, engine, expected, texts=TEXTS):
    found = TextEncoder.from_pretrained(folder, engine).encode(texts)
    assert found.dtype == np.float32
    assert_allclose(found, expected, rtol=0, atol=1e-5)


@pytest.mark.turns(3)
@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "max_length"),
    [
        (MINILM, 256),
        ("sentence-transformers/all-MiniLM-L12-v2", 128),
        ("intfloat/e5-small-v2", 512),
    ],
)
def test_published_models_agree_with_pytorch(one_engine, name, max_length):
    texts = ["A cat sleeps.", "", "Zürich, 東京 and naïve café 🙂", "Stones fell all night. " * 200]
    encoder = TextEncoder.from_pretrained(name, one_engine)
    assert (encoder.max_length, encoder.dimension) == (max_length, 384)
    expected = references.embeddings(name, texts, max_length)
    assert_allclose(encoder.encode(texts), expected, rtol=0, atol=1e-4)


@pytest.mark.pretrained
def test_a_minilm_layer_takes_at_most_ten_dispatches(one_engine):
    encoder = TextEncoder.from_pretrained(MINILM, one_engine)
    encoder.encode(["a cat " * 31] * 8)  # the first call may also repack the weights
    with one_engine.record(values="none") as trace:
        encoder.encode(["a cat " * 31] * 8)
    for layer in range(6):
        inside = [op for op in trace.ops if op.scope.startswith(f"encoder.layer.{layer}.")]
        assert 5 <= sum(len(op.dispatches) for op in inside) <= 10


@pytest.mark.turns(1)
@pytest.mark.pretrained
@pytest.mark.parametrize(("dtype", "least_cosine"), [("float16", 0.9999), ("bfloat16", 0.999)])
def test_sixteen_bits_take_half_the_memory(one_engine, dtype, least_cosine):
    def load_and_run(dtype):
        with lp.Engine(binding=one_engine.binding) as engine:
            encoder = TextEncoder.from_pretrained(MINILM, engine, dtype)
            return encoder.encode(["A cat sleeps.", "Markets fell."]), engine.memory().live_bytes

    (expected, full), (found, half) = load_and_run("float32"), load_and_run(dtype)
    assert half <= 0.51 * full
    assert found.dtype == np.float32
    assert (found * expected).sum(axis=1).min() > least_cosine


def test_rows_keep_their_order_across_batches_and_bindings(engine, original):
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list("abcde "), size)) for size in random.integers(0, 60, 21)]
    assert_agrees(original, engine, references.embeddings(original, texts), texts)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("distilbert", {}),
        ("roberta", {"layer_norm_eps": 1e-2}),
        ("xlm-roberta", {"hidden_act": "gelu_new"}),
    ],
)
def test_berts_relatives_agree_with_pytorch(one_engine, tmp_path, kind, options):
    references.tiny_encoder(tmp_path, kind, **options)
    assert_agrees(tmp_path, one_engine, references.embeddings(tmp_path, TEXTS))


def test_every_pooling_mode_ignores_padding(one_engine, folder):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    write_modules(folder, "Pooling", pooling={"pooling_mode": modes})
    expected = []
    for x in references.token_vectors(folder, TEXTS, TINY_LENGTH):
        ranks = torch.arange(1.0, len(x) + 1)
        pooled = [x[-1], x[0], x.amax(0), x.mean(0), x.sum(0) / len(x) ** 0.5]
        expected.append(torch.cat([*pooled, ranks @ x / ranks.sum()]))
    found = TextEncoder.from_pretrained(folder, one_engine).encode(TEXTS)
    assert_allclose(found, torch.stack(expected), rtol=0, atol=1e-4)


def test_a_dense_module_follows_the_pooling(one_engine, folder):
    write_modules(folder, "Pooling", "Dense", pooling={"pooling_mode_cls_token": True})
    dense = torch.nn.Linear(32, 12).requires_grad_(False)
    write_json(folder / "2_Dense/config.json", {"out_features": 12})
    state = {"linear.weight": dense.weight, "linear.bias": dense.bias}
    save_file(state, folder / "2_Dense/model.safetensors")
    first = torch.stack([x[0] for x in references.token_vectors(folder, TEXTS, TINY_LENGTH)])
    assert_agrees(folder, one_engine, dense(first).tanh())


def test_a_bare_encoder_with_a_vocabulary_file_is_mean_pooled(one_engine, folder):
    tokens = references.token_vectors(folder, TEXTS, TINY_LENGTH)
    for name in ("modules.json", "sentence_bert_config.json", "tokenizer.json"):
        (folder / name).unlink()
    (folder / "vocab.txt").write_text("\n".join(references.VOCABULARY))
    edit_json(folder / "tokenizer_config.json", model_max_length=TINY_LENGTH)
    assert_agrees(folder, one_engine, torch.stack([x.mean(0) for x in tokens]))


def test_the_default_prompt_precedes_each_text(one_engine, folder):
    prompts = {"default_prompt_name": "query", "prompts": {"query": "find "}}
    write_json(folder / "config_sentence_transformers.json", prompts)
    assert_agrees(folder, one_engine, references.embeddings(folder, [f"find {t}" for t in TEXTS]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_checkpoints_of_other_types_and_older_names_load(one_engine, folder, dtype):
    path = folder / "model.safetensors"
    state = {name: tensor.to(dtype) for name, tensor in load_file(path).items()}
    save_file(state, path)
    expected = references.embeddings(folder, TEXTS)
    save_file({"bert." + n.replace("Norm.weight", "Norm.gamma"): t for n, t in state.items()}, path)
    assert_agrees(folder, one_engine, expected)


def test_words_after_a_long_gap_still_count(one_engine, original):
    texts = ["a" + " " * 5000 + "cat"]
    assert_agrees(original, one_engine, references.embeddings(original, texts), texts)


def test_any_collection_of_texts_gives_one_row_each(one_engine, original):
    encoder = TextEncoder.from_pretrained(original, one_engine)
    expected = encoder.encode(["cat"])
    for texts in ("cat", ("cat",), iter(["cat"]), np.array(["cat"])):
        assert np.array_equal(encoder.encode(texts), expected)
    assert encoder.encode([]).shape == (0, 32)


@pytest.mark.parametrize(
    ("texts", "error", "message"),
    [
        (["a", None], TypeError, "item 1 is None"),
        (b"cat", TypeError, "a list of texts"),
        (None, TypeError, "a list of texts"),
        (["a", "caf\udce9"], ValueError, "text 1 is not valid Unicode"),
    ],
)
def test_what_is_not_text_is_refused(one_engine, original, texts, error, message):
    with pytest.raises(error, match=message) as caught:
        TextEncoder.from_pretrained(original, one_engine).encode(texts)
    assert isinstance(caught.value, lp.LapilliError)


def test_progress_goes_to_standard_error_when_asked(one_engine, original, capsys, monkeypatch):
    monkeypatch.setattr("lapilli.models.progress._DELAY_SECONDS", 0)
    encoder = TextEncoder.from_pretrained(original, one_engine)
    encoder.encode(TEXTS)
    assert capsys.readouterr() == ("", "")
    encoder.encode(TEXTS, progress=True)
    assert "5/5" in capsys.readouterr().err


def test_a_dropped_encoder_frees_its_memory_at_once(binding, original):
    with lp.Engine(binding=binding) as engine:
        encoder = TextEncoder.from_pretrained(original, engine)
        encoder.encode(["cat"])
        del encoder
        engine.synchronize()
        assert engine.memory().live_bytes == 0


@pytest.mark.parametrize(
    ("file", "changes", "error", "message"),
    [
        ("config.json", {"model_type": "albert"}, lp.UnsupportedError, "architecture 'albert'"),
        ("config.json", {"hidden_act": "mish"}, lp.UnsupportedError, "'mish'"),
        ("config.json", {"position_embedding_type": "alibi"}, lp.UnsupportedError, "'alibi'"),
        ("config.json", {"is_decoder": True}, lp.UnsupportedError, "decoder"),
        ("config.json", {"hidden_size": "32"}, lp.FormatError, "'hidden_size' is '32'"),
        ("config.json", {"hidden_size": 16}, lp.FormatError, r"has the shape \[57, 32\]"),
        ("config.json", {"num_attention_heads": 5}, lp.FormatError, "5 heads"),
        ("config.json", {"num_hidden_layers": 3}, lp.FormatError, "no tensor encoder.layer.2"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, lp.UnsupportedError, "'median'"),
        ("sentence_bert_config.json", {"max_seq_length": 1}, lp.FormatError, "holds no text"),
    ],
)
def test_an_unknown_model_is_refused_by_name(one_engine, folder, file, changes, error, message):
    edit_json(folder / file, **changes)
    with pytest.raises(error, match=message):
        TextEncoder.from_pretrained(folder, one_engine)


def test_an_unknown_module_is_refused_by_name(one_engine, folder):
    write_modules(folder, "Pooling", "LSTM")
    with pytest.raises(lp.UnsupportedError, match="LSTM"):
        TextEncoder.from_pretrained(folder, one_engine)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_cut_missing_and_unfetched_files_say_what_they_are(one_engine, folder, name):
    path = folder / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(lp.FormatError, match=f"{name} is cut"):
        TextEncoder.from_pretrained(folder, one_engine)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90\n")
    with pytest.raises(lp.FormatError, match="Git LFS pointer"):
        TextEncoder.from_pretrained(folder, one_engine)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"no {name}"):
        TextEncoder.from_pretrained(folder, one_engine)


def test_swapped_and_unknown_arguments_are_refused(one_engine, original):
    with pytest.raises(lp.DTypeError, match="engine must be"):
        TextEncoder.from_pretrained(original, "float16")
    with pytest.raises(lp.DTypeError, match="'int8'"):
        TextEncoder.from_pretrained(original, one_engine, "int8")


@pytest.mark.parametrize("name", ["encoder.layer.2.output.dense.bias", "projection.weight"])
def test_a_tensor_that_nothing_reads_is_refused_but_other_tasks_heads_are_not(
    one_engine, folder, name
):
    path = folder / "model.safetensors"
    tensors = load_file(path) | {"cls.predictions.bias": torch.ones(57)}
    save_file(tensors | {"embeddings.position_ids": torch.arange(48)[None]}, path)
    assert TextEncoder.from_pretrained(folder, one_engine).dimension == 32
    save_file(tensors | {name: torch.ones(32)}, path)
    with pytest.raises(lp.UnsupportedError, match=f"no use for: '{name}'"):
        TextEncoder.from_pretrained(folder, one_engine)

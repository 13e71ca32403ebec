"""Folders as sentence-transformers and timm save them. The first is the judge of its own."""

import json
from pathlib import Path

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import lapilli as lp
from lapilli.models import CrossEncoder, ImageClassifier, TextEncoder
from lapilli.models.photos import open_photo
from tests.models import references
from tests.models.references import edit_json, write_json

TEXTS = ["a Cat [SEP] dog", "é", "", "the quick brown fox jumps over the lazy dog " * 2]
PAIRS = [("a cat", text) for text in TEXTS]
KINDS = {
    "bert": {},
    "distilbert": {},
    "roberta": {},
    "mpnet": {},
    "modernbert": {
        "local_attention": 6,
        "global_attn_every_n_layers": 2,
        "classifier_pooling": "mean",
    },
}


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-4 * np.abs(theirs).max())


def agree(engine, folder, texts=TEXTS, **options):
    ours = TextEncoder.from_pretrained(folder, engine).encode(texts, **options)
    close(ours, st.SentenceTransformer(str(folder), device="cpu").encode(texts, **options))
    return ours


def bare(folder, kind, head=transformers.AutoModel, shard="1GB", **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    sizes |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 64}
    ids = {
        "pad_token_id": 1,
        "bos_token_id": 2,
        "eos_token_id": 3,
        "cls_token_id": 2,
        "sep_token_id": 3,
    }
    config = transformers.AutoConfig.for_model(
        kind, max_position_embeddings=48, **sizes, **ids, **KINDS[kind], **options
    )
    model = head.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=shard)
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (kind == "bert")
    places = {token: i for i, token in enumerate(references.VOCABULARY)}
    transformers.BertTokenizer(
        places, model_max_length=40, model_input_names=names
    ).save_pretrained(folder)
    return folder


@pytest.fixture
def saved(tmp_path):
    model = st.SentenceTransformer(str(bare(tmp_path / "bare", "bert")), prompts={"ask": "q b: "})
    model.save(str(tmp_path / "saved"), create_model_card=False)
    return tmp_path / "saved"


@pytest.mark.parametrize("kind", ["mpnet", "modernbert"])
def test_further_architectures_from_shards(one_engine, tmp_path, kind):
    assert len(list(bare(tmp_path, kind, shard="30KB").glob("*.safetensors"))) > 1
    agree(one_engine, tmp_path)


@pytest.mark.parametrize(("kind", "labels"), [*((kind, 1) for kind in KINDS), ("bert", 3)])
def test_a_cross_encoder_scores_as_theirs_does(one_engine, tmp_path, kind, labels):
    bare(
        tmp_path / "bare", kind, transformers.AutoModelForSequenceClassification, num_labels=labels
    )
    theirs = st.CrossEncoder(str(tmp_path / "bare"), device="cpu")
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    for name in ("bare", "saved"):
        close(
            CrossEncoder.from_pretrained(tmp_path / name, one_engine).predict(PAIRS),
            theirs.predict(PAIRS),
        )
    with pytest.warns(UserWarning, match="use CrossEncoder"):
        TextEncoder.from_pretrained(tmp_path / "saved", one_engine)


@pytest.mark.pretrained
def test_the_published_reranker(one_engine):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is lava?"
    documents = ["Markets fell.", "Lava is molten rock.", "A volcano is a mountain."]
    model = CrossEncoder.from_pretrained(name, one_engine)
    ours, theirs = (m.rank(query, documents, 2, True) for m in (model, st.CrossEncoder(name)))
    assert ours == [entry | {"score": pytest.approx(entry["score"], abs=1e-3)} for entry in theirs]
    assert model.predict((query, documents[1])) == pytest.approx(ours[0]["score"], abs=1e-3)
    with pytest.warns(UserWarning, match="use CrossEncoder"):
        TextEncoder.from_pretrained(name, one_engine)
    with pytest.raises(lp.DTypeError, match=r"item 0.*not a pair"):
        model.predict(["one", "two", "three"])


def test_the_keywords_of_encode(one_engine, saved):
    options = {"truncate_dim": 8, "normalize_embeddings": True, "batch_size": 3}
    assert agree(one_engine, saved, prompt_name="ask", **options).shape == (4, 8)
    agree(one_engine, saved, prompt="other: ")
    with pytest.raises(lp.ArgumentError, match=r"no prompt named 'x'.*ask"):
        TextEncoder.from_pretrained(saved, one_engine).encode("a", prompt_name="x")


def test_a_prompt_is_left_out_of_every_pooling(one_engine, saved):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    edit_json(saved / "1_Pooling/config.json", include_prompt=False, pooling_mode=modes)
    edit_json(saved / "config_sentence_transformers.json", default_prompt_name="ask")
    agree(one_engine, saved)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("config_sentence_transformers", {"truncate_dim": 8}),
        ("sentence_bert_config", {"max_seq_length": 7}),
        ("sentence_bert_config", {"tokenizer_args": {"model_max_length": 7}}),
        ("sentence_bert_config", {"config_args": {"hidden_act": "relu"}}),
        ("tokenizer_config", {"do_lower_case": False}),
        ("tokenizer_config", {"strip_accents": False}),
        ("tokenizer_config", {"truncation_side": "left"}),
        ("tokenizer_config", {"split_special_tokens": True}),
    ],
)
def test_a_saved_setting_is_honoured(one_engine, saved, name, settings):
    before = TextEncoder.from_pretrained(saved, one_engine).encode(TEXTS)
    edit_json(saved / f"{name}.json", **settings)
    assert not np.array_equal(agree(one_engine, saved), before)


def test_older_layouts(one_engine, saved):
    (saved / "sentence_bert_config.json").unlink()
    write_json(saved / "tokenizer_config.json", {"max_len": 9, "do_lower_case": False})
    assert TextEncoder.from_pretrained(saved, one_engine).max_length == 9
    write_json(
        saved / "sentence_distilbert_config.json", {"max_seq_length": 12, "do_lower_case": True}
    )
    agree(one_engine, saved)
    (saved / "tokenizer.json").unlink()
    (saved / "vocab.txt").write_text("\n".join(references.VOCABULARY) + "\n")
    write_json(saved / "added_tokens.json", {"quick": len(references.VOCABULARY)})
    agree(one_engine, saved)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("config_sentence_transformers", {"whiten": True}),
        ("sentence_bert_config", {"query_length": 8}),
        ("sentence_bert_config", {"model_args": {"num_hidden_layers": 1}}),
        ("1_Pooling/config", {"pooling_mode_median": True}),
        ("tokenizer_config", {"tokenizer_class": "BertJapaneseTokenizer"}),
    ],
)
def test_a_setting_that_is_not_known_is_refused_by_name(one_engine, saved, name, settings):
    edit_json(saved / f"{name}.json", **settings)
    with pytest.raises(
        lp.UnsupportedError, match=r"whiten|query_length|num_hidden|median|Japanese"
    ):
        TextEncoder.from_pretrained(saved, one_engine)


def test_a_long_text_without_spaces_is_tokenized_only_as_far_as_it_is_needed(one_engine, saved):
    text = "日本a語" * 2**18
    model = TextEncoder.from_pretrained(saved, one_engine)
    assert len(model._backbone.tokenize._enough_of(text)) < 2**13
    assert np.array_equal(model.encode(text), model.encode(text[:100]))


def test_a_batch_that_does_not_fit_is_halved(saved, monkeypatch):
    texts = [f"{TEXTS[-1][n:]} x" for n in range(30)] * 2
    with lp.Engine(binding="direct") as engine:
        expected = TextEncoder.from_pretrained(saved, engine).encode(texts)
        needed = engine.memory().peak_bytes
    monkeypatch.setenv("LAPILLI_MEMORY_LIMIT", str(needed / 2**21))
    with lp.Engine(binding="direct") as engine:
        close(TextEncoder.from_pretrained(saved, engine).encode(texts), expected)


def test_a_resnet_as_timm_saves_it(one_engine, tmp_path):
    """timm 1.0.32 wrote this config. It needs torchvision, which has no build for every PyTorch."""
    config = json.loads(Path(__file__).with_name("timm-config.json").read_text())
    path, pixels = references.tiny_resnet(tmp_path) / "config.json", torch.randn(1, 3, 32, 32)
    write_json(path, config)
    logits = ImageClassifier.from_pretrained(tmp_path, one_engine)(pixels).numpy()
    close(logits, references.logits(tmp_path / "model.safetensors", pixels))
    write_json(path, {**config.pop("pretrained_cfg"), **config, "input_size": [3, 8, 8]})
    older = ImageClassifier.from_pretrained(tmp_path, one_engine)
    assert older.preprocess(Image.new("L", (9, 9))).shape[2:] == (8, 8)
    edit_json(path, model_args={"output_stride": 8})
    with pytest.raises(lp.UnsupportedError, match="output_stride = 8"):
        ImageClassifier.from_pretrained(tmp_path, one_engine)


def test_odd_metadata_does_not_spoil_sound_pixels(tmp_path):
    entries = b"\x01\x12\0\3\0\0\0\1\0\6\0\0" + b"\x01\x1a\0\2\0\0\0\4" + b"big\0"
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\2" + entries + bytes(4)
    Image.new("RGB", (30, 20)).save(tmp_path / "turned.jpg", exif=exif)
    assert open_photo(tmp_path / "turned.jpg").size == (20, 30)
    Image.fromarray(np.int32([[0, 100, 255]])).save(tmp_path / "deep.tif")
    assert np.asarray(open_photo(tmp_path / "deep.tif"))[0, :, 0].tolist() == [0, 100, 255]


def test_an_unknown_tokenizer_setting_is_refused(one_engine, tmp_path):
    edit_json(references.tiny_encoder(tmp_path) / "tokenizer_config.json", never_split=["a-b"])
    with pytest.raises(lp.UnsupportedError, match="cannot honour never_split"):
        TextEncoder.from_pretrained(tmp_path, one_engine)


def test_results_that_are_not_finite_are_refused(one_engine, tmp_path):
    def spoiled(folder):
        tensors = load_file(folder / "model.safetensors")
        nans = {k: v * np.nan if k.endswith("bias") else v for k, v in tensors.items()}
        save_file(nans, folder / "model.safetensors")
        return folder

    encoder = TextEncoder.from_pretrained(
        spoiled(references.tiny_encoder(tmp_path / "a")), one_engine
    )
    with pytest.raises(lp.CheckError, match="vector of text 0 is not finite"):
        encoder.encode(TEXTS)
    bare(tmp_path / "b", "bert", transformers.AutoModelForSequenceClassification, num_labels=1)
    with pytest.raises(lp.CheckError, match="score of pair 0 is not finite"):
        CrossEncoder.from_pretrained(spoiled(tmp_path / "b"), one_engine).predict(PAIRS)

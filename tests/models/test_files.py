import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors
from safetensors.numpy import save_file

import lapilli as lp
from lapilli.models.files import ModelFiles
from lapilli.models.sentence_modules import read_modules
from lapilli.models.weights import Weights
from tests.models.references import write_json


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A cache that holds owner/model, and a hub that raises whatever is put in the list."""
    repository = tmp_path / "models--owner--model"
    for name in ("refs/main", "snapshots/c0ffee/model.safetensors", ".no_exist/c0ffee/absent"):
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text("c0ffee")
    answers = []

    def download(*arguments, **keywords):
        raise answers.pop()

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return answers


def test_the_hub_is_not_asked_about_cached_files(hub):
    files = ModelFiles("owner/model")
    assert files.require("model.safetensors").read_text() == "c0ffee"
    assert files.find("absent") is None


@pytest.mark.pretrained
def test_the_cache_is_read_as_the_hubs_client_writes_it(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    files = ModelFiles("intfloat/e5-small-v2")
    names = ("modules.json", "1_Pooling/config.json", "config_sentence_transformers.json")
    fetched = [files.find(name) for name in names]
    assert [path is not None for path in fetched] == [True, True, False]
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert [files.find(name) for name in names[:2]] == fetched[:2]


def test_offline_a_cached_model_loads_and_another_says_why_not(hub):
    hub += [errors.LocalEntryNotFoundError("no network")] * 3
    with pytest.warns(UserWarning, match="extra.json, which is not cached"):
        assert ModelFiles("owner/model", guesses=True).find("extra.json") is None
    with pytest.raises(OSError, match=r"cached only in part: modules\.json"):
        read_modules(ModelFiles("owner/model"))
    with pytest.raises(lp.LapilliError, match=r"owner/other is not a folder.*no network"):
        ModelFiles("owner/other").find("modules.json")


def test_offline_an_encoders_settings_are_not_guessed_but_a_listing_tells(hub, tmp_path):
    hub.append(errors.LocalEntryNotFoundError("no network"))
    with pytest.raises(OSError, match=r"cached only in part: tokenizer_config\.json"):
        ModelFiles("owner/model").optional_config("tokenizer_config.json")
    listing = {"format_version": 1, "files": {"model.safetensors": {"size": 6, "blob_id": "0"}}}
    write_json(tmp_path / "models--owner--model/trees/c0ffee.json", listing)
    assert ModelFiles("owner/model").find("tokenizer_config.json") is None


def test_a_wrong_place_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such folder"):
        ModelFiles(str(tmp_path / "nowhere"))
    with pytest.raises(lp.ArgumentError, match="give the folder"):
        ModelFiles(__file__)
    with pytest.raises(lp.FormatError, match="outside its folder"):
        ModelFiles(tmp_path).find("../config.json")


def test_bfloat16_words_keep_their_values_or_are_refused(one_engine, tmp_path):
    words = np.array([[0x3F80, 0xC020, 0x4780]], np.uint16)
    tensors = {"w": words.view("bfloat16"), "q": np.ones(2, np.int8)}
    save_file(tensors, tmp_path / "model.safetensors")

    def load(dtype, name="w", shape=(1, 3)):
        return Weights(ModelFiles(tmp_path), "", one_engine, np.dtype(dtype)).load(name, shape)

    for dtype in ("float32", "bfloat16"):
        assert load(dtype).numpy().tolist() == [[1, -2.5, 65536]]
    with pytest.raises(lp.LimitError, match="65536, which float16 cannot hold"):
        load("float16")
    with pytest.raises(lp.UnsupportedError, match="stored as I8"):
        load("float32", "q", [2])

"""A model's files: in a folder, and on a hub that these tests serve themselves."""

import hashlib
import http.server
import json
import threading

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

import lapilli as lp
from lapilli.models.files import ModelFiles
from lapilli.models.gguf_choice import only_file, split_tag, tagged_file
from lapilli.models.placement import Precision, fill
from lapilli.models.sentence_modules import read_modules
from tests.models.references import write_json

NAME = "owner/model"


class Hub(http.server.ThreadingHTTPServer):
    """One repository. A mirror answers 404 without the hub's headers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.requests, self.is_mirror, self.is_down = {}, [], False, False

    def commit(self, **files):
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = {name.replace("_", "."): text for name, text in files.items()}


class Handler(http.server.BaseHTTPRequestHandler):
    def list_files(self):
        hub = self.server
        hub.requests.append("the list")
        files = hub.commits[hub.main].items()
        body = json.dumps(
            [{"type": "file", "path": n, "size": len(t) * 10**8, "oid": "0"} for n, t in files]
        ).encode()
        self.send_response(404 if hub.is_mirror else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if "/tree/" in self.path:
            return self.list_files()
        if "/resolve/" not in self.path:
            return self.send_error(404)
        hub, (revision, name) = self.server, self.path.partition("/resolve/")[2].split("/", 1)
        hub.requests.append(name)
        if hub.is_down:
            return  # the connection closes with no answer
        commit = hub.main if revision == "main" else revision
        text = hub.commits[commit].get(name)
        body = (text or "").encode()
        self.send_response(404 if text is None else 200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        if text is not None or not hub.is_mirror:
            self.send_header("X-Repo-Commit", commit)
        if text is None and not hub.is_mirror:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        server.commit(config_json="{}", a_gguf="first", modules_json="[]", _gitattributes="*")
        yield server
        server.shutdown()


@pytest.mark.parametrize("is_mirror", [False, True])
def test_the_hub_is_not_asked_about_cached_files(hub, is_mirror):
    hub.is_mirror = is_mirror
    for _ in range(2):
        hub.requests.clear()
        files = ModelFiles(NAME)
        assert (files.require("a.gguf").read_text(), files.find("absent")) == ("first", None)
    assert hub.requests == []


def test_a_file_that_was_added_after_the_first_download_is_found(hub):
    ModelFiles(NAME).require("a.gguf")
    assert ModelFiles(NAME).find_newest("b.gguf") is None
    hub.commit(config_json="{}", a_gguf="first", b_gguf="second")
    assert ModelFiles(NAME).require("b.gguf").read_text() == "second"


def test_files_of_two_commits_are_never_mixed(hub):
    ModelFiles(NAME).require("config.json")
    hub.commit(config_json='{"newer": 1}', b_gguf="second")
    files = ModelFiles(NAME)
    assert files.config("config.json").keys() == []
    with pytest.raises(OSError, match=r"changed on the hub since its config\.json"):
        files.require("b.gguf")
    assert ModelFiles(NAME).config("config.json").keys() == ["newer"]


@pytest.mark.parametrize("is_mirror", [False, True])
def test_offline_what_was_loaded_before_loads_and_nothing_else_is_guessed(hub, is_mirror):
    hub.is_mirror, files = is_mirror, ModelFiles(NAME)
    names = ("absent", "a.gguf", "also absent")
    assert [bool(files.find(name)) for name in names] == [False, True, False]
    hub.is_down, hub.requests, files = True, [], ModelFiles(NAME)
    assert [bool(files.find(name)) for name in names] == [False, True, False]
    with pytest.raises(OSError, match=r"cached only in part: modules\.json"):
        read_modules(files)
    assert len(hub.requests) == 1  # and no retry


@pytest.mark.parametrize("is_listed", [False, True])
def test_offline_a_whole_snapshot_loads_at_once(hub, tmp_path, is_listed):
    """Only the hub's newer clients leave a list of the files."""
    for name in hub.commits[hub.main]:
        huggingface_hub.hf_hub_download(NAME, name)
    if is_listed:
        listing = {"format_version": 1, "files": {name: {} for name in hub.commits[hub.main]}}
        write_json(tmp_path / f"models--owner--model/trees/{hub.main}.json", listing)
    hub.is_down, hub.requests, files = True, [], ModelFiles(NAME)
    assert [files.find(name) for name in ("adapter_config.json", "vocab.txt")] == [None, None]
    assert len(hub.requests) == (0 if is_listed else 1)


def test_offline_a_model_that_is_not_cached_says_why(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(lp.LapilliError, match=r"owner/model is not a folder.*did not give it"):
        ModelFiles(NAME).find("modules.json")


@pytest.mark.pretrained
def test_the_cache_is_read_as_the_hubs_client_writes_it(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    files = ModelFiles("intfloat/e5-small-v2")
    names = ("modules.json", "1_Pooling/config.json", "config_sentence_transformers.json")
    fetched = [files.find(name) for name in names]
    assert [path is not None for path in fetched] == [True, True, False]
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert [files.find(name) for name in names[:2]] == fetched[:2]


def test_a_wrong_place_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such folder"):
        ModelFiles(str(tmp_path / "nowhere"))
    with pytest.raises(lp.ArgumentError, match="give the folder"):
        ModelFiles(__file__)
    with pytest.raises(lp.FormatError, match="outside its folder"):
        ModelFiles(tmp_path).find("../config.json")


def test_a_broken_link_is_not_taken_for_an_absent_file(tmp_path):
    (tmp_path / "modules.json").symlink_to("../blobs/c0ffee")
    with pytest.raises(FileNotFoundError, match="is a link to a file that does not exist"):
        read_modules(ModelFiles(tmp_path))


def test_bfloat16_words_keep_their_values_or_are_refused(one_engine, tmp_path):
    def load(weight, dtype):
        save_file({"weight": weight}, tmp_path / "model.safetensors")
        layer = lp.nn.Linear(3, 1, bias=False)
        fill(layer, ModelFiles(tmp_path).checkpoint(), one_engine, Precision(dtype))
        return layer.weight.numpy().tolist()

    words = np.array([[0x3F80, 0xC020, 0x4780]], np.uint16).view("bfloat16")
    for dtype in ("float32", "bfloat16"):
        assert load(words, dtype) == [[1, -2.5, 65536]]
    with pytest.raises(lp.LimitError, match="65536, which float16 cannot hold"):
        load(words, "float16")
    with pytest.raises(lp.UnsupportedError, match="stored as int8"):
        load(np.ones((1, 3), np.int8), "float32")


PUBLISHED = {
    "config.json": "{}",
    "M-Q4_K_M.gguf": "1234",
    "M-UD-Q4_K_M.gguf": "1234",
    "M-UD-Q4_K_XL.gguf": "12345",
    "M.f16.gguf": "123456789",
    "BF16/M-BF16-00001-of-00002.gguf": "123456",
    "BF16/M-BF16-00002-of-00002.gguf": "1234",
    "mmproj-F16.gguf": "1",
    "M-Q8_0.gguf": "123456",
    "M-base-Q8_0.gguf": "123456",
}


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("q4_k_m", "M-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "M-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("F16", "M.f16.gguf"),
        ("BF16", "BF16/M-BF16-00001-of-00002.gguf"),
    ],
)
def test_a_tag_names_a_file_on_the_hub(hub, tag, expected):
    hub.commits[hub.main] = PUBLISHED
    assert split_tag(f"hf.co/{NAME}:{tag}") == split_tag(f"{NAME}:{tag}") == (NAME, tag)
    assert tagged_file(ModelFiles(NAME), tag) == expected


def test_a_cached_file_is_found_by_its_tag_with_no_request(hub):
    hub.commits[hub.main] = PUBLISHED
    ModelFiles(NAME).require("M-Q4_K_M.gguf")
    hub.requests.clear()
    assert tagged_file(ModelFiles(NAME), "Q4_K_M") == "M-Q4_K_M.gguf"
    assert hub.requests == []


def test_several_files_are_listed_with_their_sizes(hub):
    hub.commits[hub.main] = PUBLISHED
    with pytest.raises(lp.ArgumentError, match=f"7 GGUF files; name one as in {NAME}:Q4_K_M") as e:
        only_file(ModelFiles(NAME))
    assert "1.00 GB  BF16/M-BF16-00001-of-00002.gguf" in str(e.value)
    with pytest.raises(lp.LapilliError, match=r"tagged Q4_K; it has:\n +0.40 GB  M-Q4_K_M"):
        tagged_file(ModelFiles(NAME), "Q4_K")
    with pytest.raises(lp.ArgumentError, match="several files tagged Q8_0"):
        tagged_file(ModelFiles(NAME), "Q8_0")
    hub.is_mirror = True
    with pytest.raises(lp.LapilliError, match="name one by its filename"):
        tagged_file(ModelFiles(NAME), "Q8_0")

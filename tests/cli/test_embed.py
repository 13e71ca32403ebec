import io
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pyarrow import parquet

from lapilli.cli.main import main
from lapilli.models import TextEncoder
from tests.models import references

TEXTS = ["a cat", "naïve dogs\u2028run far and wide", "x"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return references.tiny_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def expected(model):
    return references.embeddings(model, TEXTS)


@pytest.fixture
def embed(model, one_engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("\n".join(TEXTS), "utf-8")
    options = ["--model", str(model), "--binding", one_engine.binding]
    return lambda *words: main(["embed", *options, *words])


@pytest.fixture
def no_arithmetic(monkeypatch):
    """For tests of the stream alone: each vector is its text's number."""

    def encode(self, texts, *_):
        return np.array([[int(text)] * 32 for text in texts], np.float32)

    monkeypatch.setattr(TextEncoder, "_encode", encode)


@pytest.mark.parametrize("words", [TEXTS, ["-i", "in.txt"], [], ["-i", "-", "--json"]])
def test_texts_come_from_arguments_a_file_or_a_pipe(embed, expected, capsys, monkeypatch, words):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("in.txt").read_bytes())))
    assert embed(*words) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["id"], row["text"]) for row in rows] == list(enumerate(TEXTS))
    assert_allclose([row["embedding"] for row in rows], expected, rtol=0, atol=1e-5)


def test_every_output_format_holds_the_same_bits(embed, expected):
    for name in ("out.npy", "out.jsonl", "out.parquet"):
        assert embed("-i", "in.txt", "-o", name) == 0
    vectors = np.load("out.npy")
    assert_allclose(vectors, expected, rtol=0, atol=1e-5)
    lines = [json.loads(line) for line in Path("out.jsonl").read_bytes().splitlines()]
    for rows in (lines, parquet.read_table("out.parquet").to_pylist()):
        assert [(row["id"], row["text"]) for row in rows] == list(enumerate(TEXTS))
        assert np.array_equal(np.float32([row["embedding"] for row in rows]), vectors)


def test_ten_times_the_input_takes_the_same_memory(embed, no_arithmetic):
    def peak(count):
        Path("in.csv").write_text("text\n" + "".join(f"{n:0200}\n" for n in range(count)))
        tracemalloc.start()
        try:
            assert embed("-i", "in.csv", "-o", "out.npy") == 0
            most = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert np.array_equal(np.load("out.npy")[:, 0], np.arange(count))
        return most

    assert embed("1") == 0  # the imports
    assert peak(40_000) < 1.2 * peak(4_000)


@pytest.mark.parametrize("name", ["out.npy", "out.jsonl", "out.parquet"])
def test_a_run_that_stops_leaves_the_old_output(embed, no_arithmetic, monkeypatch, name):
    Path(name).write_text("good")
    Path("in.txt").write_bytes(b"1\n" * 3000 + b"\0")
    assert embed("-i", "in.txt", "-o", name) == 2
    answers = [np.ones((1024, 32), np.float32)]

    def interrupted(*arguments):
        if not answers:
            raise KeyboardInterrupt
        return answers.pop()

    monkeypatch.setattr(TextEncoder, "_encode", interrupted)
    assert embed("-i", "in.txt", "-o", name) == 130
    assert Path(name).read_text() == "good"
    assert {path.name for path in Path().iterdir()} == {"in.txt", name}


def test_the_output_may_not_replace_redirected_input(tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"text": "a", "stars": 5}')
    command = [sys.executable, "-m", "lapilli.cli", "embed", "--format", "jsonl", "-o", rows]
    with rows.open() as source:
        ended = subprocess.run(command, stdin=source, capture_output=True, text=True)
    assert (ended.returncode, "would replace the input" in ended.stderr) == (2, True)


def test_a_vector_that_overflowed_is_not_written(embed, monkeypatch, capsys):
    monkeypatch.setattr(TextEncoder, "_encode", lambda *_: np.float32([[0], [np.inf]]))
    assert embed("a", "b") == 1
    assert "row 1 is not finite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["in.txt"], "--input in.txt"),
        (["a", "-i", "in.txt"], "not both"),
        (["caf\udce9"], "not a whole character"),
        (["-i", "gone.txt"], "gone.txt: No such file"),
        (["-i", "in.txt", "-o", "in.txt"], "would replace the input"),
        (["-i", "in.txt", "--column", "text"], "--format"),
        (["-i", "in.txt", "--encoding", "hex"], "not a text encoding"),
        (["-i", "mixed.jsonl", "-o", "out.parquet"], "ids of one type"),
        (["a", "-o", "out.csv"], "must end in .npy"),
        (["a", "-o", "gone/out.npy"], "gone/out.npy: No such file"),
        (["a", "--model", "./gone"], "no such folder"),
        (["a", "--workers", "2"], "needs --ray"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(embed, capsys, words, message):
    Path("mixed.jsonl").write_text('{"id": 1, "text": "a"}\n{"id": "b", "text": "b"}')
    assert embed(*words) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out


@pytest.mark.pretrained
def test_the_demo_ranks_sentences_and_sums_the_ops():
    demo = Path(__file__).parents[2] / "scripts" / "demo.py"
    printed = subprocess.check_output([sys.executable, demo], text=True)
    print(printed)  # so that validation messages are seen
    assert "A GPU speeds up" in printed.splitlines()[1]
    assert "Device:" in printed
    assert ["attention", "6"] in [line.split()[:2] for line in printed.splitlines()]

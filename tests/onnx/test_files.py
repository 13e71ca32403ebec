"""Model files that are not right say what they are, and nothing outside their folder is read."""

import json
import random

import numpy as np
import onnx
import pytest

import lapilli as lp
from lapilli.cli.main import main
from lapilli.onnx import InferenceSession
from tests.onnx.models import normal, parse

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
WEIGHT = normal(32, 16)


def model():
    return parse("(float[N, 32] x) => (float[N, 16] y) { p = MatMul(x, w) y = Relu(p) }", w=WEIGHT)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    onnx.save(model(), path, save_as_external_data=True, location="weights.bin")
    return path


def test_external_data_is_read(one_engine, path):
    (y,) = InferenceSession(path, engine=one_engine).run(None, {"x": np.eye(32, dtype=np.float32)})
    assert np.array_equal(y, np.maximum(WEIGHT, 0))
    with pytest.raises(lp.FormatError, match="load the model by its path"):
        InferenceSession(path.read_bytes(), engine=one_engine)


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("model.onnx", b"", "is empty"),
        ("model.onnx", model().SerializeToString()[:900], "cut short"),
        ("model.onnx", POINTER, "Git LFS pointer"),
        ("model.onnx", b"PK\x03\x04rest", "zip archive"),
        ("model.onnx", b"<!DOCTYPE html>", "web page"),
        ("weights.bin", None, "weights.bin is missing"),
        ("weights.bin", POINTER, "weights.bin is a Git LFS pointer"),
        ("weights.bin", bytes(100), "weights.bin is cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_says_what_it_is(one_engine, path, name, contents, words):
    path.with_name(name).unlink()
    if contents is not None:
        path.with_name(name).write_bytes(contents)
    with pytest.raises(lp.FormatError, match=words):
        InferenceSession(path, engine=one_engine)


@pytest.mark.parametrize("location", ["../secret.bin", "{outside}", "link.bin"])
def test_data_outside_the_folder_is_refused(one_engine, path, location):
    outside = path.with_name("weights.bin").rename(path.parent.parent / "secret.bin")
    path.with_name("link.bin").symlink_to(outside)
    stored = onnx.load(path, load_external_data=False)
    stored.graph.initializer[0].external_data[0].value = location.format(outside=outside)
    path.write_bytes(stored.SerializeToString())
    with pytest.raises(lp.FormatError, match="outside the model's folder"):
        InferenceSession(path, engine=one_engine)


def test_a_model_past_the_limits_is_refused_before_it_takes_the_memory(one_engine):
    huge = """(float[1] x) => (float[N] y) <int64[1] shape = {4000000000}>
        { zeros = ConstantOfShape(shape)  y = Add(x, zeros) }"""
    with pytest.raises(lp.LimitError, match="4000000000"):
        InferenceSession(parse(huge), engine=one_engine).run(None, {"x": [1]})
    endless = '<domain: "local", opset_import: ["local": 1]> F(a) => (b) { b = local.F(a) }'
    graph = "(float[1] x) => (float[1] y) { y = local.F(x) }"
    with pytest.raises((lp.LimitError, lp.FormatError)):
        InferenceSession(parse(graph, functions=endless), engine=one_engine)


def test_a_damaged_model_runs_or_raises_one_of_our_errors(one_engine):
    graph = """(float[1, 2, 4, 4] x) => (float[A, B] y) <int64[2] shape = {2, -1}> {
        c = Conv<pads = [1, 1, 1, 1]>(x, w)  p = MaxPool<kernel_shape = [2, 2]>(c)
        r = Reshape(p, shape)  y = Softmax<axis = 1>(r) }"""
    data = parse(graph, w=normal(2, 2, 1, 1)).SerializeToString()
    draw, refused = random.Random(0), 0
    for _ in range(600):
        damaged = bytearray(data)
        damaged[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        try:
            InferenceSession(damaged, engine=one_engine).run(None, {"x": normal(1, 2, 4, 4)})
        except lp.LapilliError:
            refused += 1
    assert 300 < refused < 600


def test_the_run_command(path, tmp_path, capsys):
    given, saved = tmp_path / "x.npy", tmp_path / "out.npz"
    np.save(given, np.eye(32, dtype=np.float32)[:2])
    assert main(["run", str(path), "--input", f"x={given}", "-o", str(saved)]) == 0
    assert np.array_equal(np.load(saved)["y"], np.maximum(WEIGHT[:2], 0))
    capsys.readouterr()
    assert main(["run", str(path), "--input", str(given), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["y"]["values"] == np.load(saved)["y"].tolist()

    given.write_bytes(given.read_bytes()[:-4])
    for option, words in ((f"x={given}", "cut short"), (f"x={saved}", "zip"), ("x=", "NAME=FILE")):
        assert main(["run", str(path), "--input", option]) == 2
        assert words in capsys.readouterr().err
    assert main(["run", str(path)]) == 2
    assert "'x' is missing" in capsys.readouterr().err

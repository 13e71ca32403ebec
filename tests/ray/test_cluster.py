"""A real Ray cluster on loopback, with room for two workers."""

import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import onnx.parser
import onnxruntime
import pyarrow
import pytest
import ray
from numpy.testing import assert_allclose
from pyarrow import parquet

import lapilli as lp
from lapilli.cli.main import main
from lapilli.models import TextEncoder, TextGenerator
from lapilli.ray import EmbedTexts, GenerateTexts, RunOnnx, job
from tests.manual import example
from tests.models import decoders, references

TEXTS = ["".join(chr(97 + int(digit)) for digit in str(number)) for number in range(3000)]
ONNX_MODEL = """
    <ir_version: 8, opset_import: ["": 17]>
    graph (float[N, 2] x) => (float[N, 3] y, float total) <float[2, 3] w = {1, -2, 3, 4, 5, -6}> {
        product = MatMul(x, w)
        y = Relu(product)
        total = ReduceSum<keepdims = 0>(y)
    }
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return references.tiny_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def cluster():
    with job.private_cluster(num_cpus=2, num_gpus=0, object_store_memory=200 * 2**20):
        yield ray.get_runtime_context().gcs_address


@pytest.fixture
def embed(cluster, model, monkeypatch):
    """The command, in this process, which has joined the cluster already."""
    monkeypatch.setattr(job, "connected", lambda address: nullcontext())
    return lambda *words: main(["embed", "--model", str(model), *map(str, words), "--ray"])


def test_the_private_cluster_keeps_to_itself(cluster):
    assert cluster.startswith("127.0.0.1:")
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    assert "dashboard" not in ray._private.worker._global_node.all_processes
    folder = os.path.dirname(ray._private.worker._global_node.get_temp_dir_path())
    assert os.stat(folder).st_mode & 0o077 == 0
    assert ray._raylet.get_authentication_mode() == ray._raylet.AuthenticationMode.TOKEN


def test_every_row_comes_out_once_though_a_worker_is_killed(
    embed, model, one_engine, tmp_path, monkeypatch
):
    class Mortal(job._Worker):
        def __init__(self, **options):
            super().__init__(**options)
            self.calls = 0
            (tmp_path / f"{os.getpid()}.loaded").touch(exist_ok=False)

        def __call__(self, batch):
            self.calls += 1
            result = super().__call__(batch)
            if self.calls == 2 and not any(tmp_path.glob("*.killed")):
                (tmp_path / f"{os.getpid()}.killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return result

    monkeypatch.setattr(job, "_Worker", Mortal)
    ids = [2**60 - 7 * number for number in range(len(TEXTS))]
    source, output = tmp_path / "in.parquet", tmp_path / "out.parquet"
    parquet.write_table(pyarrow.table({"id": ids, "text": TEXTS}), source)
    assert embed("-i", source, "-o", output, "--workers", 2) == 0
    assert any(tmp_path.glob("*.killed"))
    assert 2 <= len(list(tmp_path.glob("*.loaded"))) <= 2 + len(list(tmp_path.glob("*.killed")))
    found = parquet.read_table(output).to_pydict()
    assert (found["id"], found["text"]) == (ids, TEXTS)
    expected = TextEncoder.from_pretrained(model, one_engine).encode(TEXTS)
    assert_allclose(found["embedding"], expected, rtol=0, atol=1e-6)


def test_the_command_joins_a_cluster_by_its_address(cluster, model, tmp_path):
    rows = [{"id": "a", "text": "cat"}, {"id": 7, "text": ""}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = [sys.executable, "-m", "lapilli.cli", "embed", "-i", "in.jsonl", "--ray", cluster]
    printed = subprocess.check_output([*command, "--model", model], cwd=tmp_path)
    found = [json.loads(line) for line in printed.splitlines()]
    vectors = [row.pop("embedding") for row in found]
    assert found == rows
    assert_allclose(vectors, references.embeddings(model, ["cat", ""]), rtol=0, atol=1e-5)


def test_mistakes_come_back_as_messages(embed, tmp_path, capsys):
    assert embed("cat", "--workers", 3) == 2
    assert "3 workers need a CPU each, but the cluster has 2" in capsys.readouterr().err
    assert embed("cat", "--model", tmp_path) == 2
    assert "has no config.json" in capsys.readouterr().err


def test_the_manuals_pipeline(cluster, model, tmp_path):
    parquet.write_table(pyarrow.table({"text": TEXTS[:3]}), tmp_path / "rows.parquet")
    here = {
        "s3://bucket": tmp_path,
        "/rows": "/rows.parquet",
        "gpus=1": "gpus=0",
        "size=8": "size=1",
    }
    exec(example("ray.md", here | {"sentence-transformers/all-MiniLM-L6-v2": model}), {})
    found = ray.data.read_parquet(str(tmp_path / "vectors")).take_all()
    expected = references.embeddings(model, [row["text"] for row in found])
    assert_allclose([row["embedding"] for row in found], expected, rtol=0, atol=1e-5)
    assert len(found) == 3


def test_an_onnx_model_maps_over_a_dataset(cluster):
    model = onnx.parser.parse_model(ONNX_MODEL).SerializeToString()
    x = np.random.default_rng(0).standard_normal((20, 2), np.float32)
    lists = pyarrow.array(x.tolist(), pyarrow.list_(pyarrow.float32()))
    dataset = ray.data.from_arrow(pyarrow.table({"id": range(20), "x": lists})).map_batches(
        RunOnnx,
        fn_constructor_kwargs={"model": model, "outputs": ["y"]},
        batch_size=8,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    rows = sorted(dataset.take_all(), key=lambda row: row["id"])
    [expected] = onnxruntime.InferenceSession(model).run(["y"], {"x": x})
    assert_allclose([row["y"] for row in rows], expected, rtol=0, atol=1e-5)


def test_batches_that_do_not_fit_are_refused(model):
    with pytest.raises(lp.ArgumentError, match="no column is named 'text'; there are body"):
        EmbedTexts(model)({"body": np.array(["a"])})
    with pytest.raises(lp.ArgumentError, match="a column 'embedding' already"):
        EmbedTexts(model)({"text": np.array(["a"]), "embedding": np.ones(1)})
    run = RunOnnx(onnx.parser.parse_model(ONNX_MODEL).SerializeToString())
    with pytest.raises(lp.ShapeError, match="'total' is"):
        run({"x": np.ones((4, 2), np.float32)})
    with pytest.raises(lp.ShapeError, match="not arrays of one shape"):
        run({"x": np.array([np.ones(2), np.ones(3)], object)})


@pytest.mark.thorough
def test_a_bad_prompt_gets_its_error_and_the_job_goes_on(cluster, one_engine, tmp_path):
    folder = str(decoders.tiny_decoder(tmp_path, "mistral"))
    model = TextGenerator.from_pretrained(folder, one_engine)
    prompts = ["one", None, "x" * 300, "two"]
    options = {"chat": True, "max_tokens": 3, "context": 64}
    rows = (
        ray.data.from_items([{"id": n, "prompt": text} for n, text in enumerate(prompts)])
        .map_batches(
            GenerateTexts,
            fn_constructor_args=[folder],
            fn_constructor_kwargs=options,
            batch_size=4,
            compute=ray.data.ActorPoolStrategy(size=1),
        )
        .take_all()
    )
    rows.sort(key=lambda row: row["id"])
    for row in rows[::3]:
        expected = model.generate([{"role": "user", "content": row["prompt"]}], max_tokens=3)
        assert (row["generated_text"], row["error"]) == (expected.text, "")
    assert "not None" in rows[1]["error"]
    assert "context" in rows[2]["error"]

    actor = GenerateTexts(folder, column="messages", max_tokens=3)
    chats = [[{"role": "user", "content": "two"}], [{"role": "user", "content": "a", "name": "b"}]]
    batch = next(iter(ray.data.from_arrow(pyarrow.table({"messages": chats})).iter_batches()))
    assert actor(batch)["generated_text"][0] == rows[3]["generated_text"]
    with pytest.raises(lp.ArgumentError, match="top_p"):
        GenerateTexts(folder, top_p=2)


def test_generate_texts_names_a_wrong_option_and_suggests_chat(tmp_path):
    with pytest.raises(lp.DTypeError, match=r"GenerateTexts: .* max_new_tokens; .*max_tokens"):
        GenerateTexts("unused", max_new_tokens=3)
    actor = GenerateTexts(decoders.tiny_decoder(tmp_path, "mistral"), reasoning_effort="low")
    assert "chat=True" in actor({"prompt": np.array(["a"])})["error"][0]

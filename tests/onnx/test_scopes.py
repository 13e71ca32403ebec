import torch

from lapilli.onnx import InferenceSession
from tests.onnx.models import normal, parse


def test_the_newer_exporters_nodes_have_their_modules_names(one_engine, tmp_path):
    block = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
    model, x = torch.nn.Sequential().eval(), normal(2, 3, 8)
    model.add_module("encoder", block.eval())
    torch.onnx.export(
        model, (torch.tensor(x),), tmp_path / "m.onnx", input_names=["x"], dynamo=True
    )
    session = InferenceSession(tmp_path / "m.onnx", engine=one_engine)
    with one_engine.record("none") as trace:
        session.run(None, {"x": x})
    assert [op.scope for op in trace.ops] == ["encoder.0", "encoder.1"]


def test_a_node_that_lost_its_module_takes_that_of_its_reader(one_engine):
    model = parse("(float[4] x) => (float[4] y) { a = Softmax(x) y = Softmax(a) }")
    model.graph.node[1].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'head', 'f']"
    )
    session = InferenceSession(model.SerializeToString(), engine=one_engine)
    with one_engine.record("none") as trace:
        session.run(None, {"x": normal(4)})
    assert [op.scope for op in trace.ops] == ["head", "head"]

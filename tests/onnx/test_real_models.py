"""The small real models against ONNX Runtime. `scripts/onnx-models` takes them all."""

import pytest

from scripts import onnx_models


@pytest.mark.turns(3)
@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("minilm", {"attention": 6, "layer_norm": 13, "gelu": 6}),
        ("minilm-int8", {"round": 48}),
        ("minilm-optimised", {"attention": 6, "layer_norm": 13}),
        ("minilm-4-bit", {"quantized_linear": 36}),
        ("distilgpt2", {"attention": 6, "layer_norm": 13, "gelu_tanh": 6}),
    ],
)
def test_it_agrees_with_onnx_runtime(one_engine, tmp_path, name, fused):
    path = onnx_models.model_file(name, tmp_path)
    model = onnx_models.MODELS[name]
    error, ops = onnx_models.compare(path, model.feeds, one_engine, model.touchy)
    assert error <= onnx_models.TOLERANCE
    assert {op: ops[op] for op in fused} == fused

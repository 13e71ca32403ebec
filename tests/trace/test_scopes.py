import pytest

from lapilli.trace.analysis.scopes import module_path


@pytest.mark.parametrize(
    ("scope", "path"),
    [
        ("", ""),
        ("layers.0.mlp", "layers.0.mlp"),
        ("block/norm", "block.norm"),
        ("/Add_1", ""),
        ("/encoder/layer.0/output/dense/MatMul", "encoder.layer.0.output.dense"),
        ("/layer2/layer2.0/downsample/downsample.1/Conv", "layer2.0.downsample.1"),
        ("/0/0.1/Gemm", "0.1"),
        ("/h.0/ln_1/Add", "h.0.ln_1"),
        ("step//encoder/norm/Add", "step.encoder.norm"),
    ],
)
def test_a_scope_is_spelled_as_a_modules_path(scope, path):
    assert module_path(scope) == path


def test_a_second_call_in_onnx_is_told_from_a_module_with_a_number():
    known = {"block.relu", "block.ln", "block.ln_1", "shared", "shared.0"}
    assert module_path("/block/relu_1/Relu", known) == "block.relu"
    assert module_path("/block/ln_1/Add", known) == "block.ln_1"
    assert module_path("/shared_1/shared.0_1/Gemm", known) == "shared.0"

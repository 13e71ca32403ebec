"""ONNX's own node cases. Each passes, or is refused at load for an operator or type we lack."""

import warnings

import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test import BackendTest
from onnx.backend.test.loader import load_model_tests

import lapilli as lp
from lapilli.onnx import backend
from lapilli.onnx.operators import OPERATORS
from tests.onnx.models import parse
from tests.turns import in_turn

TYPES = {
    "FLOAT",
    "FLOAT16",
    "BFLOAT16",
    "BOOL",
    "INT8",
    "UINT8",
    "INT16",
    "UINT16",
    "INT32",
    "INT64",
}
# Their expected masks come from NumPy's generator, and training_mode arrives only with the inputs.
RANDOM = {f"test_training_dropout{end}" for end in ("", "_mask", "_default", "_default_mask")}
# What they expect comes from there too, or they sample volumes, which shows only in the inputs.
UNLIKE = ("test_bernoulli", "test_gridsample_volumetric")


def arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, TensorProto) else v for v in values]


def is_claimed(graph):
    elements = [info.type.tensor_type.elem_type for info in [*graph.input, *graph.output]]
    for node in graph.node:
        if node.domain or node.op_type not in OPERATORS:
            return False
        if not all(is_claimed(a.g) for a in node.attribute if a.HasField("g")):
            return False
        elements += [a.i for a in node.attribute if a.name == "to"]
    return {TensorProto.DataType.Name(element) for element in elements} <= TYPES


def passes(case, engine):
    try:
        prepared = backend.prepare(case.model, engine=engine)
    except lp.UnsupportedError:
        assert not is_claimed(case.model.graph)
        return False
    for inputs, outputs in case.data_sets:
        if case.name.startswith(UNLIKE):
            return False
        if case.name in RANDOM:
            with pytest.raises(lp.UnsupportedError, match="training mode"):
                prepared.run(arrays(inputs))
            return False
        found = prepared.run(arrays(inputs))
        BackendTest.assert_similar_outputs(arrays(outputs), found, case.rtol, case.atol)
    return True


def test_the_node_cases(one_engine):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # making the cases overflows on purpose
        every = load_model_tests(kind="node")
    cases = in_turn(every, 5)
    passed, faults = 0, []
    for case in cases:
        try:
            passed += passes(case, one_engine)
        except (AssertionError, lp.LapilliError) as error:
            faults.append(f"{case.name}: {error}")
    print(f"{passed} of {len(cases)} node cases pass")
    assert not faults, "\n".join(faults)
    assert passed >= (1600 if cases == every else len(cases) * 2 / 3)


def test_the_interface(one_engine):
    model = parse("(float[2] x) => (float[2] y) { y = Relu(x) }")
    x = numpy_helper.to_array(TensorProto(dims=[2], data_type=1, float_data=[-1, 2]))
    assert backend.is_compatible(model)
    assert not backend.is_compatible(model, "CUDA")
    assert not backend.is_compatible(parse("(float[2] x) => (float[2] y) { y = Det(x) }"))
    assert backend.run_model(model, {"x": x}, engine=one_engine)["y"].tolist() == [0, 2]
    assert backend.run_node(model.graph.node[0], [x], engine=one_engine)[0].tolist() == [0, 2]
    with pytest.raises(lp.ArgumentError, match="got 2 inputs"):
        backend.run_model(model, [x, x], engine=one_engine)

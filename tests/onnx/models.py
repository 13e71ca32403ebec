"""Small ONNX models from text, and ONNX Runtime as their judge."""

import numpy as np
import onnx.parser
import onnxruntime

from lapilli.onnx import InferenceSession


def parse(graph, opset=21, functions="", **weights):
    """`graph` is in ONNX's text syntax, from its inputs on."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} graph {graph} {functions}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def run(engine, model, **feed):
    """The first output, for inputs that may be lists."""
    return InferenceSession(model.SerializeToString(), engine).run(None, feed)[0]


def compare(engine, model, *feeds):
    """Hold each feed's outputs to ONNX Runtime's, and give the last run's trace."""
    data = model.SerializeToString()
    ours, theirs = InferenceSession(data, engine), onnxruntime.InferenceSession(data)
    for feed in feeds:
        with engine.record() as trace:
            results = ours.run(None, feed)
        for found, wanted in zip(results, theirs.run(None, feed), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    return trace


def contracts(trace):
    return [part.contract.name for op in trace.ops for part in op.parts or [op]]

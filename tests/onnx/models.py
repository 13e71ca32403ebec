"""Small ONNX models from text, and ONNX Runtime as their judge."""

import warnings

import numpy as np
import onnx.parser
import onnxruntime
import torch
from onnx import helper

from lapilli.onnx import InferenceSession


def parse(graph, opset=21, functions="", **weights):
    """`graph` is in ONNX's text syntax, from its inputs on."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} graph {graph} {functions}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def of_node(kind, inputs, outputs=1, opset=21, **attributes):
    """A model of one node, and its feed. All inputs but the first are constants."""
    domain, _, name = kind.rpartition(".")
    names = ["" if array is None else f"x{slot}" for slot, array in enumerate(inputs)]
    results = [f"y{slot}" for slot in range(outputs)]
    element = helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        name,
        [helper.make_tensor_value_info("x0", element, inputs[0].shape)],
        [onnx.ValueInfoProto(name=result) for result in results],
        [
            onnx.numpy_helper.from_array(a, n)
            for a, n in zip(inputs[1:], names[1:], strict=True)
            if n
        ],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), {"x0": inputs[0]}


def exported(module, feed, folder):
    given = tuple(map(torch.from_numpy, feed.values()))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, given, folder / "m.onnx", input_names=list(feed), dynamo=False)
    return onnx.load(folder / "m.onnx")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def run(engine, model, **feed):
    """The first output, for inputs that may be lists."""
    return InferenceSession(model.SerializeToString(), engine=engine).run(None, feed)[0]


def compare(engine, model, *feeds, share=None):
    """Hold each feed's outputs to ONNX Runtime's, and give the last run's trace."""
    data, options = model.SerializeToString(), onnxruntime.SessionOptions()
    # Or its products of bytes saturate on a processor without VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    ours, theirs = (
        InferenceSession(data, engine=engine),
        onnxruntime.InferenceSession(data, options),
    )
    for feed in feeds:
        with engine.record() as trace:
            results = ours.run(None, feed)
        for found, wanted in zip(results, theirs.run(None, feed), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            if share is None:
                np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
            else:  # of the result's scale
                np.testing.assert_allclose(found, wanted, rtol=0, atol=share * np.abs(wanted).max())
    return trace


def contracts(trace):
    return [part.contract.name for op in trace.ops for part in op.parts or [op]]

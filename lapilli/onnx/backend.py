"""The `onnx.backend` interface, which ONNX's own test runner and other tools drive.

Its device names are "CPU" and "CUDA" only. Runners ask for "CPU" by default, so here that name
stands for the Vulkan device of `engine`, whatever it is.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper
from onnx.backend.base import BackendRep, namedtupledict

from lapilli.base.errors import ArgumentError, UnsupportedError
from lapilli.engine.engine import Engine
from lapilli.onnx.reader import ModelFile
from lapilli.onnx.schemas import NEWEST_OPSET
from lapilli.onnx.session import InferenceSession, load

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._outputs = namedtupledict("Outputs", [each.name for each in session.get_outputs()])

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Inputs by name or in order. The outputs can be indexed both ways too."""
        feed = _by_name(inputs, [each.name for each in self._session.get_inputs()])
        return self._outputs(*self._session.run(None, feed))


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: ModelProto, device: str = "CPU", **options: Any) -> bool:
    try:
        load(ModelFile(model))
    except UnsupportedError:
        return False
    return supports_device(device)


def prepare(
    model: ModelProto, device: str = "CPU", *, engine: Engine | None = None, **options: Any
) -> BackendRep:
    if not supports_device(device):
        raise UnsupportedError(f"backend: the device is 'CPU', not {device!r}; pass engine=")
    return _Prepared(InferenceSession(model, engine=engine))


def run_model(
    model: ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Any = None,
    *,
    opset_version: int = NEWEST_OPSET,
    **options: Any,
) -> tuple[Any, ...]:
    feed = _by_name(inputs, [name for name in node.input if name])
    arrays = {name: np.asarray(value) for name, value in feed.items()}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in arrays.items()
    ]
    outputs = [ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([node], node.op_type, declared, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset_version)])
    return run_model(model, arrays, device, **options)


def _by_name(inputs: Any, names: list[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    given = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(given) != len(names):
        raise ArgumentError(f"backend: got {len(given)} inputs, but the model takes {names}")
    return dict(zip(names, given, strict=True))

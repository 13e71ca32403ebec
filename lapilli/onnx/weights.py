"""A graph's constants on the device, each in the narrowest form that its users can take."""

from collections.abc import Hashable

import numpy as np

from lapilli.engine.dtypes import FLOAT32, Array, DType
from lapilli.engine.engine import Engine
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.onnx.graph import Graph, Node, Tensor
from lapilli.onnx.narrow import FLAT, Narrow

_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


def goes_to_device(node: Node, slot: int, value: Array) -> bool:
    operator = node.operator
    return not (operator.needs_on_host(slot) or (operator.takes_numbers and value.size == 1))


class Weights:
    """With a `dtype`, float32 weights are stored in that type, and all else stays float32."""

    def __init__(self, graph: Graph, engine: Engine, dtype: DType) -> None:
        self._engine, self._dtype = engine, dtype
        self.of_use: dict[tuple[Node, int], Matrix | Narrow] = {}
        self.has_sentinels = False
        by_memory: dict[Hashable, Matrix | Narrow] = {}  # tied weights are one array by two names
        kept, uploaded = set(graph.outputs.values()), set()
        for node in graph.nodes:
            if "engine" in node.operator.keywords:
                node.attributes["engine"] = engine
            if "packed" in node.attributes:
                node.attributes["packed"] = node.attributes["packed"](engine)
            for slot, tensor in enumerate(node.inputs):
                if tensor is None or (array := tensor.constant) is None:
                    continue
                if not node.on_host and not node.operator.needs_on_host(slot):
                    self.has_sentinels |= values.has_sentinel(values.compact(array))
                if node.on_host or not goes_to_device(node, slot, array):
                    kept.add(tensor)
                    continue
                form = self._form(node, slot, tensor, array)
                key = (array.ctypes.data, array.shape, array.strides, array.dtype, form)
                if key not in by_memory:
                    by_memory[key] = self._upload(tensor, array, form)
                self.of_use[node, slot] = by_memory[key]
                uploaded.add(tensor)
        for tensor in uploaded - kept:
            tensor.constant = None

    def _form(self, node: Node, slot: int, tensor: Tensor, array: Array) -> str | DType | None:
        if not tensor.is_weight or 0 in array.strides:
            return None
        if array.dtype in _BYTES:
            suits = array.ndim == 2 and not node.attributes.get("axis")
            return node.operator.narrow.get(slot, FLAT) if suits else FLAT
        # An op's first input gives its result's type, and that of a lookup is cast afterwards.
        follows = slot > 0 or node.operator.name == "Gather"
        if self._dtype == FLOAT32 or array.dtype != FLOAT32 or array.ndim < 2 or not follows:
            return None
        with np.errstate(over="ignore"):
            fits = np.isfinite(np.array([array.min(), array.max()]).astype(self._dtype)).all()
        return self._dtype if fits else None

    def _upload(self, tensor: Tensor, array: Array, form: str | DType | None) -> Matrix | Narrow:
        if isinstance(form, str):
            return Narrow.of(self._engine, array, form)
        stored = array if form is None else array.astype(form)
        return values.upload(self._engine, stored, f"the constant {tensor.name!r}")

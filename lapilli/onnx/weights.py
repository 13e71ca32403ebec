"""A graph's constants on the device, each in the narrowest form that its users can take."""

import functools
from collections.abc import Hashable

import numpy as np

from lapilli.engine.dtypes import FLOAT32, Array, DType
from lapilli.engine.engine import Engine
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.onnx import sentinels
from lapilli.onnx.elements import bits_of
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
        self.with_sentinels = sentinels.carriers(graph)
        on_engine = functools.cache(lambda upload: upload(engine))
        by_memory: dict[Hashable, Matrix | Narrow] = {}  # tied weights are one array by two names
        kept, uploaded = set(graph.outputs.values()), set()
        for node in graph.nodes:
            if "engine" in node.operator.keywords:
                node.attributes["engine"] = engine
            if "packed" in node.attributes:
                node.attributes["packed"] = on_engine(node.attributes["packed"])
            for slot, tensor in enumerate(node.inputs):
                if tensor is None or (array := tensor.constant) is None:
                    continue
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
            forms = node.operator.narrow(node.attributes) if array.ndim == 2 else {}
            return forms.get(slot, FLAT)
        if any(each.dtype in _BYTES for each in filter(None, (*node.inputs, *node.outputs))):
            return None  # these are scales, which are often too small for float16
        # An op's first input gives its result's type, and that of a lookup is cast afterwards.
        follows = slot > 0 or node.operator.name == "Gather"
        if self._dtype == FLOAT32 or array.dtype != FLOAT32 or array.ndim < 2 or not follows:
            return None
        with np.errstate(over="ignore"):
            fits = np.isfinite(np.array([array.min(), array.max()]).astype(self._dtype)).all()
        return self._dtype if fits else None

    def _upload(self, tensor: Tensor, array: Array, form: str | DType | None) -> Matrix | Narrow:
        if isinstance(form, str):
            return Narrow.of(self._engine, array, form, bits_of(tensor.element))
        stored = array if form is None else array.astype(form)
        what = f"the constant {tensor.name!r}"
        sentinels.check_upload(stored, what, is_carrier=True)
        return values.upload(self._engine, stored, what)

"""Choosing the form in which a product's or a lookup's constant is uploaded.

A dense weight is transposed to `[out, in]`, as `linear` reads it best. One that a DequantizeLinear
makes stays quantised, and that node is dropped unless something else reads it.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from lapilli.engine.dtypes import FLOATS
from lapilli.engine.matrix import Matrix
from lapilli.frontend.graph import needed_for
from lapilli.onnx.elements import bits_of
from lapilli.onnx.graph import Graph, Node, Tensor
from lapilli.onnx.narrow import ROWS, Narrow, take
from lapilli.onnx.operators.block_quantized import BlockWeight, block_product, pack_dequantized
from lapilli.onnx.operators.products import gemm, scale_and_add
from lapilli.onnx.operators.quantization import dequantize
from lapilli.onnx.operators.registry import Operator

_DEQUANTIZERS = ("DequantizeLinear", "com.microsoft.DequantizeLinear")


def fold_weights(graph: Graph) -> None:
    """Replace the products and lookups of a placed graph that read a constant."""
    folder, nodes = _WeightFolder(graph), []
    for node in graph.nodes:
        result, name = node.outputs[0], node.operator.name
        if result is not None and not node.on_host and result.dtype in FLOATS:
            if name in ("MatMul", "Gemm"):
                node = _dense_product(node) or folder.quantized_product(node) or node
            elif name == "Gather":
                node = folder.quantized_lookup(node) or node
        nodes.append(node)
    graph.nodes = needed_for(graph.outputs.values(), nodes)


def _dense_product(node: Node) -> Node | None:
    x, weight, *bias = node.inputs
    if not weight or weight.constant is None or weight.constant.ndim != 2:
        return None
    if node.attributes.get("trans_b"):
        return None
    inputs = (x, replace(weight, constant=weight.constant.T), *bias)
    return replace(
        node, operator=_LINEAR, inputs=inputs, attributes=node.attributes | {"trans_b": 1}
    )


class _WeightFolder:
    def __init__(self, graph: Graph) -> None:
        self._producers = {
            output: node for node in graph.nodes for output in node.outputs if output
        }
        self._packed: dict[tuple[Node, int], Any] = {}  # so that products share a quantised weight

    def quantized_product(self, node: Node) -> Node | None:
        attributes, (x, weight, *bias) = dict(node.attributes), node.inputs
        depth_axis = 1 if attributes.pop("trans_b", 0) else 0
        transpose = self._producer(weight, "Transpose")
        if transpose and transpose.attributes.get("perm", [1, 0]) == [1, 0]:
            weight, depth_axis = transpose.inputs[0], 1 - depth_axis
        source = self._dequantizer(weight)
        if source is None:
            return None
        if (source, depth_axis) not in self._packed:
            operands = list(filter(None, source.inputs))
            self._packed[source, depth_axis] = pack_dequantized(
                *(tensor.constant for tensor in operands),
                bits=bits_of(operands[0].element),
                depth_axis=depth_axis,
                **source.attributes,
            )
        attributes["packed"] = self._packed[source, depth_axis]
        if attributes["packed"] is None:
            return None
        return replace(node, operator=_QUANTIZED_LINEAR, inputs=(x, *bias), attributes=attributes)

    def quantized_lookup(self, node: Node) -> Node | None:
        """Where a table has one scale, only the rows that are looked up need be dequantised."""
        source = self._dequantizer(node.inputs[0])
        if source is None or node.attributes["axis"]:
            return None
        table, *scaling = source.inputs
        if not all(t and t.constant is not None and t.constant.size == 1 for t in scaling):
            return None
        inputs = (table, node.inputs[1], *scaling)
        return replace(node, operator=_QUANTIZED_LOOKUP, inputs=inputs, attributes={})

    def _producer(self, tensor: Tensor | None, *names: str) -> Node | None:
        node = self._producers.get(tensor) if tensor else None
        return node if node and node.operator.name in names else None

    def _dequantizer(self, tensor: Tensor | None) -> Node | None:
        """Return the DequantizeLinear that makes `tensor` of a constant matrix of 4 or 8 bits."""
        node = self._producer(tensor, *_DEQUANTIZERS)
        if node is None or any(t is None or t.constant is None for t in node.inputs):
            return None
        quants = next(filter(None, node.inputs))
        is_matrix = quants.constant is not None and quants.constant.ndim == 2 and quants.is_weight
        return node if is_matrix and quants.dtype in (np.int8, np.uint8) else None


def _quantized_linear(
    a: Matrix,
    c: Matrix | None = None,
    *,
    packed: BlockWeight,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
) -> Matrix:
    return scale_and_add(block_product(a.T if trans_a else a, packed=packed), c, alpha, beta)


def _quantized_lookup(
    table: Matrix | Narrow, indices: Matrix, scale: Matrix, zero: Matrix | None = None
) -> Matrix:
    return dequantize(take(table, indices), scale, zero)


_LINEAR = Operator("a product with a constant", gemm)
_QUANTIZED_LINEAR = Operator("a product with a quantised constant", _quantized_linear)
_QUANTIZED_LOOKUP = Operator(
    "a lookup in a quantised table", _quantized_lookup, narrow=lambda attributes: {0: ROWS}
)

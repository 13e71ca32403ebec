"""Deciding which nodes the host computes when it plans, and which the device runs."""

from onnx import TensorProto

from lapilli.frontend.refusals import Refusals
from lapilli.onnx.elements import HOST_ONLY, QUANTIZED_ONLY, type_name
from lapilli.onnx.graph import Graph, Node, Tensor

_FEW = 16  # floats, such as the scales of a Resize


def place(graph: Graph, refusals: Refusals) -> None:
    """Set `on_host` on every node and tensor, and refuse what has no place."""
    needed = _needed_on_host(graph)
    for tensor in graph.inputs.values():
        tensor.on_host = tensor in needed
    for node in graph.nodes:
        node.on_host = _folds(node, needed)
        for tensor in filter(None, node.outputs):
            tensor.on_host = node.on_host
    _refuse_types(graph, refusals)


def _refuse_types(graph: Graph, refusals: Refusals) -> None:
    for name, tensor in (*graph.inputs.items(), *graph.outputs.items()):
        cause = f"the type {type_name(tensor.element)} in an input or an output"
        if tensor.element == TensorProto.DOUBLE:
            refusals.add(f"{cause} (the device has no float64; cast it to float32)", name)
        elif tensor.element in QUANTIZED_ONLY:
            refusals.add(cause, name)
    made = ((tensor, node.name) for node in graph.nodes for tensor in filter(None, node.outputs))
    for tensor, user in (*((t, t.name) for t in graph.inputs.values()), *made):
        # A double in passing is computed as a float, which is all that the model's results hold.
        if not tensor.on_host and tensor.element in HOST_ONLY - {TensorProto.DOUBLE}:
            refusals.add(
                f"the type {type_name(tensor.element)}, outside constants and shapes", user
            )


def _folds(node: Node, needed: set[Tensor]) -> bool:
    if node.operator.reads_shape:
        return True
    operands = node.operands(on_host=False)
    if not node.operator.folds or not all(tensor.on_host for tensor in operands):
        return False
    if not needed.isdisjoint(node.outputs):
        return True
    # A slice of a weight is a view on the device, where the host's would be a new upload per shape.
    return not any(tensor.is_weight and tensor.element not in HOST_ONLY for tensor in operands)


def _needed_on_host(graph: Graph) -> set[Tensor]:
    """The tensors that decide a shape, an axis or a branch, and all that those come from.

    One that comes from the data is not among them: the device computes it, and the host reads it.
    """
    from_data = set(filter(_is_data, graph.inputs.values()))
    for node in graph.nodes:
        follows = node.operator.folds and from_data.isdisjoint(node.operands(on_host=False))
        if not (follows or node.operator.reads_shape):
            from_data.update(filter(None, node.outputs))
    needed: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if not (needed.isdisjoint(node.outputs) or node.operator.reads_shape):
            needed.update(node.operands(on_host=False))
        needed.update(set(node.operands(on_host=True)) - from_data)
    return needed


def _is_data(tensor: Tensor) -> bool:
    shape = tensor.declared_shape or ()
    few = all(isinstance(size, int) and size <= _FEW for size in shape)
    return len(shape) > 1 or not (few or tensor.element in (TensorProto.INT64, TensorProto.INT32))

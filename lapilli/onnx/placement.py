"""Deciding which nodes the host computes when it plans, and which the device runs."""

from lapilli.onnx.elements import HOST_ONLY, type_name
from lapilli.onnx.graph import Graph, Node, Tensor
from lapilli.onnx.refusals import Refusals


def place(graph: Graph, refusals: Refusals) -> None:
    """Set `on_host` on every node and tensor, and refuse what has no place."""
    needed = _needed_on_host(graph, refusals)
    for tensor in graph.inputs.values():
        tensor.on_host = tensor in needed
        _check_type(tensor, tensor.name, refusals)
    for node in graph.nodes:
        node.on_host = _folds(node, needed)
        for tensor in filter(None, node.outputs):
            tensor.on_host = node.on_host
            _check_type(tensor, node.name, refusals)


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


def _needed_on_host(graph: Graph, refusals: Refusals) -> set[Tensor]:
    """The tensors that decide a shape, an axis or a branch, and all that those come from."""
    needed_by: dict[Tensor, Node] = {}
    for node in reversed(graph.nodes):
        user = next((needed_by[t] for t in node.outputs if t in needed_by), None)
        if user and not node.operator.folds:
            _refuse(user, refusals)
        elif user and not node.operator.reads_shape:
            needed_by.update(dict.fromkeys(node.operands(on_host=False), user))
        needed_by.update(dict.fromkeys(node.operands(on_host=True), node))
    for tensor in graph.inputs.values():
        if tensor in needed_by and len(tensor.declared_shape or ()) > 1:  # data, and not a shape
            _refuse(needed_by[tensor], refusals)
    return set(needed_by)


def _refuse(node: Node, refusals: Refusals) -> None:
    what = "condition" if node.operator.name == "If" else "shape or settings"
    refusals.add(f"{node.operator.name} with its {what} computed from the data", node.name)


def _check_type(tensor: Tensor, user: str, refusals: Refusals) -> None:
    if not tensor.on_host and tensor.element in HOST_ONLY:
        refusals.add(f"the type {type_name(tensor.element)}, outside constants and shapes", user)

"""The gradients of the sorts: each value's gradient goes back to where the value came from."""

from lapilli import ops
from lapilli.ops.differentiation import Backward, Gradients, broadcast_zeros, gradient


@gradient("sort")
def _sort(call: Backward, *, axis: int, descending: bool) -> Gradients:
    ranks = ops.argsort(ops.argsort(call.inputs[0], axis, descending=descending), axis)
    return (ops.take_along_axis(call.grad, ranks, axis),)


@gradient("topk")
def _topk(call: Backward, *, axis: int, descending: bool, k: int) -> Gradients:
    zeros = broadcast_zeros(call.inputs[0].shape, call.grad)
    return (ops.scatter_add(zeros, call.outputs[1], call.grad, axis),)

"""The gradients of `pad` and `roll`. The transform itself follows views."""

from typing import Any

from lapilli import ops
from lapilli.ops.differentiation import Backward, Gradients, broadcast_zeros, gradient, widened
from lapilli.ops.shape.padding import Widths


@gradient("pad")
def _pad(call: Backward, *, widths: Widths, mode: str, value: Any) -> Gradients:
    x, grad = call.inputs[0], call.grad
    if mode == "constant":
        sides = zip(widths, x.shape, strict=True)
        return (grad[tuple(slice(before, before + size) for (before, _), size in sides)],)
    for axis, (size, pair) in enumerate(zip(x.shape, widths, strict=True)):
        if any(pair):
            # Padding the positions themselves tells where each element of the result came from.
            sources = ops.pad(ops.arange(size, engine=x.engine), pair, mode)
            shape = (*grad.shape[:axis], size, *grad.shape[axis + 1 :])
            grad = widened(grad)
            grad = ops.scatter_add(broadcast_zeros(shape, grad), sources, grad, axis)
    return (grad,)


@gradient("roll")
def _roll(call: Backward, *, shifts: tuple[int, ...]) -> Gradients:
    return (ops.roll(call.grad, [-shift for shift in shifts], list(range(len(shifts)))),)

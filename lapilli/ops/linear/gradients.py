"""The gradient rules of the matrix products."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from lapilli import ops
from lapilli.engine.layout import broadcast_shapes
from lapilli.engine.matrix import Matrix
from lapilli.ops.differentiation import Backward, Gradients, gradient, widened
from lapilli.ops.elementwise.activations import activate


def through_activation(
    call: Backward,
    activation: str | None,
    product: Callable[..., Matrix],
    backward: Callable[[Matrix], Gradients],
) -> Gradients:
    """Return the gradients of `activation(product(*inputs))`, which one op computed.

    `backward` maps the product's gradient to those of the inputs. The slopes of ReLU and tanh
    follow from the result. For another activation the product is computed again.
    """
    if activation is None:
        return backward(call.grad)
    if activation == "relu":
        return backward(ops.where(call.result <= 0, 0, call.grad))
    if activation == "tanh":
        result = widened(call.result)
        return backward(call.grad * (1 - result * result))
    return call.through(lambda *inputs: activate(product(*inputs), activation))


@gradient("linear")
def _linear(call: Backward, *, activation: str | None, round_inputs: bool = False) -> Gradients:
    x, weight, _ = call.inputs
    product = partial(ops.linear, round_inputs=round_inputs)
    backward = partial(ops.linear_backward, x, weight, output_mask=call.needs)
    return through_activation(call, activation, product, backward)


@gradient("linear_backward")
def _linear_backward(call: Backward, *, output_mask: Sequence[bool]) -> Gradients:
    def products(x: Matrix, weight: Matrix, grad: Matrix) -> tuple[Matrix | None, ...]:
        rows, grads = ops.flatten(x, 0, -2), ops.flatten(grad, 0, -2)
        return (
            (grad @ weight).astype(x.dtype) if output_mask[0] else None,
            (grads.T @ rows).astype(weight.dtype) if output_mask[1] else None,
            widened(grads).sum(0) if output_mask[2] else None,
        )

    return call.through(products)


@gradient("matmul")
def _matmul(call: Backward, *, round_inputs: bool = False) -> Gradients:
    a, b = call.inputs
    left, right = (a[None] if a.ndim == 1 else a), (b[:, None] if b.ndim == 1 else b)
    batch = broadcast_shapes([left.shape[:-2], right.shape[:-2]], "matmul")
    grad = call.grad.reshape(*batch, left.shape[-2], right.shape[-1])
    if right.ndim == 2 and right.size:  # as in a linear layer, whose backward keeps no repack
        da, dweight, _ = ops.linear_backward(left, right.T, grad, output_mask=(*call.needs, False))
        db = None if dweight is None else dweight.T
    else:
        da = _product_for(left, grad, right.mT, round_inputs) if call.needs[0] else None
        db = _product_for(right, left.mT, grad, round_inputs) if call.needs[1] else None
    return [None if d is None else d.reshape(x.shape) for d, x in ((da, a), (db, b))]


def _product_for(operand: Matrix, a: Matrix, b: Matrix, round_inputs: bool) -> Matrix:
    """Return `a @ b`, summed over the batch axes along which `operand` was broadcast.

    Those axes join the product's inner axis, so that no result is made for each batch.
    """
    rank = max(a.ndim, b.ndim)
    operand, a, b = (x[(None,) * (rank - x.ndim)] for x in (operand, a, b))
    summed = [axis for axis in range(rank - 2) if operand.shape[axis] == 1]
    kept = [axis for axis in range(rank - 2) if axis not in summed]
    inner = math.prod(a.shape[axis] for axis in (*summed, -1))
    rows = a.transpose(*kept, rank - 2, *summed, rank - 1)
    columns = b.transpose(*kept, *summed, rank - 2, rank - 1)
    return ops.matmul(
        rows.reshape(*rows.shape[: len(kept) + 1], inner),
        columns.reshape(*columns.shape[: len(kept)], inner, b.shape[-1]),
        round_inputs=round_inputs,
    )

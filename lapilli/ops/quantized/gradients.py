"""The gradient rules of the ops on quantised weights. The weights themselves have no gradient."""

from lapilli import ops
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.ops.differentiation import Backward, Gradients, gradient, widened
from lapilli.ops.linear.gradients import through_activation
from lapilli.ops.quantized import backward, products, unpack


@gradient(products.LINEAR)
def _linear(
    call: Backward, *, format: str, width: int, activation: str | None, round_inputs: bool = False
) -> Gradients:
    def product(x: Matrix, words: Matrix, bias: Matrix | None) -> Matrix:
        return ops.linear(x, QuantizedMatrix(words, format, width), bias, round_inputs=round_inputs)

    def of_product(grad: Matrix) -> Gradients:
        dx, weight = None, QuantizedMatrix(call.inputs[1], format, width)
        if call.needs[0]:
            dx = backward.quantized_linear_backward(grad, weight, round_inputs=round_inputs)
        return dx, None, widened(grad) if call.needs[2] else None

    return through_activation(call, activation, product, of_product)


@gradient(backward.LINEAR_BACKWARD)
def _linear_backward(call: Backward, *, format: str, width: int, **others: object) -> Gradients:
    """This product does not round its input, since `linear` would do so without a scale."""
    return [ops.linear(call.grad, QuantizedMatrix(call.inputs[1], format, width))]


@gradient(unpack.DEQUANTIZE, unpack.EMBEDDING)
def _of_integers_alone(call: Backward, **attributes: object) -> Gradients:
    return ()

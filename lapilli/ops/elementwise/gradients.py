"""The gradients of elementwise functions, copies and dropout.

Each is a chain of elementwise ops, which capture fuses into one dispatch. A chain of several steps
runs in float32, so that a 16-bit gradient is rounded once. Kinks and ties follow PyTorch.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

from lapilli import ops
from lapilli.engine.matrix import Matrix
from lapilli.ops.differentiation import Backward, Gradients, gradient, widened
from lapilli.ops.elementwise.strided import OPERANDS

Derivative = Callable[[Matrix, Matrix], Matrix]


def _silu(grad: Matrix, x: Matrix) -> Matrix:
    gate = ops.sigmoid(x)
    return grad * (gate * (1 + x * (1 - gate)))


def _gelu(grad: Matrix, x: Matrix) -> Matrix:
    z = x * math.sqrt(0.5)
    return grad * (0.5 * (1 + ops.erf(z)) + z * ops.exp(-(z * z)) / math.sqrt(math.pi))


def _gelu_tanh(grad: Matrix, x: Matrix) -> Matrix:
    """The function is x * sigmoid(x * (linear + cubic * x^2))."""
    linear = math.sqrt(8 / math.pi)
    cubic = 0.044715 * linear
    gate = ops.sigmoid(x * (linear + cubic * (x * x)))
    rest = (1 - gate) * x
    # The gate is 0 or 1 before its argument's slope reaches the limit. As a share of that limit,
    # the slope cannot make `rest` overflow, which would give 0 * inf.
    limit = 64
    slope = ops.minimum(linear / limit + 3 * cubic / limit * (x * x), 1)
    return grad * (gate * (1 / limit + rest * slope) * limit)


# Each takes the result's gradient and the function's argument.
_FROM_INPUT: dict[str, Derivative] = {
    "silu": _silu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "softplus": lambda grad, x: grad * ops.sigmoid(x),
    "erf": lambda grad, x: grad * (ops.exp(-(x * x)) * (2 / math.sqrt(math.pi))),
    "expm1": lambda grad, x: grad * ops.exp(x),
    "log": lambda grad, x: grad / x,
    "log2": lambda grad, x: grad / x / math.log(2),
    "log10": lambda grad, x: grad / x / math.log(10),
    "log1p": lambda grad, x: grad / (x + 1),
    "sin": lambda grad, x: grad * ops.cos(x),
    "cos": lambda grad, x: -grad * ops.sin(x),
    "sinh": lambda grad, x: grad * ops.cosh(x),
    "cosh": lambda grad, x: grad * ops.sinh(x),
    "arcsin": lambda grad, x: grad * ops.rsqrt((1 - x) * (1 + x)),
    "arccos": lambda grad, x: -grad * ops.rsqrt((1 - x) * (1 + x)),
    "arctan": lambda grad, x: grad / (x * x + 1),
    "arcsinh": lambda grad, x: grad * ops.rsqrt(x * x + 1),
    "arccosh": lambda grad, x: grad * ops.rsqrt((abs(x) - 1) * (abs(x) + 1)),
    "arctanh": lambda grad, x: grad / ((1 - x) * (1 + x)),
}
# Each takes the result's gradient and the result, which the next layer usually keeps anyway.
_FROM_RESULT: dict[str, Derivative] = {
    "exp": lambda grad, y: grad * y,
    "sigmoid": lambda grad, y: grad * (y * (1 - y)),
    "tanh": lambda grad, y: grad * (1 - y * y),
    "tan": lambda grad, y: grad * (1 + y * y),
    "sqrt": lambda grad, y: grad / (2 * y),
    "rsqrt": lambda grad, y: -0.5 * grad * y * y * y,
}


def _from_input(derivative: Derivative, call: Backward) -> Gradients:
    return (derivative(widened(call.grad), widened(call.inputs[0])),)


def _from_result(derivative: Derivative, call: Backward) -> Gradients:
    return (derivative(widened(call.grad), widened(call.result)),)


for _name, _derivative in _FROM_INPUT.items():
    gradient(_name)(functools.partial(_from_input, _derivative))
for _name, _derivative in _FROM_RESULT.items():
    gradient(_name)(functools.partial(_from_result, _derivative))


def _operands(call: Backward, scalars: dict[str, Any]) -> list[Any]:
    """The function's operands in their order, each a matrix or a Python number."""
    return [
        scalars[key] if matrix is None else matrix
        for key, matrix in zip(OPERANDS, call.inputs, strict=False)
    ]


def _wide_operands(call: Backward, scalars: dict[str, Any]) -> list[Any]:
    operands = _operands(call, scalars)
    return [widened(item) if isinstance(item, Matrix) else float(item) for item in operands]


def _needed(call: Backward, *partials: Callable[[], Matrix]) -> Gradients:
    """Compute the gradients of those operands that need one."""
    return [
        partial() if needed else None for partial, needed in zip(partials, call.needs, strict=True)
    ]


@gradient("floor", "ceil", "round", "trunc", "sign", "floor_divide")
def _steps(call: Backward, **scalars: Any) -> Gradients:
    """A step function is flat wherever it has a slope."""
    return ()


@gradient("relu")
def _relu(call: Backward) -> Gradients:
    return (ops.where(call.result <= 0, 0, call.grad),)


@gradient("leaky_relu")
def _leaky_relu(call: Backward, **scalars: Any) -> Gradients:
    x, slope = _operands(call, scalars)
    return (ops.where(x > 0, call.grad, call.grad * slope),)


@gradient("negative")
def _negative(call: Backward) -> Gradients:
    return (-call.grad,)


@gradient("absolute")
def _absolute(call: Backward) -> Gradients:
    x = call.inputs[0]
    return (call.grad * ops.where(ops.isnan(x), 0, ops.sign(x)),)


@gradient("add")
def _add(call: Backward, **scalars: Any) -> Gradients:
    return _needed(call, lambda: call.grad, lambda: call.grad)


@gradient("subtract")
def _subtract(call: Backward, **scalars: Any) -> Gradients:
    return _needed(call, lambda: call.grad, lambda: -call.grad)


@gradient("multiply")
def _multiply(call: Backward, **scalars: Any) -> Gradients:
    a, b = _operands(call, scalars)
    return _needed(call, lambda: call.grad * b, lambda: call.grad * a)


@gradient("divide")
def _divide(call: Backward, **scalars: Any) -> Gradients:
    if not call.needs[1]:
        return (call.grad / _operands(call, scalars)[1],)
    grad, (a, b) = widened(call.grad), _wide_operands(call, scalars)
    return grad / b if call.needs[0] else None, -grad * (a / b / b)


@gradient("power")
def _power(call: Backward, **scalars: Any) -> Gradients:
    grad, (base, exponent) = widened(call.grad), _wide_operands(call, scalars)
    if not isinstance(exponent, Matrix):
        return (grad * (exponent * base ** (exponent - 1)),) if exponent else ()

    def of_base() -> Matrix:
        return ops.where(exponent == 0, 0, grad * (exponent * base ** (exponent - 1)))

    def of_exponent() -> Matrix:
        x = base if isinstance(base, Matrix) else ops.full((), base, engine=grad.engine)
        return grad * ops.where((x == 0) & (exponent >= 0), 0, widened(call.result) * ops.log(x))

    return _needed(call, of_base, of_exponent)


@gradient("remainder")
def _remainder(call: Backward, **scalars: Any) -> Gradients:
    if not call.needs[1]:
        return (call.grad,)
    a, b = _wide_operands(call, scalars)
    return call.grad, -widened(call.grad) * (a // b)


@gradient("fmod")
def _fmod(call: Backward, **scalars: Any) -> Gradients:
    if not call.needs[1]:
        return (call.grad,)
    a, b = _wide_operands(call, scalars)
    # A ratio just below a whole number may round up to it, so the remainder is taken off first.
    ratio = a / b
    quotient = ops.where(ops.isinf(ratio), ratio, ops.round((a - ops.fmod(a, b)) / b))
    return call.grad, -widened(call.grad) * quotient


@gradient("arctan2")
def _arctan2(call: Backward, **scalars: Any) -> Gradients:
    y, x = _wide_operands(call, scalars)
    unit = ops.clip(ops.maximum(abs(x), abs(y)), 1e-30, 1e30)  # so that no square leaves the range
    x, y = x / unit, y / unit
    radius_squared = x * x + y * y
    scale = ops.where(radius_squared == 0, 0, widened(call.grad) / radius_squared)
    return _needed(call, lambda: scale * x / unit, lambda: -scale * y / unit)


def _extreme(call: Backward, a: Any, b: Any, loses: Callable[[Any, Any], Matrix]) -> Gradients:
    """The operand that was chosen gets the gradient, and at a tie each gets half."""
    share = ops.where(ops.equal(a, b), call.grad * 0.5, call.grad)
    return _needed(
        call, lambda: ops.where(loses(a, b), 0, share), lambda: ops.where(loses(b, a), 0, share)
    )


@gradient("maximum")
def _maximum(call: Backward, **scalars: Any) -> Gradients:
    a, b = _operands(call, scalars)
    return _extreme(call, a, b, ops.less)


@gradient("minimum")
def _minimum(call: Backward, **scalars: Any) -> Gradients:
    a, b = _operands(call, scalars)
    return _extreme(call, a, b, ops.greater)


@gradient("clip")
def _clip(call: Backward, **scalars: Any) -> Gradients:
    """An element that lies on a limit keeps its gradient. Where the limits cross, `high` wins."""
    x, low, high = _operands(call, scalars)
    return _needed(
        call,
        lambda: ops.where((x >= low) & (x <= high), call.grad, 0),
        lambda: ops.where((x < low) & (low < high), call.grad, 0),
        lambda: ops.where((x > high) | (high < low), call.grad, 0),
    )


@gradient("where")
def _where(call: Backward, **scalars: Any) -> Gradients:
    condition = call.inputs[0]
    return (
        None,
        ops.where(condition, call.grad, 0) if call.needs[1] else None,
        ops.where(condition, 0, call.grad) if call.needs[2] else None,
    )


@gradient("copy", "assign")
def _copy(call: Backward, **attributes: Any) -> Gradients:
    return (call.grad,)


@gradient("concat")
def _concat(call: Backward, *, axis: int) -> Gradients:
    ends = itertools.accumulate(part.shape[axis] for part in call.inputs[:-1])
    return ops.split(call.grad, list(ends), axis)


@gradient("dropout")
def _dropout(call: Backward, *, p: float, training: bool, seed: Any) -> Gradients:
    """The same seed gives the same mask, so the mask is never stored."""
    return (ops.dropout(call.grad, p, seed=seed) if training else call.grad,)

"""The gradient rule that a user gives to `define_op`, in the form that the backward pass calls."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from lapilli.base.errors import ArgumentError, DTypeError, ShapeError
from lapilli.engine.dtypes import FLOATS
from lapilli.engine.matrix import Matrix
from lapilli.ops.differentiation import Backward, Gradients, Rule, broadcast_zeros


def rule_of(
    op: str, function: Callable[..., Any], inputs: Sequence[str], parameters: Sequence[str]
) -> Rule:
    """Adapt `function(grad, result, *inputs, **parameters)`, and check what it returns."""
    try:
        inspect.signature(function).bind("grad", "result", *inputs, **dict.fromkeys(parameters))
    except TypeError as error:
        expected = ", ".join(["grad", "result", *inputs, *parameters])
        raise DTypeError(f"{op}: gradient must take ({expected}): {error}") from None

    def rule(call: Backward, /, **given: Any) -> Gradients:
        grads = tuple(
            broadcast_zeros(output.shape, output) if grad is None else grad
            for grad, output in zip(call.grads, call.outputs, strict=True)
        )
        grad, result = (call.grad, call.result) if len(grads) == 1 else (grads, call.outputs)
        returned = function(grad, result, *call.inputs, **given)
        if returned is None:  # more likely a forgotten `return` than a gradient of zeros
            raise DTypeError(f"{op}: gradient returned None; for zeros, return (None,)")
        found = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        if len(found) != len(inputs):
            raise ArgumentError(
                f"{op}: gradient gave {len(found)} results for the inputs {', '.join(inputs)}; "
                "give None for an input that has no gradient"
            )
        for name, matrix, gradient in zip(inputs, call.inputs, found, strict=True):
            if gradient is not None:
                _check_gradient(op, name, matrix, gradient)
        return found

    vars(rule)["reads_all"] = True  # it may branch on anything, so a trial call tells nothing
    return rule


def _check_gradient(op: str, name: str, matrix: Matrix, gradient: Any) -> None:
    if not isinstance(gradient, Matrix) or gradient.dtype not in FLOATS:
        kind = gradient.dtype.name if isinstance(gradient, Matrix) else type(gradient).__name__
        raise DTypeError(f"{op}: the gradient of {name} must be a floating Matrix, not {kind}")
    if gradient.shape != matrix.shape:
        raise ShapeError(
            f"{op}: the gradient of {name} has the shape {list(gradient.shape)}, but {name} has "
            f"{list(matrix.shape)}"
        )

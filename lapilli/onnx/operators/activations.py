"""Activations, Softmax and Dropout. Those of several steps work in float32 and round once."""

import math
from collections.abc import Callable

import numpy as np

from lapilli import ops
from lapilli.base.errors import UnsupportedError
from lapilli.engine.dtypes import BOOL, FLOAT32, Array
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import Data, apply, cast
from lapilli.graph.idioms import log_softmax_with_relative_error
from lapilli.onnx.operators.registry import Signature, contributed, operator

_TRAINING = "in training mode, where it is random"


@contributed("Gelu")
@contributed("BiasGelu")
@operator("Gelu", choices={"approximate": ("none", "tanh")})
def gelu(x: Matrix, bias: Matrix | None = None, *, approximate: str = "none") -> Matrix:
    return ops.gelu(x if bias is None else x + bias, approximate)


@contributed("FastGelu")
def fast_gelu(x: Matrix, bias: Matrix | None = None) -> Matrix:
    return gelu(x, bias, approximate="tanh")


@contributed("QuickGelu")
@operator("Swish")
def swish(x: Matrix, *, alpha: float = 1.702) -> Matrix:
    """The default is QuickGelu's. Swish has its own in its schema."""
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(alpha * cast(x, FLOAT32))


@operator("LeakyRelu")
def leaky_relu(x: Matrix, *, alpha: float) -> Matrix:
    return ops.leaky_relu(x, alpha)


@operator("PRelu", overflows=True)
def parametric_relu(x: Matrix, slope: Matrix) -> Matrix:
    return ops.where(x < 0, x * values.broadcast(slope, x.shape), x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Matrix, *, alpha: float) -> Matrix:
    return ops.where(cast(x, FLOAT32) > alpha, x, 0)


@operator("Elu")
def elu(x: Matrix, *, alpha: float) -> Matrix:
    x = cast(x, FLOAT32)
    return ops.where(x < 0, alpha * ops.expm1(x), x)


@operator("Selu")
def selu(x: Matrix, *, alpha: float, gamma: float) -> Matrix:
    return gamma * elu(x, alpha=alpha)


@operator("Celu")
def celu(x: Matrix, *, alpha: float) -> Matrix:
    x = cast(x, FLOAT32)
    return ops.where(x < 0, alpha * ops.expm1(x / alpha), x)


@operator("HardSigmoid")
def hard_sigmoid(x: Matrix, alpha: float = 0.2, beta: float = 0.5) -> Matrix:
    return ops.minimum(ops.relu(alpha * cast(x, FLOAT32) + beta), 1)


@operator("HardSwish")
def hard_swish(x: Matrix) -> Matrix:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@operator("Mish")
def mish(x: Matrix) -> Matrix:
    return x * ops.tanh(ops.softplus(cast(x, FLOAT32)))


@operator("Softsign")
def softsign(x: Matrix) -> Matrix:
    return x / (1 + abs(cast(x, FLOAT32)))


@operator("Shrink")
def shrink(x: Matrix, *, bias: float, lambd: float) -> Matrix:
    x = cast(x, FLOAT32)
    return ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0))


# ONNX Runtime's FusedGemm and FusedConv name one of these, and list its numbers.
FUSED: dict[str, Callable[..., Matrix]] = {
    "Relu": ops.relu,
    "Tanh": ops.tanh,
    "Sigmoid": ops.sigmoid,
    "LeakyRelu": ops.leaky_relu,
    "Clip": ops.clip,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda x, *numbers: hard_swish(x),
}


def _by_rows(
    function: Callable[[Matrix, int], Matrix], x: Matrix, axis: int, version: int
) -> Matrix:
    """Before opset 13, a row is all the axes from `axis` on."""
    axis = values.axis_of(axis, x.ndim)
    if not x.size:
        return x
    if version >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    return function(x.reshape(math.prod(x.shape[:axis]), -1), 1).reshape(x.shape)


@operator("Softmax")
def softmax(x: Matrix, *, axis: int, version: int) -> Matrix:
    return _by_rows(ops.softmax, x, axis, version)


@operator("LogSoftmax")
def log_softmax(x: Matrix, *, axis: int, version: int) -> Matrix:
    return _by_rows(log_softmax_with_relative_error, x, axis, version)


@operator("Hardmax")
def hardmax(x: Matrix, *, axis: int, version: int) -> Matrix:
    def mark_greatest(rows: Matrix, axis: int) -> Matrix:
        places = values.arange(rows.shape[axis]).reshape(-1, *[1] * (rows.ndim - 1 - axis))
        marks: Matrix = apply("equal", ops.argmax(rows, axis, keepdims=True), places)
        return marks

    return _by_rows(mark_greatest, x, axis, version)


def _check_dropout(node: Signature) -> str | None:
    ratio, training = (*node.constants, None, None)[1:3]
    drops = node.types[1:2] == [0] or (ratio is not None and ratio.any())
    return _TRAINING if drops and training is not None and training.any() else None


@operator(
    "Dropout",
    host=("ratio", "training_mode"),
    folds=True,
    ignores=("seed",),
    check=_check_dropout,
    note="Training mode is not supported.",
)
def dropout(
    x: Data, ratio: Array | float | None = None, training_mode: Array | None = None
) -> tuple[Data, Data]:
    if training_mode is not None and training_mode.any() and (ratio is None or np.any(ratio)):
        raise UnsupportedError(f"it is not supported {_TRAINING}")
    return x, values.full(x.shape, True, BOOL)

"""What ONNX Runtime's optimiser and optimum write for norms, activations and products."""

from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto

from lapilli import ops
from lapilli.engine.dtypes import FLOAT32, INT32
from lapilli.engine.matrix import Matrix
from lapilli.frontend.values import cast, move_axis
from lapilli.onnx.operators import activations, convolution, norms, products
from lapilli.onnx.operators.convolution import AUTO_PADS
from lapilli.onnx.operators.registry import (
    Signature,
    contributed,
    operator,
    type_of_input,
)

_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "Relu": ops.relu,
    "Tanh": ops.tanh,
    "Sigmoid": ops.sigmoid,
    "LeakyRelu": lambda x, alpha=0.01: ops.leaky_relu(x, alpha),
    "Clip": ops.clip,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: activations.hard_sigmoid(
        x, alpha=alpha, beta=beta
    ),
    "HardSwish": lambda x, *numbers: activations.hard_swish(x),
}


def _plus(x: Matrix, term: Matrix | None) -> Matrix:
    return x if term is None else x + term


@contributed("Gelu")
@contributed("BiasGelu")
def gelu(x: Matrix, bias: Matrix | None = None) -> Matrix:
    return ops.gelu(_plus(x, bias))


@contributed("FastGelu")
def fast_gelu(x: Matrix, bias: Matrix | None = None) -> Matrix:
    return ops.gelu(_plus(x, bias), "tanh")


@contributed("QuickGelu")
def quick_gelu(x: Matrix, *, alpha: float = 1.702) -> Matrix:
    return activations.swish(x, alpha=alpha)


@operator("SimplifiedLayerNormalization", result_type=type_of_input(0), ignores=("stash_type",))
def simplified_norm(
    x: Matrix, weight: Matrix, *, outputs: Sequence[bool], axis: int = -1, epsilon: float = 1e-5
) -> tuple[Matrix, Matrix | None]:
    rstd = None
    if any(outputs[1:]):
        rstd = ops.rms_norm_with_stats(x, eps=epsilon, begin_axis=axis)[1]
        rstd = rstd.reshape(rstd.shape + (1,) * (x.ndim - rstd.ndim))
    return norms.rms_norm(x, weight, axis=axis, epsilon=epsilon), rstd


def _skip_types(node: Signature) -> tuple[int, ...]:
    return node.types[0], TensorProto.FLOAT, TensorProto.FLOAT, node.types[0]


def _no_statistics(node: Signature) -> str | None:
    return "with its statistics as outputs" if any(node.attributes["outputs"][1:3]) else None


@contributed("SkipLayerNormalization", result_type=_skip_types, check=_no_statistics)
def skip_norm(
    x: Matrix,
    skip: Matrix,
    weight: Matrix,
    shift: Matrix | None = None,
    bias: Matrix | None = None,
    *,
    outputs: Sequence[bool],
    epsilon: float = 1e-12,
) -> tuple[Matrix | None, ...]:
    total = _plus(x, bias) + skip
    return ops.layer_norm(total, weight, shift, eps=epsilon), None, None, total


@contributed("SkipSimplifiedLayerNormalization", result_type=_skip_types, check=_no_statistics)
def skip_simplified_norm(
    x: Matrix,
    skip: Matrix,
    weight: Matrix,
    bias: Matrix | None = None,
    *,
    outputs: Sequence[bool],
    epsilon: float = 1e-12,
) -> tuple[Matrix | None, ...]:
    total = _plus(x, bias) + skip
    return ops.rms_norm(total, weight, eps=epsilon), None, None, total


def _embedding_types(node: Signature) -> tuple[int, ...]:
    return node.types[2], TensorProto.INT32, node.types[2]


@contributed("EmbedLayerNormalization", result_type=_embedding_types, ignores=("mask_index_type",))
def embed(
    ids: Matrix,
    segments: Matrix | None = None,
    words: Any = None,
    position_table: Any = None,
    token_types: Matrix | None = None,
    weight: Matrix | None = None,
    shift: Matrix | None = None,
    mask: Matrix | None = None,
    positions: Matrix | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Matrix, Matrix, Matrix]:
    if positions is None:
        placed = position_table[: ids.shape[1]]
    else:
        placed = ops.embedding(positions, position_table)
    total = cast(ops.embedding(ids, words), FLOAT32) + placed
    if segments is not None and token_types is not None:
        total = total + ops.embedding(segments, token_types)
    return ops.layer_norm(total, weight, shift, eps=epsilon), mask_lengths(ids, mask), total


def mask_lengths(ids: Matrix, mask: Matrix | None) -> Matrix:
    lengths: Matrix = ids.engine.zeros(len(ids), INT32) if mask is None else ops.sum(mask == 1, 1)
    return lengths


@contributed("FusedMatMul")
def fused_product(
    a: Matrix,
    b: Matrix,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Matrix:
    def arranged(x: Matrix, batch: int, last: int) -> Matrix:
        x = move_axis(x, 0, -2) if batch else x
        return x.mT if last and x.ndim > 1 else x

    y = arranged(a, trans_batch_a, trans_a) @ arranged(b, trans_batch_b, trans_b)
    return y if alpha == 1 else y * alpha


@contributed("FusedGemm", choices={"activation": _ACTIVATIONS})
def fused_gemm(
    a: Matrix,
    b: Matrix,
    c: Matrix | None = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Any:
    y = products.gemm(a, b, c, alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b)
    numbers = [n for n in (activation_alpha, activation_beta) if n is not None]
    return _ACTIVATIONS[activation](y, *numbers)


@contributed("FusedConv", choices={"activation": _ACTIVATIONS, **AUTO_PADS})
def fused_conv(
    x: Matrix,
    weight: Matrix,
    bias: Matrix | None = None,
    residual: Matrix | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Any:
    y = convolution.conv(x, weight, bias, **geometry)
    y = _plus(y, residual)
    return _ACTIVATIONS[activation](y, *activation_params) if activation else y

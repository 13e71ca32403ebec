"""Cases of routing and of the products with chosen experts."""

import math
from typing import Any

from lapilli import ops
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.ops.case import Case, Input
from lapilli.ops.experts.backward import expert_input_gradient, expert_weight_gradient
from lapilli.ops.quantized.cases import tiny, words
from lapilli.ops.quantized.formats import FORMATS

_HALF, _BRAIN = "float16", "bfloat16"


def indices(tokens: int, top_k: int, experts: int, view: str = "") -> Input:
    return Input((tokens, top_k), "int32", view, low=0, high=experts)


def quantized_linear(format: str, experts: int, *inputs: Input, **keywords: Any) -> Case:
    """Return a case of `expert_linear`, whose inputs are x, a weight's words and the others."""

    def call(format: str, x: Matrix, weight: Matrix, *others: Matrix, **given: Any) -> Matrix:
        return ops.expert_linear(x, QuantizedMatrix(weight, format, x.shape[-1]), *others, **given)

    name = "quantized_expert_linear"
    return Case(name, format, *inputs, call=call, num_experts=experts, **keywords)


def quantized_glu(formats: tuple[str, str], experts: int, *inputs: Input, **keywords: Any) -> Case:
    """Return a case of `expert_glu`, whose inputs are x, two weights' words and the others."""

    def call(formats: tuple[str, str], x: Matrix, *others: Matrix, **given: Any) -> Matrix:
        gate, up = (QuantizedMatrix(others[i], formats[i], x.shape[-1]) for i in (0, 1))
        return ops.expert_glu(x, gate, up, *others[2:], **given)

    return Case(
        "quantized_expert_glu", formats, *inputs, call=call, num_experts=experts, **keywords
    )


def _down(format: str, tokens: int, k: int = 256, n: int = 7, **keywords: Any) -> Case:
    inputs = Input((tokens, 2, k)), words(format, 3 * n, k), indices(tokens, 2, 3)
    return quantized_linear(format, 3, *inputs, scores=Input((tokens, 2), low=0), **keywords)


def _gate_up(gate: str, up: str, tokens: int, k: int = 256, n: int = 6, **keywords: Any) -> Case:
    weights = (words(format, 3 * n, k, deviation=k**-0.5) for format in (gate, up))
    inputs = Input((tokens, k)), *weights, indices(tokens, 2, 3)
    return quantized_glu((gate, up), 3, *inputs, **keywords)


def _dense_glu(tokens: int, k: int, n: int, dtype: str, **keywords: Any) -> Case:
    """Return a case with biases, of five experts."""
    weight, bias = Input((5, n, k), dtype, low=-0.25, high=0.25), Input((5, n))
    inputs = Input((tokens, k)), weight, weight, indices(tokens, 3, 5), bias, bias
    return Case("expert_glu", *inputs, **keywords)


def _dense_down(tokens: int, k: int, n: int, dtype: str, **keywords: Any) -> Case:
    """Return a case with a bias, scores and a residual, of five experts."""
    inputs = Input((tokens, 3, k)), Input((5, n, k), dtype), indices(tokens, 3, 5), Input((5, n))
    others: dict[str, Any] = {"scores": Input((tokens, 3)), "residual": Input((tokens, n))}
    return Case("expert_linear", *inputs, **others, **keywords)


def input_gradient(format: str, experts: int, width: int, *inputs: Input) -> Case:
    """Return a case of `expert_input_gradient`, whose inputs are grad, words and indices."""

    def call(format: str, grad: Matrix, weight: Matrix, chosen: Matrix, width: int) -> Matrix:
        stack = weight.reshape(experts, -1, weight.shape[1])
        return expert_input_gradient(grad, stack, chosen, format, width, round_inputs=True)

    return Case("quantized_expert_input_gradient", format, *inputs, width, call=call)


def weight_gradient(experts: int, grad: Input, x: Input, chosen: Input) -> Case:
    return Case("expert_weight_gradient", grad, x, chosen, experts, call=expert_weight_gradient)


_ODD_LOGITS = [
    [1.0, 3.0, 3.0, -0.0, 3.0, 0.0],
    [0.0, -0.0, 0.0, -0.0, -1.0, -1.0],
    [1.0, math.nan, 2.0, -math.nan, math.inf, 0.0],
    [1.0, 2.0, math.inf, 0.0, 0.0, 0.0],
    [-math.inf, 5.0, -math.inf, -math.inf, -200.0, -math.inf],
    [-math.inf] * 6,
]
_NAMES = list(FORMATS)
CASES = [
    Case("route", Input((3, 256), low=-8, high=8), 8),
    Case("route", Input((5, 37), _HALF, "transposed"), 4, normalize=False, scale=0.22),
    Case("route", Input((2, 300)), 300, expert_scale=Input((300,), _BRAIN, "sliced")),
    Case("route", Input((6, 6), values=_ODD_LOGITS), 3),
    Case("route", Input((0, 4)), 2),
    _dense_glu(1, 96, 10, _BRAIN),
    _dense_glu(2, 64, 12, "float32", limit=1.5),
    _dense_glu(1, 40, 9, _HALF, activation="gelu_tanh"),
    _dense_glu(70, 72, 37, _HALF, round_inputs=True),
    # This one is not rounded, which could move a product across the limit and change its gradient.
    _dense_glu(11, 24, 9, _HALF, limit=1.5),
    _dense_down(2, 96, 10, _HALF, sigmoid_scores=True),
    _dense_down(61, 44, 35, "float32"),
    _dense_down(23, 64, 40, _BRAIN, round_inputs=True, sigmoid_scores=True),
    Case("expert_linear", Input((3, 64), _HALF, "offset"), Input((4, 8, 64)), indices(3, 2, 4)),
    Case(
        "expert_linear",
        Input((9, 7), _HALF, "transposed"),
        Input((40, 5, 7), view="transposed"),
        indices(9, 2, 40, "sliced"),
        residual=Input((9, 2, 5), _BRAIN, "sliced"),
    ),
    Case("expert_linear", Input((20, 9)), Input((3, 12, 9), view="transposed"), indices(20, 2, 3)),
    Case("expert_linear", Input((9, 8300), low=0), Input((2, 3, 8300), low=0), indices(9, 1, 2)),
    Case("expert_linear", Input((0, 4)), Input((2, 3, 4)), indices(0, 1, 2)),
    # Each format meets both kernels for few tokens. The grouped kernels are those of `linear`.
    *(_down(name, 1) for name in _NAMES),
    *(_gate_up(*pair, 1) for pair in zip(_NAMES[::2], [*_NAMES[1::2], _NAMES[0]], strict=False)),
    _down("q8_0", 3, 2080, residual=Input((3, 7))),
    _down("q4_k", 2, 768, 37, residual=Input((2, 37)), round_inputs=True),
    _down("mxfp4", 1, 1056, round_inputs=True),
    _gate_up("q4_k", "q6_k", 2, n=37, round_inputs=True),
    _down("q6_k", 50, n=36, round_inputs=True),
    _gate_up("q4_k", "q5_k", 40, n=70, round_inputs=True),
    _gate_up("q8_0", "q8_0", 11, 96),
    input_gradient("q4_k", 3, 256, tiny(30, 37), words("q4_k", 3 * 37, 256), indices(30, 2, 3)),
    input_gradient("mxfp4", 5, 96, tiny(2, 2, 64), words("mxfp4", 5 * 64, 96), indices(2, 2, 5)),
    weight_gradient(3, Input((35, 2, 132)), Input((35, 68)), indices(35, 2, 3)),
    weight_gradient(
        9, Input((3, 5), _HALF, "transposed"), Input((3, 2, 7), _BRAIN), indices(3, 2, 9, "sliced")
    ),
    # Only a long prompt gets these tiles by default. Here each expert fills one and starts another.
    *(
        _down("q4_0", tokens, 64, 20, round_inputs=True, choices={"grouped": tile})
        for tokens, tile in (
            (210, "cooperative-128x64"),
            (110, "tiled-64x64"),
            (55, "integer-32x64"),
        )
    ),
]

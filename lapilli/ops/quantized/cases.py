"""Cases of the ops on quantised weights, whose blocks have random bits."""

from typing import Any

from lapilli import ops
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.ops.case import Case, Input
from lapilli.ops.quantized.backward import quantized_linear_backward
from lapilli.ops.quantized.formats import FORMATS


def words(format: str, rows: int, width: int, deviation: float = 1.0) -> Input:
    """Return a weight of random blocks, whose values have about this standard deviation."""
    values = FORMATS[format].laid_out(FORMATS[format].random_blocks(rows, width, deviation))
    return Input(values.shape, "int32", values=values.tolist())


def linear(format: str, x: Input, weight: Input, *bias: Input, **keywords: Any) -> Case:
    def call(format: str, x: Matrix, weight: Matrix, *bias: Matrix, **given: Any) -> Matrix:
        return ops.linear(x, QuantizedMatrix(weight, format, x.shape[-1]), *bias, **given)

    return Case("quantized_linear", format, x, weight, *bias, call=call, **keywords)


def _embedding(format: str, indices: Matrix, table: Matrix, width: int) -> Matrix:
    return ops.embedding(indices, QuantizedMatrix(table, format, width))


def _dequantize(format: str, weight: Matrix, width: int) -> Matrix:
    return QuantizedMatrix(weight, format, width).dequantize()


def _product(format: str, m: int, k: int, n: int, x: str = "float32", **keywords: Any) -> Case:
    return linear(format, Input((m, k), x), words(format, n, k), Input((n,)), **keywords)


def backward(format: str, grad: Input, weight: Input, width: int, **keywords: Any) -> Case:
    def call(format: str, grad: Matrix, weight: Matrix, width: int, **given: Any) -> Matrix:
        return quantized_linear_backward(grad, QuantizedMatrix(weight, format, width), **given)

    return Case("quantized_linear_backward", format, grad, weight, width, call=call, **keywords)


def _backward(format: str, grad: Input, width: int, **keywords: Any) -> Case:
    return backward(format, grad, words(format, grad.shape[-1], width), width, **keywords)


def tiny(*shape: int) -> Input:
    """Return a gradient that float16 would round to zeros."""
    return Input(shape, low=-1e-9, high=1e-9)


# At the size of a real model's weights, the float16 scale of a Q6_K block is subnormal. A device
# that flushes it reads the whole block as zeros.
SUBNORMAL_Q6_K = words("q6_k", 11, 512, deviation=0.02)

_INDICES = Input((2, 3), "int32", low=0, high=5)
CASES = [
    *(Case("dequantize", name, words(name, 3, 768), 768, call=_dequantize) for name in FORMATS),
    Case("quantized_embedding", "q5_0", _INDICES, words("q5_0", 5, 96), 96, call=_embedding),
    _product("q4_0", 1, 4192, 101),
    _product("q6_k", 3, 512, 10, "float16", activation="silu"),
    _product("q4_k", 70, 512, 72, round_inputs=True),
    linear("q8_0", Input((9, 96), "float16", "transposed"), words("q8_0", 5, 96)),
    _product("q4_k", 8, 4096, 18, round_inputs=True),  # too much for a workgroup to round
    _product("q6_k", 3, 512, 37, "float16", round_inputs=True),
    _product("q8_0", 2, 4192, 21, round_inputs=True),
    # Each format meets both forms of the matrix-vector kernel, and the three kernels for prefill.
    *(_product(name, 1, 768, 9, round_inputs=True) for name in FORMATS),
    *(_product(name, 19, 512, 21, round_inputs=True) for name in FORMATS),
    _product("q5_k", 4, 4096, 7),
    *(
        _product(name, 131, 256, 133, round_inputs=True, choices={"quantized": tile})
        for name, tile in (
            ("q4_k", "cooperative-128x128"),
            ("q6_k", "cooperative-128x64"),
            ("q4_0", "tiled-128x64"),
        )
    ),
    # Each integer tile has a ragged neighbour both ways. A k of 96 ends in half a step.
    *(
        _product(name, m, k, 69, round_inputs=True, choices={"quantized": f"integer-{tile}"})
        for name, m, k, tile in (
            ("q5_0", 131, 96, "128x64"),
            ("q4_0", 67, 96, "64x64"),
            ("q4_k", 35, 256, "32x64"),
            ("q8_0", 19, 96, "16x64"),
            ("q4_1", 19, 96, "16x32"),
        )
    ),
    Case("dequantize", "q6_k", SUBNORMAL_Q6_K, 512, call=_dequantize),
    linear("q6_k", Input((1, 512)), SUBNORMAL_Q6_K),
    linear("q6_k", Input((1, 512)), SUBNORMAL_Q6_K, round_inputs=True),
    linear("q6_k", Input((19, 512)), SUBNORMAL_Q6_K, round_inputs=True),
    _backward("q4_k", tiny(2, 9, 37), 512, round_inputs=True),
    _backward("q8_0", Input((3, 70), "float16", "transposed"), 96),
    _backward("iq2_s", tiny(2, 5), 256, round_inputs=True),
    *(
        _backward(name, tiny(131, 64), width, round_inputs=True, choices={"transposed": tile})
        for name, width, tile in (
            ("q5_0", 160, "cooperative-128x128"),
            ("q4_1", 96, "cooperative-128x64"),
        )
    ),
]

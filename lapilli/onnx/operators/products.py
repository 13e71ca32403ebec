"""Matrix products: MatMul, Gemm and Einsum, and ONNX Runtime's fused forms of them."""

import re

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import FLOAT32, FLOATS
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.onnx.operators.activations import FUSED
from lapilli.onnx.operators.registry import Signature, contributed, operator

_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")


@operator("MatMul", overflows=True)
def matmul(a: Matrix, b: Matrix) -> Matrix:
    if a.dtype in FLOATS:
        return ops.matmul(a, b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2:][0]:
        raise ShapeError(f"the shapes {list(a.shape)} and {list(b.shape)} do not multiply")
    # The product kernels work in float32, which would round large integers.
    if b.ndim == 1:
        return ops.sum(a * b, -1)
    return ops.sum(a[..., None] * (b if a.ndim == 1 else b[..., None, :, :]), -2)


@operator("Gemm", overflows=True)
def gemm(
    a: Matrix,
    b: Matrix,
    c: Matrix | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Matrix:
    if not a.ndim or b.ndim != 2:
        raise ShapeError(f"A {list(a.shape)} needs rank 1 or more, and B {list(b.shape)} rank 2")
    a = values.move_axis(a, -1, -2) if trans_a and a.ndim > 1 else a
    weight, c = b if trans_b else b.T, c if beta else None
    if a.dtype in FLOATS and a.ndim > 1 and weight.size:
        if alpha == beta == 1 and (c is None or c.shape in (weight.shape[:1], (1, len(weight)))):
            bias = None if c is None else c.reshape(-1)
            # The types differ only if the session was asked for narrower weights.
            return ops.linear(a, weight, bias, round_inputs=a.dtype != weight.dtype)
        a = values.cast(a, FLOAT32)  # so that the sum is rounded once
    return scale_and_add(matmul(a, weight.T), c, alpha, beta)


def scale_and_add(product: Matrix, c: Matrix | None, alpha: float, beta: float) -> Matrix:
    """Finish a Gemm: `alpha * product + beta * c`."""
    y = product if alpha == 1 else product * alpha
    if c is None or not beta:
        return y
    return y + values.broadcast(c if beta == 1 else values.cast(c, FLOAT32) * beta, y.shape)


def _check_equation(node: Signature) -> str | None:
    equation = node.attributes["equation"].replace(" ", "")
    valid = _EQUATION.fullmatch(equation) and equation.count(",") + 1 == len(node.types)
    return None if valid else f"with the equation {equation!r} for {len(node.types)} inputs"


@operator("Einsum", overflows=True, check=_check_equation)
def einsum(*operands: Matrix, equation: str) -> Matrix:
    return ops.einsum(equation, *operands)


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
        x = values.move_axis(x, 0, -2) if batch else x
        return x.mT if last and x.ndim > 1 else x

    y = arranged(a, trans_batch_a, trans_a) @ arranged(b, trans_batch_b, trans_b)
    return y if alpha == 1 else y * alpha


@contributed("FusedGemm", choices={"activation": FUSED})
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
) -> Matrix:
    y = gemm(a, b, c, alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b)
    numbers = [n for n in (activation_alpha, activation_beta) if n is not None]
    return FUSED[activation](y, *numbers)

"""Products of the same many rows as one op: a prompt's q, k and v, or its gate and up.

Each product is a GEMM of its own, and they share what comes before. The rows are converted once,
by the RMS norm if there is one. Products that run side by side fill the device together, so a
narrow one is not split. The gate multiplies by the up projection in its epilogue.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from lapilli.base.errors import LimitError
from lapilli.engine.contract import Contract, register
from lapilli.engine.dtypes import FLOAT16, FLOAT32, FLOATS, DType
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.ops.elementwise import strided
from lapilli.ops.fused import projections
from lapilli.ops.fused.parts import Part, Parts, Pattern, Step, sample_parts
from lapilli.ops.fused.projections import GATING, LINEARS
from lapilli.ops.linear import gemm
from lapilli.ops.linear.cooperative import COOPERATIVE
from lapilli.ops.linear.epilogue import Epilogue
from lapilli.ops.linear.products import lower_linear
from lapilli.ops.linear.tiling import Product, Tiling
from lapilli.ops.norm.norms import lower_norm
from lapilli.ops.quantized import gemm as quantized
from lapilli.ops.quantized.products import LINEAR as QUANTIZED_LINEAR
from lapilli.ops.quantized.unpack import aligned


def _has_many_rows(x: Any) -> bool:
    return bool(x.ndim > 1 and x.size > gemm.VECTOR_ROWS * x.shape[-1])


def _is_row_norm(x: Any, *weight: Any, begin_axis: int = -1, **attributes: Any) -> bool:
    return _has_many_rows(x) and x.dtype == FLOAT32 and begin_axis in (-1, x.ndim - 1)


def _is_gemm(x: Any, weight: Any, *bias: Any, activation: Any = None, **attributes: Any) -> bool:
    is_wide = weight.ndim == 2 and weight.shape[0] > gemm.VECTOR_ROWS
    return _has_many_rows(x) and is_wide and not activation


def _is_narrow_gemm(x: Any, *operands: Any, **attributes: Any) -> bool:
    """Whether a product's rows have 16 bits or may be rounded, which makes large tiles the best."""
    is_narrow = x.dtype != FLOAT32 or bool(attributes.get("round_inputs"))
    return is_narrow and _is_gemm(x, *operands, **attributes)


def _forms(when: Callable[..., bool], *, gated: bool) -> list[list[Step]]:
    def steps(op: str) -> list[Step]:
        def linear(role: str, optional: bool = False) -> Step:
            return Step(role, {op}, ("x",), role, when, optional)

        norm = Step("norm", {"rms_norm"}, ("x",), "x", _is_row_norm, optional=True)
        more = [linear(role, optional=True) for role in ("third", "fourth")]
        return [norm, linear("first"), linear("second"), *(GATING if gated else more)]

    return list(map(steps, LINEARS))


# The rewriter searches for the first two. The contract takes products of any type.
GATED = Pattern("fused_linears", _forms(_is_gemm, gated=True), main="first")
SIDE_BY_SIDE = GATED._replace(forms=_forms(_is_narrow_gemm, gated=False))
PATTERN = GATED._replace(forms=[*GATED.forms, *_forms(_is_gemm, gated=False)])


class _SharedRows:
    """The products' left operand, which is normed and converted when a kernel first asks for it."""

    def __init__(self, norm: quantized.RmsNorm | None) -> None:
        self._norm = norm
        self._converted: dict[Hashable, Layout] = {}

    def read_by(self, tiling: Tiling) -> Tiling:
        """Return the tiling with these rows as its left operand."""

        def convert(b: Builder, _: Tiling, product: Product) -> Layout:
            if tiling.name not in self._converted:
                self._converted[tiling.name] = self._convert(b, tiling, product)
            return self._converted[tiling.name]

        return replace(tiling, convert_left=convert)

    def _convert(self, b: Builder, tiling: Tiling, product: Product) -> Layout:
        if self._norm is None:
            return tiling.convert_left(b, tiling, product)
        if tiling.kernel is quantized.INTEGER_DOTS:
            return quantized.to_bytes(b, product.left, self._norm)
        dtype: DType = FLOAT32
        if tiling.kernel is COOPERATIVE:
            dtype = product.right.dtype if product.right.dtype in FLOATS else FLOAT16
            b.declare(rounded=dtype.name)
        normed, (weight, eps) = b.temporary(product.left.shape, dtype), self._norm
        lower_norm(b, "rms_norm", product.left, weight, None, normed, eps=eps, begin_axis=-1)
        return tiling.convert_left(b, tiling, replace(product, left=normed))


def _lower(b: Builder, *views: Any, parts: Parts) -> None:
    count = len(views) - projections.count_outputs(parts)
    inputs, outputs = views[:count], views[count:]
    norm, products, activation = projections.stages(PATTERN.match_arrays(inputs, parts))
    if len({(p.pick(inputs)[1].dtype, p.keywords.get("round_inputs")) for p in products}) > 1:
        raise LimitError(f"{b.name}: its products must have one type of weight, and round alike")
    x = (norm or products[0]).pick(inputs)[0]
    # A kernel is chosen by the layout of x, which must then be that of its norm too.
    x = strided.contiguous(b, x) if norm else x
    x = strided.reshaped(b, x, x.size // x.shape[-1], x.shape[-1])
    rows = _SharedRows(norm and quantized.RmsNorm(norm.pick(inputs)[1], norm.keywords["eps"]))

    def project(part: Part, y: Layout, epilogue: Epilogue, columns: int) -> None:
        """Compute one product, beside others with which it has `columns` in all."""
        _, weight, bias = part.pick(inputs)
        format, round_inputs = part.keywords.get("format"), bool(part.keywords.get("round_inputs"))

        def multiply(b: Builder, product: Product, key: str) -> None:
            product = replace(product, peer_columns=columns - product.n)
            if format:
                key, tilings = "quantized", quantized.candidates(b, product, format)
            else:
                tilings = gemm.candidates(b, product)
            gemm.gemm(b, product, key, list(map(rows.read_by, tilings)))

        weight, epilogue = aligned(b, weight) if format else weight, replace(epilogue, bias=bias)
        lower_linear(b, x, weight, y, epilogue, round_inputs=round_inputs, multiply=multiply)

    columns = sum(y.shape[-1] for y in outputs)
    if activation is None:
        for part, y in zip(products, outputs, strict=True):
            project(part, y, Epilogue(), columns)
    else:
        (gate, up), (y,) = products, outputs
        factors = b.temporary(y.shape)
        project(up, factors, Epilogue(), columns)
        project(gate, y, Epilogue(residual=factors, activation=activation, gated=True), columns)


FUSED_LINEARS = register(
    Contract(
        PATTERN.name,
        PATTERN.infer,
        functools.partial(projections.reference, PATTERN),
        "each part's, carried through the later ones",
        arithmetics=QUANTIZED_LINEAR.contract.arithmetics,
    ),
    _lower,
    sample=sample_parts,
)

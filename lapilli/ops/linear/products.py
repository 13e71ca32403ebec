"""Matrix products: `linear`, its gradients, and `matmul`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lapilli.base.errors import ShapeError
from lapilli.engine.call import apply
from lapilli.engine.contract import REGISTRY, Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, Array, promote
from lapilli.engine.layout import Layout, Shape, Spec, broadcast_shapes, collapse
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.matrix import Matrix
from lapilli.engine.quantized import QuantizedMatrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.activations import activated, fused_activation
from lapilli.ops.linear.epilogue import PLAIN, Epilogue
from lapilli.ops.linear.gemm import VECTOR_ROWS, gemm
from lapilli.ops.linear.tiling import Product
from lapilli.ops.reduce.reductions import reduce_rows

_GRADIENTS = {"dx": True, "dweight": True, "dbias": True}


def linear(
    x: Matrix,
    weight: Matrix | QuantizedMatrix,
    bias: Matrix | None = None,
    *,
    activation: str | None = None,
    round_inputs: bool = False,
) -> Matrix:
    """`activation(x @ weight.T + bias)` in x's type, for x `[..., in]` and weight `[out, in]`.

    `activation` is "relu", "gelu", "silu" or "tanh". With `round_inputs`, a float32 operand may be
    rounded to the other's 16-bit type, which lets the product run on matrix hardware. Beside a
    quantised weight, x may then be rounded to float16, or to 8 bits in groups of 32.

    >>> ops.linear(x, weight, bias, activation="gelu")
    """
    attributes: dict[str, object] = {
        "activation": fused_activation(activation, "linear"),
        **arguments.rounding(round_inputs, "linear"),
    }
    op = LINEAR
    if isinstance(weight, QuantizedMatrix):  # its family builds on this one
        attributes |= {"format": weight.format, "width": weight.shape[1]}
        op, weight = REGISTRY["quantized_linear"], weight.words
    return apply(op, (x, weight, bias), attributes)[0]


def linear_backward(
    x: Matrix, weight: Matrix, grad: Matrix, *, output_mask: Sequence[bool] | None = None
) -> tuple[Matrix | None, Matrix | None, Matrix | None]:
    """The gradients of `linear(x, weight, bias)` for x, weight and bias, given that of its result.

    A result that `output_mask` leaves out is None, and costs no work.

    >>> _, dweight, dbias = ops.linear_backward(x, weight, grad, output_mask=(False, True, True))
    """
    mask = arguments.wanted_outputs(output_mask, "linear_backward", _GRADIENTS)
    dx, dweight, dbias = apply(LINEAR_BACKWARD, (x, weight, grad), {"output_mask": mask})
    return dx, dweight, dbias


def matmul(a: Matrix | Array, b: Matrix | Array, *, round_inputs: bool = False) -> Matrix:
    """`a @ b` of floating matrices, with NumPy's rules for vectors and for broadcasting.

    `round_inputs` is as for `linear`.
    """
    operands = arguments.on_device("matmul", a, b)
    return apply(MATMUL, operands, arguments.rounding(round_inputs, "matmul"))[0]


def _linear_shape(op: str, x: Spec, weight: Spec) -> Shape:
    """Check x and the weight, and return the shape of their product."""
    arguments.require(op, x=x, weight=weight)
    arguments.floating(op, x=x, weight=weight)
    shapes = f"(x {list(x.shape)}, weight {list(weight.shape)}); weight is [out, in]"
    if x.ndim < 2 or weight.ndim != 2:
        raise ShapeError(f"{op}: x needs rank 2 or more, and weight rank 2 {shapes}")
    if x.shape[-1] != weight.shape[1]:
        raise ShapeError(
            f"{op}: x has {x.shape[-1]} features but weight expects {weight.shape[1]} {shapes}"
        )
    if 0 in weight.shape:
        raise ShapeError(f"{op}: needs at least one input and one output feature {shapes}")
    return (*x.shape[:-1], weight.shape[0])


def infer_linear(
    x: Spec, weight: Spec, bias: Spec | None, *, activation: str | None, round_inputs: bool = False
) -> Spec:
    shape = _linear_shape("linear", x, weight)
    arguments.floating("linear", bias=bias)
    arguments.shaped("linear", shape[-1:], "one for each output feature", bias=bias)
    return Spec(shape, x.dtype)


def _reference_linear(
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    activation: str | None,
    round_inputs: bool = False,
    **arithmetic: str,
) -> Expected:
    return activated(bounds.plus(bounds.product(x, weight.T, **arithmetic), bias), activation)


def _infer_backward(
    x: Spec, weight: Spec, grad: Spec, *, output_mask: tuple[bool, ...]
) -> list[Spec | None]:
    op = "linear_backward"
    shape = _linear_shape(op, x, weight)
    arguments.require(op, grad=grad)
    arguments.floating(op, grad=grad)
    arguments.shaped(op, shape, "that of linear's result", grad=grad)
    specs = (x, weight, Spec(shape[-1:], FLOAT32))
    return [spec if wanted else None for spec, wanted in zip(specs, output_mask, strict=True)]


def _reference_backward(
    x: Array, weight: Array, grad: Array, *, output_mask: tuple[bool, ...], matrix_units: str = ""
) -> list[Expected | None]:
    rows, grads = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
    factors = ((grad, weight), (grads.T, rows), (grads.T, np.ones(len(rows))))
    return [
        bounds.product(a, b, matrix_units if a.dtype == b.dtype else "") if wanted else None
        for (a, b), wanted in zip(factors, output_mask, strict=True)
    ]


def _infer_matmul(a: Spec, b: Spec, *, round_inputs: bool = False) -> Spec:
    arguments.require("matmul", a=a, b=b)
    arguments.floating("matmul", a=a, b=b)
    shapes = f"(a {list(a.shape)}, b {list(b.shape)})"
    if not a.ndim or not b.ndim:
        raise ShapeError(f"matmul: both matrices need rank 1 or more {shapes}; use * for a scalar")
    rows_of_b = b.shape[-2:][0]
    if a.shape[-1] != rows_of_b:
        raise ShapeError(f"matmul: a has {a.shape[-1]} columns but b has {rows_of_b} rows {shapes}")
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]], f"matmul {shapes}")
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return Spec((*batch, *a.shape[-2:-1], *columns), promote(a.dtype, b.dtype))


def _reference_matmul(
    a: Array, b: Array, *, round_inputs: bool = False, **arithmetic: str
) -> Expected:
    return bounds.product(a, b, **arithmetic)


def _rows(b: Builder, view: Layout) -> Layout:
    """Return the view as a matrix, with all its leading axes made one."""
    return strided.reshaped(b, view, math.prod(view.shape[:-1]), view.shape[-1])


def _needs_slices(b: Builder, weight: Layout) -> bool:
    return "buffer_offsets" in b.target.features and not b.fits(weight)


def rows_per_binding(b: Builder, weight: Layout) -> int:
    """Return how many of a weight's rows a kernel can take at a time."""
    if not _needs_slices(b, weight):
        return weight.shape[0]
    room = b.target.limits.storage_range - 2 * b.target.limits.offset_alignment
    rows = room // (abs(weight.strides[0]) * weight.dtype.itemsize or 1)
    return max(rows // 64 * 64 or rows, 1)


def lower_linear(
    b: Builder,
    x: Layout,
    weight: Layout,
    y: Layout,
    epilogue: Epilogue,
    gradient: str = "",
    *,
    round_inputs: bool = False,
    multiply: Callable[[Builder, Product, str], None] = gemm,
) -> None:
    """Compute y = x @ weight.T and the epilogue, in slices if no binding reaches the whole weight.

    `gradient` names a product of the backward pass for the tuner. Such a product keeps no repack,
    since training changes both of its operands. `multiply` lowers one slice.
    """
    key, keep = gradient or "gemm", not gradient
    x, y, epilogue = _rows(b, x), _rows(b, y), epilogue.contiguous(b)
    if _needs_slices(b, weight) and abs(weight.strides[0]) < abs(weight.strides[1]):
        weight = strided.contiguous(b, weight)  # its rows interleave in memory
    features, slice_rows = weight.shape[0], rows_per_binding(b, weight)
    for start in range(0, features, slice_rows):
        count = min(slice_rows, features - start)
        left, right, part = x, weight.narrow(0, start, count), y.narrow(1, start, count)
        # The matrix-vector kernel wants the few rows on the left.
        swapped = multiply is gemm and count <= VECTOR_ROWS < x.shape[0]
        if swapped:
            left, right, part = right, left, part.move_last(0)
        left, right, part = (view.select((None, None)) for view in (left, right, part))
        own_epilogue = epilogue.for_features(start, count).for_view(part, y.offset)
        product = Product(
            left, right, part, own_epilogue, by_row=swapped, keep=keep and not swapped
        )
        multiply(b, replace(product, round_inputs=round_inputs), key)


def _lower_linear(
    b: Builder,
    x: Layout,
    weight: Layout,
    bias: Layout | None,
    y: Layout,
    *,
    activation: str | None,
    round_inputs: bool = False,
) -> None:
    lower_linear(b, x, weight, y, Epilogue(bias, activation=activation), round_inputs=round_inputs)


def _lower_backward(
    b: Builder,
    x: Layout,
    weight: Layout,
    grad: Layout,
    dx: Layout | None,
    dweight: Layout | None,
    dbias: Layout | None,
    *,
    output_mask: tuple[bool, ...],
) -> None:
    if not grad.size:
        strided.zero(b, dweight)
        strided.zero(b, dbias)
        return
    grad = _rows(b, grad)
    if dx is not None:
        lower_linear(b, grad, weight.move_last(0), dx, PLAIN, "dx")
    if dweight is not None:
        lower_linear(b, grad.move_last(0), _rows(b, x).move_last(0), dweight, PLAIN, "dweight")
    if dbias is not None:
        reduce_rows(b, "sum", grad.move_last(0).select(None), dbias, key="dbias")


def lower_matmul(
    b: Builder,
    left: Layout,
    right: Layout,
    y: Layout,
    epilogue: Epilogue = PLAIN,
    *,
    round_inputs: bool = False,
) -> None:
    """Compute y = left @ right and the epilogue, by NumPy's rules for vectors and batches."""
    left = left.select(None) if left.ndim == 1 else left
    right = right.select(None) if right.ndim == 1 else right.move_last(-2)
    batch = broadcast_shapes([left.shape[:-2], right.shape[:-2]], "matmul")
    (m, k), n = left.shape[-2:], right.shape[-2]
    y = y.view(*batch, m, n)
    if k and math.prod(right.shape[:-2]) == 1:  # one tall product reuses `right` best
        lower_linear(b, left, right.view(n, k), y, epilogue, round_inputs=round_inputs)
        return
    views = [left.broadcast_to((*batch, m, k)), right.broadcast_to((*batch, n, k)), y]
    _batched(b, views, epilogue.contiguous(b), y.offset, round_inputs)


def _batched(
    b: Builder, views: Sequence[Layout], epilogue: Epilogue, start: int, round_inputs: bool
) -> None:
    """Lower the product of `views`: left, right, and a part of an output that is at `start`.

    A kernel has two batch axes, so this loops over any further ones that do not merge.
    """
    batch_views = collapse([v._replace(shape=v.shape[:-2], strides=v.strides[:-2]) for v in views])
    views = [
        view._replace(shape=lead.shape + view.shape[-2:], strides=lead.strides + view.strides[-2:])
        for lead, view in zip(batch_views, views, strict=True)
    ]
    batch = batch_views[0].shape
    if len(batch) <= 2:
        left, right, y = (view.select((None,) * (2 - len(batch))) for view in views)
        gemm(b, Product(left, right, y, epilogue.for_view(y, start), round_inputs=round_inputs))
        return
    axis = batch.index(min(batch))
    for index in range(batch[axis]):
        _batched(b, [view.narrow(axis, index, 1) for view in views], epilogue, start, round_inputs)


_BOUND, _ARITHMETICS = bounds.PRODUCT_BOUND, bounds.PRODUCT_ARITHMETICS
LINEAR = register(
    Contract("linear", infer_linear, _reference_linear, _BOUND, arithmetics=_ARITHMETICS),
    _lower_linear,
)
LINEAR_BACKWARD = register(
    Contract(
        "linear_backward",
        _infer_backward,
        _reference_backward,
        _BOUND,
        arithmetics=("matrix_units",),
    ),
    _lower_backward,
)
MATMUL = register(
    Contract("matmul", _infer_matmul, _reference_matmul, _BOUND, arithmetics=_ARITHMETICS),
    lower_matmul,
)

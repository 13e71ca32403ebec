"""The two products of the experts' backward pass that `expert_linear` cannot compute.

Their operands have a row for each token, `[tokens, n]`, or for each pair, `[tokens, top_k, n]`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lapilli.base.errors import ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.reports import fault_code
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.experts import lowering, products
from lapilli.ops.index.gather import entry_ranges
from lapilli.ops.quantized import backward as quantized
from lapilli.ops.quantized.unpack import weight_spec

KERNEL = Kernel("experts/weight_gradient")
_MOST_PAIRS, _ROWS, _ACROSS = 8192, 8, 16  # as in weight_gradient.comp


def expert_input_gradient(
    grad: Matrix, words: Matrix, indices: Matrix, format: str, width: int, round_inputs: bool
) -> Matrix:
    """Return `grad @ weight[expert]` for each pair, as float32 `[tokens, top_k, width]`.

    `words` is a quantised stack `[experts, out, words]`. `round_inputs` is as for
    `quantized_linear_backward`.
    """
    attributes = {"format": format, "width": width}
    attributes |= arguments.rounding(round_inputs, "expert_input_gradient")
    return apply(INPUT_GRADIENT, (grad, words, indices), attributes)[0]


def expert_weight_gradient(grad: Matrix, x: Matrix, indices: Matrix, num_experts: int) -> Matrix:
    """Return the sum of `outer(grad, x)` over each expert's pairs: float32 `[experts, out, in]`."""
    return apply(WEIGHT_GRADIENT, (grad, x, indices), {"num_experts": num_experts})[0]


def _infer_input(
    grad: Spec, words: Spec, indices: Spec, *, format: str, width: int, **others: Any
) -> Spec:
    op = "expert_input_gradient"
    arguments.require(op, grad=grad, weight=words, indices=indices)
    products.check_pairs(op, indices, grad=grad)
    if words.ndim != 3 or 0 in words.shape or words.shape[1] != grad.shape[-1]:
        raise ShapeError(
            f"{op}: the weight's words are {list(words.shape)}, but must be [experts, out, words] "
            f"with at least one of each, where grad {list(grad.shape)} ends in out"
        )
    weight_spec(op, Spec(words.shape[1:], words.dtype), format, width)
    products.check_experts(op, indices, words.shape[0])
    return Spec((*indices.shape, width), FLOAT32)


def _infer_weight(grad: Spec, x: Spec, indices: Spec, *, num_experts: int) -> Spec:
    op = "expert_weight_gradient"
    arguments.require(op, grad=grad, x=x, indices=indices)
    products.check_pairs(op, indices, grad=grad, x=x)
    products.check_experts(op, indices, arguments.integer(num_experts, op, "num_experts", 1))
    return Spec((num_experts, grad.shape[-1], x.shape[-1]), FLOAT32)


def _reference_input(
    grad: Array, words: Array, indices: Array, *, width: int, **attributes: Any
) -> Expected:
    rows, reference = products.by_pair(grad, indices), quantized.LINEAR_BACKWARD.contract.reference
    value, error = np.zeros((2, *indices.shape, width))
    for expert, chosen in products.pairs_by_expert(indices, len(words)):
        product = reference(rows[chosen], words[expert], width=width, **attributes)
        value[chosen], error[chosen] = product
    return Expected(value, error)


def _reference_weight(grad: Array, x: Array, indices: Array, *, num_experts: int) -> Expected:
    grad, x = products.by_pair(grad, indices), products.by_pair(x, indices)
    value, error = np.zeros((2, num_experts, grad.shape[-1], x.shape[-1]))
    for expert, chosen in products.pairs_by_expert(indices, num_experts):
        value[expert], error[expert] = bounds.product(grad[chosen].T, x[chosen])
    return Expected(value, error)


def _sample_input(
    grad: Spec, words: Spec, indices: Spec, *, format: str, width: int, **others: Any
) -> Mapping[int, Array]:
    stack = products.sample_stack(words, format, width)
    return {1: stack, 2: products.sample_indices(indices, len(stack))}


def _lower_weight(
    b: Builder, grad: Layout, x: Layout, indices: Layout, y: Layout, *, num_experts: int
) -> None:
    if not indices.size or not y.size:
        strided.zero(b, y)
        return
    _, rows, columns = y.shape
    size = b.group_size()
    tiles = ceil_div(rows, size // _ACROSS * _ROWS) * ceil_div(columns, 4 * _ACROSS)
    push = {"rows": rows, "columns": columns, "fault_code": fault_code(b.name)}
    push |= lowering.pair_push(indices, num_experts)
    for name, view in (("grad", grad), ("x", x)):
        push |= {f"{name}_token": view.strides[0], f"{name}_step": view.strides[-1]}
        push[f"{name}_slot"] = view.strides[1] if view.ndim == 3 else 0
    buffers = {"grad": grad, "x": x, "indices": indices, "fault": b.fault()}
    for first_expert, experts in entry_ranges(b, y.select(None), 0):
        for first_pair in range(0, indices.size, _MOST_PAIRS):
            pairs = min(_MOST_PAIRS, indices.size - first_pair)
            b.dispatch(
                KERNEL,
                experts * tiles,
                {**buffers, "y": y.narrow(0, first_expert, experts)},
                {**push, "first_expert": first_expert, "first_pair": first_pair, "pairs": pairs},
                {"GROUP_SIZE": size, "ACCUMULATE": first_pair > 0},
                flops=2.0 * pairs * rows * columns * experts / num_experts,
            )


INPUT_GRADIENT = register(
    Contract(
        "expert_input_gradient",
        _infer_input,
        _reference_input,
        "that of quantized_linear_backward",
        arithmetics=bounds.PRODUCT_ARITHMETICS,
    ),
    lowering.lower_input_gradient,
    sample=_sample_input,
    fault=products.BAD_EXPERT,
)
WEIGHT_GRADIENT = register(
    Contract("expert_weight_gradient", _infer_weight, _reference_weight, bounds.SUM_BOUND),
    _lower_weight,
    sample=lambda grad, x, indices, num_experts: {2: products.sample_indices(indices, num_experts)},
    fault=products.BAD_EXPERT,
)

"""Recognising what an exporter spelled out: the norms, GELU, SiLU, LogSoftmax and attention.

A product or a lookup also takes over the DequantizeLinear of its weight.

A match replaces only the last node of its pattern. The others stay if anything else reads them,
and are dropped if not, so a pattern need not be private to be fused.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lapilli.engine.dtypes import FLOATS
from lapilli.frontend.graph import needed_for
from lapilli.onnx import fused
from lapilli.onnx.elements import bits_of
from lapilli.onnx.graph import Graph, Node, Tensor
from lapilli.onnx.matching import MOST_STEPS, Matcher, either_way, factors, first, number
from lapilli.onnx.operators.block_quantized import pack_dequantized
from lapilli.onnx.operators.registry import Operator

_ABSORBING = -1e30  # a score is lost in rounding when it is added to this


class _Match(NamedTuple):
    operator: Operator
    inputs: tuple[Tensor | None, ...]
    attributes: dict[str, Any]


def rewrite(graph: Graph) -> None:
    """Fuse the device's nodes of a placed graph."""
    matcher, nodes = Matcher(graph), []
    for node in graph.nodes:
        matcher.show(node)
        result = node.outputs[0]
        if result is not None and not node.on_host and result.dtype in FLOATS:
            matches = (rule(matcher, node, result) for rule in _RULES.get(node.operator.name, ()))
            if match := next(filter(None, matches), None):
                node = replace(node, **match._asdict())
                matcher.show(node)
        nodes.append(node)
    graph.nodes = needed_for(graph.outputs.values(), nodes)


def _norm(m: Matcher, node: Node, result: Tensor) -> _Match | None:
    """x / sqrt(mean(x * x) + eps), which is LayerNorm if x is something less its mean."""
    for x, other in either_way(node):
        shifted = m.plus_number(_under_root(m, node, other))
        mean = shifted and m.reduced(shifted[0], "ReduceMean")
        if not (shifted and mean and m.multiple(mean[0], x, 2) == 1 and 0 <= shifted[1] < 1e38):
            continue
        attributes = {"axes": mean[1], "eps": shifted[1], "rank": m.constant_rank(result, x)}
        uncentred = _less_reduction(m, x, "ReduceMean", mean[1])
        inputs = (uncentred or x, None, None)
        return _Match(fused.NORM, inputs, {**attributes, "centred": uncentred is not None})
    return None


def _under_root(m: Matcher, node: Node, operand: Tensor) -> Tensor | None:
    """s, if the operand's effect in this Mul or Div is to divide by sqrt(s)."""
    if node.operator.name == "Div":
        return m.argument(operand, "Sqrt") if operand is node.inputs[1] else None
    if power := m.made_by(operand, "Pow"):
        return first(power) if number(power.inputs[1]) == -0.5 else None
    if quotient := m.made_by(operand, "Div"):
        return m.argument(quotient.inputs[1], "Sqrt") if number(first(quotient)) == 1 else None
    return m.argument(m.argument(operand, "Reciprocal"), "Sqrt")


def _less_reduction(m: Matcher, tensor: Tensor, name: str, axes: list[int]) -> Tensor | None:
    """x, if `tensor` is x less its own reduction over `axes`."""
    difference = m.made_by(tensor, "Sub")
    if difference and m.reduced(difference.inputs[1], name) == (first(difference), axes):
        return first(difference)
    return None


def _affine(m: Matcher, node: Node, result: Tensor) -> _Match | None:
    """A norm's weight, and then its bias."""
    slot = 1 if node.operator.name == "Mul" else 2
    for y, parameter in either_way(node):
        norm = m.made_by(y, fused.NORM.name)
        if (
            norm
            and m.users[y] == 1
            and parameter.constant is not None
            and not any(norm.inputs[slot:])
        ):
            inputs = (*norm.inputs[:slot], parameter, *norm.inputs[slot + 1 :])
            return _Match(fused.NORM, inputs, norm.attributes)
    return None


def _log_softmax(m: Matcher, node: Node, result: Tensor) -> _Match | None:
    """d - log(sum(exp(d))), where d is x less its maximum."""
    total = m.reduced(m.argument(node.inputs[1], "Log"), "ReduceSum")
    if not total or len(total[1]) != 1 or m.argument(total[0], "Exp") is not first(node):
        return None
    x = _less_reduction(m, first(node), "ReduceMax", total[1])
    return _Match(fused.LOG_SOFTMAX, (x,), {"axis": total[1][0]}) if x else None


def _activation(m: Matcher, node: Node, result: Tensor) -> _Match | None:
    """x times a gate that is a function of x, with the factors in any order."""
    coefficient, powers = m.product(result)
    if list(powers.values()) != [1, 1]:
        return None
    a, b = powers
    for x, gate in ((a, b), (b, a)):
        function = _gated(m, gate, x)
        if function and _is_close(coefficient, 1 if function == "silu" else 0.5, x):
            attributes = {"function": function, "rank": m.constant_rank(result, x)}
            return _Match(fused.ACTIVATION, (x,), attributes)
    return None


def _gated(m: Matcher, gate: Tensor, x: Tensor) -> str | None:
    """The activation that is a multiple of x * gate."""
    if m.argument(gate, "Sigmoid") is x:
        return "silu"
    curve, shift = m.plus_number(gate) or (None, 0)
    if shift == 1 and (inner := m.argument(curve, "Erf")):
        return "gelu" if _is_close(m.multiple(inner, x, 1), math.sqrt(0.5), x) else None
    if shift == 1 and (inner := m.argument(curve, "Tanh")):
        return "gelu_tanh" if _is_gelu_cubic(m, inner, x) else None
    return None


def _is_gelu_cubic(m: Matcher, tensor: Tensor, x: Tensor) -> bool:
    """sqrt(2 / pi) (x + 0.044715 x^3), or the same with x taken out of the bracket."""
    coefficient, powers = m.product(tensor)
    taken_out = powers.pop(x, 0)
    if list(powers.values()) != [1] or taken_out not in (0, 1):
        return False
    (bracket,) = powers
    return _is_close(coefficient, math.sqrt(2 / math.pi), x) and any(
        (number(low) == 1 if taken_out else low is x)
        and _is_close(m.multiple(high, x, 3 - taken_out), 0.044715, x)
        for low, high in either_way(m.made_by(bracket, "Add"))
    )


def _is_close(found: float | None, wanted: float, x: Tensor) -> bool:
    """Within the rounding of constants that are stored in x's type."""
    tolerance = {"float32": 2e-6, "float16": 2**-10}.get(x.dtype.name, 2**-7)
    return found is not None and math.isclose(found, wanted, rel_tol=tolerance)


def _attention(m: Matcher, node: Node, result: Tensor) -> _Match | None:
    """softmax(q @ kT, scaled and masked) @ v. Casts between them only raise the precision."""
    weights = m.before_casts(first(node))
    guard = m.made_by(weights, "Where")
    softmax = m.made_by(m.before_casts(guard.inputs[2] or weights) if guard else weights, "Softmax")
    if softmax is None:
        return None
    scores = m.before_casts(first(softmax))
    for masked, added in [(scores, None), *either_way(m.made_by(scores, "Add"))]:
        scaled, condition, filling = _before_filling(m, masked)
        scales: list[tuple[Tensor, int]] = []
        product = m.made_by(_unscaled(m, scaled, scales), "MatMul")
        if product is None or (guard and not _clears_empty_rows(m, guard, softmax, added)):
            continue
        q, k = (_unscaled(m, each, scales) for each in filter(None, product.inputs))
        inputs = (q, k, node.inputs[1], added, condition, *(tensor for tensor, _ in scales))
        attributes = {"powers": [power for _, power in scales], "clears_nan": guard is not None}
        return _Match(fused.ATTENTION, inputs, {**softmax.attributes, **filling, **attributes})
    return None


def _clears_empty_rows(m: Matcher, where: Node, softmax: Node, mask: Tensor | None) -> bool:
    """Whether a Where gives zeros to the queries that see no key, as the fused kernel does."""
    if _plain_number(where.inputs[1]) != 0:
        return False
    if m.argument(first(where), "IsNaN") is where.inputs[2]:
        return True
    return softmax.attributes["axis"] == -1 and any(
        m.reduced(top, "ReduceMax") == (mask, [-1]) and _plain_number(floor) == -math.inf
        for top, floor in either_way(m.made_by(first(where), "Equal"))
    )


def _plain_number(tensor: Tensor | None) -> float | None:
    """A constant of one element whose rank is too low to matter in a broadcast."""
    plain = tensor is not None and tensor.constant is not None and tensor.constant.ndim <= 1
    return number(tensor) if plain else None


def _before_filling(m: Matcher, scores: Tensor) -> tuple[Tensor, Tensor | None, dict[str, Any]]:
    """The scores that a Where masks, its condition, and how it fills."""
    if where := m.made_by(scores, "Where"):
        condition, *sides = filter(None, where.inputs)
        for fills_where, (filler, kept) in ((True, sides), (False, sides[::-1])):
            fill = _plain_number(filler)
            if fill is not None and fill <= _ABSORBING:
                return kept, condition, {"fills_where": fills_where, "fill": fill}
    return scores, None, {"fills_where": False, "fill": 0.0}


def _unscaled(m: Matcher, tensor: Tensor, scales: list[tuple[Tensor, int]]) -> Tensor:
    """What is left of `tensor` once its lone host factors are moved into `scales`."""
    while len(scales) < MOST_STEPS and (node := m.made_by(tensor, "Mul", "Div")):
        terms = list(factors(node))
        for (rest, exponent), (factor, power) in (terms, terms[::-1]):
            if exponent == 1 and not rest.on_host and m.is_lone(factor):
                tensor = rest
                scales.append((factor, power))
                break
        else:
            break
    return tensor


def _linear(m: Matcher, node: Node, result: Tensor) -> _Match | None:
    """A product with a constant, which is then uploaded as `[out, in]`, as `linear` reads best."""
    weight = node.inputs[1]
    if not weight or weight.constant is None or weight.constant.ndim != 2:
        return None
    if node.attributes.get("trans_b"):
        return None
    inputs = (first(node), replace(weight, constant=weight.constant.T), *node.inputs[2:])
    return _Match(fused.LINEAR, inputs, {**node.attributes, "trans_b": 1})


def _dequantized(m: Matcher, tensor: Tensor | None) -> Node | None:
    """Return the DequantizeLinear that makes `tensor` of a constant matrix of 4 or 8 bits."""
    node = m.made_by(tensor, "DequantizeLinear", "com.microsoft.DequantizeLinear")
    if node is None or any(t is None or t.constant is None for t in node.inputs):
        return None
    quants = first(node)
    is_matrix = quants.constant is not None and quants.constant.ndim == 2 and quants.is_weight
    return node if is_matrix and quants.dtype in (np.int8, np.uint8) else None


def _quantized_linear(m: Matcher, node: Node, result: Tensor) -> _Match | None:
    """A product with a dequantised constant reads the quants, and never stores the floats."""
    attributes, weight = dict(node.attributes), node.inputs[1]
    depth_axis = 1 if attributes.pop("trans_b", 0) else 0
    transpose = m.made_by(weight, "Transpose")
    if transpose and transpose.attributes.get("perm", [1, 0]) == [1, 0]:
        weight, depth_axis = first(transpose), 1 - depth_axis
    source = _dequantized(m, weight)
    if source is None:
        return None
    if (source, depth_axis) not in m.packed:
        m.packed[source, depth_axis] = pack_dequantized(
            *(tensor.constant for tensor in filter(None, source.inputs)),
            bits=bits_of(first(source).element),
            depth_axis=depth_axis,
            **source.attributes,
        )
    packed = m.packed[source, depth_axis]
    if packed is None:
        return None
    inputs = (first(node), *node.inputs[2:])
    return _Match(fused.QUANTIZED_LINEAR, inputs, {**attributes, "packed": packed})


def _quantized_lookup(m: Matcher, node: Node, result: Tensor) -> _Match | None:
    """Of a table with one scale, only the rows that are looked up are dequantised."""
    source = _dequantized(m, first(node))
    if source is None or node.attributes["axis"] or None in map(number, source.inputs[1:]):
        return None
    return _Match(fused.QUANTIZED_LOOKUP, (first(source), node.inputs[1], *source.inputs[1:]), {})


_RULES: dict[str, Sequence[Callable[[Matcher, Node, Tensor], _Match | None]]] = {
    "Mul": (_norm, _affine, _activation),
    "Div": (_norm, _activation),
    "Add": (_affine,),
    "Sub": (_log_softmax,),
    "MatMul": (_attention, _linear, _quantized_linear),
    "Gemm": (_linear, _quantized_linear),
    "Gather": (_quantized_lookup,),
}

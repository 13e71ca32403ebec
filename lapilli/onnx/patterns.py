"""Recognising what an exporter spelled out: LayerNorm, RMSNorm, GELU, SiLU and attention.

A match replaces only the last node of its pattern. The others stay if anything else reads them,
and are dropped if not, so a pattern need not be private to be fused.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from lapilli.engine.dtypes import FLOATS
from lapilli.onnx import fused, values
from lapilli.onnx.graph import Graph, Node, Tensor, needed_for
from lapilli.onnx.operators import OPERATORS
from lapilli.onnx.operators.registry import Operator

_MOST_STEPS = 8  # of a product or a chain of casts, so that matching takes linear time
_ABSORBING = -1e30  # a score is lost in rounding when it is added to this


class _Product(NamedTuple):
    """`coefficient` times each tensor to its power."""

    coefficient: float
    powers: dict[Tensor, int]
    rank: int  # the highest among its constants, which broadcasting passes on


def rewrite(graph: Graph) -> None:
    rewriter = _Rewriter(graph)
    graph.nodes = needed_for(graph.outputs.values(), [rewriter.visit(n) for n in graph.nodes])


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._makers: dict[Tensor, Node] = {}
        self._transposes: dict[Tensor, Tensor] = {}
        self._users = Counter(tensor for node in graph.nodes for tensor in node.inputs)
        self._users.update(graph.outputs.values())

    def visit(self, node: Node) -> Node:
        result = node.outputs[0] if node.outputs else None
        if result is not None and not node.on_host and result.dtype in FLOATS:
            rules = {
                "Mul": (self._norm, self._affine, self._activation),
                "Div": (self._norm, self._activation),
                "Add": (self._affine,),
                "MatMul": (self._attention, self._linear),
                "Gemm": (self._linear,),
            }.get(node.operator.name, ())
            node = next(filter(None, (rule(node) for rule in rules)), node)
        self._makers.update(dict.fromkeys(filter(None, node.outputs), node))
        return node

    def _made_by(self, tensor: Tensor | None, *names: str) -> Node | None:
        node = self._makers.get(tensor) if tensor else None
        return node if node and node.operator.name in names else None

    def _sum_with_number(self, tensor: Tensor | None) -> tuple[Tensor, Tensor] | None:
        """`tensor` as something plus a constant of one element."""
        for term, number in _either_way(self._made_by(tensor, "Add")):
            if _number(number) is not None:
                return term, number
        return None

    def _product(self, node: Node) -> _Product:
        """Multiply out the products, quotients and small powers that lead to `node`."""
        coefficient, rank, steps = 1.0, 0, 0
        powers: Counter[Tensor] = Counter()
        pending = list(_factors(node))
        while pending:
            tensor, power = pending.pop()
            number, maker = _number(tensor), self._makers.get(tensor)
            inner = list(_factors(maker)) if maker and steps < _MOST_STEPS else []
            if number is not None and 1e-6 < abs(number) < 1e6 and abs(power) < 4:
                coefficient, rank = coefficient * number**power, max(rank, _rank(tensor))
            elif inner and self._users[tensor] == 1:
                pending += [(factor, exponent * power) for factor, exponent in inner]
                steps += 1
            else:
                powers[tensor] += power
        return _Product(coefficient, dict(powers), rank)

    def _multiple(self, tensor: Tensor, x: Tensor, power: int) -> float | None:
        """c, if `tensor` is c * x ** power. `x` is not taken apart."""
        if tensor is x:
            return 1.0 if power == 1 else None
        maker = self._makers.get(tensor)
        product = self._product(maker) if maker else None
        if product is None or product.powers != {x: power} or product.rank > 1:
            return None
        return product.coefficient

    def _norm(self, node: Node) -> Node | None:
        """x / sqrt(mean(x * x) + eps), which is LayerNorm if x is something less its mean."""
        for x, other in _either_way(node):
            root = self._root_dividing(node, other)
            parts = self._sum_with_number(root)
            mean = parts and self._made_by(parts[0], "ReduceMean")
            axes = mean and _kept_axes(mean)
            if not (parts and mean and axes) or self._multiple(_first(mean), x, 2) != 1:
                continue
            eps = _number(parts[1])
            if eps is None or not 0 <= eps < 1e38:
                continue
            difference = self._made_by(x, "Sub")
            centre = difference and self._made_by(difference.inputs[1], "ReduceMean")
            centred = False
            if difference and centre and _kept_axes(centre) == axes:
                centred = _first(centre) is _first(difference)
                x = _first(difference) if centred else x
            attributes = {"axes": axes, "eps": eps, "rank": _rank(parts[1]), "centred": centred}
            return _as(node, fused.NORM, (x, None, None), attributes)
        return None

    def _root_dividing(self, node: Node, operand: Tensor) -> Tensor | None:
        """s, if the operand's effect in this Mul or Div is to divide by sqrt(s)."""
        if node.operator.name == "Div":
            root = self._made_by(operand, "Sqrt") if operand is node.inputs[1] else None
            return root and _first(root)
        maker = self._made_by(operand, "Pow", "Div", "Reciprocal")
        if maker is None:
            return None
        if maker.operator.name == "Pow":
            return _first(maker) if _number(maker.inputs[1]) == -0.5 else None
        root = self._made_by(maker.inputs[-1], "Sqrt")
        is_inverse = maker.operator.name == "Reciprocal" or _number(maker.inputs[0]) == 1
        return _first(root) if root and is_inverse else None

    def _affine(self, node: Node) -> Node | None:
        """A norm's weight, and then its bias."""
        slot = 1 if node.operator.name == "Mul" else 2
        for y, parameter in _either_way(node):
            norm = self._made_by(y, fused.NORM.name)
            free = norm and self._users[y] == 1 and not any(norm.inputs[slot:])
            if norm and free and parameter.constant is not None:
                inputs = (*norm.inputs[:slot], parameter, *norm.inputs[slot + 1 :])
                return _as(node, fused.NORM, inputs, norm.attributes)
        return None

    def _activation(self, node: Node) -> Node | None:
        """x times a gate that is a function of x, with the factors in any order."""
        product = self._product(node)
        if list(product.powers.values()) != [1, 1]:
            return None
        first, second = product.powers
        for x, gate in ((first, second), (second, first)):
            function, wanted = self._gate(gate, x)
            if function and _is_close(product.coefficient, wanted, x):
                return _as(
                    node, fused.ACTIVATION, (x,), {"function": function, "rank": product.rank}
                )
        return None

    def _gate(self, gate: Tensor, x: Tensor) -> tuple[str | None, float]:
        """The activation that is c * x * gate, and c."""
        if sigmoid := self._made_by(gate, "Sigmoid"):
            return "silu" if _first(sigmoid) is x else None, 1.0
        parts = self._sum_with_number(gate)
        curve = parts and _number(parts[1]) == 1 and self._made_by(parts[0], "Erf", "Tanh")
        if not curve:
            return None, 0.0
        if curve.operator.name == "Erf":
            exact = _is_close(self._multiple(_first(curve), x, 1), math.sqrt(0.5), x)
            return "gelu" if exact else None, 0.5
        return "gelu_tanh" if self._is_gelu_cubic(_first(curve), x) else None, 0.5

    def _is_gelu_cubic(self, tensor: Tensor, x: Tensor) -> bool:
        """sqrt(2 / pi) (x + 0.044715 x^3), or the same with x taken out of the bracket."""
        maker = self._makers.get(tensor)
        product = self._product(maker) if maker else None
        if product is None or not _is_close(product.coefficient, math.sqrt(2 / math.pi), x):
            return False
        taken_out = product.powers.pop(x, 0)
        if list(product.powers.values()) != [1] or taken_out not in (0, 1):
            return False
        return any(
            (_number(low) == 1 if taken_out else low is x)
            and _is_close(self._multiple(high, x, 3 - taken_out), 0.044715, x)
            for low, high in _either_way(self._made_by(*product.powers, "Add"))
        )

    def _attention(self, node: Node) -> Node | None:
        """softmax(q @ kT, scaled and masked) @ v."""
        weights = self._before_casts(_first(node))
        guard = self._made_by(weights, "Where")
        test = guard and self._made_by(guard.inputs[0], "IsNaN")
        if guard and test and _number(guard.inputs[1]) == 0 and _first(test) is guard.inputs[2]:
            weights = self._before_casts(_first(test))
        softmax = self._made_by(weights, "Softmax")
        if softmax is None:
            return None
        scores = self._before_casts(_first(softmax))
        for masked, added in [(scores, None), *_either_way(self._made_by(scores, "Add"))]:
            scaled, condition, masking = self._before_filling(masked)
            factors: list[tuple[Tensor, int]] = []
            product = self._made_by(self._unscaled(scaled, factors), "MatMul")
            if product is None:
                continue
            q, k = (self._unscaled(each, factors) for each in filter(None, product.inputs))
            inputs = (q, k, node.inputs[1], added, condition, *(tensor for tensor, _ in factors))
            attributes = {
                **softmax.attributes,
                **masking,
                "powers": [power for _, power in factors],
                "clears_nan": guard is not None,
            }
            return _as(node, fused.ATTENTION, inputs, attributes)
        return None

    def _before_casts(self, tensor: Tensor) -> Tensor:
        """Casts around a softmax only raise its precision, and the fused kernel has float32."""
        for _ in range(_MOST_STEPS):
            cast = self._made_by(tensor, "Cast", "CastLike")
            if cast is None or _first(cast).dtype not in FLOATS:
                break
            tensor = _first(cast)
        return tensor

    def _before_filling(self, scores: Tensor) -> tuple[Tensor, Tensor | None, dict[str, Any]]:
        """The scores that a Where masks, its condition, and how it fills."""
        if where := self._made_by(scores, "Where"):
            condition, *sides = filter(None, where.inputs)
            for fills_where, (filler, kept) in ((True, sides), (False, sides[::-1])):
                fill = _number(filler)
                if fill is not None and fill <= _ABSORBING and _rank(filler) <= 1:
                    return kept, condition, {"fills_where": fills_where, "fill": fill}
        return scores, None, {"fills_where": False, "fill": 0.0}

    def _unscaled(self, tensor: Tensor, factors: list[tuple[Tensor, int]]) -> Tensor:
        """What is left of `tensor` once its lone host factors are moved into `factors`."""
        while len(factors) < fused.MOST_FACTORS and (node := self._made_by(tensor, "Mul", "Div")):
            terms = list(_factors(node))
            found = [
                (rest, (factor, power))
                for (rest, exponent), (factor, power) in (terms, terms[::-1])
                if exponent == 1 and not rest.on_host and self._is_lone(factor)
            ]
            if not found:
                break
            tensor = found[0][0]
            factors.append(found[0][1])
        return tensor

    def _is_lone(self, tensor: Tensor) -> bool:
        """Whether a host value has one element, whatever the shapes."""
        for _ in range(_MOST_STEPS):
            if tensor.constant is not None or not tensor.on_host:
                break
            node = self._made_by(tensor, "Sqrt", "Cast", "CastLike", "Reciprocal", "Div", "Pow")
            if node is None:
                return self._is_one_size(tensor)
            unknown = [t for t in filter(None, node.inputs) if _number(t) is None]
            if len(unknown) != 1:
                return False
            tensor = unknown[0]
        return _number(tensor) is not None

    def _is_one_size(self, tensor: Tensor) -> bool:
        """One entry of a shape, as exporters take it to work out 1 / sqrt(width)."""
        node = self._made_by(tensor, "Gather", "Slice", "Shape")
        if node is None:
            return False
        if node.operator.name == "Shape":
            start, end = node.attributes.get("start", 0), node.attributes.get("end")
        elif not self._made_by(_first(node), "Shape"):
            return False
        elif node.operator.name == "Gather":
            return _number(node.inputs[1]) is not None
        else:
            start, end = (_number(bound) for bound in (*node.inputs, None, None)[1:3])
            if len(node.inputs) > 4 and _number(node.inputs[4]) != 1:
                return False
        return start is not None and (start == -1 or end == start + 1)

    def _linear(self, node: Node) -> Node | None:
        """A product with a constant, which is uploaded as `[out, in]`: how `linear` reads it best."""
        weight = node.inputs[1]
        if not weight or weight.constant is None or weight.constant.ndim != 2:
            return None
        if node.attributes.get("trans_b"):
            return None
        if weight not in self._transposes:
            self._transposes[weight] = replace(weight, constant=weight.constant.T)
        inputs = (node.inputs[0], self._transposes[weight], *node.inputs[2:])
        return _as(node, OPERATORS["Gemm"], inputs, {**node.attributes, "trans_b": 1})


def _as(
    node: Node, operator: Operator, inputs: tuple[Tensor | None, ...], attributes: dict[str, Any]
) -> Node:
    return replace(node, operator=operator, inputs=inputs, attributes=attributes)


def _first(node: Node) -> Tensor:
    assert node.inputs[0] is not None
    return node.inputs[0]


def _either_way(node: Node | None) -> list[tuple[Tensor, Tensor]]:
    if node is None:
        return []
    a, b = filter(None, node.inputs)
    return [(a, b), (b, a)]


def _number(tensor: Tensor | None) -> float | None:
    if tensor is None or tensor.constant is None or tensor.constant.size != 1:
        return None
    return float(values.number(tensor.constant, tensor.name))


def _rank(tensor: Tensor) -> int:
    return 0 if tensor.constant is None else tensor.constant.ndim


def _is_close(found: float | None, wanted: float, x: Tensor) -> bool:
    """Within the rounding of constants that are stored in x's type."""
    tolerance = {"float32": 2e-6, "float16": 2**-10}.get(x.dtype.name, 2**-7)
    return found is not None and math.isclose(found, wanted, rel_tol=tolerance)


def _factors(node: Node) -> Iterator[tuple[Tensor, int]]:
    name = node.operator.name
    if name in ("Mul", "Div"):
        yield from zip(filter(None, node.inputs), (1, 1 if name == "Mul" else -1), strict=True)
    elif name == "Pow" and (exponent := _number(node.inputs[1])) in (2, 3):
        yield _first(node), int(exponent or 0)


def _kept_axes(mean: Node) -> list[int] | None:
    """The axes of a ReduceMean that keeps them, if they are given and constant."""
    axes = mean.attributes.get("axes")
    if len(mean.inputs) > 1 and mean.inputs[1] is not None:
        axes = mean.inputs[1].constant
    if axes is None or not mean.attributes["keepdims"]:
        return None
    return sorted(values.integers(axes))

"""Questions that patterns ask of a graph: what made a tensor, and what it is a product of."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from lapilli.engine.dtypes import FLOATS
from lapilli.frontend import values
from lapilli.onnx.graph import Graph, Node, Tensor

MOST_STEPS = 8  # back from any one node, so that matching takes linear time


class Product(NamedTuple):
    """`coefficient` times each tensor to its power."""

    coefficient: float
    powers: dict[Tensor, int]


class Matcher:
    """Knows the nodes that it has been shown. None, for no match, passes through every method."""

    def __init__(self, graph: Graph) -> None:
        self._makers: dict[Tensor, Node] = {}
        self.users = Counter(tensor for node in graph.nodes for tensor in node.inputs)
        self.users.update(graph.outputs.values())
        self.packed: dict[tuple[Node, int], Any] = {}  # so that products share a quantised weight

    def show(self, node: Node) -> None:
        self._makers.update(dict.fromkeys(filter(None, node.outputs), node))

    def made_by(self, tensor: Tensor | None, *names: str) -> Node | None:
        node = self._makers.get(tensor) if tensor else None
        return node if node and node.operator.name in names else None

    def argument(self, tensor: Tensor | None, name: str) -> Tensor | None:
        """x, if `tensor` is name(x)."""
        node = self.made_by(tensor, name)
        return first(node) if node else None

    def reduced(self, tensor: Tensor | None, name: str) -> tuple[Tensor, list[int]] | None:
        """The input and the axes of a reduction that keeps its axes, if those are constant."""
        node = self.made_by(tensor, name)
        if node is None or not node.attributes["keepdims"]:
            return None
        given = node.inputs[1] if len(node.inputs) > 1 else None
        axes = given.constant if given else node.attributes.get("axes")
        found = [] if axes is None else sorted(values.integers(axes))
        return (first(node), found) if found else None

    def plus_number(self, tensor: Tensor | None) -> tuple[Tensor, float] | None:
        """`tensor` as something plus a constant of one element."""
        for term, other in either_way(self.made_by(tensor, "Add")):
            if (value := number(other)) is not None:
                return term, value
        return None

    def product(self, tensor: Tensor) -> Product:
        """Multiply out the products, quotients and small powers that lead only to `tensor`."""
        coefficient, steps = 1.0, 0
        powers: Counter[Tensor] = Counter()
        pending = [(tensor, 1)]
        while pending:
            part, power = pending.pop()
            value, inner = number(part), list(factors(self._makers.get(part)))
            if value is not None and 1e-6 < abs(value) < 1e6 and abs(power) < 4:
                coefficient *= value**power
            elif inner and steps < MOST_STEPS and (part is tensor or self.users[part] == 1):
                pending += [(factor, exponent * power) for factor, exponent in inner]
                steps += 1
            else:
                powers[part] += power
        return Product(coefficient, dict(powers))

    def multiple(self, tensor: Tensor, x: Tensor, power: int) -> float | None:
        """c, if `tensor` is c * x ** power."""
        product = Product(1.0, {x: 1}) if tensor is x else self.product(tensor)
        return product.coefficient if product.powers == {x: power} else None

    def constant_rank(self, result: Tensor, x: Tensor) -> int:
        """The highest rank among the constants of a matched pattern from `x` to `result`."""
        if result is x:
            return 0
        if result.constant is not None:
            return int(result.constant.ndim)
        operands = self._makers[result].operands(on_host=False)
        return max(self.constant_rank(operand, x) for operand in operands)

    def before_casts(self, tensor: Tensor) -> Tensor:
        """`tensor` before any casts from one float type to another."""
        for _ in range(MOST_STEPS):
            cast = self.made_by(tensor, "Cast", "CastLike")
            if cast is None or first(cast).dtype not in FLOATS:
                break
            tensor = first(cast)
        return tensor

    def is_lone(self, tensor: Tensor) -> bool:
        """Whether a tensor is on the host and has one element, whatever the shapes."""
        for _ in range(MOST_STEPS):
            if tensor.constant is not None or not tensor.on_host:
                break
            node = self.made_by(tensor, "Sqrt", "Cast", "CastLike", "Reciprocal", "Div", "Pow")
            if node is None:
                return self._is_one_size(tensor)
            unknown = [each for each in filter(None, node.inputs) if number(each) is None]
            if len(unknown) != 1:
                return False
            (tensor,) = unknown
        return number(tensor) is not None

    def _is_one_size(self, tensor: Tensor) -> bool:
        """One entry of a shape, as exporters take it to work out 1 / sqrt(width)."""
        if shape := self.made_by(tensor, "Shape"):
            start, end = shape.attributes.get("start", 0), shape.attributes.get("end")
            return bool(start == -1 or end == start + 1)
        node = self.made_by(tensor, "Gather", "Slice")
        if node is None or not self.made_by(first(node), "Shape"):
            return False
        start, end, _, step = map(number, (*node.inputs, None, None, None, None)[1:5])
        if start is None or (len(node.inputs) > 4 and step != 1):
            return False
        return node.operator.name == "Gather" or start == -1 or end == start + 1


def first(node: Node) -> Tensor:
    assert node.inputs[0] is not None
    return node.inputs[0]


def either_way(node: Node | None) -> list[tuple[Tensor, Tensor]]:
    """The two inputs of a node, in both orders."""
    if node is None:
        return []
    a, b = filter(None, node.inputs)
    return [(a, b), (b, a)]


def number(tensor: Tensor | None) -> float | None:
    if tensor is None or tensor.constant is None or tensor.constant.size != 1:
        return None
    return float(values.number(tensor.constant, tensor.name))


def factors(node: Node | None) -> Iterator[tuple[Tensor, int]]:
    """Tensors and their powers, if the node is their product."""
    if node is None:
        return
    name = node.operator.name
    if name in ("Mul", "Div"):
        yield from zip(filter(None, node.inputs), (1, 1 if name == "Mul" else -1), strict=True)
    elif name == "Pow" and (exponent := number(node.inputs[1])) in (2, 3):
        yield first(node), int(exponent or 0)

"""Reading an ATen graph into the front ends' nodes, and deciding where each of them runs."""

import operator
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg
from torch.utils import _pytree

from lapilli import Matrix
from lapilli.frontend import graph
from lapilli.frontend.graph import Call, Refusals, needed_for
from lapilli.frontend.values import INT64
from lapilli.torch import origins, tensors
from lapilli.torch.aten.rules import Rule, arguments_of, keywords_of, rule_for

WHERE = torch.ops.aten.where.self
_ITEM = torch.ops.aten._local_scalar_dense.default
_NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)
_CAST = "(cast it with .float())"


@dataclass(eq=False)
class Value(graph.Value):
    traced: Any = None  # what tracing knows of it: a tensor with no elements, or a number
    readers: list["Node"] = field(default_factory=list)  # of its elements, and not just its shape
    is_selected: bool = False  # Its int64 elements only reach a `where`, which may discard any.

    def __post_init__(self) -> None:
        self.dtype = tensors.NUMPY_TYPES.get(getattr(self.traced, "dtype", None))

    @property
    def is_double(self) -> bool:
        return isinstance(self.traced, Tensor) and self.traced.dtype == torch.float64


@dataclass(eq=False)
class Node(graph.Node):
    """An ATen call, whose nested arguments are flattened into `inputs`.

    If the op has several results, the `getitem`s that pick them are its outputs.
    """

    operator: Rule
    inputs: tuple[Value, ...]
    outputs: tuple[Value | None, ...]
    _: KW_ONLY
    origin: fx.Node
    arguments: list[Any]  # They and the `attributes` have an FX node in the place of each input.
    positions: list[int | None]  # of each input among the arguments; None in a keyword
    module: str
    source: tuple[str, int] | None  # the model's file and line
    refusal: str | None = None  # why the device cannot run it
    has_shadows: bool = False  # It computes doubles, whose precision is checked.

    def __str__(self) -> str:
        return f"{self.name} in {self.place}"

    @property
    def place(self) -> str:
        return self.module or ":".join(map(str, self.source or ["the model"]))

    @property
    def touches_double(self) -> bool:
        traced = _tensors_in([self.origin, *self.origin.all_input_nodes])
        return any(tensor.dtype == torch.float64 for tensor in traced)

    def has_tag(self, tag: torch.Tag) -> bool:
        return tag in getattr(self.origin.target, "tags", ())

    def position(self, slot: int) -> int | None:
        return self.positions[slot]

    def bind(self, operands: Sequence[Any]) -> Any:
        """Return the arguments and the keywords, with an operand in the place of each input."""
        remaining = iter(operands)
        return map_arg((self.arguments, self.attributes), lambda _: next(remaining))

    def apply(self, operands: Sequence[Any], call: Call | None) -> Sequence[Any]:
        arguments, keywords = self.bind(operands)
        return self.apply_bound(arguments, keywords, call)

    def apply_bound(self, arguments: Any, keywords: Any, call: Call | None) -> Sequence[Any]:
        extra = {"call": call} if call and "call" in self.operator.parameters else {}
        results = self.operator.lower(*arguments, **keywords, **extra)
        results = results[: len(self.outputs)] if _is_unpacked(self.origin) else [results]
        return [_with_rank(*pair) for pair in zip(results, self.outputs, strict=True)]


class Graph:
    """A forward or a backward graph. Outputs from `saved_from` on are for the backward one alone.

    `double_inputs` names the model's float64 inputs. With `fallback`, PyTorch computes all doubles.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        saved_from: int | None,
        *,
        backward: bool,
        double_inputs: Collection[str],
        fallback: bool,
    ) -> None:
        self.backward, self._fallback = backward, fallback
        self.values: dict[fx.Node, Value] = {}
        by_key: dict[Any, Value] = {}  # Two `getitem`s may pick the same result.
        for node in module.graph.nodes:
            key = node.args if _is_picked(node) else node
            self.values[node] = by_key.setdefault(key, Value(node.name, _traced(node)))
            if node.op == "get_attr":
                self.values[node].constant = operator.attrgetter(node.target)(module)
        placeholders = module.graph.find_nodes(op="placeholder")
        self.inputs = [self.values[node] for node in placeholders]
        self.outputs: list[Any] = list(module.graph.output_node().args[0])
        self.saves = saved_from is not None
        self.saved_from = len(self.outputs) if saved_from is None else saved_from

        # An output that shares memory with another or with an input is made as a view on the host.
        returned = [node for node in self.outputs[: self.saved_from] if isinstance(node, fx.Node)]
        sharing = Counter(map(base_of, [*set(returned), *placeholders]))
        self.views = {node for node in returned if _is_view(node) and sharing[base_of(node)] > 1}
        self.wanted = [value for node in self.outputs for value in self._needed_by(node)]

        calls = (n for n in module.graph.nodes if n.op == "call_function" and not _is_picked(n))
        nodes = needed_for(self.wanted, [self._read(node) for node in calls])
        # PyTorch computes these exactly, on the host, before each call.
        folded = _constant_doubles(self.inputs, nodes)
        self.folded = [self._external(node.origin) for node in nodes if node in folded]
        self.folded_values = {value for node in self.folded for value in node.outputs}
        self.nodes = [node for node in nodes if node not in folded]

        self.refusals = Refusals("the backward graph" if backward else "the model")
        if not fallback:
            self._refuse_doubles(double_inputs, returned)
        for node in self.nodes:
            if node.refusal is not None:
                self.refusals.add(f"{node.name} {node.refusal}".strip(), node.place)
        self.draws = any(node.operator.draws for node in self.nodes)
        self.weights = self._classify({v for node in returned for v in self._needed_by(node)})

    def _needed_by(self, output: Any) -> Iterator[Value]:
        """Yield what must be computed to give an output: itself, or what its view is made of."""
        if not isinstance(output, fx.Node):
            return
        while output in self.views:
            yield from (self.values[node] for node in output.all_input_nodes[1:])
            output = output.args[0]
            if _is_view(output):
                self.views.add(output)
        yield self.values[output]

    def _read(self, call: fx.Node) -> Node:
        rule, operands = rule_for(call.target), (call, *call.all_input_nodes)
        if rule is None and all(isinstance(_traced(each), _NUMBERS) for each in operands):
            return replace(self._node(call, None), on_host=True)
        if call.target in (_ITEM, operator.getitem):
            return self._external(call)
        refusal = _foreign(call, self._fallback) or ("" if rule is None else rule.refusal(call))
        if rule is None or refusal is not None:
            return replace(self._external(call), refusal=refusal)
        node = self._node(call, rule)
        node.has_dynamic_size = rule.has_dynamic_size(call)
        node.has_shadows = node.touches_double and not (
            self.backward or rule.draws or node.has_dynamic_size
        )
        if isinstance(result := _traced(call), Tensor) and _is_empty(result):
            node.operator, node.has_shadows = _EMPTY, False
        elif rule.overflows and all(t.dtype == torch.bool for t in _tensors_in(operands[1:])):
            node.operator = replace(rule, overflows=False)
        return node

    def _external(self, call: fx.Node) -> Node:
        return replace(self._node(call, None), external=True, has_dynamic_size=True)

    def _node(self, call: fx.Node, rule: Rule | None) -> Node:
        """Make a node that calls a rule, or without one the FX node's own function."""
        arguments = list(call.args) if rule is None else arguments_of(call)
        keywords = dict(call.kwargs) if rule is None else keywords_of(call)
        inputs: list[fx.Node] = []
        positions: list[int | None] = []
        for position, argument in (*enumerate(arguments), (None, keywords)):
            map_arg(argument, inputs.append)
            positions += [position] * (len(inputs) - len(positions))
        op = getattr(call.target, "overloadpacket", None)
        name = str(op or getattr(call.target, "__name__", call.target)).replace("lapilli.", "aten.")
        module = origins.module_of(call)
        return Node(
            name,
            rule or Rule(name, call.target),
            tuple(self.values[each] for each in inputs),
            self._outputs_of(call),
            keywords,
            scope=f"backward/{module}".rstrip("/") if self.backward else module,
            has_effect=call.is_impure(False),
            origin=call,
            arguments=arguments,
            positions=positions,
            module=module,
            source=origins.source_of(call),
        )

    def _outputs_of(self, call: fx.Node) -> tuple[Value | None, ...]:
        if not _is_unpacked(call):
            return (self.values[call],)
        picked = {user.args[1]: self.values[user] for user in call.users}
        if 0 not in picked and isinstance(first := _traced(call)[0], Tensor):
            picked[0] = Value(call.name, first)  # The call's `dtype` is taken from it.
        return tuple(map(picked.get, range(max(picked, default=0) + 1)))

    def _refuse_doubles(self, inputs: Collection[str], outputs: Collection[fx.Node]) -> None:
        for name in inputs:
            self.refusals.add(f"float64 that enters the graph {_CAST}", name)
        for output in outputs:
            value = self.values[output]
            is_number = value in self.folded_values and value.is_double and not value.traced.ndim
            # Dynamo returns a Python float as a tensor.
            if value.is_double and output.op != "placeholder" and not is_number:
                maker = self._node(output.args[0] if _is_picked(output) else output, None)
                self.refusals.add(f"float64 that leaves the graph {_CAST}", str(maker))

    def _classify(self, returned: Collection[Value]) -> set[Value]:
        """Set `readers` and `is_selected`, and return the inputs that only serve as weights."""
        not_weights: set[Value] = set()
        for node in reversed(self.nodes):
            outputs, rule = list(filter(None, node.outputs)), node.operator
            for value in outputs:
                if value.readers and value.dtype == INT64 and value not in self.wanted:
                    value.is_selected = all(map(_may_discard, value.readers))
            if rule.reads_shape:
                continue
            is_weight_view = not any(v in returned or v in not_weights for v in outputs)
            for value, position in zip(node.inputs, node.positions, strict=True):
                value.readers.append(node)
                if not (is_weight_view if rule.rearranges else position in rule.weights):
                    not_weights.add(value)
        return set(self.inputs) - not_weights


def _may_discard(reader: Node) -> bool:
    passes_on = reader.has_tag(torch.Tag.pointwise) and all(
        value and value.is_selected for value in reader.outputs
    )
    return passes_on or reader.origin.target is WHERE


def _constant_doubles(inputs: Sequence[Value], nodes: Sequence[Node]) -> set[Node]:
    """Find the float64 arithmetic on numbers and constants alone, with all that it needs."""
    constant: set[Value | None] = {
        value
        for value in inputs
        if isinstance(value.traced, _NUMBERS) or (value.is_double and not value.traced.ndim)
    }
    candidates = []
    for node in nodes:
        is_known = all(value in constant or value.constant is not None for value in node.inputs)
        if is_known and not node.has_tag(torch.Tag.nondeterministic_seeded):
            constant.update(node.outputs)
            candidates.append(node)
    doubles = {node for node in candidates if node.touches_double}
    operands = [value for node in doubles for value in node.inputs]
    return doubles.union(needed_for(operands, [n for n in candidates if not n.has_effect]))


def _traced(node: fx.Node) -> Any:
    return node.meta.get("val")


def _tensors_in(nodes: Sequence[fx.Node]) -> list[Tensor]:
    return [t for t in _pytree.tree_leaves([*map(_traced, nodes)]) if isinstance(t, Tensor)]


def _is_unpacked(node: fx.Node) -> bool:
    return isinstance(_traced(node), list | tuple) and node.target is not operator.getitem


def _is_picked(node: fx.Node) -> bool:
    return node.target is operator.getitem and _is_unpacked(node.args[0])


def _is_view(node: fx.Node) -> bool:
    return _is_view(node.args[0]) if _is_picked(node) else getattr(node.target, "is_view", False)


def base_of(node: fx.Node) -> fx.Node:
    """Return the node whose memory a view shares, or the node itself if it is no view."""
    while _is_view(node):
        node = node.args[0]
    return node


def _is_empty(tensor: Tensor) -> bool:
    return all(isinstance(size, int) for size in tensor.shape) and 0 in tensor.shape


def _empty_result(*arguments: Any, call: Call, **keywords: Any) -> Any:
    return call.engine.zeros(tuple(call.node.outputs[0].traced.shape), call.dtype)


_EMPTY = Rule("an empty result", _empty_result, reads_shape=True, rearranges=True)


def _with_rank(result: Any, output: Value | None) -> Any:
    """Undo the axis that an op `along` one has given to a tensor of rank 0."""
    is_scalar = output is not None and isinstance(output.traced, Tensor) and not output.traced.ndim
    return result.reshape(()) if is_scalar and isinstance(result, Matrix) else result


def _foreign(call: fx.Node, fallback: bool) -> str | None:
    """Say which of a call's tensors the device cannot hold, in words to follow the op's name."""
    traced = _tensors_in([call, *call.all_input_nodes])
    if fallback and any(tensor.dtype == torch.float64 for tensor in traced):
        return "of float64"
    for tensor in traced:
        if tensor.dtype not in tensors.NUMPY_TYPES:
            return f"of {str(tensor.dtype).removeprefix('torch.')}"
        if tensor.layout != torch.strided:
            return f"of {tensor.layout}"
        if tensor.device.type != "cpu":
            return f"on {tensor.device} (keep the model and its inputs on the CPU)"
    return None

"""One pass over some steps, which records their ops and gives each result its type."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.engine.dtypes import BOOL, FLOAT32, FLOATS
from lapilli.frontend import wide
from lapilli.frontend.values import cast
from lapilli.torch import doubles, origins, rounding, tensors
from lapilli.torch.aten import Call, Rule
from lapilli.torch.graph import WHERE, Graph, Step
from lapilli.torch.nodes import traced, traced_tensors

Check = tuple[type[Exception], str]  # what to raise if its flag is set


class Walk:
    def __init__(self, graph: Graph, engine: lp.Engine, known: Mapping[Node, Any], at: str) -> None:
        self.known = dict(known)
        self._graph, self._engine, self._at = graph, engine, at
        self._checks: list[Check] = []
        self._flags: list[Matrix] = []
        # Where a result has left int32, and in which step, while a `where` may yet discard it.
        self._overflowed: dict[Node, tuple[Matrix, Step]] = {}
        self._shadows = rounding.Shadows()

    def run(
        self, steps: Sequence[Step], gives: Sequence[Node]
    ) -> tuple[list[Check], Matrix | None]:
        """Record the steps. Give the checks that only values can decide, and a flag for each."""
        later = self._graph.steps.keys() - {step.node for step in steps}
        leaving = {node for node in gives if not later.isdisjoint(node.users)}
        for step in steps:
            node, result = step.node, self._result(step)
            self.known[node] = result
            if node.target is operator.getitem:
                self._require_precision(step, self._shadows.pick(node, result))
            if node in leaving:
                self._require_precision(step, self._shadows.leave(node, result))
        for wrong, origin in filter(None, map(self._overflowed.get, gives)):
            self._require(origin, wrong, lp.LimitError, wide.OVERFLOW)
        return self._checks, ops.concat(self._flags) if self._flags else None

    def value(self, node: Node) -> Any:
        if node not in self.known:  # a constant
            constant = operator.attrgetter(node.target)(self._graph.module)
            self.known[node] = tensors.upload(self._engine, constant, "a constant")
        return self.known[node]

    def _result(self, step: Step) -> Any:
        node, rule = step.node, step.rule
        if rule is None:
            return node.target(*map_arg(node.args, self.value), **map_arg(node.kwargs, self.value))
        path = ".".join(filter(None, (self._at, step.module)))
        scope = "/".join(filter(None, ("backward" * self._graph.backward, path)))
        record = functools.partial(self._record, step, rule)
        try:
            if not scope:
                return origins.caller_at(step.source)(record)
            with self._engine.scope(scope):
                return origins.caller_at(step.source)(record)
        except lp.LapilliError as error:
            raise type(error)(f"{step}: {error}").with_traceback(error.__traceback__) from None

    def _record(self, step: Step, rule: Rule) -> Any:
        node, expected = step.node, traced(step.node)
        if isinstance(expected, Tensor) and _is_empty(expected):
            return self._engine.zeros(tuple(expected.shape), tensors.held_as(expected.dtype))
        arguments = [
            map_arg(given, functools.partial(self._operand, rule, slot))
            for slot, given in enumerate(rule.arguments(node))
        ]
        keywords = map_arg(rule.keywords(node), functools.partial(self._operand, rule, None))
        first = next(iter(traced_tensors([node])), None)
        dtype = FLOAT32 if first is None else tensors.held_as(first.dtype)
        call = Call(self._engine, dtype, node, functools.partial(self._require, step))
        result = rule.apply(call, arguments, keywords)
        if first is None:
            return result
        if isinstance(expected, Tensor) and not rule.shape_only:
            watched = rule.overflows and expected.dtype == torch.int64
            wrong = _overflow(node, rule, call, arguments, keywords, result) if watched else None
            self._track_overflow(step, wrong)
        result = _typed(result, expected, rule)
        if doubles.touches(node) and not (self._graph.backward or rule.draws or step.waits):
            unchecked = call._replace(require=lambda *_: None)

            def again(operands: Sequence[Any]) -> Any:
                return _typed(rule.apply(unchecked, operands, keywords), expected, rule)

            self._require_precision(
                step, self._shadows.follow(node, rule, arguments, result, again)
            )
        return result

    def _operand(self, rule: Rule, slot: int | None, node: Node) -> Any:
        value = self.value(node)
        if not isinstance(value, Matrix):
            return value
        if not rule.moves and slot not in rule.weights:
            value = cast(value, tensors.held_as(traced(node).dtype))
        return value[None] if rule.along and not value.ndim else value

    def _require(self, step: Step, wrong: Matrix, kind: type[Exception], why: str) -> None:
        if wrong.size:
            self._checks.append((kind, f"{step}: {why}"))
            self._flags.append(wrong.any().reshape(1))

    def _track_overflow(self, step: Step, own: Matrix | None) -> None:
        """An element that has left int32 is an error, unless a `where` discards it."""
        node = step.node
        inherited = {n: self._overflowed[n] for n in node.all_input_nodes if n in self._overflowed}
        masks = [mask for mask, _ in inherited.values()]
        if inherited and node.target is WHERE:
            sides = [inherited[n][0] if n in inherited else False for n in node.args[1:]]
            masks = [ops.where(self.value(node.args[0]), *sides)]
        if own is not None:
            masks.append(own)
        if not masks:
            return
        wrong = functools.reduce(ops.logical_or, masks)
        origin = next((origin for _, origin in inherited.values()), step)
        if node in self._graph.selected:
            self._overflowed[node] = wrong, origin
        else:
            self._require(origin, wrong, lp.LimitError, wide.OVERFLOW)

    def _require_precision(self, step: Step, masks: Sequence[Matrix]) -> None:
        for wrong in masks:
            self._require(step, wrong, lp.LimitError, rounding.TOO_COARSE)


def _overflow(
    node: Node, rule: Rule, call: Call, arguments: Any, keywords: Any, result: Matrix
) -> Matrix | None:
    """Give the places where an int64 result has left int32, or None if it cannot have."""
    if all(t.dtype == torch.bool for t in traced_tensors(node.all_input_nodes)):
        return None
    if result.dtype in FLOATS:
        return wide.leaves_int32(result) | ops.isnan(result)
    if rule.converts or result.dtype == BOOL:
        return None
    floats = [
        given if slot in rule.indices else map_aggregate(given, _as_float)
        for slot, given in enumerate(arguments)
    ]
    again = call._replace(dtype=FLOAT32, require=lambda *_: None)
    return wide.has_wrapped(result, rule.apply(again, floats, keywords))


def raise_failed(checks: Sequence[Check], flags: Matrix | None) -> None:
    for (kind, message), failed in zip(
        checks, [] if flags is None else flags.tolist(), strict=True
    ):
        if failed:
            raise kind(message)


def _as_float(value: Any) -> Any:
    return cast(value, FLOAT32) if isinstance(value, Matrix) else value


def _is_empty(tensor: Tensor) -> bool:
    return all(isinstance(size, int) for size in tensor.shape) and 0 in tensor.shape


def _typed(result: Any, expected: Any, rule: Rule) -> Any:
    """Give a result, or each of several, the shape and the type that tracing found."""
    if isinstance(expected, list | tuple):
        return [_typed(each, like, rule) for each, like in zip(result, expected, strict=True)]
    if result is None or not isinstance(expected, Tensor):
        return result
    if result.ndim and not expected.ndim:
        result = result.reshape(())
    if rule.moves:  # a weight stays as narrow as it is stored
        return result
    dtype = tensors.NUMPY_TYPES[expected.dtype]
    result = cast(result, wide.on_device(dtype))
    return wide.wrapped(result, dtype) if dtype.kind in "iu" and dtype.itemsize < 4 else result

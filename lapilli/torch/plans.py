"""A graph's captured programs. Layers of one class share a graph, so each has a plan of its own."""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

import lapilli as lp
from lapilli import Matrix
from lapilli.frontend.stages import Stage, stages
from lapilli.torch.graph import Graph, Step
from lapilli.torch.residents import Resident
from lapilli.torch.walk import Walk

Plan = list[tuple[Stage[Step], Callable[..., Any]]]


@dataclass(eq=False)
class _Entry:
    """The plan for one set of parameters. It holds weights' matrices, so it goes when they do."""

    parameters: list[weakref.ref[Resident]]
    buffers: dict[Node, weakref.ref[Resident]] = field(default_factory=dict)
    plan: Plan | None = None


class Plans:
    """Captured programs close over parameters, and over the buffers that serve as weights.

    Any other buffer is an argument, which costs a copy on the device in each call, but lets the
    model bind a new tensor to it. So is a buffer that has been seen with two tensors.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._entries: dict[Hashable, _Entry] = {}
        self._rebound: set[Node] = set()

    def get(
        self, engine: lp.Engine, residents: Mapping[Node, Resident], parameters: Collection[Node]
    ) -> Plan:
        key = (engine, *((node, id(residents[node])) for node in parameters))
        entry = self._entries.get(key)
        if entry is None:
            forget = functools.partial(_forget, weakref.ref(self), key)
            entry = _Entry([weakref.ref(residents[node], forget) for node in parameters])
            self._entries[key] = entry
        # Another thread may replace these two at any time, so they are read together.
        plan, buffers = entry.plan, entry.buffers
        rebound = {node for node, held in buffers.items() if held() is not residents.get(node)}
        if plan is not None and not rebound:
            return plan
        self._rebound |= rebound
        as_weights = (residents.keys() & self._graph.weights) - self._rebound - set(parameters)
        plan = self._plan(engine, {n: residents[n].matrix for n in (*parameters, *as_weights)})
        release = functools.partial(_release, weakref.ref(entry))
        buffers = {node: weakref.ref(residents[node], release) for node in as_weights}
        entry.plan, entry.buffers = plan, buffers
        return plan

    def forget(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    def _plan(self, engine: lp.Engine, closed_over: Mapping[Node, Matrix]) -> Plan:
        graph = self._graph
        inputs = [node for node in (*graph.inputs, *graph.folded) if node not in closed_over]
        return [
            (stage, lp.capture(functools.partial(_walk, graph, engine, closed_over, stage)))
            for stage in stages(list(graph.steps.values()), inputs, graph.wanted)
        ]


def _forget(plans: weakref.ref[Plans], key: Hashable, _: object) -> None:
    if owner := plans():
        owner.forget(key)


def _release(entry: weakref.ref[_Entry], _: object) -> None:
    if owner := entry():
        owner.plan = None


def _walk(
    graph: Graph,
    engine: lp.Engine,
    closed_over: Mapping[Node, Matrix],
    stage: Stage[Step],
    at: str,
    taken: Sequence[Any],
) -> Any:
    walk = Walk(graph, engine, {**closed_over, **dict(zip(stage.takes, taken, strict=True))}, at)
    checks, flags = walk.run(stage.nodes, stage.gives)
    return [walk.known[node] for node in stage.gives], checks, flags

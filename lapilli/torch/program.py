"""Running a graph: tensors in, a captured program for each of its stages, and tensors out."""

import functools
import operator
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

import lapilli as lp
from lapilli import Matrix
from lapilli.engine.engine import core_of
from lapilli.frontend.stages import Stage, stages
from lapilli.torch import origins, residents, saved, tensors
from lapilli.torch.graph import Graph, Step, traced
from lapilli.torch.options import Options
from lapilli.torch.walk import Walk, raise_failed

_Plan = list[tuple[Stage[Step], Callable[..., Any]]]


class Program:
    """What AOT Autograd calls. Layers of one class share a graph, each with its own weights."""

    def __init__(self, graph: Graph, lasting: Collection[int], options: Options) -> None:
        self._graph, self._options = graph, options
        used = {node for step in graph.steps.values() if not step.in_pytorch for node in step.reads}
        self._uploaded = [node for node in graph.inputs if node in used]
        self._lasting = {graph.inputs[index] for index in lasting}
        self._plans: dict[Hashable, _Plan] = {}
        self._warned = False
        self._boxed_call = True  # tells AOT Autograd to give the arguments as one list

    def __call__(self, arguments: list[Any]) -> list[Any]:
        self._object()
        graph, engine = self._graph, self._options.engine or lp.default_engine()
        values = _Values(graph, engine, dict(zip(graph.inputs, arguments, strict=True)))
        arguments.clear()
        weights = self._weights(values.on_host, engine)
        values.on_device |= {node: weight.matrix for node, weight in weights.items()}
        at = "" if graph.backward else origins.running_module()
        # So that `torch.manual_seed` repeats a run.
        seed = int(torch.randint(2**62, (), device="cpu")) if graph.draws else None
        with nullcontext() if seed is None else core_of(engine).seeded(seed):
            for stage, replay in self._plan(engine, weights):
                if stage.nodes:
                    given, checks, flags = replay(at, [*map(values.device, stage.takes)])
                    values.on_device.update(zip(stage.gives, given, strict=True))
                    raise_failed(checks, flags)
                for step in stage.waiting:
                    values.run_alone(step, at)
        kept = graph.saved_from if saved.can_stay() else len(graph.outputs)
        return [
            *map_arg(graph.outputs[:kept], values.output),
            *map_arg(graph.outputs[kept:], values.kept),
        ]

    def _object(self) -> None:
        """Here and not while compiling, where Dynamo would wrap the error in one of its own."""
        refusals = self._graph.refusals
        if refusals and not self._options.fallback:
            raise lp.UnsupportedError(
                f"{refusals}\nWith options={{'fallback': True}}, these run in PyTorch."
            )
        warned, self._warned = self._warned, True
        if refusals and not warned:
            warnings.warn(f"{refusals}\nThese run in PyTorch, on the CPU.", stacklevel=1)
        if self._graph.has_doubles and not warned:
            warnings.warn("the device has no float64, so it computes in float32", stacklevel=1)

    def _weights(
        self, given: Mapping[Node, Any], engine: lp.Engine
    ) -> dict[Node, residents.Resident]:
        return {
            node: residents.resident(value, engine, self._options.dtype)
            for node in self._uploaded
            if isinstance(value := given.get(node), Tensor)
            if node in self._lasting
            or isinstance(value, torch.nn.Parameter)
            or residents.is_resident(value)
        }

    def _plan(self, engine: lp.Engine, weights: Mapping[Node, residents.Resident]) -> _Plan:
        """A captured program holds its weights, so it is dropped with the first of them."""
        key = (engine, *weights, *map(id, weights.values()))
        if (plan := self._plans.get(key)) is not None:
            return plan
        graph, matrices = self._graph, {node: weight.matrix for node, weight in weights.items()}
        inputs = [node for node in graph.inputs if node not in weights]
        plan = self._plans[key] = [
            (stage, lp.capture(functools.partial(_walk, graph, engine, matrices, stage)))
            for stage in stages(list(graph.steps.values()), inputs, graph.wanted)
        ]
        for weight in weights.values():
            weakref.finalize(weight, _forget, weakref.WeakMethod(self._drop), key).atexit = False
        return plan

    def _drop(self, key: Hashable) -> None:
        self._plans.pop(key, None)


def _forget(drop: Callable[[], Callable[[Hashable], None] | None], key: Hashable) -> None:
    if method := drop():
        method(key)


def _walk(
    graph: Graph,
    engine: lp.Engine,
    weights: Mapping[Node, Matrix],
    stage: Stage[Step],
    at: str,
    taken: Sequence[Any],
) -> Any:
    walk = Walk(graph, engine, {**weights, **dict(zip(stage.takes, taken, strict=True))}, at)
    checks, flags = walk.run(stage.nodes)
    return [walk.known[node] for node in stage.gives], checks, flags


class _Values:
    """One call's values. Each crosses the bus when the other side first needs it."""

    def __init__(self, graph: Graph, engine: lp.Engine, inputs: dict[Node, Any]) -> None:
        self._graph, self._engine = graph, engine
        self.on_host, self.on_device = inputs, dict[Node, Any]()
        for node, value in list(inputs.items()) if graph.backward else ():
            if isinstance(value, Tensor) and (matrix := saved.behind(value)) is not None:
                self.on_device[node] = matrix.to(engine)
                del inputs[node]

    def device(self, node: Node) -> Any:
        if node not in self.on_device:
            value, what = self.host(node), "an input" if node.op == "placeholder" else node.name
            is_tensor = isinstance(value, Tensor)
            self.on_device[node] = tensors.upload(self._engine, value, what) if is_tensor else value
        return self.on_device[node]

    def host(self, node: Node) -> Any:
        if node not in self.on_host:
            if node.op == "get_attr":
                value = operator.attrgetter(node.target)(self._graph.module)
            elif isinstance(value := self.on_device[node], Matrix):
                like = traced(node)
                value = tensors.download(value, like.dtype, tensors.memory_order(like))
            self.on_host[node] = value
        return self.on_host[node]

    def output(self, node: Node) -> Any:
        if node not in self._graph.views:
            return self.host(node)
        return node.target(*map_arg(node.args, self.output), **map_arg(node.kwargs, self.output))

    def kept(self, node: Node) -> Any:
        value = self.on_device.get(node)
        if node.op == "placeholder" or not isinstance(value, Matrix):
            return self.output(node)
        return saved.stand_in(value, traced(node).dtype)

    def run_alone(self, step: Step, at: str) -> None:
        node = step.node
        if step.in_pytorch:
            arguments, keywords = map_arg((node.args, node.kwargs), self.host)
            self.on_host[node] = node.target(*arguments, **keywords)
        else:
            walk = Walk(self._graph, self._engine, {n: self.device(n) for n in step.reads}, at)
            raise_failed(*walk.run([step]))
            self.on_device[node] = walk.known[node]

"""Running a graph: tensors in, a captured program for each of its stages, and tensors out."""

import operator
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.engine.dtypes import FLOAT32, DType
from lapilli.engine.engine import core_of
from lapilli.torch import origins, residents, saved, tensors
from lapilli.torch.graph import Graph, Step
from lapilli.torch.nodes import traced
from lapilli.torch.options import Options
from lapilli.torch.plans import Plan, Plans
from lapilli.torch.walk import Check, Walk, raise_failed


class _Queued(NamedTuple):
    """What a stage's captured program gives. Nothing of it has been read yet."""

    results: Sequence[Any] = ()
    checks: Sequence[Check] = ()
    flags: Matrix | None = None


class Program:
    """AOT Autograd calls this in the place of a graph.

    `lasting` says which of the inputs are parameters and buffers, which outlive a call.
    """

    def __init__(self, graph: Graph, lasting: Collection[int], options: Options) -> None:
        self._graph, self._options = graph, options
        used = {node for step in graph.steps.values() if not step.in_pytorch for node in step.reads}
        self._uploaded = [node for node in graph.inputs if node in used]
        self._lasting = {graph.inputs[index] for index in lasting}
        self._plans = Plans(graph)
        self._warned = False
        self._weights_changed = False  # in the last call, without PyTorch's knowledge
        self._boxed_call = True  # tells AOT Autograd to give the arguments as one list

    def __call__(self, arguments: list[Any]) -> list[Any]:
        self._raise_refusals()
        graph, engine = self._graph, self._options.engine or lp.default_engine()
        run = _Run(graph, engine, dict(zip(graph.inputs, arguments, strict=True)))
        arguments.clear()
        plan, first = self._start(run, engine)
        for number in range(len(plan)):
            run.finish(plan, number, run.queue(plan, number) if number else first)
        kept = graph.saved_from if saved.can_stay() else len(graph.outputs)
        return [
            *map_arg(graph.outputs[:kept], run.output),
            *map_arg(graph.outputs[kept:], run.kept),
        ]

    def _start(self, run: "_Run", engine: lp.Engine) -> tuple[Plan, _Queued]:
        """Queue the first stage, on the weights as they now are.

        Weights that are likely to be unchanged are checked while the device already works. A
        stage has no side effects until it is read, so if one has changed, it is queued again.
        """
        sources = self._weight_sources(run.on_host)
        parameters = [n for n, (t, _) in sources.items() if isinstance(t, torch.nn.Parameter)]
        weights = residents.Weights(engine, sources)

        def queue() -> tuple[Plan, _Queued]:
            run.on_device |= weights.matrices
            plan = self._plans.get(engine, weights.residents, parameters)
            return plan, run.queue(plan, 0)

        if self._options.frozen:
            return queue()
        likely_unchanged = weights.seem_unchanged and not (
            self._weights_changed or self._graph.saves
        )
        core = core_of(engine)
        earlier = core.runtime.reports.launched()
        ahead = queue() if likely_unchanged and not core.observers else None
        changed = self._weights_changed = weights.refresh()
        if ahead is not None and not changed:
            return ahead
        # A bad index that stale weights led to is nobody's fault.
        core.runtime.reports.dismiss(core.runtime.reports.launched() - earlier)
        return queue()

    def _raise_refusals(self) -> None:
        """This waits for the call, since Dynamo would wrap an error of the compiler in its own."""
        refusals = self._graph.refusals
        if refusals and not self._options.fallback:
            raise lp.UnsupportedError(
                f"{refusals}\nWith options={{'fallback': True}}, these run in PyTorch."
            )
        warned, self._warned = self._warned, True
        if refusals and not warned:
            warnings.warn(f"{refusals}\nThese run in PyTorch, on the CPU.", stacklevel=1)

    def _weight_sources(self, given: Mapping[Node, Any]) -> dict[Node, tuple[Tensor, DType]]:
        """Pick the inputs that stay on the device, and the element type that each has there."""
        return {
            node: (value, self._stored_type(node, value))
            for node in self._uploaded
            if isinstance(value := given.get(node), Tensor)
            if node in self._lasting
            or isinstance(value, torch.nn.Parameter)
            or residents.is_resident(value)
        }

    def _stored_type(self, node: Node, tensor: Tensor) -> DType:
        """A parameter is narrowed only where its rounded values cannot reach the user's tensors."""
        dtype = tensors.held_as(tensor.dtype)
        is_matrix = isinstance(tensor, torch.nn.Parameter) and tensor.ndim > 1
        narrows = dtype == FLOAT32 and is_matrix and node in self._graph.weights
        return self._options.dtype if narrows else dtype


class _Run:
    """One call's values. Each crosses the bus when the other side first needs it."""

    def __init__(self, graph: Graph, engine: lp.Engine, inputs: dict[Node, Any]) -> None:
        self._graph, self._engine = graph, engine
        self._at = "" if graph.backward else origins.running_module()
        # PyTorch's generator gives the seed, so that `torch.manual_seed` repeats a run.
        self._seed = int(torch.randint(2**62, (), device="cpu")) if graph.draws else None
        self.on_host, self.on_device = inputs, dict[Node, Any]()
        for node, value in list(inputs.items()) if graph.backward else ():
            if isinstance(value, Tensor) and (matrix := saved.behind(value)) is not None:
                self.on_device[node] = matrix.to(engine)
                del inputs[node]
        for node in graph.folded:
            self._run_in_pytorch(node)

    def queue(self, plan: Plan, number: int) -> _Queued:
        stage, replay = plan[number]
        if not stage.nodes:
            return _Queued()
        with self._seeded(number):
            return _Queued(*replay(self._at, [*map(self.device_value, stage.takes)]))

    def finish(self, plan: Plan, number: int, queued: _Queued) -> None:
        """Accept a stage's results, and run the steps that had to wait for them."""
        stage, _ = plan[number]
        self.on_device.update(zip(stage.gives, queued.results, strict=True))
        raise_failed(queued.checks, queued.flags)
        for step in stage.waiting:
            self._run_alone(step)

    def device_value(self, node: Node) -> Any:
        """Give a node's matrix or number, which is uploaded if it is only on the host."""
        if node not in self.on_device:
            value = self.host_value(node)
            self.on_device[node] = self._upload(node, value) if isinstance(value, Tensor) else value
        return self.on_device[node]

    def host_value(self, node: Node) -> Any:
        """Give a node's tensor or number, which is downloaded if it is only on the device."""
        if node not in self.on_host:
            if node.op == "get_attr":
                value = operator.attrgetter(node.target)(self._graph.module)
            elif isinstance(value := self.on_device[node], Matrix):
                like = traced(node)
                value = tensors.download(value, like.dtype, tensors.memory_order(like))
            self.on_host[node] = value
        return self.on_host[node]

    def output(self, node: Node) -> Any:
        """Give the caller's tensor. One that aliases another is made as a view on the host."""
        if node not in self._graph.views:
            return self.host_value(node)
        return node.target(*map_arg(node.args, self.output), **map_arg(node.kwargs, self.output))

    def kept(self, node: Node) -> Any:
        """Give what the backward graph gets for a node: its tensor, or a handle to its matrix."""
        value = self.on_device.get(node)
        if node.op == "placeholder" or node in self._graph.folded or not isinstance(value, Matrix):
            return self.output(node)
        return saved.stand_in(value, traced(node).dtype)

    def _seeded(self, number: int) -> AbstractContextManager[None]:
        """Each stage has a seed of its own, so one that is queued twice draws the same numbers."""
        if self._seed is None:
            return nullcontext()
        return core_of(self._engine).seeded(self._seed + number)

    def _upload(self, node: Node, tensor: Tensor) -> Matrix:
        # Autograd gives zeros as the gradient of an output that the loss does not use.
        if node in self._graph.output_gradients and tensors.is_zero(tensor):
            zero = self._engine.zeros((), tensors.held_as(tensor.dtype))
            return ops.broadcast_to(zero, tuple(tensor.shape))
        what = "an input" if node.op == "placeholder" else node.name
        return tensors.upload(self._engine, tensor, what)

    def _run_in_pytorch(self, node: Node) -> None:
        arguments, keywords = map_arg((node.args, node.kwargs), self.host_value)
        self.on_host[node] = node.target(*arguments, **keywords)

    def _run_alone(self, step: Step) -> None:
        if step.in_pytorch:
            return self._run_in_pytorch(step.node)
        operands = {node: self.device_value(node) for node in step.reads}
        walk = Walk(self._graph, self._engine, operands, self._at)
        raise_failed(*walk.run([step], [step.node]))
        self.on_device[step.node] = walk.known[step.node]

"""Calling a compiled graph: tensors in, a program on the device, and tensors out."""

import functools
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg
from torch.utils.weak import WeakIdKeyDictionary

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.engine.dtypes import FLOAT32, FLOATS, DType
from lapilli.engine.layout import Layout
from lapilli.frontend.graph import Segment
from lapilli.frontend.interpreter import Interpreter, Program, Results, Run, with_types
from lapilli.frontend.values import OVERFLOW, cast
from lapilli.graph.returned import note_return
from lapilli.profiling import process
from lapilli.torch import doubles, origins, tensors
from lapilli.torch.graph import WHERE, Graph, Node, Value, base_of
from lapilli.torch.weights import Programs, Weights, is_resident

# What the forward graph saves for the backward one stays on the device, and autograd gets a tensor
# of one element in its place. The key is that tensor's storage, which is all that `detach` keeps.
_saved_matrices: Any = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Options:
    engine: lp.Engine | None = None
    dtype: DType = FLOAT32  # in which float32 weights are stored
    fallback: bool = False
    frozen: bool = False  # the user promises to change no weight behind PyTorch's back


class CompiledGraph:
    """AOT Autograd calls this in the place of a graph.

    `lasting` says which of the inputs are parameters and buffers, which outlive a call.
    `may_end_model` is false for a backward graph, and for one that ends at a graph break.
    """

    def __init__(
        self, graph: Graph, lasting: Collection[int], options: Options, *, may_end_model: bool
    ) -> None:
        self._graph, self._options, self._may_end_model = graph, options, may_end_model
        used = {value for node in graph.nodes if not node.external for value in node.inputs}
        self._uploaded = [value for value in graph.inputs if value in used]
        self._lasting = {graph.inputs[index] for index in lasting}
        build = functools.partial(Program, graph.nodes, graph.wanted, _Interpreter)
        self._programs = Programs(graph.weights, build)
        self._warned = False
        self._weights_changed = False  # in the last call, without PyTorch's knowledge
        self._boxed_call = True  # tells AOT Autograd to give the arguments as one list

    def __call__(self, arguments: list[Any]) -> list[Any]:
        self._raise_refusals()
        graph, engine = self._graph, self._options.engine or lp.default_engine()
        run = _Run(graph, engine, dict(zip(graph.inputs, arguments, strict=True)))
        arguments.clear()
        run.execute(*self._start(run, engine))
        if engine.core.observers and self._may_end_model and origins.is_in_outermost_forward():
            note_return(map_arg(graph.outputs[: graph.saved_from], run.output_on_device))
        # A hook, such as `save_on_cpu`, wants to look at what is saved.
        has_hook = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        count = len(graph.outputs) if has_hook else graph.saved_from
        return [
            *map_arg(graph.outputs[:count], run.output),
            *map_arg(graph.outputs[count:], run.saved),
        ]

    def _start(self, run: "_Run", engine: lp.Engine) -> tuple[Program, Results]:
        """Queue the first segment, on the weights as they now are.

        Weights that are likely to be unchanged are checked while the device already works. A
        segment has no side effects until it is read, so if one has changed, it is queued again.
        """
        sources = self._weight_sources(run.on_host)
        parameters = [v for v, (t, _) in sources.items() if isinstance(t, torch.nn.Parameter)]
        weights = Weights(engine, sources)

        def queue() -> tuple[Program, Results]:
            run.on_device |= weights.matrices
            program = self._programs.get(engine, weights.residents, parameters)
            return program, run.queue(program, program.segments[0])

        if self._options.frozen:
            return queue()
        likely_unchanged = weights.seem_unchanged and not (
            self._weights_changed or self._graph.saves
        )
        core = engine.core
        earlier = core.runtime.reports.launched()
        ahead = queue() if likely_unchanged and not core.observers else None
        changed = self._weights_changed = weights.refresh()
        if core.runtime.monitor and (profile := process.current()):
            is_inference = weights.seem_unchanged and not (
                self._graph.saves or self._graph.backward
            )
            nbytes = sum(tensor.nbytes for tensor, _ in sources.values()) if is_inference else 0
            profile.note_weight_check(nbytes, found_change=changed)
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

    def _weight_sources(self, inputs: Mapping[Value, Any]) -> dict[Value, tuple[Tensor, DType]]:
        """Pick the inputs that stay on the device, and the element type that each has there."""
        return {
            value: (tensor, self._stored_type(value, tensor))
            for value in self._uploaded
            if isinstance(tensor := inputs.get(value), Tensor)
            if value in self._lasting
            or isinstance(tensor, torch.nn.Parameter)
            or is_resident(tensor)
        }

    def _stored_type(self, value: Value, tensor: Tensor) -> DType:
        """A parameter is narrowed only where its rounded values cannot reach the user's tensors."""
        dtype = tensors.held_as(tensor.dtype)
        is_matrix = isinstance(tensor, torch.nn.Parameter) and tensor.ndim > 1
        narrows = dtype == FLOAT32 and is_matrix and value in self._graph.weights
        return self._options.dtype if narrows else dtype


class _Run(Run):
    def __init__(self, graph: Graph, engine: lp.Engine, inputs: dict[Value, Any]) -> None:
        super().__init__(engine, "" if graph.backward else origins.running_module(), inputs)
        self._graph = graph
        # PyTorch's generator gives the seed, so that `torch.manual_seed` repeats a run.
        self._seed = int(torch.randint(2**62, (), device="cpu")) if graph.draws else None
        for value, data in list(inputs.items()) if graph.backward else ():
            if isinstance(data, Tensor) and data.untyped_storage() in _saved_matrices:
                self.on_device[value] = _saved_matrices[data.untyped_storage()].to(engine)
                del inputs[value]
        for node in graph.folded:
            self.run_external(node)

    def queue(self, program: Program, segment: Segment) -> Results:
        """Each segment has its own seed, so one that is queued twice draws the same numbers."""
        if self._seed is None:
            return super().queue(program, segment)
        with self.engine.core.seeded(self._seed + segment.number):
            return super().queue(program, segment)

    def upload(self, value: Value, data: Any) -> Any:
        if not isinstance(data, Tensor):
            return data
        # Autograd gives zeros as the gradient of an output that the loss does not use.
        if value.name.startswith("tangents_") and tensors.is_zero(data):
            zero = self.engine.zeros((), tensors.held_as(data.dtype))
            return ops.broadcast_to(zero, tuple(data.shape))
        what = "an input" if value in self._graph.inputs else value.name
        return tensors.upload(self.engine, data, what)

    def download(self, value: Value, data: Any) -> Any:
        if not isinstance(data, Matrix):
            return data
        return tensors.download(data, value.traced.dtype, tensors.memory_order(value.traced))

    def output(self, node: fx.Node) -> Any:
        """Return the caller's tensor. One that aliases another is made as a view on the host."""
        if node not in self._graph.views:
            return self.host_data(self._graph.values[node])
        return node.target(*map_arg(node.args, self.output), **map_arg(node.kwargs, self.output))

    def output_on_device(self, node: fx.Node) -> Any:
        """Return the matrix that has an output's elements, or None if there is none."""
        if node not in self._graph.views:
            return self.on_device.get(self._graph.values[node])
        matrix = self.on_device.get(self._graph.values[base_of(node)])
        view, base = self.output(node), self.output(base_of(node))
        if not (isinstance(matrix, Matrix) and matrix.layout.is_contiguous):
            return None
        if not base.is_contiguous() or view.dtype != base.dtype:
            return None
        offset = matrix.layout.offset + view.storage_offset() - base.storage_offset()
        return matrix.with_layout(Layout(tuple(view.shape), view.stride(), offset, matrix.dtype))

    def saved(self, node: fx.Node) -> Any:
        """Return what autograd saves for a node: its tensor, or one that stands for its matrix."""
        value = self._graph.values[node]
        matrix = self.on_device.get(value)
        is_the_hosts = node.op == "placeholder" or value in self._graph.folded_values
        if is_the_hosts or not isinstance(matrix, Matrix):
            return self.output(node)
        fill = math.nan if value.traced.is_floating_point() else 0
        tensor = torch.full((), fill, dtype=value.traced.dtype, device="cpu").expand(matrix.shape)
        _saved_matrices[tensor.untyped_storage()] = matrix
        return tensor


class _Interpreter(Interpreter):
    """PyTorch adds the model's source lines, the shadows of doubles, and overflows that wait."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shadows = doubles.Shadows()
        self._leaving: set[Value] = set()
        # For a result that a `where` may yet discard: where it has left int32, and in which node.
        self._overflowed: dict[Value, tuple[Matrix, Node]] = {}

    def run(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> Results:
        segment = set(nodes)
        self._leaving = {value for value in outputs if not segment.issuperset(value.readers)}
        return super().run(nodes, outputs)

    def operand(self, node: Node, slot: int, data: Any) -> Any:
        value, rule = node.inputs[slot], node.operator
        if isinstance(data, Tensor):
            if value not in self.uploads:
                self.uploads[value] = tensors.upload(self.engine, data, "a constant")
            data = self.uploads[value]
        if not isinstance(data, Matrix):
            return data
        if not rule.rearranges and node.positions[slot] not in rule.weights:
            data = cast(data, value.dtype)  # It may be a weight that is stored in 16 bits.
        return data[None] if rule.along and not data.ndim else data

    def record(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        results = super().record(node, operands)
        if node.has_shadows:
            arguments, keywords = node.bind(operands)
            call = self.unchecked_call(node)

            def compute(shadows: Sequence[Any]) -> list[Any]:
                return with_types(node, node.apply_bound(shadows, keywords, call))

            masks = list(self._shadows.follow(node, arguments, results, compute))
            for value, result in zip(node.outputs, results, strict=True):
                if value in self._leaving:
                    masks += self._shadows.judge(value, result)
            for wrong in masks:
                self.require(node, wrong, lp.LimitError, doubles.TOO_COARSE)
        return results

    def record_in_scope(self, node: Node) -> list[Any]:
        record = functools.partial(super().record_in_scope, node)
        return origins.caller_at(node.source)(record)  # type: ignore[no-any-return]

    def check_overflow(self, node: Node, operands: Sequence[Any], result: Any) -> None:
        """An element that has left int32 is an error, unless a `where` discards it."""
        if node.operator.reads_shape:
            return
        inherited = {v: self._overflowed[v] for v in node.inputs if v in self._overflowed}
        masks = [mask for mask, _ in inherited.values()]
        if inherited and node.origin.target is WHERE:
            sides = [inherited[v][0] if v in inherited else False for v in node.inputs[1:]]
            masks = [ops.where(operands[0], *sides)]
        if (wrong := self.find_overflow(node, operands, result)) is not None:
            masks.append(wrong | ops.isnan(result) if result.dtype in FLOATS else wrong)
        if not masks:
            return
        wrong, output = functools.reduce(ops.logical_or, masks), node.outputs[0]
        origin = next((origin for _, origin in inherited.values()), node)
        if output and output.is_selected and output not in self._leaving:
            self._overflowed[output] = wrong, origin
        else:
            self.require(origin, wrong, lp.LimitError, OVERFLOW)

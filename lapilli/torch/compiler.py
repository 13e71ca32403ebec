"""From Dynamo's graph, through AOT Autograd, to a program for each of its ATen graphs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

import lapilli as lp
from lapilli.engine import dtypes
from lapilli.engine.dtypes import FLOATS
from lapilli.engine.engine import check_engine
from lapilli.profiling import process
from lapilli.torch import origins, whole
from lapilli.torch.decompositions import decompositions
from lapilli.torch.graph import Graph, base_of
from lapilli.torch.program import CompiledGraph, Options

_SAVED_FROM = "lapilli_saved_from"  # in a forward graph's metadata
_OPTIONS = ("engine", "dtype", "fallback", "frozen")


def _read_options(options: Mapping[str, Any], mode: str | None) -> Options:
    if mode is not None:
        raise lp.ArgumentError(f"torch.compile: the mode {mode!r} is Inductor's; leave it out")
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise lp.ArgumentError(
            f"torch.compile: Lapilli has no option {unknown[0]!r}; it takes {', '.join(_OPTIONS)}"
        )
    engine, dtype = options.get("engine"), options.get("dtype")
    flags = {name: options.get(name, False) for name in ("fallback", "frozen")}
    check_engine(engine, "torch.compile")
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise lp.DTypeError(f"torch.compile: {name} must be True or False, not {flag!r}")
    named = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    stored = dtypes.resolve(named, "torch.compile")
    if stored not in FLOATS:
        raise lp.DTypeError(
            f"torch.compile: dtype must be float32, float16 or bfloat16, not {dtype!r}"
        )
    return Options(engine, stored, **flags)


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile Dynamo's graph. `options` may have `engine`, `dtype`, `fallback` and `frozen`."""
    chosen = _read_options(options or {}, mode)
    double_inputs = origins.double_inputs(module)
    end: Any = getattr(module, "compile_subgraph_reason", None)
    ends_at_break = end is not None and end.graph_break

    def compiled(module: GraphModule, _: Any, *, backward: bool = False) -> CompiledGraph:
        lasting = () if backward else _lasting_inputs()
        graph = Graph(
            module,
            module.meta.get(_SAVED_FROM),
            backward=backward,
            double_inputs=double_inputs,
            fallback=chosen.fallback,
        )
        return CompiledGraph(graph, lasting, chosen, may_end_model=not (backward or ends_at_break))

    through_aot = aot_autograd(
        fw_compiler=compiled,
        bw_compiler=functools.partial(compiled, backward=True),
        partition_fn=_partition,
        decompositions=decompositions(),
    )
    with whole.kept():
        run: Callable[..., Any] = through_aot(module, example_inputs)
    return _counting_breaks(end, run) if ends_at_break and process.current() else run


def _counting_breaks(end: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """Tell the profile of each time that a graph ends at the graph break that `end` describes."""
    stack = [f"{frame.filename}:{frame.lineno}" for frame in end.user_stack]

    def counted(*arguments: Any) -> Any:
        if profile := process.current():
            profile.note_graph_break(stack, end.reason)
        return run(*arguments)

    return counted


def _lasting_inputs() -> Sequence[int]:
    """Return the positions of the parameters and buffers among the inputs."""
    context = torch._guards.TracingContext.try_get()
    return context.fw_metadata.static_input_indices if context and context.fw_metadata else ()


def _partition(joint: GraphModule, inputs: Any, **keywords: Any) -> tuple[GraphModule, GraphModule]:
    """Split the joint graph into the forward and the backward one.

    The backward graph makes its own views of the inputs, so that it meets the weights whole. It
    cannot draw the same random numbers again, so those are saved even under `checkpoint`.
    """
    for node in joint.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif node.op == "call_function" and base_of(node).op == "placeholder":
            node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **keywords)
    forward.meta[_SAVED_FROM] = keywords["num_fwd_outputs"]
    return forward, backward

"""From Dynamo's graph, through AOT Autograd, to a program for each of its ATen graphs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from lapilli.torch import doubles, whole
from lapilli.torch.decompositions import decompositions
from lapilli.torch.graph import Graph
from lapilli.torch.nodes import base_of, draws
from lapilli.torch.options import read_options
from lapilli.torch.program import Program

_SAVED_FROM = "lapilli_saved_from"  # in a forward graph's metadata


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The back end. `options` may have `engine`, `dtype`, `fallback` and `frozen`."""
    chosen = read_options(options or {}, mode)
    double_inputs = doubles.entering(module)

    def compiled(module: GraphModule, _: Any, *, backward: bool = False) -> Program:
        lasting = () if backward else _lasting_inputs()
        graph = Graph(
            module,
            module.meta.get(_SAVED_FROM),
            backward=backward,
            double_inputs=double_inputs,
            fallback=chosen.fallback,
        )
        return Program(graph, lasting, chosen)

    through_aot = aot_autograd(
        fw_compiler=compiled,
        bw_compiler=functools.partial(compiled, backward=True),
        partition_fn=_partition,
        decompositions=decompositions(),
    )
    with whole.kept():
        run: Callable[..., Any] = through_aot(module, example_inputs)
    return run


def _lasting_inputs() -> Sequence[int]:
    """Where the parameters and buffers are among the inputs."""
    context = torch._guards.TracingContext.try_get()
    return context.fw_metadata.static_input_indices if context and context.fw_metadata else ()


def _partition(joint: GraphModule, inputs: Any, **keywords: Any) -> tuple[GraphModule, GraphModule]:
    """Split the joint graph into the forward and the backward one.

    The backward graph makes its own views of the inputs, so that it meets the weights whole. It
    cannot draw the same random numbers again, so those are saved even under `checkpoint`.
    """
    for node in joint.graph.nodes:
        if draws(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif node.op == "call_function" and base_of(node).op == "placeholder":
            node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **keywords)
    forward.meta[_SAVED_FROM] = keywords["num_fwd_outputs"]
    return forward, backward

"""Cutting a graph wherever the host must read a value before it can go on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lapilli.onnx.graph import Node, Tensor


@dataclass(eq=False)
class Stage:
    """One captured program, and then the nodes that cannot be captured."""

    nodes: list[Node] = field(default_factory=list)
    waiting: list[Node] = field(default_factory=list)
    takes: list[Tensor] = field(default_factory=list)  # from inputs and earlier stages
    reads: list[Tensor] = field(default_factory=list)  # likewise, but read from the device
    gives: list[Tensor] = field(default_factory=list)


def stages(
    nodes: Sequence[Node], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[Stage]:
    """Each node goes as early as it can, so that there are few."""
    ready = dict.fromkeys(inputs, 0)  # the stage that a tensor's users can be in
    found = [Stage()]
    for node in nodes:
        number = max(
            [0, *(ready.get(t, 0) for t in node.reads), *(ready[t] + 1 for t in node.awaited)]
        )
        found += [Stage() for _ in range(number + 1 - len(found))]
        (found[number].waiting if node.operator.waits else found[number].nodes).append(node)
        ready |= dict.fromkeys(filter(None, node.outputs), number + node.operator.waits)
    wanted = set(outputs)
    for stage in reversed(found):
        wanted.update(tensor for node in stage.waiting for tensor in node.reads)
        made = dict.fromkeys(t for node in stage.nodes for t in node.outputs if t)
        used = dict.fromkeys(t for node in stage.nodes for t in node.reads if t in ready)
        stage.gives = [tensor for tensor in made if tensor in wanted]
        stage.takes = [tensor for tensor in used if tensor not in made]
        stage.reads = list(dict.fromkeys(t for node in stage.nodes for t in node.awaited))
        wanted.update(stage.takes)
    return found

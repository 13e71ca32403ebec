"""Cutting a graph wherever the host must read a value before it can go on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

Tensor = Any  # whatever names a value in the graph


class Staged(Protocol):
    @property
    def reads(self) -> Iterable[Tensor]: ...
    @property
    def outputs(self) -> Iterable[Tensor | None]: ...
    @property
    def awaited(self) -> Iterable[Tensor]:
        """What it must have on the host before it can be recorded."""

    @property
    def waits(self) -> bool:
        """Whether it cannot be captured at all."""


Node = TypeVar("Node", bound=Staged)


@dataclass(eq=False)
class Stage(Generic[Node]):
    """One captured program, and then the nodes that cannot be captured."""

    nodes: list[Node] = field(default_factory=list)
    waiting: list[Node] = field(default_factory=list)
    takes: list[Tensor] = field(default_factory=list)  # from inputs and earlier stages
    reads: list[Tensor] = field(default_factory=list)  # likewise, but read from the device
    gives: list[Tensor] = field(default_factory=list)


def stages(
    nodes: Sequence[Node], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[Stage[Node]]:
    """Each node goes as early as it can, so that there are few."""
    ready = dict.fromkeys(inputs, 0)  # the stage that a tensor's users can be in
    found: list[Stage[Node]] = [Stage()]
    for node in nodes:
        number = max(
            [0, *(ready.get(t, 0) for t in node.reads), *(ready[t] + 1 for t in node.awaited)]
        )
        found += [Stage() for _ in range(number + 1 - len(found))]
        (found[number].waiting if node.waits else found[number].nodes).append(node)
        ready |= dict.fromkeys(filter(None, node.outputs), number + node.waits)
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

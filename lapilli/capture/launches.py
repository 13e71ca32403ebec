"""A program's ops as dispatches over blocks, and the repacked weights that they read."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lapilli.capture.graph import Block, Node
from lapilli.engine.bindings.protocol import Command, Region
from lapilli.engine.lowering.recipe import Recipe, Step
from lapilli.engine.runtime.memory import Packed, Storage
from lapilli.engine.runtime.runtime import Runtime

_VERSION = operator.attrgetter("version")


class Launch(NamedTuple):
    """Some steps of a node's recipe, and the block in each of its slots."""

    node: Node
    recipe: Recipe
    slots: tuple[Block | None, ...]
    steps: tuple[Step, ...]

    @property
    def draws_seed(self) -> bool:
        seed = self.node.op.seed
        return seed is not None and self.node.scalars[seed] is None

    def commands(
        self,
        runtime: Runtime,
        region: Callable[[Block], Region | None],
        scalars: Mapping[str, Any] | None = None,
    ) -> list[Command]:
        regions = [(block and region(block)) or runtime.absent for block in self.slots]
        for slot, extra in enumerate(self.recipe.extras, len(self.node.inputs + self.node.outputs)):
            if extra.kind == "fault":
                regions[slot] = runtime.fault
        return [step.bind(regions, scalars or self.node.scalars) for step in self.steps]


class _Repack(NamedTuple):
    launch: Launch
    kept: Packed
    sources: Sequence[Storage]


class Launches:
    """Splits recipes into what every replay runs, and what runs only after a weight changes.

    A repack of something that the program itself computes or writes is a temporary like any other.
    """

    def __init__(self, runtime: Runtime, overwritten: set[Block]) -> None:
        self._runtime = runtime
        self._overwritten = overwritten
        self._repacks: list[_Repack] = []
        self._sources: list[Storage] = []
        self._writes_seen = self._versions_seen = -1
        self.always: list[Launch] = []

    def add(self, node: Node, recipe: Recipe) -> None:
        slots = [value and value.block for value in node.inputs + node.outputs]
        kept: dict[int, tuple[Packed, list[Storage]]] = {}
        for extra in recipe.extras:
            read = [block for slot in extra.sources if (block := slots[slot])]
            sources = [b.storage for b in read if b.storage and b not in self._overwritten]
            if extra.kind == "packed" and len(sources) == len(read):
                packed = self._runtime.packed(extra, sources, node.name)
                kept[len(slots)] = packed, sources
                slots.append(Block(extra.nbytes, packed.storage))
            else:
                slots.append(None if extra.kind == "fault" else Block(extra.nbytes))
        launch = Launch(node, recipe, (*slots, None), ())
        steps = tuple(step for step in recipe.steps if step.packs not in kept)
        self.always.append(launch._replace(steps=steps))
        for slot, (packed, sources) in kept.items():
            steps = tuple(step for step in recipe.steps if step.packs == slot)
            self._repacks.append(_Repack(launch._replace(steps=steps), packed, sources))
            self._sources += sources

    def refresh(self) -> None:
        """Queue the repacks whose weights have been written since they were made."""
        if self._writes_seen == self._runtime.writes:
            return
        versions = sum(map(_VERSION, self._sources))  # they only rise
        if versions != self._versions_seen:
            for repack in self._repacks:
                self._repack(*repack)
        self._writes_seen, self._versions_seen = self._runtime.writes, versions

    def _repack(self, launch: Launch, kept: Packed, sources: Sequence[Storage]) -> None:
        runtime, name = self._runtime, launch.node.name
        versions = tuple(map(_VERSION, sources))
        if kept.versions != versions:
            used = {launch.slots[slot] for step in launch.steps for slot in step.slots}
            held = {b: b.storage or runtime.allocate(b.nbytes, name) for b in used if b}
            regions = {block: storage.region for block, storage in held.items()}
            runtime.queue.push(name, launch.commands(runtime, regions.get))
            kept.versions = versions

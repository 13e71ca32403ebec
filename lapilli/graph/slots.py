"""What a program's kernels are bound to: blocks, and repacked weights that outlast a replay.

A recipe's slots are its buffers: the op's inputs and outputs, then its temporaries and repacks.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lapilli.engine.bindings.protocol import BoundDispatch, Region
from lapilli.engine.lowering.recipe import Dispatch
from lapilli.engine.runtime.executable import Executable
from lapilli.engine.runtime.memory import Storage
from lapilli.engine.runtime.repacks import Claim, Repack
from lapilli.engine.runtime.runtime import Runtime
from lapilli.graph.graph import Block, Node

_VERSION = operator.attrgetter("version")
Regions = Callable[[Block], Region | None]


@dataclass(eq=False)
class SlottedOp:
    """A node and its executable, with what fills each of the slots."""

    node: Node
    executable: Executable
    slots: list[Block | Repack | None]

    @property
    def dispatches(self) -> list[Dispatch]:
        """The dispatches that every replay runs, without those that fill a lasting repack."""
        repacks = [slot for slot, held in enumerate(self.slots) if isinstance(held, Repack)]
        return self.executable.dispatches(repacks)

    def blocks(self, dispatch: Dispatch) -> list[Block]:
        held = (self.slots[slot] for slot in dispatch.slots if slot >= 0)
        return [block for block in held if isinstance(block, Block)]

    def bind(
        self,
        dispatches: Sequence[Dispatch],
        region_of: Regions,
        scalars: Mapping[str, Any] | None = None,
        report: Region | None = None,
    ) -> list[BoundDispatch]:
        regions = [
            region_of(held) if isinstance(held, Block) else _region_of_repack(held)
            for held in self.slots
        ]
        for slot in self.executable.faults:
            regions[slot] = report
        return self.executable.bind(dispatches, regions, scalars or self.node.scalars)


class _RepackUse(NamedTuple):
    op: SlottedOp
    slot: int
    claim: Claim
    repack: Repack


class Slots:
    """A program's ops, and its repacks of weights, which are filled only after a weight changes.

    A repack of something that the program itself computes or writes is a temporary like any other,
    and so is every repack without `keep_repacks`.
    """

    def __init__(
        self,
        runtime: Runtime,
        nodes: Sequence[tuple[Node, Executable]],
        overwritten: set[Block],
        *,
        keep_repacks: bool,
    ) -> None:
        self._runtime = runtime
        self._writes_seen = self._versions_seen = -1
        self.ops = [_slotted(*pair) for pair in nodes]
        claims = []
        for op in self.ops if keep_repacks else ():
            values = op.node.inputs + op.node.outputs
            for slot, extra in op.executable.packed.items():
                read = [value.block for source in extra.sources if (value := values[source])]
                sources = [b.storage for b in read if b.storage and b not in overwritten]
                if len(sources) == len(read):
                    claims.append((op, slot, Claim(extra, sources)))
        repacks = runtime.repacks.claim([claim for _, _, claim in claims])
        self._uses = [
            _RepackUse(*w, repack) for w, repack in zip(claims, repacks, strict=True) if repack
        ]
        for use in self._uses:
            use.op.slots[use.slot] = use.repack
        self._sources = [source for use in self._uses for source in use.claim.sources]
        self._generation = runtime.repacks.generation

    def is_intact(self) -> bool:
        """Return False once the engine has given up one of the repacks, to make room."""
        generation = self._runtime.repacks.generation
        if generation != self._generation and all(use.repack.storage for use in self._uses):
            self._generation = generation
        return generation == self._generation

    def refresh(self) -> None:
        """Queue the repacks whose weights have been written since they were made."""
        if self._writes_seen == self._runtime.writes:
            return
        versions = sum(map(_VERSION, self._sources))  # they only rise
        if versions != self._versions_seen:
            for use in self._uses:
                if use.repack.versions != use.claim.versions:
                    self._fill(use)
        self._writes_seen, self._versions_seen = self._runtime.writes, versions

    def _fill(self, use: _RepackUse) -> None:
        op, dispatches = use.op, use.op.executable.filling(use.slot)
        used = {block for dispatch in dispatches for block in op.blocks(dispatch)}
        held = {block: block.storage or Storage(block.nbytes, self._runtime.pool) for block in used}
        regions = {block: storage.region for block, storage in held.items()}
        self._runtime.queue.push(op.node.name, op.bind(dispatches, regions.get))
        use.repack.versions = use.claim.versions


def _region_of_repack(repack: Repack | None) -> Region | None:
    return repack.storage.region if repack and repack.storage else None


def _slotted(node: Node, executable: Executable) -> SlottedOp:
    slots: list[Block | Repack | None] = [v and v.block for v in node.inputs + node.outputs]
    slots += [None] * (executable.slots - len(slots))
    for slot, extra in (executable.temporaries | executable.packed).items():
        slots[slot] = Block(extra.nbytes)
    return SlottedOp(node, executable, slots)

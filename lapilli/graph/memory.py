"""A program's memory: a plan in which blocks that are never live together share bytes."""

import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lapilli.base.integers import aligned
from lapilli.engine.bindings.protocol import Region
from lapilli.engine.lowering.target import Target
from lapilli.engine.runtime.memory import Storage
from lapilli.engine.runtime.runtime import Runtime
from lapilli.graph.graph import Block

Lives = Mapping[Block, tuple[int, int]]  # the first and the last moment at which each is used
_arenas: "weakref.WeakValueDictionary[Runtime, Arena]" = weakref.WeakValueDictionary()


class Placement(NamedTuple):
    buffer: int
    offset: int
    size: int


class MemoryPlan(NamedTuple):
    places: dict[Block, Placement]
    sizes: tuple[int, ...]  # of the buffers


def lives(moments: Iterable[Iterable[Block | None]]) -> Lives:
    """Return the lifetime of each block that needs planned memory, from what each moment uses."""
    result: dict[Block, tuple[int, int]] = {}
    for moment, used in enumerate(moments):
        for block in used:
            if block is not None and block.storage is None and block.nbytes:
                result[block] = result.get(block, (moment,))[0], moment
    return result


def largest_live_set(lives: Lives) -> int:
    """Return the most bytes that are live at once, which no plan can go below."""
    births = [(first, block.nbytes) for block, (first, _) in lives.items()]
    deaths = [(last + 1, -block.nbytes) for block, (_, last) in lives.items()]
    return max(itertools.accumulate(change for _, change in sorted(births + deaths)), default=0)


def plan(lives: Lives, target: Target) -> MemoryPlan:
    """Place the largest block first, each as low as the blocks that live beside it allow.

    A device that cannot bind part of a buffer gets as many buffers as there are blocks live at
    once, and reuses them whole.
    """
    alignment = max(16, target.limits.offset_alignment)
    room = target.largest_buffer if "buffer_offsets" in target.features else 0
    order = sorted(lives, key=lambda block: -block.nbytes)
    firsts, lasts = np.array([lives[block] for block in order], np.int64).reshape(-1, 2).T
    places: list[Placement] = []
    sizes: dict[int, int] = {}
    for index, block in enumerate(order):
        beside = (firsts[:index] <= lasts[index]) & (firsts[index] <= lasts[:index])
        taken = sorted(places[other] for other in np.flatnonzero(beside).tolist())
        place = _lowest_gap(taken, aligned(block.nbytes, 16), alignment, room)
        places.append(place)
        sizes[place.buffer] = max(sizes.get(place.buffer, 0), place.offset + place.size)
    return MemoryPlan(dict(zip(order, places, strict=True)), tuple(sizes.values()))


def _lowest_gap(taken: Sequence[Placement], size: int, alignment: int, room: int) -> Placement:
    buffer = offset = 0
    for other in taken:
        if other.buffer < buffer:
            continue
        if other.buffer > buffer or offset + size <= other.offset:
            break
        offset = max(offset, aligned(other.offset + other.size, alignment))
        if offset + size > room:
            buffer, offset = buffer + 1, 0
    return Placement(buffer, offset, size)


class Arena:
    """The buffers that all of an engine's programs work in. Callers hold the runtime's lock.

    A replay leaves nothing there that a later one needs, and the queue keeps replays in order, so
    many programs cost only as much memory as the largest. An arena lives while a program uses it.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._buffers: dict[int, Storage] = {}
        self._known_users = 0
        self.users: weakref.WeakKeyDictionary[Any, Sequence[int]] = weakref.WeakKeyDictionary()
        self.generation = 0  # rises when a buffer is given up, which voids all prepared work

    @staticmethod
    def of(runtime: Runtime) -> "Arena":
        return _arenas.setdefault(runtime, Arena(runtime))

    @property
    def nbytes(self) -> int:
        return sum(map(_capacity, self._buffers.values()))

    def reserve(self, user: Any, sizes: Sequence[int], op: str) -> None:
        """Make sure that there is a buffer of at least each size."""
        self._shrink()
        for index, size in enumerate(sizes):
            if index in self._buffers and _capacity(self._buffers[index]) < size:
                self._release(index)
            if index not in self._buffers:
                self._buffers[index] = self._runtime.allocate(size, op)
        self.users[user] = sizes
        self._known_users = len(self.users)

    def leave(self, user: Any) -> None:
        self.users.pop(user, None)
        self._shrink(slack=1)

    def tidy(self) -> None:
        """Release the buffers that only programs which no longer exist needed."""
        if len(self.users) < self._known_users:
            self._shrink()

    def region(self, place: Placement) -> Region:
        whole = self._buffers[place.buffer].region
        assert whole is not None
        if "buffer_offsets" not in self._runtime.device.features:
            return whole
        return Region(whole.buffer, whole.offset + place.offset, place.size)

    def _shrink(self, slack: int = 2) -> None:
        demands = list(self.users.values())
        self._known_users = len(demands)
        needed = dict(enumerate(map(max, itertools.zip_longest(*demands, fillvalue=0))))
        for index in list(self._buffers):
            if self._buffers[index].nbytes > slack * needed.get(index, 0):
                self._release(index)

    def _release(self, index: int) -> None:
        self.generation += 1
        del self._buffers[index]


def _capacity(storage: Storage) -> int:
    return storage.region.size if storage.region else 0

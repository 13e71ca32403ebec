"""The memory planner: blocks that are never live together share bytes."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lapilli.base.integers import aligned
from lapilli.engine.lowering.target import Target
from lapilli.graph.graph import Block

Lives = Mapping[Block, tuple[int, int]]  # the first and the last moment at which each is used


class Placement(NamedTuple):
    buffer: int
    offset: int
    size: int


class MemoryPlan(NamedTuple):
    places: dict[Block, Placement]
    sizes: tuple[int, ...]  # of the buffers


def lives(moments: Iterable[Iterable[Block | None]]) -> Lives:
    """The lifetime of each block that needs planned memory, from what each moment uses."""
    result: dict[Block, tuple[int, int]] = {}
    for moment, used in enumerate(moments):
        for block in used:
            if block is not None and block.storage is None and block.nbytes:
                result[block] = result.get(block, (moment,))[0], moment
    return result


def largest_live_set(lives: Lives) -> int:
    """The most bytes that are live at once, which no plan can go below."""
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

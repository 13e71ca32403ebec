"""Spreading a decoder over several engines, and over host memory when its cards are too small.

Each engine gets a run of layers with their caches. The first also has all that is not a layer: the
embedding, the head and the sampler. Nothing here reads a weight.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import lapilli as lp
from lapilli.generate.memory import ROUNDING, MemoryNeeds, choose_layout, mebibytes
from lapilli.generate.specs import CacheLayout, SharedKeysAndValues

_USABLE_CONTEXT = 4096  # by default, weights leave a card rather than the context go below this
# What goes to host memory first. A token reads few experts, and one row of a table.
EXPERTS, TABLES, DENSE, CACHE = "experts", "embedding tables", "other weights", "cache"
_SPILL_ORDER = (EXPERTS, TABLES, DENSE, CACHE)


class Item(NamedTuple):
    """A weight, or one layer's cache."""

    name: str  # a weight's is its name in the state dict
    layer: int  # what belongs to no layer counts as layer 0's, which is on the first engine
    kind: str  # one of `_SPILL_ORDER`
    nbytes: int


class Share(NamedTuple):
    """What one engine holds."""

    engine: lp.Engine
    layers: range
    on_device: list[Item]
    on_host: list[Item]

    @property
    def caches_on_host(self) -> set[int]:
        return {item.layer for item in self.on_host if item.kind == CACHE}

    def __str__(self) -> str:
        first, last = self.layers[0], self.layers[-1]
        layers = f"layer {first}" if first == last else f"layers {first} to {last}"
        text = (
            f"{layers} on {self.engine.device.name}: "
            f"{mebibytes(_total(self.on_device))} in its memory"
        )
        sizes = {kind: _total([i for i in self.on_host if i.kind == kind]) for kind in _SPILL_ORDER}
        spilled = [f"{mebibytes(size)} of {kind}" for kind, size in sizes.items() if size]
        return f"{text}, and in host memory {', '.join(spilled)}" if spilled else text


@dataclass(frozen=True)
class Distribution:
    layout: CacheLayout
    shares: Sequence[Share]

    def __str__(self) -> str:
        return "\n".join(map(str, self.shares))

    @property
    def is_on_one_device(self) -> bool:
        return len(self.shares) == 1 and not self.shares[0].on_host


class _Room(NamedTuple):
    engine: lp.Engine
    device: int  # free bytes
    host: int


def checked_engines(engine: Any) -> list[lp.Engine] | None:
    """Return `from_pretrained`'s engines as a list, or None for the default."""
    if engine is None:
        return None
    engines = list(engine) if isinstance(engine, list | tuple) else [engine]
    if not engines or not all(isinstance(each, lp.Engine) for each in engines):
        raise lp.DTypeError(
            f"from_pretrained: engine must be an Engine or None, or a list of Engines, "
            f"not {engine!r}"
        )
    if len(set(engines)) < len(engines):
        raise lp.ArgumentError("from_pretrained: the list of engines names one of them twice")
    return engines


def distribute(
    origin: str, needs: MemoryNeeds, weights: Sequence[Item], engines: Sequence[lp.Engine]
) -> Distribution:
    """Choose the cache's size and the place of everything, or refuse the model with advice."""
    rooms, cuts = _rooms(engines), _possible_cuts(origin, needs, len(engines))
    work, host = needs.work_bytes(needs.least_context()), sum(room.host for room in rooms)
    for room in rooms:
        if room.device < work and (host or len(rooms) > 1):
            raise lp.OutOfMemoryError(
                f"{origin} does not fit {room.engine.device.name}: its work takes "
                f"{mebibytes(work)} there, wherever the weights lie, but {mebibytes(room.device)} "
                "are free"
            )
    draft = needs.draft_bytes(needs.least_context())
    if rooms[0].device < work + draft and (host or len(rooms) > 1):
        raise lp.OutOfMemoryError(
            f"draft: it must lie whole on {rooms[0].engine.device.name}, where it takes "
            f"{mebibytes(draft)}, but {mebibytes(rooms[0].device - work)} are free"
        )
    # The cache is sized as if for one device that has all the memory. Whole layers do not fill the
    # engines evenly, so each further try counts on less. In the end `choose_layout` would refuse.
    unusable = (len(rooms) - 1) * work
    while True:
        free = sum(room.device for room in rooms) - unusable
        layout, may_spill = _choose_layout(origin, needs, free, host)
        available = [room.device - needs.work_bytes(layout.context) for room in rooms]
        available[0] -= needs.draft_bytes(layout.context)
        shares, excess = _place(
            [*weights, *_caches(layout)],
            available,
            [room if may_spill else room._replace(host=0) for room in rooms],
            cuts,
        )
        if not excess:
            return Distribution(layout, shares)
        unusable += max(excess, unusable // 2)


def _choose_layout(
    origin: str, needs: MemoryNeeds, free: int, host: int
) -> tuple[CacheLayout, bool]:
    """Lay out the cache, and say whether the model needs host memory with it."""
    usable = needs.context or min(needs.sizes.default_context, _USABLE_CONTEXT)
    if needs.fits(free) or not host:
        layout = choose_layout(origin, needs, free)
        if layout.context >= usable or not host:
            return layout, False
    if not needs.fits(free + host):  # then this refuses
        return choose_layout(origin, replace(needs, host_bytes=host), free + host), True
    context = needs.longest_context(free + host, usable)
    needed = needs.needed_bytes(context)
    # Recurrent states take a part of the spare memory, and would push weights off the card.
    room = free if needed <= free else min(needed + max(free, 0) // 4, free + host)
    return choose_layout(origin, replace(needs, context=context), room), needed > free


def _place(
    items: Sequence[Item], available: Sequence[int], rooms: Sequence[_Room], cuts: Sequence[int]
) -> tuple[list[Share], int]:
    """Return each engine's share of the items, and the bytes for which there was no room.

    `available` is what each engine's own memory has left for them.
    """
    capacities = [max(nbytes, 0) / ROUNDING for nbytes in available]
    totals = [own + room.host / ROUNDING for own, room in zip(capacities, rooms, strict=True)]
    shares, excess = [], sum(max(-nbytes, 0) for nbytes in available)
    runs = _balanced_runs(items, cuts, totals)
    for room, layers, capacity in zip(rooms, runs, capacities, strict=True):
        own = [item for item in items if item.layer in layers]
        shares.append(_share(room.engine, layers, own, capacity))
        excess += max(math.ceil(_total(shares[-1].on_host) - room.host / ROUNDING), 0)
    return shares, excess


def _rooms(engines: Sequence[lp.Engine]) -> list[_Room]:
    """Engines on one device share its memory, and all discrete cards share the host's."""
    uses = [engine.memory() for engine in engines]
    sharing = Counter(engine.device.index for engine in engines if not engine.device.is_emulated)
    rooms = []
    for engine, use in zip(engines, uses, strict=True):
        free = use.budget_bytes - use.live_bytes
        if (count := sharing[engine.device.index]) > 1:
            free = min(free, engine.core.runtime.pool.unclaimed() // count)
        can_spill = engine.device.type == "discrete" and engine.device.hardware.host_bytes
        host = use.host_budget_bytes - use.host_bytes if can_spill else 0
        rooms.append(_Room(engine, max(free, 0), max(host, 0)))
    cards = max(sum(room.device for room in rooms if room.host), 1)
    return [room._replace(host=room.host * room.device // cards) for room in rooms]


def _caches(layout: CacheLayout) -> Iterator[Item]:
    for layer, spec in enumerate(layout.specs):
        yield Item(f"cache {layer}", layer, CACHE, replace(layout, specs=[spec]).nbytes)


def _possible_cuts(origin: str, needs: MemoryNeeds, engines: int) -> list[int]:
    """List the layers that a run may start at. None may part a layer from keys that it shares."""
    cuts = set(range(len(needs.specs) + 1))
    for layer, spec in enumerate(needs.specs):
        if isinstance(spec, SharedKeysAndValues):
            cuts -= set(range(spec.layer + 1, layer + 1))
    if engines >= len(cuts):
        reason = ", since layers that share keys stay together" * (len(cuts) <= len(needs.specs))
        raise lp.ArgumentError(
            f"the {len(needs.specs)} layers of {origin} cannot be split over {engines} engines, "
            f"but over at most {len(cuts) - 1}{reason}"
        )
    return sorted(cuts)


def _balanced_runs(
    items: Sequence[Item], cuts: Sequence[int], capacities: Sequence[float]
) -> list[range]:
    """Give each engine at least one layer, so that the fullest is as empty as it can be."""
    sizes = Counter[int]()
    for item in items:
        sizes[item.layer] += item.nbytes
    before = [0, *itertools.accumulate(sizes[layer] for layer in range(cuts[-1]))]

    @functools.cache
    def best(engine: int, start: int) -> tuple[float, list[range]]:
        """The fullest engine's load, and the runs, for the layers and engines from these on."""
        if engine == len(capacities) or start == cuts[-1]:
            return (0 if (engine, start) == (len(capacities), cuts[-1]) else float("inf")), []
        choices = []
        for end in (cut for cut in cuts if cut > start):
            load = (before[end] - before[start]) / max(capacities[engine], 1)
            later_load, later_runs = best(engine + 1, end)
            choices.append((max(load, later_load), [range(start, end), *later_runs]))
        return min(choices, key=lambda choice: choice[0])

    return best(0, 0)[1]


def _share(engine: lp.Engine, layers: range, items: list[Item], capacity: float) -> Share:
    """Fill the device with what needs it most. An item that is too large lets smaller ones in."""
    share = Share(engine, layers, [], [])
    for item in sorted(items, key=lambda item: (-_SPILL_ORDER.index(item.kind), item.layer)):
        if item.nbytes <= capacity:
            share.on_device.append(item)
            capacity -= item.nbytes
        else:
            share.on_host.append(item)
    return share


def _total(items: Sequence[Item]) -> int:
    return sum(item.nbytes for item in items)

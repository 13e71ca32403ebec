"""Spreading a decoder over several engines, and over host memory when its cards are too small.

Each engine gets a run of layers with their caches. The first also has all that is not a layer: the
embedding, the head and the sampler. Nothing here reads a weight.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import lapilli as lp
from lapilli.engine.engine import core_of
from lapilli.generate.memory import ROUNDING, MemoryNeeds, choose_layout, mebibytes
from lapilli.generate.specs import CacheLayout, SharedKeysAndValues

_SPILLED_CONTEXT = 8192  # the default where each byte of cache moves a weight off the card
# What goes to host memory first. A token reads few experts, and one row of a table.
EXPERTS, TABLES, DENSE, CACHE = "experts", "embedding tables", "other weights", "cache"
_SPILL_ORDER = (EXPERTS, TABLES, DENSE, CACHE)


class Item(NamedTuple):
    """A weight, or one layer's cache."""

    name: str  # a weight's is its name in the state dict
    layer: int | None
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
        return {item.layer or 0 for item in self.on_host if item.kind == CACHE}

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
    # The cache is sized as if for one device that has all the memory. Whole layers do not fill the
    # engines evenly, so what is left without a place is taken off that memory for another try.
    unusable = (len(rooms) - 1) * needs.work_bytes(needs.least_context())
    while True:
        free = sum(room.device for room in rooms) - unusable
        spills = not needs.fits(free) and any(room.host for room in rooms)
        host = sum(room.host for room in rooms) if spills else 0
        layout = (
            _spilled_layout(origin, needs, free, host)
            if spills
            else choose_layout(origin, needs, free)
        )
        items, work = [*weights, *_caches(layout)], needs.work_bytes(layout.context)
        capacities = [max(room.device - work, 0) / ROUNDING for room in rooms]
        hosts = [room.host / ROUNDING if spills else 0 for room in rooms]
        totals = [device + more for device, more in zip(capacities, hosts, strict=True)]
        shares, homeless = [], 0.0
        runs = _balanced_runs(items, cuts, totals)
        for room, layers, device, more in zip(rooms, runs, capacities, hosts, strict=True):
            own = [item for item in items if (item.layer or 0) in layers]
            shares.append(_share(room.engine, layers, own, device))
            homeless += max(_total(shares[-1].on_host) - more, work - room.device, 0)
        if not homeless:
            return Distribution(layout, shares)
        unusable += max(int(homeless), unusable // 2, 1)


def _rooms(engines: Sequence[lp.Engine]) -> list[_Room]:
    """Engines on one device share its memory, and all discrete cards share the host's."""
    uses = [engine.memory() for engine in engines]
    sharing = Counter(engine.device.index for engine in engines if not engine.device.is_emulated)
    rooms = []
    for engine, use in zip(engines, uses, strict=True):
        free = use.budget_bytes - use.live_bytes
        if (count := sharing[engine.device.index]) > 1:
            free = min(free, core_of(engine).runtime.pool.unclaimed() // count)
        is_discrete = engine.device.type == "discrete"
        host = use.host_budget_bytes - use.host_bytes if is_discrete else 0
        rooms.append(_Room(engine, max(free, 0), max(host, 0)))
    cards = max(sum(room.device for room in rooms if room.host), 1)
    return [room._replace(host=room.host * room.device // cards) for room in rooms]


def _spilled_layout(origin: str, needs: MemoryNeeds, free: int, host: int) -> CacheLayout:
    """Lay out a modest cache: by default it takes at most a quarter of the cards' memory."""
    if not needs.fits(free + host):
        return choose_layout(origin, replace(needs, host_bytes=host), free + host)  # it refuses
    context = needs.context
    if context is None:
        context = needs.longest_context(free + host, _SPILLED_CONTEXT)
        context = min(context, needs.sizes.default_context)
        while context > needs.least_context() and needs.layout(context).nbytes > free // 4:
            context = max(context // 2, needs.least_context())
    room = min(needs.needed_bytes(context) + max(free, 0) // 4, free + host)
    return choose_layout(origin, replace(needs, context=context), room)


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
        raise lp.ArgumentError(
            f"the {len(needs.specs)} layers of {origin} can be split over at most "
            f"{len(cuts) - 1} engines, not {engines}"
        )
    return sorted(cuts)


def _balanced_runs(
    items: Sequence[Item], cuts: Sequence[int], capacities: Sequence[float]
) -> list[range]:
    """Give each engine at least one layer, so that the fullest is as empty as it can be."""
    sizes = Counter[int]()
    for item in items:
        sizes[item.layer or 0] += item.nbytes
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
    """Move items to the host, by kind and from the last layer on, until the rest fits."""
    items = sorted(items, key=lambda i: (_SPILL_ORDER.index(i.kind), -(i.layer or 0), -i.nbytes))
    count, remaining = 0, _total(items)
    while remaining > capacity:
        remaining -= items[count].nbytes
        count += 1
    return Share(engine, layers, items[count:], items[:count])


def _total(items: Sequence[Item]) -> int:
    return sum(item.nbytes for item in items)

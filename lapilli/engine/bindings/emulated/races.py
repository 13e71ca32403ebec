"""Races: two invocations access the same bytes, one of them writes, and no barrier lies between.

Accesses are only logged. When a barrier ends an interval, any two accesses in it count as
unordered, whatever order the interpreter happened to give them. An interval without a write costs
nothing to check.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lapilli.engine.bindings.emulated.lanes import Lanes, MemoryName, Site
from lapilli.engine.bindings.emulated.values import Array

READ, WRITE, ATOMIC, ATOMIC_STORE = "read", "write", "atomic", "atomic store"
# A lone bool or 16-bit element is stored by atomics that clear and set its part of a word. Those
# do not race as atomics, so the part is also logged as this kind, which races with its own kind.
ELEMENT_STORE = "element store"
VERBS = {
    ELEMENT_STORE: "writes",
    READ: "reads",
    WRITE: "writes",
    ATOMIC: "atomically updates",
    ATOMIC_STORE: "atomically writes",
}
WHOLE_DISPATCH = 2**62  # lanes
_COMPACT_FROM = 2**22  # entries in a log
_ENTRIES_PER_ACCESS = 64  # an Access itself takes as much memory as this many
# A party is a lane or a run of lanes. Its id is its number in the dispatch, counted from 1, plus
# the tag of its access, which is a multiple of _TAG_UNIT. Two more ids stand for no single party.
_TAG_UNIT, _MOST_TAGS = 2**40, 2**20
_NOBODY, _SEVERAL = 0, -1


@dataclass(slots=True)
class Access:
    """One instruction's access by many lanes."""

    kind: str
    site: Site
    memory: MemoryName
    addresses: Array  # in bytes
    nbytes: int
    lanes: Array  # their numbers in the whole dispatch
    # The driver decides which lanes move a cooperative matrix. So each such access has a tag that
    # makes its lanes differ from those of every other access.
    tag: int = 0
    fenced: bool = False  # a memory barrier has followed it

    def units(self, unit: int) -> Array:
        """The units of memory that it covers, as [unit, lane]."""
        units: Array = self.addresses // unit + np.arange(self.nbytes // unit)[:, None]
        return units

    def subset(self, entries: Array) -> "Access":
        return replace(self, addresses=self.addresses[entries], lanes=self.lanes[entries])


_tags = itertools.count(1)


def new_tag() -> int:
    return (next(_tags) % _MOST_TAGS + 1) * _TAG_UNIT


class AccessLog:
    """The accesses to one memory since the last barrier of `scope` lanes.

    It reports conflicts between different runs of `party` lanes inside one such scope. Those
    inside a run belong to a narrower log, and those between scopes to a wider one.
    """

    def __init__(self, lanes: Lanes, party: int, scope: int) -> None:
        self.scope = scope
        self.accesses: list[Access] = []
        self._lanes, self._party = lanes, party
        self._room = _COMPACT_FROM

    def add(self, access: Access) -> None:
        self.accesses.append(access)
        self._room -= len(access.lanes) + _ENTRIES_PER_ACCESS
        if self._room < 0:
            self._compact()

    def end_interval(self, is_ordered: Callable[[Access], bool]) -> None:
        """Check the log, and forget what a barrier of the active lanes has ordered."""
        ordered = [access for access in self.accesses if is_ordered(access)]
        if not ordered:
            return
        self.check()
        lanes = self._lanes
        self.accesses = [access for access in self.accesses if not is_ordered(access)]
        if lanes.active.count != lanes.everyone.count:
            for access in ordered:
                elsewhere = ~lanes.active.on[access.lanes - lanes.first]
                if elsewhere.any():
                    self.accesses.append(access.subset(elsewhere))
        if not self.accesses:
            self._room = _COMPACT_FROM

    def finish(self) -> None:
        self.check()
        self.accesses, self._room = [], _COMPACT_FROM

    def check(self) -> None:
        by_kind: dict[str, list[Access]] = {READ: [], WRITE: [], ATOMIC: [], ELEMENT_STORE: []}
        by_kind[ATOMIC_STORE] = by_kind[ATOMIC]
        for access in self.accesses:
            by_kind[access.kind].append(access)
        if by_kind[WRITE]:
            self._compare(by_kind[WRITE], self.accesses)
        if by_kind[ATOMIC] and by_kind[READ]:
            self._compare(by_kind[ATOMIC], by_kind[READ])
        if by_kind[ELEMENT_STORE]:
            self._compare(by_kind[ELEMENT_STORE], by_kind[ELEMENT_STORE])

    def _parties(self, access: Access) -> Array:
        """The id of the party that made each entry of an access."""
        if self._party == 1:
            return access.lanes + (access.tag + 1)
        return access.lanes // self._party + 1

    def _scopes_of(self, parties: Array) -> Array:
        """The number of the scope in which each of these parties lies."""
        first_lanes = (parties - 1) % _TAG_UNIT * self._party
        return first_lanes // self.scope

    def _measure(self) -> tuple[int, int]:
        """The largest unit of bytes that no access splits, and the units up to the last in use."""
        bits, end = 0, 0
        for access in self.accesses:
            bits |= access.nbytes | int(np.bitwise_or.reduce(access.addresses))
            end = max(end, int(access.addresses.max()) + access.nbytes)
        unit = bits & -bits  # the lowest bit that is set in any address or size
        return unit, end // unit

    def _owners(self, writers: Sequence[Access], unit: int, count: int) -> Array:
        """For each of `count` units of memory, the id of one party that writes it."""
        owners = np.zeros(count, np.int64)  # _NOBODY
        for access in writers:
            owners[access.units(unit)] = self._parties(access)
        if writers[0].kind in (ATOMIC, ATOMIC_STORE):
            # Several parties may update a unit atomically, and then not even they may read it.
            for access in writers:
                units = access.units(unit)
                owners[units[owners[units] != self._parties(access)]] = _SEVERAL
        return owners

    def _compare(self, writers: Sequence[Access], others: Sequence[Access]) -> None:
        """Report each of `others` that uses memory which another party in its scope writes."""
        unit, count = self._measure()
        owners = self._owners(writers, unit, count)
        for access in others:
            units = access.units(unit)
            owner = owners[units]
            clashes = (owner != _NOBODY) & (owner != self._parties(access))
            if not clashes.any():
                continue
            in_same_scope = self._scopes_of(owner) == access.lanes // self.scope
            clashes &= in_same_scope | (owner == _SEVERAL)
            if clashes.any():
                part, entry = np.unravel_index(clashes.argmax(), clashes.shape)
                self._report(access, entry, int(units[part, entry]) * unit, writers)

    def _report(self, access: Access, entry: Any, address: int, writers: Sequence[Access]) -> None:
        lanes, lane, party = self._lanes, access.lanes[entry], self._parties(access)[entry]
        for writer in writers:
            rivals = (writer.addresses <= address) & (address < writer.addresses + writer.nbytes)
            rivals &= self._parties(writer) != party
            rivals &= writer.lanes // self.scope == lane // self.scope
            if rivals.any():
                rival = writer.lanes[rivals.argmax()]
                break
        else:
            return
        if lane // lanes.subgroup_size == rival // lanes.subgroup_size:
            between = "inside a subgroup"
        elif lane // lanes.padded_size == rival // lanes.padded_size:
            between = "between subgroups"
        else:
            between = "between workgroups"
        lanes.report(
            f"{'shared memory' if access.memory.is_shared else 'buffer'} race {between}",
            lanes.action(access.site, lane, f"{VERBS[access.kind]} {{memory}}", access.memory),
            lanes.action(writer.site, rival, f"{VERBS[writer.kind]} the same bytes", None),
        )

    def _compact(self) -> None:
        """Merge what a long loop has repeated, so that the log does not grow with its rounds."""
        self.check()
        alike = defaultdict(list)
        for access in self.accesses:
            key = access.kind, access.site, access.memory, access.nbytes, access.fenced
            alike[key].append(access)
        self.accesses = []
        for accesses in alike.values():
            merged = replace(
                accesses[0],
                addresses=np.concatenate([access.addresses for access in accesses]),
                lanes=np.concatenate([access.lanes for access in accesses]),
            )
            merged = merged.subset(np.lexsort((merged.addresses, merged.lanes)))
            is_new = (np.diff(merged.addresses) != 0) | (np.diff(merged.lanes) != 0)
            self.accesses.append(merged.subset(np.append(True, is_new)))
        self._room = max(_COMPACT_FROM, 3 * sum(len(access.lanes) for access in self.accesses))


def logs_for(lanes: Lanes, scopes: Sequence[int]) -> list[AccessLog]:
    """A log for each of the scopes, which are counts of lanes, the narrowest first."""
    sizes = sorted(set(scopes))
    return [AccessLog(lanes, party, scope) for party, scope in itertools.pairwise([1, *sizes])]

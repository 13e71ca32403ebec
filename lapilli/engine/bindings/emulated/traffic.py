"""What accesses would cost a card: sectors of global memory, and passes through shared banks.

Both are counted from SPIR-V's instructions as they stand, before a compiler merges or shares any.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from lapilli.engine.bindings.emulated.lanes import Lanes, MemoryName
from lapilli.engine.bindings.emulated.races import Access
from lapilli.engine.bindings.emulated.values import Array

SECTOR, CACHE_LINE = 32, 128  # bytes
BANK_ROW = 128  # bytes: 32 banks of 4


@dataclass
class BufferCost:
    requests: int = 0  # one for each instruction of each subgroup
    asked_bytes: int = 0  # by all lanes
    distinct_bytes: int = 0  # what the lanes of one request share counts once
    sectors: int = 0
    cache_lines: int = 0


@dataclass
class SharedCost:
    """Neighbouring lanes that ask for 128 bytes together are one phase, as on NVIDIA's cards.

    A phase takes a pass for each different word that it wants of its busiest bank.
    """

    phases: int = 0
    passes: int = 0


@dataclass
class Traffic:
    """The costs of one dispatch, by memory and kind of access."""

    buffers: dict[tuple[MemoryName, str], BufferCost] = field(
        default_factory=lambda: defaultdict(BufferCost)
    )
    shared: dict[tuple[MemoryName, str], SharedCost] = field(
        default_factory=lambda: defaultdict(SharedCost)
    )
    _fetched: dict[tuple[MemoryName, str], list[Array]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def count(self, lanes: Lanes, access: Access) -> None:
        if access.memory.is_shared:
            self._count_shared(lanes, access)
        else:
            self._count_buffer(lanes, access)

    def least_sectors(self, memory: MemoryName, kind: str) -> int:
        """The sectors that must move even if each workgroup's cache keeps all that it has seen."""
        return len(np.unique(np.concatenate(self._fetched[memory, kind])))

    def _count_buffer(self, lanes: Lanes, access: Access) -> None:
        key, subgroups = (access.memory, access.kind), access.lanes // lanes.subgroup_size
        cost, places = self.buffers[key], _distinct_pairs(subgroups, access.addresses)
        cost.requests += len(np.unique(subgroups))
        cost.asked_bytes += len(access.addresses) * access.nbytes
        cost.distinct_bytes += len(places) * access.nbytes
        cost.sectors += len(np.unique(places // SECTOR))
        cost.cache_lines += len(np.unique(places // CACHE_LINE))
        workgroups = access.lanes // lanes.padded_size
        self._fetched[key].append(_distinct_pairs(workgroups, access.addresses // SECTOR))

    def _count_shared(self, lanes: Lanes, access: Access) -> None:
        """A cooperative matrix is taken to move as with `ldmatrix`: 16 bytes of 8 rows a phase."""
        movers = np.arange(len(access.addresses)) if access.tag else access.lanes
        width = max(access.nbytes, 4)
        slots = BANK_ROW // width
        phase_size = min(slots, lanes.subgroup_size)
        wanted = _distinct_pairs(movers // phase_size, access.addresses // width)
        _, phase = np.unique(wanted >> 32, return_inverse=True)
        phases = int(phase[-1]) + 1
        loads = np.bincount(phase * slots + wanted % 2**32 % slots, minlength=phases * slots)
        cost = self.shared[access.memory, access.kind]
        cost.phases += phases
        cost.passes += int(loads.reshape(phases, slots).max(1).sum())


def _distinct_pairs(owners: Array, items: Array) -> Array:
    """Each pair as one number, with the owner in its high word."""
    pairs: Array = np.unique((owners << 32) | items)
    return pairs

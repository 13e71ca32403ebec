"""The buffers that all of an engine's captured programs work in.

A replay leaves nothing there that a later one needs, and the queue keeps replays in order, so
many programs cost only as much memory as the largest.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from lapilli.engine.bindings.protocol import Region
from lapilli.engine.runtime.memory import Storage
from lapilli.engine.runtime.runtime import Runtime
from lapilli.graph.memory import Placement

_arenas: "weakref.WeakValueDictionary[Runtime, Arena]" = weakref.WeakValueDictionary()


class Arena:
    """Lives as long as a program uses it. Callers hold the runtime's lock."""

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
        """Have a buffer of at least each size."""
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
        """Give back what only programs that are now gone needed."""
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

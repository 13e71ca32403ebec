"""Weights in the layouts that kernels want, kept from call to call.

A weight has one such copy at a time, and none when memory is short: a repack that is not kept is
made anew in scratch memory by each call.
"""

import operator
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lapilli.base.errors import OutOfMemoryError
from lapilli.engine.lowering.recipe import Extra
from lapilli.engine.runtime.memory import Pool, Storage
from lapilli.engine.runtime.monitor import Monitor

_MOST_PER_STORAGE = 64
_VERSION = operator.attrgetter("version")


@dataclass(eq=False)
class Repack:
    storage: Storage | None  # None once it has been given up
    part: Hashable
    versions: tuple[int, ...] | None = None  # its sources', when it was filled


class Claim(NamedTuple):
    """A "packed" extra, and the storages that it is computed from. It lives with the first."""

    extra: Extra
    sources: Sequence[Storage]

    @property
    def key(self) -> Hashable:
        return self.extra.tag, *[source.id for source in self.sources]

    @property
    def versions(self) -> tuple[int, ...]:
        return tuple(map(_VERSION, self.sources))

    def find(self) -> Repack | None:
        repack: Repack | None = (self.sources[0].repacks or {}).get(self.key)
        return repack if repack and repack.storage else None


class Repacks:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        # A WeakSet's callback is Python code, which would swallow a signal's exception.
        self._kept: set[weakref.ref[Repack]] = set()
        self.generation = 0  # rises when one is given up
        self.monitor: Monitor | None = None

    def claim(self, claims: Sequence[Claim]) -> list[Repack | None]:
        """The repacks that one call or program uses together; None for each that has no room."""
        found = [claim.find() for claim in claims]
        for index, claim in enumerate(claims):
            found[index] = found[index] or claim.find() or self._add(claim, found)
        return found

    def give_up_all(self) -> bool:
        """False if there were none."""
        kept = [repack for reference in list(self._kept) if (repack := reference())]
        for repack in kept:
            self._give_up(repack)
        return bool(kept)

    def _add(self, claim: Claim, needed: Sequence[Repack | None]) -> Repack | None:
        owner, extra = claim.sources[0], claim.extra
        kept = owner.repacks = owner.repacks or {}
        for key, other in list(kept.items()):
            in_the_way = other.part == extra.part or len(kept) >= _MOST_PER_STORAGE
            if other.storage is None or (in_the_way and other not in needed):
                self._give_up(kept.pop(key))
        has_room = self._pool.can_spare(extra.nbytes)
        if self.monitor is not None:
            self.monitor.repacked((claim.key, claim.versions), extra.nbytes, has_room=has_room)
        if not has_room:
            return None
        try:
            repack = kept[claim.key] = Repack(Storage(extra.nbytes, self._pool), extra.part)
        except OutOfMemoryError:
            return None
        self._kept.add(weakref.ref(repack, self._kept.discard))
        return repack

    def _give_up(self, repack: Repack) -> None:
        self.generation += 1
        self._kept.discard(weakref.ref(repack))
        repack.storage = None

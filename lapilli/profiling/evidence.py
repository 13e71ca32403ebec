"""What is noted of a line beyond its counts, to tell a trap from honest work. All is bounded."""

import weakref
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from lapilli.base.lru import Lru
from lapilli.engine.runtime.memory import Storage
from lapilli.engine.runtime.monitor import Cause, Recording

_KEPT = 1024  # a model's weights fit


@dataclass
class Tally:
    """A number of events, and their bytes."""

    count: int = 0
    nbytes: int = 0

    def add(self, nbytes: int) -> None:
        self.count += 1
        self.nbytes += nbytes


class Repeats:
    """Counts how often the same things come again. `most` is the tally of the commonest."""

    def __init__(self) -> None:
        self.most, self.again = Tally(), Tally()
        self._seen: Lru[Hashable, Tally] = Lru(_KEPT)

    def add(self, identity: Hashable, nbytes: int) -> None:
        if (tally := self._seen.get(identity)) is None:
            tally = self._seen.put(identity, Tally())
        else:
            self.again.add(nbytes)
        tally.add(nbytes)
        if tally.count > 1 and tally.nbytes > self.most.nbytes:
            self.most = tally


@dataclass
class RepeatedUpload(Tally):
    """The uploads of one array by one line."""

    dropped: int = 0  # how often the watched copy was gone by the next upload
    is_written: bool = False  # whether a copy has been written in place, and so must be fresh
    is_operand: bool = True  # False if the line itself asks for a matrix
    copy: "weakref.ref[Storage] | None" = None

    def note(self, storage: Storage, nbytes: int) -> None:
        self.add(nbytes)
        if self.copy is None or self.copy() is None:
            self.dropped += self.copy is not None
            self.copy = weakref.ref(storage)

    @property
    def could_be_shared(self) -> bool:
        """Whether one matrix could stand for all copies, which nothing writes to or keeps.

        Only one copy is watched at a time. In `x = lp.matrix(array)`, it is still alive during the
        next upload, so only every second upload finds it gone. A third leaves a margin below that.
        """
        return not self.is_written and 3 * self.dropped >= self.count


@dataclass
class CapturedCalls:
    """The calls that a line makes of the captured functions of one name."""

    calls: int = 0
    uncaptured: int = 0
    causes: Counter[Cause] = field(default_factory=Counter)
    made_anew: int = 0
    hashed: Counter[str] = field(default_factory=Counter)  # bytes in all, by name
    same_arguments: Tally = field(default_factory=Tally)  # copied again, in each call that did so
    _owner: "weakref.ref[object] | None" = None
    _arguments: Mapping[int, int] = field(default_factory=dict)

    def note_recording(self, recording: Recording) -> bool:
        """Return whether it is the first recording of a function that replaces a dead one."""
        self.causes[recording.cause] += 1
        if recording.cause.kind != "first" or (self._owner and self._owner() is not None):
            return False
        is_anew, self._owner = self._owner is not None, weakref.ref(recording.owner)
        self.made_anew += is_anew
        return is_anew

    def note_call(self, copied: Mapping[int, int] | None, hashed: Mapping[str, int]) -> None:
        self.calls += 1
        self.hashed.update(hashed)
        if copied is None:
            self.uncaptured += 1
            return
        if same := sum(copied[storage] for storage in copied.keys() & self._arguments.keys()):
            self.same_arguments.add(same)
        self._arguments = copied


class Evidence:
    """All that is noted of one site."""

    def __init__(self) -> None:
        self.cost = 0.0  # in floating-point operations, with memory traffic counted as some
        self.waits = 0
        self.dispatches_waited_for = 0  # of any line
        self.cost_waited_for = 0.0
        self.reads = Tally()
        self.rereads = Repeats()  # of unchanged storages
        self.uploads: Lru[bytes, RepeatedUpload] = Lru(_KEPT)  # by digest
        self.round_trips = Tally()  # uploads of bytes that had been read back
        self.captured: dict[str, CapturedCalls] = {}
        self.displaced_repacks, self.unkept_repacks = Repeats(), Repeats()
        self.weight_checks = Tally()
        self.graph_breaks = Counter[str]()  # by reason

    @property
    def calls_captured_code(self) -> bool:
        """Whether the line calls a captured function, as each run of a front end's model does."""
        return bool(self.captured)

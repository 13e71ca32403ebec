"""What a process remembers of a site's earlier events, to count its evidence. All is bounded."""

import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from msgspec import structs

from lapilli.base.lru import Lru
from lapilli.engine.runtime.memory import Storage
from lapilli.engine.runtime.monitor import Recording
from lapilli.profiling.counts import add_counts
from lapilli.profiling.evidence import CapturedCalls, Evidence, Repeats, Tally

_KEPT = 1024  # a model's weights fit


class RepeatTracker:
    """Counts how often the same things come again."""

    def __init__(self, repeats: Repeats) -> None:
        self._repeats = repeats
        self._seen: Lru[Hashable, Tally] = Lru(_KEPT)

    def add(self, identity: Hashable, nbytes: int) -> None:
        if (tally := self._seen.get(identity)) is None:
            tally = self._seen.put(identity, Tally())
        else:
            self._repeats.again.add(nbytes)
        tally.add(nbytes)
        if tally.count > 1 and tally.nbytes > self._repeats.most.nbytes:
            self._repeats.most = tally


@dataclass
class UploadTracker:
    """Follows the uploads of one array by one line, each of which makes a copy on the device."""

    uploads: Tally = field(default_factory=Tally)
    is_written: bool = False  # whether a copy has been written in place, and so must be fresh
    is_operand: bool = True  # False if the line itself asks for a matrix
    _watched_copy: "weakref.ref[Storage] | None" = None
    _freed_copies: int = 0  # of those that were watched

    def note(self, storage: Storage, nbytes: int) -> None:
        """Count an upload. Its copy is watched next, unless the watched one is still alive."""
        self.uploads.add(nbytes)
        if self._watched_copy is None:
            self._watched_copy = weakref.ref(storage)
        elif self._watched_copy() is None:
            self._freed_copies += 1
            self._watched_copy = weakref.ref(storage)

    @property
    def could_be_shared(self) -> bool:
        """Whether one matrix could replace all copies, since none is written to or kept.

        A script that keeps its copies frees none. A loop over `y = x + array` is seen to free one
        for each upload. A loop over `x = lp.matrix(array)` is seen to free one for every two, as
        the old `x` is still alive while the new one is uploaded. Both loops must count, also when
        they are short, so one freed copy for every three uploads is enough.
        """
        return not self.is_written and 3 * self._freed_copies >= self.uploads.count


class CallTracker:
    """Follows the calls that a line makes of the captured functions of one name."""

    def __init__(self, calls: CapturedCalls) -> None:
        self._calls = calls
        self._watched_function: weakref.ref[object] | None = None
        self._last_arguments: Mapping[int, int] = {}

    def note_recording(self, recording: Recording) -> bool:
        """Count a recording, and return whether its function was made anew."""
        calls, cause = self._calls, recording.cause
        add_counts(calls.causes, {cause.kind: {cause.reason: 1}})
        calls.peak_new_shapes = calls.recordings_for("shape")
        is_anew = cause.kind == "first" and self._replaces_freed_function(recording.owner)
        calls.made_anew += is_anew
        return is_anew

    def _replaces_freed_function(self, function: object) -> bool:
        """Whether a new captured function follows one that is gone. If so, it is watched next.

        A script that calls `lp.capture` in a loop drops each function. One that captures each of
        its layers also has many functions of one name, but keeps them, and that is no trap.
        """
        if self._watched_function is None:
            self._watched_function = weakref.ref(function)
            return False
        if self._watched_function() is not None:
            return False
        self._watched_function = weakref.ref(function)
        return True

    def note_call(self, copied: Mapping[int, int] | None, hashed: Mapping[str, int]) -> None:
        calls = self._calls
        calls.calls += 1
        add_counts(calls.hashed, hashed)
        if copied is None:
            calls.uncaptured += 1
            return
        if same := sum(copied[storage] for storage in copied.keys() & self._last_arguments.keys()):
            if not calls.same_arguments.count:
                calls.same_arguments.add(same)  # for the call before this one
            calls.same_arguments.add(same)
        self._last_arguments = copied


class SiteTracker:
    """The trackers of one site, and the evidence that they add to."""

    def __init__(self) -> None:
        self.evidence = Evidence()
        self.rereads = RepeatTracker(self.evidence.rereads)
        self.displaced_repacks = RepeatTracker(self.evidence.displaced_repacks)
        self.unkept_repacks = RepeatTracker(self.evidence.unkept_repacks)
        self._uploads: Lru[bytes, UploadTracker] = Lru(_KEPT)  # by digest
        self._calls: dict[str, CallTracker] = {}

    def uploads_of(self, digest: bytes) -> UploadTracker:
        return self._uploads.get(digest) or self._uploads.put(digest, UploadTracker())

    def calls_of(self, function: str) -> CallTracker:
        if function not in self._calls:
            calls = self.evidence.captured[function] = CapturedCalls()
            self._calls[function] = CallTracker(calls)
        return self._calls[function]

    def evidence_with_uploads(self) -> Evidence:
        """Return the evidence, with the uploads that one matrix could have replaced so far.

        A line that makes matrices of several arrays in turn is loading batches, which is no trap.
        """
        arrays = self._uploads.items()
        loads_batches = sum(not array.is_operand for _, array in arrays) > 1
        operands, matrices = {}, {}
        for digest, array in arrays:
            if array.could_be_shared and array.is_operand:
                operands[digest.hex()] = array.uploads
            elif array.could_be_shared and not loads_batches:
                matrices[digest.hex()] = array.uploads
        return structs.replace(
            self.evidence, repeated_operands=operands, repeated_matrices=matrices
        )

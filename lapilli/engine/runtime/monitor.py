"""What an engine tells `lapilli profile`. An engine that is not profiled has no monitor.

An `Observer` makes a captured program run op by op. A monitor leaves the work as it is, and only
adds timings to it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from lapilli.engine.bindings.protocol import BoundDispatch
from lapilli.engine.dtypes import Array
from lapilli.engine.runtime.memory import Storage

CauseKind = Literal["first", "shape", "number", "argument", "name", "module", "other"]
# The ONNX and PyTorch front ends cut a model into segments wherever the host needs a computed
# value, and capture each segment as a function. The first one has this name. The profiler looks
# for it, since a new shape there is a new shape of the inputs, which the script could pad.
FIRST_SEGMENT_NAME = "model"


class Cause(NamedTuple):
    """Why a captured function was recorded. `subject` is the argument or name at issue."""

    kind: CauseKind
    reason: str
    subject: str = ""


class Recording(NamedTuple):
    """One recording of a captured function."""

    function: str
    owner: object  # the captured function itself
    cause: Cause
    seconds: float
    hashed: Mapping[str, int]  # the bytes that each call hashes, by the name that leads to them


# This is told of each call of a program, with the bytes that the call copies in and out for each
# argument's storage id. It gets None if the function runs uncaptured instead.
OnCall = Callable[[Mapping[int, int] | None], None]


class Monitor(Protocol):
    """Its methods run on the thread that causes the event. All but `recorded` have the lock."""

    def queued(self, dispatches: Sequence[BoundDispatch]) -> Sequence[BoundDispatch]:
        """Return the dispatches to queue in the place of these."""

    def prepared(self, batch: Any, dispatches: Sequence[BoundDispatch]) -> Any:
        """Return what stands for a batch that may be queued many times, until it is `replayed`."""

    def replayed(self, batches: Sequence[Any]) -> Sequence[Any]:
        """Return the binding's batches to queue for these results of `prepared`."""

    def blocked(self, seconds: float) -> None:
        """The host has stood still for this long, to wait for work or because much was queued."""

    def waited(self, *, is_idle: bool) -> None:
        """The host has waited for queued work, and for all of it if the device `is_idle`."""

    def uploaded(self, storage: Storage, data: Array) -> None: ...

    def written(self, storage: Storage) -> None: ...

    def read(self, storage: Storage, data: Array) -> None: ...

    def built(self, pipeline: Any) -> None: ...

    def repacked(self, identity: Hashable, nbytes: int, *, has_room: bool) -> None:
        """A weight needs a repack that is not at hand. Equal identities have equal contents."""

    def recorded(self, recording: Recording) -> OnCall: ...

    def closing(self) -> None:
        """The engine is about to close, and can still be used."""

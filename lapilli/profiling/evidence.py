"""What is counted of a line beyond its costs, to tell a trap from honest work.

Each process saves its evidence, and the command adds that up before it gives any advice.
"""

from msgspec import Struct, field


class Tally(Struct):
    """A number of events, and their bytes."""

    count: int = 0
    nbytes: int = 0

    def add(self, nbytes: int) -> None:
        self.count += 1
        self.nbytes += nbytes


class Repeats(Struct):
    """How often the same things have come again."""

    most: Tally = field(default_factory=Tally)  # each coming of the thing that took most bytes
    again: Tally = field(default_factory=Tally)  # each coming of any thing, but for its first


class CapturedCalls(Struct):
    """The calls that a line makes of the captured functions of one name."""

    calls: int = 0
    uncaptured: int = 0
    causes: dict[str, dict[str, int]] = {}  # the recordings, by their cause's kind and reason
    peak_new_shapes: int = 0  # the most recordings for new shapes that any one process made
    made_anew: int = 0  # how often a new function had taken the place of one that was gone
    hashed: dict[str, int] = {}  # bytes in all, by name
    same_arguments: Tally = field(default_factory=Tally)  # the calls that copy the same matrices

    @property
    def recordings(self) -> int:
        return sum(map(self.recordings_for, self.causes))

    def recordings_for(self, kind: str) -> int:
        return sum(self.causes.get(kind, {}).values())


class Evidence(Struct):
    """All that is counted of one site."""

    cost: float = 0.0  # in floating-point operations, with memory traffic counted as some
    waits: int = 0
    dispatches_waited_for: int = 0  # of any line
    cost_waited_for: float = 0.0
    reads: Tally = field(default_factory=Tally)
    rereads: Repeats = field(default_factory=Repeats)  # of unchanged storages
    # These are the uploads that one matrix could have replaced, by the digest of their bytes.
    repeated_operands: dict[str, Tally] = {}  # of arrays that were passed to an op or a model
    repeated_matrices: dict[str, Tally] = {}  # of arrays that were passed to `lp.matrix`
    round_trips: Tally = field(default_factory=Tally)  # uploads of bytes that had been read back
    captured: dict[str, CapturedCalls] = {}  # by the function's name
    displaced_repacks: Repeats = field(default_factory=Repeats)
    unkept_repacks: Repeats = field(default_factory=Repeats)
    weight_checks: Tally = field(default_factory=Tally)
    graph_breaks: dict[str, int] = {}  # by Dynamo's reason

    @property
    def calls_captured_code(self) -> bool:
        """Whether the line calls a captured function, as each run of a front end's model does."""
        return bool(self.captured)

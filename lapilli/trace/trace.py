"""`Trace`: the ops of a run."""

from lapilli.base.tables import table
from lapilli.trace.records import Log


class Trace:
    def __init__(self, log: Log) -> None:
        self.ops = log.ops

    def __str__(self) -> str:
        return table(("#", "op", "scope"), [(o.index, o.contract.name, o.scope) for o in self.ops])

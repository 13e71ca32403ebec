"""Which of a program's outputs a fault, such as a bad index, would spoil.

A fault comes from a source: one of the program's ops, or an input that was computed from a fault.
A replay runs as one piece of work, so what depends on which source is worked out once, from the
graph. A set of sources is an integer with a bit for each.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from lapilli.base.lru import Lru
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.memory import Storage
from lapilli.engine.runtime.reports import Extent, Report, distinct, mark, reports_of
from lapilli.graph.graph import Block, Graph, Node, Value

_MOST_REPORTS = 4  # for one replay, since the host has to read each
_KEPT_GROUPINGS = 4
_Write = tuple[Storage, Extent, int]  # with the sources of what is written
# Successive writes of the same extent that depend on the same reports, which are given by number.
_WriteGroup = tuple[Extent, list[int], list[Storage]]


class Dependencies:
    """`report_of` gives each node that may meet a fault the number of its report in a replay."""

    def __init__(
        self, graph: Graph, reporting: Sequence[Node], written_arguments: Sequence[int]
    ) -> None:
        self._bits: dict[Hashable, int] = {}
        self._history: dict[Block, list[tuple[Extent, int]]] = defaultdict(list)
        self._outside_reads: dict[tuple[Storage, Extent], int] = {}
        self._outside_writes: list[_Write] = []
        self._arguments = [self._bit(value.block) for value in graph.arguments]
        faults = {node: self._bit(node) for node in reporting}
        for node in graph.nodes:
            sources = faults.get(node, 0)
            for value in filter(None, node.inputs):
                sources |= self._read(value)
            for value in filter(None, node.outputs):
                self._write(value, sources)
        copied_out = [*(graph.arguments[index] for index in written_arguments), *graph.results]
        self._copied_out = [self._read(value) for value in copied_out]

        self.report_of = self._shared_reports(faults)
        self._report_bits = [0] * len(set(self.report_of.values()))
        for node, number in self.report_of.items():
            self._report_bits[number] |= faults[node]
        self._reads = [(*read, bit) for read, bit in self._outside_reads.items()]
        self._outside_groups: Lru[tuple[int, ...], list[_WriteGroup]] = Lru(_KEPT_GROUPINGS)

    @property
    def report_count(self) -> int:
        return len(self._report_bits)

    def inherited(self, arguments: Sequence[Matrix]) -> list[tuple[int, Report]]:
        """Return the reports that a replay's inputs depend on, each once, with its sources."""
        reads = [read for read in self._reads if read[0].marks]
        for matrix, bit in zip(arguments, self._arguments, strict=True):
            if matrix.storage.marks:
                reads.append((matrix.storage, Extent.of(matrix.layout), bit))
        sources: dict[Report, int] = defaultdict(int)
        last: object = None
        for storage, extent, bit in reads:
            if (storage.marks, extent) != last:  # a decoder's caches all share one list of marks
                last, reports = (storage.marks, extent), reports_of(storage, extent)
            for report in reports:
                sources[report] |= bit
        return [(bits, report) for report, bits in sources.items()]

    def mark_outputs(
        self,
        inherited: Sequence[tuple[int, Report]],
        own: Sequence[Report],
        copied_out: Sequence[Matrix],
    ) -> None:
        """Mark all that a replay writes. `copied_out` has the written arguments and the results."""
        reports = [*own, *(report for _, report in inherited)]
        bits = (*self._report_bits, *(bit for bit, _ in inherited))
        copies = [
            (matrix.storage, Extent.of(matrix.layout), sources)
            for matrix, sources in zip(copied_out, self._copied_out, strict=True)
        ]
        if (outside := self._outside_groups.get(bits)) is None:
            outside = self._outside_groups.put(bits, _grouped(self._outside_writes, bits))
        for extent, numbers, storages in outside + _grouped(copies, bits):
            causes = distinct(reports[number] for number in numbers)
            old: object = None
            for storage in storages:  # a decoder's caches all share one list of marks
                if storage.marks != old:
                    old = storage.marks
                    mark(storage, extent, causes)
                    new = storage.marks
                storage.marks = new

    def _bit(self, source: Hashable) -> int:
        return self._bits.setdefault(source, 1 << len(self._bits))

    def _read(self, value: Value) -> int:
        """Return the sources of a value's bytes: of their last writes, or what they first held."""
        sources, extent = 0, Extent.of(value.layout)
        for written, its_sources in reversed(self._history[value.block]):
            if written.overlaps(extent.low, extent.high):
                sources |= its_sources
                if written.is_dense and written.low <= extent.low and extent.high <= written.high:
                    return sources
        if value.block.storage is None:
            return sources | self._bits.get(value.block, 0)  # only an argument has a bit
        read = value.block.storage, extent
        return sources | self._outside_reads.setdefault(read, self._bit(read))

    def _write(self, value: Value, sources: int) -> None:
        extent = Extent.of(value.layout)
        self._history[value.block].append((extent, sources))
        if value.block.storage:
            self._outside_writes.append((value.block.storage, extent, sources))

    def _shared_reports(self, faults: dict[Node, int]) -> dict[Node, int]:
        """Nodes share a report if their faults reach the same outputs.

        Where that takes too many reports, only the results and arguments are told apart, or none.
        """
        every_output = self._copied_out + [sources for _, _, sources in self._outside_writes]
        for outputs in (every_output, self._copied_out):
            reach = {node: tuple(bool(bit & s) for s in outputs) for node, bit in faults.items()}
            groups = list(dict.fromkeys(reach.values()))
            if len(groups) <= _MOST_REPORTS:
                return {node: groups.index(reached) for node, reached in reach.items()}
        return dict.fromkeys(faults, 0)


def _grouped(writes: Iterable[_Write], report_bits: Sequence[int]) -> list[_WriteGroup]:
    def key(write: _Write) -> tuple[Extent, list[int]]:
        return write[1], [number for number, bits in enumerate(report_bits) if bits & write[2]]

    groups = itertools.groupby(writes, key)
    return [(*shared, [storage for storage, _, _ in group]) for shared, group in groups]

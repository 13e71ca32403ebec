"""Pairing the results of two runs of one model, whose casts, fusions and weights' types differ.

Results are alike if they come from the same kind of op, in the same scope, and have as many
elements. Among several such, the one that is computed from the paired results wins.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from lapilli.engine.dtypes import FLOATS
from lapilli.trace.analysis import flow
from lapilli.trace.analysis.flow import Source
from lapilli.trace.format.records import SemanticDispatch

DEEPEST = 8  # ops without a partner, between two that have one
_CANDIDATES = 16
_CASTS = ("copy", "dequantize")
Key = tuple[str, str, int]


class Run:
    def __init__(self, ops: Sequence[SemanticDispatch]) -> None:
        self.ops, self.producers = ops, flow.producers(ops)

    def results(self) -> Iterator[tuple[Source, Key]]:
        for place, op in enumerate(self.ops):
            for slot, output in enumerate(op.outputs):
                maker = self.maker(Source(place, slot))
                name = maker.attributes.get("activation") or maker.contract.name
                if output and output.value and output.dtype in FLOATS and name not in _CASTS:
                    kind = str(name).removeprefix("quantized_")
                    yield Source(place, slot), (maker.scope, kind, output.layout.size)

    def maker(self, source: Source) -> SemanticDispatch:
        """The op, or the part of a fused one, that gives a result."""
        op = self.ops[source.op]
        parts = [part for part in op.parts if part.contract.name not in _CASTS] or [op]
        side_by_side = op.contract.name == "fused_projections" and len(parts) >= len(op.outputs)
        return parts[source.output - len(op.outputs) if side_by_side else -1]

    def ancestors(self, place: int, among: Collection[Source]) -> set[Source]:
        """The nearest results of those given that an op is computed from."""
        found, level = set(), {place}
        for _ in range(DEEPEST):
            sources = {s for op in level for each in self.producers[op] for s in each}
            found |= {source for source in sources if source in among}
            level = {source.op for source in sources if source not in among}
        return found


def matched(a: Run, b: Run) -> dict[Source, Source]:
    """For each result of `a` that has a partner, that one."""
    waiting: dict[Key, deque[Source]] = defaultdict(deque)
    for source, key in b.results():
        waiting[key].append(source)
    pairs: dict[Source, Source] = {}
    taken: set[Source] = set()
    for source, key in a.results():
        if not waiting[key]:
            continue
        wanted = {pairs[earlier] for earlier in a.ancestors(source.op, pairs)}
        misfits = {
            c: len(b.ancestors(c.op, taken) ^ wanted) for c in islice(waiting[key], _CANDIDATES)
        }
        pairs[source] = partner = min(misfits, key=misfits.__getitem__)
        waiting[key].remove(partner)
        taken.add(partner)
    return pairs

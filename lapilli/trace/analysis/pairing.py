"""Pairs the results of two runs of one model, whose casts, fusions and front ends may differ.

Results are alike if they come from the same kind of op, in the same scope, and have as many
elements. Among several such, the one that is computed from the paired results wins. A module's
last results also pair up whatever ops give them, since one front end's `linear` is the other's
`matmul` and `add`.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from lapilli.engine.dtypes import FLOAT32, FLOATS, Array
from lapilli.trace.analysis.axes import UnjudgedError
from lapilli.trace.analysis.flow import Source, producers
from lapilli.trace.analysis.scopes import module_path
from lapilli.trace.format.records import Operand, SemanticDispatch

DEEPEST = 8  # ops without a partner, between two that have one
_CANDIDATES = 16
_CASTS = ("copy", "dequantize")
# Each output of these fused ops comes from another of their last parts.
_SIDE_BY_SIDE = ("fused_projections", "fused_linears", "fused_rope_write")


class Key(NamedTuple):
    scope: str
    kind: str
    size: int


class Run:
    """The ops of one trace, and which results each of them reads."""

    def __init__(self, ops: Sequence[SemanticDispatch]) -> None:
        self.ops, self.producers = ops, producers(ops)

    def output(self, source: Source) -> Operand:
        output = self.ops[source.op].outputs[source.output]
        if output is None or not output.has_value:
            raise UnjudgedError
        return output

    def input_with(self, operand: Operand, results: Mapping[Source, Array]) -> Array:
        """An input in float32, with other values for the results that it is a view of."""
        layouts = [o.layout._replace(dtype=FLOAT32) for o in (operand, *map(self.output, results))]
        low, high = min(v.span[0] for v in layouts), max(v.span[1] for v in layouts)
        memory = np.zeros(high - low, np.float32)
        own, *views = (view.over(memory[view.span[0] - low :]) for view in layouts)
        own[...] = operand.view()
        for view, values in zip(views, results.values(), strict=True):
            view[...] = values
        return own

    def results(self) -> Iterator[tuple[Source, Key]]:
        """The float results that are more than a cast."""
        for place, op in enumerate(self.ops):
            for slot, output in enumerate(op.outputs):
                maker = self.maker(Source(place, slot))
                name = maker.attributes.get("activation") or maker.contract.name
                if output and output.value and output.dtype in FLOATS and name not in _CASTS:
                    kind = str(name).removeprefix("quantized_")
                    yield Source(place, slot), Key(maker.scope, kind, output.layout.size)

    def maker(self, source: Source) -> SemanticDispatch:
        """The op, or the part of a fused one, that gives a result."""
        op = self.ops[source.op]
        parts = [part for part in op.parts if not is_cast(part)] or [op]
        side_by_side = op.contract.name in _SIDE_BY_SIDE and len(parts) >= len(op.outputs)
        return parts[source.output - len(op.outputs) if side_by_side else -1]

    def axes(self, source: Source) -> list[int]:
        """A result's axes in its maker's order, which a fused write changes for its queries."""
        if (self.ops[source.op].contract.name, source.output) == ("fused_rope_write", 1):
            return [1, 0, 2]
        return list(range(len(self.output(source).shape)))

    def ancestors(self, place: int, among: Collection[Source]) -> set[Source]:
        """The nearest results of those given that an op is computed from."""
        found, level = set(), {place}
        for _ in range(DEEPEST):
            sources = {s for op in level for each in self.producers[op] for s in each}
            found |= {source for source in sources if source in among}
            level = {source.op for source in sources if source not in among}
        return found


def is_cast(op: SemanticDispatch) -> bool:
    return op.contract.name in _CASTS


def matched(a: Run, b: Run) -> dict[Source, Source]:
    """For each result of `a` that has a partner, that one. They come in the order of `a`."""
    keys = keyed_results(a, b)
    pairs = _paired(a, b, *keys, {})
    ends = _module_results(keys[0], pairs), _module_results(keys[1], set(pairs.values()))
    for source, partner in _paired(a, b, *ends, pairs).items():
        if a.maker(source).scope or b.maker(partner).scope:  # Unscoped ops are no module.
            pairs[source] = partner
    return dict(sorted(pairs.items()))


def keyed_results(a: Run, b: Run) -> tuple[dict[Source, Key], dict[Source, Key]]:
    """Return the results of each run with their keys, in which both spell a scope alike."""
    ours, theirs = dict(a.results()), dict(b.results())
    return _respelled(ours, theirs), _respelled(theirs, ours)


def _respelled(keys: Mapping[Source, Key], others: Mapping[Source, Key]) -> dict[Source, Key]:
    """Give each scope that the other run lacks as a module's path, as that run would spell it."""
    other_scopes = {key.scope for key in others.values()}
    known = set(map(module_path, other_scopes))

    def respelled(scope: str) -> str:
        path = module_path(scope, known)
        inside_root = path.partition(".")[2]  # One run may wrap all its modules, as in "model.".
        is_wrapped = inside_root in known and inside_root and path not in known
        return inside_root if is_wrapped and scope.startswith("/") else path

    paths = {scope: respelled(scope) for scope in {k.scope for k in keys.values()} - other_scopes}
    return {s: key._replace(scope=paths.get(key.scope, key.scope)) for s, key in keys.items()}


def _module_results(keys: Mapping[Source, Key], taken: Collection[Source]) -> dict[Source, Key]:
    """The last result of each stretch of ops in one scope, unless it is taken. It has no kind."""
    lasts = (list(group)[-1] for _, group in groupby(keys, lambda source: keys[source].scope))
    return {source: keys[source]._replace(kind="") for source in lasts if source not in taken}


def _paired(
    a: Run,
    b: Run,
    ours: Mapping[Source, Key],
    theirs: Mapping[Source, Key],
    earlier_pairs: Mapping[Source, Source],
) -> dict[Source, Source]:
    """The earlier pairs, and new ones between results of the same key."""
    waiting: dict[Key, deque[Source]] = defaultdict(deque)
    for source, key in theirs.items():
        waiting[key].append(source)
    pairs, taken = dict(earlier_pairs), set(earlier_pairs.values())
    for source, key in ours.items():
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

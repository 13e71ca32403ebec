"""Finds out whether two runs were given inputs of different shapes, as for two sequence lengths.

Such runs cannot be compared, since results that have the same size by chance would be paired.
Shapes may also differ for harmless reasons: a front end flattens or transposes, a cache is longer,
or one run computes only the last token's logits. So one result of another size proves nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

from lapilli.engine.dtypes import FLOATS
from lapilli.trace.analysis.flow import Source
from lapilli.trace.analysis.pairing import Key, Run, is_cast, keyed_results
from lapilli.trace.format.records import Operand, SemanticDispatch


class Mismatch(NamedTuple):
    """An op of A, and an operand whose shape is another in the op's counterpart in B."""

    op: SemanticDispatch
    verb: str  # "reads" for an input, and "gives" for a result
    ours: Operand
    theirs: Operand


class _Result(NamedTuple):
    op: SemanticDispatch
    output: Operand
    data: dict[int, Operand]  # the inputs of the run that the op reads, by slot

    def size(self) -> int:
        return self.output.layout.size

    def shapes(self) -> Hashable:
        return tuple(map(_lengths, (self.output, *self.data.values())))


def shape_mismatch(a: Run, b: Run) -> Mismatch | None:
    """Return the first sign that the runs have different shapes, or None if they can be compared.

    Counterparts are results of one kind of op in one scope. The runs differ if counterparts differ
    in shape because their data does, or if most counterparts differ in shape.
    """
    keys_a, keys_b = keyed_results(a, b)
    groups_b = _grouped(b, keys_b)
    agreeing = 0
    differing: list[tuple[_Result, _Result]] = []
    for name, group in _grouped(a, keys_a).items():
        others = groups_b.get(name, [])
        readers, other_readers = ([r for r in each if r.data] for each in (group, others))
        ours, theirs = _without_twins(readers, other_readers, _Result.shapes)
        if mismatch := next(_different_data(ours, theirs), None):
            return mismatch
        ours, theirs = _without_twins(group, others, _Result.size)
        agreeing += len(group) - len(ours)
        differing += zip(ours, theirs, strict=False)
    if len(differing) <= agreeing:
        return None
    result, other = differing[0]
    return Mismatch(result.op, "gives", result.output, other.output)


def _grouped(run: Run, keys: Mapping[Source, Key]) -> dict[tuple[str, str], list[_Result]]:
    groups = defaultdict(list)
    for source, key in keys.items():
        result = _Result(run.ops[source.op], run.output(source), _data(run, source.op))
        groups[key.scope, key.kind].append(result)
    return groups


def _data(run: Run, place: int) -> dict[int, Operand]:
    """Return an op's first operand and its integers, as far as the run was given them.

    Other operands may be weights. An op that writes in place has none, since it may fill a cache.
    """
    op = run.ops[place]
    written = {output.storage for output in op.outputs if output}
    if any(operand and operand.storage in written for operand in op.inputs):
        return {}
    return {
        slot: operand
        for slot, operand in enumerate(op.inputs)
        if operand and (slot == 0 or operand.dtype not in FLOATS) and _is_given(run, place, slot)
    }


def _is_given(run: Run, place: int, slot: int) -> bool:
    """Whether an input was written by no op of the trace, or is a cast of one that was not."""
    sources = run.producers[place][slot]
    return all(is_cast(run.ops[s.op]) and not any(run.producers[s.op]) for s in sources)


def _without_twins(
    ours: list[_Result], theirs: list[_Result], signature: Callable[[_Result], Hashable]
) -> tuple[list[_Result], list[_Result]]:
    """Return the results of each run that are left when those of one signature cancel out."""

    def left_over(results: list[_Result], others: list[_Result]) -> list[_Result]:
        twins, left = Counter(map(signature, others)), []
        for result in results:
            twins[signature(result)] -= 1
            if twins[signature(result)] < 0:
                left.append(result)
        return left

    return left_over(ours, theirs), left_over(theirs, ours)


def _different_data(ours: list[_Result], theirs: list[_Result]) -> Iterator[Mismatch]:
    for result, other in zip(ours, theirs, strict=False):
        # With the same result, a longer operand may be a table that the op looks up, unless it is
        # the op's only operand, as in a mean over the tokens.
        is_unary = all(sum(map(bool, each.op.inputs)) == 1 for each in (result, other))
        if is_unary or _differ(result.output, other.output):
            for slot in sorted(result.data.keys() & other.data.keys()):
                if _differ(result.data[slot], other.data[slot]):
                    yield Mismatch(result.op, "reads", result.data[slot], other.data[slot])


def _differ(ours: Operand, theirs: Operand) -> bool:
    """Whether two shapes differ by more than a transposition, or the merging of axes."""
    mine, other = _lengths(ours), _lengths(theirs)
    return ours.layout.size != theirs.layout.size or (len(mine) == len(other) and mine != other)


def _lengths(operand: Operand) -> tuple[int, ...]:
    return tuple(sorted(length for length in operand.shape if length != 1))

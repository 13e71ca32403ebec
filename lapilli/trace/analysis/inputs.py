"""Finds the inputs that two runs were given different values for, which is no op's fault.

An input is an operand that no op of the trace wrote. A trace does not say which inputs are weights,
and those are meant to differ by their rounding or quantisation. So an op's first operand, which is
its data, counts as different beyond what 16 bits explain, and any other only if it is unrelated.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from lapilli.engine.dtypes import FLOATS, INT32, Array
from lapilli.trace.analysis import text
from lapilli.trace.analysis.flow import Source
from lapilli.trace.analysis.pairing import DEEPEST, Run
from lapilli.trace.format.records import Operand, SemanticDispatch

_BEYOND_ROUNDING, _UNRELATED = 0.02, 0.5  # relative errors
_SAMPLE = 2**12  # about this many elements of an input are compared

_Inputs = dict[tuple[int, int], Operand]  # by the op's place and the operand's slot


class DifferentInput(NamedTuple):
    """An input of an op of A, and the operand that stands for it in B."""

    op: SemanticDispatch
    slot: int
    ours: Operand
    theirs: Operand

    def __str__(self) -> str:
        name = text.printable(self.op.contract.name)
        return f"input {self.slot} of op {self.op.index} ({name}), {self.ours}"

    def values_in_b(self) -> Array:
        """Return B's values in the shape and type of A's."""
        return self.theirs.view().reshape(self.ours.shape).astype(self.ours.dtype)


def different_inputs(
    a: Run, b: Run, pairs: Mapping[Source, Source]
) -> dict[tuple[int, int], DifferentInput]:
    """Return the inputs that differ, by the place of their op in A and their slot."""
    paired_a, paired_b = ({source.op for source in side} for side in (pairs, pairs.values()))
    found = {}
    for source, partner in pairs.items():
        ours, theirs = _inputs(a, source.op, paired_a), _inputs(b, partner.op, paired_b)
        for (place, slot), other in _left_over(ours, theirs):
            found[place, slot] = DifferentInput(a.ops[place], slot, ours[place, slot], other)
    return dict(sorted(found.items()))


def _inputs(run: Run, place: int, paired: Collection[int]) -> _Inputs:
    """Return the inputs of an op and of the unpaired ops before it, such as casts."""
    found, level = {}, {place}
    for _ in range(DEEPEST):
        for op in level:
            for slot, operand in enumerate(run.ops[op].inputs):
                is_given = operand and operand.value and not run.producers[op][slot]
                if operand and is_given and (operand.dtype in FLOATS or operand.dtype == INT32):
                    found[op, slot] = operand
        writers = {source.op for op in level for each in run.producers[op] for source in each}
        level = {op for op in writers if op not in paired}
    return found


def _left_over(ours: _Inputs, theirs: _Inputs) -> Iterator[tuple[tuple[int, int], Operand]]:
    """Yield each of our inputs that agrees with none of theirs, with the one that is left for it.

    Fusions and front ends order their operands differently, so slots need not be the same.
    """
    agreeing = [
        (mine, other)
        for mine in ours
        for other in theirs
        if _agree(ours[mine], theirs[other], is_data=mine[1] == other[1] == 0)
    ]
    spare = sorted(theirs.keys() - {other for _, other in agreeing})
    for key in sorted(ours.keys() - {mine for mine, _ in agreeing}):
        if alike := [other for other in spare if _are_alike(ours[key], theirs[other])]:
            # Positions and cache slots are alike, so the same slot decides where there is one.
            partner = next((other for other in alike if other[1] == key[1]), alike[0])
            spare.remove(partner)
            yield key, theirs[partner]


def _are_alike(ours: Operand, theirs: Operand) -> bool:
    is_same_kind = (ours.dtype in FLOATS) == (theirs.dtype in FLOATS)
    return is_same_kind and ours.layout.size == theirs.layout.size


def _agree(ours: Operand, theirs: Operand, *, is_data: bool) -> bool:
    if not _are_alike(ours, theirs):
        return False
    mine, other = ours.view(), theirs.view()
    if ours.dtype not in FLOATS:
        return np.array_equal(mine.ravel(), other.ravel())
    if is_data:
        return _error(mine, other) <= _BEYOND_ROUNDING
    # One front end's weight is the transpose of another's.
    step = mine.size // _SAMPLE | 1
    return any(_error(mine.flat[::step], x.flat[::step]) <= _UNRELATED for x in (other, other.T))


def _error(ours: Array, theirs: Array) -> float:
    """Return the relative error of the finite elements. A cast may have made others infinite."""
    x, y = (values.astype(np.float64).ravel() for values in (ours, theirs))
    finite = np.isfinite(x) & np.isfinite(y)
    difference, scale = (float(np.linalg.norm(values[finite])) for values in (y - x, x))
    return difference / scale if scale else math.inf if difference else 0.0

"""Which values of a run are its results, on which `drift` measures the effect of an error.

A float output is a result if no op computes floats from it. It is also one if it is only reduced to
a few numbers, as for a logged mean or a loss. Those numbers say little of it: the mean of a
normalised row is zero, whatever error the row has.
"""

from collections import defaultdict

from lapilli.engine.dtypes import FLOATS
from lapilli.trace.analysis.flow import Source
from lapilli.trace.analysis.pairing import Run
from lapilli.trace.format.records import SemanticDispatch

_FEW_NUMBERS = 16
_REDUCTIONS = {"sum", "mean", "prod", "max", "min", "var", "std", "logsumexp", "cross_entropy"}


def float_outputs(op: SemanticDispatch) -> list[int]:
    """Return the slots of an op's outputs that hold floats."""
    outputs = enumerate(op.outputs)
    return [slot for slot, o in outputs if o and o.value and o.layout.size and o.dtype in FLOATS]


def readers_of(run: Run) -> dict[Source, list[int]]:
    """Return, for each output that has any, the ops that compute floats from it, in order."""
    readers = defaultdict(list)
    for place, op in enumerate(run.ops):
        if float_outputs(op):
            for source in {source for sources in run.producers[place] for source in sources}:
                readers[source].append(place)
    return dict(readers)


def results_of(run: Run) -> list[Source]:
    """Return the run's results, in the order of their ops."""
    readers, results = readers_of(run), []
    ends_small: set[int] = set()  # the ops from which nothing comes but a few numbers
    summaries: set[int] = set()  # the reductions among those
    for place, op in reversed(list(enumerate(run.ops))):
        outputs = {Source(place, slot) for slot in float_outputs(op)}
        later = {reader for source in outputs for reader in readers.get(source, ())}
        reduces = op.contract.name in _REDUCTIONS
        is_small = all(run.output(source).layout.size <= _FEW_NUMBERS for source in outputs)
        if later <= ends_small and (is_small or (reduces and later)):
            ends_small.add(place)
            if reduces:
                summaries.add(place)
        for source in outputs:
            is_summarised = place not in summaries and summaries.issuperset(readers.get(source, ()))
            if source not in readers or is_summarised:
                results.append(source)
    return sorted(results)

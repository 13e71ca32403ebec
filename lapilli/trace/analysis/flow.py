"""Which ops wrote the bytes that each op reads."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lapilli.engine.dtypes import Array
from lapilli.trace.format.records import Operand, SemanticDispatch

_EXACT_BYTES = 2**26  # in a larger storage, a view counts as all that it spans


class Source(NamedTuple):
    op: int
    output: int


Sources = list[list[Source]]  # for each input of an op, the oldest first


def producers(ops: Sequence[SemanticDispatch]) -> list[Sources]:
    writes: dict[int, list[tuple[Operand, Source]]] = defaultdict(list)
    found = []
    for place, op in enumerate(ops):
        for operand in filter(None, op.inputs):
            earlier = writes[operand.storage]
            if earlier and earlier[-1][0].version != operand.version:
                earlier.clear()  # something that is not in the trace has written since
        found.append([last_writers(o, writes[o.storage]) if o else [] for o in op.inputs])
        for slot, output in enumerate(op.outputs):
            if output and output.layout.size:
                kept = [w for w in writes[output.storage] if not _covers(output, w[0])]
                writes[output.storage] = [*kept, (output, Source(place, slot))]
    return found


def _covers(write: Operand, other: Operand) -> bool:
    (low, high), (start, end) = write.layout.byte_span, other.layout.byte_span
    dense = write.layout.size * write.dtype.itemsize == high - low
    return write.layout == other.layout or (dense and low <= start and end <= high)


def last_writers(read: Operand, writes: Sequence[tuple[Operand, Source]]) -> list[Source]:
    """Return those of the writes to a storage whose bytes a view of it shows, the oldest first."""
    low, high = read.layout.byte_span
    near = [w for w in writes if w[0].layout.byte_span[0] < high and low < w[0].layout.byte_span[1]]
    if near and _covers(near[-1][0], read):
        return [near[-1][1]]
    end = max([high, *(write.layout.byte_span[1] for write, _ in near)])
    if not near or max(end, read.layout.size) > _EXACT_BYTES:
        return [source for _, source in near]
    open_bytes, found = np.zeros(end, np.uint8), []
    _marks(read, open_bytes)[...] = 1
    for write, source in reversed(near):
        if (own := _marks(write, open_bytes)).any():
            own[...] = 0
            found.append(source)
    return found[::-1]


def _marks(operand: Operand, memory: Array) -> Array:
    view = operand.layout.over(memory[operand.layout.byte_span[0] :])
    return view.view(f"u{operand.dtype.itemsize}")

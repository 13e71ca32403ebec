"""How a recurrent op finds each sequence's state.

The states of all sequences are the rows of one float32 matrix. A call's inputs are
`[sequences, length, ...]`, and its `slots` are int32 `[sequences, 3]`:

- the row that holds the sequence's state. One that the matrix lacks, such as -1, stands for zeros.
- the row that gets its new state. With one that the matrix lacks, the new state is dropped.
- the number of its tokens. They come last, after padding that is not read and whose result is zero.

No row may be written twice in a call, or be both read and written. So a call can be repeated, and
any number of sequences may go on from one state. The scheduler keeps this rule; no op checks it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lapilli.base.errors import DTypeError, LimitError, ShapeError
from lapilli.engine.dtypes import FLOAT32, INT32, Array
from lapilli.engine.layout import Layout, Spec

SLOT_WORDS = 3
NO_ROW = -1
_SAMPLE_TOKENS = 37  # more than two of a kernel's blocks, and few enough for a quick reference


class Slot(NamedTuple):
    """One sequence of a call, as a reference sees it."""

    state: Array  # in float64
    target: int | None
    tokens: slice


def check(op: str, states: Spec, slots: Spec, sequences: int) -> None:
    if states.dtype != FLOAT32:
        raise DTypeError(f"{op}: states is {states}, but must be float32")
    if slots.dtype != INT32:
        raise DTypeError(f"{op}: slots is {slots}, but must be int32")
    if slots.shape != (sequences, SLOT_WORDS):
        raise ShapeError(
            f"{op}: slots has shape {list(slots.shape)}, but must be {[sequences, SLOT_WORDS]} "
            "(two rows and a number of tokens for each sequence)"
        )


def read(states: Array, slots: Array, length: int) -> Iterator[Slot]:
    rows = range(len(states))
    for source, target, count in slots.tolist():
        state = states[source].astype(np.float64) if source in rows else np.zeros(states.shape[1:])
        first = length - min(max(count, 0), length)
        yield Slot(state, target if target in rows else None, slice(first, length))


def sample(sequences: int, length: int) -> Array:
    """Slots for a probe or for the tuner. All read the first row, and each writes a later one."""
    slots = [(0, 1 + index, min(length, _SAMPLE_TOKENS)) for index in range(sequences)]
    return np.array(slots, np.int32).reshape(sequences, SLOT_WORDS)


def push_constants(op: str, states: Layout, slots: Layout, length: int) -> dict[str, int]:
    """Those that `slots.glsl` reads."""
    if not states.is_contiguous:
        raise LimitError(f"{op}: the states must be contiguous")
    push = {"rows": states.shape[0], "places": length}
    return push | {"slots_sequence": slots.strides[0], "slots_step": slots.strides[1]}

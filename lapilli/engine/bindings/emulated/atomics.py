"""Atomic instructions. Lanes that meet at one cell take turns, the last lane first."""

from collections.abc import Callable

import numpy as np

from lapilli.engine.bindings.emulated.values import Array, signed

Update = Callable[..., Array]  # from a cell's old value and the operands to its new one

# These are associative, so many lanes at one cell need only a few steps.
_ASSOCIATIVE: dict[str, Update] = {
    "AtomicIAdd": np.add,
    "AtomicSMin": signed(np.minimum),
    "AtomicUMin": np.minimum,
    "AtomicSMax": signed(np.maximum),
    "AtomicUMax": np.maximum,
    "AtomicFMinEXT": np.fmin,
    "AtomicFMaxEXT": np.fmax,
    "AtomicAnd": np.bitwise_and,
    "AtomicOr": np.bitwise_or,
    "AtomicXor": np.bitwise_xor,
    "AtomicExchange": lambda old, new: new,
    "AtomicStore": lambda old, new: new,
}
UPDATES: dict[str, Update] = {
    **_ASSOCIATIVE,
    "AtomicLoad": lambda old: old,
    "AtomicISub": np.subtract,
    "AtomicFAddEXT": np.add,
    "AtomicCompareExchange": lambda old, new, expected: np.where(old == expected, new, old),
}


def apply(name: str, data: Array, cells: Array, *operands: Array) -> Array:
    """Update `data` at each lane's cell, and give the value that each lane found there."""
    order = len(cells) - 1 - np.argsort(cells[::-1], kind="stable")
    cells = cells[order]
    turns = np.arange(len(cells)) - np.searchsorted(cells, cells)
    run = _scan if name in _ASSOCIATIVE else _take_turns
    found = np.empty(len(cells), data.dtype)
    found[order] = run(UPDATES[name], data, cells, turns, *(value[order] for value in operands))
    return found


def _scan(update: Update, data: Array, cells: Array, turns: Array, *operands: Array) -> Array:
    """A prefix scan by doubling, over each run of lanes that have the same cell."""
    (combined,) = operands
    distance, last_turn = 1, turns.max()
    while distance <= last_turn:
        later = np.flatnonzero(turns >= distance)
        combined[later] = update(combined[later - distance], combined[later])
        distance *= 2
    before = data[cells]
    after = update(before, combined)
    is_last = np.append(turns[1:] == 0, True)
    data[cells[is_last]] = after[is_last]
    return np.where(turns == 0, before, np.roll(after, 1))


def _take_turns(update: Update, data: Array, cells: Array, turns: Array, *operands: Array) -> Array:
    found = np.empty(len(cells), data.dtype)
    by_turn = np.argsort(turns, kind="stable")
    for lanes in np.split(by_turn, np.cumsum(np.bincount(turns))[:-1]):
        found[lanes] = old = data[cells[lanes]]
        data[cells[lanes]] = update(old, *(value[lanes] for value in operands))
    return found

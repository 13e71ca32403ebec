"""Cutting a large op into pieces whose float64 references fit in memory.

Nothing here knows any op. A dimension may be cut if, on a small call with random values, its parts
give what the whole gives.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lapilli.engine.dtypes import FLOATS, Array
from lapilli.engine.layout import Spec
from lapilli.trace.analysis.axes import (
    Dimension,
    Piece,
    Signature,
    UnjudgedError,
    blanks,
    confirmed_cut,
)

MOST_ELEMENTS = 2**21  # of a piece's operands together
# Whole numbers above 32 are no axes. They may be distances, as a window is, that a trial must pass.
_FAR, _TRIAL_LENGTH, _TRIAL_ELEMENTS = 32, 72, 2**18


def pieces(whole: Piece) -> Iterator[Piece]:
    if whole.size <= MOST_ELEMENTS:
        return iter([whole])
    signature = whole.signature
    return _halved(whole, [axis for axis in signature.independent() if _may_cut(signature, axis)])


def _halved(piece: Piece, axes: Sequence[Dimension]) -> Iterator[Piece]:
    """Along whichever dimension leaves the smallest halves, while that gains a tenth."""
    options = []
    for axis in axes if piece.size > MOST_ELEMENTS else ():
        given = zip(piece.inputs, axis.inputs, strict=True)
        size = next(a.shape[place] for a, place in given if a is not None and place is not None)
        halves = piece.cut(axis, 0, size // 2), piece.cut(axis, size // 2, size)
        if size > 1 and all(half.signature.outputs() is not None for half in halves):
            options.append(halves)
    best = min(options, key=lambda halves: halves[1].size, default=None)
    if best is None or best[1].size > 0.9 * piece.size:
        yield piece
    else:
        for half in best:
            yield from _halved(half, axes)


def _may_cut(signature: Signature, axis: Dimension) -> bool:
    length = min(axis.size, _TRIAL_LENGTH)
    small = _shrunk(signature.resized(axis.inputs, length), axis)
    outputs = small.outputs()
    if outputs is None or _size(small) > 8 * _TRIAL_ELEMENTS:
        return False
    random = np.random.default_rng(0)
    inputs = [None if spec is None else _drawn(spec, random) for spec in small.inputs]
    trial, middle = (
        Piece(small.contract, small.attributes, {}, inputs, blanks(outputs)),
        length // 2,
    )
    try:
        known = trial.expect()
    except UnjudgedError:
        return False
    if any(each and np.ptp(each.value.astype(np.float64)) == 0 for each in known):
        return False  # a constant result shows nothing
    windows = (0, middle), (middle, length), (length - 1, length)
    return all(confirmed_cut(trial, known, axis, *window) for window in windows)


def _shrunk(signature: Signature, kept: Dimension) -> Signature:
    def accepted(other: Signature) -> Signature:
        return signature if other.outputs() is None else other

    for name, value in signature.attributes.items():
        if type(value) is int and abs(value) > _FAR:
            signature = accepted(replace(signature, attributes={**signature.attributes, name: 2}))
    for most in (_TRIAL_LENGTH, 2):
        for axis in signature.dimensions():
            pairs = zip(axis.inputs, kept.inputs, strict=True)
            apart = all(place is None or place != other for place, other in pairs)
            if apart and axis.size > most and (most > 2 or _size(signature) > _TRIAL_ELEMENTS):
                signature = accepted(signature.resized(axis.inputs, most))
    return signature


def _size(signature: Signature) -> int:
    return sum(spec.size for spec in (*signature.inputs, *(signature.outputs() or ())) if spec)


def _drawn(spec: Spec, random: np.random.Generator) -> Array:
    """Small whole numbers are good indices, and most functions take a fraction."""
    if spec.dtype in FLOATS:
        signs = random.choice([-1, 1], spec.shape)
        return np.asarray(signs * random.uniform(0.1, 2, spec.shape)).astype(spec.dtype)
    return np.asarray(random.integers(0, 2 if spec.dtype == bool else 4, spec.shape), spec.dtype)

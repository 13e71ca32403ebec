"""An op's dimensions, and the pieces that they cut a large call into.

A piece's float64 reference fits in memory. Nothing here knows any op: the dimensions are found from
the contract alone, and one may be cut if, on a small call with random values, its parts give what
the whole gives.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lapilli.engine.contract import Arithmetic, Contract, Expected
from lapilli.engine.dtypes import FLOATS, Array
from lapilli.engine.layout import Spec

Arrays = Sequence[Array | None]
Specs = Sequence[Spec | None]
Places = tuple[int | None, ...]
_MOST_GUESSES = 256
MOST_ELEMENTS = 2**21  # of a piece's operands together
# Whole numbers above 32 are no axes. They may be distances, as a window is, that a trial must pass.
_FAR, _TRIAL_LENGTH, _TRIAL_ELEMENTS = 32, 72, 2**18


class UnjudgedError(Exception):
    """An op cannot be judged. The message says why."""


class Dimension(NamedTuple):
    """Axes of one size that shrink together: one, or None, for each input and output."""

    size: int
    inputs: Places
    outputs: Places


def specs_of(operands: Sequence[Any]) -> list[Spec | None]:
    return [None if item is None else Spec(item.shape, item.dtype) for item in operands]


def blanks(specs: Specs) -> list[Array | None]:
    """Outputs that have only their shapes."""
    return [None if spec is None else np.broadcast_to(0, spec.shape) for spec in specs]


def cut(array: Array | None, place: int | None, window: slice) -> Array | None:
    return array if array is None or place is None else array[(slice(None),) * place + (window,)]


@dataclass(frozen=True)
class Signature:
    """A call without its values."""

    contract: Contract
    attributes: Mapping[str, Any]
    inputs: Specs

    def resized(self, places: Places, size: int) -> "Signature":
        def one(spec: Spec, place: int | None) -> Spec:
            shape = [size if axis == place else n for axis, n in enumerate(spec.shape)]
            return Spec(shape, spec.dtype)

        pairs = zip(self.inputs, places, strict=True)
        return replace(self, inputs=[spec and one(spec, place) for spec, place in pairs])

    def outputs(self) -> Specs | None:
        """None if the contract refuses the call."""
        try:
            return self.contract.outputs(self.inputs, self.attributes)
        except Exception:  # a custom op's rule may refuse in any way
            return None

    def readings(self) -> Iterator[Iterator[Dimension]]:
        """For each axis of an input, the sets of others that may grow with it, the fewest first."""
        shapes, outputs = [spec.shape if spec else () for spec in self.inputs], self.outputs() or ()
        for lead, shape in enumerate(shapes):
            for place in (place for place, size in enumerate(shape) if size > 1):
                guesses = itertools.islice(_guesses(shapes, lead, place), _MOST_GUESSES)
                yield self._accepted(guesses, shape[place], outputs)

    def dimensions(self) -> list[Dimension]:
        return list(dict.fromkeys(filter(None, (next(each, None) for each in self.readings()))))

    def independent(self) -> list[Dimension]:
        """Those that every output has. Whether their parts depend on each other is left open."""
        outputs = self.outputs() or ()
        return [
            axis
            for axis in dict.fromkeys(itertools.chain.from_iterable(self.readings()))
            if all(p is not None for p, spec in zip(axis.outputs, outputs, strict=True) if spec)
        ]

    def _accepted(
        self, guesses: Iterator[Places], size: int, outputs: Specs
    ) -> Iterator[Dimension]:
        """Doubling finds what belongs together, where halving could end in a broadcast."""
        for guess in guesses:
            if (doubled := self.resized(guess, 2 * size).outputs()) is not None:
                pairs = zip(outputs, doubled, strict=False)
                yield Dimension(size, guess, tuple(_grown(old, new, size) for old, new in pairs))


def _grown(old: Spec | None, new: Spec | None, size: int) -> int | None:
    if not (old and new and old.ndim == new.ndim):
        return None
    pairs = enumerate(zip(old.shape, new.shape, strict=True))
    return next((axis for axis, sizes in pairs if sizes == (size, 2 * size)), None)


def _guesses(shapes: Sequence[tuple[int, ...]], lead: int, place: int) -> Iterator[Places]:
    size = shapes[lead][place]
    alike = {
        i: [a for a, n in enumerate(s) if n == size] for i, s in enumerate(shapes) if i != lead
    }
    others = [index for index, places in alike.items() if places]
    for count in range(len(others) + 1):
        for chosen in itertools.combinations(others, count):
            for places in itertools.product(*(alike[index] for index in chosen)):
                guess = {lead: place, **dict(zip(chosen, places, strict=True))}
                yield tuple(map(guess.get, range(len(shapes))))


@dataclass(frozen=True)
class Piece:
    """A call with its values, or a part of one. `corners` says where each output's part begins."""

    contract: Contract
    attributes: Mapping[str, Any]
    arithmetic: Arithmetic
    inputs: Arrays
    outputs: Arrays
    corners: Mapping[tuple[int, int], int] | None = None  # by output and axis

    @property
    def signature(self) -> Signature:
        return Signature(self.contract, self.attributes, specs_of(self.inputs))

    @property
    def size(self) -> int:
        return sum(array.size for array in (*self.inputs, *self.outputs) if array is not None)

    def cut(self, axis: Dimension, start: int, stop: int) -> "Piece":
        window, corners = slice(start, stop), dict(self.corners or {})
        for key in ((output, p) for output, p in enumerate(axis.outputs) if p is not None):
            corners[key] = corners.get(key, 0) + start
        inputs = [cut(*pair, window) for pair in zip(self.inputs, axis.inputs, strict=True)]
        outputs = [cut(*pair, window) for pair in zip(self.outputs, axis.outputs, strict=True)]
        return replace(self, inputs=inputs, outputs=outputs, corners=corners)

    def in_whole(self, output: int, element: Sequence[Any]) -> tuple[int, ...]:
        corners = self.corners or {}
        return tuple(int(at) + corners.get((output, axis), 0) for axis, at in enumerate(element))

    def expect(self, inputs: Arrays | None = None) -> list[Expected | None]:
        """The reference of each output that has values, with an error for every element."""
        if not any(output is not None and output.size for output in self.outputs):
            return [None] * len(self.outputs)
        try:
            found = self.contract.expect(inputs or self.inputs, self.attributes, self.arithmetic)
            return [
                None if output is None or not output.size else _spread(expected, output.shape)
                for expected, output in zip(found, self.outputs, strict=True)
            ]
        except MemoryError:
            raise UnjudgedError("its reference does not fit in memory") from None
        except Exception as error:  # the attributes may be a file's, and the reference a user's
            raise UnjudgedError(f"it has no reference: {error or type(error).__name__}") from error


def _spread(expected: Expected | None, shape: tuple[int, ...]) -> Expected:
    if expected is None or np.shape(expected.value) != shape:
        raise ValueError(f"it does not give the shape {list(shape)}")
    return Expected(np.asarray(expected.value), np.broadcast_to(expected.error, shape))


def agrees(value: Array | None, reference: Expected) -> bool:
    """Equal but for float64's rounding, which is far below any bound on float32's."""
    if value is None or value.shape != reference.value.shape:
        return False
    ours, theirs = value.astype(np.float64), reference.value.astype(np.float64)
    with np.errstate(all="ignore"):
        close = np.abs(ours - theirs) <= 1e-3 * reference.error + 1e-12 * np.abs(theirs)
    return bool((close | (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))).all())


def confirmed_cut(
    piece: Piece, known: Sequence[Expected | None], axis: Dimension, start: int, stop: int
) -> tuple[Piece, list[Expected | None]] | None:
    """A part and its reference, if that is the same as the whole's `known` one is there."""
    part, window = piece.cut(axis, start, stop), slice(start, stop)
    try:
        found = part.expect() if part.signature.outputs() is not None else None
    except UnjudgedError:
        return None
    same = found is not None and all(
        new is None or (old is not None and agrees(cut(old.value, place, window), new))
        for old, new, place in zip(known, found, axis.outputs, strict=True)
    )
    return (part, found) if same and found else None


def pieces(whole: Piece) -> Iterator[Piece]:
    if whole.size <= MOST_ELEMENTS:
        return iter([whole])
    return _halved(whole, separable(whole.signature))


def separable(signature: Signature) -> list[Dimension]:
    """The dimensions along which a call's parts can be computed alone."""
    return [axis for axis in signature.independent() if _may_cut(signature, axis)]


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

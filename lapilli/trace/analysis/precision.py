"""The second test of a product: is its error as a whole that of the arithmetic that it declares?

An error is too large if many elements are beyond what float32 sums typically lose on this data. A
smaller one still shows if it follows, element by element, what rounding an operand would do.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lapilli.engine.contract import Expected, allowance
from lapilli.engine.dtypes import FLOATS, Array
from lapilli.ops import typical
from lapilli.trace.analysis.axes import Piece, confirmed_cut

_SAMPLE_LENGTH, _SAMPLE_SIZE = 32, 1024  # of a dimension, and of the outputs
_FEWEST = 16  # elements that say anything of the whole
_BEYOND = 0.15  # the share of elements past the typical error
_SUSPECT, _CERTAIN = 4.0, 5.5  # standard errors
References = Sequence[Expected | None]


def _keeping(bits: int, *, nearest: bool) -> Callable[[Array], Array]:
    """Rounding to so many bits of fraction, with float32's range."""

    def rounded(array: Array) -> Array:
        words, dropped = array.astype(np.float32).view(np.uint32), np.uint32(23 - bits)
        if nearest:
            words = words + (np.uint32(2 ** (22 - bits) - 1) + (words >> dropped & np.uint32(1)))
        return np.where(np.isfinite(array), (words >> dropped << dropped).view(np.float32), array)

    return rounded


class _Rounding(NamedTuple):
    name: str
    bits: int
    apply: Callable[[Array], Array]


_ROUNDINGS = [
    _Rounding(f"{how} to {name}", bits, _keeping(bits, nearest=how == "rounded"))
    for how in ("rounded", "truncated")
    for name, bits in (("float16 or TF32", 10), ("bfloat16", 7))
]
_FLOAT16 = _Rounding("rounded to float16", 10, lambda a: a.astype(np.float16).astype(np.float32))


@dataclass(frozen=True)
class Imprecision:
    resembles: str | None
    ratio: float  # the error's root mean square, over what is typical at most

    def __str__(self) -> str:
        like = f"it resembles {self.resembles}" if self.resembles else "it resembles no rounding"
        size = f" ({self.ratio:.2g} times the most that is typical)" if self.ratio > 1 else ""
        return f"its error{size} is not that of its declared arithmetic; {like}"


def imprecision(piece: Piece, references: References) -> Imprecision | None:
    """How an op that multiplies is less precise than it declares, if it is."""
    if not (piece.contract.multiplies or piece.contract.arithmetics):
        return None
    with np.errstate(all="ignore"):
        errors = _Errors(_sample(piece, references))
        if len(errors.found) < _FEWEST:
            return None
        large = np.mean(np.abs(errors.found) > 1) >= _BEYOND
        finest = {"float16": 9, "": 23}.get(str(piece.arithmetic.get("rounded", "")), 0)
        finest *= "integer_dots" not in piece.arithmetic
        possible = [rounding for rounding in _ROUNDINGS if rounding.bits <= finest]
        # Truncating, or rounding only one operand, moves the result partly as these do.
        firsts = (errors.moved(r, errors.factors) for r in possible if "rounded" in r.name)
        if not large and not any(abs(errors.following(moved)) > _SUSPECT for moved in firsts):
            return None
        resembles = errors.best(possible + [_FLOAT16] * bool(large))
        if large and not resembles and errors.is_like_float16_sums():
            resembles = "float16 accumulation"
        return Imprecision(resembles, _rms(errors.found)) if large or resembles else None


def _sample(piece: Piece, references: References) -> Piece:
    """The last rows and columns, which a causal op too can compute alone."""

    def outputs() -> int:
        return sum(output.size for output in piece.outputs if output is not None)

    for axis in piece.signature.independent() if outputs() > _SAMPLE_SIZE else ():
        pairs = zip(piece.inputs, axis.inputs, strict=True)
        if any(a is not None and p is not None and a.shape[p] != axis.size for a, p in pairs):
            continue  # another reading of it has been cut
        kept = max(min(_SAMPLE_LENGTH, axis.size // 4), -(-_SAMPLE_SIZE * axis.size // outputs()))
        if kept < axis.size:
            part = confirmed_cut(piece, references, axis, axis.size - kept, axis.size)
            piece, references = part or (piece, references)
    return piece


class _Errors:
    """Each element's error as a multiple of the most that is typical for it."""

    def __init__(self, piece: Piece) -> None:
        self._piece = piece
        with typical.expected():
            usual = self._outputs(piece.expect())
        actual = _joined(output for output, _ in usual)
        self._exact = _joined(e.value for _, e in usual)
        self._scales = _joined(allowance(e, output.dtype) for output, e in usual)
        self._kept = np.isfinite(actual + self._exact + self._scales) & (self._exact != 0)
        self.found = self._scaled(actual)
        # The rounding of the result alone says nothing, and may equal that of an operand.
        stored = _joined(e.value.astype(output.dtype) for output, e in usual)
        self._telling = ((actual != stored) & (actual != 0))[self._kept]
        self.factors = [
            place
            for place, array in enumerate(piece.inputs)
            if array is not None and array.dtype in FLOATS and array.ndim > 1
        ]

    def moved(self, rounding: _Rounding, places: Sequence[int]) -> Array:
        """What rounding these inputs would do."""
        given = self._piece.inputs
        inputs = [
            a if a is None or place not in places else rounding.apply(a)
            for place, a in enumerate(given)
        ]
        if all(old is new or (old == new).all() for old, new in zip(given, inputs, strict=True)):  # type: ignore[union-attr]
            return np.zeros_like(self.found)
        values = _joined(e.value for _, e in self._outputs(self._piece.expect(inputs)))
        return np.asarray(np.nan_to_num(self._scaled(values), posinf=0, neginf=0))

    def following(self, moved: Array) -> float:
        """By how many standard errors the two go together."""
        found, moved = self._distinct(moved)
        products = (found - found.mean()) * (moved - moved.mean()) if len(found) else found
        return float(products.sum() / (np.sqrt((products**2).sum()) or 1))

    def best(self, roundings: Sequence[_Rounding]) -> str | None:
        """The rounding that leaves the least unexplained, of those that the error follows."""
        fits = []
        for rounding in roundings:
            each = [self.moved(rounding, [place]) for place in self.factors]
            for moved in filter(np.any, [*each, sum(each, np.zeros_like(self.found))]):
                found, own = self._distinct(moved)
                left = _rms(found - own) / _rms(found)
                if self.following(moved) > _CERTAIN and left < 0.9:
                    # Float16 differs from TF32 only in its range, and must show that it does.
                    fits.append((left + 0.1 * (rounding is _FLOAT16), rounding.name))
        return f"operands {min(fits)[1]}" if fits else None

    def is_like_float16_sums(self) -> bool:
        with typical.expected("float16"):
            errors = _joined(e.error for _, e in self._outputs(self._piece.expect()))
        return bool(1 / 300 < _rms(self.found) / _rms((errors / self._scales)[self._kept]) < 10)

    def _distinct(self, moved: Array) -> Array:
        """Equal sums err equally, and count once."""
        pairs = np.stack([self.found, moved])[:, self._telling].astype(np.float32)
        return np.asarray(np.unique(pairs, axis=1), np.float64)

    def _scaled(self, values: Array) -> Array:
        return np.asarray(((values - self._exact) / self._scales)[self._kept])

    def _outputs(self, references: References) -> list[tuple[Array, Expected]]:
        pairs = zip(self._piece.outputs, references, strict=True)
        return [(output, e) for output, e in pairs if output is not None and e is not None]


def _joined(arrays: Iterator[Array | float]) -> Array:
    return np.concatenate([np.zeros(0), *(np.asarray(a, np.float64).ravel() for a in arrays)])


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2))) if values.any() else 2.0**-1000

"""Recognises a function, a factor, an offset or another order between two arrays."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from lapilli.engine.dtypes import Array
from lapilli.ops.elementwise.functions import FUNCTIONS
from lapilli.trace.analysis.compare.layouts import MOST_PERMUTED_AXES, distance

ROTATIONS = {True: "interleaved pairs (2i, 2i + 1)", False: "split halves (i, i + d/2)"}
_MOST_ORDERED = 4096  # entries of an axis whose order is searched for
_FEWEST_PER_ENTRY = 4  # values, from which an entry's own factor, offset or partner is told
_LEAST_DROPOUT_SCALE = 1.005

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    name: FUNCTIONS[name].compute
    for name in ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
}
_NORMALISATIONS: dict[str, Callable[[Array, int], Array]] = {
    "softmax": lambda x, axis: np.exp(x - np.logaddexp.reduce(x, axis, keepdims=True)),
    "log_softmax": lambda x, axis: x - np.logaddexp.reduce(x, axis, keepdims=True),
    "an L2 normalisation": lambda x, axis: x / np.linalg.norm(x, axis=axis, keepdims=True),
}


@dataclass
class Mismatch:
    """Two arrays of one shape that are further apart than noise explains."""

    ours: Array
    theirs: Array
    allowed: float  # the distance that noise explains
    has_batch: bool = False  # whether the first axis is the batch's, along which no bias lies

    @functools.cached_property
    def error(self) -> float:
        return distance(self.ours, self.theirs)

    def is_gone_in(self, mended: Array) -> bool:
        """Whether undoing a mistake has removed most of the error, and left only noise."""
        return distance(mended, self.theirs) <= min(self.allowed, self.error / 3)

    def patterns(self) -> Iterator[str]:
        """Yield a sentence for each pattern that fits, the simplest first."""
        if is_dropout(self.ours, self.theirs, self.allowed):
            yield "The reference has dropout here, and ours does not; call eval() on the reference."
        yield from _one_sided_function(self)
        yield from _wrong_scale(self)
        yield from _wrong_order(self)


def is_dropout(before: Array, after: Array, allowed: float) -> bool:
    """Whether some values have become zeros, and all the others have grown by one factor."""
    if before.shape != after.shape or not before[after == 0].any():
        return False
    x, y = (array[after != 0].astype(np.float64) for array in (before, after))
    if x.size < _FEWEST_PER_ENTRY:
        return False
    scale = np.vdot(x, y) / np.vdot(x, x)
    return bool(scale > _LEAST_DROPOUT_SCALE + allowed) and distance(scale * x, y) <= 2 * allowed


def _one_sided_function(mismatch: Mismatch) -> Iterator[str]:
    """Find an activation or a normalisation that only one of the two ends with."""
    ours, theirs = mismatch.ours, mismatch.theirs
    if ours.size < 2:
        return
    functions = dict(ACTIVATIONS)
    for axis in reversed(range(ours.ndim)):
        for name, function in _NORMALISATIONS.items():
            along = f"{name} along {_axis_name(ours, axis)}"
            functions[along] = functools.partial(_along, function, axis)
    reverse = Mismatch(theirs, ours, mismatch.allowed)
    for side, each in (("the reference", mismatch), ("ours", reverse)):
        errors = {name: distance(f(each.ours), each.theirs) for name, f in functions.items()}
        name = min(errors, key=errors.__getitem__)
        if each.is_gone_in(functions[name](each.ours)):
            yield f"Only {side} applies {name} here."


def _along(function: Callable[[Array, int], Array], axis: int, x: Array) -> Array:
    return function(x, axis)


def _wrong_scale(mismatch: Mismatch) -> Iterator[str]:
    ours, theirs = mismatch.ours, mismatch.theirs
    if ours.size < _FEWEST_PER_ENTRY or not np.isfinite(ours - theirs).all():
        return
    factor, offset = np.vdot(ours, theirs) / np.vdot(theirs, theirs), np.mean(ours - theirs)
    if mismatch.is_gone_in(ours / factor):
        yield f"Ours is the reference times a constant factor of {_number(float(factor), 1)}."
    if mismatch.is_gone_in(ours - offset):
        yield f"Ours is the reference plus a constant offset of {offset:.4g}."
    for axis in reversed(range(ours.ndim)):
        others = tuple(other for other in range(ours.ndim) if other != axis)
        if ours.size < _FEWEST_PER_ENTRY * ours.shape[axis]:
            continue
        where = _axis_name(ours, axis)
        if mismatch.is_gone_in(ours - np.mean(ours - theirs, others, keepdims=True)):
            cause = "" if mismatch.has_batch and not axis else ", as from a wrong or missing bias"
            yield f"Each entry along {where} has its own offset{cause}."
        products, squares = (np.sum(ours * x, others, keepdims=True) for x in (theirs, ours))
        if mismatch.is_gone_in(ours * products / squares):
            yield f"Each entry along {where} has its own factor."


def _number(value: float, usual: float) -> str:
    """With enough digits to tell it from the usual value."""
    return f"{value:.4g}" if abs(value - usual) > 0.01 else f"{value:.8g}"


def _axis_name(array: Array, axis: int) -> str:
    return f"axis {axis} of {list(array.shape)}"


def _wrong_order(mismatch: Mismatch) -> Iterator[str]:
    ours, theirs = mismatch.ours, mismatch.theirs
    if not 0 < ours.ndim <= MOST_PERMUTED_AXES or not np.isfinite(ours - theirs).all():
        return
    for axes in itertools.islice(itertools.permutations(range(ours.ndim)), 1, None):
        if mismatch.is_gone_in(ours.transpose(axes).reshape(theirs.shape)):
            yield f"Ours is transposed: it agrees with its axes in the order {list(axes)}."
        if mismatch.is_gone_in(
            ours.reshape([ours.shape[a] for a in axes]).transpose(np.argsort(axes))
        ):
            yield "Ours is transposed and then reshaped, as when a reshape stands for a transpose."
    for head_dim, is_interleaved in rotary_layouts(ours.shape[-1]):
        if mismatch.is_gone_in(reordered(head_dim, not is_interleaved, ours)):
            order, other = ROTATIONS[is_interleaved], ROTATIONS[not is_interleaved]
            yield (
                f"Ours is a permutation of the reference: in each head of {head_dim}, it has "
                f"{order} where the reference has {other}."
            )
    for axis in reversed(range(ours.ndim)):
        order_ = _order_along(ours, theirs, axis)
        if order_ is not None and mismatch.is_gone_in(ours.take(order_, axis)):
            yield f"Ours is a permutation of the reference along {_axis_name(ours, axis)}."
    # Any two samples of one distribution are alike once sorted, to within 1 / sqrt(size).
    apart = distance(np.sort(ours, None), np.sort(theirs, None))
    if apart <= min(mismatch.allowed, mismatch.error / 100, 0.1 / np.sqrt(ours.size)):
        yield "Ours is a permutation of the reference, as from a wrong reshape or transpose."


def _order_along(ours: Array, theirs: Array, axis: int) -> Array | None:
    """For each of the reference's slices the nearest of ours, if that gives each just once."""
    count = ours.shape[axis]
    if count > _MOST_ORDERED or ours.size < _FEWEST_PER_ENTRY * count:
        return None
    x, y = (np.moveaxis(array, axis, 0).reshape(count, -1) for array in (ours, theirs))
    order: Array = np.argmin(np.sum(x * x, 1) - 2 * y @ x.T, 1)
    return order if len(set(order)) == count else None


def rotary_layouts(width: int) -> Iterator[tuple[int, bool]]:
    """Each width that a head may have, with whether ours is the one that interleaves its pairs."""
    head_dims = [size for size in range(4, min(width, 512) + 1, 2) if not width % size]
    return itertools.product(reversed(head_dims), (True, False))


def reordered(head_dim: int, interleave: bool, x: Array) -> Array:
    """Take each head's elements from split halves to interleaved pairs, or back."""
    heads = x.reshape(-1, 2, head_dim // 2) if interleave else x.reshape(-1, head_dim // 2, 2)
    return heads.swapaxes(1, 2).reshape(x.shape)

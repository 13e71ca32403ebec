"""Recognises known mistakes. A hint is given only if undoing the mistake removes the difference."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from lapilli.engine.dtypes import Array
from lapilli.trace.analysis.compare.dataflow import View
from lapilli.trace.analysis.compare.layouts import MOST_PERMUTED_AXES, Arrangement, distance
from lapilli.trace.analysis.compare.simulation import (
    Inputs,
    Repair,
    Simulation,
    Variation,
    with_attributes,
)
from lapilli.trace.format.records import SemanticDispatch

_EPSILONS = (1e-5, 1e-6, 1e-12, 1e-8, 1e-7, 1e-4, 1e-3, 1e-2)
_ROTARY_BASES = (1e4, 5e4, 1e5, 5e5, 1e6, 1e7, 1e3, 1e2)
_OTHER_GELU = {"gelu": "gelu_tanh", "gelu_tanh": "gelu"}
_GELU_NAMES = {"gelu": "the exact GELU, with erf", "gelu_tanh": "GELU's approximation by tanh"}
_ROTATIONS = {True: "interleaved pairs (2i, 2i + 1)", False: "split halves (i, i + d/2)"}
_MOST_REPAIRED_OPS = 24
_MOST_ORDERED = 4096  # entries of an axis whose order is searched for
_FEWEST_PER_ENTRY = 4  # values, from which an entry's own factor, offset or partner is told


@dataclass
class Difference:
    """A value that differs from the reference, and the means to compute it in other ways."""

    simulation: Simulation
    view: View
    fit: Arrangement
    places: list[int]  # of the ops that it was computed by
    starts: Mapping[Hashable, View]  # the pinned values that those read, by their pins' owners
    added: float
    allowed: float

    @functools.cached_property
    def ours(self) -> Array:
        return self.computed(Variation())

    @functools.cached_property
    def theirs(self) -> Array:
        return self.fit.expected.astype(np.float64).squeeze()

    def computed(self, variation: Variation) -> Array:
        values = self.fit.of(self.simulation.compute(self.view, variation)[0])
        return values.astype(np.float64).squeeze()

    def is_gone_in(self, mended: Array) -> bool:
        return distance(mended, self.theirs) <= min(self.allowed, self.added / 3)


def hint(difference: Difference) -> str:
    """A sentence on the mistake that fits, or nothing."""
    if not np.isfinite(difference.added):
        return "Only one of the two has a NaN or an infinity."
    sentences = itertools.chain(
        _wrong_settings(difference),
        _wrong_scale(difference),
        _wrong_order(difference),
        _wrong_rotation(difference),
    )
    return next(sentences, "")


def _wrong_settings(difference: Difference) -> Iterator[str]:
    """Try other attributes, in all ops of one kind at once, and each weight transposed."""
    flow, groups = difference.simulation.flow, dict[str, dict[int, Repair]]()
    for place in difference.places[-_MOST_REPAIRED_OPS:]:
        for sentence, repair in _repairs(flow.ops[place], flow.reads[place]):
            groups.setdefault(sentence, {})[place] = repair
    mended = {s: difference.computed(Variation(repairs=repairs)) for s, repairs in groups.items()}
    for sentence in sorted(mended, key=lambda s: distance(mended[s], difference.theirs)):
        if difference.is_gone_in(mended[sentence]):
            yield sentence


def _repairs(op: SemanticDispatch, reads: list[View | None]) -> Iterator[tuple[str, Repair]]:
    name, attributes = op.contract.name, op.attributes
    if "eps" in attributes:
        for eps in _EPSILONS:
            sentence = f"Ours has eps={attributes['eps']:.3g}, and it agrees with eps={eps:g}."
            yield sentence, with_attributes(eps=eps)
    if (gelu := attributes.get("activation") or name) in _OTHER_GELU:
        other = _OTHER_GELU[gelu]
        repair = _as_op(other) if gelu == name else with_attributes(activation=other)
        yield f"Ours is {_GELU_NAMES[gelu]}, and the reference has {_GELU_NAMES[other]}.", repair
    if "interleaved" in attributes:
        is_interleaved = bool(attributes["interleaved"])
        yield _rotation(is_interleaved), with_attributes(interleaved=not is_interleaved)
    if name == "rope" and reads[2] is None:
        for base in _ROTARY_BASES:
            sentence = (
                f"Ours has the rotary base {attributes['base']:g}, and it agrees with {base:g}."
            )
            yield sentence, with_attributes(base=base)
    if "causal" in attributes:
        side = "ours" if attributes["causal"] else "the reference"
        yield (
            f"Attention is causal only in {side}.",
            with_attributes(causal=not attributes["causal"]),
        )
    for slot, view in enumerate(reads):
        shape = view.operand.shape if view and not view.writers else ()
        if slot and len(shape) > 1 and shape[-1] == shape[-2] > 1:
            yield f"The weight {list(shape)} of the {name} is transposed.", _transposing(slot)


def _as_op(name: str) -> Repair:
    def repair(op: SemanticDispatch, inputs: Inputs) -> tuple[SemanticDispatch, Inputs]:
        contract = op.contract._replace(name=name)
        lowering = replace(op.lowering, contract=contract, recorded_op=None)
        return replace(op, lowering=lowering), inputs

    return repair


def _transposing(slot: int) -> Repair:
    return lambda op, inputs: (
        op,
        [x.swapaxes(-1, -2) if i == slot and x is not None else x for i, x in enumerate(inputs)],
    )


def _rotation(ours_is_interleaved: bool) -> str:
    ours, theirs = _ROTATIONS[ours_is_interleaved], _ROTATIONS[not ours_is_interleaved]
    return f"Our rotation takes {ours}, and the reference's takes {theirs}."


def _wrong_scale(difference: Difference) -> Iterator[str]:
    ours, theirs = difference.ours, difference.theirs
    if ours.size < _FEWEST_PER_ENTRY or not np.isfinite(ours - theirs).all():
        return
    factor, offset = np.vdot(ours, theirs) / np.vdot(theirs, theirs), np.mean(ours - theirs)
    if difference.is_gone_in(ours / factor):
        yield f"Ours is the reference times a constant factor of {_number(factor, 1)}."
    if difference.is_gone_in(ours - offset):
        yield f"Ours is the reference plus a constant offset of {offset:.4g}."
    for axis in reversed(range(ours.ndim)):
        others = tuple(other for other in range(ours.ndim) if other != axis)
        if ours.size < _FEWEST_PER_ENTRY * ours.shape[axis]:
            continue
        where = _axis_name(ours, axis)
        if difference.is_gone_in(ours - np.mean(ours - theirs, others, keepdims=True)):
            yield f"Each entry along {where} has its own offset, as from a wrong or missing bias."
        products, squares = (np.sum(ours * x, others, keepdims=True) for x in (theirs, ours))
        if difference.is_gone_in(ours * products / squares):
            yield f"Each entry along {where} has its own factor."


def _number(value: float, usual: float) -> str:
    """With enough digits to tell it from the usual value."""
    return f"{value:.4g}" if abs(value - usual) > 0.01 else f"{value:.8g}"


def _axis_name(array: Array, axis: int) -> str:
    return f"axis {axis} of {list(array.shape)}"


def _wrong_order(difference: Difference) -> Iterator[str]:
    ours, theirs = difference.ours, difference.theirs
    if not 0 < ours.ndim <= MOST_PERMUTED_AXES or not np.isfinite(ours - theirs).all():
        return
    for axes in itertools.islice(itertools.permutations(range(ours.ndim)), 1, None):
        if difference.is_gone_in(ours.transpose(axes).reshape(theirs.shape)):
            yield f"Ours is transposed: it agrees with its axes in the order {list(axes)}."
        if difference.is_gone_in(
            ours.reshape([ours.shape[a] for a in axes]).transpose(np.argsort(axes))
        ):
            yield "Ours is transposed and then reshaped, as when a reshape stands for a transpose."
    for head_dim, is_interleaved in _rotary_layouts(ours.shape[-1]):
        if difference.is_gone_in(_reordered(head_dim, not is_interleaved, ours)):
            order, other = _ROTATIONS[is_interleaved], _ROTATIONS[not is_interleaved]
            yield (
                f"Ours is a permutation of the reference: in each head of {head_dim}, it has "
                f"{order} where the reference has {other}."
            )
    for axis in reversed(range(ours.ndim)):
        order_ = _order_along(ours, theirs, axis)
        if order_ is not None and difference.is_gone_in(ours.take(order_, axis)):
            yield f"Ours is a permutation of the reference along {_axis_name(ours, axis)}."
    # Any two samples of one distribution are alike once sorted, to within 1 / sqrt(size).
    apart = distance(np.sort(ours, None), np.sort(theirs, None))
    if apart <= min(difference.allowed, difference.added / 100, 0.1 / np.sqrt(ours.size)):
        yield "Ours is a permutation of the reference, as from a wrong reshape or transpose."


def _order_along(ours: Array, theirs: Array, axis: int) -> Array | None:
    """For each of the reference's slices the nearest of ours, if that gives each just once."""
    count = ours.shape[axis]
    if count > _MOST_ORDERED or ours.size < _FEWEST_PER_ENTRY * count:
        return None
    x, y = (np.moveaxis(array, axis, 0).reshape(count, -1) for array in (ours, theirs))
    order: Array = np.argmin(np.sum(x * x, 1) - 2 * y @ x.T, 1)
    return order if len(set(order)) == count else None


def _rotary_layouts(width: int) -> Iterator[tuple[int, bool]]:
    """Each width that a head may have, with whether ours is the one that interleaves its pairs."""
    head_dims = [size for size in range(4, min(width, 512) + 1, 2) if not width % size]
    return itertools.product(reversed(head_dims), (True, False))


def _reordered(head_dim: int, interleave: bool, x: Array) -> Array:
    """Take each head's elements from split halves to interleaved pairs, or back."""
    heads = x.reshape(-1, 2, head_dim // 2) if interleave else x.reshape(-1, head_dim // 2, 2)
    return heads.swapaxes(1, 2).reshape(x.shape)


def _wrong_rotation(difference: Difference) -> Iterator[str]:
    """Find the other convention in a rotation that is written out in elementwise ops.

    With its inputs reordered, ours then gives the reference's rotated values in that order, or the
    very same attention, since scores do not depend on the order within a head.
    """
    names = {difference.simulation.flow.ops[place].contract.name for place in difference.places}
    if "multiply" not in names or len(difference.places) > 2 * _MOST_REPAIRED_OPS:
        return
    widths = {
        owner: view.operand.shape[-1]
        for owner, view in difference.starts.items()
        if view.operand.shape and difference.simulation.recorded(view).dtype != np.int32
    }
    attends = bool(names & {"attention", "paged_attention", "softmax"})
    for owners in itertools.islice(itertools.combinations(widths, 2 if attends else 1), 6):
        for head_dim, is_interleaved in _rotary_layouts(np.gcd.reduce([widths[o] for o in owners])):
            reorder: Callable[[Array], Array] = functools.partial(
                _reordered, head_dim, is_interleaved
            )
            mended = difference.computed(Variation(changed=dict.fromkeys(owners, reorder)))
            if not attends and not mended.size % head_dim:
                mended = _reordered(head_dim, not is_interleaved, mended)
            if difference.is_gone_in(mended):
                yield _rotation(is_interleaved)

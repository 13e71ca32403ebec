"""Recognises known mistakes. A hint is given only if undoing the mistake removes the difference."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lapilli.engine.dtypes import FLOATS, Array
from lapilli.trace.analysis.compare.dataflow import Dataflow, View
from lapilli.trace.analysis.compare.layouts import Arrangement, distance, nearest
from lapilli.trace.analysis.compare.noise import Inputs
from lapilli.trace.analysis.compare.patterns import (
    ACTIVATIONS,
    ROTATIONS,
    Mismatch,
    reordered,
    rotary_layouts,
)
from lapilli.trace.analysis.compare.simulation import (
    Repair,
    Simulation,
    Variation,
    with_attributes,
)
from lapilli.trace.format.records import SemanticDispatch

_EPSILONS = (1e-5, 1e-6, 1e-12, 1e-8, 1e-7, 1e-4, 1e-3, 1e-2)
_ROTARY_BASES = (1e4, 5e4, 1e5, 5e5, 1e6, 1e7, 1e3, 1e2)
_HEAD_COUNTS = (0.5, 1, 2, 4, 8, 12, 16, 32)  # A scale may come from the width of all heads.
_OTHER_GELU = {"gelu": "gelu_tanh", "gelu_tanh": "gelu"}
_GELU_NAMES = {"gelu": "the exact GELU, with erf", "gelu_tanh": "GELU's approximation by tanh"}
_MOST_REPAIRED_OPS = 24
_MOST_ORDERS = 24  # of a concatenation's parts
_MOST_ACTIVATED = 3  # of the latest values that a difference was computed from


@dataclass
class Difference:
    """A value that differs from the reference, and the means to compute it in other ways."""

    simulation: Simulation
    view: View
    fit: Arrangement
    places: list[int]  # of the ops that it was computed by
    starts: Mapping[Hashable, View]  # the pinned values that those read, by their pins' owners
    allowed: float
    earlier: Mapping[str, Array]  # the reference's values of this size, by name
    names: Mapping[Hashable, str]  # of the starts
    discarded: Sequence[View]  # values that the module computed, and that nothing read

    @functools.cached_property
    def mismatch(self) -> Mismatch:
        theirs = self.fit.expected.astype(np.float64).squeeze()
        has_batch = theirs.ndim > 1 and len(self.fit.expected) > 1
        return Mismatch(self.computed(Variation()), theirs, self.allowed, has_batch)

    def computed(self, variation: Variation) -> Array:
        values = self.fit.of(self.simulation.compute(self.view, variation)[0])
        return values.astype(np.float64).squeeze()


def hint(difference: Difference) -> str:
    """A sentence on the mistake that fits, or nothing."""
    if not np.isfinite(difference.mismatch.error):
        return "Only one of the two has a NaN or an infinity."
    sentences = itertools.chain(
        _wrong_variable(difference),
        _wrong_settings(difference),
        _dropout_in_both(difference),
        difference.mismatch.patterns(),
        _wrong_residual(difference),
        _wrong_rotation(difference),
        _missing_activation(difference),
    )
    return next(sentences, "")


def _wrong_variable(difference: Difference) -> Iterator[str]:
    """Find a value that agrees, and that the module computed but did not return."""
    simulation, mismatch = difference.simulation, difference.mismatch
    for view in difference.discarded:
        best = nearest(simulation.compute(view, Variation())[0], difference.fit.expected)
        if best and best[0] <= min(mismatch.allowed, mismatch.error / 3):
            op = simulation.flow.ops[view.place]
            yield (
                f"The {op.contract.name} at {op.source} gives the reference's value, but ours "
                "returns another."
            )


def _missing_activation(difference: Difference) -> Iterator[str]:
    """Find an activation that the reference applies to an earlier value, as in a gated MLP."""
    if not 0 < len(difference.places) <= _MOST_REPAIRED_OPS:
        return
    for owner, view in list(difference.starts.items())[-_MOST_ACTIVATED:]:
        for name, function in ACTIVATIONS.items() if view.operand.dtype in FLOATS else ():
            change = functools.partial(_in_its_type, function)
            mended = difference.computed(Variation(changed={owner: change}))
            if difference.mismatch.is_gone_in(mended):
                yield f"Only the reference applies {name} to {difference.names[owner]}."


def _in_its_type(function: Callable[[Array], Array], x: Array) -> Array:
    return np.asarray(function(x.astype(np.float64)), x.dtype)


def _wrong_settings(difference: Difference) -> Iterator[str]:
    """Try other attributes, in all ops of one kind at once, and each weight transposed."""
    flow, groups = difference.simulation.flow, dict[str, dict[int, Repair]]()
    for place in difference.places[-_MOST_REPAIRED_OPS:]:
        repairs = _repairs(flow.ops[place], flow.reads[place]), _other_statistics(flow, place)
        for sentence, repair in itertools.chain(*repairs):
            groups.setdefault(sentence, {})[place] = repair
    mended = {s: difference.computed(Variation(repairs=repairs)) for s, repairs in groups.items()}
    for sentence in sorted(mended, key=lambda s: distance(mended[s], difference.mismatch.theirs)):
        if difference.mismatch.is_gone_in(mended[sentence]):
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
    if name == "concat":
        orders = itertools.permutations(range(sum(view is not None for view in reads)))
        for order in itertools.islice(orders, 1, _MOST_ORDERS):
            sentence = f"The concatenation at {op.source} agrees with its parts in the order"
            yield f"{sentence} {list(order)}.", _reordering(order)
    if name == "dropout":
        sentence = "Ours has dropout here, and it agrees without; call eval() on the port."
        yield sentence, with_attributes(training=False)
    if name.endswith("attention") and "scale" in attributes and reads[0] is not None:
        head_dim = reads[0].operand.shape[-1]
        own = head_dim**-0.5 if attributes["scale"] is None else attributes["scale"]
        widths = (1, head_dim**2, *(head_dim * heads for heads in _HEAD_COUNTS))
        for scale in (head_dim**0.5, *(width**-0.5 for width in widths)):
            sentence = f"Our attention has scale={own:.4g}, and it agrees with scale={scale:.4g}."
            yield sentence, with_attributes(scale=scale)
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


def _other_statistics(flow: Dataflow, place: int) -> Iterator[tuple[str, Repair]]:
    """Try a batch norm with the batch's statistics in the place of running ones, or the reverse."""
    op, reads = flow.ops[place], flow.reads[place]
    if op.contract.name != "batch_norm" or reads[1] is None:
        return
    if not reads[1].writers:
        sentence = "The reference's batch norm uses the batch's statistics; call eval() on it."
        yield sentence, _with_statistics(None)
        return
    # In training, the module's earlier ops read the running mean and then the running variance.
    stored = {
        view.key: view.operand.view()
        for earlier in range(place)
        if flow.ops[earlier].scope == op.scope
        for view in filter(None, flow.reads[earlier])
        if not view.writers and view.operand.shape == reads[1].operand.shape
    }
    if len(stored) >= 2:
        sentence = (
            "Our batch norm uses the batch's statistics, and it agrees with the running ones; call "
            "eval() on the port."
        )
        yield sentence, _with_statistics(list(stored.values())[:2])


def _with_statistics(stored: list[Array] | None) -> Repair:
    """Return the repair that gives a batch norm this mean and variance, or else the batch's."""

    def repair(op: SemanticDispatch, inputs: Inputs) -> tuple[SemanticDispatch, Inputs]:
        x = np.asarray(inputs[0], np.float64)
        axes = (0, *range(2, x.ndim))
        statistics = stored or [x.mean(axes), x.var(axes)]
        return op, [inputs[0], *(each.astype(np.float32) for each in statistics), *inputs[3:]]

    return repair


def _dropout_in_both(difference: Difference) -> Iterator[str]:
    """Find a dropout of ours that agrees once it is given the reference's mask."""
    flow, theirs = difference.simulation.flow, difference.mismatch.theirs
    for place in difference.places:
        if (op := flow.ops[place]).contract.name == "dropout" and op.attributes["p"] < 1:
            kept = difference.computed(Variation(repairs={place: with_attributes(training=False)}))
            if difference.mismatch.is_gone_in(kept * (theirs != 0) / (1 - op.attributes["p"])):
                yield "Both have dropout here, and each draws its own mask; call eval() on both."


def _wrong_residual(difference: Difference) -> Iterator[str]:
    """Find an earlier value that only one of the two adds."""
    mismatch = difference.mismatch
    for sign, side in ((1, "the reference"), (-1, "ours")):
        gap = sign * (mismatch.theirs - mismatch.ours)
        for name, value in difference.earlier.items():
            best = nearest(gap, value)
            if best and mismatch.is_gone_in(mismatch.ours + sign * best[1].expected):
                yield f"Only {side} adds {name}, as a residual connection does."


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


def _reordering(order: Sequence[int]) -> Repair:
    return lambda op, inputs: (op, [*(inputs[slot] for slot in order), *inputs[len(order) :]])


def _rotation(ours_is_interleaved: bool) -> str:
    ours, theirs = ROTATIONS[ours_is_interleaved], ROTATIONS[not ours_is_interleaved]
    return f"Our rotation takes {ours}, and the reference's takes {theirs}."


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
        for head_dim, is_interleaved in rotary_layouts(np.gcd.reduce([widths[o] for o in owners])):
            reorder: Callable[[Array], Array] = functools.partial(
                reordered, head_dim, is_interleaved
            )
            mended = difference.computed(Variation(changed=dict.fromkeys(owners, reorder)))
            if not attends and not mended.size % head_dim:
                mended = reordered(head_dim, not is_interleaved, mended)
            if difference.mismatch.is_gone_in(mended):
                yield _rotation(is_interleaved)

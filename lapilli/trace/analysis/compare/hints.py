"""Recognises known mistakes. A hint is given only if undoing the mistake removes the difference."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from lapilli.engine.dtypes import Array
from lapilli.trace.analysis.compare.dataflow import View
from lapilli.trace.analysis.compare.layouts import Arrangement, distance
from lapilli.trace.analysis.compare.noise import Inputs
from lapilli.trace.analysis.compare.patterns import ROTATIONS, Mismatch, reordered, rotary_layouts
from lapilli.trace.analysis.compare.simulation import (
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
_MOST_REPAIRED_OPS = 24


@dataclass
class Difference:
    """A value that differs from the reference, and the means to compute it in other ways."""

    simulation: Simulation
    view: View
    fit: Arrangement
    places: list[int]  # of the ops that it was computed by
    starts: Mapping[Hashable, View]  # the pinned values that those read, by their pins' owners
    allowed: float

    @functools.cached_property
    def mismatch(self) -> Mismatch:
        theirs = self.fit.expected.astype(np.float64).squeeze()
        return Mismatch(self.computed(Variation()), theirs, self.allowed)

    def computed(self, variation: Variation) -> Array:
        values = self.fit.of(self.simulation.compute(self.view, variation)[0])
        return values.astype(np.float64).squeeze()


def hint(difference: Difference) -> str:
    """A sentence on the mistake that fits, or nothing."""
    if not np.isfinite(difference.mismatch.error):
        return "Only one of the two has a NaN or an infinity."
    if any(difference.simulation.flow.ops[p].contract.name == "dropout" for p in difference.places):
        return "Ours has dropout here, which draws other numbers than the reference; call eval()."
    sentences = itertools.chain(
        _wrong_settings(difference),
        difference.mismatch.patterns(),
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

"""The short causal convolution of Mamba, the gated delta net and LFM2."""

from typing import Any

import numpy as np

from lapilli.base.errors import LimitError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.activations import ACTIVATIONS, activated
from lapilli.ops.recurrent import slots as state_slots

KERNEL = Kernel("recurrent/causal_conv")
_MOST_TAPS = 8
_NAME = "causal_conv"
_RUN = 8  # tokens for which an invocation loads its weights once


def causal_conv(
    states: Matrix,
    x: Matrix,
    weight: Matrix,
    bias: Matrix | None,
    slots: Matrix,
    *,
    activation: str | None = None,
) -> Matrix:
    """Convolve each channel of x `[sequences, length, channels]` with its earlier tokens.

    `weight` is `[channels, taps]`, and its last tap meets the token itself. `states` is
    `[rows, taps - 1, channels]`: a row holds a sequence's latest inputs, the oldest first. It is
    updated in place, as `slots.py` describes. The result is float32, in x's shape.
    """
    inputs = (states, x, weight, bias, slots)
    return apply(CAUSAL_CONV, inputs, {"activation": activation}, out=(states, None))[1]


def check_taps(taps: int) -> None:
    if not 2 <= taps <= _MOST_TAPS:
        raise LimitError(f"{_NAME}: the kernel has {taps} taps; expected 2 to {_MOST_TAPS}")


def _infer(
    states: Spec, x: Spec, weight: Spec, bias: Spec | None, slots: Spec, activation: str | None
) -> tuple[Spec, Spec]:
    arguments.require(_NAME, states=states, x=x, weight=weight, slots=slots)
    arguments.floating(_NAME, x=x, weight=weight, bias=bias)
    if activation is not None:
        arguments.choice(activation, _NAME, "activation", list(filter(None, ACTIVATIONS)))
    if x.ndim != 3 or not x.shape[1] or weight.ndim != 2 or weight.shape[0] != x.shape[2]:
        raise ShapeError(
            f"{_NAME}: x {list(x.shape)} must be [sequences, length, channels] with a length of at "
            f"least 1, and weight {list(weight.shape)} must be [channels, taps]"
        )
    channels, taps = weight.shape
    check_taps(taps)
    arguments.shaped(_NAME, (channels,), "one for each channel", bias=bias)
    shape = (*states.shape[:1], taps - 1, channels)
    arguments.shaped(_NAME, shape, "rows, taps - 1, channels", states=states)
    state_slots.check(_NAME, states, slots, x.shape[0])
    return states, Spec(x.shape, FLOAT32)


def _reference(
    states: Array, x: Array, weight: Array, bias: Array | None, slots: Array, activation: str | None
) -> tuple[Expected, Expected]:
    taps = weight.shape[1]
    new_states, y, y_error = states.astype(np.float64), np.zeros(x.shape), np.zeros(x.shape)
    for sequence, slot in enumerate(state_slots.read(states, slots, x.shape[1])):
        inputs = np.concatenate([slot.state, bounds.wide(x[sequence, slot.tokens])])
        count = len(inputs) - (taps - 1)
        terms = np.stack([inputs[j : j + count] * bounds.wide(weight[:, j]) for j in range(taps)])
        sums = Expected(terms.sum(0), bounds.sum_error(taps, np.abs(terms).sum(0)))
        result = activated(bounds.plus(sums, bias), activation)
        y[sequence, slot.tokens], y_error[sequence, slot.tokens] = result
        if slot.target is not None:
            new_states[slot.target] = inputs[count:]
    return Expected(new_states), Expected(y, y_error)


def _sample(states: Spec, x: Spec, *others: Any, activation: str | None) -> dict[int, Array]:
    return {4: state_slots.sample(*x.shape[:2])}


def _lower(
    b: Builder,
    _: Layout,
    x: Layout,
    weight: Layout,
    bias: Layout | None,
    slots: Layout,
    states: Layout,
    y: Layout,
    activation: str | None,
) -> None:
    sequences, length, channels = x.shape
    taps, size = weight.shape[1], b.group_size(64)
    push = state_slots.push_constants(_NAME, states, slots, length)
    push |= {"sequences": sequences, "channels": channels, "run": _RUN}
    push |= dict(zip(("weight_step", "weight_tap"), weight.strides, strict=True))
    push |= dict(zip(("x_sequence", "x_token", "x_step"), x.strides, strict=True))
    push |= dict(zip(("y_sequence", "y_token", "y_step"), y.strides, strict=True))
    buffers = {"x": x, "weight": weight.move_last(0), "bias": strided.flat(b, bias)}
    buffers |= {"slots": slots, "states": states, "y": y}
    constants = {"GROUP_SIZE": size, "TAPS": taps, "ACTIVATION": ACTIVATIONS.index(activation)}
    invocations = sequences * ceil_div(length, _RUN) * ceil_div(channels, 4)
    b.dispatch(
        KERNEL, ceil_div(invocations, size), buffers, push, constants, flops=2.0 * taps * x.size
    )


CAUSAL_CONV = register(
    Contract(_NAME, _infer, _reference, f"{bounds.SUM_BOUND}, carried through the activation"),
    _lower,
    updates=True,
    sample=_sample,
)

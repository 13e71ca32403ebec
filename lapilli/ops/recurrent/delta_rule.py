"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), with the gates of Qwen3.5."""

from typing import Any

import numpy as np

from lapilli.base.errors import LimitError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.recurrent import slots as state_slots
from lapilli.ops.recurrent.teams import Teams

KERNEL = Kernel("recurrent/delta_rule")
# An invocation loops over a call's tokens. At these limits it takes about 50,000 iterations if no
# loop is unrolled, which is within lavapipe's cap.
LONGEST_CALL, WIDEST_KEY = 1024, 256
_NAME = "gated_delta_rule"
EPSILON = 1e-6  # of the L2 norms, as in the shader


def gated_delta_rule(
    states: Matrix, qkv: Matrix, a: Matrix, b: Matrix, a_log: Matrix, dt_bias: Matrix, slots: Matrix
) -> Matrix:
    """Run the delta rule over each sequence's tokens, and give `[sequences, length, heads, dv]`.

    `states` is `[rows, heads, dv, dk]`, and is updated in place as `slots.py` describes. `qkv` is
    `[sequences, length, ...]`: a token's queries, its keys, and then its values. Neighbouring heads
    share a query and a key where there are fewer of those. `a` and `b` are
    `[sequences, length, heads]`, and `a_log` and `dt_bias` are `[heads]`. For a head's state S,
    with q and k scaled to a length of 1, each token does this:

        S *= exp(-exp(a_log) * softplus(a + dt_bias))
        S += sigmoid(b) * outer(v - S @ k, k)
        y = S @ q / sqrt(dk)
    """
    inputs = (states, qkv, a, b, a_log, dt_bias, slots)
    return apply(GATED_DELTA_RULE, inputs, out=(states, None))[1]


def check_key_dim(key_dim: int) -> None:
    if key_dim % 4 or key_dim > WIDEST_KEY:
        raise LimitError(
            f"{_NAME}: a key has {key_dim} elements; expected a multiple of 4 up to {WIDEST_KEY}"
        )


def count_key_heads(states: tuple[int, ...], width: int) -> int:
    """The number of key heads that the width of `qkv` implies, or 0 if there is none."""
    _, heads, value_dim, key_dim = states
    count, rest = divmod(width - heads * value_dim, 2 * key_dim)
    return count if count > 0 and not rest and not heads % count else 0


def _infer(
    states: Spec, qkv: Spec, a: Spec, b: Spec, a_log: Spec, dt_bias: Spec, slots: Spec
) -> tuple[Spec, Spec]:
    floats = {"qkv": qkv, "a": a, "b": b, "a_log": a_log, "dt_bias": dt_bias}
    arguments.require(_NAME, states=states, slots=slots, **floats)
    arguments.floating(_NAME, **floats)
    has_ranks = (states.ndim, qkv.ndim) == (4, 3) and 0 not in states.shape[1:]
    if not has_ranks or not count_key_heads(states.shape, qkv.shape[2]):
        raise ShapeError(
            f"{_NAME}: states {list(states.shape)} must be [rows, heads, dv, dk], and qkv "
            f"{list(qkv.shape)} must be [sequences, length, 2 * key_heads * dk + heads * dv], "
            "where key_heads divides heads"
        )
    (sequences, length, _), (_, heads, value_dim, key_dim) = qkv.shape, states.shape
    check_key_dim(key_dim)
    if length > LONGEST_CALL:
        raise LimitError(f"{_NAME}: the length is {length}; a call takes at most {LONGEST_CALL}")
    arguments.shaped(_NAME, (sequences, length, heads), "sequences, length, heads", a=a, b=b)
    arguments.shaped(_NAME, (heads,), "one for each head", a_log=a_log, dt_bias=dt_bias)
    state_slots.check(_NAME, states, slots, sequences)
    return states, Spec((sequences, length, heads, value_dim), FLOAT32)


def _reference(
    states: Array, qkv: Array, a: Array, b: Array, a_log: Array, dt_bias: Array, slots: Array
) -> tuple[Expected, Expected]:
    """The error is followed as a length for each row of S, since no token's update lengthens it."""
    _, heads, value_dim, key_dim = states.shape
    key_heads = count_key_heads(states.shape, qkv.shape[2])
    keyed, v = np.split(bounds.wide(qkv), [2 * key_heads * key_dim], -1)
    keyed = keyed.reshape(*qkv.shape[:2], 2, key_heads, key_dim)
    keyed = keyed / np.sqrt((keyed**2).sum(-1, keepdims=True) + EPSILON)
    q, k = np.moveaxis(keyed.repeat(heads // key_heads, 3), 2, 0)
    v = v.reshape(*qkv.shape[:2], heads, value_dim)
    decay, beta = _decay(a, a_log, dt_bias), 1 / (1 + np.exp(-bounds.wide(b)))
    rounding = (key_dim + 64) * UNIT  # of the sums over a key, its norm, and the sigmoid

    new_states, state_error = states.astype(np.float64), np.zeros((*states.shape[:3], 1))
    y, y_error = np.zeros(v.shape), np.zeros(v.shape)
    for sequence, slot in enumerate(state_slots.read(states, slots, qkv.shape[1])):
        state, error = slot.state, np.zeros((heads, value_dim))
        for token in range(slot.tokens.start, slot.tokens.stop):
            at = sequence, token
            kept, size = decay.value[at][:, None], np.linalg.norm(state, axis=-1)
            error = kept * error + np.asarray(decay.error)[at][:, None] * size
            error += rounding * (kept * size + np.abs(v[at]))
            state = state * kept[..., None]
            update = beta[at][:, None] * (v[at] - np.einsum("hvk,hk->hv", state, k[at]))
            state += update[..., None] * k[at][:, None]
            y[at] = np.einsum("hvk,hk->hv", state, q[at]) / key_dim**0.5
            y_error[at] = 2 * error / key_dim**0.5
        if slot.target is not None:
            new_states[slot.target], state_error[slot.target] = state, error[..., None]
    return Expected(new_states, np.broadcast_to(state_error, states.shape)), Expected(y, y_error)


def _decay(a: Array, a_log: Array, dt_bias: Array) -> Expected:
    """The share of the state that each token keeps. The error of exp grows with its argument."""
    a_log, shifted = bounds.wide(a_log), bounds.wide(a) + bounds.wide(dt_bias)
    rate = np.exp(a_log) * np.logaddexp(0, shifted)
    rate_error = (64 + 4 * np.abs(a_log) + 6 * np.abs(shifted)) * UNIT * rate
    decay = np.exp(-rate)
    return Expected(decay, np.nan_to_num(decay * (rate_error + 16 * UNIT)) + 2.0**-125)


def _sample(states: Spec, qkv: Spec, *others: Any) -> dict[int, Array]:
    """The decay is slow, so that each token's result depends on all before it."""
    a_log = np.full(states.shape[1], -4.0).astype(others[2].dtype)
    return {4: a_log, 6: state_slots.sample(*qkv.shape[:2])}


def _lower(
    builder: Builder,
    _: Layout,
    qkv: Layout,
    a: Layout,
    b: Layout,
    a_log: Layout,
    dt_bias: Layout,
    slots: Layout,
    states: Layout,
    y: Layout,
) -> None:
    target, (heads, value_dim, key_dim) = builder.target, states.shape[1:]
    sequences, length, width = qkv.shape
    teams = Teams.choose(builder, key_dim)

    def shared_bytes(count: int) -> int:
        partial_sums = 0 if teams.lanes else teams.size
        return 16 * count * (2 * teams.size * teams.quads + 1 + partial_sums) + 8 * count * count

    count = teams.per_group
    while shared_bytes(count) > target.limits.shared_bytes:
        count //= 2
    teams = teams.at_most(count)

    push = state_slots.push_constants(_NAME, states, slots, length)
    push |= {"heads": heads, "key_heads": count_key_heads(states.shape, width)}
    push |= {"key_dim": key_dim, "value_dim": value_dim}
    push |= dict(zip(("qkv_sequence", "qkv_token", "qkv_step"), qkv.strides, strict=True))
    buffers = {"qkv": qkv, "slots": slots, "states": states, "y": y}
    gates = {"a": a, "b": b, "a_log": a_log, "dt_bias": dt_bias}
    buffers |= {name: strided.contiguous(builder, view) for name, view in gates.items()}
    if not y.is_contiguous:
        raise LimitError(f"{_NAME}: the result must be contiguous")
    builder.dispatch(
        KERNEL,
        sequences * heads * ceil_div(value_dim, teams.per_group),
        buffers,
        push,
        teams.constants,
        defines=teams.defines,
        flops=8.0 * y.size * key_dim,
        subgroup_size=teams.lanes,
    )


GATED_DELTA_RULE = register(
    Contract(
        _NAME,
        _infer,
        _reference,
        "for each token, (dk + 64) * 2^-24 of the length of the state's row and of the value, and "
        "the decay's own error; these add up, and decay as the state does",
    ),
    _lower,
    updates=True,
    sample=_sample,
)

"""`delta_scan`: the one part of the delta rule's gradient that must go token by token."""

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
from lapilli.ops.recurrent.delta_rule import LONGEST_CALL, check_key_dim
from lapilli.ops.recurrent.teams import Teams

KERNEL = Kernel("recurrent/delta_scan")
_NAME = "delta_scan"


def delta_scan(
    keys: Matrix, values: Matrix, beta: Matrix, log_decay: Matrix, increments: Matrix
) -> tuple[Matrix, Matrix]:
    """Return what each token reads from a state, and the state at the end of each chunk.

    `keys` is `[batch, chunks, size, dk]`, `values` `[batch, chunks, size, dv]`, and `beta`
    `[batch, chunks, size]`. `log_decay` is `[batch, chunks, size + 1]`, for the gaps before,
    between and after a chunk's tokens. `increments` is `[batch, chunks, dv, dk]`. From S = 0, each
    chunk does this:

        S = exp(log_decay[0]) * (S + increment)
        for t in range(size):
            reads[t] = S @ keys[t]
            S = exp(log_decay[t + 1]) * (S + outer(values[t] - beta[t] * reads[t], keys[t]))
        end = S

    The scan is its own adjoint: run backward in time on the gradients of `reads` and `ends`, it
    gives those of `values` and `increments`.
    """
    reads, ends = apply(DELTA_SCAN, (keys, values, beta, log_decay, increments))
    return reads, ends


def _infer(
    keys: Spec, values: Spec, beta: Spec, log_decay: Spec, increments: Spec
) -> tuple[Spec, Spec]:
    floats = {"keys": keys, "values": values, "beta": beta}
    floats |= {"log_decay": log_decay, "increments": increments}
    arguments.require(_NAME, **floats)
    arguments.floating(_NAME, **floats)
    if keys.ndim != 4 or values.shape[:-1] != keys.shape[:-1] or 0 in keys.shape[1:]:
        raise ShapeError(
            f"{_NAME}: keys {list(keys.shape)} must be [batch, chunks, size, dk] with at least one "
            f"token, and values {list(values.shape)} must be [batch, chunks, size, dv]"
        )
    batch, chunks, size, key_dim = keys.shape
    check_key_dim(key_dim)
    if chunks * size > LONGEST_CALL:
        raise LimitError(f"{_NAME}: there are {chunks * size} tokens; the limit is {LONGEST_CALL}")
    states = (batch, chunks, values.shape[-1], key_dim)
    arguments.shaped(_NAME, (batch, chunks, size), "one for each token", beta=beta)
    arguments.shaped(_NAME, (batch, chunks, size + 1), "one for each gap", log_decay=log_decay)
    arguments.shaped(_NAME, states, "batch, chunks, dv, dk", increments=increments)
    return Spec(values.shape, FLOAT32), Spec(states, FLOAT32)


def _reference(*inputs: Array) -> tuple[Expected, Expected]:
    """The error is followed as a length for each row of S, as it is for `gated_delta_rule`."""
    keys, values, beta, log_decay, increments = map(bounds.wide, inputs)
    _, chunks, size, key_dim = keys.shape
    rounding, lengths = (key_dim + 16) * UNIT, np.linalg.norm(keys, axis=-1)[..., None]
    kept = np.exp(log_decay)[..., None]
    kept_error = np.nan_to_num((20 + 4 * np.abs(log_decay[..., None])) * UNIT * kept) + 2.0**-125
    reads, read_errors = np.zeros((2, *values.shape))
    ends, end_errors = np.zeros((2, *increments.shape))
    state, error = np.zeros_like(increments[:, 0]), np.zeros_like(values[:, 0, 0])
    for chunk in range(chunks):
        state = state + increments[:, chunk]
        for gap in range(size + 1):
            at = np.s_[:, chunk, gap]
            error = kept[at] * error + kept_error[at] * np.linalg.norm(state, axis=-1)
            state = kept[at][..., None] * state
            if gap == size:
                break
            strength, length = beta[at][:, None], lengths[at]
            sum_error = rounding * np.linalg.norm(state, axis=-1) * length
            reads[at] = np.einsum("bvk,bk->bv", state, keys[at])
            read_errors[at] = error * length + sum_error
            # The update lengthens an error only if it overshoots along the key.
            error = error * np.maximum(1, np.abs(1 - strength * length**2))
            error += (np.abs(strength) * sum_error + 4 * UNIT * np.abs(values[at])) * length
            state = state + (values[at] - strength * reads[at])[..., None] * keys[at][:, None]
        ends[:, chunk], end_errors[:, chunk] = state, error[..., None]
    return Expected(reads, read_errors), Expected(ends, end_errors)


def _sample(keys: Spec, values: Spec, beta: Spec, log_decay: Spec, _: Spec) -> dict[int, Array]:
    """The keys have a length of 1 and the decay is slow, as in a model."""
    drawn = np.random.default_rng(0).standard_normal(keys.shape)
    unit_keys = drawn / np.linalg.norm(drawn, axis=-1, keepdims=True)
    gates = {2: np.full(beta.shape, 0.5, beta.dtype)}
    gates[3] = np.full(log_decay.shape, -0.02, log_decay.dtype)
    return {0: unit_keys.astype(keys.dtype), **gates}


def _lower(
    b: Builder,
    keys: Layout,
    values: Layout,
    beta: Layout,
    log_decay: Layout,
    increments: Layout,
    reads: Layout,
    ends: Layout,
) -> None:
    (batch, chunks, size, key_dim), value_dim = keys.shape, values.shape[-1]
    if not reads.size:
        return
    teams = Teams.choose(b, key_dim)
    buffers = {"increments": increments, "reads": reads, "ends": ends}
    buffers |= {"beta": strided.contiguous(b, beta), "log_decay": strided.contiguous(b, log_decay)}
    push: dict[str, Any] = {"chunks": chunks, "chunk_size": size}
    push |= {"key_dim": key_dim, "value_dim": value_dim}
    for name, view in (("keys", keys), ("values", values)):
        buffers[name] = strided.reshaped(b, view, batch, chunks * size, view.shape[-1])
        names = (f"{name}_{axis}" for axis in ("batch", "token", "step"))
        push |= zip(names, buffers[name].strides, strict=True)
    names = (f"increments_{axis}" for axis in ("batch", "chunk", "row", "step"))
    push |= zip(names, increments.strides, strict=True)
    b.dispatch(
        KERNEL,
        batch * ceil_div(value_dim, teams.per_group),
        buffers,
        push,
        teams.constants,
        defines=teams.defines,
        flops=5.0 * reads.size * key_dim,
        subgroup_size=teams.lanes,
    )


_BOUND = (
    "for each token, (dk + 16) * 2^-24 of the length of the state's row, and the decay's own "
    "error; these add up, and decay as the state does"
)
DELTA_SCAN = register(Contract(_NAME, _infer, _reference, _BOUND), _lower, sample=_sample)

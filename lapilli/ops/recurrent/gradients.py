"""The gradient rules of the recurrent ops. The gradients flow through their states too."""

from lapilli import ops
from lapilli.engine.dtypes import INT32
from lapilli.engine.matrix import Matrix
from lapilli.ops.differentiation import Backward, Gradients, gradient, widened
from lapilli.ops.elementwise.activations import activate
from lapilli.ops.recurrent import chunked
from lapilli.ops.recurrent.convolution import CAUSAL_CONV, causal_conv
from lapilli.ops.recurrent.delta_rule import GATED_DELTA_RULE
from lapilli.ops.recurrent.delta_scan import DELTA_SCAN, delta_scan
from lapilli.ops.recurrent.slots import NO_ROW, SLOT_WORDS


@gradient(CAUSAL_CONV)
def _causal_conv(call: Backward, *, activation: str | None) -> Gradients:
    """A sequence's inputs are its state and its tokens in one line, which any padding precedes.

    Their gradient is the same convolution of the result's gradient, backward in time.
    """
    if activation is not None:

        def unfused(states: Matrix, *others: Matrix) -> tuple[Matrix, Matrix]:
            states, (x, weight, bias, slots) = states.copy(), others
            y = causal_conv(states, x, weight, bias, slots)
            return states, activate(y, activation)

        return call.through(unfused)

    states, x, weight, _, slots = call.inputs
    (dnew_states, dy), (_, length, channels) = call.grads, x.shape
    history, engine = states.shape[1], x.engine
    padding, is_token = _padding(slots, length)
    sources, targets = slots[:, 0], slots[:, 1]
    dy = ops.zeros(x.shape, engine=engine) if dy is None else ops.where(is_token, dy, 0)
    before = [(0, 0), (history, 0), (0, 0)]

    dstates = dx = dweight = None
    if call.needs[0] or call.needs[1]:
        no_states = ops.zeros((1, history, channels), engine=engine)
        is_count = ops.arange(SLOT_WORDS, dtype=INT32, engine=engine) == SLOT_WORDS - 1
        whole = ops.broadcast_to(ops.where(is_count, history + length, NO_ROW), slots.shape)
        dinputs = causal_conv(no_states, ops.pad(dy, before)[:, ::-1], weight, None, whole)[:, ::-1]
        if dnew_states is not None:  # a new state is the last of the inputs
            dinputs = dinputs + ops.pad(_rows(dnew_states, targets), [(0, 0), (length, 0), (0, 0)])
        dx = ops.where(is_token, dinputs[:, history:], 0)
        if call.needs[0]:
            places = padding + ops.arange(history, dtype=INT32, engine=engine)[:, None]
            dstates = ops.zeros_like(states)
            if dnew_states is not None:
                dstates = _with_rows(dnew_states, targets, ops.zeros((1, 1, 1), engine=engine))
            dstates = _plus_rows(dstates, sources, ops.take_along_axis(dinputs, places, 1))
    if call.needs[2]:
        ages = ops.arange(history + length, dtype=INT32, engine=engine)[:, None] - padding
        state = ops.take_along_axis(_rows(states, sources), ops.clip(ages, 0, history - 1), 1)
        inputs = ops.where(ages < history, state, ops.pad(widened(x), before))
        taps = [(dy * inputs[:, tap : tap + length]).sum((0, 1)) for tap in range(history + 1)]
        dweight = ops.stack(taps, 1)
    return dstates, dx, dweight, dy


@gradient(GATED_DELTA_RULE)
def _gated_delta_rule(call: Backward) -> Gradients:
    def in_chunks(states: Matrix, qkv: Matrix, *others: Matrix) -> tuple[Matrix, Matrix]:
        a, b, a_log, dt_bias, slots = others
        state, (_, is_token) = _rows(states, slots[:, 0]), _padding(slots, qkv.shape[1])
        y = ops.zeros_like(call.outputs[1])
        if y.size:
            state, y = chunked.delta_rule(state, qkv, a, b, a_log, dt_bias, is_token)
        return _with_rows(states, slots[:, 1], state), y

    return call.through(in_chunks)


@gradient(DELTA_SCAN)
def _delta_scan(call: Backward) -> Gradients:
    """The adjoint scan gives the gradients of the values, of beta and of the increments.

    Those of the keys and the decays are sums over the paths through a chunk. A path starts at the
    first state or at a token's update, and ends at a later token's read or at the last state.
    """
    keys, values, beta, log_decay, increments = map(widened, call.inputs)
    reads, ends = call.outputs
    dreads, dends = (
        ops.zeros_like(output) if grad is None else grad
        for output, grad in zip(call.outputs, call.grads, strict=True)
    )
    in_reverse = [*(ops.flip(x, (1, 2)) for x in (keys, dreads, beta, log_decay)), dends[:, ::-1]]
    dvalues, dincrements = delta_scan(*in_reverse)
    dvalues, dincrements = ops.flip(dvalues, (1, 2)), dincrements[:, ::-1]

    # These two gradients are whole: they include what flows back from later tokens and chunks.
    dreads = dreads - beta[..., None] * dvalues
    dends = dends + ops.pad(dincrements[:, 1:], [(0, 0), (0, 1), (0, 0), (0, 0)])
    updates = values - beta[..., None] * reads
    starts = increments + ops.pad(ends[:, :-1], [(0, 0), (1, 0), (0, 0), (0, 0)])
    decay = chunked.decays(log_decay)
    from_start = (dreads @ starts) * decay[..., :-1, :1]
    to_end = (updates @ dends) * decay[..., -1, 1:, None]
    between = (dreads @ updates.mT) * decay[..., :-1, 1:]
    dkeys = from_start + to_end + (between + between.mT) @ keys

    # The path at [i, j] crosses the gaps from j to i, and adds its share to each one's gradient.
    across = (dends * starts).sum((-2, -1))[..., None] * decay[..., -1, :1]
    to_reads = ops.concat([_dots(from_start, keys)[..., None], between * (keys @ keys.mT)], -1)
    to_last = ops.concat([across, _dots(to_end, keys)], -1)
    paths = ops.concat([to_reads, to_last[..., None, :]], -2)
    dlog_decay = ops.tril(ops.cumsum(paths, -1)).sum(-2)
    return dkeys, dvalues, -_dots(reads, dvalues), dlog_decay, dincrements


def _dots(a: Matrix, b: Matrix) -> Matrix:
    return (a * b).sum(-1)


def _padding(slots: Matrix, length: int) -> tuple[Matrix, Matrix]:
    """Return each sequence's padding `[sequences, 1, 1]`, and which places hold its tokens."""
    padding = length - ops.clip(slots[:, 2, None, None], 0, length)
    return padding, ops.arange(length, dtype=INT32, engine=slots.engine)[:, None] >= padding


def _located(states: Matrix, rows: Matrix) -> tuple[Matrix, Matrix]:
    """Return rows that are safe to index with, and a mask of those that `states` has."""
    safe = ops.clip(rows, 0, len(states) - 1)
    return safe, (safe == rows).reshape(len(rows), *[1] * (states.ndim - 1))


def _rows(states: Matrix, rows: Matrix) -> Matrix:
    """Return these rows of the states, with zeros for those that the matrix lacks."""
    if not len(states):
        return ops.zeros((len(rows), *states.shape[1:]), engine=states.engine)
    safe, exists = _located(states, rows)
    return ops.where(exists, ops.take(states, safe, 0), 0)


def _plus_rows(states: Matrix, rows: Matrix, terms: Matrix) -> Matrix:
    """Return the states with a term added to each of these rows that the matrix has."""
    if not len(states):
        return states
    safe, exists = _located(states, rows)
    return ops.scatter_add(states, safe, ops.where(exists, terms, 0))


def _with_rows(states: Matrix, rows: Matrix, new: Matrix) -> Matrix:
    """Return the states with these rows replaced, but for those that the matrix lacks."""
    is_new = (ops.arange(len(states), dtype=INT32, engine=states.engine)[:, None] == rows).any(1)
    others = ops.where(is_new.reshape(len(states), *[1] * (states.ndim - 1)), 0, states)
    return _plus_rows(others, rows, ops.broadcast_to(new, (len(rows), *states.shape[1:])))

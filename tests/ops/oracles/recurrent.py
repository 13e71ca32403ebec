"""The recurrent ops, from PyTorch's convolution and from transformers' own delta rule."""

import torch
from torch.nn import functional


def _each_sequence(states, slots, y, run):
    """`run(sequence, tokens, state)` gives the tokens' results and the new state."""
    new_states, length = states.clone(), y.shape[1]
    for sequence, (source, target, count) in enumerate(slots.tolist()):
        state = states[source] if 0 <= source < len(states) else torch.zeros_like(states[0])
        if count:
            tokens = slice(max(length - count, 0), length)
            y[sequence, tokens], state = run(sequence, tokens, state)
        if 0 <= target < len(states):
            new_states[target] = state
    return new_states, y


def _causal_conv(states, x, weight, bias, slots, activation=None):
    def run(sequence, tokens, state):
        inputs = torch.cat([state, x[sequence, tokens]])
        y = functional.conv1d(inputs.T, weight[:, None], bias, groups=len(weight)).T
        return getattr(functional, activation)(y) if activation else y, inputs[-len(state) :]

    return _each_sequence(states, slots, torch.zeros_like(x), run)


def _gated_delta_rule(states, qkv, a, b, a_log, dt_bias, slots):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    _, heads, value_dim, key_dim = states.shape
    key_size = (qkv.shape[2] - heads * value_dim) // 2
    q, k, v = qkv.split([key_size, key_size, heads * value_dim], -1)
    q, k = (x.unflatten(-1, (-1, key_dim)) for x in (q, k))
    v = v.unflatten(-1, (heads, value_dim))
    inputs = (q, k, v, -a_log.exp() * functional.softplus(a + dt_bias), b.sigmoid())

    def run(sequence, tokens, state):
        y, state = torch_recurrent_gated_delta_rule(
            *(x[None, sequence, tokens] for x in inputs),
            initial_state=state.mT[None],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return y[0], state[0].mT

    return _each_sequence(states, slots, torch.zeros_like(v), run)


def _delta_scan(keys, values, beta, log_decay, increments):
    """Each token multiplies the state by a matrix, `I - beta k k^T`, and adds to it."""
    state, reads, ends, kept = 0, [], [], log_decay.exp()[..., None, None]
    for chunk in range(keys.shape[1]):
        state = kept[:, chunk, 0] * (state + increments[:, chunk])
        for token in range(keys.shape[2]):
            key, value = keys[:, chunk, token, :, None], values[:, chunk, token, :, None]
            reads.append((state @ key)[..., 0])
            erased = beta[:, chunk, token, None, None] * key @ key.mT
            state = state @ (torch.eye(keys.shape[3]) - erased) + value @ key.mT
            state = kept[:, chunk, token + 1] * state
        ends.append(state)
    return torch.stack(reads, 1).reshape(values.shape), torch.stack(ends, 1)


ORACLES = {
    "causal_conv": _causal_conv,
    "gated_delta_rule": _gated_delta_rule,
    "delta_scan": _delta_scan,
}

"""The gated delta rule in chunks of tokens, which is the form that is differentiated.

`delta_scan` goes through the tokens, and keeps one state for each chunk. Given those states and
the tokens' updates, all else is products of a chunk's matrices, as in the chunkwise algorithm of
Yang, Kautz and Hatamizadeh (2024). Matrices here are `[sequences * heads, chunks, size, ...]`.
"""

from lapilli import ops
from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.dtypes import INT32
from lapilli.engine.matrix import Matrix
from lapilli.ops.differentiation import widened
from lapilli.ops.recurrent.delta_rule import EPSILON, count_key_heads
from lapilli.ops.recurrent.delta_scan import delta_scan

CHUNK_SIZE = 64  # the most tokens between two states that are kept


def delta_rule(
    state: Matrix,
    qkv: Matrix,
    a: Matrix,
    b: Matrix,
    a_log: Matrix,
    dt_bias: Matrix,
    is_token: Matrix,
) -> tuple[Matrix, Matrix]:
    """Return the last states and the result of `gated_delta_rule`, from each sequence's state.

    `is_token` is `[sequences, length, 1]`, and false at the padding.
    """
    sequences, heads, value_dim, key_dim = state.shape
    length, key_heads = qkv.shape[1], count_key_heads(state.shape, qkv.shape[2])
    chunks = ceil_div(length, CHUNK_SIZE)
    size = aligned(ceil_div(length, chunks), 4)

    def in_chunks(x: Matrix) -> Matrix:
        """Reshape `[sequences, length, heads, ...]`. Tokens of zeros, which do nothing, fill up."""
        widths = [(0, 0), (0, 0), (0, chunks * size - length), *[(0, 0)] * (x.ndim - 3)]
        return ops.pad(ops.swapaxes(x, 1, 2), widths).reshape(-1, chunks, size, *x.shape[3:])

    qkv, a, b = (ops.where(is_token, widened(x), 0) for x in (qkv, a, b))
    key_size = key_heads * key_dim
    keyed = qkv[:, :, : 2 * key_size].reshape(sequences, length, 2 * key_heads, key_dim)
    # A vector of length 1 has a root mean square of 1 / sqrt(dk).
    keyed = ops.rms_norm(keyed, eps=EPSILON / key_dim) * key_dim**-0.5
    keyed = ops.repeat(keyed, heads // key_heads, 2) if heads > key_heads else keyed
    queries, keys = in_chunks(keyed[:, :, :heads]), in_chunks(keyed[:, :, heads:])
    beta = ops.sigmoid(b)
    values = qkv[:, :, 2 * key_size :].reshape(sequences, length, heads, value_dim)
    values, beta = in_chunks(values * beta[..., None]), in_chunks(beta)
    log_decay = -ops.exp(widened(a_log)) * ops.softplus(a + widened(dt_bias))
    log_decay = ops.pad(in_chunks(ops.where(is_token, log_decay, 0)), [(0, 0), (0, 0), (0, 1)])

    first = state.reshape(-1, 1, value_dim, key_dim)
    increments = ops.pad(first, [(0, 0), (0, chunks - 1), (0, 0), (0, 0)])
    reads, ends = delta_scan(keys, values, beta, log_decay, increments)
    updates, starts = values - beta[..., None] * reads, ops.concat([first, ends[:, :-1]], 1)

    # A query meets the chunk's first state, the updates before it, and its own token's update.
    decay = decays(log_decay)[..., :-1, :]
    attention = (queries @ keys.mT) * (decay[..., 1:] + ops.eye(size, engine=qkv.engine))
    y = ((queries * decay[..., :1]) @ starts.mT + attention @ updates) * key_dim**-0.5
    y = ops.swapaxes(y.reshape(sequences, heads, -1, value_dim)[:, :, :length], 1, 2)
    return ends[:, -1].reshape(state.shape), ops.where(is_token[..., None], y, 0)


def decays(log_decay: Matrix) -> Matrix:
    """Return at `[..., i, j]` the decay over the gaps from j to i, and zeros above the diagonal.

    Each entry is a sum of its own. A difference of two running sums would lose a slow decay that
    follows a fast one.
    """
    gaps = ops.arange(log_decay.shape[-1], dtype=INT32, engine=log_decay.engine)
    is_lower = gaps[:, None] >= gaps
    sums = ops.cumsum(ops.where(is_lower, log_decay[..., None], 0), -2)
    return ops.where(is_lower, ops.exp(sums), 0)

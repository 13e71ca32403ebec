"""Attention and RotaryEmbedding."""

import math
from collections.abc import Sequence

from lapilli import ops
from lapilli.base.errors import ArgumentError, ShapeError
from lapilli.engine.dtypes import BOOL, FLOAT32, INT32
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import apply, cast
from lapilli.onnx.operators.registry import operator


@operator(
    "Attention", ignores=("softmax_precision",), choices={"qk_matmul_output_mode": (0, 1, 2, 3)}
)
def attention(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    mask: Matrix | None = None,
    past_key: Matrix | None = None,
    past_value: Matrix | None = None,
    lengths: Matrix | None = None,
    *,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    outputs: Sequence[bool],
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Matrix | None, ...]:
    packed = q.ndim == 3
    q, k, v = (
        split_heads(q, q_num_heads),
        split_heads(k, kv_num_heads),
        split_heads(v, kv_num_heads),
    )
    queries = q.shape[2]
    offset: Matrix | int = 0  # the keys that come before the first query
    if past_key is not None and past_value is not None and lengths is None:
        offset, k, v = (
            past_key.shape[2],
            ops.concat([past_key, k], 2),
            ops.concat([past_value, v], 2),
        )
    elif past_key is not None or past_value is not None:
        raise ArgumentError("past_key and past_value go together, and not with nonpad_kv_seqlen")
    keys = k.shape[2]
    mask = None if mask is None else _padded_mask(mask, keys)
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        mask, offset = (
            _and_mask(mask, apply("less", values.arange(keys), lengths)),
            lengths - queries,
        )

    fused = softcap <= 0 and not any(outputs[3:])
    # The kernel's own causal mask aligns the last query with the last key.
    causal = bool(is_causal) and fused and isinstance(offset, int) and offset == keys - queries
    ahead = 0 if is_causal and not causal else right_window_size
    if left_window_size >= 0 or ahead >= 0:
        positions = apply("add", values.beside(q, values.arange(queries)[:, None]), offset)
        distances = apply("subtract", values.arange(keys), positions)
        if left_window_size >= 0:
            mask = _and_mask(mask, distances >= -min(left_window_size, keys + queries))
        if ahead >= 0:
            mask = _and_mask(mask, distances <= min(ahead, keys + queries))

    scores = None
    if fused:
        y = ops.attention(q, k, v, mask, causal=causal, scale=scale)
    else:
        stages = _stages(q, k, mask, q.shape[-1] ** -0.5 if scale is None else scale, softcap)
        y, scores = stages[-1] @ _repeat_kv(v, q), stages[qk_matmul_output_mode]
    return merge_heads(y) if packed else y, k, v, scores


def split_heads(x: Matrix, heads: int) -> Matrix:
    """View `[batch, length, heads * head_dim]` as `[batch, heads, length, head_dim]`."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(
            f"{list(x.shape)} must have rank 4, or rank 3 and a number of heads that divides its "
            f"last axis; that number is {heads or 'not given'}"
        )
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def merge_heads(x: Matrix) -> Matrix:
    batch, heads, length, head_dim = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * head_dim)


def _padded_mask(mask: Matrix, keys: int) -> Matrix:
    """Pad a mask that is shorter than the keys, so that it drops the rest of them."""
    mask = cast(mask, FLOAT32) if mask.dtype == INT32 else mask
    if not mask.ndim or mask.shape[-1] >= keys:
        return mask
    dropped = False if mask.dtype == BOOL else -math.inf
    sides = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
    return ops.pad(mask, sides, constant_values=dropped)


def _and_mask(mask: Matrix | None, visible: Matrix) -> Matrix:
    if mask is None:
        return visible
    return mask * visible if mask.dtype == BOOL else ops.where(visible, mask, -math.inf)


def _repeat_kv(x: Matrix, q: Matrix) -> Matrix:
    return x if x.shape[1] == q.shape[1] else ops.repeat(x, q.shape[1] // x.shape[1], 1)


def _stages(q: Matrix, k: Matrix, mask: Matrix | None, scale: float, cap: float) -> list[Matrix]:
    """Return the scores at each step: raw, capped, masked, and after the softmax."""
    raw = (cast(q, FLOAT32) @ _repeat_kv(k, q).transpose(0, 1, 3, 2)) * scale
    capped = masked = cap * ops.tanh(raw / cap) if cap > 0 else raw
    if mask is not None:
        mask = values.broadcast(mask, raw.shape)
        masked = ops.where(mask, capped, -math.inf) if mask.dtype == BOOL else capped + mask
    sees_none = ops.max(masked, -1, keepdims=True) == -math.inf
    return [raw, capped, masked, ops.where(sees_none, 0, ops.softmax(masked))]


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Matrix,
    cosines: Matrix,
    sines: Matrix,
    positions: Matrix | None = None,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
) -> Matrix:
    heads = split_heads(x, num_heads).transpose(0, 2, 1, 3)
    rotary_dim = rotary_embedding_dim or heads.shape[-1]
    if positions is not None:
        cosines, sines = ops.embedding(positions, cosines), ops.embedding(positions, sines)
    if cosines.ndim != 3 or not 2 * cosines.shape[-1] == rotary_dim <= heads.shape[-1]:
        raise ShapeError(
            f"the angles {list(cosines.shape)} must be [batch, length, {rotary_dim} / 2] for the "
            f"input {list(x.shape)}"
        )
    y = ops.rotate(heads, cosines[:, :, None], sines[:, :, None], interleaved=bool(interleaved))
    return y.reshape(x.shape) if x.ndim == 3 else y.transpose(0, 2, 1, 3)

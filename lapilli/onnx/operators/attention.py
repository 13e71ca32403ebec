"""Attention and rotary embeddings: ONNX's operators, and then ONNX Runtime's own."""

import math
from collections.abc import Sequence
from typing import Any

from lapilli import ops
from lapilli.base.errors import ArgumentError, ShapeError
from lapilli.engine.dtypes import BOOL, FLOAT32, INT32, Array
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import apply, cast
from lapilli.onnx.narrow import Narrow
from lapilli.onnx.operators.quantization import columns_at, product_to_float
from lapilli.onnx.operators.registry import Signature, contributed, operator, type_of_input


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


_MASK_FILTER_VALUE = -10000.0


def _without(*slots: int, outputs: int) -> Any:
    """Make a check that these inputs are absent, and that only so many outputs are wanted."""

    def check(node: Signature) -> str | None:
        if present := [slot for slot in slots if any(node.types[slot : slot + 1])]:
            return f"with its input {present[0]}"
        return f"with its output {outputs}" if any(node.attributes["outputs"][outputs:]) else None

    return check


def _additive_mask(
    mask: Matrix | None, bias: Matrix | None, batch: int, keys: int, fill: float
) -> Matrix | None:
    """Add the bias to a mask, which has lengths, ends and then starts, or 1 for a visible key."""
    if mask is None:
        return bias
    if mask.ndim == 1:
        if len(mask) not in (batch, 2 * batch):
            raise ShapeError(f"a mask of {len(mask)} lengths does not suit a batch of {batch}")
        slots = mask.engine.arange(keys)
        visible = slots < mask[:batch, None]
        mask = visible if len(mask) == batch else visible & (slots >= mask[batch:, None])
    added = ops.where(mask.reshape(batch, 1, -1, keys) > 0, 0.0, fill)
    return added if bias is None else added + bias


def _attend(
    qkv: Sequence[Matrix],
    past: Sequence[Matrix | None],
    masks: tuple[Matrix | None, Matrix | None, float],
    causal: int,
    scale: float,
) -> tuple[Matrix, Matrix, Matrix]:
    q, *new = qkv
    k, v = (x if old is None else ops.concat([old, x], 2) for old, x in zip(past, new, strict=True))
    added = _additive_mask(masks[0], masks[1], len(q), k.shape[2], masks[2])
    return (
        merge_heads(ops.attention(q, k, v, added, causal=bool(causal), scale=scale or None)),
        k,
        v,
    )


_UNSHARED = {"past_present_share_buffer": (0,), "do_rotary": (0,)}


@contributed("Attention", choices=_UNSHARED, check=_without(6, outputs=2))
def projected_attention(
    x: Matrix,
    weight: Matrix | None,
    bias: Matrix | None = None,
    mask: Matrix | None = None,
    past: Matrix | None = None,
    attention_bias: Matrix | None = None,
    *,
    num_heads: int,
    outputs: Sequence[bool],
    unidirectional: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    mask_filter_value: float = _MASK_FILTER_VALUE,
    scale: float = 0.0,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
) -> tuple[Matrix, Matrix | None]:
    """Without a weight, x has been projected."""
    x = x if weight is None else ops.linear(x, weight.T, bias, round_inputs=x.dtype != weight.dtype)
    cuts = [qkv_hidden_sizes[0], sum(qkv_hidden_sizes[:2])] if qkv_hidden_sizes else 3
    qkv = [split_heads(part, num_heads) for part in ops.split(x, cuts, -1)]
    earlier = (None, None) if past is None else list(past)
    y, k, v = _attend(
        qkv, earlier, (mask, attention_bias, mask_filter_value), unidirectional, scale
    )
    return y, ops.stack([k, v]) if any(outputs[1:]) else None


@contributed("QAttention", narrow=columns_at(1), choices=_UNSHARED, result_type=type_of_input(2))
def quantized_attention(
    x: Matrix,
    weight: Matrix | Narrow,
    bias: Matrix,
    x_scale: Matrix,
    weight_scale: Matrix,
    mask: Matrix | None = None,
    x_zero: Matrix | None = None,
    weight_zero: Matrix | None = None,
    past: Matrix | None = None,
    **geometry: Any,
) -> tuple[Matrix, Matrix | None]:
    projected = product_to_float(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return projected_attention(
        projected, None, None, mask, past, outputs=(True, past is not None), **geometry
    )


@contributed("MultiHeadAttention", check=_without(8, 9, outputs=3))
def multi_head_attention(
    query: Matrix,
    key: Matrix | None = None,
    value: Matrix | None = None,
    bias: Matrix | None = None,
    mask: Matrix | None = None,
    attention_bias: Matrix | None = None,
    past_key: Matrix | None = None,
    past_value: Matrix | None = None,
    *,
    num_heads: int,
    outputs: Sequence[bool],
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    scale: float = 0.0,
) -> tuple[Matrix, Matrix, Matrix]:
    def unpacked(x: Matrix) -> list[Matrix]:
        return [part.reshape(*x.shape[:2], -1) for part in values.move_axis(x, 3, 0)]

    qkv = (
        unpacked(query)
        if key is None
        else [query, *(unpacked(key) if value is None else (key, value))]
    )
    if bias is not None:
        width = qkv[0].shape[2]
        terms = ops.split(bias, [width, 2 * width])
        qkv = [x + term if x.ndim == 3 else x for x, term in zip(qkv, terms, strict=True)]
    heads, masks = (
        [split_heads(x, num_heads) for x in qkv],
        (mask, attention_bias, mask_filter_value),
    )
    return _attend(heads, (past_key, past_value), masks, unidirectional, scale)


@contributed(
    "GroupQueryAttention",
    host=("total",),
    choices={"softcap": (0,), "smooth_softmax": (0, -1), "qk_output": (0,)},
)
def grouped_attention(
    query: Matrix,
    key: Any = None,
    value: Any = None,
    past_key: Matrix | None = None,
    past_value: Matrix | None = None,
    seqlens_k: Any = None,
    total: Array | int = 0,
    cosines: Any = None,
    sines: Any = None,
    positions: Matrix | None = None,
    attention_bias: Matrix | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    softcap: float = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
) -> tuple[Matrix, Matrix, Matrix]:
    """`seqlens_k` has each sequence's last position. A cache may have room to spare."""
    if key is None:
        heads = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = ops.split(heads, [num_heads, num_heads + kv_num_heads], 1)
    else:
        q, k, v = (
            split_heads(query, num_heads),
            *(split_heads(x, kv_num_heads) for x in (key, value)),
        )
    engine, (batch, _, length, _), keys = (
        q.engine,
        q.shape,
        values.number(total, "the total length"),
    )
    # A first prompt starts at 0, and is padded on the right.
    lengths = engine.full(batch, length) if length == keys else seqlens_k.reshape(-1) + 1
    slots = lengths[:, None] - length + engine.arange(length)
    if do_rotary:
        angles_at = slots if positions is None else positions
        q, k = (
            rotate(x, angles_at, cosines, sines, interleaved=rotary_interleaved) for x in (q, k)
        )
    caches = []
    for past, new in ((past_key, k), (past_value, v)):
        old = new[:, :, :0] if past is None else past
        cache = ops.pad(old, [(0, 0), (0, 0), (0, max(keys - old.shape[2], 0)), (0, 0)]).copy()
        cache.swapaxes(1, 2)[engine.arange(batch)[:, None], slots] = new.swapaxes(1, 2)
        caches.append(cache)
    y = ops.attention(
        *(q, caches[0][:, :, :keys], caches[1][:, :, :keys], attention_bias),
        causal=True,
        scale=scale or None,
        key_lengths=lengths,
        window=local_window_size if local_window_size > 0 else None,
    )
    return merge_heads(y), caches[0], caches[1]


@contributed("RotaryEmbedding", choices={"scale": (1,), "is_packed_batching": (0,)})
def rotate(
    x: Matrix,
    positions: Matrix,
    cosines: Matrix,
    sines: Matrix,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Matrix:
    """If there is only one position, it is the first token's."""
    width = rotary_embedding_dim or 2 * cosines.shape[1]
    if positions.size == 1:
        positions = positions.reshape(1, 1) + x.engine.arange(x.shape[-2])
    heads = num_heads or x.shape[-1] // width
    return rotary_embedding(
        x,
        cosines,
        sines,
        positions,
        interleaved=interleaved,
        rotary_embedding_dim=width,
        num_heads=heads,
    )

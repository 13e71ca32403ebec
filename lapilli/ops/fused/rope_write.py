"""All that lies between a decoder's projections and its attention, as one kernel.

It rotates the queries and the keys, writes the keys and the values to a paged cache, and may round
the queries to 16 bits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lapilli.base.errors import LimitError
from lapilli.base.integers import ceil_div
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, FLOATS
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops.attention.rope import frequency_settings
from lapilli.ops.fused.parts import Match, Part, Parts, Pattern, Step

KERNEL = Kernel("attention/rope_write")
_LONGEST_RUN = 8  # of heads, over which an invocation spreads the cost of its angles


def _fits_kernel(match: Match, inputs: Sequence[Any]) -> bool:
    """Queries and keys are `[tokens, heads, head_dim]`, and share their positions `[tokens, 1]`.

    A cache in q8_0 is left out, since its blocks of 32 cut across the pairs.
    """
    keys, write = match.parts["keys"], match.parts["write"]
    queries = match.parts.get("queries", keys)
    if write.operands[0] != 0 or 0 in (*keys.operands, *queries.operands, *write.operands[1:]):
        return False
    (k, positions, frequencies), q = keys.pick(inputs), queries.pick(inputs)[0]
    tokens, _, head_dim = k.shape
    pairs = frequencies.size if frequencies else head_dim // 2
    return (
        (keys.attributes, keys.operands[1:]) == (queries.attributes, queries.operands[1:])
        and (positions.shape, q.ndim, q.shape[::2]) == ((tokens, 1), 3, (tokens, head_dim))
        and k.dtype == q.dtype == FLOAT32
        and all(spec and spec.dtype in FLOATS for spec in match.outputs)
        and k.size > 0
        and pairs % 4 == head_dim % 4 == 0
    )


_WRITE = [
    Step("keys", {"rope"}, (), "keys"),
    Step("write", {"cache_write"}, (None, "keys"), "cache"),
]
_QUERIES = [
    Step("queries", {"rope"}, (), "queries"),
    Step("cast", {"copy"}, ("queries",), "queries", optional=True),
]
# A prompt's last layer has no queries, since only its cache is needed.
PATTERN = Pattern("fused_rope_write", [_WRITE + _QUERIES, _WRITE], main="write", when=_fits_kernel)


def _reference(*arrays: Any, parts: Parts) -> list[Expected]:
    keys, write, *queries = (Part(*part) for part in parts[:3])
    value, error = keys.expect(arrays)[0]
    cache, _, v, slots = write.pick(arrays)
    errors = write.contract.expect([np.zeros_like(cache), error, np.zeros_like(v), slots], {})[0]
    assert errors is not None
    stored = Expected(write.expect([*arrays, value])[0].value, errors.value)
    return [stored, *(part.expect(arrays)[0] for part in queries)]


def _lower(b: Builder, *views: Any, parts: Parts) -> None:
    keys, write, *queries = (Part(*part) for part in parts[:3])
    (k, positions, frequencies), (v, slots) = keys.pick(views), write.pick(views)[2:]
    cache, operands, heads = views[-1 - len(queries)], {"k": k, "v": v}, 0
    if queries:
        operands |= {"q": queries[0].pick(views)[0], "y": views[-1]}
        heads = operands["q"].shape[1]
    tokens, kv_heads, head_dim = k.shape
    if not cache.is_contiguous or any(view.strides[2] != 1 for view in operands.values()):
        raise LimitError(f"{b.name}: its cache and each head must be contiguous")

    pairs = frequencies.size if frequencies else head_dim // 2
    all_heads, size = heads + 2 * kv_heads, b.group_size(64)
    per_head, slot_count = tokens * pairs // 4, cache.shape[0] * cache.shape[1]
    run = min(ceil_div(per_head * all_heads, 1024 * b.target.saturation), _LONGEST_RUN)
    push = frequency_settings(keys.keywords["base"], pairs, frequencies)
    push |= {"tokens": tokens, "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    push |= {"pairs": pairs, "run": run, "slot_count": slot_count}
    push |= {"positions_step": positions.strides[0], "slots_step": slots.strides[0]}
    for name, view in operands.items():
        push |= {f"{name}_token": view.strides[0], f"{name}_head": view.strides[1]}
    buffers = {"positions": positions, "frequencies": frequencies, "slots": slots, **operands}
    buffers["cache"] = cache.view(slot_count, 2 * kv_heads, head_dim)
    constants = {"GROUP_SIZE": size, "INTERLEAVED": keys.keywords["interleaved"]}
    groups = ceil_div(per_head * ceil_div(all_heads, run), size)
    b.dispatch(KERNEL, groups, buffers, push, constants)


register(Contract(PATTERN.name, PATTERN.infer, _reference, "that of rope"), _lower, updates=True)

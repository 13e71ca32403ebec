"""The gradients of attention and of rotary embeddings."""

from collections.abc import Sequence
from typing import Any

from lapilli import ops
from lapilli.engine.dtypes import FLOAT32
from lapilli.engine.matrix import Matrix
from lapilli.ops.attention import composed
from lapilli.ops.attention.backward import attention_backward, selected
from lapilli.ops.differentiation import Backward, Gradients, gradient, widened


@gradient("attention")
def _attention(call: Backward, **options: Any) -> Gradients:
    q, k, v, mask, *optional = call.inputs
    lengths, sinks = (*optional, None, None)[:2]
    needs = (*call.needs, False, False)
    options |= {"key_lengths": lengths, "sinks": sinks}
    output = call.result
    if output.dtype != FLOAT32:  # The scores' gradient would magnify the output's rounding.
        output = ops.attention(widened(q), k, v, mask, **options)
    dq, dk, dv, dmask, dsinks = attention_backward(
        call.grad, output, q, k, v, mask, output_mask=(*needs[:4], needs[5]), **options
    )
    return (dq, dk, dv, dmask, None, dsinks)[: len(call.inputs)]


@gradient("attention_backward")
def _attention_backward(
    call: Backward, *, output_mask: Sequence[bool], **options: Any
) -> Gradients:
    return call.through(
        lambda *inputs: selected(composed.backward(*inputs, **options), output_mask)
    )


@gradient("rope")
def _rope(call: Backward, *, base: float, interleaved: bool) -> Gradients:
    x, positions, frequencies = call.inputs
    needs_angles = any(call.needs[1:])
    grad = widened(call.grad) if needs_angles else call.grad
    dx = ops.rope(
        grad, positions * -1.0, base=base, frequencies=frequencies, interleaved=interleaved
    )
    if not needs_angles:
        return (dx,)
    if frequencies is None:
        pairs = x.shape[-1] // 2
        frequencies = base ** (x.engine.arange(pairs).astype(FLOAT32) / -pairs)
    (a, b), (da, db) = (_pairs(each, frequencies.size, interleaved) for each in (x, dx))
    dangles = db * a - da * b
    dpositions = (dangles * frequencies).sum(-1) if call.needs[1] else None
    return dx, dpositions, dangles * positions[..., None] if call.needs[2] else None


@gradient("rotate")
def _rotate(call: Backward, *, interleaved: bool) -> Gradients:
    x, cos, sin = call.inputs
    dx = ops.rotate(call.grad, cos, -sin, interleaved=interleaved) if call.needs[0] else None
    if not any(call.needs[1:]):
        return (dx,)
    (a, b), (du, dv) = (
        _pairs(each, cos.shape[-1], interleaved) for each in (x, widened(call.grad))
    )
    return dx, du * a + dv * b, dv * a - du * b


def _pairs(x: Matrix, count: int, interleaved: bool) -> tuple[Matrix, Matrix]:
    """Return the first and the second element of each pair that is rotated."""
    if interleaved:
        return x[..., : 2 * count : 2], x[..., 1 : 2 * count : 2]
    return x[..., :count], x[..., count : 2 * count]

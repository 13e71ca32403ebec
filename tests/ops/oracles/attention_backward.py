import torch


def _for_each_head(x, heads):
    return x.repeat_interleave(heads // x.shape[-3], -3) if x.ndim > 2 else x


def _weights(q, k, mask, sinks, shape, causal, scale, key_lengths, window):
    """Return the scores and their softmax. The last column is the sink's."""
    *leading, queries, keys = shape
    scores = (q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)).expand(shape)
    if mask is not None:
        scores = scores + (torch.where(mask, 0, -torch.inf) if mask.dtype == torch.bool else mask)
    ends = keys if key_lengths is None else key_lengths.reshape(-1, *[1] * (len(leading) + 1))
    distance = torch.arange(queries)[:, None] - queries + ends - torch.arange(keys)
    seen = (torch.arange(keys) < ends) & (distance.abs() < (window or torch.inf))
    scores = torch.where(seen & (distance >= 0) if causal else seen, scores, -torch.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    logits = scores.new_tensor(-torch.inf) if sinks is None else sinks[:, None, None]
    scores = torch.cat([scores, logits.expand(is_empty.shape)], -1)
    return scores, torch.where(is_empty, 0, torch.where(is_empty, 0, scores).softmax(-1))


def _attention_backward(
    grad,
    output,
    q,
    k,
    v,
    mask=None,
    causal=False,
    scale=None,
    key_lengths=None,
    window=None,
    sinks=None,
    output_mask=None,
):
    """Use autograd, but for the softmax, whose step takes its row sums from the given output.

    The test of attention's rule holds that step to autograd too, with the real output.
    """
    wanted = output_mask or (True, True, True, False, sinks is not None)
    leaves = [
        x.requires_grad_() for x, on in zip((q, k, v, mask, sinks), wanted, strict=True) if on
    ]
    all_k, all_v = (_for_each_head(x, grad.shape[-3] if grad.ndim > 2 else 1) for x in (k, v))
    shape = (*grad.shape[:-1], k.shape[-2])
    scores, weights = _weights(q, all_k, mask, sinks, shape, causal, scale, key_lengths, window)
    dweights = torch.nn.functional.pad(grad @ all_v.mT, (0, 1))
    dscores = weights * (dweights - (grad * output).sum(-1, keepdim=True))
    dv = weights[..., :-1].mT @ grad
    pairs = [(scores, dscores), (all_v.expand_as(dv), dv)]
    outputs, grads = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    gradients = iter(torch.autograd.grad(outputs, leaves, grads, create_graph=True))
    return [next(gradients) if on else None for on in wanted]


ORACLES = {"attention_backward": _attention_backward}

import torch
import torch.nn.functional as functional


def _activated(y, activation):
    return y if activation is None else getattr(functional, activation)(y)


def _linear(x, weight, bias=None, activation=None, round_inputs=False):
    return _activated(functional.linear(x, weight, bias), activation)


def _linear_backward(x, weight, grad, output_mask=(True, True, True)):
    create_graph = x.requires_grad
    leaves = [t.requires_grad_() for t in (x, weight, torch.zeros_like(weight[:, 0]))]
    y = functional.linear(*leaves)
    gradients = torch.autograd.grad(y, leaves, grad, create_graph=create_graph)
    return [g if wanted else None for g, wanted in zip(gradients, output_mask, strict=True)]


def _conv2d(x, weight, bias=None, padding=0, activation=None, round_inputs=False, **geometry):
    if isinstance(padding, tuple) and len(padding) == 4:
        top, left, bottom, right = padding
        x, padding = functional.pad(x, (left, right, top, bottom)), 0
    return _activated(functional.conv2d(x, weight, bias, padding=padding, **geometry), activation)


def _conv2d_weight_backward(x, grad, window, groups=1, **geometry):
    weight = x.new_zeros(grad.shape[1], x.shape[1] // groups, *window).requires_grad_()
    y = _conv2d(x, weight, groups=groups, **geometry)
    return torch.autograd.grad(y, weight, grad, create_graph=x.requires_grad or grad.requires_grad)[
        0
    ]


def _conv_transpose2d(x, weight, bias=None, padding=(0, 0, 0, 0), **geometry):
    top, left, bottom, right = padding
    full = functional.conv_transpose2d(x, weight, **geometry)
    y = functional.pad(full, (-left, -right, -top, -bottom))
    return y if bias is None else y + bias[:, None, None]


def _rope(x, positions, base=10000, frequencies=None, interleaved=False):
    """As a product of complex numbers."""
    if frequencies is None:
        frequencies = base ** -(torch.arange(0, x.shape[-1], 2).double() / x.shape[-1])
    angles = positions[..., None] * frequencies
    return _rotate(x, angles.cos(), angles.sin(), interleaved)


def _rotate(x, cos, sin, interleaved=False):
    turned, kept = x.tensor_split([2 * cos.shape[-1]], -1)
    pairs = turned.unflatten(-1, (-1, 2)) if interleaved else turned.unflatten(-1, (2, -1)).mT
    pairs = torch.view_as_real(torch.complex(*pairs.unbind(-1)) * torch.complex(cos, sin))
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), kept], -1)


def attend(q, k, v, mask, scale, sinks=None):
    """Run PyTorch's attention. A sink is one more key of zeros, whose logit comes from the mask."""
    if sinks is not None:
        added = torch.zeros(*q.shape[:-1], k.shape[-2], dtype=q.dtype)
        if mask is not None:
            added += torch.where(mask, 0, -torch.inf) if mask.dtype == torch.bool else mask
        mask = torch.cat([added, sinks[:, None, None].expand(*q.shape[:-1], 1)], -1)
        k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
    grouped = min(q.ndim, k.ndim, v.ndim) > 2
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=grouped)


def _attention(
    q, k, v, mask=None, causal=False, scale=None, key_lengths=None, window=None, sinks=None
):
    if key_lengths is not None:
        assert mask is None
        entries = zip(q, k, v, key_lengths, strict=True)
        cut = [(q, k[..., :n, :], v[..., :n, :]) for q, k, v, n in entries]
        return torch.stack(
            [_attention(*each, None, causal, scale, None, window, sinks) for each in cut]
        )
    queries, keys = q.shape[-2], k.shape[-2]
    if causal or window:  # PyTorch's own flag aligns the first query with the first key
        reach = window - 1 if window else keys + queries
        seen = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries - reach)
        seen = seen.tril(keys - queries + (0 if causal else reach))
        if mask is None or mask.dtype == torch.bool:
            mask = seen if mask is None else mask & seen
        else:
            mask = torch.where(seen, mask, -torch.inf)
    if mask is not None:
        mask = torch.atleast_2d(mask)
    return attend(q, k, v, mask, scale, sinks)


ORACLES = {
    "linear": _linear,
    "linear_backward": _linear_backward,
    "matmul": torch.matmul,
    "conv2d": _conv2d,
    "conv2d_weight_backward": _conv2d_weight_backward,
    "conv_transpose2d": _conv_transpose2d,
    "attention": _attention,
    "rope": _rope,
    "rotate": _rotate,
}

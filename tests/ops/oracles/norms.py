import functools
import math

import torch
import torch.nn.functional as functional

aten = torch.ops.aten


def _layer(x, weight=None, bias=None, *, eps=1e-5, begin_axis=-1):
    y, mean, rstd = aten.native_layer_norm(x, x.shape[begin_axis:], weight, bias, eps)
    return y, mean.reshape(x.shape[:begin_axis]), rstd.reshape(x.shape[:begin_axis])


def _rms(x, weight=None, *, eps=1e-6, begin_axis=-1):
    y = functional.rms_norm(x, x.shape[begin_axis:], weight, eps)
    return y, (x.flatten(begin_axis).square().mean(-1) + eps).rsqrt()


def _sizes(x):
    return x.shape[0], x.shape[1], math.prod(x.shape[2:])


def _group(x, groups, weight=None, bias=None, *, eps=1e-5):
    return aten.native_group_norm(x.contiguous(), weight, bias, *_sizes(x), groups, eps)


def _instance(x, weight=None, bias=None, *, eps=1e-5):
    return _group(x, x.shape[1], weight, bias, eps=eps)


def _first(function):
    return lambda *arguments, **keywords: function(*arguments, **keywords)[0]


def _masked(results, weight, mask):
    mask = mask or (True, weight is not None, True)
    return [result if wanted else None for result, wanted in zip(results, mask, strict=False)]


def _layer_backward(x, weight, grad, mean, rstd, *, begin_axis=-1, output_mask=None):
    shape = x.shape[begin_axis:]
    scale, shift = x.new_ones(shape) if weight is None else weight, x.new_zeros(shape)
    results = aten.native_layer_norm_backward(grad, x, shape, mean, rstd, scale, shift, [True] * 3)
    return _masked(results, weight, output_mask)


def _rms_backward(x, weight, grad, rstd, *, begin_axis=-1, output_mask=None):
    """Autograd through a forward whose eps is, for each row, the one that gives this rstd."""
    scale = x.new_ones(x.shape[begin_axis:]) if weight is None else weight
    x, scale = x.detach().requires_grad_(), scale.detach().requires_grad_()
    rows = x.flatten(begin_axis)
    square = rows.square().mean(-1)
    y = rows * (square - square.detach() + rstd**-2).rsqrt()[..., None] * scale.flatten()
    return _masked(torch.autograd.grad(y, (x, scale), grad.reshape(y.shape)), weight, output_mask)


def _group_backward(x, groups, weight, grad, mean, rstd, *, output_mask=None):
    scale = x.new_ones(x.shape[1]) if weight is None else weight
    tensors = [tensor.contiguous() for tensor in (grad, x, mean, rstd, scale)]
    results = aten.native_group_norm_backward(*tensors, *_sizes(x), groups, [True] * 3)
    return _masked(results, weight, output_mask)


def _instance_backward(x, *arguments, **keywords):
    return _group_backward(x, x.shape[1], *arguments, **keywords)


_FORWARD = {
    "layer_norm": _layer,
    "rms_norm": _rms,
    "group_norm": _group,
    "instance_norm": _instance,
}
ORACLES = {
    **{name: _first(function) for name, function in _FORWARD.items()},
    **{f"{name}_with_stats": function for name, function in _FORWARD.items()},
    "batch_norm": functional.batch_norm,
    "layer_norm_backward": _layer_backward,
    "rms_norm_backward": _rms_backward,
    "group_norm_backward": _group_backward,
    "instance_norm_backward": _instance_backward,
}


# Autograd does not follow the statistics that ATen's ops take and give, so these spell them out.


def _with_stats(name):
    def oracle(x, *arguments, eps=1e-5, **axes):
        y, mean, _ = _FORWARD[name](x, *arguments, eps=eps, **axes)
        variance, mean = torch.var_mean(x.reshape(*mean.shape, _width(x, mean)), -1, correction=0)
        return y, mean, (variance + eps).rsqrt()

    return oracle


def _width(x, statistic):
    return x.numel() // statistic.numel() if statistic.numel() else 1


def _batch(x, mean, variance, weight=None, bias=None, *, eps=1e-5):
    y = (x.movedim(1, -1) - mean) / (variance + eps).sqrt() * (1 if weight is None else weight)
    return (y if bias is None else y + bias).movedim(-1, 1)


def _by_nudging(x, weight, grad, mean, rstd, *, output_mask=None, begin_axis=None):
    """Differentiate by a nudge of x, which moves the given statistics as it would x's own."""
    shape = (x.shape[1], *[1] * (x.ndim - 2)) if begin_axis is None else x.shape[begin_axis:]
    nudges = [x.new_zeros(size, requires_grad=True) for size in (x.shape, shape, shape)]
    rows, nudge = (each.reshape(*rstd.shape, _width(x, rstd)) for each in (x, nudges[0]))
    if mean is not None:
        rows, centred_nudge = rows - mean[..., None], nudge - nudge.mean(-1, keepdim=True)
    moved = rows + (nudge if mean is None else centred_nudge)
    normal = moved * (rstd - rstd**3 * (rows * nudge).mean(-1))[..., None]
    scale = nudges[1] + (1 if weight is None else weight.reshape(shape))
    y = normal.reshape(x.shape) * scale + nudges[2]
    dx, *others = torch.autograd.grad(y, nudges, grad, create_graph=True)
    others = [each.flatten() if begin_axis is None else each for each in others]
    return _masked([dx, *others][: 2 if mean is None else 3], weight, output_mask)


DIFFERENTIABLE = {
    **{f"{name}_with_stats": _with_stats(name) for name in _FORWARD if name != "rms_norm"},
    "batch_norm": _batch,
    "layer_norm_backward": functools.partial(_by_nudging, begin_axis=-1),
    "rms_norm_backward": lambda x, weight, grad, rstd, begin_axis=-1, **keywords: _by_nudging(
        x, weight, grad, None, rstd, begin_axis=begin_axis, **keywords
    ),
    "group_norm_backward": lambda x, _, *rest, **keywords: _by_nudging(x, *rest, **keywords),
    "instance_norm_backward": _by_nudging,
}

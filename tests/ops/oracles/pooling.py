import math

import numpy as np
import torch
import torch.nn.functional as functional

from lapilli.ops.elementwise.philox import philox


def _padded(x, padding, value):
    top, left, bottom, right = padding
    return functional.pad(x, (left, right, top, bottom), value=value)


def _max_pool(x, window, padding):
    return functional.max_pool2d(_padded(x, padding, -math.inf), window)


def _avg_pool(x, window, stride, padding, dilation):
    """PyTorch's average has no dilation, but its depthwise convolution has."""
    channels = x.shape[1]
    weight = x.new_ones(channels, 1, *window) / math.prod(window)
    return functional.conv2d(_padded(x, padding, 0), weight, None, stride, 0, dilation, channels)


def _max_pool_indices(x, padding, **geometry):
    return functional.max_pool2d(x, padding=padding[:2], return_indices=True, **geometry)[1]


def _max_pool_backward(grad, indices, size, kernel_size, stride, padding, dilation, ceil_mode):
    x, geometry = grad.new_zeros(*grad.shape[:-2], *size), (kernel_size, stride, padding[:2])
    backward = torch.ops.aten.max_pool2d_with_indices_backward
    return backward(grad, x, *geometry, dilation, ceil_mode, indices.long())


def _avg_pool_backward(grad, size, kernel_size, stride, padding, dilation, **options):
    x, geometry = grad.new_zeros(*grad.shape[:-2], *size), (kernel_size, stride, padding[:2])
    return torch.ops.aten.avg_pool2d_backward(grad, x, *geometry, divisor_override=None, **options)


def _dropout(x, p, training=True, seed=None):
    """PyTorch's dropout, under the mask that the seed gives: its own generator is another."""
    if not training or p in (0, 1):
        return functional.dropout(x.nan_to_num() if p == 1 else x, p, training)
    counters = np.outer(np.arange(x.numel()), [1, 0, 0, 0])
    uniform = philox(counters, seed).ravel()[: x.numel()].reshape(x.shape) / 2**32
    return torch.ops.aten.native_dropout_backward(x, torch.tensor(uniform >= p), 1 / (1 - p))


ORACLES = {
    "max_pool2d": functional.max_pool2d,
    "avg_pool2d": functional.avg_pool2d,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "max_pool2d_indices": _max_pool_indices,
    "max_pool2d_backward": _max_pool_backward,
    "avg_pool2d_backward": _avg_pool_backward,
    "dropout": _dropout,
}

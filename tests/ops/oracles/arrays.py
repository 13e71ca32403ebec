import math

import numpy as np
import torch
from onnx.reference.ops.op_resize import _cubic_coeffs, _linear_coeffs

from lapilli.ops.elementwise.philox import words


def _pad(x, widths, mode="constant", **keywords):
    """NumPy's, since PyTorch's lacks a mode, and pads no further than an axis is long."""
    positions = np.arange(1, x.numel() + 1).reshape(x.shape)  # a 0 stands for the constant
    constant = x.new_full((1,), keywords.get("constant_values", 0))
    return torch.cat([constant, x.flatten()])[torch.from_numpy(np.pad(positions, widths, mode))]


def _fractions(x, seed, stream):
    """PyTorch's own generator is another, so these take the words that the seed gives."""
    return torch.from_numpy((words(x.numel(), seed, stream) >> np.uint64(8)) / 2**24)


def _uniform(x, low, high, seed):
    return (low + (high - low) * _fractions(x, seed, 1)).flatten()[: x.numel()].view(x.shape)


def _normal(x, loc, scale, seed):
    first, second = _fractions(x, seed, 2).view(-1, 2).T
    points = torch.polar((-2 * torch.log1p(-first)).sqrt(), 2 * math.pi * second)
    return loc + scale * torch.view_as_real(points).flip(-1).flatten()[: x.numel()]


def _sorted(x, axis=-1, descending=False):
    return torch.sort(x, dim=axis, descending=descending, stable=True)


def _resample(
    x, size, step, start=0, axis=-1, mode="linear", filter_scale=1, cubic_a=-0.75, **edges
):
    """By the weights of ONNX's reference implementation of Resize."""
    reach, length = int(2 * filter_scale) + 2, x.shape[axis]
    weights = torch.zeros(size, length, dtype=x.dtype)
    for output in range(size):
        centre = start + output * step
        pixels = np.arange(-reach, reach + 1) + math.floor(centre)
        distances = np.abs(pixels - centre) / filter_scale
        if mode == "linear":
            taps = np.array([_linear_coeffs(d)[0] * (d < 1) for d in distances])
        else:
            taps = np.array([_cubic_coeffs(d % 1, A=cubic_a)[int(d < 1)] for d in distances])
            taps *= distances < 2
        if edges.get("exclude_outside"):
            taps *= (pixels >= 0) & (pixels < length)
        taps = torch.tensor(taps / (taps.sum() or 1), dtype=x.dtype)
        weights[output].index_add_(0, torch.tensor(pixels.clip(0, length - 1)), taps)
    return (x.movedim(axis, -1) @ weights.T).movedim(-1, axis)


ORACLES = {
    "full_like": torch.full_like,
    "arange": lambda x, start, step: start + step * torch.arange(len(x), dtype=torch.float64),
    "uniform": _uniform,
    "normal": _normal,
    "pad": _pad,
    "roll": torch.roll,
    "sort": lambda *given, **keywords: _sorted(*given, **keywords).values,
    "argsort": lambda *given, **keywords: _sorted(*given, **keywords).indices,
    "topk": lambda x, k, largest=True: [part[..., :k] for part in _sorted(x, -1, largest)],
    "interpolate": torch.nn.functional.interpolate,
    "resample": _resample,
    "grid_sample": lambda x, grid, mode="bilinear", padding="zeros", corners=False: (
        torch.nn.functional.grid_sample(x, grid, mode, padding, corners)
    ),
}

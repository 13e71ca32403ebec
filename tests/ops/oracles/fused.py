"""Where a fused op rounds between its parts, so do these."""

import torch
import torch.nn.functional as functional


def _conv_block(x, weight, bias, mean, variance, scale, shift, residual):
    y = functional.conv2d(x, weight, bias, padding=1)
    return torch.relu(functional.batch_norm(y, mean, variance, scale, shift) + residual)


def _depthwise(x, weight, bias, mean, variance, residual):
    y = functional.conv2d(x, weight, padding=1, groups=3) + bias
    return functional.batch_norm(y, mean, variance) + residual


def _layer_norm(x, residual, weight, bias):
    narrow = x.shape != residual.shape  # the broadcast case is of float16
    total = (x + residual).to(torch.float16 if narrow else torch.float32)
    return functional.layer_norm(total.double(), weight.shape, weight, bias)


def _rms_norm(x, residual, weight):
    total = (x + residual).bfloat16().double()
    rstd = (total.square().mean(-1) + 1e-6).rsqrt()
    return functional.rms_norm(total, weight.shape, weight, 1e-6), rstd


def _rounding(x):
    y = x.bfloat16().square() - x.float()
    return torch.where(y.int() > 1, y, -torch.inf).double()


ORACLES = {
    "fused_linear_residual_gelu": lambda x, weight, bias, residual: functional.gelu(
        functional.linear(x, weight, bias) + residual
    ),
    "fused_linear_norm": lambda x, weight, mean, variance: functional.batch_norm(
        x @ weight.T, mean, variance
    ),
    "fused_matmul_bias_residual": lambda a, b, bias, residual: a @ b + bias + residual,
    "fused_conv2d_norm_residual_relu": _conv_block,
    "fused_conv2d_depthwise": _depthwise,
    "fused_conv2d_winograd": lambda x, weight, mean, variance, residual: (
        functional.batch_norm(functional.conv2d(x, weight, padding=1), mean, variance) + residual
    ),
    "fused_norm_layer": _layer_norm,
    "fused_norm_rms_with_stats": _rms_norm,
    "fused_elementwise_scaled_sum": lambda x, y: (x.float() * 0.3).double() + y,
    "fused_elementwise_rounding": _rounding,
}

"""The ops. Each validates its arguments, records its work and returns without waiting.

Semantics are PyTorch's unless a docstring says otherwise. Only the names in `__all__` are public.
"""

from lapilli.ops.attention.attention import attention
from lapilli.ops.conv.convolution import conv2d
from lapilli.ops.elementwise.activations import exp, gelu, log, relu, sigmoid, silu, sqrt, tanh
from lapilli.ops.elementwise.copies import concat
from lapilli.ops.elementwise.dropout import dropout
from lapilli.ops.elementwise.functions import where
from lapilli.ops.index.gather import embedding
from lapilli.ops.linear.products import linear, linear_backward, matmul
from lapilli.ops.norm.batch_norm import batch_norm
from lapilli.ops.norm.gradients import (
    group_norm_backward,
    instance_norm_backward,
    layer_norm_backward,
    rms_norm_backward,
)
from lapilli.ops.norm.norms import (
    group_norm,
    group_norm_with_stats,
    instance_norm,
    instance_norm_with_stats,
    layer_norm,
    layer_norm_with_stats,
    rms_norm,
    rms_norm_with_stats,
)
from lapilli.ops.norm.softmax import softmax
from lapilli.ops.pool.pooling import avg_pool2d, max_pool2d
from lapilli.ops.reduce.reductions import argmax, max, mean, sum

__all__ = [
    "argmax",
    "attention",
    "avg_pool2d",
    "batch_norm",
    "concat",
    "conv2d",
    "dropout",
    "embedding",
    "exp",
    "gelu",
    "group_norm",
    "group_norm_backward",
    "group_norm_with_stats",
    "instance_norm",
    "instance_norm_backward",
    "instance_norm_with_stats",
    "layer_norm",
    "layer_norm_backward",
    "layer_norm_with_stats",
    "linear",
    "linear_backward",
    "log",
    "matmul",
    "max",
    "max_pool2d",
    "mean",
    "relu",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_with_stats",
    "sigmoid",
    "silu",
    "softmax",
    "sqrt",
    "sum",
    "tanh",
    "where",
]

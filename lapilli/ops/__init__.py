"""The ops. Each validates its arguments, records its work and returns without waiting.

Semantics are PyTorch's unless a docstring says otherwise. Only the names in `__all__` are public.
"""

import importlib
import pkgutil

from lapilli.ops.activations import exp, gelu, log, relu, sigmoid, silu, sqrt, tanh
from lapilli.ops.attention import attention
from lapilli.ops.batch_norm import batch_norm
from lapilli.ops.convolution import conv2d
from lapilli.ops.copies import concat
from lapilli.ops.dropout import dropout
from lapilli.ops.elementwise import where
from lapilli.ops.gather import embedding
from lapilli.ops.norm_gradients import (
    group_norm_backward,
    instance_norm_backward,
    layer_norm_backward,
    rms_norm_backward,
)
from lapilli.ops.norms import (
    group_norm,
    group_norm_with_stats,
    instance_norm,
    instance_norm_with_stats,
    layer_norm,
    layer_norm_with_stats,
    rms_norm,
    rms_norm_with_stats,
)
from lapilli.ops.pooling import avg_pool2d, max_pool2d
from lapilli.ops.products import linear, linear_backward, matmul
from lapilli.ops.reductions import argmax, max, mean, sum
from lapilli.ops.softmax import softmax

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

# A trace names its ops by contract, so every family registers, public or not.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

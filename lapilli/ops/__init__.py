"""The ops. Each validates its arguments, records its work and returns without waiting.

Names and keywords are NumPy's where it has the op, and else PyTorch's. Types are PyTorch's. Only
the names in `__all__` are public.
"""

from typing import TYPE_CHECKING, Any

from lapilli.base import spelling as _spelling
from lapilli.ops import conv, index, norm, pool, random, reduce, shape
from lapilli.ops.attention.attention import attention
from lapilli.ops.attention.rope import rope, rotate
from lapilli.ops.conv.convolution import conv1d, conv2d, conv_transpose2d
from lapilli.ops.elementwise.activations import exp, gelu, log, relu, sigmoid, silu, sqrt, tanh
from lapilli.ops.elementwise.binary import (
    add,
    arctan2,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    clip,
    divide,
    equal,
    floor_divide,
    fmod,
    greater,
    greater_equal,
    less,
    less_equal,
    logical_and,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    not_equal,
    power,
    remainder,
    subtract,
)
from lapilli.ops.elementwise.copies import concat, copy
from lapilli.ops.elementwise.dropout import dropout
from lapilli.ops.elementwise.functions import where
from lapilli.ops.elementwise.unary import (
    abs,
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctanh,
    ceil,
    cos,
    cosh,
    erf,
    expm1,
    floor,
    invert,
    isfinite,
    isinf,
    isnan,
    leaky_relu,
    log1p,
    log2,
    log10,
    logical_not,
    negative,
    reciprocal,
    round,
    rsqrt,
    sign,
    sin,
    sinh,
    softplus,
    square,
    tan,
    trunc,
)
from lapilli.ops.experts.products import expert_glu, expert_linear
from lapilli.ops.experts.routing import route
from lapilli.ops.image.grid_sample import grid_sample
from lapilli.ops.image.interpolate import interpolate, resample
from lapilli.ops.index.gather import embedding, one_hot, take, take_along_axis
from lapilli.ops.index.masks import nonzero
from lapilli.ops.linear.einsum import einsum
from lapilli.ops.linear.products import linear, linear_backward, matmul
from lapilli.ops.make.constants import (
    arange,
    empty_like,
    eye,
    full,
    full_like,
    ones,
    ones_like,
    tril,
    triu,
    zeros,
    zeros_like,
)
from lapilli.ops.norm.batch_norm import batch_norm
from lapilli.ops.norm.gradients import (
    group_norm_backward,
    instance_norm_backward,
    layer_norm_backward,
    rms_norm_backward,
)
from lapilli.ops.norm.losses import cross_entropy
from lapilli.ops.norm.normalize import normalize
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
from lapilli.ops.norm.softmax import log_softmax, softmax
from lapilli.ops.pool.pooling import avg_pool2d, max_pool2d
from lapilli.ops.reduce.cumsum import cumsum
from lapilli.ops.reduce.reductions import all, any, argmax, argmin, max, mean, min, prod, sum
from lapilli.ops.reduce.statistics import logsumexp, std, var
from lapilli.ops.shape.joins import concatenate, flatten, repeat, stack, tile
from lapilli.ops.shape.padding import pad, roll
from lapilli.ops.shape.views import (
    broadcast_to,
    expand_dims,
    flip,
    moveaxis,
    ravel,
    reshape,
    split,
    squeeze,
    swapaxes,
    transpose,
)
from lapilli.ops.sort.sorting import argsort, sort, topk

absolute = abs

__all__ = [
    "abs",
    "absolute",
    "add",
    "all",
    "any",
    "arange",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "argmax",
    "argmin",
    "argsort",
    "attention",
    "avg_pool2d",
    "batch_norm",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "broadcast_to",
    "ceil",
    "clip",
    "concat",
    "concatenate",
    "conv1d",
    "conv2d",
    "conv_transpose2d",
    "copy",
    "cos",
    "cosh",
    "cross_entropy",
    "cumsum",
    "divide",
    "dropout",
    "einsum",
    "embedding",
    "empty_like",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "expert_glu",
    "expert_linear",
    "expm1",
    "eye",
    "flatten",
    "flip",
    "floor",
    "floor_divide",
    "fmod",
    "full",
    "full_like",
    "gelu",
    "greater",
    "greater_equal",
    "grid_sample",
    "group_norm",
    "group_norm_backward",
    "group_norm_with_stats",
    "instance_norm",
    "instance_norm_backward",
    "instance_norm_with_stats",
    "interpolate",
    "invert",
    "isfinite",
    "isinf",
    "isnan",
    "layer_norm",
    "layer_norm_backward",
    "layer_norm_with_stats",
    "leaky_relu",
    "less",
    "less_equal",
    "linear",
    "linear_backward",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "matmul",
    "max",
    "max_pool2d",
    "maximum",
    "mean",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "negative",
    "nonzero",
    "normalize",
    "not_equal",
    "one_hot",
    "ones",
    "ones_like",
    "pad",
    "power",
    "prod",
    "random",
    "ravel",
    "reciprocal",
    "relu",
    "remainder",
    "repeat",
    "resample",
    "reshape",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_with_stats",
    "roll",
    "rope",
    "rotate",
    "round",
    "route",
    "rsqrt",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sinh",
    "softmax",
    "softplus",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "subtract",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tile",
    "topk",
    "transpose",
    "tril",
    "triu",
    "trunc",
    "var",
    "where",
    "zeros",
    "zeros_like",
]

for _name in __all__:
    if _name != "random":
        _op = globals()[_name] = _spelling.explained(globals()[_name], _name)
        _op.__module__, _op.__qualname__ = __name__, _name  # where pickle looks for it

# These subpackages have the names of other libraries' functions. `__getattr__` gives the advice.
_GUESSED = ("conv", "index", "norm", "pool", "reduce", "shape")
del conv, index, norm, pool, reduce, shape

if not TYPE_CHECKING:  # a checker must still know which names there are

    def __getattr__(name: str) -> Any:
        if name in _GUESSED:
            return _spelling.Subpackage(f"{__name__}.{name}")
        raise AttributeError(f"ops has no attribute {name!r}{_spelling.advice(name, __all__)}")

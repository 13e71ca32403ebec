"""The ops. Each validates its arguments, records its work and returns without waiting.

Names and keywords are NumPy's where it has the op, and else PyTorch's. Types are PyTorch's. The
public ones are the functions that are imported here, and `random`.
"""

import inspect as _inspect
from typing import TYPE_CHECKING, Any

from lapilli.base import spelling as _spelling
from lapilli.ops import conv, index, norm, pool, random as random, reduce, shape
from lapilli.ops.attention.attention import attention as attention
from lapilli.ops.attention.rope import rope as rope, rotate as rotate
from lapilli.ops.conv.convolution import (
    conv1d as conv1d,
    conv2d as conv2d,
    conv_transpose2d as conv_transpose2d,
)
from lapilli.ops.elementwise.activations import (
    exp as exp,
    gelu as gelu,
    log as log,
    relu as relu,
    sigmoid as sigmoid,
    silu as silu,
    sqrt as sqrt,
    tanh as tanh,
)
from lapilli.ops.elementwise.binary import (
    add as add,
    arctan2 as arctan2,
    bitwise_and as bitwise_and,
    bitwise_or as bitwise_or,
    bitwise_xor as bitwise_xor,
    clip as clip,
    divide as divide,
    equal as equal,
    floor_divide as floor_divide,
    fmod as fmod,
    greater as greater,
    greater_equal as greater_equal,
    less as less,
    less_equal as less_equal,
    logical_and as logical_and,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    multiply as multiply,
    not_equal as not_equal,
    power as power,
    remainder as remainder,
    subtract as subtract,
)
from lapilli.ops.elementwise.copies import concat as concat, copy as copy
from lapilli.ops.elementwise.dropout import dropout as dropout
from lapilli.ops.elementwise.functions import where as where
from lapilli.ops.elementwise.unary import (
    abs as abs,
    arccos as arccos,
    arccosh as arccosh,
    arcsin as arcsin,
    arcsinh as arcsinh,
    arctan as arctan,
    arctanh as arctanh,
    ceil as ceil,
    cos as cos,
    cosh as cosh,
    erf as erf,
    expm1 as expm1,
    floor as floor,
    invert as invert,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    leaky_relu as leaky_relu,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    logical_not as logical_not,
    negative as negative,
    reciprocal as reciprocal,
    round as round,
    rsqrt as rsqrt,
    sign as sign,
    sin as sin,
    sinh as sinh,
    softplus as softplus,
    square as square,
    tan as tan,
    trunc as trunc,
)
from lapilli.ops.experts.products import expert_glu as expert_glu, expert_linear as expert_linear
from lapilli.ops.experts.routing import route as route
from lapilli.ops.image.grid_sample import grid_sample as grid_sample
from lapilli.ops.image.interpolate import interpolate as interpolate, resample as resample
from lapilli.ops.index.gather import (
    embedding as embedding,
    one_hot as one_hot,
    take as take,
    take_along_axis as take_along_axis,
)
from lapilli.ops.index.masks import nonzero as nonzero
from lapilli.ops.index.scatter_add import bincount as bincount, scatter_add as scatter_add
from lapilli.ops.linear.einsum import einsum as einsum
from lapilli.ops.linear.products import (
    linear as linear,
    linear_backward as linear_backward,
    matmul as matmul,
)
from lapilli.ops.make.constants import (
    arange as arange,
    empty_like as empty_like,
    eye as eye,
    full as full,
    full_like as full_like,
    ones as ones,
    ones_like as ones_like,
    tril as tril,
    triu as triu,
    zeros as zeros,
    zeros_like as zeros_like,
)
from lapilli.ops.norm.batch_norm import batch_norm as batch_norm
from lapilli.ops.norm.backward import (
    group_norm_backward as group_norm_backward,
    instance_norm_backward as instance_norm_backward,
    layer_norm_backward as layer_norm_backward,
    rms_norm_backward as rms_norm_backward,
)
from lapilli.ops.norm.losses import cross_entropy as cross_entropy
from lapilli.ops.norm.normalize import normalize as normalize
from lapilli.ops.norm.norms import (
    group_norm as group_norm,
    group_norm_with_stats as group_norm_with_stats,
    instance_norm as instance_norm,
    instance_norm_with_stats as instance_norm_with_stats,
    layer_norm as layer_norm,
    layer_norm_with_stats as layer_norm_with_stats,
    rms_norm as rms_norm,
    rms_norm_with_stats as rms_norm_with_stats,
)
from lapilli.ops.norm.softmax import log_softmax as log_softmax, softmax as softmax
from lapilli.ops.pool.pooling import avg_pool2d as avg_pool2d, max_pool2d as max_pool2d
from lapilli.ops.reduce.cumsum import cumsum as cumsum
from lapilli.ops.reduce.reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    sum as sum,
)
from lapilli.ops.reduce.statistics import logsumexp as logsumexp, std as std, var as var
from lapilli.ops.shape.joins import (
    concatenate as concatenate,
    flatten as flatten,
    repeat as repeat,
    stack as stack,
    tile as tile,
)
from lapilli.ops.shape.padding import pad as pad, roll as roll
from lapilli.ops.shape.views import (
    broadcast_to as broadcast_to,
    expand_dims as expand_dims,
    flip as flip,
    moveaxis as moveaxis,
    ravel as ravel,
    reshape as reshape,
    split as split,
    squeeze as squeeze,
    swapaxes as swapaxes,
    transpose as transpose,
)
from lapilli.ops.sort.sorting import argsort as argsort, sort as sort, topk as topk

absolute = abs

# These subpackages have the names of other libraries' functions. `__getattr__` gives the advice.
_GUESSED = ("conv", "index", "norm", "pool", "reduce", "shape")
del conv, index, norm, pool, reduce, shape

if not TYPE_CHECKING:  # A checker goes by the imports, and so still finds a misspelt name.
    _functions = {name: value for name, value in globals().items() if _inspect.isfunction(value)}
    __all__ = sorted([*_functions, "random"])

    for _name, _function in _functions.items():
        _op = globals()[_name] = _spelling.explained(_function, _name)
        _op.__module__, _op.__qualname__ = __name__, _name  # where pickle looks for it

    def __getattr__(name: str) -> Any:
        if name in _GUESSED:
            return _spelling.Subpackage(f"{__name__}.{name}")
        raise AttributeError(f"ops has no attribute {name!r}{_spelling.advice(name, __all__)}")

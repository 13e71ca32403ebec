import operator

import torch
import torch.nn.functional as functional


def _astype(x, dtype):
    # A float64 result is the exact value, which the stored one is then held to.
    return x.double() if "float" in dtype else x.to(getattr(torch, dtype))


def _less(a, b):
    return a.half() < b if isinstance(b, float) else a < b  # the number's case is of float16


def _gelu(x, approximate="none"):
    return functional.gelu(x, approximate=approximate)


def _floats(function):
    return lambda x: function(x.double())


ORACLES = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda a, b: a / b.double(),
    "power": operator.pow,
    "negative": operator.neg,
    "less": _less,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "where": torch.where,
    "relu": torch.relu,
    "gelu": _gelu,
    "silu": functional.silu,
    **{name: _floats(getattr(torch, name)) for name in ("tanh", "sigmoid", "exp", "log", "sqrt")},
    "astype": _astype,
    "concat": lambda tensors, axis=0: torch.cat(tensors, axis),
}

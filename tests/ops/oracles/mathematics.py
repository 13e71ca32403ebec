import torch
import torch.nn.functional as functional

_SAME_NAMES = ("absolute", "floor", "ceil", "round", "erf", "log1p", "expm1", "sin", "cos")
_SAME_NAMES += ("rsqrt", "log2", "log10", "trunc", "tan", "arcsin", "arccos", "arctan", "isinf")
_SAME_NAMES += ("isfinite", "sinh", "cosh", "arcsinh", "arccosh", "arctanh")
_BINARY = ("minimum", "maximum", "fmod", "remainder", "arctan2", "floor_divide")
_BINARY += ("bitwise_and", "bitwise_or", "bitwise_xor")


def _binary(function):
    return lambda a, b: function(a, torch.as_tensor(b, dtype=a.dtype))


def _clip(x, *limits):
    return x.clamp(*(end if end is None else torch.as_tensor(end, dtype=x.dtype) for end in limits))


def _cumsum(x, axis, exclusive=False):
    return x.cumsum(axis) - x if exclusive else x.cumsum(axis)


ORACLES = {
    **{name: getattr(torch, name) for name in _SAME_NAMES},
    **{name: _binary(getattr(torch, name)) for name in _BINARY},
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),  # ONNX keeps NaN, and PyTorch does not
    "quotient": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "softplus": lambda x: functional.softplus(x, threshold=700),
    "clip": _clip,
    "leaky_relu": functional.leaky_relu,
    "cumsum": _cumsum,
}
DIFFERENTIABLE = {
    "sign": torch.sign,
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
}

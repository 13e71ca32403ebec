import torch
import torch.nn.functional as functional

_SAME_NAMES = ("absolute", "floor", "ceil", "round", "erf", "log1p", "expm1", "sin", "cos")


def _binary(function):
    return lambda a, b: function(a, torch.as_tensor(b, dtype=a.dtype))


def _cumsum(x, axis, exclusive):
    return x.cumsum(axis) - x if exclusive else x.cumsum(axis)


ORACLES = {
    **{name: getattr(torch, name) for name in _SAME_NAMES},
    **{name: _binary(getattr(torch, name)) for name in ("minimum", "maximum", "fmod", "remainder")},
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),  # ONNX keeps NaN, and PyTorch does not
    "quotient": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "softplus": lambda x: functional.softplus(x, threshold=700),
    "cumsum": _cumsum,
}

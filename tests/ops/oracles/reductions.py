import torch
import torch.nn.functional as functional


def _reduction(function):
    return lambda x, axis=None, keepdims=False: function(x, axis, keepdims)


def _prod(x, axis, keepdims=False):
    """PyTorch's takes one axis at a time."""
    for each in sorted([axis] if isinstance(axis, int) else axis, reverse=True):
        x = x.prod(each, keepdims)
    return x


def _spread(function):
    return lambda x, axis=None, keepdims=False, ddof=0: function(
        x, axis, correction=ddof, keepdim=keepdims
    )


ORACLES = {
    "var": _spread(torch.var),
    "std": _spread(torch.std),
    "logsumexp": lambda x, axis: torch.logsumexp(x.double(), axis),
    "normalize": lambda x, p=2, axis=-1: functional.normalize(x, p, axis),
    "cross_entropy": lambda x, target, axis, ignored: functional.cross_entropy(
        x, target.long(), ignore_index=ignored, reduction="none"
    ),
    "softmax": lambda x, axis=-1: torch.softmax(x, axis),
    "log_softmax": lambda x, axis=-1: torch.log_softmax(x, axis),
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    **{
        name: _reduction(getattr(torch, name))
        for name in ("sum", "mean", "argmax", "argmin", "any", "all")
    },
    "prod": _prod,
}


def _counted_losses(x, target, axis, ignored):
    """An ignored row has no gradient, whatever it holds. PyTorch gives NaN for some."""
    x = x.masked_fill((target == ignored).unsqueeze(axis), 0)
    return ORACLES["cross_entropy"](x, target, axis, ignored)


DIFFERENTIABLE = {"cross_entropy": _counted_losses}

import torch


def _reduction(function):
    return lambda x, axis=None, keepdims=False: function(x, axis, keepdims)


ORACLES = {
    "softmax": lambda x, axis=-1: torch.softmax(x, axis),
    "log_softmax": lambda x, axis=-1: torch.log_softmax(x, axis),
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    **{
        name: _reduction(getattr(torch, name))
        for name in ("sum", "mean", "prod", "argmax", "argmin")
    },
}

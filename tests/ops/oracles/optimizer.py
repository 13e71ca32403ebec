"""The optimisers' steps, from `torch.optim` with its state filled in."""

import torch


def _step(kind, names, parameter, grad, schedule, *state, **options):
    rate, step = schedule.tolist()
    parameter = parameter.detach().clone()
    parameter.grad = grad.detach().to(parameter.dtype)
    optimizer = kind([parameter], lr=rate, **options)
    held = {n: s.detach().clone() for n, s in zip(names, state, strict=True) if s is not None}
    if step > 1 or kind is not torch.optim.SGD:
        optimizer.state[parameter].update(held, step=torch.tensor(step - 1))
    optimizer.step()
    return parameter, *(optimizer.state[parameter].get(name) for name in names)


def _sgd(*inputs, **options):
    return _step(torch.optim.SGD, ["momentum_buffer"], *inputs, **options)


def _adamw(*inputs, **options):
    names = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"]
    return _step(torch.optim.AdamW, names, *inputs, amsgrad=inputs[-1] is not None, **options)


ORACLES = {"sgd_step": _sgd, "adamw_step": _adamw}

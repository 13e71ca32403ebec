"""`SGD` and `AdamW`, with PyTorch's arguments and defaults."""

from typing import Any

from lapilli.base.errors import ArgumentError
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments
from lapilli.ops.optimizer.steps import ADAMW_STEP, SGD_STEP
from lapilli.optim.optimizer import Optimizer


class SGD(Optimizer):
    """Stochastic gradient descent, for a module or a tree of matrices.

    `foreach` and `fused` choose among PyTorch's implementations, and mean nothing here.

    >>> optimizer = lp.optim.SGD(model, lr=0.1, momentum=0.9)
    """

    __slots__ = ()

    def __init__(
        self,
        params: Any,
        lr: float | Matrix = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        attributes = {
            "momentum": arguments.real(momentum, "SGD", "momentum", 0),
            "dampening": arguments.real(dampening, "SGD", "dampening"),
            "weight_decay": arguments.real(weight_decay, "SGD", "weight_decay", 0),
            "nesterov": arguments.flag(nesterov, "SGD", "nesterov"),
            "maximize": arguments.flag(maximize, "SGD", "maximize"),
        }
        if nesterov and (not momentum or dampening):
            raise ArgumentError(
                f"SGD: nesterov needs a momentum and no dampening, not {momentum} and {dampening}"
            )
        names = ["momentum_buffer" if momentum else None]
        super().__init__(params, lr, SGD_STEP, names, attributes)


class AdamW(Optimizer):
    """Adam with decoupled weight decay, for a module or a tree of matrices.

    `foreach`, `capturable` and `fused` choose among PyTorch's implementations, and mean nothing
    here.

    >>> optimizer = lp.optim.AdamW(model, lr=1e-3)
    >>> optimizer.step(lp.grad(loss_of)(model, batch))
    """

    __slots__ = ()

    def __init__(
        self,
        params: Any,
        lr: float | Matrix = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        fused: bool | None = None,
    ) -> None:
        is_pair = isinstance(betas, tuple | list) and len(betas) == 2
        if not is_pair or any(arguments.real(b, "AdamW", "a beta", 0, 1) == 1 for b in betas):
            raise ArgumentError(f"AdamW: betas must be two numbers below 1, not {betas!r}")
        attributes = {
            "betas": (float(betas[0]), float(betas[1])),
            "eps": arguments.real(eps, "AdamW", "eps", 0),
            "weight_decay": arguments.real(weight_decay, "AdamW", "weight_decay", 0),
            "maximize": arguments.flag(maximize, "AdamW", "maximize"),
        }
        largest = "max_exp_avg_sq" if arguments.flag(amsgrad, "AdamW", "amsgrad") else None
        super().__init__(params, lr, ADAMW_STEP, ["exp_avg", "exp_avg_sq", largest], attributes)

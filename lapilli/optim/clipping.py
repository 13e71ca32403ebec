"""Limiting the norm of a step's gradients."""

import functools
import math
from typing import Any

from lapilli import ops
from lapilli.engine.dtypes import FLOAT32
from lapilli.engine.matrix import Matrix
from lapilli.graph import trees
from lapilli.ops import arguments
from lapilli.optim.optimizer import gradients_by_name

_NAME = "clip_grad_norm"
_EPS = 1e-6  # PyTorch's


def clip_grad_norm(grads: Any, max_norm: float, norm_type: float = 2.0) -> tuple[Any, Matrix]:
    """Return the gradients, scaled so that their joint norm is at most `max_norm`, and that norm.

    The norm is the one before scaling, in float32. `norm_type` is its power, or infinity.

    >>> grads, norm = lp.optim.clip_grad_norm(grads, 1.0)
    """
    limit = max_norm if max_norm == math.inf else arguments.real(max_norm, _NAME, "max_norm", 0)
    if norm_type != math.inf:
        arguments.real(norm_type, _NAME, "norm_type", 1)
    matrices = list(gradients_by_name(grads, _NAME).values())
    wide = (m if m.dtype == FLOAT32 else m.astype(FLOAT32) for m in matrices)
    engine = matrices[0].engine
    if norm_type == math.inf:
        norm = functools.reduce(ops.maximum, (abs(m).max().to(engine) for m in wide if m.size))
    else:
        powers = (m * m if norm_type == 2 else abs(m) ** norm_type for m in wide)
        norm = ops.stack([m.sum().to(engine) for m in powers]).sum() ** (1 / norm_type)
    factor = ops.minimum(limit / (norm + _EPS), 1.0)

    def scaled(grad: Matrix | None) -> Matrix | None:
        if grad is None:
            return None
        product: Matrix = grad * factor.to(grad.engine)
        return product if product.dtype == grad.dtype else product.astype(grad.dtype)

    return trees.mapped(grads, scaled), norm

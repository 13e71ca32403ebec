"""Losses, composed of the row kernels."""

from numpy.typing import ArrayLike

from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import FLOAT32, FLOATS
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments
from lapilli.ops.norm.softmax import log_softmax
from lapilli.ops.reduce.statistics import class_losses

REDUCTIONS = ("mean", "sum", "none")


def cross_entropy(
    logits: Matrix,
    target: Matrix | ArrayLike,
    *,
    axis: int | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Matrix:
    """Return the negative log-likelihood of `target` under `softmax(logits)`, in the logits' type.

    The classes lie along `axis`, which by default is 1 as in PyTorch, or 0 for a vector. `target`
    has an int32 class for each row, or probabilities in the logits' shape. A row whose class is
    `ignore_index` is left out. `reduction` is "mean", "sum" or "none".

    >>> ops.cross_entropy(logits, labels)
    """
    op = "cross_entropy"
    rank = arguments.matrix(logits, op, "logits").ndim
    axis = arguments.axis(int(rank > 1) if axis is None else axis, rank, op)
    arguments.choice(reduction, op, "reduction", REDUCTIONS)
    wanted: Matrix = target if isinstance(target, Matrix) else logits.engine.matrix(target)
    if wanted.dtype not in FLOATS:
        losses = class_losses(logits, wanted, axis, ignore_index)
    elif wanted.shape == logits.shape:
        wide = logits if logits.dtype == FLOAT32 else logits.astype(FLOAT32)
        losses = -(log_softmax(wide, axis) * wanted).sum(axis)
    else:
        raise ShapeError(
            f"{op}: a floating target holds probabilities, and must have the shape of the logits "
            f"{list(logits.shape)}, not {list(wanted.shape)}; classes are int32"
        )
    if reduction != "none":
        rows = losses.size if wanted.dtype in FLOATS else None
        losses = losses.sum()
        if reduction == "mean":
            losses = losses / ((wanted != ignore_index).sum() if rows is None else rows)
    return losses if logits.dtype not in FLOATS[1:] else losses.astype(logits.dtype)

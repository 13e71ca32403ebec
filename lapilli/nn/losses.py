"""The loss of a language model, computed without ever holding all of its logits."""

import math
from collections.abc import Callable

from numpy.typing import ArrayLike

from lapilli import ops
from lapilli.base.errors import ArgumentError, DTypeError, ShapeError
from lapilli.engine.dtypes import INT32
from lapilli.engine.matrix import Matrix
from lapilli.graph.gradients import checkpoint
from lapilli.ops import arguments
from lapilli.ops.norm.losses import REDUCTIONS
from lapilli.ops.reduce.statistics import class_losses

_NAME = "chunked_cross_entropy"


def chunked_cross_entropy(
    head: Callable[[Matrix], Matrix],
    hidden: Matrix,
    target: Matrix | ArrayLike,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    chunk_size: int = 128,
) -> Matrix:
    """Return the cross-entropy of `head(hidden)` in float32, from `chunk_size` tokens at a time.

    `hidden` is `[..., hidden_size]`, and `target` has an int32 class for each of its tokens. `head`
    is a module or function that maps `[tokens, hidden_size]` to logits `[tokens, classes]`, each
    token on its own. The backward pass computes each chunk's logits again, so neither pass holds
    more than one chunk's. `ignore_index` and `reduction` are as in `ops.cross_entropy`.

    >>> lp.nn.chunked_cross_entropy(lambda x: 30 * ops.tanh(lm_head(x) / 30), hidden, labels)
    """
    if not callable(head):
        raise ArgumentError(
            f"{_NAME}: head must be a module or a function, not a {type(head).__name__}; "
            "for a weight, pass `lambda x: ops.linear(x, weight)`"
        )
    shape = arguments.matrix(hidden, _NAME, "hidden").shape
    arguments.choice(reduction, _NAME, "reduction", REDUCTIONS)
    chunk_size = arguments.integer(chunk_size, _NAME, "chunk_size", 1)
    classes: Matrix = target if isinstance(target, Matrix) else hidden.engine.matrix(target)
    if classes.dtype != INT32:
        raise DTypeError(f"{_NAME}: target is {classes.dtype.name}, but must hold int32 classes")
    if not shape or classes.shape != shape[:-1]:
        raise ShapeError(
            f"{_NAME}: hidden {list(shape)} must be [..., hidden_size], and target "
            f"{list(classes.shape)} must have a class for each of its tokens"
        )

    @checkpoint
    def chunk_losses(rows: Matrix, labels: Matrix) -> Matrix:
        logits = arguments.matrix(head(rows), _NAME, "the result of head")
        if logits.shape[:-1] != labels.shape:
            raise ShapeError(
                f"{_NAME}: head must give logits [{labels.size}, classes] for hidden states "
                f"{list(rows.shape)}, but gave {list(logits.shape)}"
            )
        return class_losses(logits, labels, 1, ignore_index)

    tokens = math.prod(shape[:-1])
    rows, labels = hidden.reshape(tokens, shape[-1]), classes.reshape(tokens)
    chunks = [slice(start, start + chunk_size) for start in range(0, max(tokens, 1), chunk_size)]
    losses = ops.concatenate([chunk_losses(rows[chunk], labels[chunk]) for chunk in chunks])
    if reduction == "none":
        return losses.reshape(classes.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / (labels != ignore_index).sum()

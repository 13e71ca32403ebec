"""`route`: which experts each token goes to, and how much each of them counts."""

import numpy as np

from lapilli.base.errors import ArgumentError, LimitError, ShapeError
from lapilli.base.integers import aligned
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, INT32, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided

KERNEL = Kernel("experts/route")
MOST_EXPERTS = 1024  # the kernels keep two words for each in shared memory


def route(
    logits: Matrix,
    top_k: int,
    *,
    normalize: bool = True,
    expert_scale: Matrix | None = None,
    scale: float = 1.0,
) -> tuple[Matrix, Matrix]:
    """Choose each token's `top_k` experts from `logits` `[tokens, experts]`.

    It returns their scores and indices, each `[tokens, top_k]`. The best expert comes first, and a
    tie goes to the lower index. The scores are a float32 softmax over the chosen logits, or with
    `normalize=False` over all of them. They are then multiplied by `scale`, and by the expert's
    entry in `expert_scale`. NaN counts as the greatest logit, and a token whose greatest logit is
    not finite gets NaN scores.

    >>> scores, indices = ops.route(ops.linear(x, router), 8)
    """
    attributes = {
        "top_k": arguments.integer(top_k, "route", "top_k", 1),
        "normalize": arguments.flag(normalize, "route", "normalize"),
        "scale": arguments.real(scale, "route", "scale"),
    }
    scores, indices = apply(ROUTE, (logits, expert_scale), attributes)
    return scores, indices


def check_expert_count(op: str, count: int) -> None:
    if count > MOST_EXPERTS:
        raise LimitError(f"{op}: there are {count} experts, and the limit is {MOST_EXPERTS}")


def _infer(
    logits: Spec, expert_scale: Spec | None, *, top_k: int, normalize: bool, scale: float
) -> tuple[Spec, Spec]:
    arguments.require("route", logits=logits)
    arguments.floating("route", logits=logits, expert_scale=expert_scale)
    if logits.ndim != 2:
        raise ShapeError(
            f"route: logits has shape {list(logits.shape)}, but must be [tokens, experts]"
        )
    tokens, experts = logits.shape
    check_expert_count("route", experts)
    if not 0 < top_k <= experts:
        raise ArgumentError(f"route: top_k is {top_k}, but there are {experts} experts")
    arguments.shaped("route", (experts,), "one for each expert", expert_scale=expert_scale)
    return Spec((tokens, top_k), FLOAT32), Spec((tokens, top_k), INT32)


def _reference(
    logits: Array, expert_scale: Array | None, *, top_k: int, normalize: bool, scale: float
) -> tuple[Expected, Expected]:
    logits = bounds.wide(logits)
    ranking = np.lexsort((np.where(np.isnan(logits), 0, -logits), ~np.isnan(logits)))
    ranked = np.take_along_axis(logits, ranking[:, :top_k] if normalize else ranking, 1)
    indices, distances = ranking[:, :top_k], ranked[:, :1] - ranked
    shares = np.exp(-distances) / np.exp(-distances).sum(1, keepdims=True)
    # The subtraction and the exponential each err in proportion to the distance from the maximum.
    ulps = 16 + 6 * np.minimum(distances, 128)
    ulps = ulps + (shares * ulps).sum(1, keepdims=True) + ranked.shape[1] + 8
    factors = scale if expert_scale is None else scale * bounds.wide(expert_scale)[indices]
    error = (UNIT * ulps * shares + 2.0**-125)[:, :top_k] * np.abs(factors)
    return Expected(shares[:, :top_k] * factors, error), Expected(indices)


def _lower(
    b: Builder,
    logits: Layout,
    expert_scale: Layout | None,
    scores: Layout,
    indices: Layout,
    *,
    top_k: int,
    normalize: bool,
    scale: float,
) -> None:
    (tokens, experts), (row, step) = logits.shape, logits.strides
    buffers = {"logits": logits, "expert_scale": strided.flat(b, expert_scale)}
    size = b.group_size(min(aligned(experts, 32), 256))
    b.dispatch(
        KERNEL,
        tokens,
        {**buffers, "scores": scores, "indices": indices},
        {"top_k": top_k, "logits_row": row, "logits_step": step, "scale": scale},
        {"GROUP_SIZE": size, "EXPERTS": experts, "NORMALIZE": normalize},
    )


_BOUND = "exact indices; for a score, the errors of a softmax's exponentials and of their sum"
ROUTE = register(Contract("route", _infer, _reference, _BOUND), _lower)

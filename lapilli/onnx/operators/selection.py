"""Operators that keep some elements: the greatest, those that are not zero, or the best boxes."""

import math

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import FLOAT32, INT32, Array
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.frontend.values import number
from lapilli.onnx.operators.registry import operator

_BLOCK = 256  # boxes that settle their order among themselves at a time
_PAIRS = 2**22  # of boxes, compared at a time
_WAITS = "The graph is cut here, to read the result's size."


@operator("TopK", host=("k",), ignores=("sorted",))
def top(x: Matrix, k: Array | int, *, axis: int, largest: int = 1) -> tuple[Matrix, Matrix]:
    return ops.topk(x, number(k, "K"), axis, bool(largest))


@operator("NonZero", has_dynamic_size=True, note=_WAITS)
def non_zero(x: Matrix) -> Matrix:
    return ops.stack(ops.nonzero(x if x.ndim else x.reshape(1)))


@operator("Compress", has_dynamic_size=True, note=_WAITS)
def compress(x: Matrix, condition: Matrix, *, axis: int | None = None) -> Matrix:
    return ops.take(x, ops.nonzero(condition.reshape(-1))[0], axis)


@operator(
    "NonMaxSuppression",
    host=("max_boxes", "iou_threshold", "score_threshold"),
    has_dynamic_size=True,
    note=_WAITS,
)
def suppress(
    boxes: Matrix,
    scores: Matrix,
    max_boxes: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int,
) -> Matrix:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ShapeError(
            f"boxes {list(boxes.shape)} and scores {list(scores.shape)} must be [batch, boxes, 4] "
            "and [batch, classes, boxes]"
        )
    batches, classes, count = scores.shape
    limit = 0 if max_boxes is None else min(number(max_boxes, "max_output_boxes_per_class"), count)
    floor = -math.inf if score_threshold is None else number(score_threshold, "score_threshold")
    scores = scores.reshape(batches * classes, count)
    longest = int(ops.sum(scores > floor, 1).max()) if scores.size and limit > 0 else 0
    if not longest:
        none: Matrix = boxes.engine.zeros((0, 3), INT32)
        return none
    best, order = ops.topk(scores, longest)
    batch = boxes.engine.arange(len(scores))[:, None] // classes
    corners = _corners(values.cast(boxes, FLOAT32), bool(center_point_box))[batch, order]
    threshold, step = (
        0 if iou_threshold is None else number(iou_threshold, "iou_threshold"),
        _PAIRS // _BLOCK**2,
    )
    groups = (slice(start, start + step) for start in range(0, len(scores), step))
    kept = ops.concat([_survivors(corners[g], best[g] > floor, threshold, limit) for g in groups])
    rows, places = ops.nonzero(kept & (ops.cumsum(kept.astype(INT32), 1) <= limit))
    return ops.stack([rows // classes, rows % classes, order[rows, places]], 1)


def _corners(boxes: Matrix, centred: bool) -> Matrix:
    first, second = boxes[..., :2], boxes[..., 2:]
    if centred:
        return ops.concat([first - second / 2, first + second / 2], -1)
    return ops.concat([ops.minimum(first, second), ops.maximum(first, second)], -1)


def _survivors(boxes: Matrix, candidates: Matrix, threshold: float, limit: int) -> Matrix:
    """Mark the boxes that no better survivor overlaps. Each row has its best box first."""
    kept = ops.zeros_like(candidates)
    blocks = [slice(start, start + _BLOCK) for start in range(0, boxes.shape[1], _BLOCK)]
    for done, block in enumerate(blocks):
        free = candidates[:, block]
        for earlier in blocks[:done]:
            hits = _overlaps(boxes[:, block], boxes[:, earlier], threshold)
            free = free & ~(hits & kept[:, None, earlier]).any(2)
        hits, guess = ops.tril(_overlaps(boxes[:, block], boxes[:, block], threshold), -1), free
        # Each round settles at least one more box, and a few rounds usually settle them all.
        while ((better := free & ~(hits & guess[:, None]).any(2)) != guess).any():
            guess = better
        kept[:, block] = guess
        if ((kept.sum(1) >= limit) | ~candidates[:, block][:, -1]).all():
            break
    return kept


def _overlaps(a: Matrix, b: Matrix, threshold: float) -> Matrix:
    a, b = a[:, :, None], b[:, None]
    height, width = (
        ops.relu(ops.minimum(a[..., i + 2], b[..., i + 2]) - ops.maximum(a[..., i], b[..., i]))
        for i in (0, 1)
    )
    first, second = ((x[..., 2] - x[..., 0]) * (x[..., 3] - x[..., 1]) for x in (a, b))
    shared = height * width
    above: Matrix = shared / (first + second - shared) > threshold
    return above

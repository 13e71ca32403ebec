"""How large a value may be. Each limit is checked before the memory is taken."""

import math
from collections.abc import Sequence

from lapilli.base.errors import LimitError, ShapeError
from lapilli.engine.layout import MAX_RANK, U32_MAX

FOLDED_ELEMENTS = 2**27  # in one value that the host computes
HOST_INPUT_ELEMENTS = 1024  # in an input that stays on the host


def check_shape(shape: Sequence[int]) -> None:
    """Refuse a shape that no matrix could have."""
    if len(shape) > MAX_RANK:
        raise LimitError(f"rank {len(shape)} is above the limit of {MAX_RANK}")
    if min(shape, default=0) < 0:
        raise ShapeError(f"the shape {list(shape)} has a negative size")
    if math.prod(size or 1 for size in shape) > U32_MAX:
        raise LimitError(f"the shape {list(shape)} has more elements than 32 bits can count")


def check_folded(shape: Sequence[int]) -> None:
    """Refuse a value that is too large to compute on the host."""
    check_shape(shape)
    if math.prod(shape) > FOLDED_ELEMENTS:
        raise LimitError(
            f"a constant of shape {list(shape)} is above the limit of {FOLDED_ELEMENTS} elements "
            "for a value that is computed on the host"
        )

"""Batches of a few shapes, so that captured programs are reused, and run without a gap."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from lapilli import CheckError, Matrix, OutOfMemoryError, ops
from lapilli.base.integers import power_of_two

Label = TypeVar("Label")
Inputs = TypeVar("Inputs")
_SHORTEST = 16
_MOST_TOKENS = 4096  # fills a GPU, and keeps BERT-large's activations inside any storage range
_MOST_ROWS = 128


@dataclass(frozen=True)
class Batch:
    members: list[int]  # indices of texts; there may be fewer than rows
    rows: int
    length: int


def padded_length(length: int, max_length: int) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192, 256, ..."""
    size = max(_SHORTEST, power_of_two(length))
    if size >= 4 * _SHORTEST and length <= size * 3 // 4:
        size = size * 3 // 4
    return min(size, max_length)


def batches(
    lengths: Sequence[int], max_length: int, most_rows: int | None = None
) -> Iterator[Batch]:
    """Longest first, so that shorter texts can fill the rows that would be padding."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    sizes = [padded_length(lengths[index], max_length) for index in order]
    start = 0
    while start < len(order):
        length = sizes[start]
        most = min(_MOST_ROWS, power_of_two(_MOST_TOKENS // length + 1) // 2 or 1)
        most = most_rows or most
        rows = min(power_of_two(sizes[start : start + most].count(length)), most)
        yield Batch(order[start : start + rows], rows, length)
        start += rows


def halving(launch: Callable[..., Matrix], arrays: Sequence[NDArray[Any]]) -> Matrix:
    """`launch(*arrays)`, or where that does not fit the device, on each half of their rows."""
    half = len(arrays[0]) // 2
    try:
        return launch(*arrays)
    except OutOfMemoryError:
        if not half:
            raise
    parts = (slice(half), slice(half, None))
    return ops.concat([halving(launch, [array[part] for array in arrays]) for part in parts])


def overlapped(
    prepared: Iterable[tuple[Label, Inputs]], launch: Callable[[Inputs], Matrix]
) -> Iterator[tuple[Label, NDArray[Any]]]:
    """Each batch's result, read only when the next is prepared: the device works meanwhile."""
    running: list[tuple[Label, Matrix]] = []
    for label, inputs in prepared:
        finished = [(earlier, result.numpy()) for earlier, result in running]
        running = [(label, launch(inputs))]
        yield from finished
    yield from ((label, result.numpy()) for label, result in running)


def check_finite(rows: NDArray[Any], what: str, labels: Sequence[object] | None = None) -> None:
    """Refuse results with a NaN or an infinity. Without `labels`, rows go by number."""
    faulty = np.flatnonzero(~np.isfinite(rows).all(axis=1))
    if faulty.size:
        label = int(faulty[0]) if labels is None else labels[faulty[0]]
        raise CheckError(
            f"the {what} {label!r} is not finite: the model overflows in this dtype, or its "
            "weights are damaged"
        )

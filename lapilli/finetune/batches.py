"""Which examples a step takes, and how they are padded to a few shapes."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lapilli.base.integers import aligned, power_of_two
from lapilli.finetune.examples import Example

IGNORED = -100  # the target of a row that is padding
_MICRO_BATCH_TOKENS = 512  # unless one example has more
_SHORTEST_BUCKET = 64
_ALIGNMENT = 8


class BatchShape(NamedTuple):
    """What selects a micro-batch's program."""

    sequences: int
    length: int
    targets: int  # the most tokens whose logits are needed

    @property
    def tokens(self) -> int:
        return self.sequences * self.length


class MicroBatch(NamedTuple):
    """Examples that go through the model together. Padding comes last, so no token sees it."""

    tokens: NDArray[np.int32]  # [sequences, length]
    rows: NDArray[np.int32]  # [targets]: among all tokens, those that predict a learnt one
    targets: NDArray[np.int32]  # [targets]: what they predict


class Batcher:
    """Sorts examples into buckets by powers of two of their lengths. A bucket has one shape."""

    def __init__(self, examples: Sequence[Example], batch_size: int) -> None:
        buckets: dict[int, list[Example]] = {}
        for example in examples:
            buckets.setdefault(_bucket(example), []).append(example)
        self.shapes: dict[int, BatchShape] = {}
        targets = 0  # a shorter example may fill a spare row, so its targets count too
        for bucket, members in sorted(buckets.items()):
            length = aligned(max(len(each.tokens) - 1 for each in members), _ALIGNMENT)
            sequences = min(max(_MICRO_BATCH_TOKENS // length, 1), batch_size)
            targets = max(targets, *(each.target_count for each in members))
            self.shapes[bucket] = BatchShape(
                sequences, length, aligned(sequences * targets, _ALIGNMENT)
            )

    @property
    def largest(self) -> BatchShape:
        """The shape with the most tokens, given the most targets that any shape has."""
        shapes = self.shapes.values()
        targets = max(shape.targets for shape in shapes)
        return max(shapes, key=lambda shape: shape.tokens)._replace(targets=targets)

    def micro_batches(self, examples: Sequence[Example]) -> Iterator[MicroBatch]:
        rest = sorted(examples, key=lambda example: -len(example.tokens))
        while rest:
            shape = self.shapes[_bucket(rest[0])]
            yield _padded(rest[: shape.sequences], shape)
            rest = rest[shape.sequences :]


def batch_indices(count: int, batch_size: int, seed: int, step: int) -> list[int]:
    """Return the examples of a step, from 0. Each epoch is shuffled by the seed and its number."""
    places = (divmod(place, count) for place in range(step * batch_size, (step + 1) * batch_size))
    return [int(_order(count, seed, epoch)[index]) for epoch, index in places]


@functools.lru_cache(2)
def _order(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _bucket(example: Example) -> int:
    return max(power_of_two(len(example.tokens) - 1), _SHORTEST_BUCKET)


def _padded(examples: Sequence[Example], shape: BatchShape) -> MicroBatch:
    tokens = np.zeros((shape.sequences, shape.length), np.int32)
    following = np.full(tokens.shape, IGNORED, np.int32)
    # The padding is a token that the model knows well, since an unused one's embedding may be zero.
    tokens[...] = examples[0].tokens[0]
    for row, (ids, is_learnt) in enumerate(examples):
        tokens[row, : len(ids) - 1] = ids[:-1]
        following[row, : len(ids) - 1] = np.where(is_learnt[1:], ids[1:], IGNORED)
    rows = np.argsort(following.ravel() == IGNORED, kind="stable")[: shape.targets]
    return MicroBatch(tokens, rows.astype(np.int32), following.ravel()[rows])

"""What the lanes of a subgroup do together: votes, ballots, shuffles, reductions and scans."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from lapilli.engine.bindings.emulated.lanes import Lanes
from lapilli.engine.bindings.emulated.poison import Poison, float_maximum, float_minimum
from lapilli.engine.bindings.emulated.spirv import UnknownInstructionError
from lapilli.engine.bindings.emulated.values import (
    Array,
    Operation,
    Type,
    Value,
    bits_of,
    reinterpret,
    signed,
)

_REDUCE, _INCLUSIVE_SCAN, _EXCLUSIVE_SCAN, _CLUSTERED_REDUCE = range(4)  # group operations
BALLOT_BITS = 128

# Each combination, and its neutral element. An integer's is a function of its width in bits.
_COMBINATIONS: dict[str, tuple[Callable[..., Array], Any]] = {
    "IAdd": (np.add, 0),
    "FAdd": (np.add, -0.0),
    "IMul": (np.multiply, 1),
    "FMul": (np.multiply, 1.0),
    "SMin": (signed(np.minimum), lambda bits: 2 ** (bits - 1) - 1),
    "UMin": (np.minimum, lambda bits: 2**bits - 1),
    "FMin": (float_minimum, math.inf),
    "SMax": (signed(np.maximum), lambda bits: 2 ** (bits - 1)),
    "UMax": (np.maximum, 0),
    "FMax": (float_maximum, -math.inf),
    "BitwiseAnd": (np.bitwise_and, lambda bits: 2**bits - 1),
    "BitwiseOr": (np.bitwise_or, 0),
    "BitwiseXor": (np.bitwise_xor, 0),
    "LogicalAnd": (np.bitwise_and, True),
    "LogicalOr": (np.bitwise_or, False),
    "LogicalXor": (np.bitwise_xor, False),
}
# The lane that each lane reads from, given its own number and the instruction's last operand.
_SOURCES: dict[str, Callable[[Array, Array], Array]] = {
    "Broadcast": lambda own, lane: lane,
    "Shuffle": lambda own, lane: lane,
    "ShuffleXor": lambda own, mask: own ^ mask,
    "ShuffleUp": lambda own, distance: own - distance,
    "ShuffleDown": lambda own, distance: own + distance,
    "QuadBroadcast": lambda own, lane: own - own % 4 + lane,
    "QuadSwap": lambda own, direction: own ^ (direction + 1),
}


def ballot_of(bits: Array) -> Array:
    """Pack [lane, bit] into a uvec4 for each lane."""
    padded = np.zeros((len(bits), BALLOT_BITS), bool)
    padded[:, : bits.shape[1]] = bits
    return reinterpret(np.packbits(padded, axis=1, bitorder="little").T, np.uint32)


class Subgroups:
    def __init__(self, lanes: Lanes, poison: Poison) -> None:
        self._lanes, self._size, self._poison = lanes, lanes.subgroup_size, poison

    def operation_of(
        self, name: str, place: int, type: Type, words: Sequence[int]
    ) -> tuple[Operation, Sequence[int]]:
        """The function of OpGroupNonUniform`name`, and the ids of its arguments.

        `words` are its operands after the scope, which in Vulkan is always the subgroup.
        """
        if name in _COMBINATIONS:
            combine, neutral = _COMBINATIONS[name]
            neutral = neutral(8 * type.dtype.itemsize) if callable(neutral) else neutral
            operation = partial(self._combine, combine, np.full(1, neutral, type.dtype), words[0])
            if words[0] == _CLUSTERED_REDUCE:
                operation = partial(self._in_clusters, place, operation)
            return operation, words[1:]
        if name in _SOURCES:
            return partial(self._shuffle, name, place, type), words
        if name == "BallotBitCount":
            return partial(self._count_ballot, words[0]), words[1:]
        others: dict[str, Operation] = {
            "Elect": lambda: self._first_active() == self._lanes.index,
            "All": self._all,
            "Any": lambda value: ~self._all(~value),
            "AllEqual": self._all_equal,
            "BroadcastFirst": self._broadcast_first,
            "Ballot": self._ballot,
            "InverseBallot": lambda ballot: self._ballot_bit(ballot, self._own()),
            "BallotBitExtract": self._ballot_bit,
            "BallotFindLSB": lambda ballot: self._bits(ballot).argmax(1).astype(np.uint32),
            "BallotFindMSB": self._last_of_ballot,
        }
        if name not in others:
            raise UnknownInstructionError(f"the instruction OpGroupNonUniform{name}")
        return others[name], words

    def _own(self) -> Array:
        """Each lane's number in its subgroup."""
        return self._lanes.index % self._size

    def _in_clusters(self, place: int, reduce: Operation, value: Array, cluster: Array) -> Value:
        size = int(cluster[0])
        if size > self._size:
            text = f"combines a cluster of {size} lanes in a subgroup of {self._size}"
            self._lanes.flag(
                "cluster larger than the subgroup", place, self._lanes.active.lanes[0], text
            )
        return reduce(value, min(size, self._size))

    def _combine(
        self,
        combine: Callable[..., Array],
        neutral: Array,
        operation: int,
        value: Array,
        cluster_size: int | None = None,
    ) -> Array:
        """Combine the active lanes' values as a tree."""
        size = cluster_size or self._size
        value = np.where(self._lanes.active.on, value, neutral)
        shape = value.shape
        value = value.reshape(*shape[:-1], -1, size)
        if operation in (_REDUCE, _CLUSTERED_REDUCE):
            while value.shape[-1] > 1:
                value = combine(value[..., ::2], value[..., 1::2])
            return value[..., 0].repeat(size, -1)
        for distance in 2 ** np.arange(size.bit_length() - 1):
            value[..., distance:] = combine(value[..., :-distance], value[..., distance:])
        if operation == _EXCLUSIVE_SCAN:
            value = np.roll(value, 1, -1)
            value[..., :1] = neutral
        return value.reshape(shape)

    def _shuffle(self, name: str, place: int, type: Type, value: Array, operand: Array) -> Value:
        lanes, own = self._lanes, self._own()
        wanted = np.broadcast_to(_SOURCES[name](own, operand.astype(np.int64)), own.shape)
        source = lanes.index - own + wanted % self._size
        result = value if value.shape[-1] == 1 else value[..., source]
        absent = (wanted < 0) | (wanted >= self._size) | ~lanes.active.on[source]
        stray = lanes.active.on & absent
        if not stray.any():
            return result
        # A scan reads past the subgroup's ends by design, and discards what it gets there.
        if name not in ("ShuffleUp", "ShuffleDown"):
            lane = stray.argmax()
            text = f"reads lane {wanted[lane]} of a subgroup of {self._size}"
            lanes.flag("shuffle from an inactive lane", place, lane, text)
        return np.where(stray, self._poison.value(type), result)

    def _first_active(self) -> Array:
        """For each lane, the first active lane of its subgroup."""
        first = self._lanes.active.on.reshape(-1, self._size).argmax(1)
        result: Array = self._lanes.index - self._own() + first.repeat(self._size)
        return result

    def _all(self, value: Array) -> Array:
        return self._combine(np.bitwise_and, np.ones(1, bool), _REDUCE, value)

    def _all_equal(self, value: Array) -> Array:
        return self._all(np.atleast_2d(value == self._broadcast_first(value)).all(0))

    def _broadcast_first(self, value: Array) -> Array:
        return value if value.shape[-1] == 1 else value[..., self._first_active()]

    def _ballot(self, value: Array) -> Array:
        votes = (value & self._lanes.active.on).reshape(-1, self._size)
        return ballot_of(votes).repeat(self._size, -1)

    def _bits(self, ballot: Array) -> Array:
        """The bits that stand for lanes of the subgroup, as [lane, bit]."""
        bits = bits_of(ballot.T).reshape(-1, BALLOT_BITS)[:, : self._size]
        return np.broadcast_to(bits, (len(self._lanes.index), self._size))

    def _ballot_bit(self, ballot: Array, bit: Array) -> Value:
        return self._bits(ballot)[self._lanes.index, bit % self._size] != 0

    def _last_of_ballot(self, ballot: Array) -> Value:
        return (self._size - 1 - self._bits(ballot)[:, ::-1].argmax(1)).astype(np.uint32)

    def _count_ballot(self, operation: int, ballot: Array) -> Value:
        bits = self._bits(ballot)
        if operation != _REDUCE:
            end = self._own() + (operation == _INCLUSIVE_SCAN)
            bits = bits * (np.arange(self._size) < end[:, None])
        return bits.sum(1, dtype=np.uint32)

"""Cooperative matrices: their loads, stores and products.

Which lane holds which element is the driver's secret. Here the elements are dealt out in a
shuffled order, so a kernel that counts on any order gives wrong values.
"""

import functools
from collections.abc import Sequence

import numpy as np

from lapilli.engine.bindings.emulated import races
from lapilli.engine.bindings.emulated.lanes import Lanes
from lapilli.engine.bindings.emulated.memory import MemoryPointer
from lapilli.engine.bindings.emulated.races import READ, WRITE
from lapilli.engine.bindings.emulated.values import Array, Type

_ALIGNMENT = 16  # bytes. Vulkan demands this or a row's length, whichever is less.
_DIVERGENT = "divergent cooperative matrix operation"


@functools.cache
def _dealing(shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Which element each slot of each lane holds, and the inverse of that order."""
    order = np.random.default_rng(shape).permutation(shape[0] * shape[1])
    return order, np.argsort(order)


class CooperativeMatrices:
    """`shapes` has the M, N and K of each product that the card offers."""

    def __init__(self, lanes: Lanes, shapes: Sequence[tuple[int, int, int]]) -> None:
        self._lanes, self._size, self._shapes = lanes, lanes.subgroup_size, shapes

    def load(
        self, place: int, type: Type, pointer: MemoryPointer, layout: Array, stride: Array
    ) -> Array:
        subgroups, cells = self._cells(place, READ, type, pointer, bool(layout[0]), stride)
        matrices = np.zeros((len(self._lanes.index) // self._size, *type.shape[:2]), type.dtype)
        matrices[subgroups] = pointer.memory.data.view(type.dtype)[cells]
        return self._deal(type, matrices)

    def store(
        self,
        place: int,
        type: Type,
        pointer: MemoryPointer,
        value: Array,
        layout: Array,
        stride: Array,
    ) -> None:
        subgroups, cells = self._cells(place, WRITE, type, pointer, bool(layout[0]), stride)
        pointer.memory.data.view(type.dtype)[cells] = self._gather(type, value)[subgroups]

    def multiply_add(self, place: int, types: Sequence[Type], *values: Array) -> Array:
        """The products and sums are float32 and round to nearest. Matrix hardware may truncate."""
        lanes = self._lanes
        lanes.require_all(self._size, _DIVERGENT, place)
        shape = (*types[2].shape[:2], types[0].shape[1])
        if shape not in self._shapes:
            text = f"multiplies with M, N, K = {shape}; the card has {list(self._shapes) or 'none'}"
            lanes.flag("matrix shape that the card lacks", place, lanes.active.lanes[0], text)
        a, b, c = (
            self._gather(type, value.astype(np.float32, copy=False))
            for type, value in zip(types, values, strict=True)
        )
        return self._deal(types[2], (a @ b + c).astype(types[2].dtype, copy=False))

    def _gather(self, type: Type, value: Array) -> Array:
        """Put the lanes' shares together, as [subgroup, row, column]."""
        value = np.broadcast_to(value, (type.count, len(self._lanes.index)))
        slots = value.reshape(type.count, -1, self._size).transpose(1, 0, 2)
        elements = slots.reshape(len(slots), -1).take(_dealing(type.shape)[1], 1)
        return elements.reshape(-1, *type.shape[:2])

    def _deal(self, type: Type, matrices: Array) -> Array:
        slots = matrices.reshape(len(matrices), -1).take(_dealing(type.shape)[0], 1)
        return slots.reshape(-1, type.count, self._size).transpose(1, 0, 2).reshape(type.count, -1)

    def _cells(
        self,
        place: int,
        kind: str,
        type: Type,
        pointer: MemoryPointer,
        by_columns: bool,
        stride: Array,
    ) -> tuple[Array, Array]:
        """The active subgroups, and the cells of their matrices as [subgroup, row, column]."""
        lanes, itemsize = self._lanes, type.dtype.itemsize
        lanes.require_all(self._size, _DIVERGENT, place)
        subgroups = np.flatnonzero(lanes.active.on.reshape(-1, self._size).any(1))
        leaders = subgroups * self._size
        start = self._uniform(place, subgroups, pointer.offset)
        pitch = self._uniform(place, subgroups, stride.astype(np.int64) * pointer.type.size)
        lines, length = type.shape[1::-1] if by_columns else type.shape[:2]
        chunk = min(_ALIGNMENT, length * itemsize)

        misaligned = (start | pitch) % chunk != 0
        if misaligned.any():
            first, verb = misaligned.argmax(), "load" if kind == READ else "store"
            text = (
                f"starts at byte {start[first]} of {{memory}} with a stride of {pitch[first]} "
                f"bytes; both must be multiples of {chunk}"
            )
            name = pointer.memory.name
            lanes.flag(f"misaligned cooperative {verb}", place, leaders[first], text, name)
        if kind == WRITE and (overlaps := pitch < length * itemsize).any():
            first = overlaps.argmax()
            text = f"stores rows of {length * itemsize} bytes with a stride of {pitch[first]}"
            lanes.flag("cooperative store that overlaps itself", place, leaders[first], text)

        chunks = np.arange(0, length * itemsize, chunk)[:, None]
        offsets = start[:, None, None] + chunks + pitch[:, None, None] * np.arange(lines)
        by = leaders.repeat(offsets[0].size)
        addresses = pointer.memory.access(place, kind, by, offsets.ravel(), chunk, races.new_tag())
        firsts = addresses.reshape(offsets.shape).transpose(0, 2, 1) // itemsize
        cells = (firsts[..., None] + np.arange(chunk // itemsize)).reshape(-1, lines, length)
        return subgroups, cells.transpose(0, 2, 1) if by_columns else cells

    def _uniform(self, place: int, subgroups: Array, value: Array) -> Array:
        """An operand's value in each of the subgroups, whose lanes must agree on it."""
        if len(value) == 1:
            return value.repeat(len(subgroups))
        entries = value.reshape(-1, self._size)[subgroups]
        differs = entries != entries[:, :1]
        if differs.any():
            subgroup, lane = divmod(int(differs.argmax()), self._size)
            text = "has another address or stride than the first lane of its subgroup"
            self._lanes.flag(_DIVERGENT, place, subgroups[subgroup] * self._size + lane, text)
        return entries[:, 0]

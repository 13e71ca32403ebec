"""What each invocation has for itself, local and private variables, and pointers into them."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from lapilli.engine.bindings.emulated.lanes import Lanes
from lapilli.engine.bindings.emulated.values import Array, Type, Value, blend, with_part

# An index that all active lanes share, or else each index with the lanes that take it.
_Step: TypeAlias = int | list[tuple[int, Array]]


class Frame:
    """A running function. A store by all of its `live` lanes need not keep any old entries."""

    live = 0


class Variable:
    __slots__ = ("frame", "initial", "lanes", "type", "value")

    def __init__(self, lanes: Lanes, frame: Frame, type: Type, initial: Value) -> None:
        self.lanes, self.frame, self.type = lanes, frame, type
        self.value = self.initial = initial

    def chain(self, place: int, indices: Sequence[Array]) -> "VariablePart":
        return VariablePart(self, self.type, ()).chain(place, indices)

    def load(self, place: int) -> Value:
        return self.value

    def store(self, place: int, value: Value) -> None:
        active = self.lanes.active
        if active.count == self.frame.live:
            self.value = value
        else:
            self.value = blend(active.on, value, self.value)


class VariablePart:
    """A pointer to an element or a member of a variable."""

    __slots__ = ("path", "type", "variable")

    def __init__(self, variable: Variable, type: Type, path: tuple[_Step, ...]) -> None:
        self.variable, self.type, self.path = variable, type, path

    def chain(self, place: int, indices: Sequence[Array]) -> "VariablePart":
        lanes, type, path = self.variable.lanes, self.type, self.path
        for index in indices:
            taken = (index if len(index) == 1 else np.unique(lanes.active.compress(index))).tolist()
            last = type.count - 1
            if taken[-1] > last:
                lane = (lanes.active.on & (index == taken[-1])).argmax()
                text = f"takes element {taken[-1]} of {type.count}"
                lanes.flag("local index out of range", place, lane, text)
                index = np.minimum(index, last)
                taken = sorted({min(number, last) for number in taken})
            if len(taken) == 1:
                path += (taken[0],)
            else:
                path += ([(number, index == number) for number in taken],)
            type = type.part(taken[0])
        return VariablePart(self.variable, type, path)

    def load(self, place: int) -> Value:
        value = self.variable.value
        for step in self.path:
            if isinstance(step, int):
                value = value[step]
                continue
            whole, value = value, value[step[0][0]]
            for number, takers in step[1:]:
                value = blend(takers, whole[number], value)
        return value

    def store(self, place: int, value: Value) -> None:
        variable = self.variable
        active = variable.lanes.active
        where = None if active.count == variable.frame.live else active.on
        variable.value = _replaced(variable.value, self.path, value, where)


def _replaced(whole: Value, path: tuple[_Step, ...], value: Value, where: Array | None) -> Value:
    """`whole` with `value` at the end of the path, in the lanes that `where` marks or in all."""
    if not path:
        return value if where is None else blend(where, value, whole)
    step, rest = path[0], path[1:]
    if isinstance(step, int):
        return with_part(whole, step, _replaced(whole[step], rest, value, where))
    for number, takers in step:
        writers = takers if where is None else takers & where
        whole = with_part(whole, number, _replaced(whole[number], rest, value, writers))
    return whole

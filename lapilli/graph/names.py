"""Deciding what each call must find among the values that a function can reach, and checking it."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from lapilli.graph import readers
from lapilli.graph.readers import Roots, Step
from lapilli.graph.search import Search
from lapilli.graph.states import State, hashed_bytes, state_of, storage_ids

_OUTDATED = ("outdated", None)  # a state that no value has
Result = TypeVar("Result")


@dataclasses.dataclass
class _OwnChange:
    """A value that the function itself changes, as its latest recording left it."""

    left: State


class History:
    """What all the recordings of one function share: their steps' numbers, and their own changes.

    A value that the function sets, such as a cache or a counter, must stay as the function's latest
    recording left it. So a change from outside is seen, but recording for a second shape, which
    raises the counter again, does not outdate the first program.
    """

    def __init__(self) -> None:
        self.numbers: dict[Step, int] = {}
        self._changes: dict[int, _OwnChange] = {}

    def note_change(self, number: int, before: State | None, after: State) -> _OwnChange:
        """Return what replays must find at this step."""
        last = self._changes.get(number)
        if last is not None and before == last.left:
            last.left = after
            return last
        self._changes[number] = _OwnChange(after)
        return self._changes[number]


class Names:
    """The steps from a function to the values that its recording depends on, and their states."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.storages: set[int] = set()  # the ids of those that the function could reach afterwards
        self._steps: list[tuple[int, Step, State | _OwnChange | None]] = []

    def around(self, roots: Roots, work: Callable[[], Result]) -> Result:
        """Search before and after `work` runs the function, and decide what calls must find."""
        numbers = self._history.numbers
        first = Search(
            roots, numbers
        )  # it keeps its objects alive, so that no new one has their ids
        before = first.states
        known = {_which(state) for state in before.values()}
        result = work()
        search = Search(roots, numbers)
        after = search.states
        self.storages = storage_ids(after.values())
        needed = set()
        for step, number in reversed(numbers.items()):
            states = before.get(number), after.get(number)
            is_outdated = number in search.used_steps and _has_moved_on(*states, known)
            expected = _OUTDATED if is_outdated else self._expected(number, *states)
            if expected is not None or number in needed:
                needed.add(step[0])
                self._steps.append((number, step, expected))
        self._steps.reverse()
        return result

    def are_unchanged(self, roots: Roots) -> bool:
        return self._first_change({0: roots}) is None

    def changed(self, roots: Roots) -> str | None:
        """Return the name that leads to the first value that has changed, if one has."""
        values = {0: roots}
        number = self._first_change(values)
        return None if number is None else self._name(number, values)

    def hashed(self, roots: Roots) -> dict[str, int]:
        """Return the size of each array, buffer and table that every call hashes, by its name."""
        values: dict[int, Any] = {0: roots}
        self._first_change(values)
        sizes = collections.Counter[str]()
        for number, _, expected in self._steps:
            if expected is not None and (nbytes := hashed_bytes(values.get(number))):
                sizes[self._name(number, values)] += nbytes
        return sizes

    def _name(self, number: int, values: dict[int, Any]) -> str:
        """Spell a step's value as the code does, such as `config.rate`. Items are left out."""
        steps, names = {each: step for each, step, _ in self._steps}, list[str]()
        while number:
            number, read, key = steps[number]
            if read in (readers.global_variable, readers.imported):
                return ".".join([str(key), *names])
            if read is readers.cell:
                return ".".join([values[number].__code__.co_freevars[key], *names])
            if read in (getattr, readers.attribute) and not str(key).startswith("__"):
                names.insert(0, str(key))
        return ".".join(names) or "a default or an argument's item"

    def _first_change(self, values: dict[int, Any]) -> int | None:
        """Take the steps, and add their values. Return the number of the first that has changed."""
        for number, (source, read, key), expected in self._steps:
            try:
                values[number] = value = read(values[source], key)
            except (AttributeError, LookupError, ReferenceError, TypeError, ValueError):
                return number
            state = expected.left if type(expected) is _OwnChange else expected
            if state is not None and state_of(value) != state:
                return number
        return None

    def _expected(
        self, number: int, before: State | None, after: State | None
    ) -> State | _OwnChange | None:
        """Return what a replay needs of a value, from its states before and after the recording.

        If the function has stored a tracer, as by `total = total + x`, the old state is expected.
        That check fails, so the next call records again, and raises if it reads the tracer.
        """
        if after is None:
            return None
        if after[0] == "tracer":
            return None if before is None or before[0] == "tracer" else before
        if after[0] == "matrix" or after == before:
            return after
        return self._history.note_change(number, before, after)


def _has_moved_on(before: State | None, after: State | None, known: set[object]) -> bool:
    """Whether the function has changed a value so that, if it uses it, its next call may differ.

    Its program then serves only once. That is so after `t += 1`, `stack.pop()` or `a, b = b, a`.
    A new object in the place of an old one does not count, since its contents are compared too.
    `known` has the objects and matrices that the function could reach before it ran.
    """
    if after is None or after == before or after[0] == "tracer":
        return False
    if after[0] in ("data", "table"):
        return True
    if after[0] == "container" and (before is None or _size(before) != _size(after)):
        return True
    return before is not None and before[0] == after[0] and _which(after) in known


def _which(state: State) -> object:
    """Return what tells one object, or one matrix's storage, from all others."""
    return None if state[0] in ("data", "table") else (state[0], state[1][0])


def _size(state: State) -> int | None:
    return state[1][2] if state[0] == "container" else None

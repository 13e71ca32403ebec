"""The guard of a program, which says whether the function would still record that program.

A program holds the matrices and numbers that its function found while it was recorded, so it is out
of date after `weight = weight - step` or `model.eval()`. A guard learns of that in two ways. A
module tells the guards that have read it when it changes, which costs a replay nothing. All else
that the function can reach by name is looked at again on each call (`names.py`).

A replay runs no Python, so it cannot repeat what the function itself does to a module. After
`self.step += 1` the next call records again. `self.h = self.h + x` has stored a tracer, so it is
undone and refused.
"""

import collections
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from lapilli.base.errors import CaptureError
from lapilli.graph.names import History, Names
from lapilli.graph.readers import Roots
from lapilli.graph.search import Guarded
from lapilli.graph.states import State, state_of, storage_ids

__all__ = ["Dependents", "Guard", "Guarded"]
_MUTABLE = (list, dict, set, collections.deque)
Result = TypeVar("Result")


class Guard:
    """What one recording depended on. Once it has ended, a guard keeps none of that alive."""

    def __init__(self, history: History) -> None:
        self.has_changed_module = False
        self.flipped: set[Dependents] = set()  # the modules that are now in the other mode
        self.names = Names(history)
        self.weights: set[int] = set()  # the storage ids of the modules' parameters and buffers
        # The modules that the recording has met. One that it made itself has no snapshot.
        self.modules: dict[Dependents, _Snapshot | None] = {}
        self._changed: list[_Snapshot] = []

    @property
    def is_stale(self) -> bool:
        """Whether a module is not as it was during the recording."""
        return self.has_changed_module or bool(self.flipped)

    def holds(self, roots: Roots) -> bool:
        return not self.is_stale and self.names.are_unchanged(roots)

    def record(self, roots: Roots, work: Callable[[], Result]) -> Result:
        """Call `work`, which runs the function of `roots`, and note all that it depends on."""
        outer = _thread.guard
        try:
            _thread.guard = self
            result = self.names.around(roots, work)
        finally:
            _thread.guard = outer
            for dependents, snapshot in self.modules.items():
                if snapshot is not None:
                    self.weights |= storage_ids(map(state_of, snapshot.module.__weights__()))
                    if snapshot.states != _states(snapshot.module):
                        self._changed.append(snapshot)
                        dependents.note_change()
            self.modules = {}
        for snapshot in self._changed:
            _refuse_tracers(snapshot.module)
        return result

    def undo_changes(self) -> None:
        """Put the modules that the recording changed back as they were before it."""
        while self._changed:
            self._changed.pop().restore()

    def keep_changes(self) -> None:
        """Give up the means to undo, which keep the modules and their old matrices alive."""
        self._changed.clear()


class Dependents:
    """The part of a module that knows which guards depend on it."""

    def __init__(self) -> None:
        self._guards: set[weakref.ref[Guard]] = set()
        if _thread.guard is not None:
            self._add(_thread.guard, None)

    def note_read(self, module: Guarded) -> None:
        """The module calls this before each use of its state, and before each change."""
        guard = _thread.guard
        if guard is not None and self not in guard.modules:
            self._add(guard, _Snapshot(module))

    def note_change(self, *, is_of_mode: bool = False) -> None:
        """A recording's own changes count only at its end, since it may yet take them back.

        A change between training and evaluation is undone by the next such change.
        """
        if _thread.guard is None or self not in _thread.guard.modules:
            for guard in filter(None, (reference() for reference in list(self._guards))):
                if is_of_mode and self not in guard.modules:  # no other thread is recording it
                    guard.flipped ^= {self}
                else:
                    guard.has_changed_module = True

    def _add(self, guard: Guard, snapshot: "_Snapshot | None") -> None:
        guard.modules[self] = snapshot
        self._guards.add(weakref.ref(guard, self._guards.discard))

    def __reduce__(self) -> Any:
        """No guard depends on a copy."""
        return Dependents, ()


class _Snapshot:
    """A module's attributes at one moment, with the items of the containers among them."""

    def __init__(self, module: Guarded) -> None:
        self.module, self.states = module, _states(module)
        self._restore_attributes = module.__attribute_restorer__()
        values = [value for _, value in _contents(module)]
        self._copies = [(value, value.copy()) for value in values if isinstance(value, _MUTABLE)]

    def restore(self) -> None:
        self._restore_attributes()
        for container, items in self._copies:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(items)


def _refuse_tracers(module: Guarded) -> None:
    for name, (kind, _) in _states(module).items():
        if kind == "tracer":
            raise CaptureError(
                f"{type(module).__name__}.{name} is set to a matrix that a captured function "
                "computes, which a replay cannot repeat; make the matrix before the first call and "
                f"write `self.{name}[...] = new`, or return it"
            )


def _states(module: Guarded) -> dict[str, State]:
    return {name: state_of(value) for name, value in _contents(module)}


def _contents(module: Guarded) -> Iterator[tuple[str, Any]]:
    """Yield each attribute and each item within one, with the expression that names it."""
    pending, seen = list(module.__attribute_values__().items()), set()
    for name, value in pending:
        yield name, value
        if isinstance(value, (tuple, *_MUTABLE)) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{name}[{key!r}]", item) for key, item in items]


class _Thread(threading.local):
    guard: Guard | None = None  # that of the recording which this thread is making


_thread = _Thread()

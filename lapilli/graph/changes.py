"""What a function does to the attributes of modules while it is recorded.

A replay runs no Python, so it cannot repeat `self.step += 1` or `self.h = self.h + x`. The first
is right if the next call records again. The second has stored a matrix without values, so it is
undone and refused.
"""

import collections
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from lapilli.base.errors import CaptureError
from lapilli.graph.guards import state_of
from lapilli.graph.watching import Watchable, noting_first_uses

_MUTABLE = (list, dict, set, collections.deque)
Result = TypeVar("Result")


class Changes:
    """The modules that one recording has changed."""

    def __init__(self) -> None:
        self._snapshots: list[_Snapshot] = []

    def tracking(self, work: Callable[[], Result]) -> Result:
        """Call `work`. If it fails or leaves a tracer in a module, its changes are undone."""
        try:
            try:
                result = noting_first_uses(lambda m: self._snapshots.append(_Snapshot(m)), work)
            finally:
                self._snapshots = [each for each in self._snapshots if each.has_changed()]
            for snapshot in self._snapshots:
                snapshot.check_for_tracers()
        except BaseException:
            self.undo()
            raise
        return result

    def undo(self) -> None:
        while self._snapshots:
            self._snapshots.pop().restore()

    def keep(self) -> None:
        """Give up the means to undo, which keep the modules and their old matrices alive."""
        self._snapshots.clear()

    def __bool__(self) -> bool:
        return bool(self._snapshots)


class _Snapshot:
    """A module's attributes at one moment, with the items of the containers among them."""

    def __init__(self, module: Watchable) -> None:
        self._module = module
        self._restore = module.__attribute_restorer__()
        self._states = _states(module)
        values = [value for _, value in _contents(module)]
        self._copies = [(value, value.copy()) for value in values if isinstance(value, _MUTABLE)]

    def has_changed(self) -> bool:
        return _states(self._module) != self._states

    def check_for_tracers(self) -> None:
        for name, (kind, _) in _states(self._module).items():
            if kind == "tracer":
                raise CaptureError(
                    f"{type(self._module).__name__}.{name} is set to a matrix that a captured "
                    "function computes, which a replay cannot repeat; make the matrix before the "
                    f"first call and write `self.{name}[...] = new`, or return it"
                )

    def restore(self) -> None:
        self._restore()
        for container, items in self._copies:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(items)


def _states(module: Watchable) -> dict[str, tuple[str, Any]]:
    return {name: state_of(value) for name, value in _contents(module)}


def _contents(module: Watchable) -> Iterator[tuple[str, Any]]:
    """Each attribute and each item within one, with the expression that names it."""
    pending, seen = list(module.__attribute_values__().items()), set()
    for name, value in pending:
        yield name, value
        if isinstance(value, (tuple, *_MUTABLE)) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{name}[{key!r}]", item) for key, item in items]

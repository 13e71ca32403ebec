"""How a captured function learns that a module which it read has changed since its recording."""

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")


class Watchable:
    """What capture needs to know of `nn.Module`, which it cannot import.

    The special names keep these methods out of the way of a model's own attributes.
    """

    def named_children(self) -> Iterator[tuple[str, "Watchable"]]:
        raise NotImplementedError

    def __attribute_values__(self) -> dict[str, Any]:
        """The attributes by name. Reading them gives no weight its initial values."""
        raise NotImplementedError

    def __attribute_restorer__(self) -> Callable[[], None]:
        """Return a function that binds each attribute again to what it is now."""
        raise NotImplementedError


class Watch:
    """Whether a function's programs are valid. A replay checks one flag, however much it read."""

    def __init__(self) -> None:
        self.is_stale = False

    def watching(self, work: Callable[[], Result]) -> Result:
        """Call `work`, and watch each `Watched` object that it reads on this thread."""
        outer = _thread.watch
        try:
            _thread.watch = self
            return work()
        finally:
            _thread.watch = outer


class Watched:
    """The part of a mutable object that knows which captured functions have read it."""

    def __init__(self) -> None:
        self._watches: list[weakref.ref[Watch]] = []
        if _thread.uses is not None:  # an object that a recording makes is no state from outside
            _thread.uses.seen.add(self)

    def note_read(self, owner: Watchable) -> None:
        uses = _thread.uses
        if uses is not None and self not in uses.seen:
            uses.seen.add(self)
            uses.on_first(owner)
        watch = _thread.watch
        if watch is not None and weakref.ref(watch) not in self._watches:
            self._watches.append(weakref.ref(watch, self._watches.remove))

    def note_change(self) -> None:
        """Make their programs stale, but for a function that is making this change itself."""
        for reference in list(self._watches):
            watch = reference()
            if watch is not None and watch is not _thread.watch:
                watch.is_stale = True

    def __reduce__(self) -> Any:
        """No function has read a copy."""
        return Watched, ()


def noting_first_uses(on_first: Callable[[Watchable], None], work: Callable[[], Result]) -> Result:
    """Call `work`, and call `on_first` just before it first uses each object on this thread."""
    outer = _thread.uses
    try:
        _thread.uses = _Uses(on_first, set())
        return work()
    finally:
        _thread.uses = outer


class _Uses(NamedTuple):
    on_first: Callable[[Watchable], None]
    seen: set[Watched]


class _Thread(threading.local):
    watch: Watch | None = None
    uses: _Uses | None = None


_thread = _Thread()

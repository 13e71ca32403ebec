"""How a captured function learns that a module which it read has changed since its recording."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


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

    def note_read(self) -> None:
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


class _Thread(threading.local):
    watch: Watch | None = None


_thread = _Thread()

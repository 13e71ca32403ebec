"""Holding signals back across bookkeeping that must not stop half way.

Python runs a signal's handler in the main thread, at almost any call, and the handler may raise:
`KeyboardInterrupt` for Ctrl-C, or a `TimeoutError` for an alarm. Blocking the signal would not
help, since another thread would then receive it, so the handlers themselves are set aside.
"""

# The functions of `signal` wrap these, and take twenty times as long to look at every handler.
import _signal  # type: ignore[import-not-found,unused-ignore]
import itertools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

_SIGNALS = tuple(_signal.valid_signals())


class Uninterrupted:
    """A block in which no signal's handler runs. Those that are due run when the block ends."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._replaced: list[int] = []
        self._arrived: dict[int, FrameType | None] = {}
        self._holding = True
        if threading.current_thread() is not threading.main_thread():
            return
        try:
            has_handler = map(callable, map(_signal.getsignal, _SIGNALS))
            for number in itertools.compress(_SIGNALS, has_handler):
                self._handlers[number] = _signal.getsignal(number)
                self._replaced.append(number)
                _signal.signal(number, self._hold)
        except BaseException:  # from a handler that was not set aside yet
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self._restore()
        finally:
            self._holding = False
            self._restore()  # the rest, if one that was restored has raised
            if self._arrived:
                self._deliver()

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._holding:
            self._arrived[number] = frame
        else:
            self._handlers[number](number, frame)

    def _restore(self) -> None:
        while self._replaced:
            number = self._replaced[-1]
            _signal.signal(number, self._handlers[number])
            del self._replaced[-1]

    def _deliver(self) -> None:
        with ExitStack() as stack:  # one that raises must not silence the others
            for number, frame in reversed(self._arrived.items()):
                stack.callback(self._handlers[number], number, frame)

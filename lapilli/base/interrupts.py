"""Holding Ctrl-C back across bookkeeping that must not stop half way."""

import signal
import threading
from types import FrameType


class Uninterrupted:
    """A block that SIGINT does not break into; the signal is delivered when the block ends."""

    def __enter__(self) -> None:
        self._arrived = False
        self._handler = None
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._note)

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if self._arrived:
                self._handler(signal.SIGINT, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._arrived = True

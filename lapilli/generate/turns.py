"""Which thread runs the scheduler's next step. Whichever client is waiting runs it, for all."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import lapilli as lp
from lapilli.engine.call import diversion

_SECONDS_ASLEEP = 0.1  # only a signal in the stepping thread can leave a waiter unwoken


class Turns:
    """Lets one thread at a time run a step, and wakes the others after it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held during a step
        self._stepping_thread: int | None = None
        self._turnstile = threading.Lock()  # a thread that goes first holds it while it waits
        self._sleepers: deque[queue.SimpleQueue[None]] = deque()

    def take_or_sleep(
        self, step: Callable[[], None], is_ready: Callable[[], bool], *, goes_first: bool
    ) -> None:
        """Run a step, or else sleep until the thread that is running one has finished it."""
        woken: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._sleepers.append(woken)
        if not self.take(step, is_ready, waits=goes_first):
            with suppress(queue.Empty):
                woken.get(timeout=_SECONDS_ASLEEP)

    def take(self, step: Callable[[], None], is_ready: Callable[[], bool], *, waits: bool) -> bool:
        """Run a step if it is still needed. Return False if another thread has the turn."""
        if diversion.handler is not None:
            raise lp.CaptureError("a captured function cannot generate text, which reads values")
        if self._stepping_thread == threading.get_ident():
            raise lp.UnsupportedError(
                "a model cannot be called from inside its own step, as by a signal's handler"
            )
        try:
            if waits:
                with self._turnstile:
                    self.lock.acquire()
            elif self._turnstile.locked() or not self.lock.acquire(blocking=False):
                return False
            if not is_ready():
                self._run_marked(step)
        finally:
            # A signal's handler may raise at any call, so nothing may come before the release, and
            # only the lock itself knows whether it was taken.
            try:
                self.lock.release()
            except RuntimeError:
                pass
            else:
                self._wake_sleepers()
        return True

    def _wake_sleepers(self) -> None:
        with suppress(IndexError):  # the next thread to step may be waking them too
            for _ in range(len(self._sleepers)):
                self._sleepers.popleft().put(None)

    def _run_marked(self, step: Callable[[], None]) -> None:
        try:
            self._stepping_thread = threading.get_ident()
            step()
        finally:
            self._stepping_thread = None

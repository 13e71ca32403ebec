"""When to submit: early after a pause, and then in pieces that suit the card's measured speed."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

MOST_PENDING = 256  # dispatches
_FIRST_PENDING = 8
_SUBMISSION_SECONDS = 0.1  # an operating system resets a GPU that is busy for about two
_MOST_GROWTH, _MOST_SHRINKAGE = 32, 4


class Pace:
    """A software driver shares its cores with the host, so for it nothing `adapts`."""

    def __init__(
        self, budget: float, *, adapts: bool, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.budget = self._guess = budget
        self._adapts, self._clock = adapts, clock
        self._speeds: deque[float] = deque(maxlen=8)
        self._first_pending = self._most_pending = _FIRST_PENDING if adapts else MOST_PENDING
        self._cost = self._blocked = self._start = 0.0  # since the card was last idle
        self.on_blocked: Callable[[float], None] | None = None

    def is_due(self, cost: float, pending: int, *, replayed: bool) -> bool:
        """While the card may be idle, each submission is twice as long as the one before."""
        if self._most_pending == MOST_PENDING:
            return cost >= self.budget or pending >= MOST_PENDING
        share = (self._most_pending / MOST_PENDING) ** 2
        return replayed or cost >= share * self._guess or pending >= self._most_pending

    def submitted(self, cost: float) -> None:
        if not self._cost:
            self._start = self._clock()
        self._cost += cost
        self._most_pending = min(2 * self._most_pending, MOST_PENDING)

    @contextmanager
    def blocked(self) -> Iterator[None]:
        start = self._clock()
        yield
        seconds = self._clock() - start
        self._blocked += seconds
        if self.on_blocked is not None:
            self.on_blocked(seconds)

    def finished(self) -> None:
        """The card is idle. It took no longer than this, so the speed is never overstated."""
        elapsed = self._clock() - self._start
        # Unless the host had to wait, the time is the host's and not the card's.
        if self._adapts and self._cost >= self._guess / 4 and 4 * self._blocked >= elapsed > 0:
            self._speeds.append(self._cost / elapsed)
            wanted = _SUBMISSION_SECONDS * min(self._speeds)
            self.budget = min(
                max(wanted, self._guess / _MOST_SHRINKAGE), self._guess * _MOST_GROWTH
            )
        self._cost = self._blocked = 0.0
        self._most_pending = self._first_pending

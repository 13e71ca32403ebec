"""Stopping a dispatch that would keep the interpreter busy for hours, or for ever."""

import time
from collections.abc import Callable

from lapilli.engine.bindings.emulated.lanes import Site

MOST_OPERATIONS = 2e11  # of one kernel in one op; a multiply-add counts as two
MOST_INSTRUCTIONS = 4_000_000  # on the way of one batch of workgroups through the kernel
MOST_SECONDS = 600  # of processor time
SLOW_SECONDS = 20  # the user is told of a kernel that will take longer
_SETTLING_SECONDS = 1.0  # a shorter run says too little about the whole


class DispatchRefusedError(Exception):
    """A dispatch needs what the card lacks, or more time than the interpreter allows.

    The binding turns it into a `LimitError`. Its reason continues a sentence that starts with the
    kernel's name, and its site is that of the loop at fault, if there is one.
    """

    def __init__(self, reason: str, site: Site = ()) -> None:
        super().__init__(reason)
        self.site = site


def check_operations(operations: float) -> None:
    """Refuse work that is known to be too long before any of it has run."""
    if operations > MOST_OPERATIONS:
        raise DispatchRefusedError(
            f"has about {operations:.2g} operations to do, and an emulated card takes "
            f"{MOST_OPERATIONS:.0e} at most; use smaller inputs"
        )


class Watchdog:
    """Stops a loop that does not end, and projects the time so far onto the whole op.

    `op_batches` is how many batches of workgroups the op has left. With none, there is no
    projection. `on_slow` is called with each projection of more than `SLOW_SECONDS`.
    """

    def __init__(
        self, op_batches: int = 0, on_slow: Callable[[float], None] = lambda seconds: None
    ) -> None:
        self._batches, self._started, self._on_slow = op_batches, 0, on_slow
        self._began = time.thread_time()

    def start_batch(self) -> None:
        self._check_time()
        self._started += 1

    def watch(self, instructions: int, loop: Site) -> None:
        if instructions > MOST_INSTRUCTIONS:
            raise DispatchRefusedError(
                f"is still in a loop after {MOST_INSTRUCTIONS:,} instructions, which is the most "
                "that an emulated workgroup may run; see that the loop ends, or use smaller inputs",
                loop,
            )
        self._check_time()

    def _check_time(self) -> None:
        elapsed = time.thread_time() - self._began
        if elapsed < _SETTLING_SECONDS or not self._started:
            return
        projected = elapsed * self._batches / self._started
        if projected > MOST_SECONDS:
            raise DispatchRefusedError(
                f"would take more than {MOST_SECONDS // 60} minutes to emulate, which is the "
                f"limit: {self._started} of its {self._batches:,} batches of workgroups took "
                f"{elapsed:.0f} s or more; use smaller inputs"
            )
        if projected > SLOW_SECONDS:
            self._on_slow(projected)

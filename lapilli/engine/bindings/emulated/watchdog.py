"""Stopping a dispatch that would keep the interpreter busy for hours, or for ever."""

import time

from lapilli.engine.bindings.emulated.lanes import Site

MOST_COST = 2e11  # operations of one kernel in one op, as its lowering counts them
MOST_INSTRUCTIONS = 4_000_000  # on the way of one batch of workgroups through the kernel
MOST_SECONDS = 600  # of processor time
_SETTLING_SECONDS = 1.0  # a shorter run says too little about the whole


class LimitExceededError(Exception):
    """A dispatch asks too much of the card or of the interpreter. It may name a site."""

    def __init__(self, reason: str, site: Site = ()) -> None:
        super().__init__(reason)
        self.site = site


def check_cost(cost: float) -> None:
    """Refuse work that is known to be too long before any of it has run."""
    if cost > MOST_COST:
        raise LimitExceededError(
            f"has about {cost:.2g} operations to do, and an emulated card takes {MOST_COST:.0e} "
            "at most; use smaller inputs"
        )


class Watchdog:
    """Projects the time of the batches that have started onto all `batches` of the op.

    With no batches it only counts instructions.
    """

    def __init__(self, batches: int) -> None:
        self._batches, self._started = batches, 0
        self._began = time.thread_time()

    def start_batch(self) -> None:
        self._check_time()
        self._started += 1

    def watch(self, instructions: int, loop: Site) -> None:
        if instructions > MOST_INSTRUCTIONS:
            raise LimitExceededError(
                f"is still in a loop after {MOST_INSTRUCTIONS:,} instructions, which is the most "
                "that an emulated workgroup may run; see that the loop ends, or use smaller inputs",
                loop,
            )
        self._check_time()

    def _check_time(self) -> None:
        elapsed = time.thread_time() - self._began
        if elapsed < _SETTLING_SECONDS or not self._started:
            return
        if elapsed * self._batches / self._started > MOST_SECONDS:
            raise LimitExceededError(
                f"would take more than {MOST_SECONDS // 60} minutes to emulate, which is the "
                f"limit: {self._started} of its {self._batches:,} batches of workgroups took "
                f"{elapsed:.0f} s or more; use smaller inputs"
            )

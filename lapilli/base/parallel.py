"""Running calls that release the GIL, such as a compiler's, on all cores."""

import os
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

from lapilli.base.interrupts import Uninterrupted

Item = TypeVar("Item", bound=Hashable)
Result = TypeVar("Result")


def on_all_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> dict[Item, Result]:
    """Return the results of the calls that succeed. The caller can repeat another to see its error.

    Ctrl-C drops the calls that have not begun, and no call outlasts this one.
    """
    jobs: dict[Item, Future[Result]] = {}
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        # An interpreter that is shutting down, or out of threads, starts none.
        with suppress(RuntimeError), Uninterrupted():
            jobs = {item: pool.submit(function, item) for item in items}
        wait(jobs.values())
    finally:
        with Uninterrupted():
            pool.shutdown(cancel_futures=True)
    return {item: job.result() for item, job in jobs.items() if not job.exception()}

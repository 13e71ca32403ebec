"""Running calls that release the GIL, such as a compiler's, on all cores."""

import os
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

from lapilli.base.interrupts import Uninterrupted

Item = TypeVar("Item", bound=Hashable)
Result = TypeVar("Result")


def on_all_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> dict[Item, Result]:
    """Return the results of the calls that succeed. The caller can repeat another to see its error.

    Ctrl-C drops the calls that have not begun, and no call outlasts this one.
    """
    jobs: dict[Item, Future[Result]] = {}
    # A signal's exception inside `concurrent.futures.wait` could leave a future's lock held.
    finished: SimpleQueue[Future[Result]] = SimpleQueue()
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        # An interpreter that is shutting down, or out of threads, starts none.
        with suppress(RuntimeError), Uninterrupted():
            for item in items:
                jobs[item] = pool.submit(function, item)
                jobs[item].add_done_callback(finished.put)
        for _ in jobs:
            finished.get()
    finally:
        with Uninterrupted():
            pool.shutdown(cancel_futures=True)
    return {item: job.result() for item, job in jobs.items() if not job.exception()}

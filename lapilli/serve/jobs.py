"""What passes between a request and the thread that uses the device."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lapilli.generate.request import Request
from lapilli.serve.models import Models

_MOST_UNREAD = 512  # events; beyond these, the request's answers wait for its client


class Mailbox:
    """One request's results. One thread posts them; once it is closed, its jobs are dropped."""

    def __init__(self) -> None:
        self.closed = False
        self.notify: Callable[[], None] = lambda: None  # called when it closes or has room again
        self._loop, self._queue = asyncio.get_running_loop(), asyncio.Queue[Any]()

    @property
    def is_full(self) -> bool:
        return self._queue.qsize() >= _MOST_UNREAD

    def post(self, item: Any) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    async def take(self) -> Any:
        item = await self._queue.get()
        if self._queue.qsize() == _MOST_UNREAD - 1:
            self.notify()
        if isinstance(item, Exception):
            raise item
        return item

    def close(self) -> None:
        self.closed = True
        self.notify()


@dataclass(eq=False)
class Generate:
    """A request's choices. It posts the scheduler's events for them."""

    mailbox: Mailbox
    requests: list[Request]


@dataclass(eq=False)
class Encode:
    """Texts for an encoder or a reranker. It posts `results` when there is one for each text."""

    mailbox: Mailbox
    texts: list[str]
    compute: Callable[[Models, list[str]], Iterable[Any]]  # gives the results of a few texts
    results: list[Any] = field(default_factory=list)

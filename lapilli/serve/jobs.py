"""What passes between a request and the worker's thread."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lapilli.models.generation.choosing import Chosen, Wish


class Mailbox:
    """One request's. Any thread may post; once it is closed, its jobs are dropped."""

    def __init__(self) -> None:
        self.closed = False
        self._loop, self._queue = asyncio.get_running_loop(), asyncio.Queue[Any]()

    def post(self, item: Any) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    async def take(self) -> Any:
        item = await self._queue.get()
        if isinstance(item, Exception):
            raise item
        return item


class Progress(NamedTuple):
    """One step of one choice."""

    choice: int
    text: str
    chosen: Chosen | None  # None for an end token
    finish_reason: str | None


@dataclass(eq=False)
class Generate:
    """It posts a `Progress` for each step."""

    mailbox: Mailbox
    choice: int
    wish: Wish


@dataclass(eq=False)
class Embed:
    """It posts `vectors` when there is one for each text."""

    mailbox: Mailbox
    texts: list[str]
    dimensions: int | None
    vectors: list[Any] = field(default_factory=list)

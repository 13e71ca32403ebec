"""Dropping clients that hold a connection and do nothing with it. uvicorn would wait forever."""

import asyncio
import functools
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

# The system would otherwise take megabytes for a client that does not read, which is many minutes
# of an answer, before the server could notice.
SEND_BUFFER_BYTES = 2**16
SECONDS_AFTER_SIGTERM = 5.0  # that a client may keep the server waiting then, in all
_TICK = 0.25  # seconds


def protocol(client_timeout: float) -> Any:
    """Return what uvicorn calls to make the protocol of each connection."""
    return functools.partial(_WatchedProtocol, client_timeout)


class _WatchedProtocol(H11Protocol):
    """Counts the time for which the server has been waiting for its client, to write or to read."""

    def __init__(self, client_timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._timeout, self._waited, self._unsent = client_timeout, 0.0, 0
        self._is_stopping = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that nothing is written while some is unsent
        self._watch = self.loop.call_later(_TICK, self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._made_progress()
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._made_progress()
        super().on_response_complete()

    def shutdown(self) -> None:
        self._is_stopping = True
        self._timeout = min(self._timeout, self._waited + SECONDS_AFTER_SIGTERM)
        super().shutdown()

    def _made_progress(self) -> None:
        if not self._is_stopping:
            self._waited = 0.0

    def _tick(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_answering = self.cycle is not None and not self.cycle.response_complete
        # A body has a longer time to arrive, which the guard keeps, until the server is stopping.
        awaits_body = self._is_stopping and self.conn.their_state is h11.SEND_BODY
        if unsent < self._unsent:
            self._made_progress()
        if unsent or awaits_body or not is_answering:
            self._waited += _TICK
        else:
            self._made_progress()
        self._unsent = unsent
        if self._waited >= self._timeout:
            self.transport.abort()
        else:
            self._watch = self.loop.call_later(_TICK, self._tick)

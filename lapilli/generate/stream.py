"""The library's clients of the scheduler: a stream of text, and a batch of whole answers."""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from lapilli.base.interrupts import Uninterrupted
from lapilli.generate.request import (
    Event,
    Generation,
    Request,
    TokenLogprob,
    ToolCall,
    assistant_message,
)
from lapilli.generate.scheduler import Scheduler
from lapilli.generate.sequence import Group

_MOST_UNREAD = 8  # tokens, which other callers' steps may make before a stream's reader is back


def generate_all(scheduler: Scheduler, requests: Sequence[Request]) -> list[Generation]:
    """Answer the requests as one group. The first error among them ends them all."""
    answers = _run_group(scheduler, requests, until_error=True)
    for events in answers:
        if events and events[-1].error:
            raise events[-1].error
    return [_joined(*pair) for pair in zip(requests, answers, strict=True)]


def generate_each(
    scheduler: Scheduler, requests: Sequence[Request]
) -> list[Generation | Exception]:
    """Answer the requests as one group. One that fails gets its error in its answer's place."""
    answers = zip(requests, _run_group(scheduler, requests, until_error=False), strict=True)
    return [events[-1].error or _joined(request, events) for request, events in answers]


def _run_group(
    scheduler: Scheduler, requests: Sequence[Request], *, until_error: bool
) -> list[list[Event]]:
    events: list[list[Event]] = [[] for _ in requests]
    unfinished = set(range(len(requests)))

    def on_event(event: Event) -> None:
        events[event.index].append(event)
        if event.error and until_error:
            unfinished.clear()
        elif event.error or event.finish_reason:
            unfinished.discard(event.index)

    group = scheduler.submit(requests, on_event, paused=True)
    try:
        scheduler.run_until(group, lambda: not unfinished)
    finally:
        group.cancel()
    return events


def _joined(request: Request, events: list[Event]) -> Generation:
    logprobs = [event.logprob for event in events if event.logprob]
    return Generation(
        "".join(event.text for event in events),
        [event.token for event in events if event.token is not None],
        str(events[-1].finish_reason),
        None if request.sampling.logprobs is None else logprobs,
        events[-1].cached_tokens,
        "".join(event.reasoning for event in events),
        [call for event in events for call in event.tool_calls],
        sum(event.is_reasoning for event in events),
        events[-1].accepted_tokens,
    )


class _Inbox:
    """A stream's unread events. The scheduler holds only this, so the stream can be freed."""

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self.events: deque[Event] = deque()
        self.group: Group = scheduler.submit([request], self._post, paused=True)

    def _post(self, event: Event) -> None:
        self.events.append(event)
        if len(self.events) >= _MOST_UNREAD:
            self.group.paused = True


class Stream(Iterator[str]):
    """The pieces of an answer's text, with `Generation`'s attributes as far as it has been read.

    `finish_reason` is None until it ends. A stream that is not being read holds up no other call.
    """

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self.prompt = list(request.prompt)
        self.text = self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprob] | None = None if request.sampling.logprobs is None else []
        self.finish_reason: str | None = None
        self.cached_tokens = self.reasoning_tokens = self.accepted_tokens = 0
        self._scheduler = scheduler
        self._inbox = _Inbox(scheduler, request)
        weakref.finalize(self, self._inbox.group.cancel).atexit = False

    def __next__(self) -> str:
        while event := self._next_event():
            if event.text:
                return event.text
        raise StopIteration

    def events(self) -> Iterator[Event]:
        """Yield an event for each token, with the `reasoning`, `text` and `tool_calls` it adds."""
        return iter(self._next_event, None)

    @property
    def message(self) -> dict[str, Any]:
        """The answer so far as the assistant's message, to append to the conversation."""
        return assistant_message(self.text, self.reasoning, self.tool_calls)

    @property
    def prefilled_tokens(self) -> int:
        """How many of the prompt's tokens are in the cache so far. Any thread may ask."""
        sequence = self._inbox.group.sequences.get(0)
        return len(self.prompt) if sequence is None else min(sequence.cached, len(self.prompt))

    def close(self) -> None:
        """Stop generating. What was computed stays in the cache."""
        self._inbox.group.cancel()

    def _next_event(self) -> Event | None:
        events, group = self._inbox.events, self._inbox.group
        if not group.cancelled:
            group.paused = len(events) >= _MOST_UNREAD
            self._scheduler.run_until(group, lambda: bool(events) or group.cancelled)
        with Uninterrupted():
            return None if group.cancelled else self._read(events.popleft())

    def _read(self, event: Event) -> Event:
        if event.finish_reason or event.error:
            self.close()
        if event.error:
            raise event.error
        if event.token is not None:
            self.tokens.append(event.token)
        if event.logprob and self.logprobs is not None:
            self.logprobs.append(event.logprob)
        self.finish_reason, self.cached_tokens = event.finish_reason, event.cached_tokens
        self.accepted_tokens = event.accepted_tokens
        self.text += event.text
        self.reasoning += event.reasoning
        self.tool_calls += event.tool_calls
        self.reasoning_tokens += event.is_reasoning
        return event

"""From a request for text to the scheduler, and from its events to a response."""

import time
from collections.abc import AsyncIterator, Iterable

import anyio
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse

from lapilli.generate.request import Event
from lapilli.models import TextGenerator
from lapilli.serve.device import DeviceThread
from lapilli.serve.errors import RequestError, json_response
from lapilli.serve.fields import Json
from lapilli.serve.jobs import Generate, Mailbox
from lapilli.serve.replies import Generating, Prepared, Reply

# An answer that is not streamed waits in memory, at some hundreds of bytes for each of these.
MOST_UNSTREAMED_ITEMS = 2**19  # tokens and log-probabilities
# Clients give up on a silent stream, and a long prompt or a long tool call makes no chunks.
SECONDS_OF_SILENCE = 5.0


def prepare(asked: Generating, model: TextGenerator, name: str) -> Reply:
    question = asked.question()
    return asked.reply(Prepared(question, question.requests(model), name, model.tokenizer))


async def respond(reply: Reply, streams: bool, device: DeviceThread, mailbox: Mailbox) -> Response:
    device.submit(Generate(mailbox, reply.prepared.requests))
    events = _events(mailbox, reply)
    if not streams:
        whole = await _all_of(events, 1 + (reply.prepared.requests[0].sampling.logprobs or 0))
        return await run_in_threadpool(lambda: json_response(reply.whole(whole)))
    first = await anext(events)  # until then, a failure can still have its status
    return StreamingResponse(
        _server_sent_events(reply, first, events),
        media_type="text/event-stream",
        headers={"Cache-Control": "no-cache"},
    )


async def _events(mailbox: Mailbox, reply: Reply) -> AsyncIterator[Event | None]:
    """Yield the scheduler's events, and None whenever none has come for a while."""
    unfinished = len(reply.prepared.requests)
    while unfinished:
        event: Event | None = None
        with anyio.move_on_after(SECONDS_OF_SILENCE):
            event = await mailbox.take()
        if event is not None:
            if event.error is not None:
                raise reply.prepared.question.reworded(event.error)
            unfinished -= event.finish_reason is not None
            reply.usage.count(event)
        yield event


async def _all_of(events: AsyncIterator[Event | None], items_per_token: int) -> list[Event]:
    whole, tokens = [], 0
    async for event in events:
        if event is None:
            continue
        whole.append(event)
        tokens += 1 + len(event.prompt_logprobs)
        if tokens * items_per_token > MOST_UNSTREAMED_ITEMS:
            message = (
                f"the answers have passed {MOST_UNSTREAMED_ITEMS:,} tokens and log-probabilities; "
                "set `stream`, or ask for fewer"
            )
            raise RequestError(400, message, "stream")
    return whole


async def _server_sent_events(
    reply: Reply, first: Event | None, later: AsyncIterator[Event | None]
) -> AsyncIterator[str]:
    def encoded(chunks: Iterable[Json]) -> str:
        return "".join(map(reply.encoded, chunks))

    async def text_of(event: Event | None) -> str:
        if event is not None and event.prompt_logprobs:  # too many for the event loop
            return await run_in_threadpool(encoded, reply.chunks(event))
        return "" if event is None else encoded(reply.chunks(event))

    try:
        yield encoded(reply.first_chunks()) + await text_of(first)
        last_write = time.monotonic()
        async for event in later:
            text = await text_of(event)
            if text or event is None or time.monotonic() - last_write >= SECONDS_OF_SILENCE:
                yield text or reply.keep_alive()
                last_write = time.monotonic()
    except RequestError as error:
        yield reply.encoded(reply.failure(error))
    else:
        yield encoded(reply.last_chunks()) + reply.ending

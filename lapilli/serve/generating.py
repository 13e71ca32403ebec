"""From a request for text to the scheduler's requests, and from their events to a response."""

import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse

import lapilli as lp
from lapilli.generate.request import Event, Request
from lapilli.models import TextGenerator
from lapilli.serve.device import DeviceThread
from lapilli.serve.errors import RequestError, explained, json_response
from lapilli.serve.jobs import Generate, Mailbox
from lapilli.serve.replies import ChatReply, Reply
from lapilli.serve.requests import SAMPLING_FIELDS, Chat, Completion

# An answer that is not streamed waits in memory, at some hundreds of bytes for each of these.
MOST_UNSTREAMED_ITEMS = 2**19  # tokens and log-probabilities


def prepare(asked: Chat | Completion, model: TextGenerator, name: str) -> Reply:
    """Tokenize the prompts and compile the schema. This is slow, so it runs off the event loop."""
    if isinstance(asked, Chat):
        prompts: list[Any] = [[message.for_template() for message in asked.messages]]
    else:
        prompts = asked.prompts
    options = _options(asked, model)
    requests = []
    for ids in [_ids(asked, model, prompt) for prompt in prompts]:
        request = _request(model, ids, options)
        for choice in range(asked.n):
            seed = None if asked.seed is None else (asked.seed + choice) % 2**64
            requests.append(request.with_seed(seed))
    openings = [""] * len(requests)
    if isinstance(asked, Completion) and asked.echo:
        texts = (p if isinstance(p, str) else model.tokenizer.decode(p) for p in prompts)
        openings = [text for text in texts for _ in range(asked.n)]
    kind = ChatReply if isinstance(asked, Chat) else Reply
    return kind(name, requests, asked.n, openings, model.tokenizer.token_bytes)


def _options(asked: Chat | Completion, model: TextGenerator) -> dict[str, Any]:
    """Return `generate`'s keywords. Where a request is silent, the model's files speak."""
    try:
        given = {field: getattr(asked, field) for field in SAMPLING_FIELDS}
        sampling = {"temperature": 1.0} | model.generation_config.recommended(given)
    except lp.UnsupportedError as error:
        message = str(error).replace("temperature=", "`temperature`")
        raise RequestError(400, message, "temperature") from None
    if sampling.get("top_k", 1) < 1:
        del sampling["top_k"]
    if (token := max(asked.logit_bias, default=0)) >= model.vocab_size:
        message = f"logit_bias has the token {token}, but the vocabulary has {model.vocab_size}"
        raise RequestError(400, message, "logit_bias")
    return sampling | {
        "max_tokens": model.context if asked.max_tokens is None else asked.max_tokens,
        "stop": asked.stop,
        "schema": asked.response_format.schema if asked.response_format else None,
        "logit_bias": asked.logit_bias,
        "logprobs": asked.alternatives,
    }


def _ids(asked: Chat | Completion, model: TextGenerator, prompt: Any) -> list[int]:
    param = "messages" if isinstance(asked, Chat) else "prompt"
    try:
        return model.tokenizer.encode_prompt(
            prompt, context=model.context, vocab_size=model.vocab_size
        )
    except lp.LapilliError as error:
        code = "context_length_exceeded" if isinstance(error, lp.LimitError) else None
        raise RequestError(400, str(error), param, code) from None


def _request(model: TextGenerator, ids: list[int], options: dict[str, Any]) -> Request:
    try:
        return model.request(ids, **options)
    except lp.LapilliError as error:
        raise _in_protocols_words(error) from None


def _in_protocols_words(error: Exception) -> RequestError:
    if isinstance(error, lp.LapilliError) and str(error).startswith("schema"):
        return RequestError(400, f"response_format's {error}", "response_format")
    return explained(error)


async def respond(
    asked: Chat | Completion, reply: Reply, device: DeviceThread, mailbox: Mailbox
) -> Response:
    device.submit(Generate(mailbox, reply.requests))
    events = _events(mailbox, reply)
    if not asked.stream:
        whole = await _all_of(events, 1 + (asked.alternatives or 0))
        return await run_in_threadpool(lambda: json_response(reply.whole(whole)))
    first = await anext(events)  # until then, a failure can still have its status
    with_usage = asked.stream_options is not None and asked.stream_options.include_usage
    return StreamingResponse(
        _server_sent_events(reply, first, events, with_usage),
        media_type="text/event-stream",
        headers={"Cache-Control": "no-cache"},
    )


async def _events(mailbox: Mailbox, reply: Reply) -> AsyncIterator[Event]:
    unfinished = len(reply.requests)
    while unfinished:
        event: Event = await mailbox.take()
        if event.error is not None:
            raise _in_protocols_words(event.error)
        unfinished -= event.finish_reason is not None
        reply.count(event)
        yield event


async def _all_of(events: AsyncIterator[Event], items_per_event: int) -> list[Event]:
    whole = []
    async for event in events:
        whole.append(event)
        if len(whole) * items_per_event > MOST_UNSTREAMED_ITEMS:
            message = (
                f"the answers have passed {MOST_UNSTREAMED_ITEMS:,} tokens and log-probabilities; "
                "set `stream`, or ask for fewer"
            )
            raise RequestError(400, message, "stream")
    return whole


async def _server_sent_events(
    reply: Reply, first: Event, later: AsyncIterator[Event], with_usage: bool
) -> AsyncIterator[str]:
    def data(*chunks: dict[str, Any]) -> str:
        usage = {"usage": None} if with_usage else {}
        return "".join(f"data: {json.dumps(usage | chunk)}\n\n" for chunk in chunks)

    try:
        if text := data(*reply.first_chunks(), *reply.chunks(first)):
            yield text
        async for event in later:
            if text := data(*reply.chunks(event)):
                yield text
    except RequestError as error:
        yield data(error.body)
    else:
        yield (data(reply.usage_chunk()) if with_usage else "") + "data: [DONE]\n\n"

"""From a request for text to its jobs, and from their progress to a response."""

import functools
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

from starlette.responses import Response, StreamingResponse

import lapilli as lp
from lapilli.models import TextGenerator
from lapilli.models.generation import generator
from lapilli.models.generation.choosing import Wish
from lapilli.serve.errors import RequestError, json_response
from lapilli.serve.jobs import Generate, Mailbox, Progress
from lapilli.serve.replies import ChatReply, Reply
from lapilli.serve.requests import Chat, Completion
from lapilli.serve.worker import Worker


def prepare(asked: Chat | Completion, model: TextGenerator, name: str) -> Reply:
    """This tokenizes and compiles schemas, so it runs beside the event loop."""
    if isinstance(asked, Chat):
        prompts: list[Any] = [[message.for_template() for message in asked.messages]]
        alternatives = asked.top_logprobs if asked.logprobs else None
    else:
        prompts, alternatives = asked.prompts, asked.logprobs
    size = generator.vocabulary_size(model)
    if (token := max(asked.logit_bias, default=0)) >= size:
        message = f"logit_bias has the token {token}, but the vocabulary has {size}"
        raise RequestError(400, message, "logit_bias")
    wishes = [wish for prompt in prompts for wish in _wishes(asked, model, prompt, alternatives)]
    openings = [""] * len(wishes)
    if isinstance(asked, Completion) and asked.echo:
        texts = (p if isinstance(p, str) else generator.text_of(model, p) for p in prompts)
        openings = [text for text in texts for _ in range(asked.n)]
    bytes_of = functools.partial(generator.bytes_of, model)
    if alternatives is not None:
        bytes_of(0)  # its first use takes a while, and may fail
    return (ChatReply if isinstance(asked, Chat) else Reply)(
        name, wishes, asked.n, openings, bytes_of
    )


def _wishes(
    asked: Chat | Completion, model: TextGenerator, prompt: Any, alternatives: int | None
) -> Iterator[Wish]:
    options: generator.Options = {
        "max_tokens": model.context if asked.max_tokens is None else asked.max_tokens,
        "temperature": asked.temperature,
        "top_k": asked.top_k if asked.top_k > 0 else None,
        "top_p": asked.top_p,
        "min_p": asked.min_p,
        "repetition_penalty": asked.repetition_penalty,
        "stop": asked.stop,
        "schema": asked.response_format.schema if asked.response_format else None,
    }
    shifts = asked.logit_bias, asked.frequency_penalty, asked.presence_penalty
    for choice in range(asked.n):
        options["seed"] = None if asked.seed is None else (asked.seed + choice) % 2**64
        try:
            answer, sampling = generator.answer_to(model, prompt, options)
        except lp.LimitError as error:
            param = "messages" if isinstance(asked, Chat) else "prompt"
            raise RequestError(400, str(error), param, "context_length_exceeded") from None
        prompt = answer.prompt
        yield Wish(answer, sampling, *shifts, alternatives)


async def respond(asked: Chat | Completion, reply: Reply, worker: Worker, box: Mailbox) -> Response:
    jobs = [Generate(box, choice, wish) for choice, wish in enumerate(reply.wishes)]
    for job in jobs:
        if reason := job.wish.answer.finish_reason:  # there is no room for a token
            box.post(Progress(job.choice, "", None, reason))
    worker.submit([job for job in jobs if not job.wish.answer.finish_reason])
    steps = _steps(box, len(jobs))
    if not asked.stream:
        return json_response(reply.whole([step async for step in steps]))
    first = await anext(steps)  # until then, a failure can still have its status
    with_usage = asked.stream_options is not None and asked.stream_options.include_usage
    return StreamingResponse(
        _events(reply, first, steps, with_usage),
        media_type="text/event-stream",
        headers={"Cache-Control": "no-cache"},
    )


async def _steps(box: Mailbox, choices: int) -> AsyncIterator[Progress]:
    while choices:
        step: Progress = await box.take()
        choices -= step.finish_reason is not None
        yield step


async def _events(
    reply: Reply, first: Progress, later: AsyncIterator[Progress], with_usage: bool
) -> AsyncIterator[str]:
    def events(*chunks: dict[str, Any]) -> str:
        usage = {"usage": None} if with_usage else {}
        return "".join(f"data: {json.dumps(usage | chunk)}\n\n" for chunk in chunks)

    try:
        if text := events(*reply.first_chunks(), *reply.chunks(first)):
            yield text
        async for step in later:
            if text := events(*reply.chunks(step)):
                yield text
    except RequestError as error:
        yield events(error.body)
    else:
        yield events(*[reply.usage_chunk()] * with_usage) + "data: [DONE]\n\n"

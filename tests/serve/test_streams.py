"""Streams that fall silent or fail, fed with events by hand."""

import asyncio
import json

import pytest

from lapilli.generate.request import Event, Request
from lapilli.generate.text import ids_only
from lapilli.serve import generating
from lapilli.serve.errors import RequestError
from lapilli.serve.fields import parse
from lapilli.serve.jobs import Mailbox
from lapilli.serve.protocols.chat import Chat
from lapilli.serve.protocols.messages import Messages
from lapilli.serve.protocols.responses import Responses
from lapilli.serve.replies import Prepared
from tests.serve import published

HELLO = [{"role": "user", "content": "Hello"}]
KINDS = {"/v1/chat/completions": Chat, "/v1/responses": Responses, "/v1/messages": Messages}


class Device:
    """It posts nothing, so the test can choose when events come."""

    def submit(self, job):
        pass


def pieces_after(path, *events):
    """Return a stream's opening, what it sends while no event comes, and the rest."""
    body = {"input" if path == "/v1/responses" else "messages": HELLO}
    asked = parse(json.dumps(body).encode(), KINDS[path])
    reply = asked.reply(Prepared(asked.question(), [Request([1], 9)], "m", ids_only("m")[0]))

    async def read():
        mailbox = Mailbox()
        pieces = (await generating.respond(reply, True, Device(), mailbox)).body_iterator
        opening, meanwhile = await anext(pieces), await anext(pieces)
        for event in events:
            mailbox.post(event)
        return opening, meanwhile, "".join([piece async for piece in pieces])

    return asyncio.run(read())


@pytest.fixture(autouse=True)
def short_silence(monkeypatch):
    monkeypatch.setattr(generating, "SECONDS_OF_SILENCE", 0.01)


@pytest.mark.parametrize(
    ("path", "sign"),
    list(zip(KINDS, [": keep-alive", "event: response.in_progress", "event: ping"], strict=True)),
)
def test_a_stream_shows_signs_of_life_during_a_long_prompt(path, sign):
    opening, meanwhile, rest = pieces_after(path, Event(0, "Hi", 5, finish_reason="stop"))
    assert meanwhile.startswith(sign)
    assert '"Hi"' in rest
    published.check(path, "text/event-stream", opening + meanwhile + rest)


def test_a_failure_ends_a_stream_in_its_protocols_form():
    events = Event(0, "Hi", 5), Event(0, error=RequestError(503, "the device was lost"))
    texts = {path: "".join(pieces_after(path, *events)) for path in KINDS}
    chat, response, message = (published.events_in(text)[-1] for text in texts.values())
    published.check("/v1/responses", "text/event-stream", texts["/v1/responses"])
    assert (response["type"], message["type"]) == ("response.failed", "error")
    errors = chat["error"], response["response"]["error"], message["error"]
    assert {error["message"] for error in errors} == {"the device was lost"}
    assert "[DONE]" not in texts["/v1/chat/completions"]

"""Clients that hold each reply and each event of a stream to their own packages' types."""

import functools
import json

import anthropic
import openai
from pydantic import TypeAdapter

from tests.serve.calls import KEY

# By path: the type of a whole reply, and that of a stream's event.
TYPES = {
    "/v1/chat/completions": (
        openai.types.chat.ChatCompletion,
        openai.types.chat.ChatCompletionChunk,
    ),
    "/v1/responses": (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    "/v1/messages": (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    "/v1/messages/count_tokens": (anthropic.types.MessageTokensCount, None),
}
_adapter = functools.cache(TypeAdapter)


def validated(kind, value):
    """Nothing is converted, and no field may be unknown but for `reasoning_content`."""

    def without_extension(fields):
        return {name: each for name, each in fields.items() if name != "reasoning_content"}

    text = json.dumps(json.loads(json.dumps(value), object_hook=without_extension))
    return _adapter(kind).validate_json(text, strict=True, extra="forbid")


def events_in(text):
    """Return a stream's JSON. Where an event has a type, its `event:` line must name it."""
    events = []
    for block in text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        if "data" in fields:
            events.append(json.loads(fields["data"]))
            assert fields.get("event") == events[-1].get("type")
    return events


def check(path, content_type, text):
    whole, event_type = TYPES[path]
    if content_type == "application/json":
        validated(whole, json.loads(text))
        return
    events = [event for event in events_in(text) if event != {"type": "ping"}]
    for event in events:
        validated(event_type, event)
    if path == "/v1/responses":
        assert [event["sequence_number"] for event in events] == list(range(len(events)))


def _check_response(response):
    response.read()
    path = response.url.path
    if response.status_code == 200 and path in TYPES:
        check(path, response.headers["content-type"], response.text)
    elif response.status_code != 200 and "anthropic-version" in response.request.headers:
        validated(anthropic.types.ErrorResponse, response.json())


def openai_client(server):
    http = openai.DefaultHttpxClient(event_hooks={"response": [_check_response]})
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, http_client=http)


def anthropic_client(server, key=KEY):
    http = anthropic.DefaultHttpxClient(event_hooks={"response": [_check_response]})
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, http_client=http)

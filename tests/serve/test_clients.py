"""A server with a model's recommended sampling, and clients that keep it waiting."""

import asyncio
import json
import shutil
import socket
from contextlib import ExitStack

import pytest

from lapilli.generate.request import Event
from lapilli.serve import generating
from lapilli.serve.errors import RequestError
from scripts.serving import Server
from tests.models.references import edit_json
from tests.serve.calls import CONTEXT, NO_END, call, complete, wait_for

RECOMMENDED = {"temperature": 1.5, "top_k": 3, "repetition_penalty": 1.7}
HEADERS = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def server(decoder, tmp_path_factory):
    folder = shutil.copytree(decoder, tmp_path_factory.mktemp("served") / "tiny")
    edit_json(folder / "generation_config.json", do_sample=True, **RECOMMENDED)
    with Server(str(folder), "--client-timeout", "1", "--cache-dtype", "q8_0") as started:
        yield started
        print(started.said())  # where the validation layer's messages are looked for
        assert "Traceback" not in started.said()


def sent(server, data):
    """A connection that has sent these bytes, and has little room for an answer."""
    client = socket.socket()
    client.settimeout(60)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    client.sendall(data)
    return client


def request(**fields):
    body = json.dumps(fields).encode()
    return HEADERS + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


def is_dropped(client, drip=b""):
    """Whether the server ends the connection within a minute, while it is sent `drip`."""
    client.settimeout(0.2)
    for _ in range(300):
        try:
            client.sendall(drip)
            return not client.recv(1)
        except TimeoutError:
            continue
        except ConnectionError:
            return True
    return False


def test_it_samples_as_the_files_recommend_unless_told_otherwise(server):
    def text(**fields):
        fields |= {"prompt": "ab", "seed": 1, "max_tokens": 24, "logit_bias": NO_END}
        return call(server, "/v1/completions", fields)[1]["choices"][0]["text"]

    assert text() == text(**RECOMMENDED)
    for override in ({"temperature": 0}, {"top_k": 0}, {"repetition_penalty": 1}):
        assert text(**override) != text()


def test_a_prompt_of_4_mb_is_refused_by_its_length_alone(server):
    status, answer = call(server, "/v1/completions", {"prompt": "a " * 2_000_000})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    assert "4,000,000 characters" in answer["error"]["message"]


def test_answers_too_large_to_hold_must_be_streamed():
    async def events():
        for _ in range(generating.MOST_UNSTREAMED_ITEMS // 21 + 1):
            yield Event(0)

    with pytest.raises(RequestError, match="set `stream`"):
        asyncio.run(generating._all_of(events(), 21))


def test_a_client_that_never_ends_its_headers_is_dropped(server):
    with sent(server, b"") as silent, sent(server, HEADERS + b"X-Slow: ") as slow:
        assert is_dropped(slow, drip=b"a")
        assert is_dropped(silent)


def test_a_client_that_stops_reading_is_dropped_and_frees_its_place(server):
    asked = request(prompt="a", max_tokens=CONTEXT, logit_bias=NO_END, logprobs=20, stream=True)
    with sent(server, asked):
        wait_for(server, running=1)
        wait_for(server, running=0, waiting=0)
        assert complete(server).choices


def test_no_waiting_client_blocks_sigterm(start, decoder):
    prelude = "from lapilli.serve import connections; connections.SECONDS_AFTER_SIGTERM = 0.5"
    server = start(decoder, "--client-timeout", "3600", prelude=prelude)
    large = request(prompt="x" * 30000, n=64, echo=True, max_tokens=0)
    with ExitStack() as stack:
        stack.enter_context(sent(server, HEADERS))
        stack.enter_context(sent(server, request(prompt="a")[:-1]))
        assert stack.enter_context(sent(server, large)).recv(12) == b"HTTP/1.1 200"
        server.process.terminate()
        assert server.process.wait(30) == 0

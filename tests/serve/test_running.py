"""Many clients, those that may not call, and the process's life."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest

from lapilli.cli.main import main
from lapilli.serve import server as listening
from tests.engine.fault_layer import FaultLayer
from tests.serve.calls import CONTEXT, KEY, NO_END, call, complete, connect, endless, wait_for


def test_requests_share_steps_and_none_changes_anothers_text(server):
    asked = [
        {"prompt": "a short one", "max_tokens": 40},
        {"prompt": "one of several chunks " * 9, "max_tokens": 9, "temperature": 1, "seed": 3},
        {"prompt": "a short one, and more", "max_tokens": 25, "frequency_penalty": 1},
        {"prompt": "z", "max_tokens": 3},
    ]

    def text(options):
        return complete(server, logit_bias=NO_END, **options).choices[0].text

    alone = list(map(text, asked))
    with endless(server), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text, asked)) == alone
        wait_for(server, running=1)  # so they came and went while it ran
    wait_for(server, running=0)


def test_a_short_request_shares_the_steps_of_one_with_many_choices(server):
    with complete(server, n=64, max_tokens=CONTEXT, logit_bias=NO_END, stream=True):
        wait_for(server, running=3, waiting=61)
        assert complete(server, logit_bias=NO_END).usage.completion_tokens == 12
        wait_for(server, running=3, waiting=61)  # none of the many had to end for it
    wait_for(server, running=0, waiting=0)


def test_a_full_queue_is_a_429_and_a_client_that_hangs_up_frees_its_place(server):
    body = json.dumps({"prompt": "a", "max_tokens": CONTEXT, "logit_bias": NO_END})
    with ExitStack() as stack:
        clients = []
        for count in range(1, 6):
            clients.append(stack.enter_context(closing(connect(server))))
            clients[-1].request("POST", "/v1/completions", body, {"Authorization": f"Bearer {KEY}"})
            wait_for(server, running=min(count, 3), waiting=max(count - 3, 0))
        with pytest.raises(openai.RateLimitError):
            complete(server)
        clients[4].close()
        wait_for(server, running=3, waiting=1)
        clients[0].close()
        wait_for(server, running=3, waiting=0)
    wait_for(server, running=0, waiting=0)


def test_a_large_request_is_a_413_with_or_without_its_length(server):
    assert call(server, "/v1/completions", b"", **{"Content-Length": "100001"})[0] == 413
    status, answer = call(server, "/v1/completions", iter([b" " * 100001]))
    assert (status, answer["error"]["code"]) == (413, "request_too_large")


def test_the_key_is_needed_for_all_but_health(server):
    for wrong in ("", "Bearer", f"Bearer {KEY}x", "Bearer \xe9", KEY):
        assert call(server, "/v1/models", Authorization=wrong)[0] == 401
    assert call(server, "/health", Authorization="")[0] == 200


def test_no_page_of_another_origin_may_call(server):
    for origin in ("https://page.example", "null", "http://127.0.0.1:1"):
        assert call(server, "/v1/completions", {"prompt": "a"}, Origin=origin)[0] == 403
    assert call(server, "/v1/models", Origin=server.url)[0] == 200


def test_a_page_of_the_named_origin_may_call_with_the_key(server):
    def answer(method, origin, **headers):
        with closing(connect(server)) as connection:
            headers |= {"Origin": origin, "Sec-Fetch-Site": "cross-site"}
            connection.request(method, "/v1/models", headers=headers)
            response = connection.getresponse()
            return response.status, response.headers["Access-Control-Allow-Origin"]

    named, key = "https://chat.example", {"X-Api-Key": KEY}
    preflight = {"Access-Control-Request-Method": "POST"}
    preflight["Access-Control-Request-Headers"] = "authorization, x-stainless-os"
    assert answer("OPTIONS", named, **preflight) == answer("GET", named, **key) == (200, named)
    assert answer("GET", named) == (401, named)
    for other in ("http://chat.example", "https://chat.example.org"):
        assert answer("OPTIONS", other, **preflight) == (400, None)
        assert answer("GET", other, **key) == (403, None)


def test_with_no_key_a_strangers_name_is_refused_and_sigterm_finishes_the_answers(start, decoder):
    server = start(decoder, "--parallel", "1")
    assert server.url.startswith("http://127.0.0.1:")
    assert call(server, "/v1/models", Host="rebound.example")[0] == 403
    with ThreadPoolExecutor(1) as pool, endless(server) as first:
        second = pool.submit(complete, server, max_tokens=300, logit_bias=NO_END)
        wait_for(server, running=1, waiting=1)
        server.process.terminate()
        assert [next(first).choices[0].finish_reason for _ in range(200)] == [None] * 200
        first.close()
        assert second.result().usage.completion_tokens == 300
    assert server.process.wait(60) == 0


def test_a_lost_device_fails_the_answers_in_flight_and_the_model_loads_again(
    start, decoder, tmp_path
):
    variables = os.environ | FaultLayer(tmp_path).environment() | {"LAPILLI_API_KEY": KEY}
    prelude = f"""
import ctypes, signal
lose_at = ctypes.c_long.in_dll(ctypes.CDLL({str(tmp_path / "libfaults.so")!r}), "lose_at")
signal.signal(signal.SIGUSR1, lambda *_: setattr(lose_at, "value", 1))
"""
    server = start(decoder, key=KEY, prelude=prelude, environment=variables)
    assert call(server, "/v1/models", Authorization="")[0] == 401
    before, stream = complete(server).choices, endless(server)
    server.process.send_signal(signal.SIGUSR1)
    with pytest.raises(openai.APIError, match="device was lost"):
        list(stream)
    assert complete(server).choices == before
    wait_for(server, status="ok")


def test_it_opens_to_the_network_with_no_key_only_if_told_to(monkeypatch, capsys):
    class Open(socket.socket):
        """It is bound to nothing."""

        def getsockname(self):
            return "0.0.0.0", 8000

    monkeypatch.setattr(listening, "_bound", lambda *_: Open())
    for key in ([], ["--api-key", KEY], ["--no-api-key"]):
        assert main(["serve", "gone.gguf", "--host", "0.0.0.0", *key]) == 2
        assert ("gone.gguf" if key else "no API key") in capsys.readouterr().err


def test_bad_usage_is_named_before_anything_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, said in {
            (): "name a MODEL",
            ("m", "--parallel", "0"): "--parallel must be from 1",
            ("m", "--allow-origin", "*"): "takes one origin",
            ("m", "--api-key", ""): "--api-key is empty",
            ("m", "--port", str(taken.getsockname()[1])): "choose another --port",
        }.items():
            assert main(["serve", *arguments]) == 2
            assert said in capsys.readouterr().err

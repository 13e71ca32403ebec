import http.client
import json
import time
from contextlib import closing

KEY = "s3cret"
CONTEXT = 2**15
NO_END = {"2": -100}  # as a logit_bias


def connect(server):
    return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)


def call(server, path, body=None, **headers):
    """The status and the JSON, of a request that the `openai` client would not send."""
    body = json.dumps(body) if isinstance(body, dict) else body
    with closing(connect(server)) as connection:
        headers = {"Authorization": f"Bearer {KEY}"} | headers
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, json.load(response)


def complete(server, prompt="ab", **options):
    options = {"temperature": 0, "max_tokens": 12} | options
    return server.client.completions.create(model="tiny", prompt=prompt, **options)


def endless(server, prompt="ab"):
    return complete(server, prompt, max_tokens=CONTEXT, logit_bias=NO_END, stream=True)


def wait_for(server, **health):
    for _ in range(1200):
        if health.items() <= (found := call(server, "/health")[1]).items():
            return
        time.sleep(0.025)
    raise AssertionError(found)

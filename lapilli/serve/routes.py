"""The paths, and which model a request names."""

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import lapilli as lp
from lapilli.serve import embedding, generating
from lapilli.serve.device import DeviceThread
from lapilli.serve.errors import RequestError, explained, json_response
from lapilli.serve.jobs import Embed
from lapilli.serve.models import names_of
from lapilli.serve.requests import Chat, Completion, Embedding, parse

_THREADS = 4  # that parse, tokenize and compile at once, which bounds the memory that this takes
Result = TypeVar("Result")


def application(device: DeviceThread) -> Starlette:
    routes = _Routes(device)
    posts: dict[str, Callable[..., Any]] = {
        "/v1/chat/completions": functools.partial(routes.generate, Chat),
        "/v1/completions": functools.partial(routes.generate, Completion),
        "/v1/embeddings": routes.embed,
    }
    gets = {"/health": routes.health, "/v1/models": routes.models}
    return Starlette(
        routes=[
            *(Route(path, answer, methods=["POST"]) for path, answer in posts.items()),
            *(Route(path, answer) for path, answer in gets.items()),
            Route("/v1/models/{name:path}", routes.model),
        ],
        exception_handlers=dict.fromkeys(
            (HTTPException, RequestError, lp.LapilliError, Exception), _failed
        ),
    )


async def _failed(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path']}: {error.detail}"
        error = RequestError(error.status_code, message)
    return explained(error).response()


class _Routes:
    def __init__(self, device: DeviceThread) -> None:
        self._device, self._source, self._started = device, device.source, int(time.time())
        self._served = list(filter(None, (self._source.generator, self._source.encoder)))
        self._threads = anyio.CapacityLimiter(_THREADS)

    async def health(self, request: Request) -> Response:
        if self._device.is_reloading:  # this needs no key, so the cause stays in the log
            raise RequestError(503, "the device was lost, and the model is being loaded again")
        return json_response({"status": "ok", **self._device.counts()})

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [*map(self._card, self._served)]})

    async def model(self, request: Request) -> Response:
        return json_response(self._card(self._named(request.path_params["name"])))

    async def generate(self, kind: type[Chat] | type[Completion], request: Request) -> Response:
        asked: Chat | Completion = await self._off_loop(parse, request.state.body, kind)
        name = self._check(asked.model, self._source.generator, "generate text", "MODEL")
        model = self._device.models.generator
        assert model is not None
        reply = await self._off_loop(generating.prepare, asked, model, name)
        return await generating.respond(asked, reply, self._device, request.state.mailbox)

    async def embed(self, request: Request) -> Response:
        asked = await self._off_loop(parse, request.state.body, Embedding)
        name = self._check(asked.model, self._source.encoder, "embed", "--embeddings MODEL")
        encoder, mailbox = self._device.models.encoder, request.state.mailbox
        assert encoder is not None
        tokens = await self._off_loop(embedding.count_tokens, asked, encoder)
        self._device.submit(Embed(mailbox, asked.texts, asked.dimensions))
        return await self._off_loop(embedding.response, asked, await mailbox.take(), tokens, name)

    async def _off_loop(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await anyio.to_thread.run_sync(function, *arguments, limiter=self._threads)

    def _card(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "lapilli"}

    def _named(self, asked: str) -> str:
        for name in self._served:
            if asked in names_of(name):
                return name
        message = f"there is no model {asked!r:.200}; this server has {', '.join(self._served)}"
        raise RequestError(404, message, "model", "model_not_found")

    def _check(self, asked: str, able: str | None, verb: str, argument: str) -> str:
        if able is None:
            raise RequestError(400, f"this server cannot {verb}; start it with {argument}", "model")
        if asked and asked not in names_of(able):
            raise RequestError(400, f"{self._named(asked)} cannot {verb}; use {able}", "model")
        return able

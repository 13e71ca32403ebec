"""The paths, and which model a request names."""

import functools
import time
from collections.abc import Callable
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import lapilli as lp
from lapilli.serve import embedding, generating
from lapilli.serve.errors import RequestError, explained, json_response
from lapilli.serve.jobs import Embed
from lapilli.serve.models import names_of
from lapilli.serve.requests import Chat, Completion, Embedding, parse
from lapilli.serve.worker import Worker


def application(worker: Worker) -> Starlette:
    routes = _Routes(worker)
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
    def __init__(self, worker: Worker) -> None:
        self._worker, self._source, self._started = worker, worker.source, int(time.time())
        self._served = list(filter(None, (self._source.generator, self._source.encoder)))

    async def health(self, request: Request) -> Response:
        if trouble := self._worker.trouble:
            raise RequestError(503, trouble)
        return json_response({"status": "ok", **self._worker.counts()})

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [*map(self._card, self._served)]})

    async def model(self, request: Request) -> Response:
        return json_response(self._card(self._named(request.path_params["name"])))

    async def generate(self, kind: type[Chat] | type[Completion], request: Request) -> Response:
        asked: Chat | Completion = await run_in_threadpool(parse, request.state.body, kind)  # type: ignore[arg-type]
        name = self._check(asked.model, self._source.generator, "generate text", "MODEL")
        model = self._worker.models.generator
        assert model is not None
        reply = await run_in_threadpool(generating.prepare, asked, model, name)
        return await generating.respond(asked, reply, self._worker, request.state.mailbox)

    async def embed(self, request: Request) -> Response:
        asked = await run_in_threadpool(parse, request.state.body, Embedding)
        name = self._check(asked.model, self._source.encoder, "embed", "--embeddings MODEL")
        encoder, mailbox = self._worker.models.encoder, request.state.mailbox
        assert encoder is not None
        tokens = await run_in_threadpool(embedding.count_tokens, asked, encoder)
        self._worker.submit([Embed(mailbox, asked.texts, asked.dimensions)])
        return await run_in_threadpool(
            embedding.response, asked, await mailbox.take(), tokens, name
        )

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

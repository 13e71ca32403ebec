"""The paths, and which model a request names."""

import functools
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

import anyio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import lapilli as lp
from lapilli.models import TextGenerator
from lapilli.serve import embedding, generating, reranking
from lapilli.serve.device import DeviceThread
from lapilli.serve.errors import RequestError, explained, json_response, speaks_anthropic
from lapilli.serve.fields import Json, parse
from lapilli.serve.jobs import Encode
from lapilli.serve.models import names_of
from lapilli.serve.protocols.chat import Chat
from lapilli.serve.protocols.completions import Completion
from lapilli.serve.protocols.messages import Messages
from lapilli.serve.protocols.responses import Responses
from lapilli.serve.replies import Generating
from lapilli.serve.tokenizing import Detokenize, Tokenize

_THREADS = 4  # that parse, tokenize and compile at once, which bounds the memory that this takes
Result = TypeVar("Result")


def application(device: DeviceThread) -> Starlette:
    routes = _Routes(device)
    posts: dict[str, Callable[..., Any]] = {
        "/v1/chat/completions": functools.partial(routes.generate, Chat),
        "/v1/completions": functools.partial(routes.generate, Completion),
        "/v1/responses": functools.partial(routes.generate, Responses),
        "/v1/messages": functools.partial(routes.generate, Messages),
        "/v1/messages/count_tokens": routes.count_tokens,
        "/v1/embeddings": routes.embed,
        **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), routes.rerank),
        "/tokenize": functools.partial(routes.tokenize, Tokenize),
        "/detokenize": functools.partial(routes.tokenize, Detokenize),
    }
    gets = {
        "/health": routes.health,
        "/v1/models": routes.models,
        "/tokenizer_info": routes.tokenizer_info,
    }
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
    return explained(error).response(request)


class _Routes:
    def __init__(self, device: DeviceThread) -> None:
        self._device, self._source, self._started = device, device.source, int(time.time())
        models = (self._source.generator, self._source.encoder, self._source.reranker)
        self._served = list(filter(None, models))
        self._threads = anyio.CapacityLimiter(_THREADS)

    async def health(self, request: Request) -> Response:
        if self._device.is_reloading:  # this needs no key, so the cause stays in the log
            raise RequestError(503, "the device was lost, and the model is being loaded again")
        return json_response({"status": "ok", **self._device.counts()})

    async def models(self, request: Request) -> Response:
        cards = [self._card(name, request) for name in self._served]
        if speaks_anthropic(request):
            ends = {"first_id": self._served[0], "last_id": self._served[-1]}
            return json_response({"data": cards, "has_more": False, **ends})
        return json_response({"object": "list", "data": cards})

    async def model(self, request: Request) -> Response:
        return json_response(self._card(self._named(request.path_params["name"]), request))

    async def generate(self, kind: type[Generating], request: Request) -> Response:
        asked = await self._off_loop(parse, request.state.body, kind)
        reply = await self._off_loop(generating.prepare, asked, *self._generator(asked.model))
        return await generating.respond(reply, asked.stream, self._device, request.state.mailbox)

    async def count_tokens(self, request: Request) -> Response:
        asked = await self._off_loop(parse, request.state.body, Messages)
        model, _ = self._generator(asked.model)
        count = await self._off_loop(lambda: asked.question().count_tokens(model))
        return json_response({"input_tokens": count})

    async def tokenize(self, kind: type[Tokenize | Detokenize], request: Request) -> Response:
        asked: Tokenize | Detokenize = await self._off_loop(parse, request.state.body, kind)
        model, _ = self._generator(asked.model)
        return await self._off_loop(lambda: json_response(asked.answer(model)))

    async def tokenizer_info(self, request: Request) -> Response:
        """lm-evaluation-harness uses a server's own tokenizer only if this path answers."""
        named = self._generator("")[0].tokenizer.named_tokens
        return json_response({role: named.get(role) for role in ("bos_token", "eos_token")})

    async def embed(self, request: Request) -> Response:
        asked = await self._off_loop(parse, request.state.body, embedding.Embedding)
        name = self._check(asked.model, self._source.encoder, "embed", "--embeddings MODEL")
        tokens = await self._off_loop(embedding.count_tokens, asked, self._device.models.encoder)
        vectors = await self._encoded(Encode(request.state.mailbox, asked.texts, asked.compute))
        return await self._off_loop(embedding.response, asked, vectors, tokens, name)

    async def rerank(self, request: Request) -> Response:
        asked = await self._off_loop(parse, request.state.body, reranking.Reranking)
        name = self._check(asked.model, self._source.reranker, "rerank", "--reranker MODEL")
        tokens = await self._off_loop(reranking.count_tokens, asked, self._device.models.reranker)
        scores = await self._encoded(Encode(request.state.mailbox, asked.texts, asked.compute))
        return await self._off_loop(reranking.response, asked, scores, tokens, name)

    async def _encoded(self, job: Encode) -> Any:
        self._device.submit(job)
        return await job.mailbox.take()

    async def _off_loop(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await anyio.to_thread.run_sync(function, *arguments, limiter=self._threads)

    def _generator(self, asked: str) -> tuple[TextGenerator, str]:
        name = self._check(asked, self._source.generator, "generate text", "MODEL")
        model = self._device.models.generator
        assert model is not None
        return model, name

    def _card(self, name: str, request: Request) -> Json:
        if not speaks_anthropic(request):
            return {"id": name, "object": "model", "created": self._started, "owned_by": "lapilli"}
        context = self._generator(name)[0].context if name == self._source.generator else None
        return {
            "id": name,
            "type": "model",
            "display_name": names_of(name)[-1],
            "created_at": datetime.fromtimestamp(self._started, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": context,
        }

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

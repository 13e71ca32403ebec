"""What every request passes first: who may call, and how much may be asked at once."""

import hmac
import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

import anyio
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from lapilli import ArgumentError
from lapilli.serve.errors import RequestError
from lapilli.serve.jobs import Mailbox

_SECONDS_FOR_A_BODY = 60
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?")


@dataclass(frozen=True)
class Policy:
    host: str  # that it listens on
    is_local: bool
    api_key: str | None
    most_bytes: int
    most_requests: int  # running and waiting together
    origins: tuple[str, ...]  # of the web pages that may call


def checked_origin(given: str) -> str:
    """Spell an origin as a browser sends it: in lower case, and without its scheme's own port."""
    origin = given.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise ArgumentError(
            f"--allow-origin takes one origin, such as http://localhost:3000, not {given!r}"
        )
    return re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin)


class Guard:
    """The application finds the request's `body` and `mailbox` in its state."""

    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app, self._policy = app, policy
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._check_origin(request.headers)
            if scope["path"] != "/health":
                self._check_key(request.headers)
            if request.method == "POST":
                await self._post(request, send)
            else:
                await self._app(scope, receive, send)
        except RequestError as error:
            await error.response(request)(scope, receive, send)
        except ClientDisconnect:
            pass

    def _check_origin(self, headers: Headers) -> None:
        """A page can also reach us by pointing its own name at our address."""
        host, origin = headers.get("host", ""), headers.get("origin")
        foreign = origin is not None and (origin != f"http://{host}" or not self._is_ours(host))
        foreign = foreign or headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if foreign and origin not in self._policy.origins:
            message = "a web page of another origin may call only if --allow-origin names it"
            raise RequestError(403, message)
        if self._policy.is_local and not self._policy.api_key and not self._is_ours(host):
            raise RequestError(403, f"without --api-key, this server does not answer to {host!r}")

    def _is_ours(self, host: str) -> bool:
        """Whether no stranger can own the name."""
        try:
            name = urlsplit(f"//{host}").hostname or "localhost"
            return name in ("localhost", self._policy.host.lower()) or bool(
                ipaddress.ip_address(name)
            )
        except ValueError:
            return False

    def _check_key(self, headers: Headers) -> None:
        key = self._policy.api_key
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if key and not any(
            hmac.compare_digest(each.strip().encode("latin-1"), key.encode()) for each in given
        ):
            raise RequestError(401, "the API key is wrong or missing", code="invalid_api_key")

    async def _post(self, request: Request, send: Send) -> None:
        self._check_size(int(request.headers.get("content-length", 0)))
        if self._requests >= self._policy.most_requests:
            message = f"the server has {self._requests} requests already; try again shortly"
            raise RequestError(429, message, code="queue_full")
        self._requests += 1
        mailbox = request.state.mailbox = Mailbox()
        try:
            request.state.body = await self._body(request)
            await self._until_hung_up(request, send)
        finally:
            self._requests -= 1
            mailbox.close()

    def _check_size(self, size: int) -> None:
        if size > self._policy.most_bytes:
            message = f"the request is larger than the limit of {self._policy.most_bytes:,} bytes"
            raise RequestError(413, message, code="request_too_large")

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        with anyio.move_on_after(_SECONDS_FOR_A_BODY):
            async for chunk in request.stream():
                body += chunk
                self._check_size(len(body))
            return bytes(body)
        raise RequestError(408, f"the request did not arrive within {_SECONDS_FOR_A_BODY} seconds")

    async def _until_hung_up(self, request: Request, send: Send) -> None:
        """After the body, all that a client can still say is that it has gone."""

        async def watch() -> None:
            await request.receive()
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            await self._app(request.scope, request.receive, send)
            group.cancel_scope.cancel()

"""Errors in OpenAI's form or in Anthropic's."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

import lapilli as lp

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 503: "overloaded_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}} | {s: {"Retry-After": "1"} for s in (429, 503)}
TOO_LONG = "context_length_exceeded"


class RequestError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        *,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.details = details  # only Anthropic's form has these

    def openai_body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"message": str(self), "type": _TYPES.get(self.status, usual)}
        return {"error": fields | {"param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        """That form has no codes, so its clients know a full context by the message's start."""
        usual = "api_error" if self.status >= 500 else "invalid_request_error"
        message = f"prompt is too long: {self}" if self.code == TOO_LONG else str(self)
        error = {"type": _ANTHROPIC_TYPES.get(self.status, usual), "message": message}
        details = {"details": self.details} if self.details else {}
        return {"type": "error", "error": error | details}

    def response(self, request: Request) -> Response:
        body = self.anthropic_body() if speaks_anthropic(request) else self.openai_body()
        return json_response(body, self.status, _HEADERS.get(self.status))


def speaks_anthropic(request: Request) -> bool:
    path: str = request.scope["path"]
    return path.startswith("/v1/messages") or "anthropic-version" in request.headers


def explained(error: Exception) -> RequestError:
    """Lapilli's errors are the request's fault, unless they are the device's."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, lp.DeviceError):
        return RequestError(503, str(error), code="device_error")
    if isinstance(error, lp.LapilliError) and not isinstance(
        error, lp.CheckError | lp.CompileError
    ):
        return RequestError(400, str(error))
    return RequestError(500, f"the server failed: {type(error).__name__}: {error}")


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(body, allow_nan=False), status, headers, "application/json")

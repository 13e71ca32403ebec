"""Errors in OpenAI's form."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

import lapilli as lp

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}} | {s: {"Retry-After": "1"} for s in (429, 503)}


class RequestError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        usual = "server_error" if status >= 500 else "invalid_request_error"
        fields = {"message": message, "type": _TYPES.get(status, usual), "param": param}
        self.status, self.body = status, {"error": {**fields, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, _HEADERS.get(self.status))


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

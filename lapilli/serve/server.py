"""Listening, until a signal says to stop."""

import errno
import ipaddress
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

import lapilli as lp
from lapilli.serve import connections
from lapilli.serve.device import DeviceThread
from lapilli.serve.guard import Guard, Policy, checked_origin
from lapilli.serve.models import Source
from lapilli.serve.routes import application

_log = logging.getLogger("lapilli.serve")


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    api_key: str | None
    allows_strangers: bool  # whether it may be open to the network with no key
    most_bytes: int
    most_requests: int
    client_timeout: float
    origins: tuple[str, ...]


def serve(source: Source, settings: Settings, on_loaded: Callable[[], None]) -> None:
    """Serve until a signal. The address is taken first, so a port in use fails before loading."""
    host, api_key = settings.host, settings.api_key
    origins = tuple(map(checked_origin, settings.origins))
    with _bound(host, settings.port) as listener:
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        if not (is_local or api_key or settings.allows_strangers):
            raise lp.ArgumentError(
                f"{host} is open to the network, and there is no API key, so anyone who reaches it "
                "could use the model, and test guesses at others' prompts; set --api-key or "
                "LAPILLI_API_KEY, or accept that with --no-api-key"
            )
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, connections.SEND_BUFFER_BYTES)
        with closing(DeviceThread(source)) as device:
            policy = Policy(
                host, is_local, api_key, settings.most_bytes, settings.most_requests, origins
            )
            guarded: ASGIApp = Guard(application(device), policy)
            if origins:  # a browser's preflight has no key, so it is answered before the guard
                guarded = CORSMiddleware(guarded, origins, ("GET", "POST"), allow_headers=("*",))
            config = uvicorn.Config(
                guarded,
                http=connections.protocol(settings.client_timeout),
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
            )
            server = uvicorn.Server(config)
            # uvicorn finishes its requests, and then passes the signal on to this handler.
            signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            on_loaded()
            model = device.models.generator
            _log.info(
                "listening on http://%s:%d/v1%s",
                f"[{address}]" if ":" in address else address,
                port,
                f", with a context of {model.context}" if model else "",
            )
            server.run([listener])


def _bound(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        advice = "; choose another --port" * (getattr(error, "errno", 0) == errno.EADDRINUSE)
        raise lp.ArgumentError(f"cannot listen on {host!r}, port {port}: {error}{advice}") from None

"""Listening, until a signal says to stop."""

import errno
import ipaddress
import logging
import signal
import socket
import warnings
from contextlib import closing

import uvicorn

import lapilli as lp
from lapilli.serve.guard import Guard, Policy
from lapilli.serve.models import Source
from lapilli.serve.routes import application
from lapilli.serve.worker import Worker

_log = logging.getLogger("lapilli.serve")


def serve(
    source: Source, host: str, port: int, api_key: str | None, most_bytes: int, queue: int
) -> None:
    """The address is taken first, so that a port in use does not wait for the model."""
    with _bound(host, port) as listener:
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        if not is_local and not api_key:
            warnings.warn(
                f"{host} is open to the network, and there is no API key, so anyone who reaches it "
                "can use the model; set --api-key or LAPILLI_API_KEY",
                stacklevel=1,
            )
        with closing(Worker(source)) as worker:
            policy = Policy(host, is_local, api_key, most_bytes, source.parallel + queue)
            config = uvicorn.Config(
                Guard(application(worker), policy),
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
            )
            server = uvicorn.Server(config)
            # uvicorn finishes its requests, and then passes the signal on to this handler.
            signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            model = worker.models.generator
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

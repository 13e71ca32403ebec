"""`lapilli serve`: models behind the protocols of OpenAI and Anthropic."""

import argparse
import functools
import logging
import math

from lapilli import ArgumentError
from lapilli.base import settings
from lapilli.base.extras import needs
from lapilli.base.flags import flag
from lapilli.cli import common, generation
from lapilli.cli.status import status
from lapilli.generate.sampling import check_number

_RANGES = {
    "port": (0, 65535),
    "parallel": (1, 32),
    "queue": (0, math.inf),
    "max_bytes": (1, math.inf),
    "client_timeout": (1, 3600),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help=generation.MODEL_HELP)
    add("--embeddings", metavar="MODEL", help="a text encoder, for /v1/embeddings")
    add("--reranker", metavar="MODEL", help="a cross-encoder, for /v1/rerank")
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=int, default=8000, help="0 takes any that is free (%(default)s)")
    add("--api-key", metavar="KEY", help="that clients must give; or set LAPILLI_API_KEY")
    add("--no-api-key", action="store_true", help="allow a --host open to the network with no key")
    about = "let web pages of this origin call, such as http://localhost:3000; may be repeated"
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help=about)
    add("--parallel", type=int, default=4, metavar="N", help="answers at once (%(default)s)")
    add("--queue", type=int, default=64, metavar="N", help="requests that wait (%(default)s)")
    add("--max-bytes", type=int, default=2**22, metavar="N", help="of a request (%(default)s)")
    about = "seconds for a client to send its headers, or to read on (%(default)s)"
    add("--client-timeout", type=float, default=20, metavar="S", help=about)
    generation.add_model_options(parser)
    common.add_engine_options(parser, several=True)


def run(arguments: argparse.Namespace) -> int:
    with needs("serve"):
        from lapilli.serve.models import Source
        from lapilli.serve.server import Settings, serve
    for name, (low, high) in _RANGES.items():
        check_number(getattr(arguments, name), flag(name), low, high)
    options = generation.model_options(arguments)
    encoders = arguments.embeddings, arguments.reranker
    if not arguments.model and (not any(encoders) or any(options.values())):
        raise ArgumentError(
            "serve: name a MODEL; only --embeddings and --reranker can do without one"
        )
    key = settings.text("API_KEY") if arguments.api_key is None else arguments.api_key.strip()
    if key == "":
        raise ArgumentError("--api-key is empty; give a key, or leave the option out")
    open_engines = functools.partial(generation.open_engines, arguments)
    options["parallel"] = arguments.parallel
    listening = Settings(
        arguments.host,
        arguments.port,
        key,
        allows_strangers=arguments.no_api_key,
        most_bytes=arguments.max_bytes,
        most_requests=arguments.parallel + arguments.queue,
        client_timeout=arguments.client_timeout,
        origins=tuple(arguments.allow_origin),
    )
    loading = status("loading the models", since=arguments.started)
    with generation.errors_with_flags(arguments), loading as line:
        logging.basicConfig(format="lapilli: %(message)s")
        logging.getLogger("lapilli").setLevel(logging.INFO)
        source = Source(open_engines, *encoders, arguments.model, options, arguments.speculate)
        serve(source, listening, line.end)
    return common.FINE

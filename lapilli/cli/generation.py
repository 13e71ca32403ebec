"""What `lapilli generate`, `chat` and `serve` share."""

import argparse
import re
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lapilli import Engine
from lapilli.base import settings
from lapilli.cli import common
from lapilli.models.files import read_json
from lapilli.models.generation.checkpoint import QUANTIZED_BITS
from lapilli.models.generation.generator import Options, Stream, TextGenerator
from lapilli.models.weights import DTYPES

MODEL_HELP = "a GGUF file, a folder, or a name on the Hugging Face Hub"
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--filename", help="the GGUF file to take from the hub or the folder")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--dtype", choices=DTYPES, help="the weights' type; by default the file's")
    add("--quantize", choices=list(QUANTIZED_BITS), help="quantise the weights as they load")
    add("--context", type=int, metavar="N", help="tokens to hold; by default as many as fit")


def add_options(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    add_model_options(parser)
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message to begin the conversation with")
    add(
        "--max-tokens", type=int, default=max_tokens, metavar="N", help="of an answer (%(default)s)"
    )
    add("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="draw among the K likeliest")
    add("--top-p", type=float, metavar="P", help="draw among the likeliest that add up to P")
    add("--min-p", type=float, metavar="P", help="leave out those below P times the likeliest")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, discourages repeats")
    add("--seed", type=int, help="makes the draws repeat")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text")
    add("--schema", type=Path, metavar="FILE", help="a JSON schema that the answer must fit")
    common.add_engine_options(parser)


def open_engine(arguments: argparse.Namespace) -> Engine:
    """Unless it is asked for, not on Kompute, which builds each layer's pipelines anew."""
    named = arguments.binding or settings.text("BINDING")
    return Engine(arguments.device, binding=arguments.binding if named else "direct")


def load(arguments: argparse.Namespace, engine: Engine) -> TextGenerator:
    return TextGenerator.from_pretrained(arguments.model, engine, **model_options(arguments))


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    keys = ("dtype", "quantize", "filename", "context", "revision")
    return {key: getattr(arguments, key) for key in keys}


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {key: getattr(arguments, key) for key in Options.__annotations__}
    return given | {"schema": arguments.schema and read_json(arguments.schema)}


def opening(arguments: argparse.Namespace) -> list[dict[str, str]]:
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]


def show(pieces: Iterable[str]) -> None:
    encoding, on_terminal = sys.stdout.encoding or "utf-8", sys.stdout.isatty()
    try:
        for piece in pieces:
            text = _CONTROLS.sub("", piece) if on_terminal else piece
            print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    finally:
        print(flush=True)


class Timed:
    """A stream's pieces, and its rate after the first, which waits for the prompt."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._start = stream, time.perf_counter()
        self._first: tuple[float, int] | None = None

    def __iter__(self) -> Any:
        for piece in self._stream:
            self._first = self._first or (time.perf_counter(), len(self._stream.tokens))
            yield piece

    def __str__(self) -> str:
        now, count = time.perf_counter(), len(self._stream.tokens)
        first, early = self._first or (now, count)
        rate = (count - early) / (now - first) if count > early else count / (now - self._start)
        wait = first - self._start
        return f"{count} tokens, {rate:.1f} tokens a second, the first after {wait:.2f} s"

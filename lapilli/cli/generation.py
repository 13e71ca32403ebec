"""What `lapilli generate`, `chat` and `serve` share."""

import argparse
import json
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lapilli import Engine, LapilliError
from lapilli.base import settings
from lapilli.base.flags import with_flags
from lapilli.cli import common
from lapilli.generate.specs import CACHE_DTYPES
from lapilli.generate.stream import Stream
from lapilli.io.config import read_json
from lapilli.models import TextGenerator
from lapilli.models.loading import DTYPES, QUANTIZED_BITS

MODEL_HELP = "a GGUF file, a folder, or a name on the Hugging Face Hub"
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--filename", help="the GGUF file to take from the hub or the folder")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--dtype", choices=DTYPES, help="the weights' type; by default the file's")
    add("--quantize", choices=list(QUANTIZED_BITS), help="quantise the weights as they load")
    add("--context", type=int, metavar="N", help="tokens to hold; by default as many as fit")
    about = "the type of the cached keys and values; q8_0 takes half the memory of float16"
    add("--cache-dtype", choices=CACHE_DTYPES, help=about)
    add("--adapter", metavar="PATH", help="a LoRA adapter, in PEFT's form or as GGUF")


def add_options(parser: argparse.ArgumentParser, max_tokens: int, sampling_help: str) -> None:
    add_model_options(parser)
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message to begin the conversation with")
    add(
        "--max-tokens", type=int, default=max_tokens, metavar="N", help="of an answer (%(default)s)"
    )
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text")
    add("--schema", type=Path, metavar="FILE", help="a JSON schema that the answer must fit")
    common.add_engine_options(parser, several=True)
    add = parser.add_argument_group("sampling", sampling_help).add_argument
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="draw among the K likeliest; 0 means all")
    add("--top-p", type=float, metavar="P", help="draw among the likeliest that add up to P")
    add("--min-p", type=float, metavar="P", help="leave out those below P times the likeliest")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, discourages repeats")
    add("--frequency-penalty", type=float, metavar="F", help="for each time that a token has come")
    add("--presence-penalty", type=float, metavar="F", help="for each token that has come at all")
    add("--seed", type=int, help="makes the draws repeat")


@contextmanager
def errors_with_flags(arguments: argparse.Namespace) -> Iterator[None]:
    """Let the errors of the block speak of this command's options, not of Python's keywords."""
    try:
        yield
    except LapilliError as error:
        error.args = (spelled(error, arguments),)
        raise


def spelled(error: Exception, arguments: argparse.Namespace) -> str:
    return with_flags(str(error), vars(arguments).keys() - {"command", "model", "prompt"})


def open_engines(arguments: argparse.Namespace) -> list[Engine]:
    """Open each --device. Kompute builds each layer's pipelines anew, so it is not the default."""
    binding = arguments.binding if arguments.binding or settings.text("BINDING") else "direct"
    return [Engine(device, binding=binding) for device in arguments.device or [None]]


@contextmanager
def engines(arguments: argparse.Namespace) -> Iterator[list[Engine]]:
    with ExitStack() as stack:
        yield [stack.enter_context(engine) for engine in open_engines(arguments)]


def load(arguments: argparse.Namespace, engines: list[Engine]) -> TextGenerator:
    return TextGenerator.from_pretrained(arguments.model, engines, **model_options(arguments))


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    keys = ("dtype", "quantize", "filename", "context", "revision", "cache_dtype", "adapter")
    return {key: getattr(arguments, key) for key in keys}


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `generate` that the command line gives."""
    keys = ["max_tokens", "stop", "seed", "temperature", "top_k", "top_p", "min_p"]
    keys += ["repetition_penalty", "frequency_penalty", "presence_penalty"]
    given = {key: getattr(arguments, key) for key in keys if getattr(arguments, key) is not None}
    if given.get("top_k") == 0:
        given["top_k"] = sys.maxsize  # which overrules one that the model recommends
    if arguments.schema:
        given["schema"] = json.dumps(read_json(arguments.schema), ensure_ascii=False)
    return given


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

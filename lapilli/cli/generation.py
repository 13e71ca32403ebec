"""What `lapilli generate`, `chat`, `serve` and `finetune` share."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lapilli import Engine, LapilliError
from lapilli.base import settings
from lapilli.base.flags import with_flags
from lapilli.cli import common
from lapilli.cli.status import status
from lapilli.generate.specs import CACHE_DTYPES
from lapilli.io.config import read_json
from lapilli.models import TextGenerator
from lapilli.models.placement import DTYPES, QUANTIZED_BITS

MODEL_HELP = "a GGUF file, a folder, or OWNER/NAME or OWNER/NAME:Q4_K_M on the Hugging Face Hub"


def add_weight_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--filename", help="the GGUF file to take from the hub or the folder")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--dtype", choices=DTYPES, help="the weights' type; by default the file's")
    add("--quantize", choices=list(QUANTIZED_BITS), help="quantise the weights as they load")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add_weight_options(parser)
    add = parser.add_argument
    add("--context", type=int, metavar="N", help="tokens to hold; by default as many as fit")
    about = "the type of the cached keys and values; q8_0 takes half the memory of float16"
    add("--cache-dtype", choices=CACHE_DTYPES, help=about)
    add("--adapter", metavar="PATH", help="a LoRA adapter, in PEFT's form or as GGUF")
    about = "a small model with the same vocabulary, which guesses the next tokens"
    add("--draft", metavar="MODEL", help=about)
    about = "guess no tokens, from the text so far or with --draft; the answer is the same"
    add("--no-speculate", dest="speculate", action="store_false", help=about)


def add_options(parser: argparse.ArgumentParser, max_tokens: int, sampling_help: str) -> None:
    add_model_options(parser)
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message to begin the conversation with")
    add(
        "--max-tokens", type=int, default=max_tokens, metavar="N", help="of an answer (%(default)s)"
    )
    add("--encoding", help="of piped input; by default it is detected")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text")
    add("--schema", type=Path, metavar="FILE", help="a JSON schema that the answer must fit")
    about = "how much a model that reasons should do so"
    add("--reasoning-effort", choices=("none", "low", "medium", "high"), help=about)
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
    return with_flags(str(error), vars(arguments).keys() - {"command", "model", "prompt", "data"})


def open_engines(arguments: argparse.Namespace) -> list[Engine]:
    return [open_engine(device, arguments.binding) for device in arguments.device or [None]]


def open_engine(device: str | None, binding: str | None) -> Engine:
    """Kompute builds each layer's pipelines anew, so for a decoder it is not the default."""
    return Engine(device, binding=binding if binding or settings.text("BINDING") else "direct")


@contextmanager
def loaded(arguments: argparse.Namespace) -> Iterator[TextGenerator]:
    """Load the model, and close its engines when the block ends."""
    with ExitStack() as stack:
        with status(f"loading {arguments.model}", since=arguments.started):
            engines = [stack.enter_context(engine) for engine in open_engines(arguments)]
            if arguments.command == "chat":
                devices = " and ".join(engine.device.name for engine in engines)
                common.say(f"loading {arguments.model} on {devices}")
            keywords = model_options(arguments)
            model = TextGenerator.from_pretrained(arguments.model, engines, **keywords)
        yield model


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    keys = ("dtype", "quantize", "filename", "context", "revision", "cache_dtype", "adapter")
    return {key: getattr(arguments, key) for key in (*keys, "draft")}


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `generate` that the command line gives."""
    keys = ["max_tokens", "stop", "seed", "temperature", "top_k", "top_p", "min_p"]
    keys += ["repetition_penalty", "frequency_penalty", "presence_penalty", "reasoning_effort"]
    given = {key: getattr(arguments, key) for key in keys if getattr(arguments, key) is not None}
    if given.get("top_k") == 0:
        given["top_k"] = sys.maxsize  # which overrules one that the model recommends
    if not arguments.speculate:
        given["speculate"] = False
    if arguments.schema:
        given["schema"] = json.dumps(read_json(arguments.schema), ensure_ascii=False)
    return given

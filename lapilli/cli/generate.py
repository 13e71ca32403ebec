"""`lapilli generate`: a text's continuation, as it comes."""

import argparse
import os
import stat
import sys
from contextlib import suppress
from typing import Any

from lapilli import ArgumentError
from lapilli.cli import answers, common, generation
from lapilli.cli.status import status


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=generation.MODEL_HELP)
    about = "the text, which follows any piped input; - or nothing takes standard input alone"
    # With nargs="?", argparse would refuse a prompt that comes after an option.
    parser.add_argument("prompt", metavar="PROMPT", help=about).required = False
    parser.add_argument("--chat", action="store_true", help="answer it as a user's message")
    generation.add_options(parser, 256, "By default it takes the likeliest token.")


def run(arguments: argparse.Namespace) -> int:
    options = generation.options(arguments)
    prompt: Any = _prompt(arguments.prompt)
    if arguments.chat or arguments.system is not None:
        system = (
            [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        )
        prompt = [*system, {"role": "user", "content": prompt}]
    with generation.errors_with_flags(arguments), generation.loaded(arguments) as model:
        stream = model.stream(prompt, **options)
        pace = answers.show(stream, is_first=True)
        # An interpreter's rate would be mistaken for the card's.
        is_emulated = any(share.engine.device.is_emulated for share in model.distribution.shares)
        summary = f"{pace.tokens} tokens" if is_emulated else str(pace)
        cut = answers.why_cut(stream, model.context)
        common.say(f"{summary}; {cut}" if cut else summary)
    return common.FINE


def _prompt(argument: str | None) -> str:
    """Join piped input and the argument, with a blank line between them."""
    if _is_piped():
        with status("waiting for standard input to end; if there is none, add </dev/null"):
            piped = _standard_input()
    else:
        piped = _standard_input() if argument == "-" else ""
    if argument is None and not piped:
        raise ArgumentError("generate: give a PROMPT, or pipe one in")
    if argument is None or argument == "-":
        return piped
    return f"{piped}\n\n{argument}" if piped.strip() and argument else argument or piped


def _is_piped() -> bool:
    """Whether standard input is a pipe or a file, and not a terminal or the null device."""
    if not hasattr(sys.stdin, "buffer") or not sys.stdin.readable():
        return False
    with suppress(OSError):  # a stream in memory has no descriptor
        return not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
    return True


def _standard_input() -> str:
    from lapilli.io.lines import read_lines

    return "\n".join(line.text for line in read_lines(sys.stdin.buffer, "standard input", None))

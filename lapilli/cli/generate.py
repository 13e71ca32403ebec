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
    about += ", and - drops its last newline"
    # With nargs="?", argparse would refuse a prompt that comes after an option.
    parser.add_argument("prompt", metavar="PROMPT", help=about).required = False
    parser.add_argument("--chat", action="store_true", help="answer it as a user's message")
    generation.add_options(parser, 256, "By default it takes the likeliest token.")


def run(arguments: argparse.Namespace) -> int:
    options = generation.options(arguments)
    is_message = arguments.chat or arguments.system is not None
    prompt: Any = _prompt(arguments.prompt, arguments.encoding, is_message=is_message)
    if is_message:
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


def _prompt(argument: str | None, encoding: str | None, *, is_message: bool) -> str:
    """Join piped input and the argument, with a blank line between them.

    Input that is continued as it stands keeps its last newline, which changes what comes next.
    """
    if _is_piped():
        with status("waiting for standard input to end; if there is none, add </dev/null"):
            piped = _standard_input(encoding)
    else:
        piped = _standard_input(encoding) if argument == "-" else ""
    if argument is None and not piped:
        raise ArgumentError("generate: give a PROMPT, or pipe one in")
    if argument is None and not is_message:
        return piped
    piped = piped.removesuffix("\n")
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


def _standard_input(encoding: str | None) -> str:
    from lapilli.io.lines import read_lines

    lines = read_lines(
        sys.stdin.buffer, "standard input", encoding, keeps_ends=True, guesses_code_page=False
    )
    return "".join(line.text for line in lines)

"""`lapilli generate`: a text's continuation, as it comes."""

import argparse
import sys

from lapilli.cli import common, generation


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=generation.MODEL_HELP)
    parser.add_argument("prompt", metavar="PROMPT", help="the text, or - for standard input")
    parser.add_argument("--chat", action="store_true", help="answer it as a user's message")
    generation.add_options(parser, 256, "By default it takes the likeliest token.")


def run(arguments: argparse.Namespace) -> int:
    prompt, options = arguments.prompt, generation.options(arguments)
    if prompt == "-":
        from lapilli.io.lines import read_lines

        prompt = "\n".join(line.text for line in read_lines(sys.stdin.buffer, "the prompt", None))
    if arguments.chat or arguments.system is not None:
        prompt = [*generation.opening(arguments), {"role": "user", "content": prompt}]
    with generation.errors_with_flags(arguments), generation.engines(arguments) as engines:
        stream = generation.load(arguments, engines).stream(prompt, **options)
        timed = generation.Timed(stream)
        generation.show(timed)
        # An interpreter's rate would be mistaken for the card's.
        summary = (
            f"{len(stream.tokens)} tokens"
            if any(e.device.is_emulated for e in engines)
            else str(timed)
        )
        common.say(f"{summary}{'; cut at its length' * (stream.finish_reason == 'length')}")
    return common.FINE

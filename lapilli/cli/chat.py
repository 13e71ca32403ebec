"""`lapilli chat`: a conversation in the terminal."""

import argparse
import sys
from contextlib import closing, suppress

from lapilli import ArgumentError, LimitError
from lapilli.cli import common, generation
from lapilli.cli.conversation import Conversation

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def configure(parser: argparse.ArgumentParser) -> None:
    about = f"{generation.MODEL_HELP}; by default {DEFAULT_MODEL}"
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=about)
    generation.add_options(parser, 1024, "By default as the model's files recommend.")


def run(arguments: argparse.Namespace) -> int:
    options, interactive = generation.options(arguments), sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):  # Windows's console edits lines by itself
            import readline  # noqa: F401
    with generation.errors_with_flags(arguments), generation.engines(arguments) as engines:
        devices = " and ".join(engine.device.name for engine in engines)
        common.say(f"loading {arguments.model} on {devices}")
        model = generation.load(arguments, engines)
        opening = generation.opening(arguments)
        options = model.generation_config.recommended(options)
        # This refuses now what it would later, such as a model with no chat template.
        model.request([*opening, {"role": "user", "content": ""}], **options)
        conversation = Conversation(model, opening, options, common.say)
        common.say("Ctrl-C stops an answer, and Ctrl-D ends the conversation.")
        while (text := _next_line(interactive)) is not None:
            try:
                with closing(conversation.answer(text)) as pieces:
                    generation.show(pieces)
                if conversation.was_cut:
                    common.say("(cut at --max-tokens, or at the end of the context)")
            except KeyboardInterrupt:
                common.say("(stopped)")
            except (ArgumentError, LimitError) as error:
                common.say(f"lapilli: error: {generation.spelled(error, arguments)}")
    return common.FINE


def _next_line(interactive: bool) -> str | None:
    try:
        while not (text := input("> " if interactive else "").strip()):
            pass
    except EOFError:
        return None
    return text

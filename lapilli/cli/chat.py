"""`lapilli chat`: a conversation in the terminal."""

import argparse
import re
from typing import Any

from lapilli import ArgumentError, LimitError, UnsupportedError
from lapilli.cli import answers, common, editor, generation
from lapilli.cli.conversation import Conversation

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COMMANDS = {
    "/clear": "forget the conversation, but not the system message",
    "/system": "set the system message to the text that follows; alone, show it; `none` removes it",
    "/think": "turn reasoning on or off, or set its effort: on, off, low, medium or high",
    "/retry": "answer the last message again",
    "/help": "show this",
    "/exit": "end the conversation, as Ctrl-D does",
}
_KEYS = (
    "Ctrl-C stops an answer. Alt-Enter begins a new line, and a pasted block is one message.\n"
    "Up and Ctrl-R find earlier messages. To send a command as a message, put a space first."
)
_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)
_OTHER_NAMES = {"/?": "/help", "/quit": "/exit", "/bye": "/exit"}
_EFFORTS = {"on": "medium", "off": "none", "low": "low", "medium": "medium", "high": "high"}
_RETRY_TEMPERATURE = 0.7


def configure(parser: argparse.ArgumentParser) -> None:
    about = f"{generation.MODEL_HELP}; by default {DEFAULT_MODEL}"
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=about)
    generation.add_options(parser, 4096, "By default as the model's files recommend.")
    parser.add_argument("--no-history", action="store_true", help="store no messages on disk")


def run(arguments: argparse.Namespace) -> int:
    options = generation.options(arguments)
    with generation.errors_with_flags(arguments), generation.loaded(arguments) as model:
        options = model.generation_config.recommended(options)
        conversation = Conversation(model, arguments.system, options, common.say)
        conversation.empty_prompt()  # it refuses now what it would later, such as no chat template
        chat = _Chat(conversation)
        common.say("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D ends the chat.")
        keeps_history, encoding = not arguments.no_history, arguments.encoding
        for text in editor.messages(_COMMANDS, keeps_history=keeps_history, encoding=encoding):
            if _command(text) == ("/exit", ""):
                break
            try:
                chat.take(text)
            except KeyboardInterrupt:
                common.say("(stopped)")
            except (ArgumentError, LimitError, UnsupportedError) as error:
                common.say(f"lapilli: error: {generation.spelled(error, arguments)}")
    return common.FINE


def _command(text: str) -> tuple[str, str] | None:
    """Return a command's name and the rest, or None for a message such as "/tmp is full"."""
    if not (match := _COMMAND.fullmatch(text)):
        return None
    name, rest = match[1].lower(), match[2] or ""
    name = _OTHER_NAMES.get(name, name)
    return (name, rest) if name in _COMMANDS or not rest else None


class _Chat:
    """What each message and command does to a conversation."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._answers = 0
        self._has_kernels = False  # an answer that was stopped early may not have built them

    def take(self, text: str) -> None:
        match _command(text):
            case None:
                self._answer(text.removeprefix(" ") if text.startswith(" /") else text)
            case ("/clear", ""):
                self._conversation.turns = []
                common.say("(the conversation is forgotten)")
            case ("/system", message):
                self._set_system(message)
            case ("/think", effort):
                self._set_effort(effort)
            case ("/retry", ""):
                self._retry()
            case ("/help", _):
                lines = [f"{name:8} {meaning}" for name, meaning in _COMMANDS.items()]
                common.say("\n".join([*lines, _KEYS]))
            case (name, _):
                problem = "takes nothing after it" if name in _COMMANDS else "is no command"
                raise ArgumentError(f"{name} {problem}; see /help, or put a space before a message")

    def _answer(self, text: str, **changes: Any) -> None:
        with self._conversation.answering(text, **changes) as stream:
            self._answers += 1
            try:
                answers.show(stream, is_first=not self._has_kernels)
            finally:
                self._has_kernels |= bool(stream.tokens)
        if cut := answers.why_cut(stream, self._conversation.model.context):
            common.say(f"({cut})")

    def _retry(self) -> None:
        """Draw anew, unless the user asked for the likeliest tokens."""
        turns, options = self._conversation.turns, self._conversation.options
        if not turns:
            raise ArgumentError("there is no message to answer again")
        changes = {"temperature": options.get("temperature", _RETRY_TEMPERATURE)}
        if "seed" in options:
            changes["seed"] = options["seed"] ^ self._answers
        self._answer(turns[-2]["content"], again=True, **changes)

    def _set_system(self, message: str) -> None:
        conversation = self._conversation
        if not message:
            common.say(conversation.system or "(there is no system message)")
            return
        old, conversation.system = conversation.system, None if message == "none" else message
        try:
            conversation.empty_prompt()
        except BaseException:
            conversation.system = old
            raise
        common.say(f"(the system message is {'set' if conversation.system else 'removed'})")

    def _set_effort(self, word: str) -> None:
        prompt = self._conversation.empty_prompt
        without = prompt(reasoning_effort="none")
        if without == prompt(reasoning_effort="high"):
            raise UnsupportedError("this model's chat template has no setting for reasoning")
        word = word or ("on" if prompt() == without else "off")
        if word not in _EFFORTS:
            raise ArgumentError(f"/think takes {', '.join(_EFFORTS)} or nothing, not {word!r:.40}")
        self._conversation.options["reasoning_effort"] = _EFFORTS[word]
        common.say(f"(reasoning is {word})")

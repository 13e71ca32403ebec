"""Chat templates. They come with a model's files, so they run in Jinja's sandbox."""

import functools
import json
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from lapilli.base.errors import ArgumentError, FormatError, LapilliError, LimitError
from lapilli.base.extras import needs
from lapilli.generate.text.vocabulary import LITERAL, any_of

Messages = Sequence[Mapping[str, Any]]
MOST_SECONDS = 5.0  # of processor time, for one run of a template
# Templates know an earlier answer's reasoning by one of these keys, or another.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ESCAPED_LITERAL = ascii(LITERAL)[1:-1]  # as JSON and `repr` write it


class ChatTemplate:
    """A model's template, with the variables and functions that transformers gives it."""

    def __init__(self, origin: str, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source, self._origin, self._named_tokens = source, origin, named_tokens

    def render(self, messages: Messages, most_characters: int) -> str:
        """Return the conversation's text, up to where the assistant's answer begins."""
        variables = {"tools": None, "documents": None, "add_generation_prompt": True}
        pieces, length, deadline = [], 0, time.thread_time() + MOST_SECONDS
        try:
            for piece in _compiled(self.source).generate(
                self._named_tokens, messages=list(map(_normalised, messages)), **variables
            ):
                pieces.append(piece)
                length += len(piece)
                if length > most_characters:
                    break  # the caller refuses a text of this length
                if time.thread_time() > deadline:
                    raise LimitError(
                        f"the chat template took over {MOST_SECONDS:g} seconds for these "
                        f"{len(messages)} messages"
                    )
        except (LapilliError, TimeoutError):  # the second may come from a signal's handler
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise FormatError(f"{self._origin}: its chat template failed: {error}") from None
        return "".join(pieces)


class ControlGuard:
    """Keeps the text of messages from becoming control tokens.

    It is not enough to look for their names in the messages: a template may join two texts, or
    cut something out of one, and so put a name together. The template therefore runs a second time,
    with a mark after each character of a message that could begin a name. The control tokens that
    are left then are the template's own.
    """

    def __init__(self, names: Collection[str]) -> None:
        whole, initials = any_of(names), any_of(name[0] for name in names)
        self._name, self._initial = re.compile(whole), re.compile(initials)
        self._unmarked_name = re.compile(f"{whole}(?!{LITERAL})")
        # A mark before a backslash keeps a message's own "\\udc00" from passing for an escaped one.
        self._initial_of_name = re.compile(rf"(?={whole}|{initials}\\).", re.DOTALL)
        self._escaped = re.compile(f"({initials}){re.escape(_ESCAPED_LITERAL)}")

    def render(self, render: Callable[[Messages], str], messages: Messages) -> str:
        """Return `render(messages)`, with `LITERAL` in each name that came from a message."""
        plain = render(messages)
        all_marked = self._marked(messages, self._initial)
        if all_marked == list(messages):
            return plain
        safest = render(all_marked)
        own = self._unmarked_name.findall(safest)
        # A mark can hide a tag such as </think> from the template, so fewer marks are better.
        if self._unmarked_name.findall(plain) == own:
            return plain
        lighter = render(self._marked(messages, self._initial_of_name))
        return self._tidied(lighter if self._unmarked_name.findall(lighter) == own else safest)

    def _marked(self, messages: Messages, initial: re.Pattern[str]) -> list[dict[str, Any]]:
        def mark(value: Any) -> Any:
            if isinstance(value, str):
                return initial.sub(rf"\g<0>{LITERAL}", value)
            if isinstance(value, Mapping):
                return {mark_key(key): mark(item) for key, item in value.items()}
            return list(map(mark, value)) if isinstance(value, list | tuple) else value

        def mark_key(key: Any) -> Any:
            """A template looks up plain words, which must stay as they are."""
            return key if isinstance(key, str) and key.isidentifier() else mark(key)

        return [mark(message) | {"role": mark_key(message["role"])} for message in messages]

    def _tidied(self, text: str) -> str:
        """Drop the marks outside control tokens' names, where they would hide other tokens."""
        first, *later = self._escaped.sub(rf"\1{LITERAL}", text).split(LITERAL)
        plain, place, pieces = "".join([first, *later]), len(first), [first]
        for piece in later:
            pieces += [LITERAL, piece] if self._name.match(plain, place - 1) else [piece]
            place += len(piece)
        return "".join(pieces)


def _normalised(message: Mapping[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in fields:
            return {"thinking": fields[key], **fields, "reasoning_content": fields[key]}
    return fields


def _raise_exception(message: str) -> NoReturn:
    raise ArgumentError(f"the model's chat template refuses this conversation: {message}")


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    with needs("models"):
        from jinja2 import exceptions, ext, nodes, sandbox, utils

    class GenerationTag(ext.Extension):
        """`{% generation %}` marks the assistant's part for training. It changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=line)

    class Namespace(utils.Namespace):
        """Python code outside the sandbox would believe an attribute such as `__html__`."""

        def __setitem__(self, name: str, value: Any) -> None:
            if str(name).startswith("_"):
                raise exceptions.SecurityError(f"the attribute {name!r} of a namespace is unsafe")
            utils.Namespace.__setitem__(self, name, value)

    def namespace(*arguments: Any, **keywords: Any) -> Namespace:
        made = Namespace()
        for name, value in dict(*arguments, **keywords).items():
            made[name] = value
        return made

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    functions = {
        "namespace": namespace,
        "raise_exception": _raise_exception,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    return environment.from_string(source, functions)

"""Chat templates. They come with a model's files, so they run in Jinja's sandbox."""

import functools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import date, datetime
from typing import Any, NoReturn

from lapilli.base.errors import ArgumentError, FormatError, LapilliError, LimitError
from lapilli.base.extras import needs

Messages = Sequence[Mapping[str, Any]]
MOST_SECONDS = 5.0  # of processor time, for one run of a template
_FIXED_DAY = ContextVar[date | None]("fixed_day", default=None)


@contextmanager
def fixed_day(day: date) -> Iterator[None]:
    """Within the block, a template that writes the date or the time sees the start of this day."""
    token = _FIXED_DAY.set(day)
    try:
        yield
    finally:
        _FIXED_DAY.reset(token)


class ChatTemplate:
    """A model's template, with the variables and functions that transformers gives it.

    Some models have a second template, `tool_use`, for a conversation with tools.
    """

    def __init__(
        self, origin: str, source: str, named_tokens: Mapping[str, str], tool_use: str = ""
    ) -> None:
        self.origin, self._named_tokens = origin, named_tokens
        self.source = source + tool_use  # for finding out which markers the model knows
        self._default, self._tool_use = source, tool_use or source

    def render(
        self, messages: Messages, most_characters: int, variables: Mapping[str, Any] | None = None
    ) -> str:
        """Return the conversation's text, up to where the assistant's answer begins."""
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        variables = {**self._named_tokens, **defaults, **(variables or {}), "messages": messages}
        source = self._tool_use if variables["tools"] else self._default
        pieces, length, deadline = [], 0, time.thread_time() + MOST_SECONDS
        try:
            for piece in _compiled(source).generate(variables):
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
            raise FormatError(f"{self.origin}: its chat template failed: {error}") from None
        return "".join(pieces)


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
        "strftime_now": lambda form: (_FIXED_DAY.get() or datetime.now()).strftime(form),
    }
    return environment.from_string(source, functions)

"""`ControlGuard`: keeps the text of messages and tools from becoming control tokens."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from lapilli.generate.text.conversation import Conversation
from lapilli.generate.text.formats.base import Message
from lapilli.generate.text.vocabulary import LITERAL, any_of

_ESCAPED_LITERAL = ascii(LITERAL)[1:-1]  # as JSON and `repr` write it
_RESULT_ROLES = ("tool", "ipython", "function", "tool_response")


class ControlGuard:
    """`controls` may come from no text. `tags`, such as <tool_call>, may come from a person's or
    the model's own text, but not from data: tools, their arguments and their results.

    It is not enough to look for their names in the messages: a template may join two texts, or
    cut something out of one, and so put a name together. The template therefore runs a second time,
    with a mark after each character of a message that could begin a name. The control tokens that
    are left then are the template's own.
    """

    def __init__(self, controls: Collection[str], tags: Collection[str] = ()) -> None:
        names = [*controls, *tags]
        whole, initials = any_of(names), any_of(name[0] for name in names)
        self._name = re.compile(whole)
        self._unmarked_name = re.compile(f"{whole}(?!{LITERAL})")
        self._initial, self._no_tag = initials, f"(?!(?!{any_of(controls)}){any_of(tags)})"
        # A mark before a backslash keeps a message's own "\\udc00" from passing for an escaped one.
        self._initial_of_name = rf"(?s:(?={whole}|{initials}\\).)"
        self._escaped = re.compile(f"({initials}){re.escape(_ESCAPED_LITERAL)}")

    def render(self, render: Callable[[Conversation], str], conversation: Conversation) -> str:
        """Return the conversation's text, with `LITERAL` in each name that is to stay text."""
        plain = render(conversation)
        all_marked = self._marked(conversation, self._initial)
        if all_marked == conversation:
            return plain
        safest = render(all_marked)
        own = self._unmarked_name.findall(safest)
        # A mark can hide a tag such as </think> from the template, so fewer marks are better.
        if self._unmarked_name.findall(plain) == own:
            return plain
        lighter = render(self._marked(conversation, self._initial_of_name))
        return self._tidied(lighter if self._unmarked_name.findall(lighter) == own else safest)

    def _marked(self, conversation: Conversation, initial: str) -> Conversation:
        in_data, in_prose = re.compile(initial), re.compile(self._no_tag + initial)

        def marked_message(message: Message) -> Message:
            pattern = in_data if message["role"] in _RESULT_ROLES else in_prose
            marked: Message = _mark(message, pattern)
            if "tool_calls" in message:
                marked["tool_calls"] = _mark(message["tool_calls"], in_data)
            return marked | {"role": _mark_key(message["role"], in_data)}

        return conversation._replace(
            messages=list(map(marked_message, conversation.messages)),
            tools=_mark(conversation.tools, in_data),
            variables=_mark(conversation.variables, in_data),
        )

    def _tidied(self, text: str) -> str:
        """Drop the marks outside control tokens' names, where they would hide other tokens."""
        first, *later = self._escaped.sub(rf"\1{LITERAL}", text).split(LITERAL)
        plain, place, pieces = "".join([first, *later]), len(first), [first]
        for piece in later:
            pieces += [LITERAL, piece] if self._name.match(plain, place - 1) else [piece]
            place += len(piece)
        return "".join(pieces)


def _mark(value: Any, initial: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return initial.sub(rf"\g<0>{LITERAL}", value)
    if isinstance(value, Mapping):
        return {_mark_key(key, initial): _mark(item, initial) for key, item in value.items()}
    return [_mark(item, initial) for item in value] if isinstance(value, list | tuple) else value


def _mark_key(key: Any, initial: re.Pattern[str]) -> Any:
    """A template looks up plain words, which must stay as they are."""
    return key if isinstance(key, str) and key.isidentifier() else _mark(key, initial)

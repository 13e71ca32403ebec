"""`Reader`: a cursor in a text that is still being written.

A parser is a generator function, which reads as if it had the whole text. Each of the reader's
methods yields until enough has come to decide, so no result depends on how the text was cut.
"""

import json
import re
from collections.abc import Callable, Collection, Generator
from typing import Any, TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
_NOT_SPACE = re.compile(r"\S")
_STRUCTURE = re.compile(r"""["'()\[\]{},<]""")
_STRING_ENDS = {quote: re.compile(rf"[{quote}\\]") for quote in "\"'"}


class MalformedError(ValueError):
    """What the model wrote is not in its format."""


class Reader:
    """The names in `special` count as markers only where they came as tokens of their own."""

    def __init__(self, special: Collection[str] = ()) -> None:
        self.text, self.position, self.ended = "", 0, False
        self.is_stopped = False  # whether it was a stop string that ended the text
        self.special = special
        self._tokens: dict[int, int] = {}  # where each special token starts and ends

    def append(self, text: str, *, is_special: bool = False) -> None:
        if is_special:
            self._tokens[len(self.text)] = len(self.text) + len(text)
        self.text += text

    def shown(self, start: int, end: int) -> str:
        """Return a part of the text, without its special tokens."""
        pieces, place = [], start
        for token_start in filter(self._tokens.__contains__, range(start, end)):
            pieces.append(self.text[place:token_start])
            place = self._tokens[token_start]
        return "".join([*pieces, self.text[place:end]])

    def give_up(self, start: int) -> str:
        """Return the text that a parser has passed since `start`, up to the end of a token.

        What a stop string broke off is dropped, as is what `max_tokens` cuts.
        """
        if self.is_stopped:
            self.position = len(self.text)
            return ""
        ends = (end for place, end in self._tokens.items() if place < self.position < end)
        self.position = next(ends, min(self.position, len(self.text)))
        return self.shown(start, self.position)

    def accept(self, *markers: str) -> Reading[str]:
        """Pass the first of the markers that comes next, and return it, or else ""."""
        for marker in filter(None, markers):
            while self._may_become(marker, self.position):
                yield
            if self._is_at(marker, self.position):
                self.position += len(marker)
                return marker
        return ""

    def accept_after_space(self, *markers: str) -> Reading[str]:
        """Do as `accept` does. Whitespace may come first, and is passed only with a marker."""
        start = self.position
        yield from self.peek()
        marker = yield from self.accept(*markers)
        if not marker:
            self.position = start
        return marker

    def expect(self, *markers: str) -> Reading[str]:
        if not (marker := (yield from self.accept_after_space(*markers))):
            raise MalformedError
        return marker

    def peek(self) -> Reading[str]:
        """Pass any whitespace, and return the next character, or "" at the end."""
        return (yield from self._seek(_NOT_SPACE))

    def until(
        self, *markers: str, sink: Callable[[str], None] | None = None
    ) -> Reading[tuple[str, str]]:
        """Pass the next of the markers. Return the text before it, and it, or "" at the end.

        `sink` gets that text as soon as it is certain, without special tokens.
        """
        markers = tuple(filter(None, markers))
        initials = re.compile("|".join(re.escape(marker[0]) for marker in markers) or "(?!)")
        start = self.position
        while True:
            match = initials.search(self.text, self.position)
            self._advance(match.start() if match else len(self.text), sink)
            end = self.position
            if match is None and not self.ended:
                yield
            elif (marker := (yield from self.accept(*markers))) or match is None:
                return self.text[start:end], marker
            else:
                self._advance(self._tokens.get(end, end + 1), sink)

    def literal(self) -> Reading[str]:
        """Pass a value in JSON's or Python's notation, and return its source, still unchecked."""
        yield from self.peek()
        start, depth = self.position, 0
        while True:
            character = yield from self._seek(_STRUCTURE)
            if character in ("", "<"):
                raise MalformedError
            if character in ",)]}" and depth == 0:  # the end of a number or a word
                break
            self.position += 1
            if character in _STRING_ENDS:
                yield from self._rest_of_string(character)
            depth += (character in "([{") - (character in ")]}")
            if depth == 0:
                break
        return self.text[start : self.position]

    def json(self) -> Reading[Any]:
        """Pass a JSON object or array, and return it. Its strings may hold unescaped newlines."""
        if (yield from self.peek()) not in ("{", "["):
            raise MalformedError
        return json.loads((yield from self.literal()), strict=False)

    def _rest_of_string(self, quote: str) -> Reading[None]:
        while (character := (yield from self._seek(_STRING_ENDS[quote]))) == "\\":
            self.position += 2
        if not character:
            raise MalformedError
        self.position += 1

    def _seek(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Go to the next character that matches, and return it, or "" at the end."""
        while not (match := pattern.search(self.text, self.position)):
            self.position = max(self.position, len(self.text))
            if self.ended:
                return ""
            yield
        self.position = match.start()
        return match[0]

    def _advance(self, end: int, sink: Callable[[str], None] | None) -> None:
        if sink and end > self.position:
            sink(self.shown(self.position, end))
        self.position = end

    def _is_at(self, marker: str, place: int) -> bool:
        is_genuine = marker not in self.special or place in self._tokens
        return is_genuine and self.text.startswith(marker, place)

    def _may_become(self, marker: str, place: int) -> bool:
        rest = self.text[place : place + len(marker)]
        if self.ended or rest == marker or (rest and marker in self.special):
            return False
        return marker.startswith(rest)

"""`TextStream`: one sequence's new tokens, the text that they make, and where it ends."""

import codecs
import re
from collections.abc import Sequence
from typing import Any

from lapilli.base.errors import ArgumentError
from lapilli.generate.text.answer import Delta
from lapilli.generate.text.parser import AnswerFormat, AnswerParser
from lapilli.generate.text.schemas import Constraint
from lapilli.generate.text.tokenizer import Tokenizer

# A special token has no text in the answer. Where a stop string or a parser needs it, a lone
# surrogate stands for it, both in the stop strings and in the text that is searched.
_SURROGATE = re.compile("([\ud800-\udfff])")
_FIRST_SURROGATE, _SURROGATES = 0xD800, 2048


def stop_strings(stop: Any) -> tuple[str, ...]:
    """Check the argument `stop`, which is None, a text or several."""
    strings = [stop] if isinstance(stop, str) else stop or []
    if not isinstance(strings, list | tuple) or not all(
        isinstance(string, str) and string and not _SURROGATE.search(string) for string in strings
    ):
        raise ArgumentError(f"stop must be texts, none of them empty, not {stop!r:.80}")
    return tuple(strings)


class TextStream:
    """Turns each new token into what it adds to the answer, and says when the answer ends."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        max_tokens: int,
        stop: Sequence[str] = (),
        constraint: Constraint | None = None,
        answer_format: AnswerFormat | None = None,
    ) -> None:
        self.prompt, self.max_tokens, self.constraint = prompt, max_tokens, constraint
        self.tokens: list[int] = []  # without an end token
        self.finish_reason: str | None = None if max_tokens else "length"
        self.stop_string: str | None = None  # the one that ended the answer
        self.is_reasoning = False  # whether the last token was reasoning, or one of its markers
        self._tokenizer = tokenizer
        self._parser = AnswerParser(answer_format) if answer_format else None
        self._given, self._respelled = stop, list(stop)
        self._stop = {string: string for string in stop}  # by each of its spellings
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        # SentencePiece puts a space before a text, which is not part of it.
        self._strips_space = tokenizer.strips_space and tokenizer.special_tokens.issuperset(prompt)
        self._placeholders: dict[str, str] = {}  # by the name of a special token
        self._pieces: list[str] = []
        self._withheld = ""  # the end of the text, while it may yet begin a stop string

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def take(self, token: int) -> Delta:
        """Return what this token makes certain: whole characters, and no marker or stop string."""
        new_text = ""
        if token in self._tokenizer.end_tokens:
            self.finish_reason = "stop"
        else:
            self.tokens.append(token)
            new_text = self._text_of(token)
            if self.constraint is not None and self.constraint.take(token):
                self.finish_reason = "stop"
            elif len(self.tokens) >= self.max_tokens:
                self.finish_reason = "length"
        if self.finish_reason:
            new_text += self._utf8.decode(b"", final=True)
        released = self._release(self._withheld + new_text)
        if self._parser:
            delta = self._parse(self._parser, released)
        else:
            delta = Delta(text=_SURROGATE.sub("", released))
        self._pieces.append(delta.text)
        return delta

    def _parse(self, parser: AnswerParser, text: str) -> Delta:
        answer, was_reasoning = parser.answer, parser.answer.is_reasoning
        for piece in filter(None, _SURROGATE.split(text)):
            if _SURROGATE.match(piece):
                name = list(self._placeholders)[ord(piece) - _FIRST_SURROGATE]
                parser.feed(name, is_special=True)
            else:
                parser.feed(piece)
        self.is_reasoning = was_reasoning or answer.is_reasoning
        if answer.is_complete:
            self.finish_reason = "stop"
        if self.finish_reason:
            is_stopped = self.stop_string is not None
            is_cut = self.finish_reason == "length" or (is_stopped and answer.is_reasoning)
            parser.finish(is_cut=is_cut, is_stopped=is_stopped)
        if self.finish_reason == "stop" and answer.call_count:
            self.finish_reason = "tool_calls"
        return answer.take_delta()

    def _text_of(self, token: int) -> str:
        piece = self._tokenizer.token_bytes(token)
        if token in self._tokenizer.special_tokens:
            return self._placeholder(piece.decode())
        if self._strips_space and piece:
            piece, self._strips_space = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)

    def _placeholder(self, name: str) -> str:
        """Return what stands for a special token in the search for stop strings.

        A stop string such as "\\n<|im_start|>" gains its second spelling only now. The text before
        the token has been withheld all the same, as the start of the first spelling.
        """
        is_needed = self._parser is not None or any(name in string for string in self._respelled)
        if is_needed and name not in self._placeholders and len(self._placeholders) < _SURROGATES:
            placeholder = self._placeholders[name] = chr(_FIRST_SURROGATE + len(self._placeholders))
            self._respelled = [string.replace(name, placeholder) for string in self._respelled]
            self._stop |= zip(self._respelled, self._given, strict=True)
        return self._placeholders.get(name, "")

    def _release(self, text: str) -> str:
        if places := [(text.index(string), string) for string in self._stop if string in text]:
            place, string = min(places)
            self.finish_reason, self.stop_string = "stop", self._stop[string]
            return text[:place]
        cut = len(text)
        if not self.finish_reason:
            starts = (start for start in range(cut) if self._may_begin_stop(text[start:]))
            cut = next(starts, cut)
        self._withheld = text[cut:]
        return text[:cut]

    def _may_begin_stop(self, tail: str) -> bool:
        return any(string.startswith(tail) for string in self._stop)

"""One sequence's new tokens, and the text that they have made so far."""

from collections.abc import Sequence
from dataclasses import dataclass

from lapilli.models.generation.schemas import Constraint
from lapilli.models.generation.vocabulary import Vocabulary

_CONTEXT = 4  # tokens before a new one, since a decoder drops the space that starts a text
_BROKEN = "\ufffd"


@dataclass(frozen=True)
class Generation:
    """`tokens` are the new ones, without an end token. `finish_reason` is "stop" or "length"."""

    text: str
    tokens: list[int]
    finish_reason: str


class Answer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: list[int],
        most: int,
        stop: Sequence[str],
        constraint: Constraint | None,
    ) -> None:
        self.prompt, self.constraint = prompt, constraint
        self.tokens: list[int] = []
        self.finish_reason = None if most else "length"
        self._vocabulary, self.most, self._stop = vocabulary, most, stop
        self._known = prompt[-_CONTEXT:]
        while vocabulary.decode(self._known).startswith(_BROKEN):
            del self._known[0]
        self._undecoded: list[int] = []
        self._pieces: list[str] = []
        self._withheld = ""  # it may yet turn out to begin a stop string

    def take(self, token: int) -> str:
        """The text that this token makes certain."""
        if token in self._vocabulary.ends:
            self.finish_reason = "stop"
        else:
            self.tokens.append(token)
            self._undecoded.append(token)
            if self.constraint and self.constraint.take(token):
                self.finish_reason = "stop"
            elif len(self.tokens) >= self.most:
                self.finish_reason = "length"
        self._pieces.append(self._released(self._withheld + self._decoded()))
        return self._pieces[-1]

    def result(self) -> Generation:
        assert self.finish_reason is not None
        return Generation("".join(self._pieces), self.tokens, self.finish_reason)

    def _decoded(self) -> str:
        """Nothing while a character still lacks some of its bytes."""
        decode = self._vocabulary.decode
        old, new = decode(self._known), decode(self._known + self._undecoded)
        if new.endswith(_BROKEN) and len(self._undecoded) < 4 * _CONTEXT and not self.finish_reason:
            return ""
        # Broken bytes can spoil the whole ones before them, which have been given already.
        piece = new[len(old) :] if new.startswith(old) else decode(self._undecoded)
        self._known, self._undecoded = self._undecoded if piece else self._known, []
        return piece

    def _released(self, text: str) -> str:
        stops = [text.index(stop) for stop in self._stop if stop in text]
        if stops:
            self.finish_reason = "stop"
            return text[: min(stops)]
        starts = range(0 if self.finish_reason else len(text))
        cut = next(
            (i for i in starts if any(s.startswith(text[i:]) for s in self._stop)), len(text)
        )
        self._withheld = text[cut:]
        return text[:cut]

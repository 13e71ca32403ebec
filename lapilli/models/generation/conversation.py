"""A conversation that keeps its turns, for as long as the context holds them."""

import warnings
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import lapilli as lp
from lapilli.models.generation.generator import TextGenerator


class Conversation:
    def __init__(
        self, model: TextGenerator, opening: Sequence[Mapping[str, str]], options: Mapping[str, Any]
    ) -> None:
        self._model, self._opening, self._options = model, list(opening), options
        self._turns: list[Mapping[str, str]] = []

    def answer(self, text: str) -> Generator[str, None, None]:
        """The answer's pieces. As much of it as was given stays in the conversation."""
        turns = [*self._turns, {"role": "user", "content": text}]
        room = min(self._options["max_tokens"], self._model.context // 4)
        while len(turns) > 1 and not self._fits(turns, room):
            del turns[:2]
        stream, pieces = self._model.stream(self._opening + turns, **self._options), []
        if len(turns) <= len(self._turns):
            warnings.warn("the context is full, so the oldest turns are forgotten", stacklevel=1)
        try:
            for piece in stream:
                pieces.append(piece)
                yield piece
        finally:
            self._turns = [*turns, {"role": "assistant", "content": "".join(pieces)}]

    def _fits(self, turns: list[Mapping[str, str]], room: int) -> bool:
        try:
            return (
                len(self._model.stream(self._opening + turns).prompt) + room <= self._model.context
            )
        except lp.LimitError:
            return False

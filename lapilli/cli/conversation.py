"""A conversation that keeps its turns for as long as the context holds them."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import lapilli as lp
from lapilli.models import TextGenerator

Message = Mapping[str, str]


class Conversation:
    """`opening` stays at its start, `options` are `generate`'s, and `say` tells the user."""

    def __init__(
        self,
        model: TextGenerator,
        opening: Sequence[Message],
        options: Mapping[str, Any],
        say: Callable[[str], None],
    ) -> None:
        self._model, self._opening, self._options, self._say = model, list(opening), options, say
        self._turns: list[Message] = []
        self.was_cut = False  # whether the last answer ran out of tokens

    def answer(self, text: str) -> Generator[str, None, None]:
        """Yield the answer's pieces. As much of it as was given stays in the conversation."""
        turns = [*self._turns, {"role": "user", "content": text}]
        while len(turns) > 1 and not self._leaves_room(turns):
            del turns[:2]
        pieces = []
        with closing(self._model.stream(self._opening + turns, **self._options)) as stream:
            if len(turns) <= len(self._turns):
                self._say(
                    "lapilli: warning: the context is full, so the oldest turns are forgotten"
                )
            try:
                for piece in stream:
                    pieces.append(piece)
                    yield piece
            finally:
                self._turns = [*turns, {"role": "assistant", "content": "".join(pieces)}]
                self.was_cut = stream.finish_reason == "length"

    def _leaves_room(self, turns: list[Message]) -> bool:
        context = self._model.context
        room: int = min(self._options["max_tokens"], context // 4)
        try:
            prompt = self._model.tokenizer.encode_chat(self._opening + turns, context)
        except lp.LimitError:
            return False
        return len(prompt) + room <= context

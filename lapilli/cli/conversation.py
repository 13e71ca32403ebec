"""A conversation that keeps its turns for as long as the context holds them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import lapilli as lp
from lapilli.generate.stream import Stream
from lapilli.models import TextGenerator

Message = Mapping[str, Any]


class Conversation:
    """`options` are `generate`'s keywords, and `say` tells the user something."""

    def __init__(
        self,
        model: TextGenerator,
        system: str | None,
        options: Mapping[str, Any],
        say: Callable[[str], None],
    ) -> None:
        self.model, self.system, self.options = model, system, dict(options)
        self.turns: list[Message] = []  # the user's and the model's, in turn
        self._say = say

    def empty_prompt(self, **changes: Any) -> list[int]:
        """Return the prompt for an empty message. It raises what any message would."""
        messages = self._with_system([{"role": "user", "content": ""}])
        return self.model.request(messages, **self.options | changes).prompt

    @contextmanager
    def answering(self, text: str, *, again: bool = False, **changes: Any) -> Iterator[Stream]:
        """Give the stream of an answer. As much of it as is read stays in the conversation.

        With `again`, the message and its answer take the place of the last ones.
        """
        earlier = self.turns[:-2] if again else self.turns
        turns = [*earlier, {"role": "user", "content": text}]
        while len(turns) > 1 and not self._leaves_room(turns):
            del turns[:2]
        stream = self.model.stream(self._with_system(turns), **self.options | changes)
        if len(turns) <= len(earlier):
            self._say("lapilli: warning: the context is full, so the oldest turns are forgotten")
        with closing(stream):
            try:
                yield stream
            finally:
                self.turns = [*turns, stream.message]

    def _with_system(self, turns: list[Message]) -> list[Message]:
        return (
            turns if self.system is None else [{"role": "system", "content": self.system}, *turns]
        )

    def _leaves_room(self, turns: list[Message]) -> bool:
        context = self.model.context
        room: int = min(self.options["max_tokens"], context // 4)
        try:
            prompt = self.model.request(self._with_system(turns), **self.options).prompt
        except lp.LimitError:
            return False
        return len(prompt) + room <= context

"""Sequences that share each step of generation, and join and leave between steps."""

from collections.abc import Iterator

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.base.integers import power_of_two
from lapilli.models.generation.choosing import Chooser, Chosen, Wish
from lapilli.models.generation.decoder import Cache, Decoder
from lapilli.models.generation.session import Session, shared_start


class Batch:
    """`members` fill the cache's first rows, so a step costs only what they need.

    A prompt is read in a session of its own, and then copied to its row. So one set of programs
    reads every prompt, and the members can take steps between its chunks.
    """

    def __init__(self, decoder: Decoder, reader: Session, rows: int, dtype: str) -> None:
        engine, a = decoder.engine, decoder.architecture
        self.members: list[Wish] = []
        self._decoder, self._reader = decoder, reader
        self._cache = Cache(engine, a, rows, reader.capacity, dtype)
        self._held: list[list[int]] = [[] for _ in range(rows)]  # also after a member has left
        self._choosers = [Chooser(engine, reader.capacity, a.vocabulary) for _ in range(rows)]

    @property
    def has_room(self) -> bool:
        return len(self.members) < len(self._held)

    def joining(self, wish: Wish) -> Iterator[None]:
        """Pauses between the prompt's chunks. One sequence at a time may be joining."""
        reader, known = self._reader, wish.answer.prompt[:-1]
        shared = [len(shared_start(held, known)) for held in (*reader.held, *self._held)]
        if best := shared.index(max(shared)):  # an earlier turn of its conversation
            reader.held = [[]]
            self._copy(self._cache, best - 1, reader.cache, 0, shared[best])
            reader.held = [known[: shared[best]]]
        yield from reader.reading([known])
        row = len(self.members)
        self._held[row] = []
        self._copy(reader.cache, 0, self._cache, row, len(known))
        self._held[row] = known.copy()
        self._choosers[row].start(wish)
        self.members.append(wish)

    def leave(self, wish: Wish) -> None:
        """The last member moves to its row."""
        row, last = self.members.index(wish), len(self.members) - 1
        if row != last:
            self._copy(self._cache, last, self._cache, row, len(self._held[last]))
            self._held[row], self.members[row] = self._held[last].copy(), self.members[last]
            self._choosers[row], self._choosers[last] = self._choosers[last], self._choosers[row]
        del self.members[last]

    def clear(self) -> None:
        """After an error, which may have left a row half written."""
        self.members, self._held = [], [[] for _ in self._held]

    def constrain(self, wish: Wish) -> None:
        """Before each step. It is apart from that so that a schema's failure is one member's."""
        self._choosers[self.members.index(wish)].constrain()

    def step(self) -> list[Chosen]:
        """Each member's next token, which its answer must take before the next step."""
        answers = [wish.answer for wish in self.members]
        last = [(answer.tokens or answer.prompt)[-1] for answer in answers]
        inputs = self._decoder.engine.matrix([last, [*map(len, self._held[: len(last)])]])[
            ..., None
        ]
        logits = self._logits(inputs)
        choosing = [
            chooser(logits[row], inputs[1, row : row + 1])
            for row, chooser in enumerate(self._choosers[: len(last)])
        ]
        first, *others = (each.token for each in choosing)
        tokens = (ops.concat([first, *others]) if others else first).tolist()
        for held, token in zip(self._held, last, strict=False):
            held.append(token)
        return [each.read(token) for each, token in zip(choosing, tokens, strict=True)]

    @lp.capture
    def _logits(self, inputs: Matrix) -> Matrix:
        return self._decoder(inputs[0], inputs[1], self._cache.first(inputs.shape[1]))

    def _copy(self, source: Cache, row: int, target: Cache, to_row: int, length: int) -> None:
        count = length and min(power_of_two(max(length, 64)), self._reader.capacity)  # few shapes
        pairs = zip(source.sequence(row, count), target.sequence(to_row, count), strict=True)
        for old, new in pairs:
            new.assign(old)

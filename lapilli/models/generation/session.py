"""A cache, the tokens that it holds, and the captured programs that extend them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.base.integers import power_of_two
from lapilli.models.generation.architecture import Architecture
from lapilli.models.generation.decoder import Cache, Decoder
from lapilli.models.generation.sampling import Method, Sampler

_SHORTEST_CHUNK = 16


def longest_chunk(a: Architecture) -> int:
    """Tokens of a prompt at a time. A narrow model's activations would else rival its weights."""
    return min(max(power_of_two(a.width + 1) // 8, 64), 512)


def shared_start(a: list[int], b: list[int]) -> list[int]:
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))
    return [token for token, _ in same]


class Session:
    """`held` never claims more than the cache has, whenever a call is interrupted."""

    def __init__(self, decoder: Decoder, batch: int, capacity: int, dtype: str) -> None:
        engine, a = decoder.engine, decoder.architecture
        self.capacity = capacity
        self.sampler = Sampler(engine, batch, capacity, a.vocabulary)
        self.held: list[list[int]] = [[] for _ in range(batch)]
        self.owner: object = None  # whose next step the device's state is ready for
        self._decoder, self.cache = decoder, Cache(engine, a, batch, capacity, dtype)
        self._tokens, self._positions = (engine.zeros((batch, 1), lp.int32) for _ in range(2))
        self._pending = [0] * batch
        self._chunk = max(longest_chunk(a) // power_of_two(batch), _SHORTEST_CHUNK)

    def start(self, sequences: Sequence[Sequence[int]]) -> None:
        """Bring all but each sequence's last token into the cache. `step` takes that one."""
        before = [list(sequence[:-1]) for sequence in sequences]
        for _ in self.reading(before):
            pass
        self._pending = [sequence[-1] for sequence in sequences]
        self._tokens[:, 0] = self._pending
        self._positions[:, 0] = list(map(len, before))

    def reading(self, sequences: list[list[int]]) -> Iterator[None]:
        """Bring the sequences into the cache, with a pause between two chunks."""
        self.owner = None
        self.held = list(map(shared_start, self.held, sequences))
        for place, chunk in enumerate(self._chunks(sequences)):
            if place:
                yield
            self._read(self._decoder.engine.matrix(chunk))
        self.held = sequences

    def step(self, method: Method) -> list[int]:
        """The next token of each sequence: one submission, and one read."""
        owner, self.owner = self.owner, None
        self._step(method)
        tokens: list[int] = self._tokens.numpy()[:, 0].tolist()
        for held, token in zip(self.held, self._pending, strict=True):
            if len(held) < self.capacity - 1:  # a full sequence keeps writing its last slot
                held.append(token)
        self._pending, self.owner = tokens, owner
        return tokens

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        self.owner, self.held = None, [[]]
        result = np.empty((len(tokens), self._decoder.architecture.vocabulary), np.float32)
        for chunk in self._chunks([tokens]):
            real = chunk[1, 0] >= 0
            result[chunk[1, 0, real]] = self._score(self._decoder.engine.matrix(chunk)).numpy()[
                0, real
            ]
        self.held = [tokens[: self.capacity - 1]]
        return result

    def _chunks(self, sequences: Sequence[list[int]]) -> Iterator[NDArray[Any]]:
        """The tokens not yet held, and their positions: `[2, batch, length]`, in few lengths."""
        count = max(
            len(tokens) - len(held) for tokens, held in zip(sequences, self.held, strict=True)
        )
        whole, rest = divmod(count, self._chunk)
        first = rest and max(power_of_two(rest), _SHORTEST_CHUNK)
        padded = np.zeros((2, len(sequences), first + whole * self._chunk), np.int32)
        padded[1] = -1
        for row, (tokens, held) in enumerate(zip(sequences, self.held, strict=True)):
            new = np.s_[padded.shape[2] - len(tokens) + len(held) :]
            padded[:, row, new] = tokens[len(held) :], np.arange(len(held), len(tokens))
        chunks = np.split(padded, range(first, padded.shape[2], self._chunk), axis=2)
        return (chunk for chunk in chunks if chunk.size)

    @lp.capture
    def _read(self, chunk: Matrix) -> None:
        """Only the cache is wanted, so capture drops all that comes after its last write."""
        self._decoder(chunk[0], chunk[1], self.cache)

    @lp.capture
    def _score(self, chunk: Matrix) -> Matrix:
        return self._decoder(chunk[0], chunk[1], self.cache)

    @lp.capture
    def _step(self, method: Method) -> None:
        logits = self._decoder(self._tokens, self._positions, self.cache)[:, 0]
        with logits.engine.scope("sampling"):
            self._tokens[:, 0] = self.sampler(logits, self._positions, method)
            self._positions[...] = ops.minimum(self._positions + 1, self.capacity - 1)

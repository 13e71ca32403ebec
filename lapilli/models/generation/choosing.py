"""One sequence's next token, with the penalties and the log-probabilities of OpenAI's protocol."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.models.generation.answer import Answer
from lapilli.models.generation.sampling import Method, Sampler, Sampling


@dataclass(frozen=True, eq=False)
class Wish:
    """An answer, and how its tokens are to be chosen."""

    answer: Answer
    sampling: Sampling
    bias: Mapping[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0.0  # for each time that a token is in the answer
    presence_penalty: float = 0.0
    alternatives: int | None = None  # with a number, there are log-probabilities


class Chosen(NamedTuple):
    """The log-probabilities are the model's own, before any penalty or temperature."""

    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


class Choosing(NamedTuple):
    """A `Chosen` that is still on the device."""

    token: Matrix  # [1]
    tokens: Matrix | None = None  # that one, and then the likeliest
    logprobs: Matrix | None = None

    def read(self, token: int) -> Chosen:
        if self.tokens is None or self.logprobs is None:
            return Chosen(token)
        own, *others = zip(self.tokens.tolist(), self.logprobs.tolist(), strict=True)
        return Chosen(*own, tuple(others))


class Chooser:
    """Its programs see one row of logits, so no other sequence can change what they draw."""

    def __init__(self, engine: lp.Engine, capacity: int, vocabulary: int) -> None:
        self._sampler, self._capacity = Sampler(engine, 1, capacity, vocabulary), capacity
        self._bias, self._counts = (engine.zeros((1, vocabulary)) for _ in range(2))
        self._penalties = engine.zeros(2)

    def start(self, wish: Wish) -> None:
        answer, vocabulary = wish.answer, self._bias.size
        self._constraint = answer.constraint
        self._method = wish.sampling.method(vocabulary, masks=answer.constraint is not None)
        self._shifts = bool(wish.bias or wish.frequency_penalty or wish.presence_penalty)
        self._alternatives = wish.alternatives and min(wish.alternatives, vocabulary)
        chances = wish.sampling.chances([answer.prompt], self._capacity)
        self._sampler.start(wish.sampling, self._method, [answer.prompt], chances)
        if self._shifts:
            bias = np.zeros(vocabulary, np.float32)
            bias[list(wish.bias)] = list(wish.bias.values())
            self._bias[...], self._counts[...] = bias, 0
            self._penalties[...] = [wish.frequency_penalty, wish.presence_penalty]

    def constrain(self) -> None:
        if self._constraint is not None:
            self._sampler.allowed[...] = self._constraint.allowed()

    def __call__(self, logits: Matrix, position: Matrix) -> Choosing:
        """For logits `[1, vocabulary]` at a position `[1, 1]`."""
        return self._choose(logits, position, self._method, self._shifts, self._alternatives)

    @lp.capture
    def _choose(
        self, logits: Matrix, position: Matrix, method: Method, shifts: bool, more: int | None
    ) -> Choosing:
        with logits.engine.scope("sampling"):
            frequency, presence = self._penalties
            shift = self._bias - frequency * self._counts - presence * (self._counts > 0)
            token = self._sampler(logits + shift if shifts else logits, position, method)
            if shifts:
                self._counts[0, token] = self._counts[0, token] + 1
            if more is None:
                return Choosing(token)
            tokens = ops.concat([token, ops.topk(logits[0], more)[1]]) if more else token
            return Choosing(token, tokens, ops.take(ops.log_softmax(logits[0]), tokens))

"""What a client gives the scheduler, and what it gets back."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lapilli.generate.sampling import Sampling
from lapilli.generate.text import Grammar


@dataclass(frozen=True)
class Request:
    """A prompt and how to answer it. It holds nothing of the device, and may be used many times."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    grammar: Grammar | None = None
    scores_prompt: bool = False  # whether the prompt's own log-probabilities are wanted

    def with_seed(self, seed: int | None) -> "Request":
        return replace(self, sampling=replace(self.sampling, seed=seed))


class TokenLogprob(NamedTuple):
    """The model's own log-probabilities at one token, before any bias, penalty or temperature."""

    token: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...]  # the likeliest tokens, each with its own


class Event(NamedTuple):
    """One step of one sequence. An event with a `finish_reason` or an `error` is its last."""

    index: int  # type: ignore[assignment]  # of the request, within its group
    text: str = ""
    token: int | None = None  # None for an end token
    logprob: TokenLogprob | None = None
    finish_reason: str | None = None
    cached_tokens: int = 0
    error: Exception | None = None
    # If the request asks, its first event has one for each token of the prompt but the first.
    prompt_logprobs: tuple[TokenLogprob, ...] = ()


@dataclass(frozen=True)
class Generation:
    """An answer. `tokens` are the new ones, without an end token.

    `finish_reason` is "stop" or "length". `logprobs` has an item for each token, if it was asked
    for. `cached_tokens` counts the prompt's tokens that did not have to be computed.
    """

    text: str
    tokens: list[int]
    finish_reason: str
    logprobs: list[TokenLogprob] | None = None
    cached_tokens: int = field(default=0, compare=False)

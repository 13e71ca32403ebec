"""What a client gives the scheduler, and what it gets back."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lapilli.generate.sampling import Sampling
from lapilli.generate.text import AnswerFormat, Grammar
from lapilli.generate.text import ToolCall as ToolCall


@dataclass(frozen=True)
class Request:
    """A prompt and how to answer it. It holds nothing of the device, and may be used many times."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    grammar: Grammar | None = None
    scores_prompt: bool = False  # whether the prompt's own log-probabilities are wanted
    answer_format: AnswerFormat | None = None  # without one, all of the answer is text
    speculate: bool = False  # whether a step may verify guesses of the next tokens

    def with_seed(self, seed: int | None) -> "Request":
        return replace(self, sampling=replace(self.sampling, seed=seed))


class TokenLogprob(NamedTuple):
    """The model's own log-probabilities at one token, before any bias, penalty or temperature."""

    token: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...]  # the likeliest tokens, each with its own


class Event(NamedTuple):
    """One token of one sequence. An event with a `finish_reason` or an `error` is its last.

    It adds `reasoning`, `text` and `tool_calls` to the answer, in that order, and any may be empty.
    """

    index: int  # type: ignore[assignment]  # of the request, within its group
    text: str = ""
    token: int | None = None  # None for an end token
    logprob: TokenLogprob | None = None
    finish_reason: str | None = None
    cached_tokens: int = 0
    error: Exception | None = None
    # If the request asks, its first event has one for each token of the prompt but the first.
    prompt_logprobs: tuple[TokenLogprob, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # each comes once, and whole
    is_reasoning: bool = False  # whether `token` belongs to the reasoning or its markers
    stop_string: str | None = None  # the one that ended the answer
    accepted_tokens: int = 0  # the guesses that the answer has taken so far


@dataclass(frozen=True)
class Generation:
    """An answer. `tokens` are the new ones, without an end token.

    `finish_reason` is "stop", "length" or "tool_calls". `logprobs` has an item for each token, if
    it was asked for. `cached_tokens` counts the prompt's tokens that did not have to be computed,
    and `accepted_tokens` the answer's tokens that were guessed, and so took no step of their own.
    """

    text: str
    tokens: list[int]
    finish_reason: str
    logprobs: list[TokenLogprob] | None = None
    cached_tokens: int = field(default=0, compare=False)
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0
    accepted_tokens: int = field(default=0, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the assistant's message, to append to the conversation."""
        return assistant_message(self.text, self.reasoning, self.tool_calls)


def assistant_message(text: str, reasoning: str, calls: Sequence[ToolCall]) -> dict[str, Any]:
    """Return an answer as a message in OpenAI's form."""
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    for call in calls:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        entry = {"id": call.id, "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(entry)
    return message

"""What all protocols share: the sampler's fields, and the reply to a stream of events."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from lapilli.generate.request import Event, Request
from lapilli.generate.text import Tokenizer
from lapilli.serve.errors import RequestError
from lapilli.serve.fields import Json, ModelRequest
from lapilli.serve.question import Question

Count = Annotated[int, Meta(ge=0)]
Stop = Annotated[str, Meta(min_length=1, max_length=256)]
Stops = Annotated[list[Stop], Meta(max_length=16)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_SAMPLING_FIELDS = ["temperature", "top_p", "top_k", "min_p"]
_SAMPLING_FIELDS += ["repetition_penalty", "frequency_penalty", "presence_penalty"]


@dataclass(frozen=True)
class Prepared:
    """A question that is ready for the scheduler."""

    question: Question
    requests: list[Request]  # each prompt's choices, one prompt after another
    model_name: str
    tokenizer: Tokenizer


class Usage:
    """Counts tokens. A prompt counts once, however many choices it has."""

    def __init__(self, prepared: Prepared) -> None:
        self._choices = prepared.question.choices
        self._cached = [0] * len(prepared.requests)
        self._accepted = [0] * len(prepared.requests)
        self.prompt = sum(len(request.prompt) for request in prepared.requests[:: self._choices])
        self.completion = self.reasoning = 0

    def count(self, event: Event) -> None:
        self.completion += event.token is not None
        self.reasoning += event.token is not None and event.is_reasoning
        self._cached[event.index] = event.cached_tokens
        self._accepted[event.index] = event.accepted_tokens

    @property
    def accepted(self) -> int:
        return sum(self._accepted)

    @property
    def cached(self) -> int:
        """What a prompt's later choices take from its first is not called cached."""
        firsts = range(0, len(self._cached), self._choices)
        return sum(min(self._cached[first : first + self._choices]) for first in firsts)


class Reply(ABC):
    """Turns the scheduler's events into one JSON object, or into the chunks of a stream."""

    ending = ""  # the text that follows the last chunk

    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.usage = prepared, Usage(prepared)

    @abstractmethod
    def whole(self, events: Sequence[Event]) -> Json: ...

    @abstractmethod
    def first_chunks(self) -> Iterator[Json]: ...

    @abstractmethod
    def chunks(self, event: Event) -> Iterator[Json]: ...

    @abstractmethod
    def last_chunks(self) -> Iterator[Json]: ...

    @abstractmethod
    def failure(self, error: RequestError) -> Json:
        """Return the chunk that ends a stream with an error."""

    def keep_alive(self) -> str:
        """Return what tells a client that waits that the server is still at work."""
        return ": keep-alive\n\n"

    def encoded(self, chunk: Json) -> str:
        """Return a chunk as a server-sent event."""
        return f"data: {json.dumps(chunk)}\n\n"


class Generating(ModelRequest, kw_only=True):
    """A request for text. Every protocol takes all of the sampler's settings."""

    stream: bool = False
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None  # both 0 and -1 mean all
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    seed: int | None = None

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAMPLING_FIELDS}

    def question(self) -> Question:
        raise NotImplementedError

    def reply(self, prepared: Prepared) -> Reply:
        raise NotImplementedError

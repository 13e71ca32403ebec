"""What OpenAI's completions and chat completions share: their fields, and replies of choices."""

import math
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from lapilli.generate.request import Event
from lapilli.serve.errors import RequestError
from lapilli.serve.fields import Fields, Json
from lapilli.serve.replies import Count, Generating, Prepared, Reply, Stop, Stops

MOST_CHOICES = 64  # prompts times n
Alternatives = Annotated[int, Meta(ge=0, le=20)]
MaxTokens = Annotated[int, Meta(ge=-1)]  # -1 is llama-server's word for no limit
_LEAST_LOGPROB = -9999.0  # as OpenAI writes minus infinity, which JSON lacks


class NamedSchema(Fields):
    schema: Json

    ignored = ("name", "description", "strict")  # it always is strict


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type `json_schema` and the field `json_schema` go together")

    @property
    def schema(self) -> Json | None:
        if self.json_schema is not None:
            return self.json_schema.schema
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(Fields):
    include_usage: bool = False

    ignored = ("include_obfuscation",)


class ChoicesRequest(Generating, kw_only=True):
    logit_bias: dict[Count, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop: Stop | Stops = []
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None

    @property
    def options(self) -> dict[str, Any]:
        schema = self.response_format.schema if self.response_format else None
        return {"stop": self.stop, "schema": schema, "logit_bias": self.logit_bias}


class ChoicesReply(Reply):
    ending = "data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_name: ClassVar[str]
    chunk_name: ClassVar[str]

    def __init__(self, prepared: Prepared, asked: ChoicesRequest) -> None:
        super().__init__(prepared)
        identity = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": prepared.model_name}
        self._streams_usage = bool(asked.stream_options and asked.stream_options.include_usage)
        self.has_logprobs = prepared.requests[0].sampling.logprobs is not None

    @abstractmethod
    def whole_choice(self, index: int, events: Sequence[Event]) -> Json:
        """Return a choice's own fields, from all of its events."""

    def whole(self, events: Sequence[Event]) -> Json:
        by_choice: list[list[Event]] = [[] for _ in self.prepared.requests]
        for event in events:
            by_choice[event.index].append(event)
        choices = [
            _choice(index, self.whole_choice(index, own), own[-1].finish_reason)
            for index, own in enumerate(by_choice)
        ]
        return {**self._head, "object": self.whole_name, "choices": choices, "usage": self._usage()}

    def last_chunks(self) -> Iterator[Json]:
        if self._streams_usage:
            yield {**self._head, "object": self.chunk_name, "choices": [], "usage": self._usage()}

    def failure(self, error: RequestError) -> Json:
        return error.openai_body()

    def chunk(self, index: int, fields: Json, finish_reason: str | None = None) -> Json:
        choices = [_choice(index, fields, finish_reason)]
        usage = {"usage": None} if self._streams_usage else {}
        return {**self._head, "object": self.chunk_name, "choices": choices, **usage}

    def token_name(self, token: int) -> str:
        return self.prepared.tokenizer.token_bytes(token).decode(errors="backslashreplace")

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning,
                "accepted_prediction_tokens": usage.accepted,
            },
        }


def _choice(index: int, fields: Json, finish_reason: str | None) -> Json:
    return {"index": index, "logprobs": None, **fields, "finish_reason": finish_reason}


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _LEAST_LOGPROB

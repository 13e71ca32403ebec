"""Generated text in OpenAI's two forms, whole or as chunks."""

import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lapilli.generate.request import Event, Request, TokenLogprob

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # as OpenAI writes minus infinity, which JSON lacks


class Reply:
    """`openings` is the text that each choice starts with, and `n` the choices of a prompt."""

    prefix, whole_name, chunk_name = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        model: str,
        requests: list[Request],
        n: int,
        openings: Sequence[str],
        bytes_of: Callable[[int], bytes],
    ) -> None:
        self.requests, self._n, self._openings, self._bytes_of = requests, n, openings, bytes_of
        identity = f"{self.prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._offsets = [0] * len(requests)
        self._completion_tokens, self._cached_tokens = 0, [0] * len(requests)

    def count(self, event: Event) -> None:
        """Add an event to the usage."""
        self._completion_tokens += event.token is not None
        self._cached_tokens[event.index] = event.cached_tokens

    def whole(self, events: Sequence[Event]) -> Json:
        by_choice: list[list[Event]] = [[] for _ in self.requests]
        for event in events:
            by_choice[event.index].append(event)
        choices = []
        for index, own in enumerate(by_choice):
            text = self._openings[index] + "".join(event.text for event in own)
            choices.append(self._choice(index, self._text(text), own, own[-1].finish_reason))
        return {**self._head, "object": self.whole_name, "choices": choices, "usage": self._usage()}

    def first_chunks(self) -> Iterator[Json]:
        for index, opening in enumerate(self._openings):
            if opening:
                yield self._chunk(index, self._text(opening))

    def chunks(self, event: Event) -> Iterator[Json]:
        if event.text or event.logprob is not None:
            yield self._chunk(event.index, self._piece(event.text), [event])
        if event.finish_reason:
            yield self._chunk(event.index, self._piece(""), finish_reason=event.finish_reason)

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self.chunk_name, "choices": [], "usage": self._usage()}

    def _chunk(
        self, index: int, body: Json, events: Sequence[Event] = (), finish_reason: Any = None
    ) -> Json:
        choices = [self._choice(index, body, events, finish_reason)]
        return {**self._head, "object": self.chunk_name, "choices": choices}

    def _choice(self, index: int, body: Json, events: Sequence[Event], reason: Any) -> Json:
        logprobs = None
        if events and self.requests[index].sampling.logprobs is not None:
            made = [event.logprob for event in events if event.token is not None and event.logprob]
            logprobs = self._logprobs(index, made)
        return {"index": index, **body, "logprobs": logprobs, "finish_reason": reason}

    def _usage(self) -> Json:
        """A prompt counts once. What its later choices take from its first is not called cached."""
        firsts = range(0, len(self.requests), self._n)
        prompt_tokens = sum(len(self.requests[first].prompt) for first in firsts)
        cached = sum(min(self._cached_tokens[first : first + self._n]) for first in firsts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _text(self, text: str) -> Json:
        return {"text": text}

    def _piece(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, chosen: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for each in chosen:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(self._bytes_of(each.token).decode(errors="ignore"))
        return {
            "tokens": [self._name(each.token) for each in chosen],
            "token_logprobs": [_finite(each.logprob) for each in chosen],
            "top_logprobs": [
                {self._name(t): _finite(p) for t, p in (*each.alternatives, each[:2])}
                for each in chosen
            ],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")


class ChatReply(Reply):
    prefix, whole_name, chunk_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def first_chunks(self) -> Iterator[Json]:
        for index in range(len(self.requests)):
            yield self._chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def _text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _piece(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, index: int, chosen: Sequence[TokenLogprob]) -> Json:
        return {"content": list(map(self._with_others, chosen)), "refusal": None}

    def _with_others(self, chosen: TokenLogprob) -> Json:
        others = [self._entry(*each) for each in chosen.alternatives]
        return self._entry(chosen.token, chosen.logprob) | {"top_logprobs": others}

    def _entry(self, token: int, logprob: float) -> Json:
        raw = list(self._bytes_of(token))
        return {"token": self._name(token), "logprob": _finite(logprob), "bytes": raw}


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _LEAST_LOGPROB

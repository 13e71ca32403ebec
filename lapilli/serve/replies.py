"""Generated text in OpenAI's two forms, whole or as chunks."""

import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lapilli.models.generation.choosing import Chosen, Wish
from lapilli.serve.jobs import Progress

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # as OpenAI writes minus infinity, which JSON lacks


class Reply:
    """`openings` is the text that each choice starts with, and `n` the choices of a prompt."""

    prefix, whole_name, chunk_name = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        model: str,
        wishes: Sequence[Wish],
        n: int,
        openings: Sequence[str],
        bytes_of: Callable[[int], bytes],
    ) -> None:
        self.wishes, self._n, self._openings, self._bytes_of = wishes, n, openings, bytes_of
        identity = f"{self.prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._offsets = [0] * len(wishes)

    def whole(self, steps: Sequence[Progress]) -> Json:
        choices = []
        for index, (wish, opening) in enumerate(zip(self.wishes, self._openings, strict=True)):
            own = [step for step in steps if step.choice == index]
            text = opening + "".join(step.text for step in own)
            choices.append(self._choice(index, self._text(text), own, wish.answer.finish_reason))
        return {**self._head, "object": self.whole_name, "choices": choices, "usage": self._usage()}

    def first_chunks(self) -> Iterator[Json]:
        for index, opening in enumerate(self._openings):
            if opening:
                yield self._chunk(index, self._text(opening))

    def chunks(self, step: Progress) -> Iterator[Json]:
        if step.text or (step.chosen and step.chosen.logprob is not None):
            yield self._chunk(step.choice, self._piece(step.text), [step])
        if step.finish_reason:
            yield self._chunk(step.choice, self._piece(""), finish_reason=step.finish_reason)

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self.chunk_name, "choices": [], "usage": self._usage()}

    def _chunk(
        self, index: int, body: Json, steps: Sequence[Progress] = (), finish_reason: Any = None
    ) -> Json:
        choices = [self._choice(index, body, steps, finish_reason)]
        return {**self._head, "object": self.chunk_name, "choices": choices}

    def _choice(self, index: int, body: Json, steps: Sequence[Progress], reason: Any) -> Json:
        wanted = steps and self.wishes[index].alternatives is not None
        logprobs = self._logprobs(index, steps) if wanted else None
        return {"index": index, **body, "logprobs": logprobs, "finish_reason": reason}

    def _usage(self) -> Json:
        prompts = sum(len(wish.answer.prompt) for wish in self.wishes[:: self._n])
        made = sum(len(wish.answer.tokens) for wish in self.wishes)
        return {"prompt_tokens": prompts, "completion_tokens": made, "total_tokens": prompts + made}

    def _text(self, text: str) -> Json:
        return {"text": text}

    def _piece(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, steps: Sequence[Progress]) -> Json:
        chosen, offsets = [step.chosen for step in steps if step.chosen], []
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
        for index in range(len(self.wishes)):
            yield self._chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def _text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _piece(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, index: int, steps: Sequence[Progress]) -> Json:
        return {
            "content": [self._with_others(s.chosen) for s in steps if s.chosen],
            "refusal": None,
        }

    def _with_others(self, chosen: Chosen) -> Json:
        others = [self._entry(*each) for each in chosen.alternatives]
        return self._entry(chosen.token, chosen.logprob) | {"top_logprobs": others}

    def _entry(self, token: int, logprob: float | None) -> Json:
        raw = list(self._bytes_of(token))
        return {"token": self._name(token), "logprob": _finite(logprob), "bytes": raw}


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and math.isfinite(logprob) else _LEAST_LOGPROB

"""OpenAI's `/v1/completions`: a text or token ids, continued with no template."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from msgspec import Meta

from lapilli.generate.request import Event, TokenLogprob
from lapilli.generate.text import Tokenizer
from lapilli.serve.fields import Json
from lapilli.serve.protocols.choices import (
    MOST_CHOICES,
    Alternatives,
    ChoicesReply,
    ChoicesRequest,
    MaxTokens,
    finite,
)
from lapilli.serve.question import Question
from lapilli.serve.replies import Prepared


class Completion(ChoicesRequest, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    max_tokens: MaxTokens = 16
    logprobs: Alternatives | None = None
    echo: bool = False

    neutral_values = {"suffix": [""], "best_of": [1]}

    def __post_init__(self) -> None:
        if len(self.prompts) * self.n > MOST_CHOICES:
            raise ValueError(f"`prompt` and `n` may ask for {MOST_CHOICES} choices in all")

    @property
    def prompts(self) -> list[Any]:
        alone = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if alone else list(self.prompt)

    def question(self) -> Question:
        return Question(
            self.prompts,
            None if self.max_tokens == -1 else self.max_tokens,
            self.sampling,
            self.options | {"logprobs": self.logprobs},
            {"schema": "response_format"},
            choices=self.n,
            seed=self.seed,
            scores_prompt=self.echo and self.logprobs is not None,
        )

    def reply(self, prepared: Prepared) -> "CompletionReply":
        return CompletionReply(prepared, self)


class _Offsets:
    """Finds each token's place in a choice's text: that of the character with its first byte."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], echo: str) -> None:
        self._tokenizer, self._prompt, self._echo = tokenizer, prompt, echo
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = len(echo)  # of the whole characters so far
        # SentencePiece puts a space before a text, which is not part of it.
        self._strips_space = tokenizer.strips_space and tokenizer.special_tokens.issuperset(prompt)

    def of_prompt(self) -> list[int]:
        """A start token or a first space that the tokenizer has added takes no room in the echo."""
        self._length, offsets = 0, []
        for token in self._prompt:
            piece = self._tokenizer.token_bytes(token)
            name = piece.decode(errors="replace")
            is_special = token in self._tokenizer.special_tokens
            if is_special and not self._echo.startswith(name, self._length):
                piece = b""
            elif self._tokenizer.strips_space and not self._echo.startswith(" ", self._length):
                piece = piece.removeprefix(b" ")
            offsets.append(min(self._advance(piece), len(self._echo)))
        self._utf8.reset()
        self._length = len(self._echo)
        return offsets

    def of_next(self, token: int) -> int:
        is_special = token in self._tokenizer.special_tokens
        piece = b"" if is_special else self._tokenizer.token_bytes(token)
        if self._strips_space and piece:
            piece, self._strips_space = piece.removeprefix(b" "), False
        return self._advance(piece)

    def _advance(self, piece: bytes) -> int:
        if not piece:
            return self._length
        self._length += len(self._utf8.decode(piece[:1]))
        unfinished, _ = self._utf8.getstate()
        offset = self._length if unfinished else self._length - 1
        self._length += len(self._utf8.decode(piece[1:]))
        return offset


class CompletionReply(ChoicesReply):
    id_prefix, whole_name, chunk_name = "cmpl", "text_completion", "text_completion"

    def __init__(self, prepared: Prepared, asked: Completion) -> None:
        super().__init__(prepared, asked)
        tokenizer, echoes = prepared.tokenizer, []
        for prompt in asked.prompts:
            if not asked.echo:
                prompt = ""
            echoes += [prompt if isinstance(prompt, str) else tokenizer.decode(prompt)] * asked.n
        self._unsent_echoes = dict(enumerate(echoes)) if asked.echo else {}
        self._offsets = [
            _Offsets(tokenizer, request.prompt, echo)
            for request, echo in zip(prepared.requests, echoes, strict=True)
        ]

    def whole_choice(self, index: int, events: Sequence[Event]) -> Json:
        """A choice's echo goes with its first event, which has the prompt's log-probabilities."""
        echo = self._unsent_echoes.pop(index, None)
        fields: Json = {"text": (echo or "") + "".join(event.text for event in events)}
        if self.has_logprobs:
            fields["logprobs"] = self._logprobs(index, events, with_prompt=echo is not None)
        return fields

    def first_chunks(self) -> Iterator[Json]:
        return iter(())

    def chunks(self, event: Event) -> Iterator[Json]:
        if event.text or event.logprob is not None or event.index in self._unsent_echoes:
            yield self.chunk(event.index, self.whole_choice(event.index, [event]))
        if event.finish_reason:
            yield self.chunk(event.index, {"text": ""}, event.finish_reason)

    def _logprobs(self, index: int, events: Sequence[Event], *, with_prompt: bool) -> Json:
        prompt = self.prepared.requests[index].prompt if with_prompt else []
        offsets = self._offsets[index].of_prompt() if with_prompt else []
        answer = [event.logprob for event in events if event.logprob]
        offsets += [self._offsets[index].of_next(each.token) for each in answer]
        scored = [*events[0].prompt_logprobs, *answer]
        unscored = [None] if with_prompt else []  # nothing predicts a prompt's first token
        return {
            "tokens": [*map(self.token_name, [*prompt, *(each.token for each in answer)])],
            "token_logprobs": [*unscored, *(finite(each.logprob) for each in scored)],
            "top_logprobs": [*unscored, *map(self._likeliest, scored)],
            "text_offset": offsets,
        }

    def _likeliest(self, scored: TokenLogprob) -> dict[str, float]:
        """Of several tokens with one name, the likeliest stands."""
        by_name: dict[str, float] = {}
        for token, logprob in (*scored.alternatives, (scored.token, scored.logprob)):
            by_name.setdefault(self.token_name(token), finite(logprob))
        return by_name

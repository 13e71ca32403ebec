"""The sequences that the scheduler advances, and the groups in which clients submit them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli.generate.pages import Entry
from lapilli.generate.request import Event, Request, TokenLogprob
from lapilli.generate.runner import PromptScores
from lapilli.generate.sampling import SamplerRow, SamplerState
from lapilli.generate.speculation import DraftPace, NgramGuesser
from lapilli.generate.text import TextStream, Tokenizer
from lapilli.ops.sampling import sample


class Group:
    """The sequences of one call or request. Each group gets an equal share of a step.

    Any thread may cancel a group, or set `paused`. A paused group takes no steps.
    """

    def __init__(self, on_event: Callable[[Event], None], *, paused: bool) -> None:
        self.on_event = on_event
        self.sequences: dict[int, Sequence] = {}  # those that have not ended, by index
        self.paused = paused
        self.cancelled = False
        self.begun = False  # whether a step has worked on it
        self.thread: int | None = None  # the only one that may compute it, if that one records

    def cancel(self) -> None:
        """End its events. It takes no lock, so a finalizer or a signal's handler may call it."""
        self.cancelled = True


class Sequence:
    """Tokens that are to be computed. `entry` has those that the cache holds.

    The cache may lose some of them while the sequence waits, and they are then computed again.
    """

    def __init__(self, group: Group, index: int, tokens: list[int]) -> None:
        self.group, self.index = group, index
        self.tokens = list(tokens)
        self.entry: Entry | None = None
        self.computed = 0  # tokens, over all steps
        self.last_prefill = -1  # the number of the step
        self.searching = False  # its logits had NaN, and it runs again to find the first layer

    @property
    def cached(self) -> int:
        return len(self.entry.tokens) if self.entry else 0

    @property
    def is_live(self) -> bool:
        return self.index in self.group.sequences

    @property
    def prefill_end(self) -> int:
        """How many of its tokens go through prefill."""
        return len(self.tokens)

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from other sequences."""
        return 0

    @property
    def wants_logits(self) -> bool:
        """Whether its next chunk of prefill must give the logits after each token."""
        return False


class Scoring(Sequence):
    """A sequence for which the logits after every token are wanted."""

    def __init__(self, group: Group, tokens: list[int], logits: NDArray[np.float32]) -> None:
        super().__init__(group, 0, tokens)
        self.logits = logits

    @property
    def wants_logits(self) -> bool:
        return not self.searching


class Generating(Sequence):
    """A sequence that grows at each step after its prefill, by a sampled token or several."""

    def __init__(
        self, group: Group, index: int, request: Request, tokenizer: Tokenizer, vocab_size: int
    ) -> None:
        super().__init__(group, index, request.prompt)
        self.request = request
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._cached_tokens = 0
        self._mask: NDArray[np.int32] | None = None  # of the tokens that may come next
        self.prompt_logprobs: list[TokenLogprob] = []  # from the prompt's second token on
        self.accepted_tokens = 0
        # A recurrent state cannot be cut back to the guesses that were accepted. After a miss, the
        # next step computes those again, from the state that had seen so many tokens.
        self.replays_from: int | None = None
        self.draft_pace = DraftPace()

    @property
    def tokens_left(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens - len(self.tokens)

    @property
    def may_run_ahead(self) -> bool:
        """Whether the step after the one that samples its next token can do without that token."""
        request = self.request
        if request.grammar or self.searching or self.tokens_left < 2:
            return False
        return not (request.speculate and self.ngrams.may_guess_next())

    @property
    def prefill_end(self) -> int:
        """The last token is left for a step of decoding, which samples the next."""
        return len(self.tokens) if self.searching else len(self.tokens) - 1

    @property
    def reusable(self) -> int:
        """The cache holds no logits, so a token that is still to be scored is computed again."""
        if self.searching:
            return 0
        if self.replays_from is not None:
            return self.replays_from
        return len(self.prompt_logprobs) if self.wants_logits else self.prefill_end

    @property
    def wants_logits(self) -> bool:
        is_scored = len(self.prompt_logprobs) >= len(self.request.prompt) - 1
        return self.request.scores_prompt and not is_scored and not self.searching

    def take_prompt_scores(self, scores: PromptScores) -> None:
        """Keep the log-probabilities from the chunk of prefill that has just been computed."""
        start = self.cached - len(scores.logprobs)
        count = min(self.request.sampling.logprobs or 0, self._vocab_size)
        self.prompt_logprobs[start : self.cached] = [
            TokenLogprob(token, logprob, tuple((int(other), value) for other, value in likeliest))
            for token, logprob, likeliest in zip(
                self.tokens[start + 1 : self.cached + 1],
                scores.logprobs.tolist(),
                scores.samples[:, 1 : 1 + count].tolist(),
                strict=True,
            )
        ]

    def empty_answer(self) -> Event:
        """The only event of a request for no tokens."""
        scored = tuple(self.prompt_logprobs)
        return Event(self.index, finish_reason="length", prompt_logprobs=scored)

    def sampler_row(self) -> SamplerRow:
        constraint = self._text.constraint
        mask = None if constraint is None else constraint.allowed()
        self._mask = mask
        return self._sampler.row(self.tokens, len(self.request.prompt), mask)

    def rows_after(self, guesses: list[int]) -> Iterator[SamplerRow]:
        """Yield the row that follows each guess, up to one that cannot come or ends the answer.

        `sampler_row` has been called for the position of the first guess.
        """
        tokens, mask, constraint = self.tokens.copy(), self._mask, self._text.constraint
        constraint = constraint and constraint.copy()
        with suppress(lp.LimitError):  # a schema must not fail for tokens that may never come
            for guess in guesses:
                if guess in self._tokenizer.end_tokens or guess >= self._vocab_size:
                    return
                if constraint is not None and mask is not None:
                    if not (mask[guess // 32] >> (guess % 32)) & 1 or constraint.take(guess):
                        return
                    mask = constraint.allowed()
                tokens.append(guess)
                yield self._sampler.row(tokens, len(self.request.prompt), mask)

    def row_ahead(self) -> SamplerRow:
        """The row for the token after the next one, if `may_run_ahead`."""
        return self._sampler.row_ahead(self.tokens, len(self.request.prompt))

    def unedited_row(self, length: int) -> SamplerRow:
        """The row for the token after `length` others, with no penalty, bias or schema."""
        return SamplerRow(self._sampler.settings(length - len(self.request.prompt)), None)

    def take(self, result: NDArray[np.float32]) -> Event:
        """Append the token from a row of `sample_tokens`."""
        token, prompt_length = int(result[0, 0]), len(self.request.prompt)
        if token == sample.NONE_ALLOWED:
            raise lp.ArgumentError(
                "no token can come next: logit_bias, the schema or the model's generation config "
                "bans every one"
            )
        if is_first := len(self.tokens) == prompt_length:
            self._cached_tokens = max(prompt_length - self.computed, 0)
        self.tokens.append(token)
        delta = self._text.take(token)
        is_end = prompt_length + len(self._text.tokens) < len(self.tokens)
        return Event(
            self.index,
            delta.text,
            finish_reason=self._text.finish_reason,
            cached_tokens=self._cached_tokens,
            reasoning=delta.reasoning,
            tool_calls=delta.tool_calls,
            stop_string=self._text.stop_string,
            accepted_tokens=self.accepted_tokens,
            token=None if is_end else token,
            # A harness cuts one entry off the scores of an echo, whichever token the answer was.
            logprob=self._logprob(result) if self.request.scores_prompt or not is_end else None,
            is_reasoning=self._text.is_reasoning and not is_end,
            prompt_logprobs=tuple(self.prompt_logprobs) if is_first else (),
        )

    def _logprob(self, result: NDArray[np.float32]) -> TokenLogprob | None:
        if (count := self.request.sampling.logprobs) is None:
            return None
        rows = result[: 1 + min(count, self._vocab_size)].tolist()
        chosen, *alternatives = ((int(token), logprob) for token, logprob in rows)
        return TokenLogprob(*chosen, tuple(alternatives))

    # These are made at the first token, since many sequences may wait at once.
    @cached_property
    def ngrams(self) -> NgramGuesser:
        return NgramGuesser(self.tokens)

    @cached_property
    def _text(self) -> TextStream:
        request = self.request
        constraint = None if request.grammar is None else request.grammar.start()
        return TextStream(
            self._tokenizer,
            request.prompt,
            request.max_tokens,
            request.stop,
            constraint,
            request.answer_format,
        )

    @cached_property
    def _sampler(self) -> SamplerState:
        return SamplerState(self.request.sampling, self._vocab_size)

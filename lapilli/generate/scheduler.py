"""The one loop that generates text: it plans a step, runs it, and hands out the tokens.

The scheduler has no thread of its own. Whichever client is waiting runs the next step, for all of
them. The host's records change only before and after the device's work, with signals held back.
That work can be repeated, so a step that raises leaves every sequence able to go on.

On a card, the next step is queued before the host waits for this one, if it can do without this
one's tokens. Such a step is never repeated: the wait for it is. If an answer ends, the step that
was queued behind its last is dropped, and what that wrote lies beyond the entry's end.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli.base.interrupts import Uninterrupted
from lapilli.generate.draft import Drafter
from lapilli.generate.pages import PageAllocator
from lapilli.generate.planner import Decode, Plan, Planner
from lapilli.generate.request import Event, Request
from lapilli.generate.runner import PromptScores, Runner, StepResult, Ticket
from lapilli.generate.sequence import Generating, Group, Scoring, Sequence
from lapilli.generate.text import Tokenizer
from lapilli.generate.turns import Turns
from lapilli.ops.sampling.sample import NOT_FINITE


@dataclass
class _Flight:
    """A step that is queued on the device, and whose tokens the host has not taken yet."""

    plan: Plan
    ticket: Ticket
    is_cached: bool = False  # whether its entries count it already, so that another could follow


class Scheduler:
    """Advances up to `parallel` sequences in a step, with up to `chunk` tokens of prefill."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        parallel: int,
        chunk: int,
        drafter: Drafter | None = None,
    ) -> None:
        self._runner, self._tokenizer, self._drafter = runner, tokenizer, drafter
        layout = runner.cache.layout
        self._pages = PageAllocator(layout, runner.cache.copy_page, tokenizer.end_tokens)
        self._planner = Planner(runner, self._pages, parallel, chunk)
        self._turns = Turns()
        self._groups: list[Group] = []  # other threads only append to it
        self._flights: deque[_Flight] = deque()  # at most two, of the same sequences
        self._callback_errors: deque[BaseException] = deque()  # for `step` to raise
        self.steps_by_rows = Counter[int]()  # the steps that have decoded, by their padded rows

    def submit(
        self,
        requests: Iterable[Request],
        on_event: Callable[[Event], None],
        *,
        paused: bool = False,
    ) -> Group:
        """Queue requests as one group, from any thread. `on_event` runs in the one that steps."""
        group, context = Group(on_event, paused=paused), self._runner.cache.layout.context
        for index, request in enumerate(requests):
            if len(request.prompt) + request.max_tokens > context:
                raise lp.LimitError(
                    f"a prompt of {len(request.prompt)} tokens and an answer of "
                    f"{request.max_tokens} do not fit the context of {context}"
                )
            group.sequences[index] = Generating(
                group, index, request, self._tokenizer, self._runner.vocab_size
            )
        self._groups.append(group)
        return group

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        """Compute the logits after each token, in steps that other sequences share."""
        events: list[Event] = []
        logits = np.empty((len(tokens), self._runner.vocab_size), np.float32)
        group = Group(events.append, paused=True)
        group.sequences[0] = Scoring(group, tokens, logits)
        try:
            self._groups.append(group)
            self.run_until(group, lambda: bool(events))
        finally:
            group.cancel()
        if events[0].error:
            raise events[0].error
        return logits

    @property
    def has_work(self) -> bool:
        is_due = any(group.cancelled or not group.paused for group in self._groups.copy())
        return is_due or bool(self._callback_errors)

    def counts(self) -> tuple[int, int]:
        """The sequences that the last step had room for, and those that wait."""
        running = [s for s in self._planner.running if not s.group.cancelled and s.is_live]
        live = sum(len(group.sequences) for group in self._groups.copy() if not group.cancelled)
        return len(running), max(live - len(running), 0)

    def run_until(self, group: Group, is_ready: Callable[[], bool]) -> None:
        """Run steps, or wait while another thread does, until a group's client has what it needs.

        A trace holds the ops of one thread. So a thread that records computes its group by itself,
        and goes before the others, whose sequences share its steps.
        """
        cores = (engine.core for engine in self._runner.engines)
        records = any(len(core.observers) > len(core.global_observers) for core in cores)
        group.thread = threading.get_ident() if records else None
        while not is_ready():
            group.paused = False
            self._turns.take_or_sleep(self._step, is_ready, goes_first=records)

    def step(self) -> None:
        """Run one step. If it raises, another may follow.

        It also raises what a group's `on_event` has raised, and only that group has then ended.
        """
        self._turns.take(self._step, lambda: False, waits=True)
        with self._turns.lock:
            if self._callback_errors:
                raise self._callback_errors.popleft()

    def fail_begun(self, error: Exception) -> None:
        """End each group that a step has worked on, with this error for each of its sequences."""
        with self._turns.lock, Uninterrupted():
            for group in self._groups.copy():
                for sequence in list(group.sequences.values()) if group.begun else ():
                    self._end(sequence, Event(sequence.index, error=error))
            self._drop_ended_groups()

    def _step(self) -> None:
        if self._flights and not any(map(_is_wanted, self._flights[0].plan.decodes)):
            with Uninterrupted():
                self._drop_ended_groups()
        if not self._flights:
            self._begin()
        if self._flights:
            self._land()

    def _begin(self) -> None:
        """Plan a step. Run it, or only queue it if another can follow before it has finished."""
        drafts = self._drafts()
        with Uninterrupted():
            self._drop_ended_groups()
            plan = self._planner.plan(self._groups, drafts, self._end)
            may_be_followed = self._can_follow(plan)
        if not (plan.decodes or plan.prefills):
            return
        runner, shape, prefills = self._runner, plan.shape, list(plan.prefills.values())
        try:
            if may_be_followed:
                self._flights.append(
                    _Flight(plan, runner.start(shape, plan.works, plan.rows, None))
                )
                return
            result = runner.run(shape, plan.works, prefills, plan.rows, plan.targets)
        except lp.OutOfMemoryError:
            if self._planner.shrink(shape):
                return
            raise
        with Uninterrupted():
            self._commit(plan, result)

    def _drafts(self) -> dict[Generating, list[int]]:
        if self._drafter is None:
            return {}
        with Uninterrupted():
            wanted = self._planner.wanted_drafts(self._groups)
        try:
            return self._drafter.guess(wanted) if wanted else {}
        except lp.OutOfMemoryError:  # the answers need no guesses
            for sequence in wanted:
                sequence.draft_pace.note(len(sequence.tokens), 0, wanted[sequence])
            return {}

    def _can_follow(self, plan: Plan) -> bool:
        if not self._runner.can_run_ahead or not self._planner.can_follow(plan, self._groups):
            return False
        return self._drafter is None or not any(
            s.request.speculate and s.draft_pace.count(len(s.tokens) + 1) for s in plan.decodes
        )

    def _land(self) -> None:
        """Queue another step behind the first one in flight, if one can follow. Then read that."""
        flight, following = self._flights[0], None
        with Uninterrupted():
            if not flight.is_cached and self._can_follow(flight.plan):
                for sequence, decode in flight.plan.decodes.items():
                    self._pages.commit(decode.work.entry, sequence.tokens[-1:])
                flight.is_cached = True
                following = self._planner.follow(flight.plan)
        if following is not None:
            with suppress(lp.OutOfMemoryError):  # it is planned again when this one has landed
                shape, works, rows = following.shape, following.works, following.rows
                ticket = self._runner.start(shape, works, rows, flight.ticket)
                self._flights.append(_Flight(following, ticket))
        samples = self._runner.samples(flight.ticket)
        with Uninterrupted():
            self._flights.popleft()
            self._commit(flight.plan, StepResult(samples, None, None), is_cached=flight.is_cached)

    def _commit(self, plan: Plan, result: StepResult, *, is_cached: bool = False) -> None:
        for sequence, work in plan.prefills.items():
            self._pages.commit(work.entry, work.tokens)
            sequence.computed += len(work.tokens)
        shape = plan.shape
        run = shape.run
        if shape.decodes:
            self.steps_by_rows[shape.decodes] += 1
        for index, (generating, decode) in enumerate(plan.decodes.items(), 1):
            assert result.samples is not None
            if generating.is_live and not generating.searching:  # as of the step before
                # A run of rows is padded on the left, so a sequence's samples are its last.
                samples = result.samples[index * run - len(decode.rows) : index * run]
                self._take_samples(generating, decode, samples, run, is_cached=is_cached)
        for sequence, work in plan.prefills.items():
            if sequence.searching:
                self._take_search(sequence, result.first_not_finite)
            elif isinstance(sequence, Scoring):
                assert result.logits is not None
                self._take_logits(sequence, result.logits[-len(work.tokens) :])
            elif isinstance(sequence, Generating) and result.prompt_scores is not None:
                self._take_prompt_scores(sequence, result.prompt_scores)
        self._drop_ended_groups()

    def _take_samples(
        self,
        sequence: Generating,
        decode: Decode,
        samples: NDArray[np.float32],
        run: int,
        *,
        is_cached: bool,
    ) -> None:
        """Take a sequence's new tokens, up to the first that was not guessed."""
        length, events = len(sequence.tokens), list[Event]()
        sequence.computed += len(decode.work.tokens) - len(decode.guesses)
        accepted, is_finite = 0, True
        for sample, guess in zip(samples, [*decode.guesses, None], strict=True):
            token = int(sample[0, 0])
            if not (is_finite := token != NOT_FINITE):
                break
            sequence.accepted_tokens += token == guess
            try:
                events.append(sequence.take(sample))
            except Exception as error:
                events.append(Event(sequence.index, error=error))
            if token != guess or events[-1].finish_reason or events[-1].error:
                break
            accepted += 1
        if not is_cached:
            self._cache_decode(sequence, decode, length + accepted)
        if decode.is_drafted:
            sequence.draft_pace.note(len(sequence.tokens), accepted, len(decode.guesses))
        elif decode.guesses:
            sequence.ngrams.note(accepted, run - 1 - accepted)
        for event in events:
            if event.finish_reason or event.error:
                self._end(sequence, event)
            else:
                self._deliver(sequence.group, event)
        if not is_finite:
            self._start_search(sequence)

    def _cache_decode(self, sequence: Generating, decode: Decode, length: int) -> None:
        """Keep what a step has computed of the sequence's first `length` tokens."""
        entry = decode.work.entry
        kept = sequence.tokens[len(entry.tokens) : length]
        if entry.states is not None and len(kept) < len(decode.work.tokens):
            self._pages.roll_back(entry)
            sequence.replays_from = len(entry.tokens)
        else:
            self._pages.commit(entry, kept)
            sequence.replays_from = None

    def _take_logits(self, sequence: Scoring, logits: NDArray[np.float32]) -> None:
        sequence.logits[sequence.cached - len(logits) : sequence.cached] = logits
        if not (logits < np.inf).all():
            self._start_search(sequence)
        elif sequence.cached == len(sequence.tokens):
            self._end(sequence, Event(sequence.index, finish_reason="length"))

    def _take_prompt_scores(self, sequence: Generating, scores: PromptScores) -> None:
        if (scores.samples[:, 0, 0] == NOT_FINITE).any():
            self._start_search(sequence)
        else:
            sequence.take_prompt_scores(scores)

    def _start_search(self, sequence: Sequence) -> None:
        """Compute a sequence whose logits had NaN from its start, where the cause may lie."""
        assert sequence.entry is not None
        sequence.searching = True
        self._pages.truncate(sequence.entry, 0)

    def _take_search(self, sequence: Sequence, layer: str | None) -> None:
        assert sequence.entry is not None
        if layer is None and sequence.cached < len(sequence.tokens):
            return
        error = lp.CheckError(
            f"the model's logits are NaN or infinite, and the first layer with such a value is "
            f"{layer or 'lm_head, or the norm before it'}. Either a weight is damaged, or a value "
            "passed float16's range, which dtype='float32' and cache_dtype='float32' would avoid"
        )
        self._pages.truncate(sequence.entry, 0)
        self._end(sequence, Event(sequence.index, error=error))

    def _end(self, sequence: Sequence, event: Event | None) -> None:
        del sequence.group.sequences[sequence.index]
        if sequence.entry is not None:
            self._pages.finish(sequence.entry)
        if self._drafter is not None:
            self._drafter.finish(sequence)
        if event is not None:
            self._deliver(sequence.group, event)

    def _deliver(self, group: Group, event: Event) -> None:
        """A callback that raises ends its own group. The other sequences must get their tokens."""
        if group.cancelled:
            return
        try:
            group.on_event(event)
        except BaseException as error:
            group.cancel()
            self._callback_errors.append(error)

    def _drop_ended_groups(self) -> None:
        for group in self._groups.copy():
            for sequence in list(group.sequences.values()) if group.cancelled else ():
                self._end(sequence, None)
            if not group.sequences:
                self._groups.remove(group)
        if self._flights and not any(s.is_live for s in self._flights[0].plan.decodes):
            self._flights.clear()
        if not self._groups:
            self._planner.reset()


def _is_wanted(sequence: Sequence) -> bool:
    return not sequence.group.cancelled
